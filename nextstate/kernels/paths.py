"""Choose each operation's kernel from the device, the dtype and the installed packages.

A path that is not the device's fastest is reported once, with the reason and the remedy.
"""

import math
import os
from collections.abc import Callable
from enum import StrEnum
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.torch_version import TorchVersion

from nextstate.kernels import compiled
from nextstate.progress import notice

_INSTALL = "In the nextstate checkout, run: pip install '.[cuda]'"
_OLD_GPU = "The fast path needs an NVIDIA GPU of compute capability 8.0 (Ampere) or later"


class Hardware(NamedTuple):
    """What an accelerator supports. A `no_*` field is empty if that works, and else gives the reason and remedy."""

    generation: int
    """The major compute capability of an NVIDIA GPU; 0 for any other accelerator."""
    no_triton: str = ""
    no_fla: str = ""
    no_fla_backward: str = ""
    no_torch_flash: str = ""
    no_flash_attn: str = ""
    flash_attn_installed: bool = False
    no_flash_attn_3: str | None = None
    """None if it is not installed, or is not meant for this GPU."""


@cache
def hardware(device: torch.device) -> Hardware | None:
    """Probe an accelerator and its packages. Returns None for a CPU, which needs none of them."""
    if device.type == "cpu":
        return None
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0
    if generation < 8:
        return Hardware(generation, _OLD_GPU, _OLD_GPU, _OLD_GPU, _OLD_GPU, _OLD_GPU)
    no_triton = _fault("triton", "3.6", _INSTALL, _start_triton)
    no_fla = no_triton or _fault("fla", "0.6.2", _INSTALL, lambda: import_module("fla.ops.gated_delta_rule"))
    built_in = torch.backends.cuda.is_flash_attention_available()
    return Hardware(
        generation,
        no_triton=no_triton,
        no_fla=no_fla,
        no_fla_backward=no_fla or _hopper_fault(generation, import_module("triton").__version__),
        no_torch_flash="" if built_in else "This torch was built without flash attention. Run: pip install flash-attn",
        no_flash_attn=_fault(
            "flash_attn",
            "2.7",
            "Build it for this torch: pip install -U flash-attn --no-build-isolation",
            lambda: import_module("flash_attn.flash_attn_interface"),
        ),
        flash_attn_installed=find_spec("flash_attn") is not None,
        no_flash_attn_3=_flash_attn_3_fault() if generation == 9 else None,
    )


def _flash_attn_3_fault() -> str | None:
    if find_spec("flash_attn_interface") is None:
        return None
    try:
        import_module("flash_attn_interface")
    except Exception as error:  # a binary built for another torch can raise anything
        return f"FlashAttention-3 does not start ({type(error).__name__}: {error}). Build it again for this torch"
    return ""


def _fault(package: str, oldest: str, remedy: str, start: Callable[[], object]) -> str:
    """Return why a package cannot be used, or an empty string if it can."""
    if find_spec(package) is None:
        return f"{package} is not installed. {remedy}"
    try:
        version = import_module(package).__version__
        if TorchVersion(version) < oldest:
            return f"{package} {version} is older than {oldest}. {remedy}"
        start()
    except Exception as error:  # a binary built for another torch, or a missing C compiler, can raise anything
        return f"{package} does not start ({type(error).__name__}: {error}). {remedy}"
    return ""


def _start_triton() -> None:
    """Start Triton's driver. It is compiled on first use, so an import alone does not show that it works."""
    import_module("triton").runtime.driver.active.get_current_target()


def _hopper_fault(generation: int, triton_version: str) -> str:
    """Return a warning if this Triton can miscompile fla's backward pass on a Hopper GPU.

    fla raises on this pairing in `chunk_bwd_dqkwg`, unless tilelang replaces that kernel. From 0.6.2 the delta rule's
    backward pass has a kernel of its own, with no guard and no tilelang version. Its gradients could be silently wrong,
    so the pairing is avoided whether or not tilelang is installed.
    """
    if generation != 9 or TorchVersion(triton_version) >= "3.7.1":
        return ""
    return (
        f"Triton {triton_version} can miscompile fla's backward pass on Hopper GPUs. "
        "Upgrade torch to a release that brings Triton 3.7.1 or later"
    )


class KernelPath(StrEnum):
    TORCH = "torch"
    TRITON = "Triton"
    FLA = "fla"
    FLA_FORWARD = "fla forward, torch backward"
    FLASH_ATTN_3 = "FlashAttention-3"
    FLASH_ATTN = "flash-attn"
    TORCH_FLASH = "torch variable-length flash"
    PADDED_FLASH = "torch padded flash"
    BLOCKED = "torch blocked products"
    GROUPED_TRITON = "grouped_mm and Triton"
    GROUPED = "grouped_mm and torch"
    BATCHED = "torch batched products"
    C = "C"


class _PathChoice(NamedTuple):
    path: KernelPath
    slower_because: str = ""


_HALF = (torch.bfloat16, torch.float16)
_USE_BF16 = "The fast path needs bf16"


def _delta_rule(found: Hardware, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    if dtype not in _HALF:  # fla would round its products to TF32
        return _PathChoice(KernelPath.TORCH, _USE_BF16)
    if not all(16 <= width <= 256 for width in widths):
        return _PathChoice(KernelPath.TORCH, "The fast path needs heads 16 to 256 wide")
    if found.no_fla:
        return _PathChoice(KernelPath.TORCH, found.no_fla)
    return _PathChoice(KernelPath.FLA_FORWARD if found.no_fla_backward else KernelPath.FLA, found.no_fla_backward)


def _delta_rule_step(found: Hardware, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    return _PathChoice(KernelPath.TORCH if found.no_fla else KernelPath.FLA, found.no_fla)


def _attention(found: Hardware, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    if dtype not in _HALF:
        return _PathChoice(KernelPath.BLOCKED, _USE_BF16)
    if any(width % 8 or width > 256 for width in widths):
        return _PathChoice(KernelPath.BLOCKED, "The fast path needs a head width that is a multiple of 8, up to 256")
    # FlashAttention-3 has no deterministic backward pass for the widest heads.
    if found.no_flash_attn_3 == "" and not torch.are_deterministic_algorithms_enabled():
        return _PathChoice(KernelPath.FLASH_ATTN_3)
    broken = found.no_flash_attn_3 or ""
    if not found.no_flash_attn:
        return _PathChoice(KernelPath.FLASH_ATTN, broken)
    if found.no_torch_flash:
        return _PathChoice(KernelPath.BLOCKED, found.no_torch_flash)
    # torch has a copy of the same kernel, so warn only if flash-attn is installed but unusable.
    return _PathChoice(KernelPath.TORCH_FLASH, found.no_flash_attn if found.flash_attn_installed else broken)


def _experts(found: Hardware, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    reasons = [found.no_triton] if found.no_triton else []
    if dtype != torch.bfloat16 or found.generation not in (9, 10):
        reasons.append("grouped_mm loops over the experts, except in bf16 on compute capability 9.x and 10.x")
    if any(width % 8 for width in widths):
        reasons.append("Weights are padded at each call unless the hidden size and expert width are multiples of 8")
    return _PathChoice(KernelPath.GROUPED if found.no_triton else KernelPath.GROUPED_TRITON, ". ".join(reasons))


def _compiled(library: str, otherwise: KernelPath = KernelPath.TORCH) -> Callable[..., _PathChoice]:
    """Choose a C kernel if it builds. It computes in fp32, whatever the dtype."""
    return lambda *_: _PathChoice(otherwise if (fault := compiled.fault(library)) else KernelPath.C, fault)


def _torch(found: Hardware, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    return _PathChoice(KernelPath.TORCH)


def _linear_on_cpu(dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    if dtype != torch.float32:
        return _PathChoice(KernelPath.TORCH)
    choice = _compiled("linear")()
    slower = choice.path is KernelPath.C and not compiled.library("linear").outruns_torch()
    return _PathChoice(KernelPath.TORCH) if slower else choice


def _experts_on_cpu(dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    """Choose the C kernel only if an expert's three matrices fit in a core's cache, as it has no cache blocking."""
    if dtype != torch.float32 or math.prod(widths) > 2**16:
        return _PathChoice(KernelPath.BATCHED)
    return _compiled("experts", KernelPath.BATCHED)()


def _triton(found: Hardware, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    return _PathChoice(KernelPath.TORCH if found.no_triton else KernelPath.TRITON, found.no_triton)


class _Operation(NamedTuple):
    on_accelerator: Callable[[Hardware, torch.dtype, tuple[int, ...]], _PathChoice]
    on_cpu: KernelPath | Callable[[torch.dtype, tuple[int, ...]], _PathChoice] = KernelPath.TORCH
    traced: KernelPath = KernelPath.TORCH
    """For fake, meta and compiled tensors: a path of torch operators alone, which reads no value on the host."""


_OPERATIONS = {
    "delta_rule": _Operation(_delta_rule, _compiled("delta_rule")),
    "delta_rule_step": _Operation(_delta_rule_step),
    "convolution": _Operation(_triton, _compiled("rowwise")),
    "attention": _Operation(_attention, _compiled("attention", KernelPath.PADDED_FLASH), KernelPath.TORCH_FLASH),
    "experts": _Operation(_experts, _experts_on_cpu, KernelPath.GROUPED),
    "cross_entropy": _Operation(_triton, _compiled("rowwise")),
    "linear": _Operation(_torch, _linear_on_cpu),
    "norm": _Operation(_torch, _compiled("rowwise")),
    "swiglu": _Operation(_torch, _compiled("rowwise")),
    "router": _Operation(_torch, _compiled("rowwise")),
    "muon": _Operation(_torch, _compiled("muon")),
}


def kernel_paths(device: torch.device | str, dtype: torch.dtype) -> dict[str, str]:
    """The name of the path that each operation takes, if its widths suit that path. Prints nothing."""
    return {operation: _choose(operation, torch.device(device), dtype, ()).path.value for operation in _OPERATIONS}


def path_for(operation: str, x: Tensor, *widths: int) -> KernelPath:
    """Return the path for activations like `x`. `widths` are the sizes that the fast path has limits on."""
    if torch.compiler.is_compiling() or is_traced(x):
        return _OPERATIONS[operation].traced
    return _announced(operation, x.device, x.dtype, widths)


def is_traced(x: Tensor) -> bool:
    """Whether `x` is a fake or meta tensor."""
    return x.is_meta or (type(x) is not Tensor and is_fake(x))


def _choose(operation: str, device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> _PathChoice:
    paths = _OPERATIONS[operation]
    if device.type == "meta":
        return _PathChoice(paths.traced)
    found = hardware(device)
    if found is not None:
        return paths.on_accelerator(found, dtype, widths)
    return _PathChoice(paths.on_cpu) if isinstance(paths.on_cpu, KernelPath) else paths.on_cpu(dtype, widths)


@cache
def _announced(operation: str, device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> KernelPath:
    path, slower_because = _choose(operation, device, dtype, widths)
    if slower_because:
        announce(f"{operation} in {str(dtype).removeprefix('torch.')}", path, slower_because)
    return path


def announce(operation: str, path: KernelPath, slower_because: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":  # once a node, as nodes can differ
        notice(f"{operation} takes a slower path ({path}). {slower_because}")
