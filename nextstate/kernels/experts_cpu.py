"""Routed experts on a CPU: our C kernel in fp32, or batched matrix products in any dtype."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.compiled import call, library

_BLOCK_SIZES = np.array([1, 4, 16, 32, 64, 128, 256])
# What it costs to read an expert's weights, and to copy them, in rows of work.
_READ_COST, _COPY_COST = 4, 20


def routed_experts_compiled(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Run `c/experts.c`, which takes one expert at a time, with no padding."""
    return _CompiledExperts.apply(*(each.float().contiguous() for each in (x, weights, gate_up, down)), choices)


class _CompiledExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor) -> Tensor:
        experts, hidden, width = down.shape
        flat = choices.numpy().ravel()
        order = flat.astype(np.int16).argsort(kind="stable")  # a radix sort
        starts = np.append(0, np.bincount(flat, minlength=experts).cumsum())
        threads = min(torch.get_num_threads(), 16)  # each has its own copy of the output
        shape = torch.tensor([len(x), experts, choices.shape[1], hidden, width, threads])
        both, outputs = x.new_empty(len(flat), 2 * width), x.new_zeros(threads, *x.shape)
        inputs = (shape, torch.from_numpy(order), torch.from_numpy(starts), x, weights, gate_up, down, both)
        call(library("experts").experts_forward, *inputs, outputs)
        ctx.save_for_backward(*inputs)
        return outputs.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shape, _, _, x, weights, gate_up, down, _ = inputs = ctx.saved_tensors
        x_grads, weights_grad = x.new_zeros(int(shape[-1]), *x.shape), torch.empty_like(weights)
        wanted = zip((gate_up, down), ctx.needs_input_grad[2:4], strict=True)
        grads = [torch.empty_like(weight) if needed else None for weight, needed in wanted]
        call(library("experts").experts_backward, *inputs, grad.contiguous(), x_grads, weights_grad, *grads)
        return x_grads.sum(0), weights_grad, *grads, None


class _Layout(NamedTuple):
    capacity: int
    block: int
    block_experts: Tensor
    rows: Tensor  # [T, k] the row of each choice
    tokens: Tensor  # the token in each row; padding holds token 0, with weight 0

    def batches(self, weight: Tensor) -> list[tuple[slice, Tensor]]:
        """The rows of each product, and its weights."""
        split = len(weight) * self.capacity
        batches = [(slice(0, split), weight)] if split else []
        if len(self.block_experts):
            batches.append((slice(split, None), weight.index_select(0, self.block_experts)))
        return batches

    def multiply(self, x: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        output = x.new_empty(len(x), weight.shape[1 if transpose else 2])
        for rows, part in self.batches(weight):
            into = output[rows].unflatten(0, (len(part), -1))
            torch.bmm(x[rows].unflatten(0, (len(part), -1)), part.mT if transpose else part, out=into)
        return output

    def weight_grad(self, grad: Tensor, x: Tensor, experts: int) -> Tensor:
        split = experts * self.capacity
        shape = (experts, self.capacity)
        total = grad[:split].unflatten(0, shape).mT @ x[:split].unflatten(0, shape)
        shape = (len(self.block_experts), self.block)
        return total.index_add_(
            0, self.block_experts, grad[split:].unflatten(0, shape).mT @ x[split:].unflatten(0, shape)
        )

    def combine(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self.rows, x, mode="sum")


def routed_experts_batched(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Run each projection as at most two batched products. No token is dropped.

    The first gives every expert the same number of rows (the capacity), so it needs no copy of the weights. Rows beyond
    the capacity are cut into equal blocks, each with a copy of its expert's weights, for the second.
    """
    return _BatchedExperts.apply(x, weights.to(x.dtype), gate_up, down, _lay_out(choices, len(gate_up)))


def _lay_out(choices: Tensor, experts: int) -> _Layout:
    """Choose the capacity and block size with the least estimated cost, and give each choice a row."""
    flat = choices.numpy().ravel()
    loads = np.bincount(flat, minlength=experts)
    capacities = np.unique(np.append(np.sort(loads)[:: max(1, experts // 8)], [0, loads.max()]))
    blocks = -(-(loads - capacities[:, None, None]).clip(0) // _BLOCK_SIZES[:, None])  # [capacities, sizes, E]
    cost = (experts * (capacities + _READ_COST * (capacities > 0)))[:, None] + blocks.sum(2) * (
        _BLOCK_SIZES + _COPY_COST
    )
    best = np.unravel_index(cost.argmin(), cost.shape)
    capacity, block, counts = int(capacities[best[0]]), int(_BLOCK_SIZES[best[1]]), blocks[best]

    place = np.empty_like(flat)  # among the rows of its expert
    place[flat.astype(np.int16).argsort(kind="stable")] = np.arange(len(flat)) - np.repeat(
        loads.cumsum() - loads, loads
    )
    overflow = experts * capacity + (counts.cumsum() - counts) * block - capacity
    rows = place + np.where(place < capacity, flat * capacity, overflow[flat])
    tokens = np.zeros(experts * capacity + counts.sum() * block, dtype=np.int64)
    tokens[rows] = np.arange(len(flat)) // choices.shape[1]
    indices = (np.repeat(np.arange(experts), counts), rows.reshape(choices.shape), tokens)
    return _Layout(capacity, block, *map(torch.from_numpy, indices))


class _BatchedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, layout: _Layout) -> Tensor:
        scale = x.new_zeros(len(layout.tokens)).index_copy_(0, layout.rows.flatten(), weights.flatten())[:, None]
        both = layout.multiply(x.index_select(0, layout.tokens), gate_up, transpose=True)
        gate, up = (half.contiguous() for half in both.chunk(2, dim=1))
        ctx.save_for_backward(x, scale, gate, up, gate_up, down)
        ctx.layout = layout
        return layout.combine(layout.multiply(F.silu(gate).mul_(up).mul_(scale), down, transpose=True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, gate, up, gate_up, down = ctx.saved_tensors
        layout: _Layout = ctx.layout
        grad = grad.index_select(0, layout.tokens)
        opened = F.silu(gate)
        inner = opened * up
        inner_grad = layout.multiply(grad, down, transpose=False)
        weights_grad = (inner_grad * inner).sum(1)[layout.rows]
        inner_grad.mul_(scale)
        both_grad = torch.cat([torch.ops.aten.silu_backward(inner_grad * up, gate), opened.mul_(inner_grad)], dim=1)
        gate_up_grad = down_grad = None
        if ctx.needs_input_grad[2]:
            gate_up_grad = layout.weight_grad(both_grad, x.index_select(0, layout.tokens), len(down))
        if ctx.needs_input_grad[3]:
            down_grad = layout.weight_grad(grad, inner.mul_(scale), len(down))
        x_grad = layout.combine(layout.multiply(both_grad, gate_up, transpose=False))
        return x_grad, weights_grad, gate_up_grad, down_grad, None
