"""Build the C kernels in `c/` for this processor on first use, cache them, and call them through ctypes."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nextstate.atomic import atomic_path
from nextstate.machine import cache_folder

_BUILDING = threading.Lock()
_SOURCES = Path(__file__).parent / "c"
# On Linux, OpenMP is the copy that torch has loaded, so the two share their threads. Apple's compiler has none.
_FLAGS = ["-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
_FLAGS += ["-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"]
_FLAGS += ["-mprefer-vector-width=512"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []


@cache
def library(name: str) -> ctypes.CDLL:
    """Load `c/<name>.c`, and compile it first if it is not cached. `fault` says whether this will raise."""
    command, source = (*shlex.split(os.environ.get("CC", "cc")), *_FLAGS), _SOURCES / f"{name}.c"
    texts = [path.read_bytes() for path in (source, *sorted(_SOURCES.glob("*.h")))]
    digest = hashlib.sha256(b"".join([_macros(command), repr(_FLAGS).encode(), *texts])).hexdigest()[:16]
    target = cache_folder() / f"{name}-{digest}.so"
    with _BUILDING:  # two threads would write the same partial file
        if not target.exists():
            with atomic_path(target) as partial:
                _run([*command, str(source), "-shared", "-fPIC", "-o", str(partial), "-lm"])
    return ctypes.CDLL(str(target))


@cache
def _macros(command: tuple[str, ...]) -> bytes:
    """The compiler's predefined macros. They identify it and the processor, since nodes may share a cache."""
    return _run([*command, "-E", "-dM", "-x", "c", "-"])


@cache
def fault(name: str) -> str:
    """Return why the kernel does not build, with the remedy, or an empty string if it does."""
    try:
        library(name)
    except (OSError, RuntimeError, ValueError) as error:  # the last two: no home folder; a CC that cannot be split
        return f"The C kernel did not build ({error}). Install gcc, or name a C compiler in CC"
    return ""


class Rows(ctypes.Structure):
    """A tensor [T, ...] as rows of fp32 numbers. A slice of a wider tensor is not copied."""

    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_long))

    def __init__(self, x: Tensor):
        x = x.float().flatten(1)
        self.tensor = x if x.stride(1) == 1 else x.contiguous()
        super().__init__(self.tensor.data_ptr(), self.tensor.stride(0))


_Argument = Tensor | int | float | ctypes.Structure | ctypes.Array | None


def call_rowwise(name: str, like: Tensor, *arguments: _Argument) -> None:
    """Call a function of `c/rowwise.c`, on as many rows and columns as `like` has."""
    call(getattr(library("rowwise"), name), *arguments, *like.shape, torch.get_num_threads())


def call(function: Any, *arguments: _Argument) -> None:
    """Call a C kernel. Tensors are passed as pointers, so they must be contiguous."""
    if function(*map(_convert, arguments)):
        raise MemoryError(f"the {function.__name__} kernel found no memory for its work")


def _convert(argument: _Argument) -> Any:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return None if argument is None else ctypes.byref(argument)


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise OSError(f"{command[0]} says {done.stderr.decode(errors='replace').strip()[-300:]!r}")
    return done.stdout
