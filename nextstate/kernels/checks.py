"""Compare each kernel's outputs and gradients with its reference's, for `nextstate doctor` and the tests.

The reference runs on the CPU in fp32, from the same rounded inputs, so the error is the kernel's alone. Default sizes
have the released models' head widths, and forests have segments both shorter and longer than a 64-token chunk.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.attention import forest_attention, forest_attention_reference
from nextstate.kernels.convolution import causal_conv, causal_conv_reference, causal_conv_step
from nextstate.kernels.cross_entropy import linear_logprobs, linear_logprobs_reference
from nextstate.kernels.delta_rule import delta_rule, delta_rule_reference, delta_rule_step
from nextstate.kernels.experts import routed_experts, routed_experts_reference
from nextstate.kernels.linear import linear
from nextstate.kernels.norm import rms_norm, rms_norm_reference
from nextstate.kernels.router import router_importance, router_importance_reference
from nextstate.kernels.segments import Segments
from nextstate.kernels.swiglu import swiglu, swiglu_reference

# The largest error in a tensor, as a share of the reference's largest value. A mean would hide one wrong row.
# For 16-bit dtypes it allows about ten roundings.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


class KernelCase(NamedTuple):
    """An entry point, its reference, and the arguments to call both with."""

    entry: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: dict[str, Any]
    outputs: Sequence[str] = ("output",)
    wide: Sequence[str] = ()
    """Arguments that stay in fp32 whatever the dtype."""
    constant: Sequence[str] = ()
    """Arguments that take no gradient."""
    views: Sequence[str] = ()
    """Arguments that the model passes as slices of a wider projection."""


def measure_errors(build: Callable[[], KernelCase], device: torch.device | str, dtype: torch.dtype) -> dict[str, float]:
    """Return the error of each output and gradient by name. It is infinite for a missing, misshapen or NaN result."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        case = build()
    expected = _run(case, case.reference, _place(case, "cpu", dtype, widen=True), dtype)
    actual = _run(case, case.entry, _place(case, device, dtype, widen=False), dtype)
    return {name: _error(actual.get(name), result) for name, result in expected.items()}


def _place(case: KernelCase, device: torch.device | str, dtype: torch.dtype, widen: bool) -> dict[str, Any]:
    """Copy the arguments to the device and round them to `dtype`. `widen` then casts them back to fp32."""
    arguments = dict(case.arguments)
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            continue
        x = x.to(device, copy=True)
        if x.is_floating_point():
            x = x if name in case.wide else x.to(dtype)
            x = x.float() if widen else x
            if name in case.views:  # NaN around the slice shows a kernel that ignores strides
                x = F.pad(x, (16, 16), value=math.nan)[..., 16:-16]
            x.requires_grad_(name not in case.constant)
        arguments[name] = x
    return arguments


def _run(
    case: KernelCase, function: Callable[..., Any], arguments: dict[str, Any], dtype: torch.dtype
) -> dict[str, Any]:
    outputs = function(**arguments)
    results = dict(zip(case.outputs, outputs if isinstance(outputs, tuple) else [outputs], strict=True))
    inputs = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}
    if inputs:
        generator = torch.Generator().manual_seed(1)
        differentiable = [x for x in results.values() if x.requires_grad]
        upstream = [torch.randn(x.shape, generator=generator).to(dtype).to(x) for x in differentiable]
        grads = torch.autograd.grad(differentiable, list(inputs.values()), upstream, allow_unused=True)
        results |= {f"gradient of {name}": grad for name, grad in zip(inputs, grads, strict=True)}
    return results


def _error(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    actual, expected = actual.detach().float().cpu(), expected.detach()
    error = float((actual - expected).abs().max()) / (float(expected.abs().max()) or 1.0)
    return math.inf if math.isnan(error) else error


def ragged_forest(past: bool = False) -> Segments:
    """Three trees, interleaved: one four deep whose short segments put several seams in one window, and a lone root."""
    return Segments([65, 3, 1, 64, 63, 1, 3, 1, 20], [-1, -1, 0, 0, 1, 2, 5, -1, 2], [5, 0, 70] if past else None)


def delta_rule_case(segments: Segments, initial: bool = True, dk: int = 128, dv: int = 128) -> KernelCase:
    arguments = _recurrence_inputs(segments.tokens, dk, dv) | {"segments": segments}
    if initial:
        arguments |= {"initial": torch.randn(len(segments.roots), 4, dk, dv), "keep": range(len(segments))[::-2]}
    views = ("q", "k", "v", "beta")
    return KernelCase(delta_rule, delta_rule_reference, arguments, ("output", "state"), ("g", "initial"), views=views)


def delta_rule_step_case(rows: int = 3, dk: int = 128, dv: int = 128) -> KernelCase:
    def step(state: Tensor, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        return delta_rule_step(state=state, **inputs), state

    def reference(state: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        return delta_rule_reference(**inputs, segments=_single_tokens(rows), initial=state, keep=range(rows))

    arguments = _recurrence_inputs(rows, dk, dv) | {"state": torch.randn(rows, 4, dk, dv)}
    return KernelCase(step, reference, arguments, ("output", "state"), ("g", "state"), list(arguments), ("q", "k", "v"))


def convolution_case(segments: Segments, tails: bool = True, channels: int = 272, width: int = 4) -> KernelCase:
    arguments = {"x": torch.randn(segments.tokens, channels), "weight": torch.randn(channels, width) / 2}
    if tails:
        arguments["tails"] = torch.randn(len(segments.roots), width - 1, channels)
    return KernelCase(
        causal_conv,
        causal_conv_reference,
        arguments | {"segments": segments},
        wide=("weight",),
        constant=("tails",),
        views=("x",),
    )


def convolution_step_case(rows: int = 3, channels: int = 272) -> KernelCase:
    def reference(x: Tensor, weight: Tensor, tails: Tensor) -> tuple[Tensor, Tensor]:
        return causal_conv_reference(x, weight, _single_tokens(rows), tails), torch.cat([tails[:, 1:], x[:, None]], 1)

    arguments = convolution_case(_single_tokens(rows), channels=channels).arguments
    del arguments["segments"]
    return KernelCase(causal_conv_step, reference, arguments, ("output", "tails"), ("weight",), list(arguments), ("x",))


def attention_case(segments: Segments, heads: int = 8, key_heads: int = 2, width: int = 256) -> KernelCase:
    k, v = torch.randn(2, segments.tokens + sum(segments.past), key_heads, width)
    # Sharp enough that the rounds have very different weights when they are merged.
    arguments = {"q": 2 * torch.randn(segments.tokens, heads, width), "k": k, "v": v, "segments": segments}
    return KernelCase(forest_attention, forest_attention_reference, arguments, views=("q", "k", "v"))


def experts_case(tokens: int = 131, k: int = 4, experts: int = 16, hidden: int = 128, width: int = 64) -> KernelCase:
    """Routing is uneven: expert 1 gets every token, unless k is 1, and experts 0, 3 and the last get none."""
    scores = torch.rand(tokens, experts)
    scores[:, 1] += 1 if k > 1 else 0.5
    scores[:, [0, 3, -1]] = -1
    arguments = {
        "x": torch.randn(tokens, hidden),
        "choices": scores.topk(k).indices,
        "weights": torch.rand(tokens, k),
        "gate_up": torch.randn(experts, 2 * width, hidden) * hidden**-0.5,
        "down": torch.randn(experts, hidden, width) * width**-0.5,
    }
    return KernelCase(routed_experts, routed_experts_reference, arguments, wide=("weights",), views=("x",))


def cross_entropy_case(tokens: int = 67, vocabulary: int = 9000, temperature: float = 0.7) -> KernelCase:
    arguments = {
        "hidden": torch.randn(tokens, 64),
        "weight": torch.randn(vocabulary, 64) / 8,
        "labels": torch.linspace(0, vocabulary - 1, tokens).long(),
        "temperature": temperature,
    }
    return KernelCase(linear_logprobs, linear_logprobs_reference, arguments, ("logprobs", "entropy"), views=("hidden",))


def norm_case() -> KernelCase:
    arguments = {"x": torch.randn(67, 4, 128), "weight": torch.randn(128), "eps": 0.1}
    return KernelCase(rms_norm, rms_norm_reference, arguments, wide=("weight",), views=("x",))


def linear_case(tokens: int = 301, inputs: int = 275, outputs: int = 333) -> KernelCase:
    arguments = {"x": torch.randn(tokens, inputs), "weight": torch.randn(outputs, inputs)}
    return KernelCase(linear, lambda x, weight: x @ weight.T, arguments, views=("x",))


def swiglu_case() -> KernelCase:
    arguments = {"gate": 4 * torch.randn(301, 135), "up": torch.randn(301, 135)}
    return KernelCase(swiglu, swiglu_reference, arguments, views=("gate",))


def router_case() -> KernelCase:
    arguments = {"logits": 3 * torch.randn(301, 256), "counts": torch.randint(1, 9, (301,)).float()}
    return KernelCase(
        router_importance, router_importance_reference, arguments, wide=list(arguments), constant=("counts",)
    )


CASES: dict[str, list[Callable[[], KernelCase]]] = {
    "delta_rule": [lambda: delta_rule_case(ragged_forest()), lambda: delta_rule_case(ragged_forest(), initial=False)],
    "delta_rule_step": [delta_rule_step_case],
    "convolution": [lambda: convolution_case(ragged_forest()), lambda: convolution_case(ragged_forest(), tails=False)],
    "convolution_step": [convolution_step_case],
    "attention": [lambda: attention_case(ragged_forest(past=True)), lambda: attention_case(_single_tokens(3, past=9))],
    "experts": [experts_case, lambda: experts_case(k=1), lambda: experts_case(tokens=0, k=1)],
    "cross_entropy": [cross_entropy_case],
    "linear": [linear_case],
    "norm": [norm_case],
    "swiglu": [swiglu_case],
    "router": [router_case],
}


def _single_tokens(rows: int, past: int = 0) -> Segments:
    return Segments([1] * rows, [-1] * rows, [past] * rows)


def _recurrence_inputs(tokens: int, dk: int, dv: int) -> dict[str, Any]:
    return {
        "q": torch.randn(tokens, 2, dk),
        "k": torch.randn(tokens, 2, dk),
        "v": torch.randn(tokens, 4, dv),
        # Decay rates range from a head that keeps its whole tree to one that keeps only a few tokens.
        "g": -torch.rand(tokens, 4) * torch.tensor([0.003, 0.03, 0.3, 3]),
        "beta": torch.rand(tokens, 4),
    }
