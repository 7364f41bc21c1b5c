"""A run of `train-agent`: test the agent in reality, train it, and test it again. Each finished part is kept."""

import json
import shutil
import tomllib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from transformers.utils.logging import disable_progress_bar

from nextstate.agents.arena import Arena
from nextstate.agents.drills import drill, fresh_policy
from nextstate.agents.grpo import is_small, train
from nextstate.agents.policy import Policy
from nextstate.agents.settings import FRESH, REAL, AgentSettings
from nextstate.agents.tasks import Task, read_tasks, terminal_tasks
from nextstate.atomic import lock_folder, write_json
from nextstate.data.trajectory import Trajectory, read_trajectories, write_trajectories
from nextstate.envs.registry import has_environment
from nextstate.errors import UserError, import_extra
from nextstate.hashing import digest
from nextstate.model.loading import locate
from nextstate.progress import notice, progress
from nextstate.scoring.intervals import estimate
from nextstate.simulator.simulator import Simulator

BUILT_IN_TASKS = 5000
FRESH_DRILL_STEPS = 1500
"""With half as many, the agent pairs one file's name with another's extension."""
PROBED_TASKS = 50


_ROWS = {
    "before": "real, before training",
    "after": "real, after training",
    "gain": "real gain, paired by task",
    "before_simulated": "simulated, before training",
    "after_simulated": "simulated, after training",
    "gain_simulated": "simulated gain, paired by task",
}


def run_transfer(
    model: str, options: dict[str, Any], agent: str, tasks: Path | None, settings: AgentSettings, out: Path
) -> None:
    """Train in the simulator that `model` and its `options` name, or in reality, and print the report."""
    if model == REAL and any(options.values()):
        raise UserError(
            "--model-name, --template and the flags for logs go with a simulator, not with the real environment"
        )
    disable_progress_bar()
    with ExitStack() as stack:
        simulator = None
        if model != REAL:
            simulator = open_simulator(model, settings, **options)
            stack.enter_context(simulator)
        report = train_agent(simulator, agent, tasks, settings, out)
    _show(report)
    notice(f"the agent is in {out / 'model'}, and these figures in {out / 'report.json'}")


def train_agent(
    simulator: Simulator | None, agent: str, task_file: Path | None, settings: AgentSettings, out: Path
) -> dict[str, Any]:
    """Trains in the real environment if there is no simulator. Returns what it writes to `report.json`."""
    import_extra("trl", "agent")
    training, held_out = split_tasks(task_file, settings)
    if training[0].domain != "terminal" and (agent == FRESH or settings.drill_steps):
        raise UserError(f"drills teach terminal commands alone; for {training[0].domain}, give --agent a chat model")
    if agent != FRESH:
        locate(agent)
    school = Arena(simulator, settings.faults, settings.max_action_tokens)
    # Without a real environment for the domain, as with most logs, the agent can only be tested where it trains.
    is_real = not simulator or has_environment(held_out[0].domain)
    test, where = (
        Arena(None if is_real else simulator, settings.test_faults, settings.max_action_tokens),
        "" if is_real else "-simulated",
    )
    school.check(training[0])
    test.check(held_out[0])
    tasks = digest([task.model_dump_json() for task in training + held_out])
    inputs = {"trained_in": simulator.predictor.name if simulator else REAL, "agent": agent, "tasks": tasks}
    with lock_folder(out):
        _adopt(out, inputs | settings.model_dump(exclude={"checkpoint_every"}))
        start = starting_agent(agent, training, settings, out / "start")
        probed = _probe(school, training)
        before = examine(start, test, held_out, settings.seed, out / f"before{where}.jsonl")
        if not (out / "model").exists():
            policy = Policy.load(start, frozen=bool(settings.lora_rank))
            train(policy, school, training, settings, out)
            policy.save(out / "model")
        shutil.rmtree(out / "checkpoints", ignore_errors=True)
        after = examine(out / "model", test, held_out, settings.seed, out / f"after{where}.jsonl")
        gains = [late.meta["solved"] - early.meta["solved"] for early, late in zip(before, after, strict=True)]
        figures = {"before": _score(before), "after": _score(after), "gain": _mean(gains)}
        report: dict[str, Any] = {"version": 1, **inputs, "checked_in_reality": is_real}
        report |= {key if is_real else f"{key}_simulated": value for key, value in figures.items()}
        if simulator and is_real:
            imagined = Arena(simulator, settings.test_faults, settings.max_action_tokens)
            simulated = examine(out / "model", imagined, held_out, settings.seed, out / "after-simulated.jsonl")
            report["after_simulated"] = _score(simulated)
        report["training"] = _training_counts(out) | probed
        write_json(out / "report.json", report)
    return report


def open_simulator(model: str, settings: AgentSettings, **options: Any) -> Simulator:
    """Open the world model with a low limit on answer length.

    An agent's invalid commands can make a small model write at length, and the whole batch would wait for it.
    """
    recipe = Path(model) / "recipe.toml"
    usual = tomllib.loads(recipe.read_text("utf-8")).get("eval", {}).get("max_new_tokens") if recipe.is_file() else None
    return Simulator(model, max_new_tokens=settings.max_new_tokens or usual, **options)


def split_tasks(task_file: Path | None, settings: AgentSettings) -> tuple[list[Task], list[Task]]:
    """The training and test tasks. Built-in test tasks are the same for every seed, so runs can be paired by task."""
    if not task_file:
        return terminal_tasks(BUILT_IN_TASKS, "train", settings.seed), terminal_tasks(settings.test_tasks, "test")
    tasks = read_tasks(task_file)
    training, held_out = ([task for task in tasks if task.held_out == side] for side in (False, True))
    if not (training and held_out):
        lacking = "test" if training else "train"
        raise UserError(f'{task_file} has no task to {lacking} on; give some "split": "{lacking}"')
    return training, held_out[: settings.test_tasks]


def starting_agent(agent: str, tasks: Sequence[Task], settings: AgentSettings, folder: Path) -> str | Path:
    """The agent to start RL from: `agent` itself, or `folder` after creating or drilling one there."""
    steps = FRESH_DRILL_STEPS * (agent == FRESH) if settings.drill_steps is None else settings.drill_steps
    if agent != FRESH and not steps:
        return agent
    if not folder.exists():
        policy = fresh_policy(tasks, settings.seed) if agent == FRESH else Policy.load(agent)
        rate = 2.5e-3 if agent == FRESH else 2e-3 if is_small(policy) else 2e-5
        drill(policy, tasks, steps, rate, settings.seed, folder)
    return folder


def examine(agent: str | Path, arena: Arena, tasks: Sequence[Task], seed: int, path: Path) -> list[Trajectory]:
    """One episode of each task, kept in `path`. An episode whose environment failed is not solved."""
    if not path.exists():
        policy = Policy.load(agent)
        with progress(f"test {path.stem}", len(tasks)) as advance:
            rollouts = arena.play(policy, tasks, f"test {seed}", advance)
        trajectories = []
        for each in rollouts:
            assert each.trajectory
            meta = {"solved": bool(each.reward), "failure": each.failure, "cut_off": each.cut_off}
            trajectories.append(each.trajectory.model_copy(update={"meta": meta}))
        write_trajectories(path, trajectories)
        notice(f"{path.stem}: solved {sum(bool(each.reward) for each in rollouts)} of {len(tasks)}")
    return list(read_trajectories(path))


def _probe(arena: Arena, tasks: Sequence[Task]) -> dict[str, int]:
    """Check the reward in the training environment: known solutions should earn it, and doing nothing should not."""
    solved = arena.accepts([task for task in tasks if task.solution][:PROBED_TASKS])
    idle = arena.accepts([task.model_copy(update={"solution": []}) for task in tasks[:PROBED_TASKS]])
    if not all(solved):
        notice(f"warning: where the agent trains, only {sum(solved)} of {len(solved)} known solutions earn the reward")
    if any(idle):
        notice(f"warning: where the agent trains, doing nothing earns the reward in {sum(idle)} of {len(idle)} tasks")
    return {
        "solutions_tried": len(solved),
        "solutions_accepted": sum(solved),
        "idle_tried": len(idle),
        "idle_accepted": sum(idle),
    }


def _adopt(out: Path, inputs: dict[str, Any]) -> None:
    file = out / "agent.json"
    kept = any((out / name).exists() for name in ("start", "start-drills", "before.jsonl", "before-simulated.jsonl"))
    if not file.exists() and any(path.name != ".lock" for path in out.iterdir()):
        raise UserError(f"{out} holds other files; give another --out")
    if kept and (old := {"lora_rank": 0} | json.loads(file.read_text(encoding="utf-8"))) != inputs:
        changes = [f"{key} was {old.get(key)!r}, not {new!r}" for key, new in inputs.items() if old.get(key) != new]
        raise UserError(f"{out} was started otherwise: {'; '.join(changes)}. To start anew, give another --out")
    write_json(file, inputs)


def _mean(values: Sequence[float]) -> dict[str, Any]:
    ((mean, interval),) = estimate([[value] for value in values], range(len(values)))
    return {"success": mean, "interval": interval}


def _score(episodes: Sequence[Trajectory]) -> dict[str, Any]:
    return _mean([each.meta["solved"] for each in episodes]) | {
        "episodes": len(episodes),
        "failed": sum(bool(each.meta["failure"]) for each in episodes),
        "cut_off": sum(each.meta["cut_off"] for each in episodes),
    }


def _training_counts(out: Path) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for step in map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()):
        counts.update({key: step[key] for key in ("episodes", "solved", "failed", "cut_off")})
    return dict(counts)


def _show(report: dict[str, Any]) -> None:
    table = Table(
        f"{(report.get('after') or report['after_simulated'])['episodes']} held-out tasks",
        "solved",
        "95% interval",
        "failed",
        "cut off",
        box=None,
    )
    for key, label in _ROWS.items():
        if row := report.get(key):
            interval = "{:.1%} to {:.1%}".format(*row["interval"]) if row["interval"] else ""
            table.add_row(
                label, f"{row['success']:.1%}", interval, str(row.get("failed", "")), str(row.get("cut_off", ""))
            )
    Console().print(table)
    if not report["checked_in_reality"]:
        print("Not checked in reality: these tasks have no real environment, and an agent can exploit a simulator.")
    print(
        "training: {episodes:,} episodes, {solved:,} solved, {failed:,} failed, {cut_off:,} cut off".format(
            **report["training"]
        )
    )
