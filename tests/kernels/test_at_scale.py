"""What only a GPU can show: offsets beyond 32 bits, and that the experts never wait for the device."""

import pytest
import torch

from nextstate.kernels.checks import experts_case
from nextstate.kernels.convolution import causal_conv
from nextstate.kernels.experts import routed_experts
from nextstate.kernels.segments import Segments

pytestmark = pytest.mark.gpu
TOKENS, LAST = 2**18 + 200, 100


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def assert_last_rows_equal_a_short_call(function, x):
    """`function(x, rows)` takes the rows of `x` that `rows` selects. The last ones must not depend on the others."""
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("needs a GPU with 80 GB")
    results = []
    for rows in (slice(None), slice(-LAST, None)):
        part = x[rows].detach().requires_grad_()
        output = function(part, rows)
        results.append([y[-LAST:].clone() for y in (output, *torch.autograd.grad(output, part, part))])
    for long, short in zip(*results, strict=True):
        assert (long - short).abs().max() < 0.02 * short.abs().max()


def test_convolution_beyond_32_bits():
    weight = random(8192, 4)

    def convolve(x, rows):
        if len(x) == LAST:
            return causal_conv(x, weight, Segments([LAST - 20, 10, 10], [-1, 0, 0]))
        return causal_conv(x, weight, Segments([TOKENS - LAST, LAST - 20, 10, 10], [-1, -1, 1, 1]))

    assert_last_rows_equal_a_short_call(convolve, random(TOKENS, 8192))


def test_experts_beyond_32_bits():
    weights, choices = torch.rand(TOKENS, 256, device="cuda").topk(8)
    gate_up, down = random(256, 1024, 2048) / 45, random(256, 2048, 512) / 23
    assert_last_rows_equal_a_short_call(
        lambda x, rows: routed_experts(x, choices[rows], weights[rows], gate_up, down), random(TOKENS, 2048)
    )


def test_experts_never_wait_for_the_device():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("grouped_mm loops over the experts on this GPU")
    arguments = {
        name: x.to("cuda", torch.bfloat16).requires_grad_() if x.is_floating_point() else x.cuda()
        for name, x in experts_case().arguments.items()
    }
    routed_experts(**arguments).sum().backward()  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        routed_experts(**arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
