"""Figures as tables of text, which the terminal and the report both show."""

from collections.abc import Callable, Mapping
from functools import partial

from nextstate.evaluation.baselines import RepeatLast
from nextstate.evaluation.summary import AXES
from nextstate.evaluation.trust import SURE, Figures
from nextstate.printing import Cell, Row, Table
from nextstate.scoring.rubric import DIMENSIONS

LOGS_ALONE = "the logs alone"
NO_TRAINING_DATA = "The nearest-training-turn baseline is absent: this model's training data is not known."


def cell(figures: Figures | None, name: str, intervals: bool = True) -> Cell:
    if figures is None:
        return Cell("-")
    scale, unit = (100, "%") if name in ("exact", "passed", "mean") else (1, "")
    bounds = figures["intervals"][name] if intervals else None
    interval = f"{bounds[0] * scale:.1f}-{bounds[1] * scale:.1f}" if bounds else ""
    return Cell(f"{figures[name] * scale:.1f}{unit}", interval, figures[name] * scale / 100)


def verdict(subject: str, summary: Figures, lookup: Figures) -> str:
    """One sentence: whether it beats a look-up, how often it is sure and right, and where it fails."""
    gain, name = lookup["score"], lookup["name"]
    relation = {"better": "beats", "worse": "loses to", "same": "equals", "unclear": "cannot be told apart from"}
    rivals = {LOGS_ALONE: LOGS_ALONE, RepeatLast.name: "repeating the last observation"}
    rival = rivals.get(name, "a look-up of similar actions")
    clauses = [
        f"{subject} {relation[_direction(gain['intervals']['gain'])]} {rival}, "
        f"with a score of {gain['after']:.1f} against {gain['before']:.1f}"
    ]
    if not summary["confidence"]:
        clauses.append(f"it is right on {summary['passed']:.0%} of turns, and does not say when it is sure")
    elif (sure := next(each for each in summary["confidence"]["thresholds"] if each["min_confidence"] == SURE))[
        "right"
    ]:
        clauses.append(
            f"it is sure on {sure['answered']:.0%} of turns, and right on {sure['right']['mean']:.1%} of those"
        )
    else:
        clauses.append(f"it is right on {summary['passed']:.0%} of turns, and never sure")
    faults = []
    if worst := [f"“{each['action']}”" for each in summary["worst_actions"][:2]]:
        faults.append(f"does worst on {' and '.join(worst)}")
    if (lies := summary["false_success"]) and lies["mean"]:
        faults.append(f"reports success for {round(lies['mean'] * lies['rows']):,} of {lies['rows']:,} real failures")
    return "; ".join([*clauses, *([f"it {', and '.join(faults)}"] if faults else [])]) + "."


def headline(
    models: Mapping[str, Figures], baselines: Mapping[str, Figures | None], title: str = "Beside the baselines"
) -> Table:
    first = next(iter(models.values()))
    columns: dict[str, Callable[[Figures], Cell]] = {"exact match": lambda summary: cell(summary, "exact")}
    if first["trivial"] and first["nontrivial"]:
        columns["exact, not trivial"] = lambda summary: cell(summary["nontrivial"], "exact")
    if "stateful" in first["tags"]:
        columns["exact, stateful"] = lambda summary: cell(summary["tags"].get("stateful"), "exact")
    columns["score"] = lambda summary: cell(summary, "overall")
    columns |= {name: partial(_metric, name) for name in first["metrics"]}
    rows = [
        Row(name, [column(summary) for column in columns.values()], baseline=name in baselines)
        for name, summary in {**baselines, **models}.items()
        if summary
    ]
    notes = [] if all(baselines.values()) else [NO_TRAINING_DATA]
    notes += [
        f"{name} returned None for {metric['failed']:,} turns, which count as 0."
        for name, metric in list(models.values())[-1]["metrics"].items()
        if metric["failed"]
    ]
    return Table(title, list(columns), rows, " ".join(notes))


def _metric(name: str, summary: Figures) -> Cell:
    metric = summary["metrics"][name]
    interval = "-".join(f"{bound:.3f}" for bound in metric["intervals"]["mean"] or [])
    return Cell(f"{metric['mean']:.3f}", interval, metric["mean"])


_RATES = {
    "false_success": ("false success", "a real failure answered as a success"),
    "false_failure": ("false failure", "a real success answered as a failure"),
    "json_parses": ("JSON parses", "the truth is JSON, and so is the answer"),
    "json_shape": ("JSON has the usual shape", "the answer has the keys and types of a real reply of that tool"),
}


def rates(models: Mapping[str, Figures]) -> Table:
    """Each model's false successes and failures, and its well-formed JSON."""
    first = next(iter(models.values()))
    known = {key: _RATES[key] for key in _RATES if first[key]}
    rows = [Row(name, [cell(summary[key], "mean") for key in known]) for name, summary in models.items()]
    notes = [
        f"{label[0].upper()}{label[1:]}: {meaning} (of {first[key]['rows']:,} turns)."
        for key, (label, meaning) in known.items()
    ]
    return Table("Outcomes and form", [label for label, _ in known.values()], rows, " ".join(notes))


def thresholds(name: str, summary: Figures) -> Table:
    """Accuracy against the share answered, if answers below each confidence are refused."""
    if not (confidence := summary["confidence"]):
        return Table("When it is sure", [], [], f"The answers of {name} have no confidence.")
    rows = [
        Row(f"confidence ≥ {each['min_confidence']:g}", [_share(each["answered"]), cell(each["right"], "mean")])
        for each in confidence["thresholds"]
    ]
    note = f"On average, confidence is {confidence['calibration_error']:.1%} away from the share that is right."
    if confidence["auroc"] is not None:
        note += f" AUROC, the chance that a right answer is more confident than a wrong one: {confidence['auroc']:.3f}."
    return Table(f"When it is sure: {name}", ["share answered", "right"], rows, note)


def sources(summary: Figures) -> Table:
    """Shown only if the logs gave some of the answers."""
    rows = [
        Row(name, [_share(group["rows"] / summary["rows"]), cell(group, "passed"), cell(group, "score")])
        for name, group in summary["sources"].items()
    ]
    return Table(
        "By source of the answer",
        ["share of turns", "right", "score"],
        rows if summary["sources"].keys() - {"model"} else [],
    )


def _share(share: float) -> Cell:
    return Cell(f"{share:.1%}", share=share)


def kinds(summary: Figures) -> dict[str, Figures]:
    """The figures of each tag, and of the trivial turns and the others."""
    apart = {"trivial": summary["trivial"], "not trivial": summary["nontrivial"]}
    return summary["tags"] | (apart if all(apart.values()) else {})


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
    if summary["inferred_tags"]:
        note = f"These logs have no tags of their own, so the tags are inferred from the text. {note}".strip()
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
    return [Cell(f"{mean * scale:+.{digits}f}", interval), Cell(_direction(bounds))]


def _direction(bounds: list[float] | None) -> str:
    if not bounds or bounds == [0, 0]:
        return "same" if bounds else "unclear"
    return "better" if bounds[0] > 0 else "worse" if bounds[1] < 0 else "unclear"


def unusable_answers(summary: Figures) -> str:
    """Count the answers that failed, had no tags or were cut off."""
    parts = [f"{summary['failed']:,} failed", f"{summary['untagged']:,} without a tagged observation"]
    if summary["truncated"] is not None:
        parts.append(f"{summary['truncated']:,} cut off by the token limit")
    if summary["past_context"]:
        parts.append(f"{summary['past_context']:,} without their oldest turns, which did not fit the context")
    return f"Of {summary['rows']:,} answers: {', '.join(parts)}."
