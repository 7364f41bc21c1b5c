"""Variable-length attention kernels that also return the log-sum-exp. `attention.py` calls one for each round."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.segments import Indices

# scaled_dot_product_attention runs these two, but does not return the log-sum-exp that merging needs.
_cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_BLOCK_SCORES = 2**26


class Groups(NamedTuple):
    """Independent attention problems, concatenated."""

    query_lengths: list[int]
    key_lengths: list[int]
    causal: bool


class VariableLength(Protocol):
    """A kernel for one round. q and output [queries, Hq, d]; k and v [keys, Hk, d]; lse [queries, Hq] in fp32."""

    def __init__(self, groups: Groups, device: torch.device): ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        """This round's share of the gradients of q, k and v, given the output and lse of all rounds merged."""


class _Flash:
    """Flash attention on CUDA, through the low-level operators of flash-attn or of torch's copy of it.

    The public functions hide the backward kernel behind autograd, which gives it one call's output and log-sum-exp.
    A round's backward pass needs those of all rounds merged.
    """

    def __init__(self, groups: Groups, device: torch.device):
        sides = (groups.query_lengths, groups.key_lengths)
        bounds = (torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=device) for side in sides)
        # The longest lengths are upper bounds. At 1 the kernel folds grouped heads into queries, and the layout of
        # the log-sum-exp that it then returns has differed between releases.
        self.layout = (*bounds, *(max(2, *side) for side in sides))
        self.causal = groups.causal


class TorchFlash(_Flash):
    """torch's operators. Unlike `varlen_attn`, they take grouped heads with the same arguments in 2.11 to 2.13."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *_dense(q, k, v), *self.layout, 0.0, self.causal, False
        )
        return output, lse.T.contiguous()  # [Hq, queries] -> [queries, Hq]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        dropout_state = q.new_empty(2, dtype=torch.uint64)  # unread without dropout
        return torch.ops.aten._flash_attention_backward(
            *_dense(grad, q, k, v, output, lse.T), *self.layout, 0.0, self.causal, dropout_state, q.new_empty(0)
        )


class FlashAttn(_Flash):
    """flash-attn's operators, with the signatures of versions 2.7 and 2.8."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        output, lse, *_ = _flash_attn_varlen_forward(
            *_dense(q, k, v), *self.layout, dropout_p=0.0, softmax_scale=q.shape[-1] ** -0.5, causal=self.causal
        )
        return output, lse.T.contiguous()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
        _flash_attn_varlen_backward(
            *_dense(grad, q, k, v, output, lse.T),
            *grads,
            *self.layout,
            dropout_p=0.0,
            softmax_scale=q.shape[-1] ** -0.5,
            causal=self.causal,
            window_size_left=-1,
            window_size_right=-1,
            softcap=0.0,
            alibi_slopes=None,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return grads


class FlashAttn3(_Flash):
    """FlashAttention-3's operators, for Hopper. Arguments go by position, as releases have renamed several."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from flash_attn_interface import _flash_attn_forward

        output, lse, *_ = _flash_attn_forward(
            *_dense(q, k, v),
            *[None] * 4,  # new keys and values, a second query, the output
            *self.layout[:2],
            *[None] * 3,  # the new keys' bounds, and the lengths in use
            *self.layout[2:],
            *[None] * 9,  # pages, padding, rotary tables and fp8 scales
            q.shape[-1] ** -0.5,
            self.causal,
        )
        return output, lse.T.contiguous()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        from flash_attn_interface import _flash_attn_backward

        grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
        _flash_attn_backward(
            *_dense(grad, q, k, v, output, lse.T),
            *self.layout[:2],
            *[None] * 2,  # the lengths in use
            *self.layout[2:],
            *grads,
            q.shape[-1] ** -0.5,
            self.causal,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return grads


def _dense(*tensors: Tensor) -> list[Tensor]:
    """Make the inputs contiguous. The kernels check only the last stride, yet assume alignment and a dense lse."""
    return [x.contiguous() for x in tensors]


class _Padding(NamedTuple):
    rows: Tensor  # [groups, longest] padding repeats a group's last row
    real: Tensor  # [groups, longest]
    real_places: Tensor  # where the real rows are in `rows`, flattened
    real_rows: Tensor

    @classmethod
    def of(cls, starts: Indices, lengths: Indices) -> "_Padding":
        steps = np.arange(lengths.max())
        real = steps < lengths[:, None]
        rows = starts[:, None] + np.minimum(steps, lengths[:, None] - 1)
        return cls(*map(torch.as_tensor, (rows, real, np.flatnonzero(real), rows[real])))

    def pad(self, x: Tensor) -> Tensor:
        """[rows, H, ...] -> [groups, H, longest, ...], in fp32: the bf16 kernels are the slower ones on a CPU."""
        return x.index_select(0, self.rows.flatten()).float().unflatten(0, self.rows.shape).transpose(1, 2)

    def unpad(self, padded: Tensor, into: Tensor) -> None:
        real = padded.transpose(1, 2).flatten(0, 1).index_select(0, self.real_places)
        into.index_copy_(0, self.real_rows, real.to(into.dtype))


def _size_class(length: int) -> int:
    """Bucket a length: within a factor of 2 if short, to save calls, and of 1.19 if long, to save padding."""
    return max(4, math.ceil(math.log2(length))) if length <= 128 else math.ceil(4 * math.log2(length))


class PaddedFlash:
    """For a CPU, where torch has no variable-length kernel: pad groups of similar size into batches."""

    def __init__(self, groups: Groups, device: torch.device):
        classes = defaultdict(list)
        for group, lengths in enumerate(zip(groups.query_lengths, groups.key_lengths, strict=True)):
            classes[tuple(map(_size_class, lengths))].append(group)
        sides = [np.array(groups.query_lengths), np.array(groups.key_lengths)]
        self.causal = groups.causal
        self.batches = [
            [_Padding.of((side.cumsum() - side)[members], side[members]) for side in sides]
            for members in classes.values()
        ]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for queries, keys in self.batches:
            part, part_lse = _cpu_flash(
                queries.pad(q), keys.pad(k), keys.pad(v), 0.0, self.causal, attn_mask=self._mask(keys)
            )
            queries.unpad(part, output)
            queries.unpad(part_lse, lse)
        return output, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
        for queries, keys in self.batches:
            parts = _cpu_flash_backward(
                queries.pad(grad).mul_(queries.real[:, None, :, None]),
                *(queries.pad(q), keys.pad(k), keys.pad(v), queries.pad(output), queries.pad(lse)),
                0.0,
                self.causal,
                attn_mask=self._mask(keys),
            )
            for side, part, into in zip((queries, keys, keys), parts, grads, strict=True):
                side.unpad(part, into)
        return grads

    def _mask(self, keys: _Padding) -> Tensor | None:
        if self.causal or len(keys.real_rows) == keys.rows.numel():  # causality already hides padding at the end
            return None
        return torch.zeros(keys.real.shape).masked_fill_(~keys.real, -torch.inf)[:, None, None]


class BlockedAttention:
    """Plain fp32 matrix products, for the dtypes and devices that flash attention does not support.

    Scores are computed for one block of queries at a time, so memory is not quadratic in the length.
    """

    def __init__(self, groups: Groups, device: torch.device):
        self.groups = groups

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for queries, keys, scores in self._blocks(q, k):
            block_lse = scores.logsumexp(-1, keepdim=True)
            output[queries] = _by_token(scores.sub_(block_lse).exp_() @ _by_head(v[keys], k), q)
            lse[queries] = _by_token(block_lse, q)[..., 0]
        return output, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        q_grad, k_grad, v_grad = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        for queries, keys, scores in self._blocks(q, k):
            block_grad = _by_head(grad[queries], k)
            shares = scores.sub_(_by_head(lse[queries, :, None], k)).exp_()
            mean = (block_grad * _by_head(output[queries], k)).sum(-1, keepdim=True)
            scores_grad = (block_grad @ _by_head(v[keys], k).mT).sub_(mean).mul_(shares).mul_(q.shape[-1] ** -0.5)
            q_grad[queries] = _by_token(scores_grad @ _by_head(k[keys], k), q)
            k_grad[keys] += _by_token(scores_grad.mT @ _by_head(q[queries], k), k)
            v_grad[keys] += _by_token(shares.mT @ block_grad, k)
        return q_grad, k_grad, v_grad

    def _blocks(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each block's rows of q and of k, and its scores [Hk, queries Hq/Hk, keys]."""
        first_query = first_key = 0
        for query_count, key_count in zip(self.groups.query_lengths, self.groups.key_lengths, strict=True):
            step = max(1, _BLOCK_SCORES // (q.shape[1] * key_count))
            for start in range(0, query_count, step):
                stop = min(start + step, query_count)
                queries = slice(first_query + start, first_query + stop)
                keys = slice(first_key, first_key + (stop if self.groups.causal else key_count))
                scores = (_by_head(q[queries], k) * q.shape[-1] ** -0.5) @ _by_head(k[keys], k).mT
                if self.groups.causal:
                    future = torch.ones(stop - start, 1, stop, dtype=torch.bool, device=q.device)
                    future[:, 0].triu_(start + 1)
                    scores.unflatten(1, (stop - start, -1)).masked_fill_(future, -torch.inf)
                yield queries, keys, scores
            first_query, first_key = first_query + query_count, first_key + key_count


def _by_head(x: Tensor, k: Tensor) -> Tensor:
    """[rows, H, d] -> [Hk, rows H/Hk, d] in fp32: the query heads that share a key head become more rows."""
    return x.float().unflatten(1, (k.shape[1], -1)).transpose(0, 1).flatten(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    """[Hk, rows H/Hk, d] -> [rows, H, d], with the H of `like`."""
    return x.unflatten(1, (-1, like.shape[1] // len(x))).transpose(0, 1).flatten(1, 2)
