"""The forest's kernels as custom operations, which `torch.compile` calls without looking inside.

A kernel plans its work from a Python object, the forest's segments, and an operation takes only tensors. So it takes a
handle, which is a tensor that stands for the function to call. One compiled graph then serves every forest.

The forward operation keeps the kernel's own autograd graph, and returns a handle to it, which the backward operation
runs. So every path keeps its hand-written backward pass, and nothing is computed twice.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

_held: dict[int, Any] = {}
_numbers = count()


def hold(value: object) -> Tensor:
    """A handle, which keeps `value` for as long as it or a view of it lives. It is on the CPU, so no read waits."""
    handle = torch.tensor(number := next(_numbers))
    _held[number] = value
    weakref.finalize(handle.untyped_storage(), _held.pop, number, None)
    return handle


def _forward(kernel: Tensor, inputs: list[Tensor], shape: list[int], wanted: list[bool]) -> tuple[Tensor, Tensor]:
    """The result has `shape`, and the dtype of the first input. `wanted` marks the inputs that need a gradient."""
    # An operation runs below autograd, and perhaps inside a checkpoint, whose hooks must not drop what is saved here.
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        leaves = [x.detach().requires_grad_(needed) for x, needed in zip(inputs, wanted, strict=True)]
        output = _held[int(kernel)](*leaves).contiguous()
    return output.detach(), hold((output, [leaf for leaf in leaves if leaf.requires_grad]))


@torch.library.custom_op("nextstate::kernel_backward", mutates_args=())
def _backward(graph: Tensor, grad: Tensor, like: list[Tensor]) -> list[Tensor]:
    output, leaves = _held.pop(int(graph))
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        grads = torch.autograd.grad(output, leaves, grad)
    # Two gradients may be views of one tensor, and an operation's results must not be.
    return [each.contiguous() if each._base is None else each.clone().contiguous() for each in grads]


_backward.register_fake(lambda graph, grad, like: [x.new_empty(x.shape) for x in like])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, tensors, _, ctx.wanted = inputs
    ctx.save_for_backward(output[1], *(x for x, needed in zip(tensors, ctx.wanted, strict=True) if needed))


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    graph, *like = ctx.saved_tensors
    grads = iter(_backward(graph, grad, like))
    return None, [next(grads) if needed else None for needed in ctx.wanted], None, None


def _operation(name: str) -> Callable[[Tensor, Sequence[Tensor], Sequence[int]], Tensor]:
    operation = torch.library.custom_op(f"nextstate::{name}", _forward, mutates_args=())
    operation.register_fake(lambda kernel, inputs, shape, wanted: (inputs[0].new_empty(shape), kernel.new_empty(())))
    operation.register_autograd(_gradients, setup_context=_save)

    def call(kernel: Tensor, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        wanted = [x.requires_grad and torch.is_grad_enabled() for x in inputs]
        return operation(kernel, list(inputs), list(shape), wanted)[0]

    return call


recurrence, attention, experts = map(_operation, ("recurrence", "attention", "experts"))
