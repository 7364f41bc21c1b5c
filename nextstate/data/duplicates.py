"""Finding exact and near duplicates, few-shot openings and overlap with a benchmark, from hashes of trajectories.

Two trajectories are near duplicates when MinHash puts their observations' 16-byte shingles at a Jaccard similarity of
0.9, and their numbered actions at 0.8. The second test keeps apart episodes that do different things on one screen.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from zlib import crc32

import numpy as np
from pydantic import BaseModel

from nextstate.data.pools import task_hash
from nextstate.data.trajectory import Trajectory
from nextstate.hashing import text_digest

TEXT_BINS, ACTION_BINS = 64, 32
TEXT_MATCHES, ACTION_MATCHES = 58, 26
LONGEST_OPENING = 16
_BANDS = 8
_SHINGLE = 16
_BLOCK = 1 << 18
_FEWEST_TASKS, _FOLLOW = 5, 0.8
_ODD = np.frombuffer(b"".join(sha256(bytes([n])).digest()[:8] for n in range(2 + ACTION_BINS)), "<u8") | np.uint64(1)
_BINS = np.arange(TEXT_BINS)
_EMPTY = np.iinfo(np.uint64).max


def prefix_hashes(trajectory: Trajectory) -> tuple[bytes, bytes]:
    """An 8-byte hash of all that the model sees, and one for each prefix of up to 16 turns, padded with zeros."""
    running, openings = sha256(), list[bytes]()
    for turn in trajectory.turns:
        running.update(f"{turn.instruction}\0{turn.state}\0{turn.action}\0{turn.observation}\0".encode())
        if len(openings) < LONGEST_OPENING:
            openings.append(running.digest()[:8])
    running.update(f"{trajectory.domain}\0{trajectory.initial_state}\0{trajectory.instruction}".encode())
    return running.digest()[:8], b"".join(openings).ljust(8 * LONGEST_OPENING, b"\0")


def signatures(trajectories: Sequence[Trajectory]) -> np.ndarray:
    """Each one's MinHash signature, one byte a bin: TEXT_BINS for the observations, then ACTION_BINS for the actions.

    They are computed together, since NumPy's overhead would be most of a short trajectory's time.
    """
    texts = ["\0".join([turn.observation for turn in each.turns]).encode().ljust(_SHINGLE) for each in trajectories]
    ends, text = np.cumsum([len(each) for each in texts]), b"".join(texts)
    words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    least = np.full((len(texts), TEXT_BINS), _EMPTY)
    # One hash a shingle: its top bits choose the bin ("one permutation hashing").
    for start in range(0, len(words) - 8, _BLOCK):
        block = words[start : start + _BLOCK + 8]
        hashes = _mixed(block[:-8] * _ODD[0] + block[8:])
        rows = np.repeat(np.arange(len(texts)), np.diff(ends.clip(start, start + len(hashes)), prepend=start))
        bins = rows * TEXT_BINS + (hashes >> 58).view(np.int64)
        hashes[np.arange(start, start + len(hashes)) + _SHINGLE > ends[rows]] = _EMPTY  # it runs into the next text
        np.minimum.at(least.reshape(-1), bins, hashes)
    # A short text leaves bins empty, which would all match. Each borrows from the next full one, going round.
    full = least != _EMPTY
    later = np.where(full, _BINS, full.argmax(1)[:, None] + TEXT_BINS)
    lenders = np.minimum.accumulate(later[:, ::-1], axis=1)[:, ::-1] % TEXT_BINS
    borrowed = _mixed(np.take_along_axis(least, lenders, 1) + _BINS.view(np.uint64))
    least = np.where(full.all(1, keepdims=True), least, borrowed)
    actions = [
        crc32(turn.action.encode()) << 32 | index for each in trajectories for index, turn in enumerate(each.turns)
    ]
    firsts = np.cumsum([0, *(len(each.turns) for each in trajectories[:-1])])
    least_actions = np.minimum.reduceat(_mixed(np.array(actions, np.uint64))[:, None] * _ODD[2:], firsts)
    return (np.hstack([least, least_actions]) >> 24).astype(np.uint8)


def _mixed(values: np.ndarray) -> np.ndarray:
    for odd in _ODD[:2]:
        values ^= values >> 32
        values *= odd
    return values


def first_equal(keys: np.ndarray) -> np.ndarray:
    """For each key, the index of its first occurrence."""
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first[group]


def similar(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    same = signatures == others
    return (same[..., :TEXT_BINS].sum(-1) >= TEXT_MATCHES) & (same[..., TEXT_BINS:].sum(-1) >= ACTION_MATCHES)


def near_duplicates(signatures: np.ndarray) -> np.ndarray:
    """Whether each row resembles an earlier one. A row is compared with the first that shares a band with it."""
    found = np.zeros(len(signatures), bool)
    text, actions = signatures[:, :TEXT_BINS].view("<u8"), signatures[:, TEXT_BINS:].view("<u4")
    for band in range(_BANDS):
        first = first_equal(text[:, band] * _ODD[0] + actions[:, band])
        later = ((first != np.arange(len(first))) & ~found).nonzero()[0]
        for start in range(0, len(later), _BLOCK):
            rows = later[start : start + _BLOCK]
            found[rows] = similar(signatures[rows], signatures[first[rows]])
    return found


def few_shot_turns(opening: Callable[[int], np.ndarray], tasks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How many turns of each trajectory are a few-shot example. `opening(n)` hashes every one's first n turns.

    Many real episodes begin with the same `ls`, and then part ways. An example is two turns or more, opens five tasks
    or more, and is how nearly all episodes with its first turn go on. Only `rows` are considered.
    """
    turns = np.zeros(len(tasks), np.int8)
    for length in range(1, LONGEST_OPENING + 1):
        if not len(rows):
            break
        hashes = opening(length)[rows]
        group = first_equal(hashes)
        episodes = np.bincount(group)[group]
        if length == 1:
            began = episodes
        new_task = first_equal(hashes ^ tasks[rows]) == np.arange(len(rows))
        shared = (hashes != 0) & (np.bincount(group, new_task)[group] >= _FEWEST_TASKS) & (episodes >= _FOLLOW * began)
        rows, began = rows[shared], began[shared]
        turns[rows] = length if length > 1 else 0
    return turns


_DISTINCTIVE_CHARACTERS = 64


def _turn_hashes(trajectory: Trajectory) -> set[int]:
    """Hash each turn. A long observation is hashed without its action, which a benchmark may format differently."""
    texts = (
        turn.observation if len(turn.observation) >= _DISTINCTIVE_CHARACTERS else f"{turn.action}\0{turn.observation}"
        for turn in trajectory.turns
    )
    return {text_digest("".join(text.split())) for text in texts}


class Benchmark(BaseModel):
    """A trajectory overlaps the benchmark if it has the task of one of its episodes, or half of the turns."""

    tasks: set[int] = set()
    sizes: list[int] = []
    """Each episode's number of different turns."""
    episodes: dict[int, list[int]] = {}
    """For each turn's hash, the episodes that hold it."""

    def add(self, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            if trajectory.task.strip():
                self.tasks.add(task_hash(trajectory))
            hashes = _turn_hashes(trajectory)
            # A lone `pwd` would match half of any corpus.
            if len(hashes) > 1 or any(len(turn.observation) >= _DISTINCTIVE_CHARACTERS for turn in trajectory.turns):
                for turn in hashes:
                    self.episodes.setdefault(turn, []).append(len(self.sizes))
                self.sizes.append(len(hashes))

    def overlaps(self, trajectory: Trajectory) -> bool:
        if task_hash(trajectory) in self.tasks:
            return True
        hashes = _turn_hashes(trajectory)
        shared = Counter(episode for turn in hashes for episode in self.episodes.get(turn, ()))
        least = 1 if len(hashes) == 1 and len(trajectory.turns[0].observation) >= _DISTINCTIVE_CHARACTERS else 2
        return any(
            count >= min(least, self.sizes[episode]) and 2 * count >= min(len(hashes), self.sizes[episode])
            for episode, count in shared.items()
        )
