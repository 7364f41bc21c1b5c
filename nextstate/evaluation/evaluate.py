"""`nextstate eval`: one model on any data, with any judge."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nextstate.data.messages import Template
from nextstate.data.prepared import find_prepared
from nextstate.errors import UserError
from nextstate.evaluation import benchmark, outputs
from nextstate.evaluation.baselines import NearestTurn, RepeatLast
from nextstate.evaluation.comparison import Earlier
from nextstate.evaluation.inputs import Inputs, read_inputs
from nextstate.evaluation.results import Result, predict_and_judge, rejudge
from nextstate.evaluation.rollout import SelfFed, by_depth
from nextstate.evaluation.summary import Figures, summarise
from nextstate.evaluation.training_turns import read_training_turns
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import Journaled, journaled
from nextstate.inference.world_model import PromptedModel, WorldModel
from nextstate.scoring.judge import Judge, OfflineJudge

VERSION = 1
_ROWS_BESIDE_AN_LLM_JUDGE = 300


@dataclass(frozen=True)
class Options:
    """The command's flags. `nextstate eval --help` describes them."""

    model: str
    data: list[str]
    out: Path
    model_name: str | None = None
    template: Template | None = None
    judge: str | None = None
    judge_model: str | None = None
    judge_prompts: Path | None = None
    temperature: float | None = None
    max_new_tokens: int | None = None
    limit: int | None = None
    seed: int = 0
    rollout: bool = False
    against: Path | None = None
    concurrency: int = 32
    timeout: float = 600

    def __post_init__(self) -> None:
        if bool(self.judge) != bool(self.judge_model) or (self.judge_prompts and not self.judge):
            raise UserError("an LLM judge needs both --judge URL and --judge-model NAME")
        if (self.out / "recipe.toml").exists():
            raise UserError(f"--out {self.out} is a run folder, with a report of its own. Try {self.out / 'eval'}")

    @property
    def connection(self) -> dict[str, Any]:
        return {"concurrency": self.concurrency, "timeout": self.timeout, "cache": self.out / "cache"}


def evaluate(options: Options) -> Figures:
    """Write the outputs, print the tables, and return what `scores.json` holds."""
    inputs = read_inputs(options.data, options.seed, options.limit, options.out)
    if options.rollout and inputs.is_benchmark:
        raise UserError("--rollout needs whole trajectories. Make them from the rows with `nextstate import`")
    temperature, max_new_tokens = options.temperature or 0.0, options.max_new_tokens
    if inputs.is_benchmark:
        temperature = benchmark.TEMPERATURE if options.temperature is None else temperature
        max_new_tokens = max_new_tokens or benchmark.MAX_NEW_TOKENS

    with ExitStack() as stack:
        servers: dict[str, Callable[[], Figures]] = {}
        judge = _open_judge(options, inputs, stack, servers)
        earlier = Earlier(options.against, inputs.queries, judge.name) if options.against else None
        model = _open_model(options, inputs, stack, servers)
        options.out.mkdir(parents=True, exist_ok=True)
        results = predict_and_judge(model, inputs.queries, judge, temperature, max_new_tokens)
        scores = {
            "version": VERSION,
            "model": model.name,
            "judge": judge.name,
            "judge_prompts": str(options.judge_prompts or "nextstate") if options.judge else None,
            "data": options.data,
            "framing": "agentworldbench" if inputs.is_benchmark else "nextstate",
            "temperature": temperature,
            "max_new_tokens": max_new_tokens,
            "seed": options.seed,
            **summarise(results),
        }
        if options.rollout:
            fed = predict_and_judge(SelfFed(model), inputs.queries, judge, temperature, max_new_tokens)
            scores["rollout"] = {**summarise(fed), "by_depth": by_depth(results, fed)}
        scores["servers"] = {role: account() for role, account in servers.items()}
    if earlier:
        scores["comparison"] = earlier.compare(results)
    scores |= _baselines(options, inputs, results)
    outputs.write(options.out, scores, results)
    outputs.show(options.out, scores)
    if scores["failed"] == scores["rows"]:
        raise UserError("every row failed, so these scores mean nothing. The reasons are listed above")
    return scores


def _open_judge(options: Options, inputs: Inputs, stack: ExitStack, servers: dict[str, Callable[[], Figures]]) -> Judge:
    if not options.judge or not options.judge_model:
        return OfflineJudge()
    from nextstate.endpoint.client import Endpoint  # the SDK is slow to import
    from nextstate.scoring.llm_judge import LlmJudge

    endpoint = stack.enter_context(Endpoint(options.judge, options.judge_model, "judge", **options.connection))
    judge = LlmJudge(endpoint, options.judge_prompts)
    for domain in sorted({query.trajectory.domain for query in inputs.queries}):
        judge.prompt.system(domain)  # a missing prompt is reported before anything is paid for
    servers["judge"] = lambda: {**endpoint.usage.model_dump(), "errors": dict(judge.failures.most_common(5))}
    return judge


def _open_model(
    options: Options, inputs: Inputs, stack: ExitStack, servers: dict[str, Callable[[], Figures]]
) -> WorldModel:
    generator = open_generator(options.model, options.model_name, options.template, **options.connection)
    if usage := stack.enter_context(generator).usage:
        servers["model"] = lambda: {**usage.model_dump(), "errors": {}}
    framing = benchmark.BenchmarkFraming if inputs.is_benchmark else PromptedModel
    return journaled(framing(generator), options.out / "cache" / "model.jsonl")


def _baselines(options: Options, inputs: Inputs, results: list[Result]) -> Figures:
    """The baselines would treble an LLM judge's bill, so they meet the model under the offline rubric, on a sample."""
    judge, found = OfflineJudge(), {}
    if options.judge:
        results = rejudge(sorted(results, key=lambda result: result.query.seed)[:_ROWS_BESIDE_AN_LLM_JUDGE], judge)
        found["offline"] = summarise(results)
    queries = [result.query for result in results]
    baselines = {RepeatLast.name: summarise(predict_and_judge(RepeatLast(), queries, judge)), NearestTurn.name: None}
    prepared = find_prepared(Path(options.model))
    if not prepared or not (training := read_training_turns(prepared)).turns:
        return {**found, "baselines": baselines}
    journal = options.out / "cache" / "nearest.jsonl"
    nearest = Journaled(NearestTurn.name, partial(NearestTurn, training), prepared.fingerprint, journal)
    baselines[NearestTurn.name] = summarise(predict_and_judge(nearest, queries, judge))
    trained_on = sum(query.trajectory in training for query in inputs.queries if query.turn == 0)
    return {**found, "baselines": baselines, "trained_on": trained_on}
