"""Each entry point equals its reference, on the path that it chooses for the device."""

from functools import partial

import pytest
import torch

from nextstate.kernels import checks as cases
from nextstate.kernels.convolution import causal_conv, causal_conv_step, final_tails
from nextstate.kernels.delta_rule import delta_rule, delta_rule_step
from nextstate.kernels.experts_cpu import routed_experts_batched
from nextstate.kernels.paths import Hardware
from nextstate.kernels.router import top_experts
from nextstate.kernels.segments import Segments
from tests.kernels.equalities import DEVICES, DTYPES, FORESTS, assert_equals_reference, forest, pretend

pytestmark = pytest.mark.parametrize("device", DEVICES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_forest = pytest.mark.parametrize("name", FORESTS)
with_and_without_past = pytest.mark.parametrize("past", [False, True], ids=["fresh", "past"])


@each_dtype
@pytest.mark.parametrize("kernel", cases.CASES)
def test_the_doctors_cases(kernel, device, dtype):
    for case in cases.CASES[kernel]:
        assert_equals_reference(case, device, dtype)


@each_dtype
@pytest.mark.parametrize("kernel", cases.CASES)
def test_an_accelerator_with_no_fast_path(kernel, device, dtype):
    with pretend(Hardware(7, *["missing"] * 5)):
        for case in cases.CASES[kernel]:
            assert_equals_reference(case, device, dtype)


@each_dtype
@each_forest
@with_and_without_past
def test_delta_rule(name, past, device, dtype):
    assert_equals_reference(lambda: cases.delta_rule_case(forest(name), past, dk=32, dv=64), device, dtype)


@pytest.mark.parametrize("scale", [0, 100], ids=["no decay", "decay below fp32's range"])
def test_delta_rule_at_extreme_decays(scale, device):
    def build():
        case = cases.delta_rule_case(forest("group"), dk=32, dv=64)
        case.arguments["g"] *= scale
        return case

    assert_equals_reference(build, device)


@each_dtype
@each_forest
@with_and_without_past
def test_convolution(name, past, device, dtype):
    assert_equals_reference(lambda: cases.convolution_case(forest(name), past, channels=48), device, dtype)


@each_dtype
@each_forest
@with_and_without_past
def test_attention(name, past, device, dtype):
    assert_equals_reference(lambda: cases.attention_case(forest(name, past), heads=4, width=32), device, dtype)


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [{"tokens": 0}, {"tokens": 1}, {"tokens": 65, "k": 8, "experts": 256}, {"tokens": 700}, {"hidden": 20, "width": 6}],
    ids=str,
)
def test_experts(sizes, device, dtype):
    assert_equals_reference(lambda: cases.experts_case(**{"hidden": 32, "width": 16} | sizes), device, dtype)
    if device == "cpu":  # in fp32, the entry point leaves this path to wide experts
        case = partial(cases.experts_case, **{"hidden": 32, "width": 16} | sizes)
        assert_equals_reference(case, device, dtype, routed_experts_batched)


@pytest.mark.parametrize("levels", [1, 3, 10**6], ids=["all tied", "many ties", "few ties"])
def test_top_experts_are_distinct_and_the_best(levels, device):
    logits = torch.randint(levels, (50, 256), generator=torch.Generator().manual_seed(0)).float().to(device)
    chosen = top_experts(logits, 8)
    assert (chosen.sort().values.diff() > 0).all()
    assert torch.equal(logits.gather(1, chosen).sort(descending=True).values, logits.topk(8).values)


def test_top_experts_of_nan_and_of_no_tokens(device):
    logits = torch.arange(48.0, device=device).view(3, 16)
    logits[0], logits[1, 2] = torch.nan, torch.nan
    chosen = top_experts(logits, 4).sort().values
    assert (chosen.diff() > 0).all() and chosen[2].tolist() == [12, 13, 14, 15]
    assert top_experts(logits[:0], 4).shape == (0, 4)


def test_delta_rule_steps_continue_a_prefill(device):
    torch.manual_seed(0)
    arguments = cases.delta_rule_case(Segments([70, 70], [-1, -1]), dk=32, dv=64).arguments
    inputs = [arguments[name].to(device) for name in ("q", "k", "v", "g", "beta")]
    output, final = delta_rule(*inputs, arguments["segments"], keep=[0, 1])
    rows = [x.unflatten(0, (2, 70)) for x in inputs]
    _, state = delta_rule(*(x[:, :63].flatten(0, 1) for x in rows), Segments([63, 63], [-1, -1]), keep=[0, 1])
    steps = torch.stack([delta_rule_step(*(x[:, t] for x in rows), state) for t in range(63, 70)], dim=1)
    torch.testing.assert_close(steps, output.unflatten(0, (2, 70))[:, 63:])
    torch.testing.assert_close(state, final)


@pytest.mark.parametrize("prefill", [1, 5], ids=["shorter than the window", "longer"])
def test_convolution_steps_continue_a_prefill(prefill, device):
    torch.manual_seed(0)
    x, weight, before = (torch.randn(shape, device=device) for shape in [(2, 9, 16), (16, 4), (2, 3, 16)])
    output = causal_conv(x.flatten(0, 1), weight, Segments([9, 9], [-1, -1]), before).unflatten(0, (2, 9))
    tails = final_tails(x[:, :prefill].flatten(0, 1), 4, Segments([prefill] * 2, [-1, -1]), before, [0, 1])
    for t in range(prefill, 9):
        step, tails = causal_conv_step(x[:, t], weight, tails)
        torch.testing.assert_close(step, output[:, t])
