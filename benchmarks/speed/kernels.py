"""Each kernel's forward and backward pass on one document, against the floor that its arithmetic or its traffic sets.

Traffic is the least possible: inputs read in both passes, their gradients written, the output written and its
gradient read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.speed.bench import Bench, table
from benchmarks.speed.training import groups, our_pass
from nextstate.engine.metrics import training_flops
from nextstate.kernels.attention import forest_attention
from nextstate.kernels.convolution import causal_conv
from nextstate.kernels.cross_entropy import linear_logprobs
from nextstate.kernels.delta_rule import delta_rule
from nextstate.kernels.experts import routed_experts
from nextstate.kernels.segments import Segments


def kernels(bench: Bench) -> None:
    tokens = 8192 if bench.on_gpu else 2048
    table([f"kernel, {tokens:,} tokens", "ms", "TFLOP/s", "share of peak"], _rows(bench, tokens))


def _rows(bench: Bench, tokens: int) -> Iterator[list[str]]:
    def row(name: str, seconds: float, flops: float, traffic: float = 0.0) -> list[str]:
        share = bench.share_of_peak(seconds, flops, traffic)
        return [name, f"{seconds * 1e3:.3g}", f"{flops / seconds / 1e12:.3g}", share]

    for name, kernel, inputs, products in _cases(bench, tokens):
        output = kernel(*inputs).detach()
        both = partial(_both_ways, kernel, inputs, torch.randn_like(output))
        both()
        (seconds,) = bench.in_turn(both)
        yield row(name, seconds, 6 * products, 3 * sum(x.nbytes for x in inputs) + 2 * output.nbytes)

    samples = groups(bench, 1, 1, 1, tokens)
    whole = partial(our_pass, bench.ours(), samples)
    whole()
    flops = training_flops(bench.shape, bench.shapes, [samples])
    yield row("the whole model, less its head", bench.in_turn(whole)[0] - seconds, flops - 6 * products)


def _both_ways(kernel: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor) -> Any:
    return torch.autograd.grad(kernel(*inputs), inputs, grad)


def _cases(bench: Bench, tokens: int) -> Iterator[tuple[str, Callable[..., Tensor], list[Tensor], float]]:
    """The name, the kernel, its inputs and the multiply-adds of its forward pass. The head comes last."""

    def random(*size: int, dtype: torch.dtype = bench.dtype) -> Tensor:
        return (0.1 * torch.randn(size, device=bench.device, dtype=dtype)).requires_grad_()

    shape, segments = bench.shape, Segments([tokens], [-1])
    heads, width = shape.linear_num_value_heads, shape.linear_value_head_dim
    keys = (tokens, shape.linear_num_key_heads, shape.linear_key_head_dim)
    gates = [random(tokens, heads, dtype=torch.float32), random(tokens, heads)]
    yield (
        "delta rule",
        lambda q, k, v, g, beta: delta_rule(q, k, v, -g.abs(), beta.sigmoid(), segments)[0],
        [random(*keys), random(*keys), random(tokens, heads, width), *gates],
        3 * tokens * heads * keys[2] * width,
    )
    taps = (2 * keys[1] * keys[2] + heads * width, shape.linear_conv_kernel_dim)
    inputs = [random(tokens, taps[0]), random(*taps)]
    yield "convolution", partial(causal_conv, segments=segments), inputs, tokens * taps[0] * taps[1]

    counts = [shape.num_attention_heads, shape.num_key_value_heads, shape.num_key_value_heads]
    inputs = [random(tokens, count, shape.head_dim) for count in counts]
    yield "attention", partial(forest_attention, segments=segments), inputs, tokens**2 * counts[0] * shape.head_dim

    experts, k, hidden, inner = (
        shape.num_experts,
        shape.num_experts_per_tok,
        shape.hidden_size,
        shape.moe_intermediate_size,
    )
    choices = random(tokens, experts, dtype=torch.float32).topk(k).indices
    yield (
        "routed experts",
        lambda x, *rest: routed_experts(x, choices, *rest),
        [random(tokens, hidden), random(tokens, k), random(experts, 2 * inner, hidden), random(experts, hidden, inner)],
        3 * tokens * k * hidden * inner,
    )
    labels = torch.randint(shape.vocab_size, (tokens,), device=bench.device)
    inputs = [random(tokens, hidden), random(shape.vocab_size, hidden)]
    yield "output head", lambda *both: linear_logprobs(*both, labels)[0], inputs, tokens * hidden * shape.vocab_size
