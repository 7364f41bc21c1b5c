"""Linear cross-entropy on CUDA: cuBLAS computes a chunk of logits, and a Triton kernel reduces it in one pass.

The product returns fp32 logits, since in bf16 a logit of 20 would be off by up to 0.06.
"""

# Triton reads a kernel's annotations as part of its signature.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 4096
_WARPS = 8


def linear_logprobs_triton(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, rows: int
) -> tuple[Tensor, Tensor]:
    return _FusedLogprobs.apply(hidden, weight, labels.contiguous(), 1 / temperature, rows)


@triton.jit
def _forward_kernel(logits, labels, chosen, entropy, lse, sharpness, V: tl.constexpr, COLUMNS: tl.constexpr):
    """With z the scaled logits less their maximum so far, keep running sums of exp(z) and of z exp(z)."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * V
    top = tl.load(logits) * sharpness
    total = tl.zeros((), tl.float32)
    moment = tl.zeros((), tl.float32)
    for start in range(0, V, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        z = tl.load(logits + column, column < V, float("-inf")) * sharpness
        new_top = tl.maximum(top, tl.max(z, 0))
        shares = tl.exp(z - new_top)
        shift = top - new_top
        moment = (moment + shift * total) * tl.exp(shift) + tl.sum(shares * tl.where(column < V, z - new_top, 0), 0)
        total = total * tl.exp(shift) + tl.sum(shares, 0)
        top = new_top
    label = tl.load(labels + row)
    # A label outside the vocabulary gives NaN, rather than a logit of the next row.
    logit = tl.load(logits + label, (label >= 0) & (label < V), float("nan")) * sharpness
    tl.store(chosen + row, logit - top - tl.log(total))
    tl.store(entropy + row, tl.log(total) - moment / total)
    tl.store(lse + row, top + tl.log(total))


@triton.jit
def _backward_kernel(logits, labels, lse, grad, logits_grad, sharpness, V: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    z = tl.load(logits + row * V + column, column < V, float("-inf")) * sharpness
    error = (column == tl.load(labels + row)).to(tl.float32) - tl.exp(z - tl.load(lse + row))
    tl.store(logits_grad + row * V + column, error * (tl.load(grad + row) * sharpness), column < V)


def _widened(x: Tensor) -> dict[str, Any]:
    """The keyword that makes a product of 16-bit matrices return fp32."""
    return {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}


class _FusedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, sharpness: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy, lse = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        with torch.cuda.device_of(hidden):
            for start in range(0, len(hidden), rows):
                at = slice(start, start + rows)
                logits = torch.mm(hidden[at], weight.T, **_widened(weight))
                _forward_kernel[(len(logits),)](
                    logits,
                    labels[at],
                    chosen[at],
                    entropy[at],
                    lse[at],
                    sharpness,
                    len(weight),
                    _COLUMNS,
                    num_warps=_WARPS,
                )
                del logits  # or two chunks would exist at once
        ctx.save_for_backward(hidden, weight, labels, lse)
        ctx.sharpness, ctx.rows = sharpness, rows
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, lse = ctx.saved_tensors
        grad, hidden_grad = grad.contiguous(), hidden.new_empty(hidden.shape)
        weight_grad = weight.new_zeros(weight.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), ctx.rows):
            at = slice(start, start + ctx.rows)
            logits = torch.mm(hidden[at], weight.T, **_widened(weight))
            logits_grad = logits if weight.dtype == torch.float32 else torch.empty_like(logits, dtype=weight.dtype)
            _backward_kernel[len(logits), triton.cdiv(len(weight), _COLUMNS)](
                logits,
                labels[at],
                lse[at],
                grad[at],
                logits_grad,
                ctx.sharpness,
                len(weight),
                _COLUMNS,
                num_warps=_WARPS,
            )
            torch.mm(logits_grad, weight, out=hidden_grad[at])
            if weight_grad is not None:
                torch.addmm(weight_grad, logits_grad.T, hidden[at], **_widened(weight), out=weight_grad)
            del logits, logits_grad
        return hidden_grad, weight_grad, None, None, None
