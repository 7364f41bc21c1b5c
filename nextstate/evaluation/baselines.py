"""Two baselines without a model: repeat the last observation, and answer as the nearest training turns did.

Plain retrieval would get the echo of every terminal turn wrong, which would flatter a model. So where a neighbour's
action differs from the query's word for word, those words are swapped in its observation too, and the neighbours
vote. From `rm a.txt` the baseline predicts what `rm b.txt` prints. It does not follow the episode's state.
"""

import random
import re
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from nextstate.data.actions import canonical, plain
from nextstate.data.pools import task_hash
from nextstate.data.prepared import Prepared
from nextstate.data.settings import Pool
from nextstate.data.trajectory import Trajectory
from nextstate.evaluation.results import TurnResult, predict_and_judge
from nextstate.inference.stored import Journaled
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.progress import progress
from nextstate.scoring.judge import OfflineJudge

MAX_TURNS = 250_000
MAX_CHARACTERS = 256_000_000
_TRAINING_POOLS: tuple[Pool, ...] = ("cpt", "sft", "rl")
NEIGHBOURS = 15
_MAX_TOKENS = 48
_WORD = re.compile(r"\w+")
_TOKEN = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True, slots=True)
class TrainingTurn:
    domain: str
    action: str
    observation: str
    previous: str
    """The state or observation before the action."""
    task: int


@dataclass(frozen=True, slots=True)
class _Outline:
    """What identifies a trajectory. Actions are hashed in the canonical form, since `prepare` respells them."""

    id: str
    task: str
    actions: set[int]
    turns: set[int]

    @classmethod
    def of(cls, trajectory: Trajectory) -> Self:
        turns = [(canonical(turn.action), turn.observation) for turn in trajectory.turns]
        return cls(trajectory.id, trajectory.task, {hash(action) for action, _ in turns}, set(map(hash, turns)))

    def is_part_of(self, whole: Self) -> bool:
        # Observations are not compared here, since another machine redacts them with other placeholders.
        if self.id == whole.id or (self.task and self.task == whole.task):
            return self.actions <= whole.actions
        most = self.task == whole.task and 2 * len(self.turns) > len(whole.turns)
        return self.turns == whole.turns or (most and self.turns < whole.turns)


@dataclass
class TrainingTurns:
    """The turns that a run trained on, up to a bound."""

    turns: list[TrainingTurn] = field(default_factory=list)
    complete: bool = True
    """False if the pools outgrew the bound, and these are a random sample of their trajectories."""
    stamp: str = ""
    """Changes when the turns do."""
    held_out: bool = False
    """A query is not answered from the turns of its own task."""
    _episodes: dict[int, list[_Outline]] = field(default_factory=dict)
    """Each trajectory, under the hash of its longest action."""

    def add(self, trajectory: Trajectory) -> None:
        if trajectory.turns:
            longest = max((canonical(turn.action) for turn in trajectory.turns), key=len)
            self._episodes.setdefault(hash(longest), []).append(_Outline.of(trajectory))
        task = task_hash(trajectory)
        for index, turn in enumerate(trajectory.turns):
            previous = screen(trajectory, index)
            self.turns.append(TrainingTurn(trajectory.domain, turn.action, turn.observation, previous, task))

    def __contains__(self, trajectory: Trajectory) -> bool:
        """Whether it was trained on, whole or without the turns that a filter dropped."""
        whole = _Outline.of(trajectory)
        return any(kept.is_part_of(whole) for action in whole.actions for kept in self._episodes.get(action, ()))


def screen(trajectory: Trajectory, turn: int) -> str:
    """What the environment showed last before `turn`."""
    return trajectory.turns[turn].state or (trajectory.turns[turn - 1].observation if turn else "")


def training_trajectories(prepared: Prepared) -> Iterator[Trajectory]:
    """The trajectories of the training pools in a random order, so that any bound leaves a fair sample."""
    pools = [prepared.pool(name) for name in _TRAINING_POOLS if prepared.size(name)]
    starts = list(accumulate(map(len, pools), initial=0))
    for place in random.Random(0).sample(range(starts[-1]), min(starts[-1], MAX_TURNS + 1)):
        pool = bisect_right(starts, place) - 1
        yield pools[pool][place - starts[pool]]


def read_training_turns(prepared: Prepared) -> TrainingTurns:
    return collect_turns(training_trajectories(prepared), prepared.fingerprint)


def collect_turns(trajectories: Iterable[Trajectory], stamp: str, held_out: bool = False) -> TrainingTurns:
    training, characters = TrainingTurns(stamp=stamp, held_out=held_out), 0
    with progress("Reading the turns for the baseline", None) as advance:
        for trajectory in trajectories:
            if len(training.turns) >= MAX_TURNS or characters >= MAX_CHARACTERS:
                training.complete = False
                break
            training.add(trajectory)
            characters += sum(len(turn.action) + len(turn.observation) + len(turn.state) for turn in trajectory.turns)
            advance()
    return training


class RepeatLast(WorldModel):
    name = "repeat the last observation"

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        for index, query in enumerate(queries):
            yield index, Answer(screen(query.trajectory, query.turn), truncated=False)


class NearestTurn(WorldModel):
    name = "nearest training turn"

    def __init__(self, training: TrainingTurns):
        self._training = training

    @cached_property
    def _indexes(self) -> dict[str, "_Index"]:
        domains = defaultdict(list)
        for turn in self._training.turns:
            domains[turn.domain].append(turn)
        return {domain: _Index(turns) for domain, turns in domains.items()}

    @cached_property
    def _any_domain(self) -> "_Index":
        return _Index(self._training.turns)

    def predict(
        self, queries: Sequence[Query], temperature: float = 0.0, max_new_tokens: int | None = None
    ) -> Iterator[tuple[int, Answer]]:
        for number, query in enumerate(queries):
            action = query.trajectory.turns[query.turn].action
            index = self._indexes.get(query.trajectory.domain) or self._any_domain
            votes: dict[str, float] = defaultdict(float)
            excluded = task_hash(query.trajectory) if self._training.held_out else None
            for turn, nearness in index.nearest(action, screen(query.trajectory, query.turn), excluded):
                votes[_adapt(turn, action)] += nearness**4  # one true repeat outweighs many loose matches
            yield number, Answer(max(votes, key=votes.__getitem__, default=""), truncated=False)


class _Index:
    """An inverted index that ranks turns by the weighted Jaccard index of their features."""

    def __init__(self, turns: list[TrainingTurn]):
        self._turns = turns
        self._postings: dict[int, array[int]] = defaultdict(lambda: array("i"))
        self._sizes = np.zeros(len(turns), np.float32)
        self._tasks = np.array([turn.task for turn in turns], np.uint64)
        for number, turn in enumerate(turns):
            features = _features(turn.action, turn.previous)
            self._sizes[number] = features.total()
            for feature in features:
                self._postings[feature].append(number)

    def nearest(self, action: str, previous: str, excluded: int | None) -> list[tuple[TrainingTurn, float]]:
        features = _features(action, previous)
        shared = np.zeros_like(self._sizes)
        for feature, weight in features.items():
            if feature in self._postings:
                shared[np.frombuffer(self._postings[feature], np.intc)] += weight
        nearness = shared / (self._sizes + features.total() - shared)
        if excluded is not None:
            nearness[self._tasks == np.uint64(excluded)] = -1
        near = np.flatnonzero(nearness >= 0.7 * max(0, nearness.max()))
        best = near[np.argsort(-nearness[near], kind="stable")[:NEIGHBOURS]]
        return [(self._turns[number], float(nearness[number])) for number in best]


def _features(action: str, previous: str) -> Counter[int]:
    """Hashed features and their weights. Rare words get no extra weight: they are names, which `_adapt` replaces."""
    text = plain(action)
    tokens = _TOKEN.findall(text[:2000])[:_MAX_TOKENS]
    features = Counter(map(hash, set(tokens)))
    command = tokens[0] if tokens else ""
    features[hash(("command", command))] = 4
    features[hash(("shape", command, _WORD.sub("_", text[:2000])))] = 8
    features[hash(("screen", previous, action))] = 8 if previous else 1
    features[hash(("action", action))] = 1
    return features


def _adapt(turn: TrainingTurn, action: str) -> str:
    theirs, ours = plain(turn.action), plain(action)
    their_words, our_words = _WORD.findall(theirs), _WORD.findall(ours)
    swaps = dict(zip(their_words, our_words, strict=True)) if len(their_words) == len(our_words) else {}
    pieces = turn.observation.split(theirs, 1) if theirs else [turn.observation]
    if any(old != new for old, new in swaps.items()):
        pieces = [_WORD.sub(lambda word: swaps.get(word[0], word[0]), piece) for piece in pieces]
    return ours.join(pieces)


def score_baselines(
    queries: Sequence[Query], training: TrainingTurns | None, journals: Path, judge: OfflineJudge
) -> dict[str, list[TurnResult] | None]:
    """Each baseline's results under the offline rubric. The nearest turn's are None without training turns."""
    nearest = None
    if training and training.turns:
        model = Journaled(NearestTurn.name, partial(NearestTurn, training), training.stamp, journals / "nearest.jsonl")
        nearest = predict_and_judge(model, queries, judge)
    return {RepeatLast.name: predict_and_judge(RepeatLast(), queries, judge), NearestTurn.name: nearest}
