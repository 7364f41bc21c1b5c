"""From results to the figures of `scores.json`: by domain, by tag, on the rule-based axes, and the worst actions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from nextstate.data.actions import kind_of
from nextstate.evaluation.results import TurnResult
from nextstate.evaluation.trust import Figures, confidence_figures, json_rates, mean_of, outcome_rates
from nextstate.scoring.intervals import estimate
from nextstate.scoring.rubric import DIMENSIONS

AXES = {
    "control": "obeys a simulation instruction",
    "error": "fails where the real environment fails",
    "stateful": "respects state set in an earlier turn",
}
_WORST_SHOWN = 10
_WORST_AT_LEAST = 3
_Name = TypeVar("_Name", str, tuple[str, str], int)


def summarise(results: Sequence[TurnResult]) -> Figures:
    """`overall` and the dimensions are means of the domains; `exact` and `passed` are shares of all rows."""
    by_row = figures(results)
    by_domain = _named(("overall", *DIMENSIONS), [_marks(result) for result in results], results, by_domain=True)
    tags = {tag: figures(rows) for tag, rows in grouped(results, lambda result: result.tags).items()}
    answers = [result.answer for result in results]
    summary = {
        "overall": by_domain["overall"],
        "overall_by_row": by_row["score"],
        **by_row,
        **by_domain,
        "intervals": {**by_row["intervals"], **by_domain["intervals"]},
        "untagged": sum(answer.observation is None and not answer.error for answer in answers),
        "truncated": None if answers[0].truncated is None else sum(bool(answer.truncated) for answer in answers),
        "without_failed": _without_failed(results),
        "errors": dict(Counter(r.judgement()["error_message"] for r in results if r.failed).most_common(5)),
        "domains": {name: figures(rows) for name, rows in grouped(results, lambda result: [result.domain]).items()},
        "tags": tags,
        "axes": {axis: tags[axis]["passed"] if axis in tags else None for axis in AXES},
        "worst_actions": _worst_actions(results),
        "inferred_tags": any(result.inferred is not None for result in results),
        **split_trivial(results),
        **outcome_rates(results),
        **json_rates(results),
        "confidence": confidence_figures(results),
        "sources": {name: figures(rows) for name, rows in grouped(results, lambda r: [str(r.answer.source)]).items()},
        "past_context": sum(bool(answer.forgotten) for answer in answers),
        "metrics": {name: _metric(results, name) for name in results[0].metrics},
    }
    del summary["score"]
    summary["intervals"]["overall_by_row"] = summary["intervals"].pop("score")
    return summary


def figures(results: Sequence[TurnResult]) -> Figures:
    """Means over rows: the score and its dimensions from 0 to 100, `exact` and `passed` from 0 to 1."""
    table = [[result.exact, result.passed, *_marks(result)] for result in results]
    counts = {"rows": len(results), "failed": sum(result.failed for result in results)}
    return counts | _named(("exact", "passed", "score", *DIMENSIONS), table, results)


def split_trivial(results: Sequence[TurnResult]) -> Figures:
    """`figures` of the trivial turns and of the others. Either is None if there are none."""
    groups = grouped(results, lambda result: ["trivial" if result.trivial else "nontrivial"])
    return {name: figures(groups[name]) if name in groups else None for name in ("trivial", "nontrivial")}


def paired(
    results: Sequence[TurnResult], before: Sequence[Any], measures: Sequence[str] = ("score", "exact")
) -> Figures:
    """The gain of `results` over another model's on the same rows. The score is a mean of domains."""
    comparison: Figures = {"rows": len(results)}
    for measure in measures:
        pairs = ([float(getattr(row, measure)) for row in rows] for rows in zip(before, results, strict=True))
        table = [[old, new, new - old] for old, new in pairs]
        comparison[measure] = _named(("before", "after", "gain"), table, results, by_domain=measure == "score")
    return comparison


def grouped(
    results: Iterable[TurnResult], names: Callable[[TurnResult], Iterable[_Name]]
) -> dict[_Name, list[TurnResult]]:
    groups = defaultdict(list)
    for result in results:
        for name in set(names(result)):
            groups[name].append(result)
    return {name: groups[name] for name in sorted(groups)}


def _marks(result: TurnResult) -> list[float]:
    return [result.score, *((result.scores[name] - 1) * 25 if result.scores else 0.0 for name in DIMENSIONS)]


def _named(names: Sequence[str], table: Any, results: Sequence[TurnResult], by_domain: bool = False) -> Figures:
    owners: list[Hashable] = [(result.domain, result.query.trajectory.id) for result in results]
    estimates = estimate(table, owners, [result.domain for result in results] if by_domain else None)
    means = {name: mean for name, (mean, _) in zip(names, estimates, strict=True)}
    return means | {"intervals": {name: interval for name, (_, interval) in zip(names, estimates, strict=True)}}


def _metric(results: Sequence[TurnResult], name: str) -> Figures:
    """A turn for which the function returned None counts as 0, as it does in GSPO."""
    failed = sum(result.metrics[name] is None for result in results)
    return (mean_of(results, lambda result: result.metrics[name] or 0.0) or {}) | {"failed": failed}


def _mean_score(results: Sequence[TurnResult]) -> float:
    return sum(result.score for result in results) / len(results)


def _without_failed(results: Sequence[TurnResult]) -> Figures | None:
    """The averages without failed rows, as AgentWorldBench's script computes them."""
    if not (judged := [result for result in results if not result.failed]):
        return None
    domains = [_mean_score(rows) for rows in grouped(judged, lambda result: [result.domain]).values()]
    return {"overall": sum(domains) / len(domains), "overall_by_row": _mean_score(judged)}


def _worst_actions(results: Sequence[TurnResult]) -> list[Figures]:
    """The lowest-scoring commands and tools. Rows whose server or judge failed are left out."""
    judged = (result for result in results if not result.failed)
    kinds = grouped(judged, lambda result: [(result.domain, kind_of(result.turn.action))])
    ranked = sorted((_mean_score(rows), kind) for kind, rows in kinds.items() if len(rows) >= _WORST_AT_LEAST)
    worst = [kind for score, kind in ranked[:_WORST_SHOWN] if score < 100]
    return [{"domain": domain, "action": action, **figures(kinds[domain, action])} for domain, action in worst]
