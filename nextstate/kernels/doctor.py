"""`nextstate doctor`: which path each kernel takes on this device, and whether it equals its reference."""

from importlib import metadata

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from nextstate.errors import UserError
from nextstate.kernels.checks import CASES, TOLERANCES, measure_errors
from nextstate.kernels.paths import KernelPath, kernel_paths
from nextstate.progress import notice, progress

_PACKAGES = ("torch", "triton", "fla-core", "flash-attn")


def doctor(device: str | None) -> None:
    """Print the table of checks, and raise if any failed."""
    chosen = _find_device(device)
    out = Console(markup=False, highlight=False)
    out.print(_describe(chosen), soft_wrap=True)
    if chosen.type == "cuda":
        notice("The first run compiles and tunes kernels, which can take minutes.")
    table = Table("kernel", "dtype", "path", "error", "limit", "", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0))
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    failures = []
    with progress("checking", len(CASES) * len(dtypes)) as advance:
        for kernel in CASES:
            for label, dtype in dtypes.items():
                error, failure = _check(kernel, chosen, dtype)
                path = kernel_paths(chosen, dtype).get(kernel, KernelPath.TORCH)
                table.add_row(kernel, label, path, error, f"{TOLERANCES[dtype]:.0e}", "FAILED" if failure else "ok")
                if failure:
                    failures.append(f"{kernel} in {label} ({path}): {failure}")
                advance(status=kernel)
    out.print(table)
    out.print("error: the worst over outputs, states and gradients, as a share of the reference's largest value")
    if failures:
        raise UserError("\n  ".join([f"{len(failures)} of {table.row_count} checks failed on {chosen}:", *failures]))


def _find_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name is not None and name not in known:
        raise UserError(f"--device {name}: torch {torch.__version__} finds only {', '.join(known)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def _describe(device: torch.device) -> str:
    name = "CPU"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    versions = [f"{package} {found.version}" for package in _PACKAGES for found in metadata.distributions(name=package)]
    return f"{name}; {', '.join(dict.fromkeys(versions))}"


def _check(kernel: str, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The worst error, and what went wrong if anything did."""
    try:
        error, name = max(
            (error, name) for case in CASES[kernel] for name, error in measure_errors(case, device, dtype).items()
        )
    except Exception as fault:  # a kernel that cannot compile or launch is a finding, and the others go on
        return "", f"{type(fault).__name__}: {fault}"
    return f"{error:.1e}", f"the {name} is off by {error:.1e}" if error > TOLERANCES[dtype] else ""
