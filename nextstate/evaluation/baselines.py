"""Two world models that learn nothing: repeat the last observation, and answer as the nearest training turns did.

Retrieval alone would lose every terminal turn on the echo, which would flatter a model. So where a neighbour's
action differs from the query's word for word, those words are swapped in its observation too, and the neighbours
vote: from `rm a.txt`, the baseline knows what `rm b.txt` prints. What it cannot know is the episode's state.
"""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from nextstate.data.actions import plain
from nextstate.evaluation.training_turns import TrainingTurn, TrainingTurns, screen
from nextstate.inference.world_model import Answer, Query, WorldModel

NEIGHBOURS = 15
_MAX_TOKENS = 48
_WORD = re.compile(r"\w+")
_TOKEN = re.compile(r"\w+|[^\w\s]")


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
            for turn, nearness in index.nearest(action, screen(query.trajectory, query.turn)):
                votes[_adapt(turn, action)] += nearness**4  # one true repeat outweighs many loose matches
            yield number, Answer(max(votes, key=votes.__getitem__), truncated=False)


class _Index:
    """Turns by the Jaccard index of their features, through an inverted index."""

    def __init__(self, turns: list[TrainingTurn]):
        self._turns = turns
        self._postings: dict[int, array[int]] = defaultdict(lambda: array("i"))
        self._sizes = np.zeros(len(turns), np.float32)
        for number, turn in enumerate(turns):
            features = _features(turn.action, turn.previous)
            self._sizes[number] = features.total()
            for feature in features:
                self._postings[feature].append(number)

    def nearest(self, action: str, previous: str) -> list[tuple[TrainingTurn, float]]:
        features = _features(action, previous)
        shared = np.zeros_like(self._sizes)
        for feature, weight in features.items():
            if feature in self._postings:
                shared[np.frombuffer(self._postings[feature], np.intc)] += weight
        nearness = shared / (self._sizes + features.total() - shared)
        near = np.flatnonzero(nearness >= 0.7 * nearness.max())
        best = near[np.argsort(-nearness[near], kind="stable")[:NEIGHBOURS]]
        return [(self._turns[number], float(nearness[number])) for number in best]


def _features(action: str, previous: str) -> Counter[int]:
    """Hashed, with their weights. Rare words get no extra weight: they are names, which `_adapt` replaces."""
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
