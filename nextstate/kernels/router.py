"""What the router computes from its fp32 logits [T, E]: each token's experts, and each expert's total probability."""

from typing import Any

import torch
from torch import Tensor

from nextstate.kernels.compiled import Rows, call_rowwise
from nextstate.kernels.paths import KernelPath, path_for


def top_experts(logits: Tensor, k: int) -> Tensor:
    """[T, k] Each token's best experts, in no particular order."""
    if path_for("router", logits) is not KernelPath.C or k > logits.shape[1]:
        return logits.topk(k, sorted=False).indices
    choices = logits.new_empty(len(logits), k, dtype=torch.long)
    call_rowwise("top_experts", logits, Rows(logits), choices, k)
    return choices


def router_importance(logits: Tensor, counts: Tensor) -> Tensor:
    """[E] The sum over tokens of softmax(logits), each token taken `counts` [T] times."""
    if path_for("router", logits) is KernelPath.C:
        return _CompiledImportance.apply(logits, counts.float().contiguous())
    return router_importance_reference(logits, counts)


def router_importance_reference(logits: Tensor, counts: Tensor) -> Tensor:
    return counts @ logits.softmax(-1)


class _CompiledImportance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, counts: Tensor) -> Tensor:
        totals = counts.new_zeros(torch.get_num_threads(), logits.shape[1])
        call_rowwise("importance_forward", logits, Rows(logits), counts, totals)
        ctx.save_for_backward(logits, counts)
        return totals.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, counts = ctx.saved_tensors
        logits_grad = counts.new_empty(logits.shape)
        call_rowwise("importance_backward", logits, Rows(logits), counts, grad.contiguous(), logits_grad)
        return logits_grad, None
