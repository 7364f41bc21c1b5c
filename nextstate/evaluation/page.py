"""The report as one HTML file, with no scripts and nothing to fetch, and its training curves as SVG line charts."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from nextstate.atomic import write_text
from nextstate.data.actions import plain
from nextstate.evaluation import tables
from nextstate.evaluation.examples import mark
from nextstate.evaluation.trust import Figures

WIDTH, HEIGHT = 270, 120
_MAX_POINTS = 200
_TITLES = {
    "reward": "Reward (0 to 25)",
    "reward/": "Reward by dimension",
    "loss": "Loss",
    "validation_loss": "Validation loss",
    "validation_loss/": "Validation loss by domain",
    "validation_score": "Validation score",
    "validation_score/": "Validation score by domain",
    "validation_reward": "Validation reward",
    "clip_fraction": "Clip fraction",
    "entropy": "Entropy",
    "length": "Answer length, tokens",
    "expert_load_max": "Busiest expert's load",
    "tokens_per_second": "Tokens a second",
}


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nextstate.evaluation"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        tables=tables, mark=mark, confidence_charts=confidence_charts, plain=plain, plot=(WIDTH, HEIGHT)
    )
    write_text(path, environment.get_template(template).render(values))


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, str]
    """Each line's name, and its points as SVG reads them."""
    ticks: list[tuple[float, str]]
    """Heights in the plot, with their labels."""
    ends: tuple[str, str]
    """The labels of the horizontal axis."""
    last: float | None
    """Where a chart with one line ends."""


def read_metrics(path: Path) -> dict[str, dict[int, float]]:
    """Each metric's finite values by step. A step that a resume repeated counts once."""
    metrics: dict[str, dict[int, float]] = defaultdict(dict)
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            values = json.loads(line)
        except ValueError:  # a kill cut the line short
            continue
        for name, value in values.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                metrics[name][values["step"]] = value
    return metrics


def charts(metrics: dict[str, dict[int, float]]) -> list[Chart]:
    found = []
    for key, title in _TITLES.items():
        names = [name for name in metrics if (name.startswith(key) if key.endswith("/") else name == key)]
        if len(names) > title.endswith("by domain"):  # one domain's line is that of the whole
            found.append(_chart(title, {name.removeprefix(key): metrics[name] for name in names}))
    return found


def confidence_charts(models: Mapping[str, Figures]) -> list[Chart]:
    """Accuracy against the share answered, and against the stated confidence, for the models that state one."""
    known = {name: summary["confidence"] for name, summary in models.items() if summary["confidence"]}
    if not known:
        return []
    curves = {name: {round(100 * share): 100 * right for share, right in own["curve"]} for name, own in known.items()}
    bins = {
        name: {round(100 * each["confidence"]): 100 * each["right"] for each in own["bins"]}
        for name, own in known.items()
    }
    return [
        replace(_chart("Right, %, by the share answered", curves, ("the surest {}%", "all")), last=None),
        _chart("Right, %, by stated confidence", bins | {"perfect calibration": {0: 0, 100: 100}}, ("{}%", "{}%")),
    ]


def _thin(values: dict[int, float]) -> np.ndarray:
    """[points, 2] of step and value. Neighbouring steps of a long run are averaged."""
    points = np.array(sorted(values.items()), dtype=float)
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MAX_POINTS))])


def _chart(title: str, series: dict[str, dict[int, float]], axis: tuple[str, str] = ("step {}", "{}")) -> Chart:
    lines = {name: _thin(values) for name, values in series.items()}
    points = np.concatenate(list(lines.values()))
    first, last = min(map(min, series.values())), max(map(max, series.values()))
    ticks = _round_ticks(points[:, 1].min(), points[:, 1].max())

    def place(step: float, value: float) -> tuple[float, float]:
        across = (step - first) / (last - first) if last > first else 0.5
        return round(WIDTH * across, 1), round(HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)

    # The first point is repeated, so that a run of one step is drawn as a dot.
    drawn = {
        name: " ".join("{},{}".format(*place(*point)) for point in [line[0], *line]) for name, line in lines.items()
    }
    labels = [(place(first, tick)[1], f"{tick / 1000:g}k" if abs(tick) >= 10_000 else f"{tick:.4g}") for tick in ticks]
    ends = axis[0].format(first), axis[1].format(last)
    return Chart(title, drawn, labels, ends, float(points[-1, 1]) if len(lines) == 1 else None)


def _round_ticks(low: float, high: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        high = low + (abs(low) or 1) / 2
    power = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4 >= high - low - 1e-12 * power)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
