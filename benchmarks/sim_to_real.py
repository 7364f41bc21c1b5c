"""Does training in the simulator help in the real terminal, and how much of real training's gain does it give?

    python benchmarks/sim_to_real.py runs/careless --out runs/sim-to-real [--seeds 3] [--faults 0.3] [--warm 1]

All seeds start from one drilled agent and are tested on the same tasks. A seed decides the training tasks and every
sample. Finished arms are kept in --out, so a run that is stopped goes on, and a later one can add seeds or arms.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from nextstate.agents.arena import Arena
from nextstate.agents.grpo import train
from nextstate.agents.policy import Policy
from nextstate.agents.settings import FRESH, AgentSettings, parse_settings
from nextstate.agents.tasks import Task
from nextstate.agents.transfer import examine, open_simulator, split_tasks, starting_agent
from nextstate.atomic import write_json
from nextstate.data.trajectory import Trajectory
from nextstate.simulator.simulator import Simulator

ACTION_TOKENS = 16
WARM = "warm start"


def trained(start: str | Path, arena: Arena, settings: AgentSettings, folder: Path) -> Path:
    if not (folder / "model").exists():
        policy = Policy.load(start)
        train(policy, arena, split_tasks(None, settings)[0], settings, folder)
        policy.save(folder / "model")
    return folder / "model"


def cold_twin(model: str, folder: Path) -> str:
    """The world model's shape and tokenizer, with random weights."""
    if not folder.exists():
        warm = Policy.load(model)
        torch.manual_seed(0)
        Policy(AutoModelForCausalLM.from_config(warm.model.config), warm.renderer.tokenizer).save(folder)
    return str(folder)


def resampled(solved: np.ndarray) -> np.ndarray:
    """[seeds, tasks] -> means over seeds and tasks drawn anew. Every arm gets the same draws, which pairs them."""
    random = np.random.default_rng(0)
    seeds, tasks = (random.multinomial(size, np.full(size, 1 / size), 4000) / size for size in solved.shape)
    return np.einsum("rs,st,rt->r", seeds, solved, tasks)


def percent(value: float, draws: np.ndarray) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(100 * value, *np.percentile(100 * draws, [2.5, 97.5]))


def show(title: str, arms: dict[str, list[list[bool]]], tasks: list[Task]) -> dict[str, dict[str, object]]:
    """Gains are over the first arm. Returns each arm's share of tasks solved, with its interval."""
    solved = {name: np.array(rows, float) for name, rows in arms.items()}
    base, verbs = next(iter(solved.values())), np.array([task.goal.split()[0] for task in tasks])
    kinds = list(dict.fromkeys(verbs))
    print(f"\n| {title} | solved, % | gain, points | each seed | {' | '.join(kinds)} |\n{'|---' * (4 + len(kinds))}|")
    for name, rows in solved.items():
        gain = "" if rows is base else percent((rows - base).mean(), resampled(rows - base))
        seeds = ", ".join(f"{100 * row.mean():.1f}" for row in rows)
        by_kind = " | ".join(f"{100 * rows[:, verbs == kind].mean():.0f}" for kind in kinds)
        print(f"| {name} | {percent(rows.mean(), resampled(rows))} | {gain} | {seeds} | {by_kind} |")
    if "real" in solved and (real := solved["real"] - base).mean() > 0:
        gain = solved["simulator"] - base
        share = percent(gain.mean() / real.mean(), resampled(gain) / np.maximum(resampled(real), 1e-9))
        print(f"\nThe simulator's share of real training's gain, %: {share}")
    return {
        name: {"mean": rows.mean(), "interval": np.percentile(resampled(rows), [2.5, 97.5]).tolist()}
        for name, rows in solved.items()
    }


def show_agreement(simulated: Arena, episodes: list[Trajectory], tasks: list[Task]) -> None:
    """Replay real episodes in the simulator. An agent learns from all that it tries, not from the known solution."""
    by_id = {task.id: task for task in tasks}
    replays = [
        by_id[each.id].model_copy(update={"solution": [turn.action for turn in each.turns if "agent" in turn.tags]})
        for each in episodes
    ]
    rewarded, solved = np.array(simulated.accepts(replays)), np.array([each.meta["solved"] for each in episodes])
    verbs = np.array([task.goal.split()[0] for task in replays])
    kinds = {"all": np.ones_like(solved)} | {kind: verbs == kind for kind in dict.fromkeys(verbs)}
    print(f"\n| real episodes that the simulator rewards | {' | '.join(kinds)} |\n{'|---' * (1 + len(kinds))}|")
    for name, chosen in {"solved": solved, "not solved": ~solved}.items():
        cells = (f"{rewarded[chosen & own].sum()} of {(chosen & own).sum()}" for own in kinds.values())
        print(f"| {name} | {' | '.join(cells)} |")


def run(options: argparse.Namespace, simulator: Simulator) -> None:
    out = options.out
    usual = parse_settings([*options.set, f"steps={options.steps}", f"test_tasks={options.test_tasks}"])
    training, tasks = split_tasks(None, usual)
    simulated, real = Arena(simulator, 0, ACTION_TOKENS), Arena(None, 0, ACTION_TOKENS)
    faulty, flaky = Arena(simulator, options.faults, ACTION_TOKENS), Arena(None, options.faults, ACTION_TOKENS)
    fresh = starting_agent(FRESH, training, usual, out / "fresh")
    # By table and row: the starting agent, where it trains (if at all), its folder, and where it is tested.
    tables = {"real terminal": {"untrained": (fresh, None, "untrained", real)}}
    tables["real terminal"] |= {"simulator": (fresh, simulated, "simulator", real), "real": (fresh, real, "real", real)}
    if options.faults:
        tables[f"flaky terminal {options.faults}"] = {
            "untrained": (fresh, None, "untrained", flaky),
            "simulator": (fresh, simulated, "simulator", flaky),
            "simulator with faults": (fresh, faulty, f"faults-{options.faults}", flaky),
        }
    if options.warm:
        brief, tables[WARM] = AgentSettings(drill_steps=options.warm_drill_steps), {}
        for name, source in {"cold": cold_twin(options.model, out / "twin"), "warm": options.model}.items():
            start = starting_agent(source, training, brief, out / f"{name}-{options.warm_drill_steps}")
            tables[WARM][f"{name}, untrained"] = (start, None, f"{Path(start).name}-untrained", real)
            tables[WARM][f"{name}, simulator"] = (start, simulated, f"{Path(start).name}-simulator", real)

    results: dict[str, dict[str, list[list[bool]]]] = defaultdict(lambda: defaultdict(list))
    failures, independent = 0, list[Trajectory]()
    for seed in range(options.seeds):
        settings = usual.model_copy(update={"seed": seed})
        for title, rows in tables.items():
            for row, (start, school, name, ground) in rows.items():
                if title == WARM and seed >= options.warm:
                    continue
                folder = out / f"steps-{options.steps}" / f"{name}-{seed}"
                agent = trained(start, school, settings, folder) if school else start
                episodes = examine(agent, ground, tasks, seed, folder / f"{title} {len(tasks)}.jsonl".replace(" ", "-"))
                results[title][row].append([each.meta["solved"] for each in episodes])
                failures += sum(bool(each.meta["failure"]) for each in episodes)
                if start == fresh and ground is real and school in (None, real):  # the same for every simulator
                    independent += [each for each in episodes if not each.meta["failure"]]
    print(
        f"{options.seeds} seeds, {len(tasks)} test tasks, {options.steps * usual.prompts * usual.group} episodes an arm"
    )
    shown = {title: show(title, arms, tasks) for title, arms in results.items()}
    write_json(out / "results.json", {"version": 1, "tables": shown})
    idle = [task.model_copy(update={"solution": []}) for task in tasks]
    probes = {"doing nothing": [simulated.accepts(idle)], "the known solution": [simulated.accepts(tasks)]}
    show("as the simulator judges", probes, tasks)
    show_agreement(simulated, independent, tasks)
    print(f"\nTest episodes lost to a failed environment, and counted as unsolved: {failures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True, help="one folder for each world model and --set")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=AgentSettings().steps)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for train-agent")
    parser.add_argument("--test-tasks", type=int, default=200)
    parser.add_argument("--faults", type=float, default=0, help="add arms with this share of actions under a fault")
    parser.add_argument(
        "--warm", type=int, default=0, metavar="SEEDS", help="add the world model as the agent, beside a cold twin"
    )
    parser.add_argument("--warm-drill-steps", type=int, default=100)
    options = parser.parse_args()
    disable_progress_bar()
    with open_simulator(options.model, AgentSettings()) as simulator:
        run(options, simulator)


if __name__ == "__main__":
    main()
