"""Means with 95% bootstrap intervals. Turns of one trajectory are not independent, so trajectories are resampled."""

from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
Interval = list[float] | None
"""The lower and upper bound. None where there is one trajectory, which says nothing about others."""


def estimate(
    values: ArrayLike, trajectories: Sequence[Hashable], domains: Sequence[str] | None = None
) -> list[tuple[float, Interval]]:
    """The mean of each column of `values` [rows, columns]. With `domains`, the mean of the domains' means."""
    table = np.asarray(values, dtype=float)
    numbers: dict[Hashable, int] = {}
    owners = np.array([numbers.setdefault(trajectory, len(numbers)) for trajectory in trajectories])
    strata = np.unique(domains, return_inverse=True)[1] if domains else np.zeros(len(table), int)
    random = np.random.default_rng(0)
    parts = [strata == stratum for stratum in range(strata.max() + 1)]
    means = np.mean([table[rows].mean(0) for rows in parts], axis=0)
    if len(numbers) <= len(parts):
        return [(float(mean), None) for mean in means]
    resampled = np.mean([_resample(table[rows], owners[rows], random) for rows in parts], axis=0)
    bounds = np.percentile(resampled, [2.5, 97.5], axis=0).T
    return [(float(mean), pair.tolist()) for mean, pair in zip(means, bounds, strict=True)]


def over_seeds(
    values: ArrayLike, trajectories: Sequence[Hashable], domains: Sequence[str] | None = None
) -> tuple[float, Interval]:
    """The mean of `values` [seeds, rows], with an interval that covers other seeds as well as other trajectories.

    Seeds are too few to resample, so they get Student's t. The two margins are added in quadrature.
    """
    table = np.asarray(values, dtype=float)
    *each, (mean, bounds) = estimate(np.column_stack([*table, table.mean(0)]), trajectories, domains)
    if bounds is None or len(table) == 1:
        return mean, bounds
    margin = _student(len(table) - 1) * np.std([level for level, _ in each], ddof=1) / np.sqrt(len(table))
    return mean, [mean - float(np.hypot(mean - bounds[0], margin)), mean + float(np.hypot(bounds[1] - mean, margin))]


@cache
def _student(freedom: int) -> float:
    """The two-sided 95% point of Student's t, to about 1%."""
    return float(np.percentile(np.abs(np.random.default_rng(0).standard_t(freedom, 400_000)), 95))


def _resample(table: np.ndarray, owners: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[rows, columns] -> [RESAMPLES, columns]"""
    _, owners, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), table.shape[1]))
    np.add.at(sums, owners, table)
    means = []
    for _ in range(10):  # in pieces, to bound memory
        drawn = random.multinomial(len(sizes), np.full(len(sizes), 1 / len(sizes)), RESAMPLES // 10).astype(float)
        means.append(drawn @ sums / (drawn @ sizes)[:, None])
    return np.concatenate(means)
