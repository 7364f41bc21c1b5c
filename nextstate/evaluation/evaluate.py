"""`nextstate eval`: score one model on any data with any judge, also on its own predictions or against another."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nextstate.data.gathering import files_of, gather_trajectories, is_run
from nextstate.data.messages import Template
from nextstate.data.prepared import find_prepared
from nextstate.errors import UserError
from nextstate.evaluation import benchmark, outputs
from nextstate.evaluation.baselines import TrainingTurns, collect_turns, read_training_turns, score_baselines
from nextstate.evaluation.comparison import EarlierEvaluation, SelfFed, against_best, by_depth
from nextstate.evaluation.results import TurnResult, every_turn, predict_and_judge, rejudge, with_metrics
from nextstate.evaluation.summary import Figures, summarise
from nextstate.evaluation.tables import LOGS_ALONE
from nextstate.grounding.grounded_model import GroundedModel
from nextstate.grounding.opening import is_no_model, logs_for, open_grounding
from nextstate.hashing import digest
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import ForgettingModel, Query, WorldModel
from nextstate.scoring.judge import Judge, OfflineJudge
from nextstate.scoring.reward import RewardFunction
from nextstate.scoring.rubric import VERSION as RUBRIC

VERSION = 1
_ROWS_BESIDE_AN_LLM_JUDGE = 300


@dataclass(frozen=True)
class EvalInputs:
    queries: list[Query]
    is_benchmark: bool


def read_inputs(names: Sequence[str], seed: int, limit: int | None, out: Path) -> EvalInputs:
    """`limit` keeps that many trajectories, chosen by the seed."""
    files = {name: _benchmark_files(name, out) for name in names}
    if not any(files.values()):
        return EvalInputs(every_turn(gather_trajectories(names, seed, limit, out), seed), is_benchmark=False)
    if others := [name for name in names if not files[name]]:
        raise UserError(f"{others[0]} holds no AgentWorldBench rows, but other DATA does. Evaluate the two apart")
    paths = dict.fromkeys(path.resolve() for found in files.values() for path in found)
    queries = [query for path in paths for query in benchmark.read_rows(path, seed)]
    kept = set(sorted({query.trajectory.id for query in queries}, key=lambda name: digest(seed, name))[:limit])
    return EvalInputs([query for query in queries if query.trajectory.id in kept], is_benchmark=True)


def _benchmark_files(name: str, out: Path) -> list[Path]:
    if is_run(name):
        return []
    paths = [source.path for source in files_of(name, out) if source.path.is_file()]
    published = [path for path in paths if path.name.endswith("_test.jsonl")]
    if any(map(benchmark.holds_rows, published)):
        return published
    return paths if paths and all(map(benchmark.holds_rows, paths)) else []


@dataclass(frozen=True)
class EvalOptions:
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
    rubric: int = RUBRIC
    logs: list[str] | None = None
    """None is the logs that the model's run carries."""
    log_tokens: int | None = None
    metrics: Sequence[str] = ()

    def __post_init__(self) -> None:
        if bool(self.judge) != bool(self.judge_model) or (self.judge_prompts and not self.judge):
            raise UserError("an LLM judge needs both --judge URL and --judge-model NAME")
        if is_no_model(self.model) and (self.model_name or self.template):
            raise UserError("--model-name and --template go with a URL, not with MODEL none")
        if (self.out / "recipe.toml").exists():
            raise UserError(f"--out {self.out} is a run folder, with a report of its own. Try {self.out / 'eval'}")

    @property
    def connection(self) -> dict[str, Any]:
        return {"concurrency": self.concurrency, "timeout": self.timeout, "cache": self.out / "cache"}


def evaluate(options: EvalOptions) -> Figures:
    """Write the outputs, print the tables, and return what `scores.json` holds."""
    logs, metrics = logs_for(options.model, options.logs), list(map(RewardFunction, options.metrics))
    inputs = read_inputs(options.data, options.seed, options.limit, options.out)
    if logs and inputs.is_benchmark:
        raise UserError("benchmark rows are asked without logs. Give --no-logs, or `nextstate import` the rows first")
    measured = partial(with_metrics, functions=metrics, threads=options.concurrency)
    if options.rollout and inputs.is_benchmark:
        raise UserError("--rollout needs whole trajectories. Make them from the rows with `nextstate import`")
    temperature, max_new_tokens = options.temperature or 0.0, options.max_new_tokens
    if inputs.is_benchmark:
        temperature = benchmark.TEMPERATURE if options.temperature is None else temperature
        max_new_tokens = max_new_tokens or benchmark.MAX_NEW_TOKENS

    with ExitStack() as stack:
        servers: dict[str, Callable[[], Figures]] = {}
        judge = _open_judge(options, inputs, stack, servers)
        earlier = EarlierEvaluation(options.against, inputs.queries, judge) if options.against else None
        model = _open_model(options, logs, inputs, stack, servers)
        options.out.mkdir(parents=True, exist_ok=True)
        results = measured(predict_and_judge(model, inputs.queries, judge, temperature, max_new_tokens))
        scores = {
            "version": VERSION,
            "model": model.name,
            "judge": judge.name,
            "rubric": judge.rubric,
            "judge_prompts": str(options.judge_prompts or "nextstate") if options.judge else None,
            "data": options.data,
            "framing": "agentworldbench" if inputs.is_benchmark else "nextstate",
            "temperature": temperature,
            "max_new_tokens": max_new_tokens,
            "seed": options.seed,
            "logs": list(map(str, logs)),
            **summarise(results),
        }
        if options.rollout:
            fed = predict_and_judge(SelfFed(model), inputs.queries, judge, temperature, max_new_tokens)
            scores["rollout"] = {**summarise(fed), "by_depth": by_depth(results, fed)}
        scores |= _beside(options, model, inputs.queries, results, measured)
        scores["servers"] = {role: account() for role, account in servers.items()}
    if earlier:
        scores["comparison"] = earlier.compare(results)
    scores["verdict"] = outputs.verdict(scores)
    outputs.write(options.out, scores, results)
    outputs.show(options.out, scores)
    if scores["failed"] == scores["rows"]:
        raise UserError("every row failed, so these scores mean nothing. The reasons are listed above")
    return scores


def _open_judge(
    options: EvalOptions, inputs: EvalInputs, stack: ExitStack, servers: dict[str, Callable[[], Figures]]
) -> Judge:
    if not options.judge or not options.judge_model:
        return OfflineJudge(options.rubric)
    from nextstate.endpoint.client import Endpoint  # the SDK is slow to import
    from nextstate.scoring.llm_judge import LlmJudge

    endpoint = stack.enter_context(Endpoint(options.judge, options.judge_model, "judge", **options.connection))
    judge = LlmJudge(endpoint, options.judge_prompts)
    for domain in sorted({query.trajectory.domain for query in inputs.queries}):
        judge.prompt.system(domain)  # a missing prompt is reported before anything is paid for
    servers["judge"] = lambda: {**endpoint.usage.model_dump(), "errors": dict(judge.failures.most_common(5))}
    return judge


def _open_model(
    options: EvalOptions,
    logs: list[str | Path],
    inputs: EvalInputs,
    stack: ExitStack,
    servers: dict[str, Callable[[], Figures]],
) -> WorldModel:
    model = None
    if not is_no_model(options.model):
        generator = open_generator(
            options.model, options.model_name, options.template, scored=bool(logs), **options.connection
        )
        if usage := stack.enter_context(generator).usage:
            servers["model"] = lambda: {**usage.model_dump(), "errors": {}}
        framing = benchmark.BenchmarkFraming if inputs.is_benchmark else ForgettingModel
        model = journaled(framing(generator, log_tokens=options.log_tokens), options.out / "cache" / "model.jsonl")
    if grounding := open_grounding(options.model, logs):
        return GroundedModel(grounding, model, held_out=True)
    assert model
    return model


def _beside(
    options: EvalOptions,
    model: WorldModel,
    queries: list[Query],
    results: list[TurnResult],
    measured: Callable[[list[TurnResult]], list[TurnResult]],
) -> Figures:
    """Score the baselines, and the logs and the model each alone.

    They would multiply an LLM judge's cost, so with one they are all compared on a sample, by the offline rubric.
    """
    found: Figures = {"grounding": None}
    offline, training = OfflineJudge(options.rubric), _training_turns(options, model)
    if training and training.turns and not training.held_out:
        found["trained_on"] = sum(query.trajectory in training for query in queries if query.turn == 0)
    if options.judge:
        sample = sorted(results, key=lambda result: result.query.seed)[:_ROWS_BESIDE_AN_LLM_JUDGE]
        found["offline"] = summarise(results := rejudge(sample, offline))
        queries = [result.query for result in results]
    lookups = score_baselines(queries, training, options.out / "cache", offline)
    found["baselines"] = {name: rows and summarise(measured(rows)) for name, rows in lookups.items()}
    if isinstance(model, GroundedModel):
        whole = found.get("offline") or summarise(results)
        found["grounding"] = {
            "turns": model.grounding.logs.turns,
            "logs_alone": whole,
            "model_alone": None,
            "both": None,
        }
        if model.model:
            logs_alone = lookups[LOGS_ALONE] = predict_and_judge(
                GroundedModel(model.grounding, held_out=True), queries, offline
            )
            alone = predict_and_judge(model.model, queries, offline, options.temperature or 0.0, options.max_new_tokens)
            parts = {"logs_alone": summarise(measured(logs_alone)), "model_alone": summarise(measured(alone))}
            found["grounding"] |= parts | {"both": whole}
    return found | {"lookup": against_best(results, lookups)}


def _training_turns(options: EvalOptions, model: WorldModel) -> TrainingTurns | None:
    """What the nearest-turn baseline searches: the model's training pools, or else the logs."""
    if not is_no_model(options.model) and (prepared := find_prepared(Path(options.model))):
        return read_training_turns(prepared)
    if isinstance(model, GroundedModel):
        logs = model.grounding.logs
        return collect_turns(logs.trajectories(), f"logs {logs.fingerprint}", held_out=True)
    return None
