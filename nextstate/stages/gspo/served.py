"""Rollouts from vLLM or SGLang. Before each step the weights go to a folder, and every server loads them."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import as_completed
from itertools import groupby
from pathlib import Path
from uuid import uuid4

from nextstate.atomic import atomic_path
from nextstate.endpoint.client import Endpoint
from nextstate.endpoint.reply import RequestFailed
from nextstate.endpoint.settings import SEEDS
from nextstate.endpoint.tokens import SERVERS, Draw
from nextstate.engine.engine import Engine
from nextstate.engine.saving import save_checkpoint
from nextstate.engine.world import Ranks
from nextstate.model.checkpoint import Progress
from nextstate.model.loading import open_merged, skeleton
from nextstate.model.sampler import Request
from nextstate.stages.gspo.rollouts import Sampled
from nextstate.stages.settings import ServerSettings


class ServedRollouts:
    def __init__(self, settings: ServerSettings, stop_tokens: Collection[int], folder: Path, world: Ranks):
        self._stop_tokens, self._folder, self._world = sorted(stop_tokens), folder, world
        limits = settings.limits(world.size)
        self._servers = [SERVERS[settings.kind](Endpoint(url, "", "rollout server", **limits)) for url in settings.urls]

    def follow(self, engine: Engine) -> None:
        pieces = (piece for piece in engine.pieces() if ":" not in piece[0])  # no optimiser state
        shards = self._folder / "shards"
        save_checkpoint(shards, pieces, engine.source, engine.shapes, Progress(), self._world)
        self._world.once(lambda: self._publish(shards))

    def _publish(self, shards: Path) -> None:
        # A server may cache by path, so no two sets of weights have the same one, even after a restart.
        weights, target = open_merged(shards), self._folder / f"weights-{uuid4().hex[:12]}"
        with atomic_path(target) as scratch:
            weights.write(scratch, skeleton(weights.config).shapes, quiet=True)
        for loading in [server.load(target) for server in self._servers]:
            loading.result()
        for older in {*self._folder.iterdir()} - {target}:
            shutil.rmtree(older)

    def sample(self, engine: Engine, requests: Sequence[Request]) -> Iterator[Sampled]:
        running = {}
        groups = groupby(enumerate(requests), key=lambda numbered: numbered[1].prompt)
        for number, (prompt, group) in enumerate(groups, self._world.rank):
            server = self._servers[number % len(self._servers)]  # a group stays together, to share its prefix
            for index, each in group:
                draw = Draw(
                    prompt, each.max_new_tokens, each.temperature, each.top_p, each.seed % SEEDS, self._stop_tokens
                )
                running[server.sample(draw)] = index
        for finished in as_completed(running):
            try:
                drawn = finished.result()
                yield Sampled(running[finished], drawn.tokens, drawn.logprobs)
            except RequestFailed as error:
                yield Sampled(running[finished], error=str(error))

    def logprob_temperature(self, temperature: float) -> float:
        return temperature if self._servers[0].scales_logprobs else 1.0

    def close(self) -> None:
        for server in self._servers:
            server.endpoint.close()
        if self._world.first:
            shutil.rmtree(self._folder, ignore_errors=True)
