"""The experts' gather, activation and combine in Triton: one pass over memory each, in fp32, without atomics.

Row numbers are 64-bit, as 256K tokens with 8 choices of 2,048 values reach 2³² elements.
"""

# Triton reads a kernel's annotations as part of its signature.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nextstate.kernels.experts_grouped import ExpertSteps, SortedRows

_TILE_ELEMENTS = 2048


@triton.jit
def _tile(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit(do_not_specialize=["tokens", "count"])
def _gather_kernel(
    x, slots, out, tokens, K: tl.constexpr, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    token = tl.load(slots + row, row < count, 0) // K
    tl.store(out + row * WIDTH + column, tl.load(x + token * WIDTH + column, inside & (token < tokens), 0), inside)


@triton.jit(do_not_specialize=["count"])
def _combine_kernel(
    y, rows, out, K: tl.constexpr, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    token, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(rows + token * K + choice, token < count, 0)
        total += tl.load(y + row * WIDTH + column, inside, 0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)


@triton.jit
def _halves(both, row, column, inside, WIDTH: tl.constexpr):
    gate = both + row * (2 * WIDTH) + column
    return tl.load(gate, inside, 0).to(tl.float32), tl.load(gate + WIDTH, inside, 0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _activate_kernel(both, scales, inner, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    gate, up = _halves(both, row, column, inside, WIDTH)
    tl.store(inner + row * WIDTH + column, gate * tl.sigmoid(gate) * up * tl.load(scales + row, row < count, 0), inside)


@triton.jit(do_not_specialize=["count"])
def _activate_backward_kernel(
    inner_grad,
    both,
    scales,
    both_grad,
    scales_grad,
    inner,
    count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    gate, up = _halves(both, row, column, inside, WIDTH)
    grad = tl.load(inner_grad + row * WIDTH + column, inside, 0).to(tl.float32)
    scale = tl.load(scales + row, row < count, 0)
    sigmoid = tl.sigmoid(gate)
    opened = gate * sigmoid
    tl.store(inner + row * WIDTH + column, opened * up * scale, inside)
    tl.store(scales_grad + row, tl.sum(grad * opened * up, 1, keep_dims=True), row < count)
    gate_grad = both_grad + row * (2 * WIDTH) + column
    tl.store(gate_grad, grad * scale * up * (sigmoid + opened * (1 - sigmoid)), inside)
    tl.store(gate_grad + WIDTH, grad * scale * opened, inside)


def _launch(kernel: triton.JITFunction, over: Tensor, *arguments: Tensor | int) -> None:
    """Give each program a few whole rows of `over`."""
    count, width = over.shape
    columns = triton.next_power_of_2(width)
    rows = max(1, _TILE_ELEMENTS // columns)
    if count:
        with torch.cuda.device_of(over):
            kernel[(triton.cdiv(count, rows),)](*arguments, count, width, rows, columns)


def _gather(x: Tensor, routing: SortedRows) -> Tensor:
    out = x.new_empty(len(routing.slots), x.shape[1])
    _launch(_gather_kernel, out, x.contiguous(), routing.slots, out, *routing.rows.shape)
    return out


def _combine(y: Tensor, routing: SortedRows) -> Tensor:
    out = y.new_empty(len(routing.rows), y.shape[1])
    _launch(_combine_kernel, out, y, routing.rows, out, routing.rows.shape[1])
    return out


def _activate(both: Tensor, scale: Tensor) -> Tensor:
    inner = both.new_empty(len(both), both.shape[1] // 2)
    _launch(_activate_kernel, inner, both, scale, inner)
    return inner


def _activate_backward(grad: Tensor, both: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(both), torch.empty_like(scale), torch.empty_like(grad)
    _launch(_activate_backward_kernel, grad, grad, both, scale, *results)
    return results


TRITON_STEPS = ExpertSteps(_gather, _combine, _activate, _activate_backward)
