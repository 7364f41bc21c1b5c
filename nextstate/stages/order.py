"""The order in which SFT and GSPO go through their pools."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from random import Random

import numpy as np

from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def places(size: int, seed: int, position: int, count: int) -> list[int]:
    """The next `count` of an endless stream that shuffles a pool of this size anew for each epoch."""
    steps = (divmod(place, size) for place in range(position, position + count))
    return [int(_shuffled(size, seed, epoch)[index]) for epoch, index in steps]


def draw_rates(weights: Mapping[str, float], only: Collection[str] = ()) -> Callable[[str], float]:
    """For each domain, the chance that a pass over the pool takes one of its trajectories.

    A domain that `weights` does not name has weight 1. If `only` names any domains, the others are never taken.
    """
    heaviest = max([1, *weights.values()])
    return lambda domain: 0 if only and domain not in only else weights.get(domain, 1) / heaviest


def take(
    pool: Sequence[Trajectory], seed: int, position: int, count: int, rate: Callable[[str], float] = lambda _: 1
) -> tuple[list[Trajectory], int]:
    """The next `count` trajectories, and the position after them. Each is taken with its domain's `rate`."""
    taken: list[Trajectory] = []
    while len(taken) < count:
        trajectory = pool[places(len(pool), seed, position, 1)[0]]
        if Random(f"{seed} {position}").random() < rate(trajectory.domain):
            taken.append(trajectory)
        position += 1
    return taken, position


def take_places(
    pool: Sequence[Trajectory], seed: int, position: int, count: int, weights: Mapping[str, float]
) -> tuple[list[int], int]:
    """Where in the pool `take` finds its trajectories. One is read only if its domain decides whether it is taken."""
    rate, taken = draw_rates(weights), list[int]()
    lowest = min(map(rate, ["", *weights]))
    while len(taken) < count:
        (place,), chance = places(len(pool), seed, position, 1), Random(f"{seed} {position}").random()
        if chance < lowest or chance < rate(pool[place].domain):
            taken.append(place)
        position += 1
    return taken, position


def check_domains(
    stage: str, pool: Sequence[Trajectory], weights: Mapping[str, float], only: Collection[str] = ()
) -> None:
    """Raise if a domain of `only` is not in the pool, or if no trajectory could ever be drawn.

    The pool is searched in random order, since it is stored by source.
    """
    rate, seen = draw_rates(weights, only), set[str]()
    for position in range(len(pool)):
        seen.add(pool[places(len(pool), 0, position, 1)[0]].domain)
        if seen.issuperset(only) and any(map(rate, seen)):
            return
    if missing := sorted({*only} - seen):
        raise UserError(f"{stage}.domains: the rl pool has no {missing[0]}. It has: {', '.join(sorted(seen))}")
    raise UserError(
        f"{stage}.weights gives 0 to every domain that it could train on. Raise one, or set {stage}.steps=0"
    )
