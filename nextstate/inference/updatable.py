"""A local generator whose weights a trainer replaces while it serves: by broadcast, from a folder, or as an adapter.

Sampling stands still while the weights change. Running requests then read their tokens again, and go on.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from nextstate.errors import UserError
from nextstate.inference.local import LocalGenerator
from nextstate.inference.weight_groups import NcclGroup, PackedGroup, WeightGroup, join_store, stored_parts
from nextstate.model import lora
from nextstate.model.loading import build, locate, materialize, open_merged, open_weights, skeleton
from nextstate.model.tensor_files import TensorFiles
from nextstate.model.weights import Weights, read_json


class UpdatableModel:
    """Its methods block, and may be called from any thread. A mistake raises `UserError`."""

    def __init__(self, generator: LocalGenerator):
        self.generator, self.version, self.adapter = generator, "default", ""
        self.device, self._dtype = generator.model.device, generator.model.compute_dtype
        self._lock, self._holds = threading.RLock(), set[str]()
        self._group: WeightGroup | None = None
        self._transport = self.device
        self._received: dict[str, dict[str, int]] | None = None
        self._peft: dict[str, object] | None = None
        if any(each.dtype.itemsize < self._dtype.itemsize for each in generator.model.parameters()):
            self._rebuild(self._base)  # a CPU may hold weights in bf16, which would round a trainer's fp32 updates

    @property
    def backends(self) -> list[str]:
        return ["gloo", "nccl"] if self.device.type == "cuda" else ["gloo"]

    def hold(self, reason: str) -> None:
        """Stop sampling until every reason has been released. Requests wait."""
        with self._lock:
            self._holds.add(reason)
            self.generator.pause()

    def release(self, reason: str) -> None:
        with self._lock:
            self._holds.discard(reason)
            if not self._holds:
                self.generator.resume()

    def forget_prefixes(self) -> None:
        with self._lock:
            self.hold("cache")
            self.release("cache")

    def join_by_store(self, address: str, port: int, rank: int, size: int) -> None:
        self._enter(PackedGroup(join_store(address, port), rank, size), torch.device("cpu"))

    def join_by_id(self, unique_id: bytes, rank: int, size: int) -> None:
        if "nccl" not in self.backends:
            raise UserError("this server has no GPU, so it cannot join an NCCL group")
        self._enter(NcclGroup(unique_id, rank, size, self.device), self.device)

    def begin_update(self) -> None:
        with self._lock:
            self.hold("weights")
            self._drop_adapter()
            self._received = defaultdict(dict)
            self._places = {
                key: (name, part)
                for name, parameter in self.generator.model.named_parameters()
                for key, part in [(name, parameter.data), *stored_parts(self._base.layout, name, parameter.data)]
            }

    def receive(self, names: Sequence[str], dtypes: Sequence[torch.dtype], shapes: Sequence[Sequence[int]]) -> None:
        """Every tensor is received before any is refused, since the other members of the group would wait for us."""
        group, received = self._group, self._received
        if group is None or received is None:
            raise UserError("call /init_weight_transfer_engine and /start_weight_update first")
        described = zip(shapes, dtypes, strict=True)
        group.broadcast(
            tensors := [torch.empty(shape, dtype=each, device=self._transport) for shape, each in described]
        )
        with self._lock:
            if received is not self._received:
                raise UserError("another update has begun")
            for key, tensor in zip(names, tensors, strict=True):
                if key not in self._places or self._places[key][1].shape != tensor.shape:
                    raise UserError(
                        f"this model has no {key} of shape {list(tensor.shape)}. Serve the model that is being trained"
                    )
                name, place = self._places[key]
                place.copy_(tensor)
                received[name][key] = tensor.numel()

    def finish_update(self, version: str | None) -> None:
        """After an incomplete update the weights are a mixture, so sampling stays stopped until a complete one."""
        with self._lock:
            received, self._received, self._places = self._received, None, {}
            if received is None:
                raise UserError("call /start_weight_update first")
            for name, parameter in self.generator.model.named_parameters():
                if sum(received[name].values()) < parameter.numel():
                    raise UserError(f"the update lacked {name}. Send every tensor again")
            self.version = version or self.version
            self.release("weights")

    def load(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise UserError(f"this server sees no model folder at {folder}")
        weights = open_merged(folder)
        if skeleton(weights.config).shapes != skeleton(self._base.config).shapes:
            raise UserError(f"{folder} has another shape than the model that this server was started on")
        with self._changing():
            self._drop_adapter()
            for name, parameter in self.generator.model.named_parameters():
                parameter.data.copy_(weights.read(name, tuple(parameter.shape)))

    def load_adapter(self, name: str, folder: Path) -> None:
        """The adapter stays apart from the base's weights, because merging it in bf16 would round most of it away."""
        if not (folder / lora.TENSORS).is_file():
            raise UserError(f"this server sees no adapter at {folder}")
        peft, files = read_json(folder / lora.CONFIG), TensorFiles([folder / lora.TENSORS])
        adapted = lora.Adapted(self._base, peft, lora.peft_reader(files), {})
        shapes = (self.generator.model if peft == self._peft else build(adapted)).shapes
        values = {key: adapted.read(key, shape) for key, shape in shapes.items() if lora.is_adapter(key)}
        if misfit := next((key for key, value in values.items() if value.shape != shapes[key]), None):
            raise UserError(f"the adapter's {misfit} does not fit. Serve the model that it adapts")
        with self._changing():
            if peft != self._peft:
                self._rebuild(adapted)
            for key, value in values.items():
                self.generator.model.get_parameter(key).data.copy_(value)
            lora.prepare_for_sampling(self.generator.model)
            self.adapter, self._peft = name, peft

    def checksums(self) -> dict[str, str]:
        with self._lock:
            return {name: checksum(parameter) for name, parameter in self.generator.model.named_parameters()}

    @cached_property
    def _base(self) -> Weights:
        weights = open_weights(locate(self.generator.name))
        return weights.base if isinstance(weights, lora.Adapted) else weights

    def _enter(self, group: WeightGroup, transport: torch.device) -> None:
        older, self._group, self._transport = self._group, group, transport
        if older:
            older.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """If the block fails, sampling stays stopped."""
        with self._lock:
            self.hold("weights")
            self._received = None
            yield
            self.release("weights")

    def _drop_adapter(self) -> None:
        if self._peft:
            self._rebuild(self._base)

    def _rebuild(self, weights: Weights) -> None:
        self._places, self.adapter, self._peft = {}, "", None
        self.generator.replace_model(lambda: materialize(weights, self.device, self._dtype))


def checksum(tensor: Tensor) -> str:
    return sha256(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()
