"""Which turns a step of GSPO asks for. The seed, the step and the position in the pool decide."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from nextstate.data.rendering import Renderer
from nextstate.data.trajectory import Trajectory
from nextstate.inference.generator import GenerationRequest
from nextstate.scoring.judge import Case
from nextstate.stages.order import draw_rates, take
from nextstate.stages.retrieval import Retrieval
from nextstate.stages.settings import GspoSettings


@dataclass(frozen=True)
class Prompt:
    trajectory: Trajectory
    turn: int
    tokens: list[int]
    seed: int


@dataclass(frozen=True)
class Prompts:
    pool: Sequence[Trajectory]
    renderer: Renderer
    settings: GspoSettings
    seed: int
    reasoning: bool
    retrieval: Retrieval | None = None

    def draw(self, step: int, position: int) -> tuple[list[Prompt], int]:
        """A step's prompts, and the position after them."""
        settings, chance = self.settings, random.Random(f"{self.seed} {step}")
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
                    prompts.append(Prompt(trajectory, turn, tokens, chance.getrandbits(62)))
        return prompts, position

    def request(self, prompt: Prompt, member: int) -> GenerationRequest:
        """The request for one member of a prompt's group."""
        sampling = self.settings.max_new_tokens, self.settings.temperature, self.settings.top_p
        return GenerationRequest((), *sampling, seed=prompt.seed + member, tokens=prompt.tokens)

    def case(self, prompt: Prompt, completion: Sequence[int]) -> Case:
        return Case(prompt.trajectory, prompt.turn, self.renderer.read(completion, self.reasoning).observation)
