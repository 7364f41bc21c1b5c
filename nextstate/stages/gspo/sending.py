"""Getting the trainer's weights to the rollout servers: by broadcast, as an adapter alone, or through the disk."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from nextstate.atomic import atomic_path
from nextstate.endpoint.reply import EndpointDown
from nextstate.engine.engine import Engine
from nextstate.engine.saving import export_model, save_checkpoint
from nextstate.inference.weight_groups import stored_parts
from nextstate.model.checkpoint import Progress
from nextstate.model.loading import KEPT_IN_FP32, open_merged, skeleton
from nextstate.model.lora import Adapted, is_adapter, write_for_servers
from nextstate.progress import notice
from nextstate.stages.settings import GspoSettings

if TYPE_CHECKING:
    from nextstate.inference.rollout_servers import RolloutServers

BUCKET_BYTES = 1 << 29
_ALIGNMENT = 16
Bucket = dict[str, Tensor]


class WeightSender:
    """Every rank has one, and calls `send`. Only the first rank has the `servers`."""

    def __init__(self, servers: "RolloutServers | None", settings: GspoSettings, folder: Path):
        self._servers, self._folder, self._staleness = servers, folder, settings.staleness
        self._transfer, self._adapters = settings.server.transfer, list[Path]()

    def send(self, engine: Engine) -> None:
        """Raises `EndpointDown` on every rank if no server takes the weights."""
        self._on_servers(engine, lambda servers: servers.invite())
        if self._transfer != "disk":
            try:
                self._send_adapter(engine) if isinstance(engine.source, Adapted) else self._broadcast(engine)
                self._transfer = "direct"
                return
            except EndpointDown as error:
                if self._transfer == "direct":
                    raise
                refusal = error
            self._on_servers(engine, lambda servers: servers.invite(everyone=True))
        self._write(engine)
        if self._transfer == "auto" and engine.world.first:
            merged = ", with the adapter merged in" if isinstance(engine.source, Adapted) else ""
            notice(f"warning: every step will write the whole model for the servers{merged}, because {refusal}")
        self._transfer = "disk"

    def _on_servers(self, engine: Engine, work: Callable[["RolloutServers"], None]) -> bool:
        """Run `work` on the first rank. Every rank gets False if a broadcast broke, and must start again."""

        def attempt() -> bool:
            from nextstate.inference.rollout_servers import BrokenBroadcast

            assert self._servers
            try:
                work(self._servers)
            except BrokenBroadcast:
                return False
            return True

        return engine.world.once(attempt)

    def _broadcast(self, engine: Engine) -> None:
        def send(bucket: Bucket, servers: "RolloutServers") -> None:
            layout = engine.source.layout
            servers.broadcast([part for name, tensor in bucket.items() for part in stored_parts(layout, name, tensor)])

        dtypes = {name: _sent_dtype(engine, name) for name in engine.shapes}
        # Every break after the first leaves a server out, and the last of those raises.
        while not (
            self._on_servers(engine, lambda servers: servers.begin_broadcast(engine.world.device))
            and all(self._on_servers(engine, partial(send, bucket)) for bucket in gather_buckets(engine, dtypes))
        ):
            pass
        self._on_servers(engine, lambda servers: servers.finish_broadcast())

    def _send_adapter(self, engine: Engine) -> None:
        """Both protocols load an adapter from a folder. It is small, and stays in fp32."""
        source, dtypes = engine.source, {name: torch.float32 for name in engine.shapes if is_adapter(name)}
        values = {
            name: each.cpu().clone() for bucket in gather_buckets(engine, dtypes) for name, each in bucket.items()
        }
        assert isinstance(source, Adapted)

        def publish(servers: "RolloutServers") -> None:
            self._adapters = [*self._adapters[-self._staleness - 1 :], target := self._new_folder("adapter")]
            with atomic_path(target) as scratch:
                write_for_servers(scratch, source, values)
            servers.load_adapter(target, [folder.name for folder in self._adapters])
            self._keep_only(self._adapters)

        self._on_servers(engine, publish)

    def _write(self, engine: Engine) -> None:
        world, shards = engine.world, self._folder / "shards"
        pieces = (piece for piece in engine.pieces() if ":" not in piece[0])  # no optimiser state
        save_checkpoint(shards, pieces, engine.source, engine.shapes, Progress(), world)
        weights, target = open_merged(shards), world.once(partial(self._new_folder, "weights"))
        export_model(weights, target, skeleton(weights.config).shapes, world, quiet=True)
        self._on_servers(engine, lambda servers: servers.load(target, pause=self._staleness > 0))
        world.once(lambda: self._keep_only([target]))

    def _new_folder(self, kind: str) -> Path:
        """A server may cache by path, so no two sets of weights have the same one, even after a restart."""
        return self._folder / f"{kind}-{uuid4().hex[:12]}"

    def _keep_only(self, folders: list[Path]) -> None:
        for older in {*self._folder.iterdir()} - {*folders}:
            shutil.rmtree(older)


def _sent_dtype(engine: Engine, name: str) -> torch.dtype:
    """The wider of the dtypes that the trainer computes in and that the model was stored in, so neither loses bits."""
    layout = engine.source.layout
    keys = layout.keys(name, 1)
    stored = getattr(torch, layout.dtypes.get(keys if isinstance(keys, str) else keys[0][0], "float32"))
    return torch.float32 if name.endswith(KEPT_IN_FP32) else torch.promote_types(stored, engine.dtype)


def gather_buckets(engine: Engine, dtypes: dict[str, torch.dtype]) -> Iterator[Bucket]:
    """The named parameters, whole on the first rank, about `BUCKET_BYTES` at a time. The other ranks get empty buckets.

    Each rank copies its rows into a bucket of zeros, and the buckets are summed as integers. Every row has one owner,
    so the sum is exact, and one collective serves any engine and layout.
    """
    world, rows = engine.world, defaultdict[str, list[tuple[int, Tensor]]](list)
    for name, start, tensor in engine.pieces():
        if name in dtypes:
            rows[name].append((start, tensor))
    sizes = {name: math.prod(engine.shapes[name]) * dtype.itemsize for name, dtype in dtypes.items()}
    for names in _runs(sizes, BUCKET_BYTES):
        *starts, total = accumulate((sizes[name] + -sizes[name] % _ALIGNMENT for name in names), initial=0)
        flat = torch.zeros(total, dtype=torch.uint8, device=world.device)
        bucket = {
            name: flat[start : start + sizes[name]].view(dtypes[name]).view(engine.shapes[name])
            for name, start in zip(names, starts, strict=True)
        }
        for name, whole in bucket.items():
            for start, tensor in rows[name]:
                whole[start : start + len(tensor)] = tensor
        if world.size > 1:
            dist.reduce(flat.view(torch.int32), 0, group=world.group)
        if flat.is_cuda:  # another thread sends it
            torch.cuda.current_stream().synchronize()
        yield bucket if world.first else {}


def _runs(sizes: dict[str, int], budget: int) -> Iterator[list[str]]:
    """Consecutive names whose sizes fit the budget. A larger one goes alone."""
    run, filled = list[str](), 0
    for name, size in sizes.items():
        if run and filled + size > budget:
            yield run
            run, filled = [], 0
        run.append(name)
        filled += size
    yield run
