"""The variable-length kernels that a CPU would not choose, and the plan of rounds."""

import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nextstate.kernels import attention_varlen
from nextstate.kernels.attention import _plan_rounds, attention_in_rounds
from nextstate.kernels.attention_varlen import BlockedAttention, FlashAttn, FlashAttn3, TorchFlash
from nextstate.kernels.checks import CASES, attention_case
from nextstate.kernels.segments import Segments
from tests.kernels.equalities import DEVICES, FORESTS, assert_equals_reference, forest, trunk


def flash_groups(q, k, v, query_bounds, key_bounds, longest_query, longest_key, causal):
    """Stands in for the CUDA kernel, and insists on what it assumes. Yields each group's rows, scores and values."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert longest_query >= query_bounds.diff().max() and longest_key >= key_bounds.diff().max()
    assert (query_bounds[-1], key_bounds[-1]) == (len(q), len(k)) and all(x.stride(-1) == 1 for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", q[queries], k[keys]) * q.shape[-1] ** -0.5
        if causal:
            scores += torch.full(scores.shape[1:], -torch.inf).triu(1 + scores.shape[2] - scores.shape[1])
        yield queries, keys, scores, k[keys], v[keys]


def flash_forward(*arguments):
    groups = list(flash_groups(*arguments))
    output = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), v) for _, _, scores, _, v in groups])
    return output, torch.cat([scores.logsumexp(-1) for _, _, scores, _, _ in groups], dim=1)


def flash_backward(grad, q, k, v, output, lse, *layout):
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    grads = [q.new_zeros(len(x), *q.shape[1:]) for x in (q, k, v)]
    for queries, keys, scores, group_k, group_v in flash_groups(q, k, v, *layout):
        shares = (scores - lse[:, queries, None]).exp()
        centred = torch.einsum("qhd,khd->hqk", grad[queries], group_v) - (grad * output).sum(-1).T[:, queries, None]
        scores_grad = shares * centred * q.shape[-1] ** -0.5
        grads[0][queries] = torch.einsum("hqk,khd->qhd", scores_grad, group_k)
        grads[1][keys] = torch.einsum("hqk,qhd->khd", scores_grad, q[queries])
        grads[2][keys] = torch.einsum("hqk,qhd->khd", shares, grad[queries])
    return grads[0], *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in grads[1:])


class TorchStandIn(TorchDispatchMode):
    """Sits below the dispatcher, so the installed torch still checks our arguments against its schemas."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._flash_attention_forward.default:
            assert args[7] == 0
            return *flash_forward(*args[:7], args[8]), *torch.empty(3, 0)
        if operator is torch.ops.aten._flash_attention_backward.default:
            assert args[10] == 0
            return flash_backward(*args[:10], args[11])
        return operator(*args, **kwargs or {})


def varlen_forward(*tensors_and_layout, dropout_p, softmax_scale, causal):
    assert (dropout_p, softmax_scale) == (0, tensors_and_layout[0].shape[-1] ** -0.5)
    return *flash_forward(*tensors_and_layout, causal), None, None


def varlen_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *layout, causal, softmax_scale, **required):
    assert softmax_scale == q.shape[-1] ** -0.5
    windows = {"window_size_left": -1, "window_size_right": -1}
    assert required == {"dropout_p": 0, **windows, "softcap": 0, "alibi_slopes": None, "deterministic": False}
    for into, grad in zip((dq, dk, dv), flash_backward(dout, q, k, v, out, softmax_lse, *layout, causal), strict=True):
        into.copy_(grad)


def hopper_forward(*given):
    """FlashAttention-3 takes the bounds in places 7 and 8, the longest lengths in 12 and 13, and the scale in 23."""
    assert len(given) == 25 and given[23] == given[0].shape[-1] ** -0.5
    assert [place for place, each in enumerate(given) if each is not None] == [0, 1, 2, 7, 8, 12, 13, 23, 24]
    return *flash_forward(*given[:3], *given[7:9], *given[12:14], given[24]), None, None


def hopper_backward(*given, deterministic):
    *tensors, query_bounds, key_bounds, used_q, used_k, longest_q, longest_k, dq, dk, dv, scale, causal = given
    assert (used_q, used_k, scale, deterministic) == (None, None, dq.shape[-1] ** -0.5, False)
    grads = flash_backward(*tensors, query_bounds, key_bounds, longest_q, longest_k, causal)
    for into, grad in zip((dq, dk, dv), grads, strict=True):
        into.copy_(grad)


@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize("kernel", [TorchFlash, FlashAttn, FlashAttn3])
def test_flash_adapters_on_stand_ins(kernel, name, monkeypatch):
    interface = SimpleNamespace(_flash_attn_varlen_forward=varlen_forward, _flash_attn_varlen_backward=varlen_backward)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", interface)
    hopper = SimpleNamespace(_flash_attn_forward=hopper_forward, _flash_attn_backward=hopper_backward)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", hopper)
    with TorchStandIn():
        assert_equals_reference(
            lambda: attention_case(forest(name, past=True), heads=4, width=16),
            entry=partial(attention_in_rounds, kernel=kernel),
        )


@pytest.mark.gpu
def test_torch_flash_even_where_flash_attn_is_installed():
    for case in CASES["attention"]:
        assert_equals_reference(case, "cuda", torch.bfloat16, partial(attention_in_rounds, kernel=TorchFlash))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORESTS)
def test_blocked_attention_in_many_blocks(name, device, monkeypatch):
    monkeypatch.setattr(attention_varlen, "_BLOCK_SCORES", 6 * 65 * 10)
    assert_equals_reference(
        lambda: attention_case(forest(name, past=True), heads=6, width=12),
        device,
        entry=partial(attention_in_rounds, kernel=BlockedAttention),
    )


def test_a_trunk_of_100_turns_takes_8_rounds_that_each_read_a_key_once():
    _, rounds = _plan_rounds(Segments(*trunk(100)), BlockedAttention, torch.device("cpu"))
    assert 1 + len(rounds) == 8
    assert all(len(keys) == len(keys.unique()) for _, _, keys in rounds)
