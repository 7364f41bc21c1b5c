"""`nextstate improve-template`: propose a task description, score it on held-out turns, keep it if better, repeat.

Trajectories are split three ways. The writer sees mistakes on the first part, and the second chooses between its
proposals. The winner's score on the second is biased upwards, so the reported gain comes from the third.
"""

import random
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nextstate import printing
from nextstate.atomic import write_json, write_text
from nextstate.data import system_prompt
from nextstate.data.gathering import gather_trajectories
from nextstate.data.markup import END_THINK
from nextstate.data.pools import task_hash
from nextstate.data.system_prompt import Template
from nextstate.data.trajectory import Trajectory
from nextstate.endpoint.client import Endpoint
from nextstate.endpoint.reply import RequestFailed, Usage
from nextstate.endpoint.settings import SEEDS
from nextstate.errors import UserError
from nextstate.evaluation import tables
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge
from nextstate.evaluation.summary import Figures, paired, summarise
from nextstate.hashing import digest
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import ForgettingModel, Query
from nextstate.progress import notice
from nextstate.scoring.judge import Judge, OfflineJudge
from nextstate.scoring.llm_judge import LlmJudge, Quote, quote_history, quoted

MOST_CHARACTERS = 4000
"""The longest proposal allowed, since every prompt in training and in use will include it."""
_TASK = re.compile(r"(\{%-?\s*block task\s*-?%\}\n?)(.*?)(\n?\{%-?\s*endblock(?: task)?\s*-?%\})", re.DOTALL)
_OPENING = re.compile(r"\{(?=[{%#])")
_LITERAL_BRACE = '{{ "{" }}'
_MISSES, _QUOTES_A_MISS, _QUOTE_CHARACTERS, _FAILURES_SHOWN = 8, 5, 1500, 3
VERSION = 1
_Score = Callable[[Template, list[Query]], list[TurnResult]]


class NoProposal(Exception):
    """The round is recorded with this reason, and the search goes on."""


def task_of(template: Template) -> str:
    if not (found := _TASK.search(system_prompt.source(template))):
        raise UserError(
            "this template has no {% block task %} to improve. Start from full, or put that around its prose"
        )
    return found[2].replace(_LITERAL_BRACE, "{")


def with_task(template: Template, task: str) -> Template:
    """Replace the task description. A model wrote `task`, so Jinja syntax in it is escaped."""
    literal = _OPENING.sub(_LITERAL_BRACE, task)
    return _TASK.sub(
        lambda found: f"{{% block task %}}\n{literal}\n{{% endblock %}}", system_prompt.source(template), 1
    )


@dataclass(frozen=True)
class TemplateWriter:
    """The model that is asked for better task descriptions."""

    endpoint: Endpoint

    def propose(self, task: str, results: Sequence[TurnResult], rejected: Sequence[str], seed: int) -> str:
        """A revision of `task`, given the mistakes that it led to, and the revisions that did no better."""
        missed = [result for result in results if not result.passed and not result.failed]
        if not missed:
            raise NoProposal("no mistake is left to learn from")
        worst = sorted(missed, key=lambda result: result.score)[: 3 * _MISSES]
        drawn = random.Random(seed).sample(worst, min(len(worst), _MISSES))
        cases = [quote for number, result in enumerate(drawn, 1) for quote in _miss(number, result)]
        tried = [("a revision that did no better", text) for text in rejected[-_FAILURES_SHOWN:]]
        question = quoted("revise.jinja", [("the present description", task), *tried], cases)
        try:
            reply = self.endpoint.ask([{"role": "user", "content": question}], temperature=1.0, seed=seed % SEEDS)
        except RequestFailed as error:
            raise NoProposal(f"the writer failed: {error}") from None
        _, opened, rest = reply.content.rpartition(END_THINK)[2].rpartition("<description>")
        proposal, closed, _ = rest.partition("</description>")
        if not (opened and closed and proposal.strip()):
            raise NoProposal("the writer gave no tagged description")
        if len(proposal) > MOST_CHARACTERS:
            raise NoProposal(f"the proposal had more than {MOST_CHARACTERS:,} characters")
        return proposal.strip().replace("\r\n", "\n")


def _miss(number: int, result: TurnResult) -> list[Quote]:
    prediction = result.answer.observation
    answer = ("prediction", prediction) if prediction is not None else ("answer without tags", result.answer.raw)
    quotes = [*quote_history(result.case, setting=False)[-_QUOTES_A_MISS:], ("ground truth", result.case.truth), answer]
    return [(f"mistake {number}, {name}", _cut(text)) for name, text in quotes]


def _cut(text: str) -> str:
    return text if len(text) <= _QUOTE_CHARACTERS else text[:_QUOTE_CHARACTERS] + " [cut]"


@dataclass(frozen=True, kw_only=True)
class ImprovementOptions:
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


def improve(options: ImprovementOptions) -> Figures:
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

        writer = TemplateWriter(connect(options.writer, options.writer_model, "writer"))
        judge: Judge = (
            LlmJudge(connect(options.judge, options.judge_model, "judge")) if options.judge else OfflineJudge()
        )
        if generator.usage:
            servers["model"] = generator.usage

        def score(template: Template, queries: list[Query]) -> list[TurnResult]:
            model = journaled(ForgettingModel(generator, template), options.out / "cache" / f"{digest(template)}.jsonl")
            results = predict_and_judge(model, queries, judge, 0.0, options.max_new_tokens)
            if all(result.failed for result in results):
                raise UserError(f"every turn failed ({results[0].judgement()['error_message']}), so none can be scored")
            return results

        best, rounds = _search(start, score, writer, shown, choosing, options)
        before, after = score(start, testing), score(best, testing)
    report = {
        "version": VERSION,
        "model": options.model_name or options.model,
        "writer": options.writer_model,
        "judge": judge.name,
        "rubric": judge.rubric,
        "rows": {"shown": len(shown), "choosing": len(choosing), "testing": len(testing)},
        "rounds": rounds,
        "test": {**paired(after, before), "failed": sum(each.failed for each in (*before, *after))},
        "servers": {role: usage.model_dump() for role, usage in servers.items()},
    }
    write_text(target, best)
    write_json(options.out / "rounds.json", report)
    _print(report, target)
    return report


def _split(trajectories: Sequence[Trajectory], seed: int) -> list[list[Trajectory]]:
    """Split into three parts by task, so that episodes of one task stay together."""
    tasks = sorted({task_hash(trajectory) for trajectory in trajectories}, key=lambda task: digest(seed, task))
    if len(tasks) < 3:
        raise UserError(
            f"the data has {len(tasks)} tasks, and needs at least 3: to learn from, to choose by, and to test on"
        )
    part_of = {task: number % 3 for number, task in enumerate(tasks)}
    return [[each for each in trajectories if part_of[task_hash(each)] == part] for part in range(3)]


def _search(
    best: Template,
    score: _Score,
    writer: TemplateWriter,
    shown: list[Query],
    choosing: list[Query],
    options: ImprovementOptions,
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
