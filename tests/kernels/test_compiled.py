"""The C training kernels: at the edges of their blocks, on several threads, and with narrower vectors."""

import platform
from functools import partial

import pytest
import torch

from nextstate.engine.optimizer import _NEWTON_SCHULZ, muon_step, orthogonalize
from nextstate.kernels import checks as cases
from nextstate.kernels import compiled
from nextstate.kernels.attention import attention_in_rounds, forest_attention, forest_attention_reference
from nextstate.kernels.attention_varlen import PaddedFlash
from nextstate.kernels.cross_entropy import linear_logprobs
from nextstate.kernels.linear import product_compiled
from nextstate.kernels.muon import muon_compiled
from nextstate.kernels.segments import Segments
from tests.kernels.equalities import assert_equals_reference

LONG = Segments([257, 128, 129, 1, 70], [-1, 0, -1, 1, 0], [0, 50])
EDGES = [
    partial(cases.delta_rule_case, LONG, dk=20, dv=40),
    partial(cases.delta_rule_case, LONG, initial=False, dk=48, dv=8),
    partial(cases.attention_case, LONG, heads=3, key_heads=3, width=20),
    partial(cases.attention_case, LONG, heads=6, width=48),
    partial(cases.convolution_case, LONG, channels=1100),
    partial(cases.experts_case, tokens=300, hidden=48, width=16),
    cases.cross_entropy_case,
    cases.norm_case,
    cases.swiglu_case,
    cases.router_case,
]


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def rounded_products():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def operands(rows, inner, columns):
    """Each operand in both orders of memory."""
    torch.manual_seed(0)
    a, b = torch.randn(rows, inner), torch.randn(inner, columns)
    return [(x, y) for x in (a, a.T.contiguous().T) for y in (b, b.T.contiguous().T)]


def assert_products_are_right(*sizes):
    for a, b in operands(*sizes):
        exact = (a.double() @ b.double()).float()
        torch.testing.assert_close(product_compiled(a, b), exact, atol=2e-4, rtol=0)
        torch.testing.assert_close(product_compiled(a, b, torch.ones_like(exact)), exact + 1, atol=2e-4, rtol=0)


def assert_muon_is_right(*shape):
    torch.manual_seed(0)
    value, grad, momentum = torch.randn(3, *shape)
    grad[0], momentum[0] = 0, 0  # an expert that was never used
    grad[1], momentum[1] = torch.randn(shape[1], 1) * torch.randn(shape[2]), 0  # one that saw one token
    expected, expected_momentum = value * (1 - 0.1 * 0.05), momentum.clone()
    muon_step(expected, grad.clone(), expected_momentum, 0.1, 0.95, orthogonalize, shape)
    muon_compiled([(value, grad, momentum)], _NEWTON_SCHULZ, 0.95, 0.1, 0.05)
    torch.testing.assert_close(momentum, expected_momentum)
    torch.testing.assert_close(value, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", EDGES)
def test_edges_of_blocks_on_several_threads(case, three_threads):
    assert_equals_reference(case)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (97, 257, 65), (33, 600, 300), (192, 64, 128)], ids=str)
def test_product(sizes, three_threads):
    assert_products_are_right(*sizes)


@pytest.mark.parametrize("sizes", [(97, 257, 65), (33, 1025, 300)], ids=str)
def test_a_rounded_product_is_the_exact_one_of_bf16_inputs(sizes, rounded_products):
    rounds = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    for a, b in operands(*sizes):
        exact = a.to(rounds).double() @ b.to(rounds).double()
        torch.testing.assert_close(product_compiled(a, b), exact.float(), atol=2e-4, rtol=0)


def test_a_row_of_a_product_does_not_depend_on_the_others(three_threads):
    (a, b), *_ = operands(200, 300, 70)
    assert torch.equal(product_compiled(a, b)[17:50], product_compiled(a[17:50], b))


@pytest.mark.parametrize("shape", [(3, 32, 128), (3, 128, 16), (3, 48, 48), (3, 7, 20)], ids=str)
def test_muon(shape, three_threads):
    assert_muon_is_right(*shape)


def test_attention_skips_only_the_queries_without_a_gradient():
    def on_some_rows(attend):
        return lambda **arguments: attend(**arguments)[[63, 200, 400]]

    case = partial(cases.attention_case, LONG, heads=2, width=16)
    entry, reference = map(on_some_rows, (forest_attention, forest_attention_reference))
    assert_equals_reference(lambda: case()._replace(entry=entry, reference=reference))


def test_attention_without_a_compiler():
    case = partial(cases.attention_case, LONG, heads=4, width=16)
    assert_equals_reference(case, entry=partial(attention_in_rounds, kernel=PaddedFlash))


@pytest.mark.parametrize("label", [-1, 40])
def test_a_label_outside_the_vocabulary_is_refused(label):
    with pytest.raises(IndexError, match="outside the vocabulary"):
        linear_logprobs(torch.ones(1, 8), torch.ones(40, 8), torch.tensor([label]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors(flag, monkeypatch, request):
    monkeypatch.setattr(compiled, "_FLAGS", [*compiled._FLAGS, flag, "-O1"])
    compiled.library.cache_clear()
    request.addfinalizer(compiled.library.cache_clear)
    for case in EDGES[::2]:
        assert_equals_reference(case)
    assert_products_are_right(97, 257, 65)
    assert_muon_is_right(3, 128, 16)
