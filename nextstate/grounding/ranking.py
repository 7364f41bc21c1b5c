"""Which candidate is best, and how likely it is to be right. Both are learned from the logs themselves.

Logged turns are answered as if new, without their own task's logs, and each candidate is compared with the truth.
Boosted trees learn from that whether a candidate is right, how close it comes, and how much closer than its rivals.
They correct the fixed odds in `RULES`, so logs too small to learn from still get sensible answers.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import BaseModel

from nextstate.errors import UserError
from nextstate.grounding.candidates import RULES, Candidate, Question
from nextstate.grounding.history import failed, key, words
from nextstate.grounding.library import nearness, overlap

_FEWEST_TURNS = 40
"""With fewer turns to learn from, no trees are grown."""
_FEWEST_OF_A_RULE = 10
"""A rule that gave fewer candidates than this keeps its fixed odds, moved by those few."""
_TREES = {"learning_rate": 0.08, "num_leaves": 16, "min_data_in_leaf": 20, "feature_pre_filter": False}
_TREES |= {"lambda_l2": 3, "feature_fraction": 0.7, "max_bin": 63, "num_threads": 1, "seed": 0, "verbosity": -1}
_ROUNDS = 120
_TOKEN = re.compile(r"\w+|[^\w\s]")
_COUNTED = ("opening", "same_screen", "same_action", "same_story", "same_shape")
_COMPARED = ("state", "same_screen", "same_action", "repeat", "same_shape", "neighbour", "episode_neighbour")


@dataclass(frozen=True)
class Trial:
    """The candidates for one logged turn, and how they fared."""

    rules: list[str]
    features: np.ndarray
    right: list[bool]
    closeness: list[float]


def features(question: Question, candidates: Sequence[Candidate]) -> np.ndarray:
    """A row for each candidate. The first column holds its fixed odds, and -1 stands for "does not apply"."""
    history, call = question.history, question.call
    asked, screen, vocabulary = words(call.text), words(question.screen), history.vocabulary
    said = [words(candidate.observation) for candidate in candidates]
    failing = [failed(candidate.observation) for candidate in candidates]
    weights = np.array([sum(RULES[rule] * support for rule, support in each.support.items()) for each in candidates])
    weights /= weights.sum() + 1e-6
    strongest, weight_of_failure = np.argsort(-weights, kind="stable")[:8].tolist(), weights[failing].sum()
    last = history.turns[-1] if history.turns else None
    of_the_question = {
        **{f"votes of {rule}": question.counts[rule] for rule in _COUNTED},
        **{f"best of {rule}": max(each.support.get(rule, 0) for each in candidates) for rule in _COMPARED},
        "the episode changed what is shown": question.stale,
        "turn": len(history.turns),
        "length of the action": len(call.text),
        "share of its words seen before": len(asked & vocabulary) / (len(asked) + 1),
        "nearness to the last action": nearness(call, last.call) if last else -1,
        "the last action failed": last.failed if last else -1,
        "tool": key(call.tool) % 61,
    }
    rows = []
    for number, (candidate, own) in enumerate(zip(candidates, said, strict=True)):
        turns = candidate.turns[:3]
        earlier = history.turns[candidate.earlier] if candidate.earlier is not None else None
        theirs = words(turns[0].call.text if turns else earlier.call.text if earlier else "")
        screens = [overlap(words(question.library.screen(turn)), screen) for turn in turns]
        rivals = {other: overlap(own, said[other]) for other in strongest if other != number}
        row = {
            "fixed odds": _logit(max(RULES[rule] * support for rule, support in candidate.support.items())),
            **{rule: candidate.support.get(rule, 0) for rule in RULES},
            **of_the_question,
            "share of all support": weights[number],
            "episodes behind it": len({turn.episode for turn in candidate.turns}),
            "turns since it was seen": len(history.turns) - candidate.earlier if candidate.earlier is not None else -1,
            "likeness of the screen then": overlap(words(earlier.screen), screen) if earlier else -1,
            "likeness of the logged screen": max(screens, default=-1),
            "nearness of the logged action": max((nearness(call, turn.call) for turn in turns), default=-1),
            "length": len(candidate.observation),
            "is a failure": failing[number],
            "support for its outcome": weight_of_failure if failing[number] else 1 - weight_of_failure,
            "has the last turn's outcome": failing[number] == last.failed if last else -1,
            "likeness to the screen": overlap(own, screen),
            "share of the answer's words seen before": len(own & vocabulary) / (len(own) + 0.01),
            "share of the action's words in it": len(own & asked) / (len(asked) + 0.01),
            "words left over from the other action": len((own & theirs) - asked),
            "words that only our action has": len(asked - theirs),
            "words that only the other has": len(theirs - asked),
            "likeness to rivals, by their support": sum(weights[other] * like for other, like in rivals.items()),
            "likeness to rivals": sum(rivals.values()) / (len(rivals) + 0.01),
        }
        rows.append(list(row.values()))
    return np.array(rows, dtype=np.float32)


def closeness(truth: str, answer: str) -> float:
    """From 0 to 0.8 for an answer that is not right: its overlap with the truth, in tokens and in pairs of words.

    An answer that gets success or failure wrong has 0.
    """
    if failed(truth) != failed(answer):
        return 0.0
    (real, real_pairs), (given, given_pairs) = _bags(truth), _bags(answer)
    shared = sum(min(real[token], given[token]) for token in real.keys() & given.keys())
    return 0.4 * (shared / max(1, real.total() + given.total() - shared) + overlap(real_pairs, given_pairs))


@lru_cache(maxsize=2048)
def _bags(text: str) -> tuple[Counter[str], frozenset[tuple[str, str]]]:
    tokens = _TOKEN.findall(text[:3000])
    return Counter(tokens), frozenset(pairwise(["", *filter(str.isalnum, tokens), ""]))


class Trees(BaseModel):
    """Boosted trees that add to the fixed log-odds."""

    text: str
    """In LightGBM's format."""
    offset: float = 0.0
    """Trees learn nothing from labels that are all the same, so the mean is fitted apart."""

    @classmethod
    def for_odds(cls, rows: np.ndarray, labels: np.ndarray) -> "Trees":
        offsets, fixed = np.linspace(-8, 8, 65), rows[:, 0].astype(float)
        offset = min(offsets, key=lambda offset: abs(_sigmoid(fixed + offset).sum() - labels.sum()))
        return cls(text=_grow(rows, labels, fixed + offset, objective="cross_entropy"), offset=offset)

    @classmethod
    def for_advantage(cls, rows: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> "Trees":
        """Least squares on the differences within a group, so that no split is spent on how hard a turn is."""

        def gradients(predicted: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
            errors = predicted - labels
            return errors - (np.bincount(groups, errors) / np.bincount(groups))[groups], np.ones_like(errors)

        return cls(text=_grow(rows, labels, None, objective=gradients, extra_trees=True, num_leaves=31))

    @cached_property
    def _booster(self) -> Any:
        return _lightgbm().Booster(model_str=self.text)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.offset + self._booster.predict(rows, raw_score=True, num_threads=1)


class Ranker(BaseModel):
    trees: dict[str, Trees] = {}
    outcomes: dict[str, tuple[int, int]] = {}
    """By rule: how many of its candidates were right, and how many it gave."""

    @classmethod
    def fit(cls, trials: Sequence[Trial]) -> "Ranker":
        outcomes: dict[str, tuple[int, int]] = {}
        for rule, right in (pair for trial in trials for pair in zip(trial.rules, trial.right, strict=True)):
            hits, count = outcomes.get(rule, (0, 0))
            outcomes[rule] = (hits + right, count + 1)
        if len(trials) < _FEWEST_TURNS:
            return cls(outcomes=outcomes)
        rows = np.concatenate([trial.features for trial in trials])
        close = np.concatenate([trial.closeness for trial in trials])
        groups = np.repeat(np.arange(len(trials)), [len(trial.rules) for trial in trials])
        trees = {
            "right": Trees.for_odds(rows, np.concatenate([trial.right for trial in trials]).astype(float)),
            "closeness": Trees.for_odds(rows, close),
            "advantage": Trees.for_advantage(rows, close, groups),
        }
        return cls(trees=trees, outcomes=outcomes)

    def rate(self, rows: np.ndarray, rules: Sequence[str]) -> list[tuple[float, float]]:
        """Each candidate's expected closeness, and the probability that it is right."""
        fixed = rows[:, 0].astype(float)
        right = close = _sigmoid(fixed)
        if self.trees:
            right, close = (_sigmoid(fixed + self.trees[name].predict(rows)) for name in ("right", "closeness"))
            advantage = self.trees["advantage"].predict(rows)
            close = np.clip((close + close.mean() + advantage - advantage.mean()) / 2, 0, 1)
        rated = []
        for number, rule in enumerate(rules):
            hits, count = self.outcomes.get(rule, (0, 0))
            if self.trees and count >= _FEWEST_OF_A_RULE:
                rated.append((float(max(close[number], right[number])), float(right[number])))
            else:
                # The rule's fixed odds count as five candidates beside those that it really gave.
                support = float(_sigmoid(fixed[number])) / RULES[rule]
                chance = min(1.0, support * (5 * RULES[rule] + hits) / (5 + count))
                rated.append((chance, chance))
        return rated


def _grow(rows: np.ndarray, labels: np.ndarray, start: np.ndarray | None, **settings: Any) -> str:
    lightgbm = _lightgbm()
    data = lightgbm.Dataset(rows, labels, init_score=start, params=_TREES)
    return lightgbm.train(_TREES | settings, data, _ROUNDS).model_to_string()


def _lightgbm() -> Any:
    try:
        import lightgbm
    except OSError as error:
        raise UserError(
            f"LightGBM cannot load: {error}. It needs OpenMP: `brew install libomp`, or `apt install libgomp1`"
        ) from error
    return lightgbm


def _logit(chance: float) -> float:
    chance = max(chance, 0.001)
    return float(np.log(chance / (1 - chance)))


def _sigmoid(odds: Any) -> Any:
    return 1 / (1 + np.exp(-odds))
