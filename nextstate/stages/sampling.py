"""Sampling from the model that is being trained, in the trainer's own processes."""

from collections.abc import Callable, Iterable, Iterator

import torch

from nextstate.data.prompting import Prompting
from nextstate.data.rendering import Renderer
from nextstate.engine.engine import Engine
from nextstate.inference.generator import Generation, GenerationRequest
from nextstate.inference.local import LocalGenerator
from nextstate.model import lora


class EngineGenerator(LocalGenerator):
    """Samples from an engine's present weights. Every rank must call `generate`, even with no requests."""

    canonical_actions = False  # prompts come from the prepared data, and are spelled as in training

    def __init__(self, engine: Engine, renderer: Renderer, reasoning: bool, give_up: Callable[[], bool] = bool):
        """Once `give_up` is true on any rank, `generate` ends on all, without its unfinished requests."""
        prompting = Prompting(template=renderer.messages.template, reasoning=reasoning)
        super().__init__("the model in training", lambda: engine.model, renderer, prompting)
        self._engine, self.model, self._give_up = engine, engine.model, give_up

    def generate(self, requests: Iterable[GenerationRequest]) -> Iterator[tuple[int, Generation]]:
        with self._engine.sampling(), lora.sampling(self.model):
            yield from self._generate(requests, self._goes_on)

    def _goes_on(self, busy: bool) -> bool:
        working, giving_up = self._engine.world.sum(torch.tensor([int(busy), int(self._give_up())])).tolist()
        return bool(working and not giving_up)
