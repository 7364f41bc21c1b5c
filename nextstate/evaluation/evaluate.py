"""`nextstate eval`: score one model on any data with any judge, also on its own predictions or against another."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nextstate.data.gathering import files_of, gather_trajectories, is_run
from nextstate.data.messages import Template
from nextstate.data.prepared import find_prepared
from nextstate.data.trajectory import Turn
from nextstate.errors import UserError
from nextstate.evaluation import benchmark, outputs
from nextstate.evaluation.baselines import read_training_turns, score_baselines
from nextstate.evaluation.results import TurnResult, every_turn, key_of, predict_and_judge, rejudge
from nextstate.evaluation.summary import Figures, figures, grouped, paired, summarise
from nextstate.hashing import digest
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import Answer, PromptedModel, Query, WorldModel
from nextstate.progress import notice
from nextstate.scoring.judge import Judge, OfflineJudge
from nextstate.scoring.rubric import VERSION as RUBRIC
from nextstate.scoring.rubric import overall, score

VERSION = 1
_ROWS_BESIDE_AN_LLM_JUDGE = 300
_DEPTHS = (1, 2, 3, 4, 5, 7, 9, 13, 17, 25, 33, 65)
"""The first turn of each band of depth in `--rollout`."""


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

    def __post_init__(self) -> None:
        if bool(self.judge) != bool(self.judge_model) or (self.judge_prompts and not self.judge):
            raise UserError("an LLM judge needs both --judge URL and --judge-model NAME")
        if (self.out / "recipe.toml").exists():
            raise UserError(f"--out {self.out} is a run folder, with a report of its own. Try {self.out / 'eval'}")

    @property
    def connection(self) -> dict[str, Any]:
        return {"concurrency": self.concurrency, "timeout": self.timeout, "cache": self.out / "cache"}


def evaluate(options: EvalOptions) -> Figures:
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
        earlier = EarlierEvaluation(options.against, inputs.queries, judge) if options.against else None
        model = _open_model(options, inputs, stack, servers)
        options.out.mkdir(parents=True, exist_ok=True)
        results = predict_and_judge(model, inputs.queries, judge, temperature, max_new_tokens)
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
    options: EvalOptions, inputs: EvalInputs, stack: ExitStack, servers: dict[str, Callable[[], Figures]]
) -> WorldModel:
    generator = open_generator(options.model, options.model_name, options.template, **options.connection)
    if usage := stack.enter_context(generator).usage:
        servers["model"] = lambda: {**usage.model_dump(), "errors": {}}
    framing = benchmark.BenchmarkFraming if inputs.is_benchmark else PromptedModel
    return journaled(framing(generator), options.out / "cache" / "model.jsonl")


def _baselines(options: EvalOptions, inputs: EvalInputs, results: list[TurnResult]) -> Figures:
    """Score the baselines. They would treble an LLM judge's cost, so the offline rubric then compares a sample."""
    found: Figures = {}
    offline = OfflineJudge(options.rubric)
    if options.judge:
        sample = sorted(results, key=lambda result: result.query.seed)[:_ROWS_BESIDE_AN_LLM_JUDGE]
        found["offline"] = summarise(results := rejudge(sample, offline))
    prepared = find_prepared(Path(options.model))
    training = read_training_turns(prepared) if prepared else None
    baselines = score_baselines([result.query for result in results], training, options.out / "cache", offline)
    found["baselines"] = {name: rows and summarise(rows) for name, rows in baselines.items()}
    if training and training.turns:
        found["trained_on"] = sum(query.trajectory in training for query in inputs.queries if query.turn == 0)
    return found


class EarlierEvaluation:
    """The results in an earlier `--out` folder, for a paired comparison."""

    def __init__(self, folder: Path, queries: Sequence[Query], judge: Judge):
        """Raise before any prediction is made if the two evaluations are not comparable."""
        try:
            scores = json.loads((folder / "scores.json").read_bytes())
            self._model, their_judge = scores["model"], scores["judge"]
            with (folder / "predictions.jsonl").open("rb") as lines:
                rows = {row["key"]: row for row in (line.get("nextstate", line) for line in map(json.loads, lines))}
            answers = {key: (row["prediction"], bool(row["exact"]), float(row["score"])) for key, row in rows.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"--against {folder}: name the --out folder of a finished `nextstate eval`") from None
        if their_judge != judge.name:
            raise UserError(f"{folder} was judged by {their_judge}, not {judge.name}. Use the same judge for both")
        if missing := sum(key_of(query) not in answers for query in queries):
            raise UserError(
                f"{folder} lacks {missing:,} of these {len(queries):,} turns. Use the same DATA, --limit and --seed"
            )
        self._remarked = judge.rubric is not None and scores.get("rubric", 1) != judge.rubric
        if self._remarked:
            notice(f"{folder} was marked by another version of the offline rubric, so its predictions are marked again")
        self._rows = {}
        for query in queries:
            prediction, exact, marked = answers[key_of(query)]
            if self._remarked:
                marked = overall(score(query.trajectory, query.turn, prediction, judge.rubric or RUBRIC))
            self._rows[key_of(query)] = SimpleNamespace(score=marked, exact=exact)

    def compare(self, results: Sequence[TurnResult]) -> Figures:
        domains = grouped(results, lambda result: [result.domain])
        by_domain = {name: self._paired(rows) for name, rows in domains.items()}
        return {"against": self._model, "marked_again": self._remarked, **self._paired(results), "domains": by_domain}

    def _paired(self, results: Sequence[TurnResult]) -> Figures:
        return paired(results, [self._rows[key_of(result.query)] for result in results])


class SelfFed(WorldModel):
    """Replays the recorded actions on the model's own observations. It needs a query for every turn."""

    def __init__(self, model: WorldModel):
        self.name, self._model = f"{model.name} on its own predictions", model

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        depths = defaultdict(list)
        for index, query in enumerate(queries):
            depths[query.turn].append(index)
        histories: dict[int, list[Turn]] = defaultdict(list)
        for depth, indexes in sorted(depths.items()):
            asked = []
            for query in (queries[index] for index in indexes):
                turn, history = query.trajectory.turns[depth], histories[id(query.trajectory)]
                # A recorded state after the first would put the episode back on the real track.
                history.append(turn.model_copy(update={"observation": "", "state": "" if depth else turn.state}))
                asked.append(Query(query.trajectory.model_copy(update={"turns": list(history)}), depth, query.seed))
            for place, prediction in self._model.predict(asked, temperature, max_new_tokens):
                history = histories[id(queries[indexes[place]].trajectory)]
                history[-1] = history[-1].model_copy(update={"observation": prediction.observation or ""})
                yield indexes[place], prediction


def by_depth(real: Sequence[TurnResult], own: Sequence[TurnResult]) -> list[Figures]:
    """The same turns with the real history and with the model's own, in bands of depth."""

    def band(result: TurnResult) -> list[int]:
        return [max(first for first in _DEPTHS if first <= result.query.turn + 1)]

    bands, fed = [], grouped(own, band)
    for first, rows in grouped(real, band).items():
        last = max(result.query.turn + 1 for result in rows)
        label = f"{first}-{last}" if last > first else str(first)
        bands.append({"turns": label, "real": figures(rows), "own": figures(fed[first])})
    return bands
