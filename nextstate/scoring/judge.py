"""The interface of a judge, and the offline judge, which needs no model."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from nextstate.data.trajectory import Trajectory
from nextstate.endpoint.reply import Usage
from nextstate.errors import UserError
from nextstate.scoring.rubric import VERSION, Marks, overall, score

_Value = TypeVar("_Value")
_PASSES_FOR_REAL = 4.0


@dataclass(frozen=True)
class Case:
    """A prediction of the observation of one turn, counted from 0."""

    trajectory: Trajectory
    turn: int
    prediction: str | None
    """The tagged observation alone, never the reasoning. None if the answer had none."""

    @property
    def truth(self) -> str:
        return self.trajectory.turns[self.turn].observation


class Judge(Protocol):
    name: str

    @property
    def rubric(self) -> int | None:
        """The version of the offline rubric. None for an LLM judge."""

    def submit(self, case: Case) -> Future[Marks | None]:
        """Start judging and return at once, so that judging overlaps generation. None means that the judge failed."""


class ComparingJudge(Judge, Protocol):
    """A judge that can also give the two weaker rewards. Both take a case that has a prediction."""

    usage: Usage
    failures: Counter[str]
    """Failed judgements, by reason."""

    def prefers(self, case: Case, rival: str) -> Future[float | None]:
        """1 if the prediction is nearer to the truth than `rival` is, 0 if it is further, and 0.5 for a tie."""

    def takes_for_real(self, case: Case) -> Future[float | None]:
        """1 if the prediction passes for the environment's own output, and else 0."""


def settled(work: Callable[[], _Value]) -> Future[_Value]:
    """Run `work` now. A `UserError` is kept in the future: raising it mid-step would leave other ranks waiting."""
    future: Future[_Value] = Future()
    try:
        future.set_result(work())
    except UserError as error:
        future.set_exception(error)
    return future


class OfflineJudge:
    """The deterministic rubric of `rubric`. It never fails."""

    name = "offline rubric"

    def __init__(self, rubric: int = VERSION):
        self.rubric, self.usage, self.failures = rubric, Usage(), Counter[str]()

    def _marks(self, case: Case, prediction: str | None) -> Marks:
        return score(case.trajectory, case.turn, prediction, self.rubric)

    def submit(self, case: Case) -> Future[Marks | None]:
        return settled(lambda: self._marks(case, case.prediction))

    def prefers(self, case: Case, rival: str) -> Future[float | None]:
        def compare() -> float:
            ours, theirs = (overall(self._marks(case, text)) for text in (case.prediction, rival))
            return 0.5 if ours == theirs else float(ours > theirs)

        return settled(compare)

    def takes_for_real(self, case: Case) -> Future[float | None]:
        """An answer passes if its format and realism marks are both 4 or more."""

        def looks_real() -> float:
            marks = self._marks(case, case.prediction)
            return float(min(marks["format"], marks["realism"]) >= _PASSES_FOR_REAL)

        return settled(looks_real)
