"""Writing a checkpoint atomically from many ranks."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from torch import Tensor

from nextstate.atomic import flush, publish
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.model.checkpoint import MANIFEST, CheckpointManifest, Progress
from nextstate.model.tensor_files import write_files
from nextstate.model.weights import Shapes, Weights

Piece = tuple[str, int, Tensor]
"""A tensor's name, the first row held, and those rows."""


def save_checkpoint(
    folder: Path,
    pieces: Iterable[Piece],
    source: Weights,
    shapes: Shapes,
    progress: Progress,
    world: Ranks,
    describe: Callable[[Path], None] | None = None,
) -> None:
    """Every rank calls this with its own pieces. The folder appears only when all of them are on disk.

    The source's layout and other tensors go in too, so the checkpoint converts without it. `describe` adds small files.
    """
    scratch = folder.with_name(f".partial-{folder.name}")

    def begin() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        source.write_descriptions(scratch)
        if describe:
            describe(scratch)
        manifest = CheckpointManifest(progress=progress, dtypes=source.layout.dtypes, tied=source.layout.tied)
        (scratch / MANIFEST).write_text(manifest.model_dump_json())

    def tensors() -> Iterator[tuple[str, Tensor]]:
        own = ((f"{name}@{start}", tensor) for name, start, tensor in pieces if len(tensor))
        carried = source.layout.carried(shapes) if world.first else []
        return chain(own, ((f"carried:{key}", source.read_carried(key)) for key in carried))

    try:
        world.once(begin)
        world.together(lambda: flush(set(write_files(scratch, f"rank-{world.rank}", tensors()).values())))
        world.once(lambda: publish(scratch, folder))
    except OSError as error:
        raise UserError(
            f"cannot save {folder}: {error}. Earlier checkpoints are untouched; free some space and run it again"
        ) from error
    finally:
        if world.first:
            shutil.rmtree(scratch, ignore_errors=True)


def checkpoints(stage_folder: Path) -> list[Path]:
    """A stage's complete checkpoints, oldest first."""
    return sorted((stage_folder / "checkpoints").glob("step-*"))
