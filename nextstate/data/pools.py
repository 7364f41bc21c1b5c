"""Assigning trajectories to pools. The pool depends on the task alone, not on the seed or the other data."""

from collections import Counter
from collections.abc import Callable, Iterable

from nextstate.data.settings import POOLS, Pool, PoolShares
from nextstate.data.trajectory import Trajectory
from nextstate.hashing import text_digest


def task_hash(trajectory: Trajectory) -> int:
    """Hash the agent's goal, ignoring case and spacing, or the trajectory's id if it has no goal."""
    return text_digest(" ".join(trajectory.task.casefold().split()) or trajectory.id)


def pool_of(task: int, shares: PoolShares) -> Pool:
    """The test pool takes the lowest hashes, so it stays as it is when the training pools trade shares."""
    used = [pool for pool in POOLS if getattr(shares, pool)]
    position = task / 2**64 * sum(getattr(shares, pool) for pool in used)
    for pool in used:
        position -= getattr(shares, pool)
        if position < 0:
            break
    return pool


def evenly(trajectories: Iterable[Trajectory], size: Callable[[Trajectory], int]) -> list[Trajectory]:
    """Interleave the domains, so that every prefix has about equal `size` of each. Order within a domain is kept."""
    held, placed = Counter[str](), []
    for trajectory in trajectories:
        placed.append((held[trajectory.domain], trajectory))
        held[trajectory.domain] += size(trajectory)
    return [trajectory for _, trajectory in sorted(placed, key=lambda pair: pair[0])]
