"""Draw the plots of docs/results.md from what the runs wrote. Bars and points carry their 95% intervals.

python benchmarks/plots.py --run runs/seven --study runs/study --agents runs/sim-to-real --out docs/images
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

GREYS, BLUES = ["#cfcfcf", "#8c8c8c"], ["#a6c8e8", "#5b9bd5", "#1f4e8c"]
mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nextstate", "font.size": 9, "font.family": "sans-serif"})
mpl.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.constrained_layout.use": True})


def spans(points: list[tuple[float, list[float] | None]], scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The means, and how far each interval reaches below and above, [2, points]."""
    means = np.array([mean for mean, _ in points])
    bounds = np.array([interval or [mean, mean] for mean, interval in points])
    return scale * means, scale * np.abs(bounds.T - means)


def domains(report: dict[str, Any]) -> Figure:
    parts = {"the logs alone": "logs_alone", "the model alone": "model_alone", "both": "both"}
    figure = Figure((9, 5))
    models = report["baselines"] | {label: report["grounding"][key] for label, key in parts.items()}
    names, width = list(report["stages"][report["final"]]["domains"]), 0.85 / len(models)
    measures = [("score", "offline rubric's score", 1), ("exact", "exact match, %", 100)]
    for axes, (measure, label, scale) in zip(figure.subplots(2), measures, strict=True):
        for place, (model, summary) in enumerate(models.items()):
            groups = [summary["domains"][name] for name in names]
            means, errors = spans([(group[measure], group["intervals"][measure]) for group in groups], scale)
            at = np.arange(len(names)) + (place - (len(models) - 1) / 2) * width
            axes.bar(at, means, width, yerr=errors, color=(GREYS + BLUES)[place], label=model, error_kw={"lw": 0.7})
        axes.set(xticks=range(len(names)), xticklabels=names, ylabel=label, ylim=(0, 100))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(models), frameon=False)
    return figure


def ablations(study: dict[str, Any]) -> Figure:
    figure, variants = Figure((9, 2.6)), dict(list(study["variants"].items())[1:])
    measures = [("exact", "greedy exact match, points", 100), ("reward", "sampled reward, of 25", 1)]
    for axes, (measure, label, scale) in zip(figure.subplots(1, 2, sharey=True), measures, strict=True):
        changes = [variant[measure]["change"] for variant in variants.values()]
        means, errors = spans([(change["mean"], change["interval"]) for change in changes], scale)
        axes.axvline(0, color=GREYS[1], lw=0.8)
        axes.errorbar(means, list(variants), xerr=errors, fmt="o", color=BLUES[2], capsize=2)
        axes.set(xlabel=f"{label}, against the baseline", ylim=(len(variants) - 0.5, -0.5))
    return figure


def agents(results: dict[str, Any]) -> Figure:
    figure, tables = Figure((9, 2.4)), results["tables"]
    for axes, (title, arms) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items(), strict=True):
        means, errors = spans([(arm["mean"], arm["interval"]) for arm in arms.values()], 100)
        colours = [GREYS[0] if "untrained" in name else GREYS[1] if name == "real" else BLUES[1] for name in arms]
        axes.barh(list(arms), means, xerr=errors, color=colours, error_kw={"lw": 0.7})
        axes.set(title=title, xlabel="tasks solved, %", xlim=(0, 100), ylim=(len(arms) - 0.4, -0.6))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path, help="of `nextstate run`")
    parser.add_argument("--study", type=Path, help="of `nextstate ablate`")
    parser.add_argument("--agents", type=Path, help="of sim_to_real.py")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    plots = [(domains, options.run, "report.json"), (ablations, options.study, "ablations.json")]
    for draw, folder, name in [*plots, (agents, options.agents, "results.json")]:
        if folder:
            figure = draw(json.loads((folder / name).read_bytes()))
            figure.savefig(options.out / f"{draw.__name__}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
