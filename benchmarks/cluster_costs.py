"""Two costs that must not grow with a cluster: a rank's host memory for a batch, and the files that a resume opens.

    python -m benchmarks.cluster_costs memory    one SFT step of long trajectories, read by 1 and by 4 processes
    python -m benchmarks.cluster_costs opens     resuming the 397B at 64 to 512 ranks

For `opens`, the real writer, index and reader run on the 397B's shapes. Only the tensor files are stand-ins, which hold
shapes and count how often they are opened.
"""

import math
import sys
import tracemalloc
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.distributed as dist

import nextstate
from nextstate.data.prepared import Prepared
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, read_trajectories, write_trajectories
from nextstate.engine.optimizer import ADAMW_SLOTS
from nextstate.engine.world import Ranks
from nextstate.model import checkpoint, tensor_files
from nextstate.model.loading import read_config, skeleton
from nextstate.model.weights import Initial, Shapes
from nextstate.runs.pipeline import make_engine, make_stage, prepare_run
from nextstate.runs.recipe import Recipe, load_recipe

_COUNTED_RANKS = 8


def _read_a_step(rank: int, size: int, recipe: Recipe, run: Path) -> None:
    dist.init_process_group("gloo", init_method=f"file://{run}/store-{size}", rank=rank, world_size=size)
    world, data = Ranks(rank, size), Prepared(run / "data")
    renderer = Renderer(load_tokenizer(data.tokenizer_path), "compact")
    engine = make_engine(Initial(recipe.model.shape.for_tokens(2048), 0), recipe.sft, recipe.parallel, world)
    stage = make_stage(recipe, "sft", data, renderer, True, run, world)
    tracemalloc.start()  # it sees NumPy's arrays
    next(stage.updates(recipe.sft.steps, engine, {}))
    peaks = world.gather(tracemalloc.get_traced_memory()[1] / 2**20)
    if world.first:
        print(f"{size} rank{'s' * (size > 1)}: {', '.join(f'{peak:.1f}' for peak in peaks)} MiB", flush=True)
    dist.destroy_process_group()


def memory(folder: Path) -> None:
    shipped = read_trajectories(Path(nextstate.__file__).parent / "data/corpora/terminal.jsonl.xz")
    turns = (turn for each in shipped for turn in each.turns)
    long = [Trajectory(id=str(n), domain="terminal", turns=list(islice(turns, 100 + n))) for n in range(64)]
    write_trajectories(folder / "logs.jsonl", long)
    settings = ["data={max_tokens=16384, pools={cpt=1, sft=8, rl=1, test=1}}", "sft.batch_trajectories=32"]
    recipe = load_recipe(["smoke"], [*settings, f"data.sources={folder / 'logs.jsonl'}"])
    prepare_run(recipe, folder / "run")
    print("Each rank's peak while it reads a step of 32 trajectories, of 100 to 163 turns")
    for size in (1, 4):
        torch.multiprocessing.start_processes(_read_a_step, (size, recipe, folder / "run"), size, start_method="spawn")


class _Shape(tuple):
    """Stands for an fp32 tensor, and for a slice of a file."""

    def _same(self) -> Self:
        return self

    detach = cpu = contiguous = get_shape = _same

    def get_dtype(self) -> str:
        return "F32"

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self)


def _own_rows(shapes: Shapes, rank: int, ranks: int) -> list[tuple[str, tuple[int, ...], slice]]:
    """As FSDP and expert parallelism cut each parameter, in the order in which the optimiser stores it."""
    return [
        (name + slot, shape, slice(min(shape[0], rank * share), min(shape[0], (rank + 1) * share)))
        for name, shape in shapes.items()
        for share in [-(-shape[0] // ranks)]
        for slot in ("", *(f":{slot}" for slot in ADAMW_SLOTS))
    ]


def _count_opens(folder: Path, shapes: Shapes, ranks: int) -> tuple[int, float, float]:
    """The checkpoint's files, and what one rank opens to read its rows: without the index, and with it."""
    files: dict[Path, dict[str, _Shape]] = {}
    opened: list[Path] = []

    def save_file(tensors: dict[str, _Shape], path: Path, **_: Any) -> None:
        files[path] = dict(tensors)
        path.touch()

    def safe_open(path: Path, _: str) -> SimpleNamespace:
        opened.append(path)
        return SimpleNamespace(offset_keys=files[path].keys, get_slice=files[path].get)

    def read_tensor(path: Path, key: str, rows: slice) -> torch.Tensor:
        with tensor_files._reading(path) as file:
            return torch.empty(file.get_slice(key), device="meta")[rows]

    def resume(rank: int) -> int:
        opened.clear()
        with tensor_files.reading_in_order():
            stored = checkpoint.Checkpoint(folder)
            for name, shape, rows in _own_rows(shapes, rank, ranks):
                stored.read(name, shape, rows)
        return len(opened) + 3  # the manifest, the config and the index

    folder.mkdir()
    (folder / "config.json").write_text("{}")
    manifest = checkpoint.CheckpointManifest(progress=checkpoint.Progress(), dtypes={}, tied=False)
    (folder / checkpoint.MANIFEST).write_text(manifest.model_dump_json())
    with (
        patch.multiple(tensor_files, save_file=save_file, safe_open=safe_open),
        patch.object(checkpoint, "read_tensor", read_tensor),
    ):
        for rank in range(ranks):
            own = [
                (f"{name}@{rows.start}", _Shape((rows.stop - rows.start, *shape[1:])))
                for name, shape, rows in _own_rows(shapes, rank, ranks)
                if rows.stop > rows.start
            ]
            tensor_files.write_files(folder, f"rank-{rank}", own)
        without = resume(0)
        checkpoint.write_index(folder, checkpoint.list_pieces(files))
        return len(files), without, sum(map(resume, range(0, ranks, ranks // _COUNTED_RANKS))) / _COUNTED_RANKS


def opens(folder: Path) -> None:
    shapes = skeleton(read_config("Qwen/Qwen3.5-397B-A17B")).shapes
    print(f"Opens on all ranks, from {_COUNTED_RANKS} of them. Verifying checksums adds one for each file.")
    print(f"{'ranks':>6} {'files':>7} {'without the index':>18} {'with it':>8}")
    for ranks in (64, 128, 256, 512):
        files, without, indexed = _count_opens(folder / str(ranks), shapes, ranks)
        print(f"{ranks:6} {files:7,} {ranks * without:18,.0f} {ranks * indexed:8,.0f}")


if __name__ == "__main__":
    if sys.argv[1:] not in (["memory"], ["opens"]):
        sys.exit(__doc__)
    with TemporaryDirectory() as scratch:
        (memory if sys.argv[1] == "memory" else opens)(Path(scratch))
