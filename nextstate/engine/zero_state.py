"""Mapping ZeRO's flat buffers of master weights and moments to our checkpoints, which store runs of rows.

ZeRO may split a parameter in the middle of a row. A rank saves the rows that begin in its fragment, and its neighbours
send it the rest of the last one. It loads every row that its fragment touches. No whole tensor is ever gathered.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nextstate.engine.optimizer import ADAMW_SLOTS, adamw_step
from nextstate.engine.saving import Piece
from nextstate.engine.world import Ranks
from nextstate.model.weights import Shapes, Weights

Clipping = Callable[[], float | None]
"""The factor for the gradient, or None to leave weights and moments as they are."""


class FlatAdamW(torch.optim.Optimizer):
    """AdamW for ZeRO, which replaces the parameters by flat buffers and calls `step` once for each."""

    def __init__(self, groups: list[dict[str, Any]]):
        super().__init__(groups, {"lr": 0.0})
        self._update: tuple[float, int, Clipping] | None = None

    @contextmanager
    def armed(self, rate: float, updates: int, clipping: Clipping) -> Iterator[None]:
        """Set the rate, the number of earlier updates and the clipping for the `step` calls inside the block."""
        self._update = rate, updates, clipping
        try:
            yield
        finally:
            self._update = None

    def moments(self, flat: Tensor) -> dict[str, Tensor]:
        if not self.state[flat]:
            self.state[flat] = {slot: torch.zeros_like(flat) for slot in ADAMW_SLOTS}
        return self.state[flat]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        assert self._update
        rate, updates, clipping = self._update
        if (factor := clipping()) is None:
            return
        for group in self.param_groups:
            for flat in group["params"]:
                grad = flat.grad.mul_(factor) if factor < 1 else flat.grad
                adamw_step(flat, grad, self.moments(flat), updates, rate, group["weight_decay"])


@dataclass(frozen=True)
class Fragment:
    """This rank's run of a flattened parameter, perhaps an empty one."""

    name: str
    shape: tuple[int, ...]
    start: int
    tensors: dict[str, Tensor]
    """Views into ZeRO's buffers, by what a checkpoint adds to the name: nothing for weights, `:<slot>` for moments."""

    @classmethod
    def of_frozen(cls, name: str, parameter: Any, shape: tuple[int, ...], rank: int) -> "Fragment":
        """A frozen parameter has no master copy. ZeRO-3 partitions it, and ZeRO-2 leaves it whole."""
        if not hasattr(parameter, "ds_tensor"):
            return cls(name, shape, 0, {"": parameter.detach().view(-1)})
        start, count = _equal_part(parameter, rank)
        return cls(name, shape, start, {"": parameter.ds_tensor.detach()[:count]})

    def load(self, source: Weights, suffixes: Iterable[str]) -> None:
        width, count = math.prod(self.shape[1:]), len(self.tensors[""])
        first, skipped = divmod(self.start, width)
        rows = slice(first, -(-(self.start + count) // width))
        for suffix in suffixes if count else ():
            stored = source.read(self.name + suffix, self.shape, rows)
            self.tensors[suffix].copy_(stored.flatten()[skipped : skipped + count])

    def rows(self, world: Ranks) -> Iterator[Piece]:
        """The rows that begin in this fragment. The call is a collective; iterating over its result is not."""
        width, count = math.prod(self.shape[1:]), len(self.tensors[""])
        lead, stop = min(count, -self.start % width), self.start + count
        leads = world.gather((self.start, torch.stack([tensor[:lead] for tensor in self.tensors.values()]).cpu()))
        if lead == count:
            return iter(())
        ending = [part for start, part in leads if stop <= start < stop + -stop % width]
        return (
            (
                self.name + suffix,
                (self.start + lead) // width,
                torch.cat([tensor[lead:].cpu(), *(part[index] for part in ending)]).view(-1, *self.shape[1:]),
            )
            for index, (suffix, tensor) in enumerate(self.tensors.items())
        )


def fragments(zero: Any, optimizer: FlatAdamW, trained: dict[str, nn.Parameter], shapes: Shapes) -> dict[str, Fragment]:
    """Find each parameter in the buffers of `zero`, DeepSpeed's optimiser."""
    found = {}
    for name, parameter in trained.items():
        flat, offset, start, count = _place(zero, parameter)
        buffers = {"": flat} | {f":{slot}": moment for slot, moment in optimizer.moments(flat).items()}
        views = {suffix: buffer.detach()[offset : offset + count] for suffix, buffer in buffers.items()}
        found[name] = Fragment(name, shapes[name], start, views)
    return found


def _place(zero: Any, parameter: Any) -> tuple[Tensor, int, int, int]:
    """The buffer of master weights, the fragment's offset in it, its offset in the parameter, and its length.

    DeepSpeed's public accessors gather or copy, so this reads its own tables. That is why its version is pinned.
    """
    if hasattr(parameter, "ds_tensor"):
        group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
        return zero.fp32_partitioned_groups_flat[group], offset, *_equal_part(parameter, torch.distributed.get_rank())
    buffers, mapping = zero.single_partition_of_fp32_groups, parameter._hp_mapping
    if mapping is None:
        return buffers[0], 0, 0, 0
    within = mapping.lp_fragment_address
    return buffers[mapping.param_group_index], mapping.hp_fragment_address.start, within.start, within.numel


def _equal_part(parameter: Any, rank: int) -> tuple[int, int]:
    """ZeRO-3 pads a parameter and cuts it evenly: where this rank's part starts, and its length without padding."""
    size = parameter.ds_tensor.ds_numel
    return rank * size, max(0, min(size, parameter.ds_numel - rank * size))
