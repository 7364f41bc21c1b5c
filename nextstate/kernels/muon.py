"""Muon's step for small matrices on a CPU, through `c/muon.c`. `engine/optimizer.py` has the method and reference."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.compiled import call, library
from nextstate.kernels.paths import KernelPath, path_for

# The kernel has no cache blocking, and gives each matrix one thread.
_LARGEST = 2**16


def fits_compiled_muon(value: Tensor) -> bool:
    small = value.shape[-2] * value.shape[-1] <= _LARGEST
    return small and value.dtype == torch.float32 and value.is_contiguous() and path_for("muon", value) is KernelPath.C


def muon_compiled(
    parameters: Sequence[tuple[Tensor, Tensor, Tensor]], terms: Sequence[float], beta: float, rate: float, decay: float
) -> None:
    """Update each (value, gradient, momentum) [..., m, n] in place. `terms` are the Newton-Schulz coefficients."""
    tables = []
    for tensors in parameters:
        rows, columns = tensors[0].shape[-2:]
        offsets = np.arange(0, tensors[0].nbytes, 4 * rows * columns)
        tables.append(np.stack(np.broadcast_arrays(*(x.data_ptr() + offsets for x in tensors), rows, columns), axis=1))
    table = np.concatenate(tables)
    table = table[np.argsort(-table[:, 3] * table[:, 4], kind="stable")]  # largest first, so that threads end together
    settings = (torch.tensor(terms, dtype=torch.float32), float(beta), float(rate), float(decay))
    call(library("muon").muon, torch.from_numpy(table), len(table), _LARGEST, *settings, torch.get_num_threads())
