"""Layers under `torch.compile`, in one graph each. It fuses the norms, gates and routing between the kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nextstate.kernels import operators
from nextstate.kernels.experts import routed_experts
from nextstate.model.forest import DeltaHeads, Mixer


class OpaqueMixer:
    """A training mixer behind custom operations. Training mixers ignore the layer's index."""

    def __init__(self, mixer: Mixer, heads: DeltaHeads):
        self.positions = mixer.positions
        self._recur = operators.hold(lambda *inputs: mixer.recur(0, heads, *inputs))
        self._attend = operators.hold(lambda *inputs: mixer.attend(0, *inputs))

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return operators.recurrence(self._recur, (qkv, taps, g, beta), (len(qkv), heads.value_heads, heads.value_dim))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return operators.attention(self._attend, (q, k, v), q.shape)


_EXPERTS = operators.hold(routed_experts)


def opaque_experts(*inputs: Tensor) -> Tensor:
    return operators.experts(_EXPERTS, inputs, inputs[0].shape)


@cache
def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A graph break is an error, so that nothing runs slower unnoticed. The number of tokens may vary."""
    # Three kinds of layer, with and without gradients, and inputs of one row, pass the usual limit of 8 graphs.
    torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)
    return torch.compile(forward, fullgraph=True, dynamic=True)
