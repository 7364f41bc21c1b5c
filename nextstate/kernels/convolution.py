"""Gated DeltaNet's causal depthwise convolution over a forest: y_t = silu(sum_j w_j * x_{t-K+1+j}).

A segment's first tokens read the last tokens of its parent. A root's read zeros or, at inference, the `tails`
[R, K-1, C] of a cached state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.compiled import Rows, call_rowwise
from nextstate.kernels.paths import KernelPath, path_for
from nextstate.kernels.segments import Segments


def causal_conv(x: Tensor, weight: Tensor, segments: Segments, tails: Tensor | None = None) -> Tensor:
    """x [T, C], weight [C, K] -> [T, C]. No gradient reaches `tails`."""
    path = path_for("convolution", x)
    if path is KernelPath.C:
        sources = segments.plan(_plan_windows, weight.shape[1], x.device).sources
        before = x.new_zeros(len(segments.roots), weight.shape[1] - 1, len(weight)) if tails is None else tails
        return _CompiledConv.apply(x, before.float().contiguous(), weight.T.float().contiguous(), sources)
    if path is KernelPath.TRITON:
        from nextstate.kernels.convolution_triton import causal_conv_triton

        return causal_conv_triton(x, weight, segments, tails)
    return causal_conv_shifted(x, weight, segments, tails)


def causal_conv_reference(x: Tensor, weight: Tensor, segments: Segments, tails: Tensor | None = None) -> Tensor:
    channels, width = weight.shape
    outputs = []
    for path, tree, length in zip(segments.paths, segments.trees, segments.lengths, strict=True):
        before = x.new_zeros(width - 1, channels) if tails is None else tails[tree]
        sequence = torch.cat([before, x[segments.indices(path)]])
        outputs.append((sequence.unfold(0, width, 1) * weight).sum(-1)[-length:])
    return F.silu(torch.cat(outputs))


def causal_conv_shifted(x: Tensor, weight: Tensor, segments: Segments, tails: Tensor | None = None) -> Tensor:
    """Convolve all tokens as one sequence, then recompute the few outputs at seams, where a segment starts."""
    windows = segments.plan(_plan_windows, weight.shape[1], x.device)
    return F.silu(_ShiftedConv.apply(x, weight.T.to(x.dtype).contiguous(), windows, tails))


def causal_conv_step(x: Tensor, weight: Tensor, tails: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each row: x [B, C], tails [B, K-1, C] -> the output and the new tails."""
    window = torch.cat([tails, x[:, None]], dim=1)
    return F.silu((window * weight.T.to(x.dtype).contiguous()).sum(1)), window[:, 1:]


def final_tails(x: Tensor, width: int, segments: Segments, tails: Tensor | None, keep: Sequence[int]) -> Tensor:
    """[len(keep), K-1, C] The last inputs at the end of each segment in `keep`."""
    sources = segments.plan(_plan_windows, width, x.device).sources
    return _read(x, tails, sources[[segments.last(segment) for segment in keep], 1:])


class _Windows(NamedTuple):
    sources: Tensor  # [T, K] as `Segments.windows` gives them
    seams: Tensor  # the outputs whose inputs are not simply the K rows that end at them


def _plan_windows(segments: Segments, width: int, device: torch.device) -> _Windows:
    sources, displaced = segments.plan(Segments.windows, width)
    seams = np.flatnonzero(((sources < 0) | displaced).any(1))
    return _Windows(torch.as_tensor(sources, device=device), torch.as_tensor(seams, device=device))


def _read(x: Tensor, tails: Tensor | None, sources: Tensor) -> Tensor:
    before = x.new_zeros(()) if tails is None else tails.flatten(0, 1)[(-1 - sources).clamp(min=0)]
    return torch.where(sources[..., None] >= 0, x[sources.clamp(min=0)], before)


class _ShiftedConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, windows: _Windows, tails: Tensor | None) -> Tensor:
        y = x * taps[-1]
        for shift in range(1, len(taps)):
            y[shift:].addcmul_(x[:-shift], taps[-1 - shift])
        at_seams = _read(x, tails, windows.sources[windows.seams])
        y[windows.seams] = (at_seams * taps).sum(1).to(y.dtype)
        ctx.save_for_backward(x, taps, at_seams)
        ctx.windows = windows
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, taps, at_seams = ctx.saved_tensors
        sources, seams = ctx.windows
        seam_grad = grad[seams][:, None]
        grad = grad.index_fill(0, seams, 0)
        x_grad = grad * taps[-1]
        taps_grad = (seam_grad * at_seams).sum(0)
        taps_grad[-1] += (grad * x).sum(0)
        for shift in range(1, len(taps)):
            x_grad[:-shift].addcmul_(grad[shift:], taps[-1 - shift])
            taps_grad[-1 - shift] += (grad[shift:] * x[:-shift]).sum(0)
        read = sources[seams]
        x_grad.index_add_(0, read.clamp(min=0).flatten(), (seam_grad * taps * (read >= 0)[..., None]).flatten(0, 1))
        return x_grad, taps_grad, None, None


class _CompiledConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tails: Tensor, taps: Tensor, sources: Tensor) -> Tensor:
        y = taps.new_empty(x.shape)
        call_rowwise("convolution_forward", x, Rows(x), tails, taps, sources, len(taps), y)
        ctx.save_for_backward(x, tails, taps, sources)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
        x, tails, taps, sources = ctx.saved_tensors
        x_grad, taps_grad = taps.new_empty(x.shape), torch.zeros_like(taps)
        call_rowwise("convolution_backward", x, Rows(x), tails, taps, sources, len(taps), Rows(grad), x_grad, taps_grad)
        return x_grad, None, taps_grad, None
