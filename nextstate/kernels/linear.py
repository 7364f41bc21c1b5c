"""Dense matrix products. On AMD's processors fp32 takes our C kernel, which is faster there than torch's.

That kernel follows `torch.set_float32_matmul_precision`: at "medium" it rounds its inputs to bf16 where the processor
multiplies those twice as fast, and still sums in fp32.
"""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nextstate.kernels.compiled import Rows, call, library
from nextstate.kernels.paths import KernelPath, path_for

# A thinner product does not repay the kernel's copying of its operands.
_THINNEST = 32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, inputs], weight [outputs, inputs] -> [T, outputs]"""
    return _CompiledLinear.apply(x, weight) if _suits_c(x, weight) else F.linear(x, weight)


def product(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """a @ b for matrices, with no gradient. With `add_to`, which is contiguous and fp32, the result is added there."""
    if _suits_c(a, b):
        return product_compiled(a, b, add_to)
    if add_to is None:
        return a @ b
    return add_to.addmm_(a, b) if a.dtype == add_to.dtype else add_to.add_(a @ b)


def product_compiled(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    if a.shape[1] != len(b) or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {list(a.shape)} by {b.dtype} {list(b.shape)}")
    out = a.new_empty(len(a), b.shape[1]) if add_to is None else add_to
    rounded = torch.get_float32_matmul_precision() == "medium"
    sizes = (*out.shape, len(b), add_to is not None, rounded, torch.get_num_threads())
    call(library("linear").product, Rows(out), _Operand(a), _Operand(b.T), *sizes)
    return out


def _suits_c(a: Tensor, b: Tensor) -> bool:
    return path_for("linear", a) is KernelPath.C and a.ndim == 2 and min(*a.shape, *b.shape) >= _THINNEST


class _Operand(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("outer", ctypes.c_long), ("inner", ctypes.c_long))

    def __init__(self, x: Tensor):
        self.tensor = x if 1 in x.stride() else x.contiguous()
        super().__init__(self.tensor.data_ptr(), *self.tensor.stride())


class _CompiledLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product_compiled(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_grad = product_compiled(grad, weight) if ctx.needs_input_grad[0] else None
        return x_grad, None if x is None else product_compiled(grad.T, x)
