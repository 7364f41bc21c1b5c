"""Routed experts: y_t = sum over the token's k choices of weight * down_e(silu(gate_e x_t) * up_e x_t)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.experts_cpu import routed_experts_batched, routed_experts_compiled
from nextstate.kernels.experts_grouped import TORCH_STEPS, routed_experts_grouped
from nextstate.kernels.paths import KernelPath, is_traced, path_for


@dataclass(frozen=True)
class LowRank:
    """The experts' matrices W + scale B A, without the sum: W [E, out, in], A [E, r, in] and B [E, out, r]."""

    base: Tensor
    a: Tensor
    b: Tensor
    scale: float

    def __len__(self) -> int:
        return len(self.base)

    def merged(self) -> Tensor:
        return torch.baddbmm(self.base, self.b, self.a, alpha=self.scale)

    def suits(self, rows: int) -> bool:
        """Whether gathering each row's adapter moves fewer numbers than merging would, and grouped_mm can run."""
        _, outputs, inputs = self.base.shape
        return 0 < rows * self.a.shape[1] * (inputs + outputs) < self.base.numel() and not outputs % 8 + inputs % 8

    def apply(self, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """x [rows, in], sorted by `experts` [rows], whose runs end at `ends` [E] -> [rows, out]"""
        change = self.b.index_select(0, experts) @ (self.a.index_select(0, experts) @ x[:, :, None])
        return torch.add(F.grouped_mm(x, self.base.mT, offs=ends), change[:, :, 0], alpha=self.scale)


def _routed_unmerged(x: Tensor, choices: Tensor, weights: Tensor, gate_up: LowRank, down: LowRank) -> Tensor:
    experts, slots = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    both = gate_up.apply(x.index_select(0, slots // choices.shape[1]), experts, ends)
    rows = down.apply(TORCH_STEPS.activate(both, weights.flatten()[slots].float()), experts, ends)
    return rows.index_select(0, slots.argsort()).unflatten(0, choices.shape).sum(1)


def routed_experts(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor | LowRank, down: Tensor | LowRank
) -> Tensor:
    """x [T, D]; choices, weights [T, k]; gate_up [E, 2W, D]; down [E, D, W] -> [T, D]. T may be 0."""
    if isinstance(gate_up, LowRank) and isinstance(down, LowRank):
        if gate_up.suits(choices.numel()) and down.suits(choices.numel()):
            return _routed_unmerged(x, choices, weights, gate_up, down)
        gate_up, down = gate_up.merged(), down.merged()
    assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    path = path_for("experts", x, *down.shape[1:])
    if path is KernelPath.C:
        return routed_experts_compiled(x, choices, weights, gate_up, down)
    if path is KernelPath.BATCHED:
        return routed_experts_batched(x, choices, weights, gate_up, down)
    if path is KernelPath.GROUPED_TRITON:
        from nextstate.kernels.experts_triton import TRITON_STEPS

        return routed_experts_grouped(x, choices, weights, gate_up, down, TRITON_STEPS)
    # grouped_mm can be traced only in bf16. Traced tensors have no values, so the cast changes nothing.
    dtype = torch.bfloat16 if is_traced(x) else x.dtype
    output = routed_experts_grouped(x.to(dtype), choices, weights, gate_up.to(dtype), down.to(dtype), TORCH_STEPS)
    return output.to(x.dtype)


def routed_experts_reference(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    output = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, slots = torch.where(choices == expert)
        gate, up = F.linear(x[tokens], first).chunk(2, dim=-1)
        output = output.index_add(
            0, tokens, F.linear(F.silu(gate) * up, second) * weights[tokens, slots, None].to(x.dtype)
        )
    return output
