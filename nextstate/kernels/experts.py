"""Routed experts: y_t = sum over the token's k choices of weight * down_e(silu(gate_e x_t) * up_e x_t)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.experts_cpu import routed_experts_batched, routed_experts_compiled
from nextstate.kernels.experts_grouped import TORCH_STEPS, routed_experts_grouped
from nextstate.kernels.paths import KernelPath, is_traced, path_for


def routed_experts(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """x [T, D]; choices, weights [T, k]; gate_up [E, 2W, D]; down [E, D, W] -> [T, D]. T may be 0."""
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
