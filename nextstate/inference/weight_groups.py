"""Groups in which a trainer, as rank 0, broadcasts weights to rollout servers. They are apart from its training group.

SGLang joins a torch process group through a TCP store. vLLM joins a bare NCCL communicator by its unique id.
`nextstate serve --rollouts` joins either kind.
"""

import ctypes
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nextstate.model.weights import Layout

GROUP_SECONDS = 300
"""How long a member waits for the others to join, or for one bucket."""
OWN_GROUP = "nextstate"
_TIMEOUT = timedelta(seconds=GROUP_SECONDS)
_NCCL_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_NCCL_SUM, _NCCL_ID_BYTES = 0, 128


def stored_parts(layout: Layout, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of a parameter under its keys in a model folder, which are the names that servers load it by."""
    keys = layout.keys(name, len(tensor))
    if isinstance(keys, str):
        yield keys, tensor
        return
    for parts, expert in zip(keys, tensor, strict=True):
        yield from zip(parts, expert.chunk(len(parts)), strict=True)


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def open_store(address: str) -> dist.TCPStore:
    """A rendezvous on a free port. It listens on `address` alone, where torch would listen on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(address: str, port: int) -> dist.TCPStore:
    socket.create_connection(
        (address, port), GROUP_SECONDS
    ).close()  # torch would retry a closed port until its timeout
    return dist.TCPStore(address, port, timeout=_TIMEOUT)


class WeightGroup(ABC):
    """Constructing one blocks until every member has joined."""

    @abstractmethod
    def broadcast(self, tensors: list[Tensor]) -> None:
        """Copy rank 0's contiguous tensors into everyone else's, and wait until that is done."""

    @abstractmethod
    def close(self) -> None:
        """Leave, even in the middle of a broadcast."""


class TorchGroup(WeightGroup):
    def __init__(self, store: dist.TCPStore, name: str, rank: int, size: int, device: torch.device):
        """Gloo on a CPU and NCCL on a GPU. The backend is built directly, so torch's default group is untouched."""
        # SGLang prefixes its store with the name, and torch then adds the name and the device type.
        prefixed = dist.PrefixStore(f"{device.type}/", dist.PrefixStore(f"{name}/", dist.PrefixStore(name, store)))
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            self._group = dist.ProcessGroupNCCL(prefixed, rank, size, options)
        else:
            backend: Any = dist.ProcessGroupGloo  # its stubs leave out the options
            gloo, interface = backend._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
            where = {"interface": interface} if interface else {"hostname": address_towards(store.host)}
            gloo._timeout, gloo._devices = _TIMEOUT, [backend.create_device(**where)]
            self._group = backend(prefixed, rank, size, gloo)
        self._store, self._device = store, device

    def broadcast(self, tensors: list[Tensor]) -> None:
        # Freeing a gloo group waits for its work. Held here, it cannot block a `close` on another thread.
        group = self._group
        try:
            for tensor in tensors:
                group.broadcast([tensor], dist.BroadcastOptions()).wait()
        finally:
            del group  # or an error's traceback would keep its sockets open
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def close(self) -> None:
        group, self._group = self._group, None  # gloo closes its sockets when the last reference goes
        if group is not None:
            group.abort()


class PackedGroup(TorchGroup):
    """For our own server over gloo, where every message costs about a millisecond: a bucket travels as one."""

    def __init__(self, store: dist.TCPStore, rank: int, size: int):
        super().__init__(store, OWN_GROUP, rank, size, torch.device("cpu"))
        self._sends = rank == 0

    def broadcast(self, tensors: list[Tensor]) -> None:
        parts = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
        flat = torch.cat(parts) if self._sends else torch.empty(sum(map(len, parts)), dtype=torch.uint8)
        super().broadcast([flat])
        if not self._sends:
            torch.split_with_sizes_copy(flat, list(map(len, parts)), out=parts)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * _NCCL_ID_BYTES),)


@cache
def _nccl() -> ctypes.CDLL:
    """The library that a CUDA build of torch has already loaded."""
    library, pointer, size, number = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.ncclGetErrorString.restype = ctypes.c_char_p
    library.ncclCommInitRank.argtypes = [pointer, number, _UniqueId, number]
    library.ncclAllReduce.argtypes = [pointer, pointer, size, number, number, pointer, pointer]
    library.ncclBroadcast.argtypes = [pointer, pointer, size, number, number, pointer, pointer]
    library.ncclCommAbort.argtypes = [pointer]
    return library


def _call_nccl(function: str, *arguments: Any) -> None:
    if code := getattr(_nccl(), function)(*arguments):
        raise RuntimeError(f"{function}: {_nccl().ncclGetErrorString(code).decode()}")


class NcclGroup(WeightGroup):
    """A communicator without torch's handshake, which vLLM does not speak."""

    @staticmethod
    def unique_id() -> bytes:
        _call_nccl("ncclGetUniqueId", ctypes.byref(made := _UniqueId()))
        return bytes(made)

    def __init__(self, unique_id: bytes, rank: int, size: int, device: torch.device):
        self._communicator, self._device = ctypes.c_void_p(), device
        with torch.cuda.device(device):
            named = _UniqueId.from_buffer_copy(unique_id)
            _call_nccl("ncclCommInitRank", ctypes.byref(self._communicator), size, named, rank)
            # vLLM's workers warm up with a sum of one float, and would wait for ours for good.
            self._run("ncclAllReduce", [torch.zeros(1, device=device)], _NCCL_SUM)

    def broadcast(self, tensors: list[Tensor]) -> None:
        self._run("ncclBroadcast", tensors, 0)

    def close(self) -> None:
        communicator, self._communicator = self._communicator, ctypes.c_void_p()
        if communicator:
            _call_nccl("ncclCommAbort", communicator)

    def _run(self, collective: str, tensors: list[Tensor], operation_or_root: int) -> None:
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            for tensor in tensors:
                buffers = tensor.data_ptr(), tensor.data_ptr(), tensor.numel(), _NCCL_TYPES[tensor.dtype]
                _call_nccl(collective, *buffers, operation_or_root, self._communicator, stream.cuda_stream)
            stream.synchronize()
