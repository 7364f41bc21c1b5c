"""The end of `nextstate ablate`: score each run's last model on the same turns, against the first variant."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from nextstate import printing
from nextstate.atomic import write_json
from nextstate.data.prepared import Prepared
from nextstate.evaluation import tables
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.evaluation.summary import Figures
from nextstate.inference.world_model import Query
from nextstate.progress import notice
from nextstate.runs.recipe import Recipe
from nextstate.runs.report import held_out_sample, load_local, stage_models
from nextstate.scoring.intervals import over_seeds
from nextstate.scoring.judge import Judge

VERSION = 1
_RANGES = {"exact": 1.0, "score": 100.0, "reward": 25.0}
_COUNTS = ("failed", "untagged")


def compare_runs(recipes: Mapping[str, Recipe], runs: Mapping[str, Sequence[Path]], out: Path) -> Figures:
    """Write `ablations.json` and print its tables. `runs` has a folder for each seed of each variant."""
    (first, baseline), settings = next(iter(recipes.items())), next(iter(recipes.values())).eval
    pool = Prepared(runs[first][0] / "data").pool("test")
    held_out = held_out_sample(pool, max(settings.trajectories, settings.sampled_trajectories), baseline.seed)
    greedy = every_turn(held_out[: settings.trajectories], baseline.seed)
    sampled = every_turn(held_out[: settings.sampled_trajectories], baseline.seed, settings.samples)
    for name, recipe in recipes.items():
        if recipe.data.pools != baseline.data.pools:
            notice(f"warning: {name} has other data.pools. If its test pool is smaller, it has trained on these turns")
    with baseline.judge.open(out / "cache") as judge:
        measure = partial(_measure, greedy, sampled, judge, settings.max_new_tokens)
        rows = {name: [measure(run) for run in folders] for name, folders in runs.items()}
    values = {name: {key: np.array([run[key] for run in seeds]) for key in seeds[0]} for name, seeds in rows.items()}
    before = baseline.flat()
    variants = {
        name: {
            "changes": {key: value for key, value in recipes[name].flat().items() if before.get(key) != value},
            "runs": [str(run.relative_to(out)) for run in runs[name]],
            **_summary(own, None if name == first else values[first], greedy, sampled),
        }
        for name, own in values.items()
    }
    seeds = [baseline.seed + number for number in range(len(runs[first]))]
    report = {
        "version": VERSION,
        "judge": judge.name,
        "rubric": judge.rubric,
        "seeds": seeds,
        "rows": len(greedy),
        "sampled_rows": len(sampled),
        "variants": variants,
    }
    write_json(out / "ablations.json", report)
    _print(report, out)
    return report


def _measure(
    greedy: list[Query], sampled: list[Query], judge: Judge, max_new_tokens: int | None, run: Path
) -> dict[str, list[float]]:
    """Each measure's value on each row."""
    *_, model = stage_models(run, cache(load_local), "/".join(run.parts[-2:]) + " ").values()
    results = predict_and_judge(model, greedy, judge, 0.0, max_new_tokens)
    drawn = predict_and_judge(model, sampled, judge, 1.0, max_new_tokens) if sampled else []
    return {
        "exact": [result.exact for result in results],
        "score": [result.score for result in results],
        "reward": [result.reward for result in drawn],
        "failed": [result.failed for result in (*results, *drawn)],
        "untagged": [result.answer.observation is None for result in results],
    }


def _summary(
    own: dict[str, np.ndarray], baseline: dict[str, np.ndarray] | None, greedy: list[Query], sampled: list[Query]
) -> Figures:
    """Each array is [seeds, rows]."""

    def figures(measure: str, queries: list[Query], domain: str | None = None) -> Figures:
        chosen = [row for row, query in enumerate(queries) if domain in (None, query.trajectory.domain)]
        owners = [(queries[row].trajectory.domain, queries[row].trajectory.id) for row in chosen]
        # As in scores.json, the score is a mean of domains, and the others are means of rows.
        estimate = partial(
            over_seeds, trajectories=owners, domains=[name for name, _ in owners] if measure == "score" else None
        )
        values = own[measure][:, chosen].astype(float)
        mean, bounds = estimate(values)
        change = estimate(values - baseline[measure][:, chosen]) if baseline else None
        return {
            "mean": mean,
            "interval": bounds and np.clip(bounds, 0, _RANGES[measure]).tolist(),
            "by_seed": [estimate(row[None])[0] for row in values],
            "change": change and {"mean": change[0], "interval": change[1]},
        }

    domains = sorted({query.trajectory.domain for query in greedy})
    return {
        "exact": figures("exact", greedy),
        "score": figures("score", greedy),
        "reward": figures("reward", sampled) if sampled else None,
        "domains": {domain: {"score": figures("score", greedy, domain)} for domain in domains},
        **{count: int(own[count].sum()) for count in _COUNTS},
    }


def _print(report: Figures, out: Path) -> None:
    variants, seeds = report["variants"], len(report["seeds"])
    for table in tables.ablations(variants):
        printing.show(table)
    covered = (
        f"{seeds} seeds and the choice of trajectories" if seeds > 1 else "the choice of trajectories, not the seed"
    )
    printing.say(
        f"\nOn {report['rows']:,} held-out turns, judged by {report['judge']}. The 95% intervals cover {covered}. "
        "Differences are paired by turn and seed."
    )
    for name, variant in variants.items():
        if variant["failed"] or variant["untagged"]:
            printing.say(
                f"{name}: {variant['untagged']:,} of {seeds * report['rows']:,} greedy answers had no tagged "
                f"observation, and {variant['failed']:,} judgements failed. They count as 0."
            )
    printing.say(f"Figures, also by domain and seed: {out / 'ablations.json'}")
