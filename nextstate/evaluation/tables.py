"""Figures as tables of text, which the terminal and the report both show."""

from collections.abc import Mapping

from nextstate.evaluation.summary import AXES, Figures
from nextstate.printing import Cell, Row, Table
from nextstate.scoring.rubric import DIMENSIONS

NO_TRAINING_DATA = "The nearest-training-turn baseline is absent: this model's training data is not known."


def cell(figures: Figures | None, name: str, intervals: bool = True) -> Cell:
    if figures is None:
        return Cell("-")
    scale, unit = (100, "%") if name in ("exact", "passed") else (1, "")
    bounds = figures["intervals"][name] if intervals else None
    interval = f"{bounds[0] * scale:.1f}-{bounds[1] * scale:.1f}" if bounds else ""
    return Cell(f"{figures[name] * scale:.1f}{unit}", interval, figures[name] * scale / 100)


def headline(
    models: Mapping[str, Figures], baselines: Mapping[str, Figures | None], title: str = "Beside the baselines"
) -> Table:
    stateful = any("stateful" in summary["tags"] for summary in models.values())

    def row(name: str, summary: Figures, baseline: bool) -> Row:
        on_stateful = [cell(summary["tags"]["stateful"], "exact")] if stateful else []
        return Row(name, [cell(summary, "exact"), *on_stateful, cell(summary, "overall")], baseline)

    rows = [row(name, summary, True) for name, summary in baselines.items() if summary]
    rows += [row(name, summary, False) for name, summary in models.items()]
    columns = ["exact match", *(["exact, stateful"] if stateful else []), "score"]
    return Table(title, columns, rows, "" if all(baselines.values()) else NO_TRAINING_DATA)


def breakdown(title: str, groups: Mapping[str, Figures]) -> Table:
    """One model's exact match, score and five dimensions in each group of turns."""
    names = ("exact", "score", *DIMENSIONS)
    rows = [
        Row(name, [Cell(f"{group['rows']:,}"), *(cell(group, measure) for measure in names)])
        for name, group in groups.items()
    ]
    return Table(title, ["turns", "exact match", *names[1:]], rows)


def across(
    title: str, part: str, measure: str, models: Mapping[str, Figures], baselines: Mapping[str, Figures | None]
) -> Table:
    """One measure in each of the `domains` or `tags`, for every model and baseline."""
    summaries = {name: summary for name, summary in {**baselines, **models}.items() if summary}
    names = next(iter(models.values()))[part]
    rows = [Row(name, [cell(summary[part].get(name), measure) for summary in summaries.values()]) for name in names]
    return Table(title, list(summaries), rows)


def axes(summary: Figures) -> Table:
    tags = summary["tags"]
    rows = [
        Row(f"{meaning} ({axis})", [Cell(f"{tags[axis]['rows']:,}"), cell(tags[axis], "passed")])
        for axis, meaning in AXES.items()
        if axis in tags
    ]
    missing = ", ".join(axis for axis in AXES if axis not in tags)
    note = f"Not measured, since no turn has the tag: {missing}." if missing else ""
    return Table("Rule-based checks", ["turns", "passed"], rows, note)


def worst_actions(summary: Figures) -> Table:
    several = len(summary["domains"]) > 1
    rows = [
        Row(
            f"{group['domain']}: {group['action']}" if several else group["action"],
            [Cell(f"{group['rows']:,}"), cell(group, "exact"), cell(group, "score")],
        )
        for group in summary["worst_actions"]
    ]
    return Table("Worst commands and tools", ["turns", "exact match", "score"], rows)


def depths(by_depth: list[Figures]) -> Table:
    rows = []
    for depth in by_depth:
        cells = [cell(depth[history], name) for name in ("exact", "score") for history in ("real", "own")]
        rows.append(Row(f"turn {depth['turns']}", [Cell(f"{depth['real']['rows']:,}"), *cells]))
    columns = ["turns", "exact, real history", "exact, own history", "score, real history", "score, own history"]
    return Table("Fed its own predictions", columns, rows)


_GAINS = (("reward", "reward (0-25)", 1, 2), ("score", "score", 1, 1), ("exact", "exact match, %", 100, 1))


def gain(title: str, comparison: Figures, before: str, after: str) -> Table:
    """A paired comparison, with whether each interval excludes zero."""
    rows = []
    for measure, label, scale, digits in _GAINS:
        if figures := comparison.get(measure):
            levels = [Cell(f"{figures[name] * scale:.{digits}f}") for name in ("before", "after")]
            rows.append(Row(label, [*levels, *_change(figures["gain"], figures["intervals"]["gain"], scale, digits)]))
    return Table(title, [before, after, "paired gain", "verdict"], rows)


def ablations(variants: Mapping[str, Figures]) -> list[Table]:
    """A table for each measure: every variant's level, and its paired difference from the first."""
    found = []
    for measure, label, scale, digits in reversed(_GAINS):
        rows = []
        for name, variant in variants.items():
            if figures := variant.get(measure):
                interval = " to ".join(f"{bound * scale:.{digits}f}" for bound in figures["interval"] or [])
                paired = figures["change"]
                change = paired and _change(paired["mean"], paired["interval"], scale, digits)
                cells = [Cell(f"{figures['mean'] * scale:.{digits}f}", interval), *(change or [Cell(""), Cell("")])]
                rows.append(Row(name, cells, baseline=not change))
        title = f"{'Sampled at temperature 1' if measure == 'reward' else 'Greedy'}: {label}"
        found.append(Table(title, ["mean", "against the baseline", "verdict"], rows))
    return found


def _change(mean: float, bounds: list[float] | None, scale: float, digits: int) -> list[Cell]:
    interval = " to ".join(f"{bound * scale:+.{digits}f}" for bound in bounds or [])
    verdict = "better" if bounds and bounds[0] > 0 else "worse" if bounds and bounds[1] < 0 else "unclear"
    return [Cell(f"{mean * scale:+.{digits}f}", interval), Cell("same" if bounds == [0, 0] else verdict)]


def unusable_answers(summary: Figures) -> str:
    """Count the answers that failed, had no tags or were cut off."""
    parts = [f"{summary['failed']:,} failed", f"{summary['untagged']:,} without a tagged observation"]
    if summary["truncated"] is not None:
        parts.append(f"{summary['truncated']:,} cut off by the token limit")
    return f"Of {summary['rows']:,} answers: {', '.join(parts)}."
