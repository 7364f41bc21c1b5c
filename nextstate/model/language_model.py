"""The interface that training needs of any model: the log-probs of samples' targets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nextstate.model.forest import Sample
from nextstate.model.moe import RouterTotals


class Scores(NamedTuple):
    logprobs: Tensor
    """[N] The targets of the first sample, then of the second, and so on."""
    entropy: Tensor
    routing: RouterTotals | None = None


class LanguageModel(nn.Module, ABC):
    compute_dtype = torch.float32
    recompute: bool | Literal["selective"] = False
    """Keep only each layer's input, and run it again in the backward pass. `selective` keeps attention's output too."""
    compiles = False
    """Score with layers under `torch.compile`."""

    shares_prefixes = True
    sharded = False
    """If true, every forward pass is a collective that all ranks must join."""
    compute_device: torch.device | None = None
    """The device of arithmetic, if it is not that of the weights, as when they are offloaded."""

    @property
    def device(self) -> torch.device:
        return self.compute_device or next(self.parameters()).device

    @property
    @abstractmethod
    def layers(self) -> Sequence[nn.Module]:
        """The units of sharding and of recomputation."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.named_parameters()}

    @abstractmethod
    def score(self, samples: Sequence[Sample], temperature: float = 1.0) -> Scores: ...

    def logprobs(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each sequence, the differentiable log-prob of every token after the first."""
        if not len(sequences):
            return []
        samples = [Sample(np.array(tokens, dtype=np.int64), np.ones(len(tokens), dtype=bool)) for tokens in sequences]
        return list(self._logprobs(samples).split([sample.targets for sample in samples]))

    def _logprobs(self, samples: Sequence[Sample]) -> Tensor:
        return self.score(samples).logprobs
