"""The gated delta rule over a forest, as variable-length calls to flash-linear-attention.

Segments with children run depth by depth, each from its parent's final state. All leaves then run in one call.
Tokens are put in that order once and split, so the backward pass joins the calls' gradients in one concatenation;
indexing for each call would give each a zero-filled gradient as large as the forest.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from fla.ops.utils import prepare_chunk_indices
from torch import Tensor

from nextstate.kernels.delta_rule_chunked import delta_rule_chunked
from nextstate.kernels.segments import Segments

_CHUNK = 64  # fla's default


class _Call(NamedTuple):
    tokens: int
    entry: Tensor  # where each segment's first state is: among the previous call's finals or, for leaves, among all
    layout: dict[str, Tensor]  # made here because fla caches only a few, and would wait for the device at every depth


class _Schedule(NamedTuple):
    """States are numbered: the roots' initial ones, then the segments' final ones in the order of the calls."""

    calls: list[_Call]
    finals: list[int]
    order: tuple[Tensor, Tensor] | None  # the tokens in the order of the calls, and the inverse


def delta_rule_fla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
    keep: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    calls, finals, order = segments.plan(_plan_calls, v.device)
    inputs = [x if order is None else _Permute.apply(x, *order) for x in (q, k, v, g.float(), beta)]
    parts = zip(*(x.split([call.tokens for call in calls]) if len(calls) > 1 else [x] for x in inputs), strict=True)
    zero = v.new_zeros(1, v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32)
    states = [zero.expand(len(segments.roots), -1, -1, -1) if initial is None else initial]
    outputs: list[Tensor] = []
    for call, part in zip(calls, parts, strict=True):
        leaves = call is calls[-1]
        entry = None
        if initial is not None or outputs:
            entry = (torch.cat(states) if leaves else states[-1]).index_select(0, call.entry)
        output, final = chunk_gated_delta_rule(
            *(x[None] for x in part),
            initial_state=entry,
            output_final_state=not leaves or len(keep) > 0,
            use_qk_l2norm_in_kernel=True,
            **call.layout,
        )
        outputs.append(output.squeeze(0))
        states.append(final)
    output = torch.cat(outputs) if len(calls) > 1 else outputs[0]
    kept = torch.cat(states)[[finals[segment] for segment in keep]] if len(keep) else zero[:0]
    return output if order is None else _Permute.apply(output, *reversed(order)), kept


def delta_rule_fla_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
    keep: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Run fla's forward pass with torch's backward pass, for set-ups where fla's backward pass may be wrong.

    Using one forward pass with and without gradients keeps GSPO's old and new log-probs equal.
    """
    return _TorchBackward.apply(segments, keep, q, k, v, g, beta, initial)


def delta_rule_step_fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    q, k, v, g, beta = (x[:, None].contiguous() for x in (q, k, v, g, beta))
    dense = state.contiguous()
    with torch.cuda.device_of(state):
        # The public wrapper returns a new state, and copying it back would double the traffic that bounds a step.
        output, _ = fused_recurrent_gated_delta_rule_fwd(
            q,
            k,
            v,
            g=g,
            beta=beta,
            scale=k.shape[-1] ** -0.5,
            initial_state=dense,
            inplace_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    if dense is not state:
        state.copy_(dense)
    return output.squeeze(1)


@torch.inference_mode(False)  # autograd saves these tensors, and a forest may be scored before it is trained on
def _plan_calls(segments: Segments, device: torch.device) -> _Schedule:
    inner = set(segments.parents)
    depths = defaultdict(list)
    for segment, path in enumerate(segments.paths):
        depths[len(path) if segment in inner else len(segments) + 1].append(segment)
    groups = [depths[depth] for depth in sorted(depths)]
    ordered = [segment for group in groups for segment in group]
    finals = [0] * len(segments)
    for number, segment in enumerate(ordered, start=len(segments.roots)):
        finals[segment] = number
    entries = [finals[p] if p >= 0 else tree for p, tree in zip(segments.parents, segments.trees, strict=True)]

    calls, previous_start = [], 0
    for group in groups:
        offset = 0 if group is groups[-1] else previous_start
        bounds = torch.tensor([0, *accumulate(segments.lengths[segment] for segment in group)])
        layout = {
            "cu_seqlens": bounds.to(device),
            "cu_seqlens_cpu": bounds,
            "chunk_indices": prepare_chunk_indices(bounds, _CHUNK).to(device),
        }
        entry = torch.tensor([entries[segment] - offset for segment in group], device=device)
        calls.append(_Call(int(bounds[-1]), entry, layout))
        previous_start = finals[group[0]]
    if ordered == sorted(ordered):
        return _Schedule(calls, finals, None)
    rows = torch.as_tensor(segments.indices(ordered), device=device)
    return _Schedule(calls, finals, (rows, rows.argsort()))


class _Permute(torch.autograd.Function):
    """Permute rows. The backward pass is a gather too, where autograd would zero a buffer and add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None


class _TorchBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Segments, keep: Sequence[int], *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        ctx.segments, ctx.keep = segments, keep
        q, k, v, g, beta, initial = inputs
        return delta_rule_fla(q, k, v, g, beta, segments, initial, keep)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs: list[Any] = [x if x is None else x.detach().requires_grad_() for x in ctx.saved_tensors]
        q, k, v, g, beta, initial = inputs
        with torch.enable_grad():
            outputs = delta_rule_chunked(q, k, v, g, beta, ctx.segments, initial, ctx.keep)
        torch.autograd.backward(outputs, grads)
        return None, None, *(x if x is None else x.grad for x in inputs)
