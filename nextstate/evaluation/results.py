"""Predict and judge turns. A `TurnResult` holds one turn's answer and marks."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nextstate.data.trajectory import Trajectory, Turn
from nextstate.data.verifiers import verify
from nextstate.evaluation.tags import TurnKinds
from nextstate.hashing import digest
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.progress import progress
from nextstate.scoring.judge import Case, Judge
from nextstate.scoring.reward import RewardFunction, reward
from nextstate.scoring.rubric import DIMENSIONS, Marks, overall

_UNJUDGED_AT_MOST = 1024  # each holds its prompt in memory


@dataclass(frozen=True)
class TurnResult:
    query: Query
    answer: Answer
    scores: Marks | None
    """None if the model's server or the judge failed."""
    inferred: list[str] | None = None
    """The tags inferred for a turn whose source has none."""
    trivial: bool = False
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    """What each of the user's functions returned."""

    @property
    def tags(self) -> list[str]:
        return [*self.turn.tags, *(self.inferred or ())]

    @property
    def turn(self) -> Turn:
        return self.query.trajectory.turns[self.query.turn]

    @property
    def domain(self) -> str:
        return self.query.trajectory.domain

    @property
    def failed(self) -> bool:
        return self.scores is None

    @property
    def exact(self) -> bool:
        return self.answer.observation == self.turn.observation

    @cached_property
    def passed(self) -> bool:
        """The turn's verifier accepts the prediction. Without a verifier it must be exact."""
        if self.answer.observation is None or not self.turn.verifier:
            return self.exact
        return verify(self.turn.verifier, self.turn.observation, self.answer.observation)

    @property
    def case(self) -> Case:
        return Case(self.query.trajectory, self.query.turn, self.answer.observation)

    @property
    def score(self) -> float:
        """From 0 to 100. A failure counts as 0."""
        return overall(self.scores) if self.scores else 0.0

    @property
    def reward(self) -> float:
        return reward(self.case, self.scores)

    def judgement(self) -> dict[str, Any]:
        """The marks, under the names that AgentWorldBench's script gives them."""
        if self.scores is None:
            return {"total_score": 0, "failed": 1.0, "error_message": self.answer.error or "the judge failed"}
        return {**self.scores, "total_score": sum(self.scores.values()) / len(DIMENSIONS), "failed": 0.0}

    def outcome(self) -> dict[str, Any]:
        return {
            "key": key_of(self.query),
            "prediction": self.answer.observation,
            "reasoning": self.answer.reasoning,
            "truncated": self.answer.truncated,
            "exact": self.exact,
            "passed": self.passed,
            "score": self.score,
            "source": self.answer.source,
            "confidence": self.answer.confidence,
            "trivial": self.trivial,
            "metrics": dict(self.metrics),
        }

    def row(self) -> dict[str, Any]:
        """A line of `predictions.jsonl`."""
        place = {"id": self.query.trajectory.id, "domain": self.domain, "turn": self.query.turn + 1}
        asked = {"tags": self.tags, "action": self.turn.action, "truth": self.turn.observation}
        return {**place, **asked, **self.outcome(), **self.judgement(), "gen": self.answer.raw}


def key_of(query: Query) -> str:
    """An id of the turn that is the same in every evaluation."""
    trajectory, turn = query.trajectory, query.trajectory.turns[query.turn]
    return f"{digest(trajectory.domain, trajectory.id, query.turn, turn.action, turn.observation):016x}"


def every_turn(trajectories: Iterable[Trajectory], seed: int, samples: int = 1) -> list[Query]:
    """Queries for all turns. Seeds depend on the turn alone, so two models get the same random numbers."""
    return [
        Query(trajectory, turn, digest(seed, trajectory.id, turn, sample))
        for trajectory in trajectories
        for turn in range(len(trajectory.turns))
        for sample in range(samples)
    ]


def predict_and_judge(
    model: WorldModel,
    queries: Sequence[Query],
    judge: Judge,
    temperature: float = 0.0,
    max_new_tokens: int | None = None,
) -> list[TurnResult]:
    """One result a query, in their order. Each answer goes to the judge while later ones are being written."""
    results: dict[int, TurnResult] = {}
    kinds = TurnKinds(query.trajectory for query in queries)
    judging: deque[tuple[int, Answer, Future[Marks | None] | None]] = deque()

    with progress(f"Evaluating {model.name}", len(queries)) as advance:

        def collect(leave: int) -> None:
            while judging and (len(judging) > leave or judging[0][2] is None or judging[0][2].done()):
                index, answer, verdict = judging.popleft()
                query, marks = queries[index], verdict.result() if verdict else None
                place = query.trajectory, query.turn
                results[index] = TurnResult(query, answer, marks, kinds.inferred(*place), kinds.is_trivial(*place))
                advance()

        for index, answer in model.predict(queries, temperature, max_new_tokens):
            query = queries[index]
            case = Case(query.trajectory, query.turn, answer.observation)
            judging.append((index, answer, None if answer.error else judge.submit(case)))
            collect(leave=_UNJUDGED_AT_MOST)
        collect(leave=0)
    return [results[index] for index in range(len(queries))]


def rejudge(results: Iterable[TurnResult], judge: Judge) -> list[TurnResult]:
    return [row if row.answer.error else replace(row, scores=judge.submit(row.case).result()) for row in results]


def with_metrics(results: list[TurnResult], functions: Sequence[RewardFunction], threads: int) -> list[TurnResult]:
    """Add the value of each of the user's functions. As in GSPO, an answer without an observation gets 0."""

    def measure(result: TurnResult) -> TurnResult:
        answered = result.answer.observation is not None
        return replace(result, metrics={each.name: each(result.case) if answered else 0.0 for each in functions})

    with ThreadPoolExecutor(threads, "metric") as pool:
        return list(pool.map(measure, results)) if functions else results
