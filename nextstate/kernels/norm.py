"""Root-mean-square normalisation over the last dimension: y = x / sqrt(mean(x²) + eps) * weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in fp32 and returned in the dtype of `x`."""
    if x.device.type == "cpu":
        return _RMSNorm.apply(x, weight.float(), eps)
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    """A hand-written backward pass for the CPU, where torch has no fused kernel and autograd makes twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.float()
        unit = x.float() * scale
        product = (grad * unit).reshape(-1, x.shape[-1])
        along = (product @ weight).view_as(scale).div_(-x.shape[-1])
        return unit.mul_(along).addcmul_(grad, weight).mul_(scale).to(x.dtype), product.sum(0), None
