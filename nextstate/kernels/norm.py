"""Root-mean-square normalisation over the last dimension: y = x / sqrt(mean(x²) + eps) * weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.compiled import Rows, call_rowwise
from nextstate.kernels.paths import KernelPath, path_for


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in fp32 and returned in the dtype of `x`."""
    if path_for("norm", x) is KernelPath.C:
        return _CompiledNorm.apply(x.flatten(0, -2), weight.float().contiguous(), float(eps)).view(x.shape)
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(x.dtype)


class _CompiledNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = weight.new_empty(x.shape)
        call_rowwise("norm_forward", x, Rows(x), weight, eps, y)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        x_grad, totals = weight.new_empty(x.shape), weight.new_zeros(torch.get_num_threads(), len(weight))
        call_rowwise("norm_backward", x, Rows(x), weight, ctx.eps, Rows(grad), x_grad, totals)
        return x_grad, totals.sum(0), None
