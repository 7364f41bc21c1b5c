"""Sampling from the model that is being trained: in this process, or on servers that are sent its weights."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from nextstate.atomic import atomic_path
from nextstate.data.prompting import Prompting
from nextstate.data.rendering import Renderer
from nextstate.engine.engine import Engine
from nextstate.engine.saving import save_checkpoint
from nextstate.inference.generator import Generation, GenerationRequest
from nextstate.inference.local import LocalGenerator
from nextstate.model.checkpoint import Progress
from nextstate.model.loading import open_merged, skeleton

if TYPE_CHECKING:
    from nextstate.inference.rollout_servers import RolloutServers


class EngineGenerator(LocalGenerator):
    """Samples from an engine's present weights. Every rank must call `generate`, even with no requests."""

    canonical_actions = False  # prompts come from the prepared data, and are spelled as in training

    def __init__(self, engine: Engine, renderer: Renderer, reasoning: bool):
        prompting = Prompting(template=renderer.messages.template, reasoning=reasoning)
        super().__init__("the model in training", lambda: engine.model, renderer, prompting)
        self._engine, self.model = engine, engine.model

    def generate(self, requests: Iterable[GenerationRequest]) -> Iterator[tuple[int, Generation]]:
        with self._engine.sampling():
            yield from self._generate(requests, self._engine.world.anyone)


def send_weights(engine: Engine, servers: "RolloutServers", folder: Path) -> None:
    """Write the engine's weights under `folder`, and have every server load them. Every rank must call this."""
    pieces = (piece for piece in engine.pieces() if ":" not in piece[0])  # no optimiser state
    save_checkpoint(folder / "shards", pieces, engine.source, engine.shapes, Progress(), engine.world)
    engine.world.once(lambda: _publish(servers, folder))


def _publish(servers: "RolloutServers", folder: Path) -> None:
    # A server may cache by path, so no two sets of weights have the same one, even after a restart.
    weights, target = open_merged(folder / "shards"), folder / f"weights-{uuid4().hex[:12]}"
    with atomic_path(target) as scratch:
        weights.write(scratch, skeleton(weights.config).shapes, quiet=True)
    servers.load(target)
    for older in {*folder.iterdir()} - {target}:
        shutil.rmtree(older)
