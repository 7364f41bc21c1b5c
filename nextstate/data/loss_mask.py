"""The turn-level loss mask of CPT: an observation that mostly repeats its action is seldom a target.

With A and O the lower-cased word sets of the action and the observation,

    overlap = |A & O| / |A|    novelty = |O - A| / |O|    jaccard = |A & O| / |A | O|
    ratio = observation characters / action characters

Taken on raw text, these would mask a terminal's most telling turns, since the screen repeats the command. So the
action counts without its JSON keys, and a terminal's observation without the echo and the prompt.
"""

import re
from hashlib import blake2b
from typing import Any, NamedTuple

from nextstate.data.actions import parse_json, typed_text
from nextstate.data.trajectory import Trajectory, Turn

KEPT = {
    "echo": 0.05,
    "boilerplate": 0.1,
    "transform": 0.5,
    "expansion": 1.0,
    "retrieval": 1.0,
    "action": 1.0,
    "other": 1.0,
    "stateful": 1.0,
    "error": 1.0,
}
"""The share of each category's turns that are targets. The last two are ours: they are decided before the rules."""

_SHORT = 80
_WORD = re.compile(r"\w+")
_PROMPT = re.compile(r"(?:^|\n)[^\n]{0,200}[$#%>] ?\s*\Z")
ERROR = re.compile(r"error|exception|traceback|failed|failure|fatal|denied|invalid|cannot|not found|no such")
"""For lower-cased text."""


class Statistics(NamedTuple):
    overlap: float
    novelty: float
    jaccard: float
    ratio: float


def statistics(action: str, observation: str) -> Statistics:
    asked, seen = set(_WORD.findall(action.lower())), set(_WORD.findall(observation.lower()))
    shared = len(asked & seen)
    return Statistics(
        overlap=shared / (len(asked) or 1),
        novelty=1 - shared / len(seen) if seen else 1.0,
        jaccard=shared / (len(asked) + len(seen) - shared or 1),
        ratio=len(observation) / (len(action) or 1),
    )


def _values(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    return [text for item in value for text in _values(item)] if isinstance(value, list) else [str(value)]


def content(turn: Turn) -> tuple[str, str, bool]:
    """The action and the observation without their framing, and whether the observation echoed keystrokes."""
    if (typed := typed_text(turn.action)) is None:
        call = parse_json(turn.action)
        return turn.action if call is None else " ".join(_values(call)), turn.observation, False
    output = turn.observation
    for line in typed.split("\n"):
        output = output.replace(line + "\n", "", 1) if line else output
    if len(output) == len(turn.observation):
        return typed, output, False
    return typed, _PROMPT.sub("", output), True


def categorise(turn: Turn, previous: Turn | None = None) -> str:
    for tag in ("error", "stateful"):
        if tag in turn.tags:
            return tag
    action, observation, echoed = content(turn)
    if echoed and not observation.strip():  # a silent command, unless it changed the prompt, as `cd` does
        return "stateful" if previous and _last_line(previous) != _last_line(turn) else "echo"
    category = _by_rule(statistics(action, observation), len(observation))
    if KEPT[category] == 1:
        return category
    if turn.instruction or "control" in turn.tags:
        return "other"
    if any(word not in action.lower() for word in ERROR.findall(observation.lower())):
        return "error"
    # `wc notes` prints `3 notes`: by its words that is boilerplate, but only the file's state explains it.
    if echoed and not set(_WORD.findall(observation)) <= set(_WORD.findall(action)):
        return "stateful"
    return category


def _last_line(turn: Turn) -> str:
    return turn.observation.rstrip().rpartition("\n")[2]


def _by_rule(turn: Statistics, characters: int) -> str:
    if turn.overlap >= 0.7 and turn.novelty < 0.3:
        return "echo"
    if turn.overlap >= 0.5 and turn.novelty < 0.5:
        return "boilerplate"
    if turn.novelty < 0.5 and turn.ratio < 1:
        return "transform"
    if turn.overlap >= 0.5 and turn.novelty >= 0.5 and turn.ratio > 1.5:
        return "expansion"
    if turn.novelty >= 0.6 and turn.ratio > 1:
        return "retrieval"
    if turn.novelty >= 0.5 and (turn.ratio <= 1 or characters <= _SHORT):
        return "action"
    return "other"


def loss_mask(trajectory: Trajectory, seed: int) -> list[tuple[str, bool]]:
    """Each turn's category, and whether it is a target. The draw depends on the seed, the id and the turn alone."""
    categories = map(categorise, trajectory.turns, [None, *trajectory.turns])
    return [
        (category, KEPT[category] == 1 or _draw(f"{seed}:{trajectory.id}:{index}") < KEPT[category])
        for index, category in enumerate(categories)
    ]


def _draw(key: str) -> float:
    return int.from_bytes(blake2b(key.encode(), digest_size=6).digest()) / 2**48
