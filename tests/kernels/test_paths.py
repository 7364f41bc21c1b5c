"""Which path is chosen, what the user is told, and that tensors without data get through."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from nextstate.kernels import checks as cases
from nextstate.kernels import paths
from nextstate.kernels.paths import Hardware, KernelPath, _fault, kernel_paths, path_for
from nextstate.kernels.router import top_experts
from tests.kernels.equalities import DTYPES, pretend

BF16, FP32 = torch.bfloat16, torch.float32
FASTEST = {
    "delta_rule": "fla",
    "delta_rule_step": "fla",
    "convolution": "Triton",
    "attention": "flash-attn",
    "experts": "grouped_mm and Triton",
    "cross_entropy": "Triton",
    **dict.fromkeys(["linear", "norm", "swiglu", "router", "muon"], "torch"),
}


@pytest.fixture
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(paths, "notice", said.append)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return said


def test_the_fastest_paths_are_silent(notices):
    with pretend(Hardware(9)):
        assert kernel_paths("cuda", BF16) == FASTEST
        assert {operation: path_for(operation, torch.ones(1, dtype=BF16), 256) for operation in FASTEST} == FASTEST
    with pretend(Hardware(9, no_flash_attn_3="")):
        assert path_for("attention", torch.ones(1, dtype=BF16), 256) is KernelPath.FLASH_ATTN_3
    with pretend(Hardware(9, no_flash_attn="not installed")):
        assert path_for("attention", torch.ones(1, dtype=BF16), 256) is KernelPath.TORCH_FLASH
    assert {operation: path_for(operation, torch.ones(1)) for operation in FASTEST} == kernel_paths("cpu", FP32)
    assert not notices


@pytest.mark.parametrize(
    ("operation", "hardware", "dtype", "width", "path", "remedy"),
    [
        ("delta_rule", Hardware(9), FP32, 128, KernelPath.TORCH, "bf16"),
        ("delta_rule", Hardware(9), BF16, 512, KernelPath.TORCH, "256"),
        ("delta_rule", Hardware(9, no_fla="get fla"), BF16, 128, KernelPath.TORCH, "get fla"),
        ("delta_rule", Hardware(9, no_fla_backward="upgrade"), BF16, 128, KernelPath.FLA_FORWARD, "upgrade"),
        ("delta_rule_step", Hardware(9, no_fla="get fla"), BF16, 128, KernelPath.TORCH, "get fla"),
        ("convolution", Hardware(9, no_triton="get triton"), BF16, 1, KernelPath.TORCH, "get triton"),
        ("cross_entropy", Hardware(9, no_triton="get triton"), BF16, 1, KernelPath.TORCH, "get triton"),
        ("attention", Hardware(9, no_flash_attn_3="rebuild"), BF16, 256, KernelPath.FLASH_ATTN, "rebuild"),
        ("attention", Hardware(9), FP32, 256, KernelPath.BLOCKED, "bf16"),
        ("attention", Hardware(9), BF16, 20, KernelPath.BLOCKED, "multiple of 8"),
        (
            "attention",
            Hardware(9, no_flash_attn="fix", flash_attn_installed=True),
            BF16,
            64,
            KernelPath.TORCH_FLASH,
            "fix",
        ),
        (
            "attention",
            Hardware(9, no_flash_attn="absent", no_torch_flash="get it"),
            BF16,
            64,
            KernelPath.BLOCKED,
            "get it",
        ),
        ("experts", Hardware(9, no_triton="get triton"), BF16, 512, KernelPath.GROUPED, "get triton"),
        ("experts", Hardware(8), BF16, 512, KernelPath.GROUPED_TRITON, "loops"),
        ("experts", Hardware(9), FP32, 512, KernelPath.GROUPED_TRITON, "loops"),
        ("experts", Hardware(9), BF16, 20, KernelPath.GROUPED_TRITON, "padded"),
    ],
)
def test_a_slower_path_is_announced_once(operation, hardware, dtype, width, path, remedy, notices):
    with pretend(hardware):
        assert [path_for(operation, torch.ones(1, dtype=dtype), width) for _ in range(2)] == [path, path]
    [said] = notices
    assert operation in said and path in said and remedy in said


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, "is not installed. Do this"),
        ("__version__ = '2.6.3'", "2.6.3 is older than 2.7. Do this"),
        ("raise ImportError('undefined symbol')", "undefined symbol). Do this"),
        ("__version__ = '2.10.0.post1+cu130'", ""),
    ],
)
def test_a_missing_old_or_broken_package_is_explained(source, expected, tmp_path, monkeypatch):
    if source:
        (tmp_path / "some_kernels.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fault = _fault("some_kernels", "2.7", "Do this", lambda: None)
    sys.modules.pop("some_kernels", None)
    assert fault.endswith(expected) and bool(fault) == bool(expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["fake", "meta"])
@pytest.mark.parametrize("kernel", cases.CASES)
def test_tensors_without_data_get_through(kernel, kind, dtype):
    for build in cases.CASES[kernel]:
        case = build()
        with FakeTensorMode() if kind == "fake" else nullcontext():
            arguments = dict(case.arguments)
            for name, x in arguments.items():
                if isinstance(x, torch.Tensor):
                    arguments[name] = torch.empty(
                        x.shape,
                        dtype=dtype if x.is_floating_point() and name not in case.wide else x.dtype,
                        device="cpu" if kind == "fake" else "meta",
                        requires_grad=x.is_floating_point() and name not in case.constant,
                    )
            result = case.entry(**arguments)
            output = result[0] if isinstance(result, tuple) else result
            assert output.dtype == (FP32 if kernel in ("cross_entropy", "router") else dtype)
            assert len(output) == next(iter(arguments.values())).shape[kernel == "router"]  # it sums over the tokens
            if inputs := [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.requires_grad]:
                assert [grad.shape for grad in torch.autograd.grad(output.sum(), inputs)] == [x.shape for x in inputs]


def test_top_experts_without_data():
    assert top_experts(torch.empty(5, 16, device="meta"), 4).shape == (5, 4)
    with FakeTensorMode():
        assert top_experts(torch.empty(5, 16), 4).shape == (5, 4)
