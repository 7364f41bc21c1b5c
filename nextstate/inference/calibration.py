"""How likely a model's answer is to be right, from its log-probs and from how familiar the action is.

    confidence = sigmoid(w0 + w1 logit(p) + w2 log(tokens)),   p = the model's probability of its whole answer

The weights are fitted on held-out tasks. Those seldom hold a command or tool that training lacked, and a model is often
sure of itself there, so the confidence for such actions is capped at their own measured accuracy.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import ValidationError

from nextstate.atomic import write_json
from nextstate.data.actions import kind_of, parse_json
from nextstate.errors import UserError, describe_invalid
from nextstate.settings import Settings

FILE = "confidence.json"
_UNFITTED = (0.0, 1.0, 0.0)
_FAMILIAR_FROM = 3  # uses of a command or tool. A rarer first word could be one episode's private text
_MOST_KINDS = 2000
Leads = bool | list[str]
"""In which domains a model guesses better than the logs: all, none, or those named."""


class Likelihood(NamedTuple):
    logprob: float
    """Of the whole answer, without its reasoning."""
    tokens: int


class Calibration(Settings):
    version: Literal[1] = 1
    weights: tuple[float, float, float] = _UNFITTED
    """The defaults give the model's own probability."""
    familiar: list[str] | None = None
    """The commands and tools of the training data."""
    unfamiliar: float = 0.1
    """The most confidence for any other action, and for an answer that opens as JSON and does not parse."""
    leads: Leads | None = None
    """Where the model's answers scored higher on turns that the logs were unsure of. None if that was not compared."""
    draft_bonus: float = 0.0
    """How firmly its answers keep to the logs' draft: what is added to the logit of the draft's next token."""
    turns: int = 0
    """How many held-out turns it was fitted on."""

    def confidence(self, action: str, observation: str, likelihood: Likelihood) -> float:
        fitted = 1 / (1 + math.exp(-float(np.dot(self.weights, _features(likelihood)))))
        return fitted if self._is_usual(action, observation) else min(fitted, self.unfamiliar)

    def _is_usual(self, action: str, observation: str) -> bool:
        broken = observation.startswith(('{"', '[{"')) and "\n" not in observation and parse_json(observation) is None
        return not broken and (self.familiar is None or kind_of(action) in self.familiar)

    @classmethod
    def fit(cls, trained_on: Iterable[str], answers: Sequence[tuple[str, str, Likelihood, bool]]) -> Self:
        """From the training actions, and held-out rows of action, answer, its likelihood and whether it was right."""
        kinds = Counter(map(kind_of, trained_on)).most_common(_MOST_KINDS)
        known = cls(familiar=sorted(kind for kind, uses in kinds if uses >= _FAMILIAR_FROM))
        usual = np.array([known._is_usual(action, answer) for action, answer, _, _ in answers], bool)
        right = np.array([row[3] for row in answers], float)
        x, y = np.array([_features(row[2]) for row in answers]).reshape(-1, 3)[usual], right[usual]
        # Newton's method, with a prior at the model's own probability, which is what remains with few rows.
        weights = prior = np.array(_UNFITTED)
        for _ in range(200):
            p = 1 / (1 + np.exp(-np.clip(x @ weights, -30, 30)))
            step = np.linalg.solve(x.T * (p * (1 - p)) @ x + np.eye(3), x.T @ (p - y) + weights - prior)
            weights = weights - step / max(1, 4 * np.abs(step).max())
        unfamiliar = (right[~usual].sum() + 0.5) / ((~usual).sum() + 5)
        fitted = {"weights": tuple(weights.tolist()), "unfamiliar": float(unfamiliar), "turns": len(answers)}
        return known.model_copy(update=fitted)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / FILE).read_bytes()) if (folder / FILE).exists() else None
        except ValidationError as error:
            raise UserError(f"{folder / FILE}: {describe_invalid(error)}. Upgrade nextstate, or delete it") from None

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump())


def _features(likelihood: Likelihood) -> list[float]:
    logprob = min(max(likelihood.logprob, -20), -1e-6)
    return [1, logprob - math.log(-math.expm1(logprob)), math.log(max(1, likelihood.tokens))]
