"""The processes of a run, and the collectives between them. A single process is a world of size one."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.distributed.distributed_c10d import _set_pg_timeout, _world

from nextstate.errors import UserError
from nextstate.progress import Advance, progress

Item = TypeVar("Item")
Value = TypeVar("Value")
# Ranks wait while the first one prepares data, and while the slowest one samples or waits for a judge.
TIMEOUT = timedelta(hours=4)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: dist.ProcessGroup | None = None
    """None is the default group."""

    @property
    def first(self) -> bool:
        return self.rank == 0

    def form_group(self) -> None:
        """FSDP and DeepSpeed need a process group, even in a world of one."""
        if not dist.is_initialized():
            dist.init_process_group(_backend(self.device), store=dist.HashStore(), rank=0, world_size=1)

    @contextmanager
    def on_host(self) -> Iterator["Ranks"]:
        """The same ranks in a gloo group of their own, which another thread can use while this one trains."""
        group = dist.new_group(backend="gloo", timeout=TIMEOUT) if self.size > 1 else None
        yield Ranks(self.rank, self.size, group=group)
        if group:
            # If the block used no collective, as when a finished stage is resumed, another rank may still be
            # connecting, and closing the group would make it fail. So wait for all, outside the group.
            self.anyone(False)
            dist.destroy_process_group(group)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def sum_in_place(self, tensors: list[Tensor]) -> None:
        """Sum several small tensors over the ranks with one all-reduce."""
        if tensors and self.size > 1:
            summed = self.sum(torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, part in zip(tensors, summed.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def anyone(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def collect(self, value: Value) -> list[Value]:
        """Every rank's value, on the first rank alone. The others get an empty list."""
        values = [value] * self.size if self.first else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def broadcast(self, value: Value) -> Value:
        """The first rank's value, on every rank. Unlike `once`, it holds a large value only once."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def scatter(self, values: list[Value]) -> Value:
        """This rank's item of the first rank's `values`. What the other ranks pass is ignored."""
        if self.size == 1:
            return values[0]
        own: list[Any] = [None]
        dist.scatter_object_list(own, values if self.first else None, src=0, group=self.group)
        return own[0]

    def together(self, work: Callable[[], Value]) -> list[Value]:
        """Run `work` on every rank and gather the results.

        A `UserError` or `OSError` on one rank is raised on all of them, so that none hangs.
        """
        try:
            outcome: tuple[list[Value], Exception | None] = [work()], None
        except (UserError, OSError) as error:
            outcome = [], error
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure:
                raise failure
        return [values[0] for values, _ in outcomes]

    def progress(self, label: str, total: int, done: int = 0) -> AbstractContextManager[Advance]:
        """A progress bar that only the first rank shows."""
        return progress(label, total, done) if self.first else nullcontext(lambda amount=1, status="": None)

    def share(self, items: list[Item], work: Callable[[list[Item]], list[Value]]) -> list[Value]:
        """Divide `items` between the ranks and run `work` on each share. Every rank gets all results, in order."""
        parts = self.together(lambda: work(items[self.rank :: self.size]))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    def once(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the first rank while the others wait, and return its result on every rank."""
        return self.together(lambda: [work()] if self.first else [])[0][0]


@contextmanager
def join_world() -> Iterator[Ranks]:
    """Initialise the process group if torchrun started this process, and choose the device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ and not dist.is_initialized():
        dist.init_process_group(_backend(device), timeout=TIMEOUT)
    yield Ranks(dist.get_rank(), dist.get_world_size(), device) if dist.is_initialized() else Ranks(device=device)
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def long_timeouts() -> Iterator[None]:
    """Give our timeout to the groups that a device mesh or DeepSpeed forms inside the block.

    A subgroup does not inherit it, and NCCL would abort the job after ten minutes of waiting for a slow rank.
    """
    before = set(_world.pg_map)
    yield
    for group in set(_world.pg_map) - before:
        _set_pg_timeout(TIMEOUT, group)


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def all_to_all(x: Tensor, sending: list[int], receiving: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send `sending[i]` consecutive rows to rank i, and return the rows that arrive, in rank order. Differentiable."""
    return wait_tensor(all_to_all_single_autograd(x.contiguous(), receiving, sending, group))
