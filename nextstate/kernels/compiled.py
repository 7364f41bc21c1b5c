"""Build the C kernels in `c/` for this processor on first use, cache them, and call them through ctypes."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nextstate.atomic import atomic_path
from nextstate.machine import cache_folder

_SOURCES = Path(__file__).parent / "c"
# On Linux, OpenMP is the copy that torch has loaded, so the two share their threads. Apple's compiler has none.
_FLAGS = ["-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
_FLAGS += ["-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"]
_FLAGS += ["-mprefer-vector-width=512"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []


@cache
def library(name: str) -> ctypes.CDLL:
    """Load `c/<name>.c`, and compile it first if it is not cached. `fault` says whether this will raise."""
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, str(_SOURCES / f"{name}.c")]
    # The key covers the predefined macros, which identify compiler and processor, since nodes may share a cache.
    digest = hashlib.sha256(_run([*command, "-E", "-P", "-dD"]) + repr(_FLAGS).encode()).hexdigest()[:16]
    target = cache_folder() / f"{name}-{digest}.so"
    if not target.exists():
        with atomic_path(target) as partial:
            _run([*command, "-shared", "-fPIC", "-o", str(partial), "-lm"])
    return ctypes.CDLL(str(target))


@cache
def fault(name: str) -> str:
    """Return why the kernel does not build, with the remedy, or an empty string if it does."""
    try:
        library(name)
    except (OSError, RuntimeError, ValueError) as error:  # the last two: no home folder; a CC that cannot be split
        return f"The C kernel did not build ({error}). Install gcc, or name a C compiler in CC"
    return ""


def call(function: Any, *arguments: Tensor | int | ctypes.Structure | ctypes.Array | None) -> None:
    """Call a C kernel. Tensors are passed as pointers, so they must be contiguous."""
    if function(*map(_convert, arguments)):
        raise MemoryError(f"the {function.__name__} kernel found no memory for its work")


def _convert(argument: Tensor | int | ctypes.Structure | ctypes.Array | None) -> Any:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return None if argument is None else ctypes.byref(argument)


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise OSError(f"{command[0]} says {done.stderr.decode(errors='replace').strip()[-300:]!r}")
    return done.stdout
