"""Environment scaling: from a few real trajectories to many starts.

A start is a simulated trajectory that has yet to be played: a task, an initial state, the turns that have already
happened, and in `meta` its `origin`, any `hidden_state`, and any `plan` of actions that pursues the task.
"""

import re
from collections.abc import Sequence
from hashlib import sha256
from random import Random
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, StringConstraints

from nextstate.data.actions import plain
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.briefing import GIVEN
from nextstate.envs.policy import phrase
from nextstate.envs.real import clip
from nextstate.synthesis.renaming import Renamer
from nextstate.synthesis.writer import prompt, write

if TYPE_CHECKING:
    from nextstate.endpoint.client import Endpoint

MAX_STEPS = 12
_REPEATS_IN_A_ROW = 200
_NEWS_WORDS = 5
_QUOTED_TURNS, _QUOTED_CHARACTERS = 6, 1500
_DIFFICULTIES = (
    "easy, for two or three actions",
    "ordinary, for about six actions",
    "hard, for a dozen actions that depend on each other",
    "tricky: the obvious first try fails, for a reason that the agent can find and get around",
)


class Situation(BaseModel):
    initial_state: str
    hidden_state: str
    task: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def varied_starts(sources: Sequence[Trajectory], count: int, seed: int, prefix: str) -> list[Trajectory]:
    """Each is a source with other values, cut at some turn. All differ, so there may be fewer than `count`."""
    renamer, random = Renamer(sources), Random(seed)
    starts: dict[bytes, Trajectory] = {}
    tries = repeats = 0
    while len(starts) < count and repeats < _REPEATS_IN_A_ROW:
        start = _cut(renamer.vary(sources[tries % len(sources)], random), random)
        content = sha256(start.model_dump_json(exclude={"id": True, "meta": {"origin"}}).encode()).digest()
        tries, repeats = tries + 1, repeats + 1 if content in starts else 0
        starts.setdefault(content, start.model_copy(update={"id": f"{prefix}-{seed}-{len(starts)}"}))
    return list(starts.values())


def _cut(varied: Trajectory, random: Random) -> Trajectory:
    # Most of a real task is left to do. Without one, the steps that follow the cut become the task.
    cut = random.randint(0, len(varied.turns) // 2 if varied.task else max(0, len(varied.turns) - 2))
    past, rest = varied.turns[:cut], varied.turns[cut : None if varied.task else cut + MAX_STEPS]
    meta = {"origin": varied.id, "plan": [turn.action for turn in rest]}
    if news := _news(varied.initial_state, past, rest):
        meta["hidden_state"] = prompt("known", turns=_quoted(news))
    task = varied.task or prompt("steps", steps=[plain(turn.action) for turn in rest])
    turns = [turn.model_copy(update={"tags": [GIVEN]}) for turn in past]
    return varied.model_copy(update={"source": "scaled", "simulated": True, "task": task, "meta": meta, "turns": turns})


def _news(initial_state: str, past: list[Turn], rest: list[Turn]) -> list[Turn]:
    """The turns of `rest` that show something that nothing before them did, such as a customer's record."""
    known, news = set(re.findall(r"\w+", initial_state)), []
    for number, turn in enumerate(past + rest):
        known.update(re.findall(r"\w+", plain(turn.action)))
        shown = set(re.findall(r"\w+", turn.observation))
        if number >= len(past) and len(shown - known) >= _NEWS_WORDS and "error" not in turn.tags:
            news.append(turn)
        known |= shown
    return news


def _quoted(turns: Sequence[Turn]) -> list[Turn]:
    return [
        Turn(action=clip(turn.action, _QUOTED_CHARACTERS), observation=clip(turn.observation, _QUOTED_CHARACTERS))
        for turn in turns[:_QUOTED_TURNS]
    ]


def examples(sources: Sequence[Trajectory], count: int, seed: int, prefix: str) -> list[Trajectory]:
    """What `written_start` takes: a source, with a run of its turns as demonstrations."""
    random, found = Random(seed), []
    for number in range(count):
        source = sources[number % len(sources)]
        first = random.randint(0, max(0, len(source.turns) - _QUOTED_TURNS))
        changes = {"id": f"{prefix}-{seed}-{number}", "demonstrations": _quoted(source.turns[first:]), "turns": []}
        found.append(source.model_copy(update=changes | {"meta": {"origin": source.id}}))
    return found


def written_start(endpoint: "Endpoint", example: Trajectory) -> Trajectory:
    """A new situation in the example's environment. It has no plan, so an agent must play it."""
    random = Random(example.id)
    request = prompt("start", example=example, difficulty=random.choice(_DIFFICULTIES), theme=phrase(random))
    new = write(endpoint, request, Situation, random.getrandbits(31))
    meta = example.meta | {"hidden_state": new.hidden_state, "writer": endpoint.model}
    changes = {"initial_state": new.initial_state, "task": new.task, "instruction": "", "meta": meta}
    return example.model_copy(update=changes | {"source": "scaled", "simulated": True})
