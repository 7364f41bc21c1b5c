"""Training with retrieval: what the logs add to an action's prompt, and renamed copies of small data.

The draft and the logged turns go in the turn's own branch, so history stays shared. They come from other training tasks
only. A model learns a few hundred episodes by heart, so some samples have their rare words and ids replaced, in the
episode and in its logged turns alike. The model can then get those right only by copying them.
"""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING

from nextstate.data.actions import kind_of
from nextstate.data.messages import Shown
from nextstate.data.pools import task_hash
from nextstate.data.rendering import Renderer
from nextstate.data.trajectory import Trajectory
from nextstate.stages.settings import GroundingSettings

if TYPE_CHECKING:
    from nextstate.grounding.answers import Grounding

# Dates and times match first, and stay. Text is often JSON, where `\nword` is a new line and a word.
_VALUE = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d(?::\d\d)?|\\(?:u[0-9a-fA-F]{4}|.)|(?P<value>[A-Za-z0-9]{3,})")
_COMMON_SHARE, _COMMON_TASKS = 0.1, 3
_REMEMBERED_TURNS = 50_000


class Retrieval:
    def __init__(self, grounding: "Grounding", settings: GroundingSettings, sample: Iterable[Trajectory]):
        """`grounding` holds the training tasks alone. `sample` shows which of their words are rare."""
        self._grounding, self._settings = grounding, settings
        self._rare = RareValues(sample if settings.renamed else ())
        self._found: dict[tuple[str, int, str], Shown] = {}

    def shown(self, trajectory: Trajectory, turn: int, renderer: Renderer) -> str:
        """The text that follows a turn's action when the model is in use."""
        return self._text(self._look_up(trajectory, turn), renderer)

    def draw(self, trajectory: Trajectory, renderer: Renderer, chance: Random) -> tuple[Trajectory, list[str]]:
        """One training sample: the trajectory or a renamed copy, and the text after each action, if any."""
        turns, settings = range(len(trajectory.turns)), self._settings
        logged = [None if chance.random() < settings.left_out else self._look_up(trajectory, turn) for turn in turns]
        if chance.random() < settings.renamed:
            trajectory, logged = self._rare.renamed(trajectory, logged, chance)
        return trajectory, [self._text(each, renderer) for each in logged]

    def for_turns(self, trajectory: Trajectory, turns: Container[int], renderer: Renderer, chance: Random) -> list[str]:
        """The text after each action, for training on these turns alone. Nothing is renamed."""
        shown = [turn in turns and chance.random() >= self._settings.left_out for turn in range(len(trajectory.turns))]
        return [self.shown(trajectory, turn, renderer) if wanted else "" for turn, wanted in enumerate(shown)]

    def _look_up(self, trajectory: Trajectory, turn: int) -> Shown | None:
        from nextstate.grounding.grounded_model import held_out_shown  # its libraries are slow to import

        if not self._settings.log_tokens:
            return None
        # The reading thread and validation share this cache, so a result is never looked up twice.
        if (found := self._found.get(key := (trajectory.id, turn, trajectory.turns[turn].action))) is None:
            if len(self._found) >= _REMEMBERED_TURNS:
                self._found.clear()
            self._found[key] = found = held_out_shown(self._grounding, trajectory, turn)
        return found

    def _text(self, shown: Shown | None, renderer: Renderer) -> str:
        return renderer.messages.logged(shown, self._settings.log_tokens or 0, lambda text: len(renderer.encode(text)))


class RareValues:
    """The words and ids that few tasks share. They are taken for data, and the rest for the environment's own text."""

    def __init__(self, trajectories: Iterable[Trajectory]):
        tasks, self._common = defaultdict[int, set[str]](set), set[str]()
        for trajectory in trajectories:
            self._common.update(_values(f"{trajectory.action_space} {trajectory.tools}"))
            for turn in trajectory.turns:
                self._common.update(_values(kind_of(turn.action)))
                tasks[task_hash(trajectory)].update(_values(f"{turn.action} {turn.observation}"))
        uses = Counter(value for values in tasks.values() for value in values)
        least = max(_COMMON_TASKS, _COMMON_SHARE * len(tasks))
        self._common.update(value for value, count in uses.items() if count >= least)
        self._words = defaultdict[str, list[str]](list)
        for word in sorted(uses.keys() - self._common):
            if word.isalpha():
                self._words[_case(word)].append(word)

    def renamed(
        self, trajectory: Trajectory, logged: list[Shown | None], chance: Random
    ) -> tuple[Trajectory, list[Shown | None]]:
        """Replace each rare value by another of its shape, the same one everywhere. Distinct values stay distinct."""
        new: dict[str, str] = {}
        taken = set[str]()

        def swap(found: re.Match[str]) -> str:
            if not (value := found["value"]) or value in self._common:
                return found[0]
            if value not in new:
                others = (self._like(value, chance, attempt) for attempt in range(100))
                new[value] = next(
                    (other for other in others if other not in taken and other not in self._common), value
                )
                taken.add(new[value])
            return new[value]

        def fields(item: object, *names: str) -> dict[str, str]:
            return {name: _VALUE.sub(swap, getattr(item, name)) for name in names}

        def of_the_logs(shown: Shown) -> Shown:
            turns = [replace(turn, **fields(turn, "action", "observation")) for turn in shown.turns]  # type: ignore[arg-type]
            return Shown(_VALUE.sub(swap, shown.draft), turns)

        texts = ("action", "observation", "state", "instruction", "reasoning")
        turns = [turn.model_copy(update={**fields(turn, *texts), "verifier": None}) for turn in trajectory.turns]
        copy = trajectory.model_copy(update={**fields(trajectory, "initial_state", "instruction"), "turns": turns})
        return copy, [shown and of_the_logs(shown) for shown in logged]

    def _like(self, value: str, chance: Random, attempt: int) -> str:
        """Another rare word if it is a word, which costs few tokens. Otherwise random characters of the same kinds."""
        if value.isalpha() and attempt < 3 and (words := self._words.get(_case(value))):
            return chance.choice(words)
        kinds = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
        drawn = "".join(chance.choice(next(kind for kind in kinds if character in kind)) for character in value)
        return drawn if drawn[0] != "0" else value[0] + drawn[1:]  # a number gains no leading zero


def _values(text: str) -> set[str]:
    return {found["value"] for found in _VALUE.finditer(text) if found["value"]}


def _case(word: str) -> str:
    return "upper" if word.isupper() else "title" if word[0].isupper() else "lower"
