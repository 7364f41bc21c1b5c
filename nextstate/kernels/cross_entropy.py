"""The output head and its log-softmax in one: log p(label) = log_softmax(hidden Wᵀ / temperature)[label].

Logits exist for one chunk of rows at a time, and are computed again in the backward pass, so memory does not grow
as tokens x vocabulary. The first chunk's probabilities are kept, which spares a small batch that second product.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nextstate.kernels.paths import KernelPath, is_traced, path_for

# Logits in a chunk. A GPU needs larger products to stay busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_ROUND = 256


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


def _suits_onednn(hidden: Tensor, weight: Tensor, rows: int) -> bool:
    """Whether to multiply with oneDNN, which is faster on AMD than MKL, torch's default for fp32.

    oneDNN copies the weights and compiles a kernel for each shape, so it pays only for large chunks of a round size.
    """
    large = rows >= 2 * _ROUND and rows % _ROUND == 0 and rows * weight.numel() >= 2**30
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return large and x86 and hidden.is_cpu and hidden.dtype == torch.float32 and not is_traced(hidden)


def _chunks(hidden: Tensor, weight: Tensor, rows: int) -> Iterator[tuple[slice, bool]]:
    """Each chunk's rows, and whether oneDNN takes it."""
    start = 0
    while size := min(rows, len(hidden) - start):
        onednn = _suits_onednn(hidden, weight, size - size % _ROUND)
        size -= size % _ROUND * onednn
        yield slice(start, start + size), onednn
        start += size


def _linear(x: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "") if onednn else x @ weight.T


def _logits(hidden: Tensor, weight: Tensor, temperature: float, onednn: bool) -> Tensor:
    logits = _linear(hidden, weight, onednn).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.chunks = list(_chunks(hidden, weight, rows))
        for at, onednn in reversed(ctx.chunks):
            ctx.kept = None
            logits = _logits(hidden[at], weight, temperature, onednn)
            ctx.kept = logits.softmax(-1)
            logprobs = torch.log_softmax(logits, -1, out=logits)
            chosen[at] = logprobs.gather(1, labels[at, None])[:, 0]
            entropy[at] = -logprobs.mul_(ctx.kept).sum(-1)
            del logits, logprobs
        ctx.save_for_backward(hidden, weight, labels)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        grad = grad[:, None] / ctx.temperature
        hidden_grad = torch.empty_like(hidden)
        # Summed in fp32: in bf16, later chunks would be rounded away.
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for at, onednn in ctx.chunks:
            logits_grad, ctx.kept = ctx.kept, None
            if logits_grad is None:
                logits_grad = _logits(hidden[at], weight, ctx.temperature, onednn).softmax(-1)
            logits_grad = logits_grad.mul_(-grad[at]).scatter_add_(1, labels[at, None], grad[at]).to(hidden.dtype)
            hidden_grad[at] = _linear(logits_grad, weight.T, onednn)
            if weight_grad is not None and onednn:
                weight_grad += _linear(hidden[at].T, logits_grad.T, onednn).T
            elif weight_grad is not None and hidden.dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, hidden[at])
            elif weight_grad is not None:
                weight_grad += logits_grad.T @ hidden[at]
        return hidden_grad, weight_grad, None, None, None
