"""The Triton and fla paths under Triton's interpreter, reached through the entry points.

`test_triton.py` runs this file in a process of its own: the interpreter and the shims last for a process's life.
The interpreter cannot compute in bf16, so fp16 plays the 16-bit dtype.
"""

import builtins
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from fla.ops.common import chunk_delta_h
from fla.ops.gated_delta_rule import chunk
from fla.ops.utils.cache import CachedAutotuner
from triton.runtime.autotuner import Autotuner

from nextstate.kernels import checks as cases
from nextstate.kernels import delta_rule_fla, paths
from nextstate.kernels.cross_entropy_triton import linear_logprobs_triton
from nextstate.kernels.delta_rule import delta_rule
from nextstate.kernels.experts import routed_experts
from nextstate.kernels.paths import Hardware, KernelPath, hardware, kernel_paths
from nextstate.kernels.segments import Segments
from tests.kernels.equalities import FORESTS, assert_equals_reference, forest, pretend, trunk

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])


class CastableInt(int):
    def to(self, dtype):
        return tl.full((), int(self), dtype)


def run_first_config(self, *args, **kwargs):
    return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())


# Tuning needs a GPU's clock, and fla casts a loop counter that the interpreter leaves a Python int.
Autotuner.run = CachedAutotuner.run = run_first_config
chunk_delta_h.range = lambda *bounds: map(CastableInt, builtins.range(*bounds))

# Products of 16-bit matrices with an fp32 result exist on CUDA only.
products = torch.library.Library("aten", "IMPL")
products.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
products.impl("addmm.dtype_out", lambda c, a, b, dtype, out: out.copy_(c + a.to(dtype) @ b.to(dtype)), "CPU")


@pytest.fixture(autouse=True)
def hopper():
    with pretend(Hardware(9)):
        yield


def small_delta_case(segments, initial=True):
    return partial(cases.delta_rule_case, segments, initial, dk=16, dv=32)


@pytest.mark.parametrize(
    ("segments", "initial"),
    [(cases.ragged_forest(), True), (Segments(*trunk(3)), False), (Segments([3, 1], [-1, -1]), False)],
    ids=["ragged", "trunk", "packed"],
)
def test_fla(segments, initial):
    assert_equals_reference(small_delta_case(segments, initial), entry=delta_rule_fla.delta_rule_fla)


def test_fla_in_16_bits():
    assert_equals_reference(small_delta_case(Segments([3, 2], [-1, 0])), dtype=torch.float16)


def test_fla_is_called_once_a_depth_and_gradients_are_not_padded(monkeypatch):
    calls = []

    def record(q, k, v, g, beta, initial_state, cu_seqlens, **options):
        calls.append(len(cu_seqlens) - 1)
        return v * 1, torch.zeros(len(cu_seqlens) - 1, 4, 16, 32)

    monkeypatch.setattr(delta_rule_fla, "chunk_gated_delta_rule", record)
    arguments = small_delta_case(Segments(*trunk(100)), initial=False)().arguments
    v = arguments["v"].requires_grad_()
    output, _ = delta_rule_fla.delta_rule_fla(**arguments)
    assert calls == [1] * 100 + [100]
    with torch.profiler.profile(profile_memory=True) as profile:
        output.backward(v.detach())
    assert v.nbytes <= sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 8 * v.nbytes


@pytest.mark.parametrize(
    ("generation", "version", "path"),
    [
        (9, "3.6.0", KernelPath.FLA_FORWARD),
        (9, "3.7.0", KernelPath.FLA_FORWARD),
        (9, "3.7.1", KernelPath.FLA),
        (8, "3.6.0", KernelPath.FLA),
    ],
)
def test_the_probe_knows_where_flas_backward_is_unsafe(generation, version, path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(paths, "_start_triton", lambda: None)
    with pretend(hardware.__wrapped__(torch.device("cuda"))):
        assert kernel_paths("cuda", torch.bfloat16)["delta_rule"] == path


def test_flas_forward_without_its_backward(monkeypatch):
    def refuse(**arguments):
        raise RuntimeError("unsafe on Hopper")

    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_bwd", refuse)
    with pytest.raises(RuntimeError, match="unsafe on Hopper"):
        assert_equals_reference(small_delta_case(Segments([2], [-1])), dtype=torch.float16)
    with pretend(Hardware(9, no_fla_backward="unsafe")):
        for initial in (False, True):
            assert_equals_reference(small_delta_case(Segments([3, 2], [-1, 0]), initial), dtype=torch.float16)
        arguments = small_delta_case(Segments([5], [-1]), initial=False)().arguments
        arguments |= {name: arguments[name].half().requires_grad_() for name in ("q", "k", "v")}
        with torch.no_grad():
            scored, _ = delta_rule(**arguments)
        assert torch.equal(delta_rule(**arguments)[0], scored)


@each_dtype
@pytest.mark.parametrize("views", [["q", "k", "v"], ["state"]], ids=["dense state", "strided state"])
def test_fla_step(views, dtype):
    assert_equals_reference(lambda: cases.delta_rule_step_case(2, dk=24, dv=16)._replace(views=views), dtype=dtype)


@pytest.mark.parametrize("name", FORESTS)
def test_convolution(name):
    assert_equals_reference(lambda: cases.convolution_case(forest(name), channels=24))


@pytest.mark.parametrize(("tails", "width", "dtype"), [(False, 4, torch.float32), (True, 3, torch.float16)])
def test_convolution_across_tiles(tails, width, dtype):
    assert_equals_reference(lambda: cases.convolution_case(cases.ragged_forest(), tails, 136, width), dtype=dtype)


@each_dtype
@pytest.mark.parametrize(
    "sizes", [{}, {"k": 1}, {"tokens": 0, "k": 1}, {"tokens": 1, "hidden": 20, "width": 6}], ids=str
)
def test_experts(sizes, dtype):
    assert_equals_reference(
        lambda: cases.experts_case(**{"tokens": 65, "hidden": 40, "width": 24} | sizes), dtype=dtype
    )


@pytest.mark.parametrize("tokens", [0, 3])
def test_frozen_experts(tokens):
    assert_equals_reference(lambda: cases.experts_case(tokens)._replace(constant=["gate_up", "down"]))


def test_no_group_is_empty_where_a_weight_gradient_is_taken(monkeypatch):
    product, smallest = torch.nn.functional.grouped_mm, []

    def record(a, b, offs):
        smallest.append(int(offs.diff(prepend=offs.new_zeros(1)).min()))
        return product(a, b, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", record)
    arguments = cases.experts_case(tokens=3).arguments
    arguments["down"].requires_grad_()
    routed_experts(**arguments)
    with torch.no_grad():
        routed_experts(**arguments)
    assert smallest == [1, 1, 0, 0]


@each_dtype
@pytest.mark.parametrize("constant", [[], ["weight"]], ids=["trained head", "frozen head"])
def test_cross_entropy_in_chunks(constant, dtype):
    entry = partial(linear_logprobs_triton, rows=3)
    assert_equals_reference(lambda: cases.cross_entropy_case(7)._replace(constant=constant), dtype=dtype, entry=entry)


@pytest.mark.parametrize(("tokens", "temperature"), [(0, 1.0), (3, 1.0), (3, 0.02)])
def test_cross_entropy(tokens, temperature):
    assert_equals_reference(lambda: cases.cross_entropy_case(tokens, temperature=temperature))
