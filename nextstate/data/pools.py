"""Assigning trajectories to pools. The pool depends on the task alone, not on the seed or the other data."""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nextstate.data.redaction import numbered_placeholders
from nextstate.data.settings import POOLS, Pool, PoolShares
from nextstate.data.trajectory import Trajectory
from nextstate.hashing import text_digest

_CANDIDATES = 2000


def task_hash(trajectory: Trajectory) -> int:
    """Hash the agent's goal, ignoring case, spacing and the redaction key, or the trajectory's id if it has no goal."""
    task = trajectory.task and " ".join(numbered_placeholders(trajectory.task).casefold().split())
    return text_digest(task or trajectory.id)


def pool_of(task: int, shares: PoolShares) -> Pool:
    """The test pool takes the lowest hashes, so it stays as it is when the training pools trade shares."""
    return pools_of(np.array([task], np.uint64), shares)[0]


def pools_of(tasks: np.ndarray, shares: PoolShares) -> list[Pool]:
    used = [pool for pool in POOLS if getattr(shares, pool)]
    position, passed = tasks / 2.0**64 * sum(getattr(shares, pool) for pool in used), np.zeros(len(tasks), int)
    for pool in used[:-1]:
        position -= getattr(shares, pool)
        passed += position >= 0
    return [used[count] for count in passed.tolist()]


def validation_start(tasks: Iterable[int], shares: PoolShares, part: float) -> int:
    """The hash from which held-out tasks go to validation instead of the test pool. Training pools never change.

    It depends on the shares alone, unless that gives either side under half of its due, as happens with few tasks.
    Then the tasks are divided by count. A single held-out task stays in the test pool.
    """
    end = 2**64 * shares.test / sum(getattr(shares, pool) for pool in POOLS)
    held_out = sorted({task for task in tasks if task < end})
    if len(held_out) < 2 or not part:
        return 2**64
    start = int((1 - part) * end)
    tested = bisect_left(held_out, start) / len(held_out)
    if 2 * tested >= 1 - part and 2 * (1 - tested) >= part:
        return start
    return held_out[-min(max(1, round(part * len(held_out))), len(held_out) - 1)]


def held_out_sample(pool: Sequence[Trajectory], count: int, seed: int) -> list[Trajectory]:
    """A random sample with equally many trajectories of each domain, as far as each has enough."""
    draws = random.Random(seed)
    places: dict[int, None] = {}
    while len(places) < min(max(count, _CANDIDATES), len(pool)):
        places[draws.randrange(len(pool))] = None
    return evenly((pool[place] for place in places), lambda _: 1)[:count]


def evenly(trajectories: Iterable[Trajectory], size: Callable[[Trajectory], int]) -> list[Trajectory]:
    """Interleave the domains, so that every prefix has about equal `size` of each. Order within a domain is kept."""
    held, placed = Counter[str](), []
    for trajectory in trajectories:
        placed.append((held[trajectory.domain], trajectory))
        held[trajectory.domain] += size(trajectory)
    return [trajectory for _, trajectory in sorted(placed, key=lambda pair: pair[0])]
