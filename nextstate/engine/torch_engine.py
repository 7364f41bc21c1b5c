"""The default engine: plain torch in one process, and FSDP2 with expert and context parallelism in several."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from nextstate.engine.context_parallel import score_in_slices
from nextstate.engine.engine import Engine
from nextstate.engine.optimizer import Optimizer, Shard
from nextstate.engine.saving import Piece
from nextstate.engine.settings import ParallelSettings, StageSettings
from nextstate.engine.sharding import shard_model
from nextstate.engine.world import Ranks
from nextstate.model.checkpoint import Checkpoint
from nextstate.model.forest import Sample
from nextstate.model.language_model import Scores
from nextstate.model.loading import KEPT_IN_FP32, allocate, build
from nextstate.model.tensor_files import reading_in_order
from nextstate.model.weights import Weights


class TorchEngine(Engine):
    def __init__(self, source: Weights, settings: StageSettings, parallel: ParallelSettings, world: Ranks):
        super().__init__(source, settings, parallel, world)
        self.model = model = build(source, frozen_dtype=self.dtype)
        model.compute_dtype, model.recompute, model.compiles = self.dtype, parallel.recompute, parallel.compile
        self.shapes, self._context = model.shapes, None
        if world.size > 1 or parallel.offload:
            world.form_group()
            shards, self._context = shard_model(model, parallel, world, self.dtype)
        else:
            allocate(model, world.device)
            shards = [Shard(name, parameter, self.shapes[name]) for name, parameter in model.named_parameters()]

        def load() -> None:
            for shard in shards:
                shard.value.copy_(source.read(shard.name, shard.shape, shard.rows))

        with reading_in_order():
            world.together(load)
        self.shards = [shard for shard in shards if shard.parameter.requires_grad]
        self.optimizer = Optimizer(self.shards, settings, self.dtype, world.device)

    def score(self, samples: Sequence[Sample], temperature: float) -> Scores:
        if self._context is None:
            return self.model.score(samples, temperature)
        return score_in_slices(self.model, samples, temperature, self._context)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """Finish summing the gradient over the ranks, and return its norm."""
        for shard in self.shards:
            if shard.parameter.grad is None:  # some architectures have weights that text never reaches
                shard.parameter.grad = torch.zeros_like(shard.parameter)
        self.world.sum_in_place([shard.grad for shard in self.shards if not isinstance(shard.parameter, DTensor)])
        counted = [shard.grad for shard in self.shards if shard.primary and len(shard.grad)]
        return self.world.sum(torch.nn.utils.get_total_norm(counted).double().square()).sqrt()

    @torch.no_grad()
    def step(self, rate: float) -> float:
        norm = self.gradient_norm().item()
        if math.isfinite(norm):
            if norm > self.settings.max_grad_norm:
                for shard in self.shards:
                    shard.grad.mul_(self.settings.max_grad_norm / norm)
            self.optimizer.step(rate)
        for shard in self.shards:
            shard.parameter.grad = None
        return norm

    def sampling(self) -> AbstractContextManager[None]:
        return self._gathered() if isinstance(self.model, FSDPModule) else self._cast()

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        """Keep layers gathered between forward passes, instead of gathering for each token. Experts stay divided."""
        inner = [module for module in self.model.modules() if isinstance(module, FSDPModule)][1:]
        for module in inner:
            module.set_reshard_after_forward(False, recurse=False)
        yield
        for module in inner:
            module.set_reshard_after_forward(True, recurse=False)
            module.reshard()

    @contextmanager
    def _cast(self) -> Iterator[None]:
        """Cast the matrices to the compute dtype once, instead of for each token."""
        masters = {
            shard.parameter: shard.parameter.data for shard in self.shards if not shard.name.endswith(KEPT_IN_FP32)
        }
        try:
            for parameter, master in masters.items():
                parameter.data = master.to(self.dtype) if master.ndim > 1 else master
            yield
        finally:
            for parameter, master in masters.items():
                parameter.data = master

    def pieces(self) -> Iterator[Piece]:
        return ((name, shard.start, tensor) for shard, name, tensor in self.optimizer.stored() if shard.primary)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.world.together(lambda: self.optimizer.restore(checkpoint))
