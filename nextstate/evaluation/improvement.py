"""`nextstate improve-template`: propose a task description, score it on held-out turns, keep it if better, revise.

Trajectories are split three ways. The writer sees mistakes on the first part, and the second chooses between its
proposals. The best of many is flattered by the part that chose it, so the third alone says what was gained.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nextstate import printing
from nextstate.atomic import write_json, write_text
from nextstate.data import system_prompt
from nextstate.data.gathering import gather_trajectories
from nextstate.data.pools import task_hash
from nextstate.data.system_prompt import Template
from nextstate.data.trajectory import Trajectory
from nextstate.endpoint.client import Endpoint
from nextstate.endpoint.reply import Usage
from nextstate.errors import UserError
from nextstate.evaluation import tables
from nextstate.evaluation.proposals import NoProposal, Writer, task_of, with_task
from nextstate.evaluation.results import Result, every_turn, predict_and_judge
from nextstate.evaluation.summary import Figures, paired, summarise
from nextstate.hashing import digest
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.progress import notice
from nextstate.scoring.judge import Judge, OfflineJudge
from nextstate.scoring.llm_judge import LlmJudge

VERSION = 1
_Score = Callable[[Template, list[Query]], list[Result]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's flags. `nextstate improve-template --help` describes them."""

    model: str
    model_name: str | None
    data: list[str]
    out: Path
    writer: str
    writer_model: str
    judge: str | None
    judge_model: str | None
    template: Template
    rounds: int
    limit: int
    max_new_tokens: int | None
    concurrency: int
    seed: int


def improve(options: Options) -> Figures:
    """Write `template.jinja` and `rounds.json`, print the gain, and return what `rounds.json` holds."""
    if bool(options.judge) != bool(options.judge_model):
        raise UserError("an LLM judge needs both --judge URL and --judge-model NAME")
    start, target = system_prompt.source(system_prompt.resolve(options.template)), options.out / "template.jinja"
    task_of(start)
    if Path(options.template).expanduser().resolve() == target.resolve():
        raise UserError(f"--template {target} would be overwritten. Give another --out")
    trajectories = gather_trajectories(options.data, options.seed, options.limit, options.out)
    shown, choosing, testing = (every_turn(part, options.seed) for part in _split(trajectories, options.seed))

    with ExitStack() as stack:
        servers: dict[str, Usage] = {}
        connection: dict[str, Any] = {"concurrency": options.concurrency, "cache": options.out / "cache"}
        generator = stack.enter_context(open_generator(options.model, options.model_name, **connection))

        def connect(url: str, name: str | None, role: str) -> Endpoint:
            endpoint = stack.enter_context(Endpoint(url, str(name), role, **connection))
            servers[role] = endpoint.usage
            return endpoint

        writer = Writer(connect(options.writer, options.writer_model, "writer"))
        judge: Judge = (
            LlmJudge(connect(options.judge, options.judge_model, "judge")) if options.judge else OfflineJudge()
        )
        if generator.usage:
            servers["model"] = generator.usage

        def score(template: Template, queries: list[Query]) -> list[Result]:
            model = journaled(PromptedModel(generator, template), options.out / "cache" / f"{digest(template)}.jsonl")
            results = predict_and_judge(model, queries, judge, 0.0, options.max_new_tokens)
            if all(result.failed for result in results):
                raise UserError(f"every turn failed ({results[0].judgement()['error_message']}), so none can be scored")
            return results

        best, rounds = _search(start, score, writer, shown, choosing, options)
        before, after = score(start, testing), score(best, testing)
    earlier = {name: [float(getattr(result, name)) for result in before] for name in ("score", "exact")}
    report = {
        "version": VERSION,
        "model": options.model_name or options.model,
        "writer": options.writer_model,
        "judge": judge.name,
        "rows": {"shown": len(shown), "choosing": len(choosing), "testing": len(testing)},
        "rounds": rounds,
        "test": {**paired(after, earlier, by_domain=True), "failed": sum(each.failed for each in (*before, *after))},
        "servers": {role: usage.model_dump() for role, usage in servers.items()},
    }
    write_text(target, best)
    write_json(options.out / "rounds.json", report)
    _print(report, target)
    return report


def _split(trajectories: Sequence[Trajectory], seed: int) -> list[list[Trajectory]]:
    """By task, so that no episode's twin is in another part."""
    tasks = sorted({task_hash(trajectory) for trajectory in trajectories}, key=lambda task: digest(seed, task))
    if len(tasks) < 3:
        raise UserError(
            f"the data has {len(tasks)} tasks, and needs at least 3: to learn from, to choose by, and to test on"
        )
    part_of = {task: number % 3 for number, task in enumerate(tasks)}
    return [[each for each in trajectories if part_of[task_hash(each)] == part] for part in range(3)]


def _search(
    best: Template, score: _Score, writer: Writer, shown: list[Query], choosing: list[Query], options: Options
) -> tuple[Template, list[Figures]]:
    def trial(template: Template) -> Figures:
        summary = summarise(score(template, choosing))
        return {
            "task": task_of(template),
            "score": summary["overall"],
            "exact": summary["exact"],
            "failed": summary["failed"],
        }

    rounds: list[Figures] = [{"round": 0, **trial(best), "kept": True}]
    highest, mistakes, rejected = rounds[0]["score"], score(best, shown), list[str]()
    notice(f"at the start: score {highest:.2f}")
    for number in range(1, options.rounds + 1):
        try:
            task = writer.propose(task_of(best), mistakes, rejected, digest(options.seed, number))
        except NoProposal as reason:
            rounds.append({"round": number, "kept": False, "error": str(reason)})
            notice(f"round {number}: {reason}")
            continue
        figures = trial(candidate := with_task(best, task))
        rounds.append({"round": number, **figures, "kept": (kept := figures["score"] > highest)})
        failed = f", {figures['failed']:,} turns failed and count as 0" if figures["failed"] else ""
        notice(f"round {number}: score {figures['score']:.2f}{failed}, {'kept' if kept else 'no better'}")
        if kept:
            best, highest, mistakes, rejected = candidate, figures["score"], score(candidate, shown), []
        else:
            rejected.append(task)
    return best, rounds


def _print(report: Figures, target: Path) -> None:
    kept, test = sum(each["kept"] for each in report["rounds"][1:]), report["test"]
    title = f"On {test['rows']:,} turns that neither the writer nor the choice saw, judged by {report['judge']}"
    printing.show(tables.gain(title, test, "at the start", "improved"))
    if test["failed"]:
        printing.say(f"{test['failed']:,} of these answers or judgements failed, and count as 0.")
    for role, used in report["servers"].items():
        printing.say(Usage.model_validate(used).describe(role))
    outcome = f"{kept} of {len(report['rounds']) - 1} proposals were kept" if kept else "No proposal did better"
    printing.say(f"{outcome}. Use {target} as data.template, or as --template.")
