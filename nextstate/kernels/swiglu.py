"""The gated activation of the MLP and of Gated DeltaNet's output: y = silu(gate) * up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.compiled import Rows, call_rowwise
from nextstate.kernels.paths import KernelPath, path_for


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """[T, W] each."""
    if gate.dtype == torch.float32 and path_for("swiglu", gate) is KernelPath.C:  # a cast would cost what it saves
        return _CompiledSwiglu.apply(gate, up)
    return swiglu_reference(gate, up)


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class _CompiledSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = gate.new_empty(gate.shape)
        call_rowwise("swiglu_forward", y, Rows(gate), Rows(up), y)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grads = (grad.new_empty(grad.shape), grad.new_empty(grad.shape))
        call_rowwise("swiglu_backward", grad, *map(Rows, (*ctx.saved_tensors, grad)), *grads)
        return grads
