"""The forest's causal convolution and its SiLU, fused, in Triton.

Each output looks up its input rows in a table, so segment boundaries cost nothing extra. The backward pass is
deterministic and uses no atomics: a row sums the gradients of the outputs just after it, then of the branches that
continue it. Row numbers are 64-bit, as 256K tokens of 8,192 channels reach 2³¹ elements.
"""

# Triton reads a kernel's annotations as part of its signature.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nextstate.kernels.segments import Segments

_TILE = {"ROWS": 32, "COLUMNS": 128}


def causal_conv_triton(x: Tensor, weight: Tensor, segments: Segments, tails: Tensor | None = None) -> Tensor:
    x = x if x.stride(1) == 1 else x.contiguous()
    return _Conv.apply(x, weight.float().T.contiguous(), segments, tails if tails is None else tails.contiguous())


@triton.jit
def _tile(T, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return t, c, (t < T) & (c < C)


@triton.jit
def _tap_inputs(x, tails, sources, x_stride, t, c, inside, T, tap, C: tl.constexpr, K: tl.constexpr):
    source = tl.load(sources + t * K + tap, t < T, 0)
    inputs = tl.load(x + source * x_stride + c, inside & (source >= 0), 0).to(tl.float32)
    if tails is not None:
        inputs += tl.load(tails + (-1 - source) * C + c, inside & (source < 0), 0).to(tl.float32)
    return inputs


@triton.jit
def _convolve(x, tails, sources, taps, x_stride, t, c, inside, T, C: tl.constexpr, K: tl.constexpr):
    total = tl.zeros(inside.shape, tl.float32)
    for tap in tl.static_range(K):
        inputs = _tap_inputs(x, tails, sources, x_stride, t, c, inside, T, tap, C, K)
        total += inputs * tl.load(taps + tap * C + c, c < C, 0)
    return total


@triton.jit(do_not_specialize=["T"])
def _forward_kernel(
    x, tails, sources, taps, y, x_stride, T, C: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    t, c, inside = _tile(T, C, ROWS, COLUMNS)
    total = _convolve(x, tails, sources, taps, x_stride, t, c, inside, T, C, K)
    tl.store(y + t * C + c, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["T"])
def _activation_grad_kernel(
    x,
    tails,
    sources,
    taps,
    y_grad,
    total_grad,
    taps_grads,
    x_stride,
    T,
    C: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The gradient before the SiLU, and this tile's share of the taps' gradient."""
    t, c, inside = _tile(T, C, ROWS, COLUMNS)
    total = _convolve(x, tails, sources, taps, x_stride, t, c, inside, T, C, K)
    gate = tl.sigmoid(total)
    grad = tl.load(y_grad + t * C + c, inside, 0).to(tl.float32) * gate * (1 + total * (1 - gate))
    tl.store(total_grad + t * C + c, grad, inside)
    for tap in tl.static_range(K):
        share = tl.sum(grad * _tap_inputs(x, tails, sources, x_stride, t, c, inside, T, tap, C, K), 0, keep_dims=True)
        tl.store(taps_grads + (tl.program_id(0).to(tl.int64) * K + tap) * C + c, share, c < C)


@triton.jit(do_not_specialize=["T"])
def _input_grad_kernel(
    total_grad, sources, taps, x_grad, T, C: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    t, c, inside = _tile(T, C, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(K):
        reader = t + (K - 1 - tap)
        reads = tl.load(sources + reader * K + tap, reader < T, -1) == t
        grad = tl.load(total_grad + reader * C + c, inside & reads, 0).to(tl.float32)
        total += grad * tl.load(taps + tap * C + c, c < C, 0)
    tl.store(x_grad + t * C + c, total, inside)


@triton.jit
def _jump_grad_kernel(
    total_grad, rows, bounds, reads, taps, x_grad, C: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr
):
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    into = x_grad + tl.load(rows + tl.program_id(0)) * C + c
    total = tl.load(into, c < C, 0).to(tl.float32)
    place = tl.load(bounds + tl.program_id(0))
    stop = tl.load(bounds + tl.program_id(0) + 1)
    while place < stop:
        read = tl.load(reads + place)
        grad = tl.load(total_grad + read // K * C + c, c < C, 0).to(tl.float32)
        total += grad * tl.load(taps + read % K * C + c, c < C, 0)
        place += 1
    tl.store(into, total, c < C)


def _plan_sources(segments: Segments, width: int, device: torch.device) -> Tensor:
    return torch.as_tensor(segments.plan(Segments.windows, width)[0], device=device)


def _plan_jumps(segments: Segments, width: int, device: torch.device) -> list[Tensor]:
    """Group the displaced reads by the row that they read.

    Returns those rows, each one's bounds in `reads`, and `reads`: places in the flattened sources, output * K + tap.
    """
    sources, displaced = segments.plan(Segments.windows, width)
    reads = np.flatnonzero((sources >= 0) & displaced)
    reads = reads[sources.ravel()[reads].argsort(kind="stable")]
    rows, starts = np.unique(sources.ravel()[reads], return_index=True)
    return [torch.as_tensor(x, device=device) for x in (rows, np.append(starts, len(reads)), reads)]


def _grid(x: Tensor) -> tuple[int, int]:
    return triton.cdiv(x.shape[0], _TILE["ROWS"]), triton.cdiv(x.shape[1], _TILE["COLUMNS"])


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, segments: Segments, tails: Tensor | None) -> Tensor:
        sources = segments.plan(_plan_sources, len(taps), x.device)
        y = x.new_empty(x.shape)
        with torch.cuda.device_of(x):
            _forward_kernel[_grid(x)](x, tails, sources, taps, y, x.stride(0), *x.shape, len(taps), **_TILE)
        ctx.save_for_backward(x, taps, tails)
        ctx.segments = segments
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, taps, tails = ctx.saved_tensors
        (width, channels), grid = taps.shape, _grid(x)
        sources = ctx.segments.plan(_plan_sources, width, x.device)
        rows, bounds, reads = ctx.segments.plan(_plan_jumps, width, x.device)
        total_grad, x_grad, taps_grads = (
            x.new_empty(x.shape),
            x.new_empty(x.shape),
            taps.new_empty(grid[0], *taps.shape),
        )
        _activation_grad_kernel[grid](
            x, tails, sources, taps, grad.contiguous(), total_grad, taps_grads, x.stride(0), *x.shape, width, **_TILE
        )
        _input_grad_kernel[grid](total_grad, sources, taps, x_grad, *x.shape, width, **_TILE)
        if len(rows):
            _jump_grad_kernel[len(rows), grid[1]](
                total_grad, rows, bounds, reads, taps, x_grad, channels, width, _TILE["COLUMNS"]
            )
        return x_grad, taps_grads.sum(0), None, None
