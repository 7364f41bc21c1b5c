"""Routed experts as two grouped products over rows sorted by expert. No value is read on the host.

A slot is one of the T k choices, and a row is its place in the sorted order. The four steps around the products
come in plain torch here, and fused in `experts_triton.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class SortedRows(NamedTuple):
    slots: Tensor  # [rows] the slot in each row; T k or more marks a row of zeros
    rows: Tensor  # [T, k] the row of each slot
    ends: Tensor  # [E] where each expert's rows end, in int32


class ExpertSteps(NamedTuple):
    gather: Callable[[Tensor, SortedRows], Tensor]
    """[T, D] -> [rows, D]"""
    combine: Callable[[Tensor, SortedRows], Tensor]
    """[rows, D] -> [T, D], summing each token's rows. This and `gather` are each other's backward pass."""
    activate: Callable[[Tensor, Tensor], Tensor]
    """both [rows, 2W], scale [rows] -> silu(gate) * up * scale [rows, W]"""
    activate_backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    """grad, both, scale -> the gradients of both and scale, and the result of `activate` again."""


def routed_experts_grouped(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, steps: ExpertSteps
) -> Tensor:
    _, hidden, width = down.shape
    if hidden % 8 or width % 8:  # grouped_mm wants rows of a multiple of 16 bytes
        gate_up = F.pad(gate_up.unflatten(1, (2, width)), (0, -hidden % 8, 0, -width % 8)).flatten(1, 2)
        x, down = F.pad(x, (0, -hidden % 8)), F.pad(down, (0, -width % 8, 0, -hidden % 8))
        return routed_experts_grouped(x, choices, weights, gate_up, down, steps)[:, :hidden]
    # On some GPUs grouped_mm leaves the weight gradient of an empty group unwritten, so in training every expert
    # gets a row of zeros. Decoding must not pay for that: it would read the weights of every idle expert.
    filled = not len(x) or (torch.is_grad_enabled() and (gate_up.requires_grad or down.requires_grad))
    routing = _route(choices, len(down), filled)
    return _GroupedExperts.apply(x, weights.float(), gate_up.contiguous(), down.contiguous(), routing, steps)


def _route(choices: Tensor, experts: int, filled: bool) -> SortedRows:
    each = torch.arange(experts, dtype=torch.int32, device=choices.device)
    flat = choices.flatten().int()
    ordered, slots = (torch.cat([flat, each]) if filled else flat).sort(stable=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
    # bincount would wait for the device, to learn the size of its result.
    ends = torch.searchsorted(ordered, each, right=True, out_int32=True)
    return SortedRows(slots, rows[: len(flat)].view(choices.shape), ends)


class _GroupedExperts(torch.autograd.Function):
    """Saves only the first product for the backward pass. The gathered rows are k times `x`, and are gathered again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, routing: SortedRows, steps: ExpertSteps
    ) -> Tensor:
        scale = weights.new_zeros(len(routing.slots)).scatter_(0, routing.rows.flatten(), weights.flatten())
        both = F.grouped_mm(steps.gather(x, routing), gate_up.mT, offs=routing.ends)
        ctx.save_for_backward(x, scale, both, gate_up, down, *routing)
        ctx.steps = steps
        return steps.combine(F.grouped_mm(steps.activate(both, scale), down.mT, offs=routing.ends), routing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, both, gate_up, down, *indices = ctx.saved_tensors
        routing, steps = SortedRows(*indices), ctx.steps
        grad = steps.gather(grad, routing)
        both_grad, scale_grad, inner = steps.activate_backward(F.grouped_mm(grad, down, offs=routing.ends), both, scale)
        down_grad = F.grouped_mm(grad.T, inner, offs=routing.ends) if ctx.needs_input_grad[3] else None
        del grad, inner
        gate_up_grad = None
        if ctx.needs_input_grad[2]:
            gate_up_grad = F.grouped_mm(both_grad.T, steps.gather(x, routing), offs=routing.ends)
        x_grad = steps.combine(F.grouped_mm(both_grad, gate_up, offs=routing.ends), routing)
        return x_grad, scale_grad[routing.rows], gate_up_grad, down_grad, None, None


def _gather(x: Tensor, routing: SortedRows) -> Tensor:
    tokens = (routing.slots // routing.rows.shape[1]).clamp_(max=len(x))
    return F.pad(x, (0, 0, 0, 1)).index_select(0, tokens)


def _combine(y: Tensor, routing: SortedRows) -> Tensor:
    return y[routing.rows].sum(1)


def _activate(both: Tensor, scale: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, dim=1)
    return F.silu(gate).mul_(up).mul_(scale[:, None]).to(both.dtype)


def _activate_backward(grad: Tensor, both: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = both.float().chunk(2, dim=1)
    opened, scaled_grad = F.silu(gate), grad * scale[:, None]
    inner = opened * up
    both_grad = torch.cat([torch.ops.aten.silu_backward(scaled_grad * up, gate), scaled_grad * opened], dim=1)
    return both_grad.to(both.dtype), (inner * grad).sum(1), inner.mul_(scale[:, None]).to(both.dtype)


TORCH_STEPS = ExpertSteps(_gather, _combine, _activate, _activate_backward)
