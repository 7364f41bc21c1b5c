"""The output head and its log-softmax in one: log p(label) = log_softmax(hidden Wᵀ / temperature)[label].

Logits exist for one chunk of rows at a time, and are computed again in the backward pass, so memory does not grow
as tokens x vocabulary. The first chunk's probabilities are kept, which spares a small batch that second product.
"""

from typing import Any

import torch
from torch import Tensor

from nextstate.kernels.compiled import call_rowwise
from nextstate.kernels.linear import product
from nextstate.kernels.paths import KernelPath, path_for

# Logits in a chunk. A GPU needs larger products to stay busy.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}


def linear_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """hidden [N, D], weight [V, D], labels [N] -> log-probs [N] and entropies [N], in fp32. Entropy has no gradient."""
    rows = max(1, CHUNK_LOGITS.get(hidden.device.type, 2**24) // len(weight))
    if path_for("cross_entropy", hidden) is KernelPath.TRITON:
        from nextstate.kernels.cross_entropy_triton import linear_logprobs_triton

        # A multiple of 128 rows fills whole tiles, and keeps every slice aligned as the compiled kernels expect.
        return linear_logprobs_triton(hidden, weight, labels, temperature, max(128, rows - rows % 128))
    return linear_logprobs_chunked(hidden, weight, labels, temperature, rows)


def linear_logprobs_reference(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    logprobs = ((hidden @ weight.T).float() / temperature).log_softmax(-1)
    return logprobs.gather(1, labels[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1).detach()


def linear_logprobs_chunked(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, rows: int
) -> tuple[Tensor, Tensor]:
    return _ChunkedLogprobs.apply(hidden, weight, labels, temperature, rows)


def _softmax_in_place(logits: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return log-probs and entropies. The logits become the probabilities, less 1 at each label."""
    if path_for("cross_entropy", logits) is KernelPath.C:
        if len(labels) and not 0 <= labels.min() <= labels.max() < logits.shape[1]:
            raise IndexError(f"a label lies outside the vocabulary of {logits.shape[1]:,} tokens")
        chosen, entropy = logits.new_empty(2, len(logits))
        call_rowwise("cross_entropy", logits, logits, labels.long().contiguous(), float(temperature), chosen, entropy)
        return chosen, entropy
    logprobs = logits.div_(temperature).log_softmax(-1)
    chosen = logprobs.gather(1, labels[:, None])
    entropy = -logprobs.mul_(torch.softmax(logits, -1, out=logits)).sum(-1)
    logits.scatter_add_(1, labels[:, None], torch.full_like(chosen, -1))
    return chosen[:, 0], entropy


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.chunks = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        for at in reversed(ctx.chunks):
            ctx.kept = None  # frees the last chunk before the next is made
            ctx.kept = product(hidden[at], weight.T).float()
            chosen[at], entropy[at] = _softmax_in_place(ctx.kept, labels[at], temperature)
        ctx.save_for_backward(hidden, weight, labels)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        scale = grad[:, None] / -ctx.temperature
        hidden_grad = torch.empty_like(hidden)
        # Summed in fp32: in bf16, later chunks would be rounded away.
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for at in ctx.chunks:
            errors, ctx.kept = ctx.kept, None
            if errors is None:
                errors = product(hidden[at], weight.T).float()
                _softmax_in_place(errors, labels[at], ctx.temperature)
            errors = errors.to(hidden.dtype)  # the rows are scaled on the narrow side of each product
            hidden_grad[at] = product(errors, weight) * scale[at]
            if weight_grad is not None:
                product(errors.T, (hidden[at] * scale[at]).to(hidden.dtype), add_to=weight_grad)
        return hidden_grad, weight_grad, None, None, None
