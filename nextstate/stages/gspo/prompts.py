"""Which turns GSPO asks for. They come in draws of `gspo.prompts`, which the seed and the position in the pool decide.

Without refills or overlap, step n takes exactly draw n.
"""

import random
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from nextstate.data.rendering import Renderer
from nextstate.data.trajectory import Trajectory
from nextstate.inference.generator import GenerationRequest
from nextstate.scoring.judge import Case
from nextstate.stages.order import draw_rates, take
from nextstate.stages.retrieval import Retrieval
from nextstate.stages.settings import GspoSettings


class Place(NamedTuple):
    """Enough to draw a prompt again."""

    draw: int
    position: int
    """In the pool, where that draw began."""
    number: int
    """Within the draw."""


@dataclass(frozen=True)
class Prompt:
    trajectory: Trajectory
    turn: int
    tokens: list[int]
    seed: int
    place: Place


@dataclass(frozen=True)
class Prompts:
    pool: Sequence[Trajectory]
    renderer: Renderer
    settings: GspoSettings
    seed: int
    reasoning: bool
    retrieval: Retrieval | None = None

    def draw(self, draw: int, position: int) -> tuple[list[Prompt], int]:
        """The prompts of a draw, counted from 1, and the position after them."""
        settings, chance, start = self.settings, random.Random(f"{self.seed} {draw}"), position
        prompts: list[Prompt] = []
        rate = draw_rates(settings.weights, settings.domains)
        while missing := settings.prompts - len(prompts):
            taken, position = take(self.pool, self.seed, position, -(-missing // settings.turns), rate)
            for trajectory, history in zip(taken, self.renderer.histories(taken), strict=True):
                fitting = max(1, bisect_right(history.asked, settings.max_prompt_tokens))
                count = min(settings.turns, fitting, settings.prompts - len(prompts))
                for turn in sorted(chance.sample(range(fitting), count)):
                    logged = (
                        self.retrieval and self.retrieval.for_turns(trajectory, [turn], self.renderer, chance)[turn]
                    )
                    tokens = self.renderer.prompt(history, turn, self.reasoning, logged or "")
                    place = Place(draw, start, len(prompts))
                    prompts.append(Prompt(trajectory, turn, tokens, chance.getrandbits(62), place))
        return prompts, position

    def request(self, prompt: Prompt, member: int) -> GenerationRequest:
        """The request for one member of a prompt's group."""
        sampling = self.settings.max_new_tokens, self.settings.temperature, self.settings.top_p
        return GenerationRequest((), *sampling, seed=prompt.seed + member, tokens=prompt.tokens)

    def case(self, prompt: Prompt, completion: Sequence[int]) -> Case:
        return Case(prompt.trajectory, prompt.turn, self.renderer.read(completion, self.reasoning).observation)


class PromptStream:
    """Hands out prompts one by one, and remembers those that no step has finished, so that a restart loses none."""

    def __init__(self, prompts: Prompts, step: int, position: int, backlog: dict[str, Any] | None):
        """Go on at `step`, from what the step before it left."""
        backlog = backlog or {}
        self.prompts, self.position, self._draws = prompts, position, backlog.get("draws", step - 1)
        places, drawn = [Place(*each) for each in backlog.get("prompts", ())], cache(prompts.draw)
        self._waiting = deque(drawn(place.draw, place.position)[0][place.number] for place in places)
        self._unfinished = set(places)

    def take(self) -> Prompt:
        if not self._waiting:
            prompts, self.position = self.prompts.draw(self._draws + 1, self.position)
            self._draws += 1
            self._waiting += prompts
            self._unfinished.update(prompt.place for prompt in prompts)
        return self._waiting.popleft()

    def put_back(self, prompts: Sequence[Prompt]) -> None:
        """They are the next to be taken."""
        self._waiting.extendleft(reversed(prompts))

    def finish(self, prompts: Sequence[Prompt]) -> None:
        self._unfinished.difference_update(prompt.place for prompt in prompts)

    def backlog(self, step: int) -> dict[str, Any] | None:
        """What a checkpoint after `step` must hold besides the position."""
        if self._draws == step and not self._unfinished:
            return None
        return {"draws": self._draws, "prompts": sorted(map(list, self._unfinished))}
