"""The reward, from 0 to 25: (1 - w) * the judge's share + w * 25 * [the turn's verifier accepts].

The judge's share is 5 * the mean of the rubric's marks, or 25 * one of the other signals of `Rewards`.
"""

import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from nextstate.data.verifiers import verify
from nextstate.errors import UserError
from nextstate.hashing import digest
from nextstate.scoring.judge import Case, ComparingJudge, settled
from nextstate.scoring.rubric import DIMENSIONS, Marks

MAX_REWARD = 25.0
KINDS = ("rubric", "rule", "reference", "real-or-simulated")


def reward(case: Case, scores: Marks | None, rule_weight: float = 0.1) -> float:
    """No tagged observation, or a failed judgement, gives 0. A turn without a verifier has the rubric alone."""
    if case.prediction is None or scores is None:
        return 0.0
    return _mix(case, 5 * sum(scores[name] for name in DIMENSIONS) / len(DIMENSIONS), rule_weight)


def _mix(case: Case, judged: float, rule_weight: float) -> float:
    if not case.trajectory.turns[case.turn].verifier:
        return judged
    return (1 - rule_weight) * judged + rule_weight * MAX_REWARD * _passes(case)


def _passes(case: Case) -> bool:
    verifier = case.trajectory.turns[case.turn].verifier or {"kind": "exact"}
    return verify(verifier, case.truth, case.prediction or "")


@dataclass(frozen=True)
class Rewarded:
    value: float
    marks: Marks | None = None
    failed: bool = False


@dataclass(frozen=True)
class PendingReward:
    signal: Future[Any]
    """The judge's or the function's result."""
    finish: Callable[[Any], Rewarded]

    def __call__(self) -> Rewarded:
        return self.finish(self.signal.result())


class Rewards:
    def __init__(self, kind: str, rule_weight: float, judge: ComparingJudge, threads: Executor):
        """`kind` is one of `KINDS`, or names a user's function, which runs on `threads`."""
        self.kind, self.rule_weight, self.judge, self._threads = kind, rule_weight, judge, threads
        self._function = None if kind in KINDS else RewardFunction(kind)

    def start(self, case: Case, reference: str | None = None) -> PendingReward:
        """Begin judging, and return at once with a call that waits for the reward. Only that call can raise.

        `reference` is the first checkpoint's prediction of the same turn, if it made one.
        """
        if self.kind == "rubric":
            return PendingReward(
                self.judge.submit(case),
                lambda marks: Rewarded(reward(case, marks, self.rule_weight), marks, marks is None),
            )
        if case.prediction is None:
            return PendingReward(settled(lambda: 0.0), Rewarded)

        def finish(share: float | None) -> Rewarded:
            if share is None:
                return Rewarded(0.0, failed=True)
            return Rewarded(_mix(case, MAX_REWARD * share, self.rule_weight))

        return PendingReward(self._signal(case, reference), finish)

    def _signal(self, case: Case, reference: str | None) -> Future[float | None]:
        if self._function:
            return self._threads.submit(self._function, case)
        if self.kind == "rule":
            return settled(lambda: float(_passes(case)))
        if self.kind == "real-or-simulated":
            return self.judge.takes_for_real(case)
        return settled(lambda: 1.0) if reference is None else self.judge.prefers(case, reference)


class RewardFunction:
    """A user's function from a `Case` to a number from 0 to 1, named `FILE.py:NAME` or `MODULE:NAME`."""

    def __init__(self, name: str):
        self.name = name
        source, _, attribute = name.rpartition(":")
        if not source:
            raise UserError(f"{name}: name a function as FILE.py:NAME or MODULE:NAME")
        try:
            module = _load(Path(source).expanduser().resolve()) if source.endswith(".py") else _import(source)
            self._function: Callable[[Case], Any] = getattr(module, attribute)
        except Exception as error:
            raise UserError(f"cannot load {name}: {type(error).__name__}: {error}") from error
        if not callable(self._function):
            raise UserError(f"{name} is not a function")

    def __call__(self, case: Case) -> float | None:
        """None is a failed judgement. An exception or a value out of range raises a `UserError`."""
        where = f"trajectory {case.trajectory.id}, turn {case.turn + 1}"
        try:
            value = self._function(case)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise UserError(
                f"{self.name} raised {type(error).__name__}: {error} at {frame.filename}:{frame.lineno}, on {where}. "
                "Fix it, or return None for a case that it cannot judge"
            ) from None
        if value is None:
            return None
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a scalar of NumPy or torch
            value = value.item()
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise UserError(f"{self.name} returned {value!r:.80} on {where}. Return a number from 0 to 1, or None")
        return float(value)


def _import(module: str) -> ModuleType:
    """Also look in the current folder, as `python -m` does."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return import_module(module)


@cache
def _load(file: Path) -> ModuleType:
    """Run a file whose siblings can be imported, by `import helper` as in a script, or by `from . import helper`."""
    if (folder := str(file.parent)) not in sys.path:
        sys.path.insert(0, folder)
    name = f"nextstate_reward_{digest(str(file)):x}"
    spec = spec_from_file_location(name, file, submodule_search_locations=[folder])
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)  # dataclasses and pickle look a module up by its name
    spec.loader.exec_module(module)
    return module
