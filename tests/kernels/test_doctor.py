import sys

import pytest
import torch

from nextstate.cli.main import main
from nextstate.kernels import checks
from nextstate.kernels.norm import rms_norm


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nextstate", "doctor", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_every_kernel_is_listed_with_its_path(doctor):
    code, table, _ = doctor("--device", "cpu")
    passed = [line.split()[:2] for line in table.splitlines() if line.split()[-1:] == ["ok"]]
    assert code == 0 and ["attention", "fp32", "C"] in [line.split()[:3] for line in table.splitlines()]
    assert passed == [[kernel, dtype] for kernel in checks.CASES for dtype in ("fp32", "bf16")]


def one_wrong_row(x, weight, eps):
    return rms_norm(x, weight, eps).index_fill(0, torch.tensor([5]), 0)


def wrong_gradient(x, weight, eps):
    return rms_norm(x, weight + (weight - weight.detach()) / 10, eps)


def crash(x, weight, eps):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (one_wrong_row, "is off by"),
        (wrong_gradient, "gradient of weight is off by 1.0e-01"),
        (lambda x, weight, eps: rms_norm(x, weight.detach(), eps), "gradient of weight is off by inf"),
        (lambda x, weight, eps: rms_norm(x, weight, eps) * torch.nan, "is off by inf"),
        (crash, "RuntimeError: no kernel image"),
    ],
)
def test_a_broken_kernel_fails_and_the_rest_are_still_checked(broken, message, doctor, monkeypatch):
    monkeypatch.setattr(checks, "rms_norm", broken)
    monkeypatch.setattr(
        "nextstate.kernels.doctor.CASES", {name: checks.CASES[name] for name in ("norm", "convolution_step")}
    )
    code, table, errors = doctor("--device", "cpu")
    assert code == 1 and table.count("FAILED") == 2
    assert "2 of 4 checks failed" in errors and "norm in bf16" in errors and message in errors


def test_an_unknown_device_is_refused(doctor):
    code, _, errors = doctor("--device", "cuda:99")
    assert code == 1 and "--device cuda:99" in errors
