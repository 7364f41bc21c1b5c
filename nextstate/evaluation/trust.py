"""How far answers can be trusted: false successes, well-formed JSON, and how well confidence predicts being right.

An answer is right if it is exact, or if the turn's verifier accepts it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nextstate.data.actions import kind_of, parse_json
from nextstate.data.outcomes import is_failure, misreports_outcome
from nextstate.evaluation.results import TurnResult
from nextstate.scoring.intervals import estimate

Figures = dict[str, Any]
SURE = 0.9
_THRESHOLDS = (0.0, 0.5, 0.7, SURE, 0.99)
_BINS, _CURVE_POINTS = 10, 20


def mean_of(results: Sequence[TurnResult], value: Callable[[TurnResult], float]) -> Figures | None:
    """The mean over these rows, with its interval. None if there are no rows."""
    if not results:
        return None
    owners: list[Hashable] = [(result.domain, result.query.trajectory.id) for result in results]
    ((mean, interval),) = estimate([[value(result)] for result in results], owners)
    return {"rows": len(results), "mean": mean, "intervals": {"mean": interval}}


def outcome_rates(results: Sequence[TurnResult]) -> Figures:
    """The share of real failures that are answered as successes, and the reverse. No answer at all is neither."""

    def misreported(result: TurnResult) -> bool:
        answer = result.answer.observation
        return answer is not None and not result.passed and misreports_outcome(result.turn.observation, answer)

    by_failure = defaultdict(list)
    for result in results:
        by_failure[is_failure(result.turn.observation)].append(result)
    return {
        "false_success": mean_of(by_failure[True], misreported),
        "false_failure": mean_of(by_failure[False], misreported),
    }


def json_rates(results: Sequence[TurnResult]) -> Figures:
    """Where the truth is JSON: the share of answers that parse, and that have a shape of the tool's real replies."""

    def tool(result: TurnResult) -> tuple[str, str]:
        return result.domain, kind_of(result.turn.action)

    def answered(result: TurnResult) -> Hashable:
        return _shape(parse_json(result.answer.observation or ""))

    rows, usual = [], defaultdict(set)
    for result in results:
        if (truth := parse_json(result.turn.observation)) is not None:
            rows.append(result)
            usual[tool(result)].add(_shape(truth))
    return {
        "json_parses": mean_of(rows, lambda result: answered(result) is not None),
        "json_shape": mean_of(rows, lambda result: answered(result) in usual[tool(result)]),
    }


def _shape(value: Any) -> Hashable:
    """An object's keys with the types of their values, or the shapes of a list's items. None for null."""
    if isinstance(value, dict):
        return frozenset((key, _type(item)) for key, item in value.items())
    return ("list", frozenset(map(_shape, value))) if isinstance(value, list) else _type(value)


def _type(value: Any) -> type | None:
    return None if value is None else float if type(value) is int else type(value)


def confidence_figures(results: Sequence[TurnResult]) -> Figures | None:
    """None if no answer has a confidence. Otherwise one that lacks it counts as 0, since a threshold refuses it."""
    if all(result.answer.confidence is None for result in results):
        return None
    confidence = np.array([result.answer.confidence or 0.0 for result in results])
    right = np.array([result.passed for result in results], float)
    # Answers of equal confidence have no order, so the curves run straight through each such group.
    _, group, sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    answered, hits = np.r_[0, sizes.cumsum()], np.r_[0, np.bincount(group, right).cumsum()]
    pairs = hits[-1] * (answered[-1] - hits[-1])
    area = np.diff(answered - hits) @ (hits[1:] + hits[:-1]) / 2
    counts = np.arange(1, _CURVE_POINTS + 1) / _CURVE_POINTS * len(results)
    places = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    bins = [
        {"rows": int(rows.sum()), "confidence": float(confidence[rows].mean()), "right": float(right[rows].mean())}
        for rows in (places == place for place in np.unique(places))
    ]

    def above(threshold: float) -> Figures:
        kept = [result for result, value in zip(results, confidence, strict=True) if value >= threshold]
        accuracy = mean_of(kept, lambda result: result.passed)
        return {"min_confidence": threshold, "answered": len(kept) / len(results), "right": accuracy}

    return {
        "auroc": float(area / pairs) if pairs else None,
        "calibration_error": sum(each["rows"] * abs(each["confidence"] - each["right"]) for each in bins)
        / len(results),
        "bins": bins,
        "thresholds": list(map(above, _THRESHOLDS)),
        "curve": np.column_stack([counts / len(results), np.interp(counts, answered, hits) / counts]).tolist(),
    }
