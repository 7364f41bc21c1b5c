"""A stage's checkpoints and its model: writing them atomically from many ranks, resuming, and pruning."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from torch import Tensor

from nextstate.atomic import flush, publish
from nextstate.checksums import Checksum, Damaged, read_checksums, verify_file, write_checksums
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.model.checkpoint import (
    MANIFEST,
    Checkpoint,
    CheckpointManifest,
    Entry,
    Progress,
    list_pieces,
    write_index,
)
from nextstate.model.lora import Adapted
from nextstate.model.tensor_files import name_model_files, write_files
from nextstate.model.weights import Shapes, Weights
from nextstate.progress import notice

Piece = tuple[str, int, Tensor]
"""A tensor's name, the first row held, and those rows."""
Describe = Callable[[Path], None]
"""Adds small files, such as the tokenizer, to a folder of weights."""


def save_checkpoint(
    folder: Path,
    pieces: Iterable[Piece],
    source: Weights,
    shapes: Shapes,
    progress: Progress,
    world: Ranks,
    describe: Describe | None = None,
) -> None:
    """Every rank calls this with its own pieces. The folder appears only when all of them are on disk.

    The source's layout and other tensors go in too, so the checkpoint converts without it. `describe` adds small files.
    """
    entries: list[Entry] = []
    checksums: dict[Path, Checksum] = {}

    def tensors() -> Iterator[tuple[str, Tensor]]:
        own = ((f"{name}@{start}", tensor) for name, start, tensor in pieces if len(tensor))
        carried = source.layout.carried(shapes) if world.first else []
        return chain(own, ((f"carried:{key}", source.read_carried(key)) for key in carried))

    def write() -> None:
        files = set(write_files(scratch, f"rank-{world.rank}", tensors()).values())
        checksums.update(_settle(files))
        entries.extend(list_pieces(files))

    def conclude() -> None:
        write_index(scratch, chain.from_iterable(listed for listed, _ in parts))
        manifest = CheckpointManifest(progress=progress, dtypes=source.layout.dtypes, tied=source.layout.tied)
        (scratch / MANIFEST).write_text(manifest.model_dump_json())
        write_checksums(scratch, {file.name: checksum for _, part in parts for file, checksum in part.items()})

    with _published(folder, source, describe, world) as scratch:
        world.together(write)
        parts = world.collect((entries, checksums))
        world.once(conclude)


def export_model(
    weights: Weights, folder: Path, shapes: Shapes, world: Ranks, describe: Describe | None = None, quiet: bool = False
) -> None:
    """Write a Hugging Face folder, with its tensors divided between the ranks. Every rank must call this."""
    files: dict[str, Path] = {}
    checksums: dict[Path, Checksum] = {}

    def write() -> None:
        if not isinstance(weights, Adapted):
            files.update(weights.write_share(scratch, shapes, world.rank, world.size, quiet or not world.first))
            checksums.update(_settle(set(files.values())))
        elif world.first:  # an adapter is one file
            weights.write(scratch, shapes)

    def conclude() -> None:
        keys = {key: file for part, _ in parts for key, file in part.items()}
        names = name_model_files(scratch, keys) if keys else {}
        if describe:
            describe(scratch)
        write_checksums(scratch, {names[file]: checksum for _, part in parts for file, checksum in part.items()})

    with _published(folder, weights, None, world) as scratch:
        world.together(write)
        parts = world.collect((files, checksums))
        world.once(conclude)


def _settle(files: set[Path]) -> dict[Path, Checksum]:
    """Flush and checksum files on the node that wrote them, where they are still cached."""
    flush(files)
    return {file: Checksum.of(file) for file in files}


@contextmanager
def _published(folder: Path, source: Weights, describe: Describe | None, world: Ranks) -> Iterator[Path]:
    """Yield a scratch folder with the source's small files, and rename it to `folder` if the block succeeds."""
    scratch = folder.with_name(f".partial-{folder.name}")

    def begin() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        source.write_descriptions(scratch)
        if describe:
            describe(scratch)

    try:
        world.once(begin)
        yield scratch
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


def step_folder(stage_folder: Path, kind: Literal["checkpoints", "best"], step: int) -> Path:
    """Where a step's checkpoint is stored, or its weights alone if they were the best on validation."""
    return stage_folder / kind / f"step-{step:08}"


def verify_together(folder: Path, world: Ranks, pattern: str = "*") -> None:
    """Verify a folder's checksums, with its files divided between the ranks. Every rank raises `Damaged`."""
    listed = world.once(lambda: [entry for entry in read_checksums(folder).items() if entry[0].match(pattern)])

    def verify_share() -> None:
        for entry in listed[world.rank :: world.size]:
            verify_file(*entry)

    world.together(verify_share)


def newest_sound(stage_folder: Path, world: Ranks) -> Checkpoint | None:
    """The newest checkpoint that passes verification, or None if there is no checkpoint at all.

    Newer ones are renamed to `damaged-step-N`. If none is sound, this raises and renames nothing.
    """
    faults: dict[Path, UserError] = {}
    for folder in reversed(world.once(lambda: checkpoints(stage_folder))):
        try:
            verify_together(folder, world)
            world.once(partial(_check_opens, folder))
            checkpoint = Checkpoint(folder)
            if (best := checkpoint.progress.best) and best.stored:
                world.once(partial(_check_opens, weights := step_folder(stage_folder, "best", best.step)))
                verify_together(weights, world)
        except UserError as fault:
            faults[folder] = fault
            continue
        world.once(partial(_set_aside, faults, folder))
        return checkpoint
    if faults:
        raise Damaged(
            f"{stage_folder.name} has no sound checkpoint: {'; '.join(dict.fromkeys(map(str, faults.values())))}. "
            f"Restore a copy, or delete {stage_folder / 'checkpoints'} to start the stage again"
        )
    return None


def _check_opens(folder: Path) -> None:
    Checkpoint(folder)


def _set_aside(faults: dict[Path, UserError], sound: Path) -> None:
    for folder, fault in faults.items():
        notice(f"warning: {fault}. Falling back to {sound}")
        publish(folder, folder.with_name(f"damaged-{folder.name}"))


def drop_older(stage_folder: Path, keep: int, step: int) -> None:
    """Keep the newest `keep` checkpoints, and the weights that were the best at each of them and at `step`."""
    for older in checkpoints(stage_folder)[:-keep]:
        shutil.rmtree(older)
    bests = sorted((stage_folder / "best").glob("step-*"))
    moments = [*checkpoints(stage_folder), step_folder(stage_folder, "best", step)]
    needed = {max((best for best in bests if best.name <= moment.name), default=None) for moment in moments}
    for best in bests:
        if best not in needed:
            shutil.rmtree(best)
