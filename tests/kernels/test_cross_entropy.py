import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nextstate.kernels.checks import cross_entropy_case
from nextstate.kernels.cross_entropy import linear_logprobs, linear_logprobs_chunked, linear_logprobs_reference
from tests.kernels.equalities import DEVICES, DTYPES, assert_equals_reference

VOCABULARY = 248_320


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("rows", [1, 16, 100])
def test_chunked_equals_dense(rows, temperature, dtype):
    entry = partial(linear_logprobs_chunked, rows=rows)
    assert_equals_reference(lambda: cross_entropy_case(65, 301, temperature), dtype=dtype, entry=entry)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_tokens_and_a_frozen_head(device, dtype):
    assert_equals_reference(lambda: cross_entropy_case(tokens=0), device, dtype)
    assert_equals_reference(lambda: cross_entropy_case()._replace(constant=["weight"]), device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_several_chunks_of_the_real_vocabulary(dtype):
    assert_equals_reference(lambda: cross_entropy_case(1100, VOCABULARY), "cuda", dtype)


class PeakMemory(TorchDispatchMode):
    """The most bytes that operators' results hold at once. It counts on the meta device too, at no cost."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.live.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peak_memory(function, tokens, device):
    hidden, weight = (torch.zeros(rows, 8, device=device, requires_grad=True) for rows in (tokens, VOCABULARY))
    with PeakMemory() as memory:
        function(hidden, weight, torch.zeros(tokens, dtype=torch.long, device=device))[0].sum().backward()
    return memory.peak


@pytest.mark.parametrize(("device", "tokens"), [("meta", 256), pytest.param("cuda", 2048, marks=pytest.mark.gpu)])
def test_memory_does_not_grow_as_tokens_times_vocabulary(device, tokens):
    logits = 4 * 8 * tokens * VOCABULARY
    assert peak_memory(linear_logprobs_reference, 8 * tokens, "meta") > logits  # the meter does see logits
    few, many = (peak_memory(linear_logprobs, count, device) for count in (tokens, 8 * tokens))
    assert many - few < logits / 1000 and many < logits / 5


def test_tall_chunks_equal_the_reference():
    assert_equals_reference(lambda: cross_entropy_case(1300, 32_769), entry=partial(linear_logprobs_chunked, rows=600))
