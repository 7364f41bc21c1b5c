"""Which turns a step of GSPO asks for. The seed, the step and the position in the pool decide."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from nextstate.data.rendering import Renderer
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from nextstate.inference.generator import GenerationRequest
from nextstate.scoring.judge import Case
from nextstate.stages.order import places, take
from nextstate.stages.settings import GspoSettings


@dataclass(frozen=True)
class Prompt:
    trajectory: Trajectory
    turn: int
    tokens: list[int]
    seed: int


def check_domains(pool: Sequence[Trajectory], domains: Sequence[str]) -> None:
    """A pool lies source by source, so a shuffled search ends soonest."""
    seen: set[str] = set()
    for position in range(len(pool)):
        if seen.issuperset(domains):
            break
        seen.add(pool[places(len(pool), 0, position, 1)[0]].domain)
    if missing := sorted({*domains} - seen):
        raise UserError(f"gspo.domains: the rl pool has no {missing[0]}. It has: {', '.join(sorted(seen))}")


@dataclass(frozen=True)
class Prompts:
    pool: Sequence[Trajectory]
    renderer: Renderer
    settings: GspoSettings
    seed: int
    reasoning: bool

    def draw(self, step: int, position: int) -> tuple[list[Prompt], int]:
        """A step's prompts, and the position after them."""
        settings, chance = self.settings, random.Random(f"{self.seed} {step}")
        prompts: list[Prompt] = []
        while missing := settings.prompts - len(prompts):
            taken, position = take(self.pool, self.seed, position, -(-missing // settings.turns), settings.weights)
            wanted = [each for each in taken if not settings.domains or each.domain in settings.domains]
            for trajectory, history in zip(wanted, self.renderer.histories(wanted), strict=True):
                fitting = max(1, bisect_right(history.asked, settings.max_prompt_tokens))
                count = min(settings.turns, fitting, settings.prompts - len(prompts))
                for turn in sorted(chance.sample(range(fitting), count)):
                    tokens = self.renderer.prompt(history, turn, self.reasoning)
                    prompts.append(Prompt(trajectory, turn, tokens, chance.getrandbits(62)))
        return prompts, position

    def request(self, prompt: Prompt, member: int) -> GenerationRequest:
        """The request for one member of a prompt's group."""
        sampling = self.settings.max_new_tokens, self.settings.temperature, self.settings.top_p
        return GenerationRequest((), *sampling, seed=prompt.seed + member, tokens=prompt.tokens)

    def case(self, prompt: Prompt, completion: Sequence[int]) -> Case:
        return Case(prompt.trajectory, prompt.turn, self.renderer.read(completion, self.reasoning).observation)
