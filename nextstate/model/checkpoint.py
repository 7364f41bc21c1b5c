"""The format of a training checkpoint: safetensors files in which each rank stores the rows that it holds.

    checkpoint.json         the format's version, the loop's progress, and the source's layout
    rank-R-N.safetensors    `<parameter>@<first row>`, `<parameter>:<optimiser slot>@<first row>`, `carried:<key>`
    pieces.safetensors      for each of those names, which file holds which rows
    .checksums              each file's size and CRC-32
    config.json, ...        the small files of a Hugging Face folder

Any rank can read any rows, so a checkpoint loads at another world size, and converts a tensor at a time.
With the index, a rank opens only the files that hold its rows. Without it, as in release 0.1.0's checkpoints, every
file's header is read. Nothing in it is pickled.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from nextstate.errors import UserError, describe_invalid
from nextstate.model.tensor_files import TensorFiles, read_tensor
from nextstate.model.weights import Layout, Weights, read_descriptions, read_json

VERSION = 1
MANIFEST, PIECES = "checkpoint.json", "pieces.safetensors"
Entry = tuple[str, int, int, int, int]
"""Where a piece lies: its tensor's name, its first row, its number of rows, and the R and N of its file."""


class Selection(BaseModel):
    """The best weights on validation so far, and the state of early stopping."""

    step: int
    """0 is the model that the stage started from."""
    merit: tuple[float, ...]
    """That step's validation figures, arranged so that the greater tuple is the better."""
    stored: bool = False
    """Whether its weights are in `best/`. Those of the start and of the last step are stored elsewhere already."""
    floor: float | None = None
    """The start's generated score, if it was measured. No step that scores less can become the best."""
    peak: tuple[float, ...] = ()
    """The greatest merit after step 0."""
    stale: int = 0
    """Validations since the peak."""


class Progress(BaseModel):
    """The loop's state for resuming. Random numbers derive from the seed and the step, so none is stored."""

    step: int = 0
    position: int = 0
    backlog: dict[str, Any] | None = None
    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    expert_load: list[list[float]] | None = None
    best: Selection | None = None


class CheckpointManifest(BaseModel):
    version: int = VERSION
    progress: Progress
    dtypes: dict[str, str]
    tied: bool


def list_pieces(files: Iterable[Path]) -> list[Entry]:
    """Read these files' headers."""
    tensors, entries = TensorFiles(files), []
    for key, shape in tensors.shapes.items():
        _, rank, number = tensors.files[key].stem.split("-")
        name, _, start = (key, "", "0") if key.startswith("carried:") else key.rpartition("@")
        entries.append((name, int(start), shape[0] if shape else 1, int(rank), int(number)))
    return entries


def _tables(entries: Iterable[Entry]) -> dict[str, np.ndarray]:
    """For each name, [pieces, 4] in the order of the rows."""
    pieces = defaultdict(list)
    for entry in entries:
        pieces[entry[0]].append(entry[1:])
    return {name: np.array(sorted(rows), np.int32) for name, rows in pieces.items()}


def write_index(folder: Path, entries: Iterable[Entry]) -> None:
    (folder / PIECES).write_bytes(safetensors.numpy.save(_tables(entries)))


def _read_index(folder: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load((folder / PIECES).read_bytes())
    except FileNotFoundError:
        return _tables(list_pieces(sorted(folder.glob("rank-*.safetensors"))))
    except SafetensorError as error:
        raise UserError(f"{folder / PIECES} is damaged ({error}). The checkpoint opens without it") from None


class Checkpoint(Weights):
    def __init__(self, folder: Path):
        self.folder = folder
        stored = read_json(folder / MANIFEST)
        if stored.get("version") != VERSION:
            raise UserError(f"{folder} has checkpoint format {stored.get('version')}, not {VERSION}; upgrade nextstate")
        try:
            manifest = CheckpointManifest.model_validate(stored)
        except ValidationError as error:
            raise UserError(f"{folder / MANIFEST} is damaged: {describe_invalid(error)}") from None
        self.progress, self.layout = manifest.progress, Layout(manifest.dtypes, manifest.tied)
        self.config = read_json(folder / "config.json")
        self._index = _read_index(folder)

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        first, stop, _ = rows.indices(shape[0])
        table = self._index.get(name, np.empty((0, 4), np.int32))
        counts = np.minimum(table[:, 0] + table[:, 1], stop) - np.maximum(table[:, 0], first)
        lacking = UserError(f"{self.folder} lacks part of {name}; a file is missing, or it is another model's")
        if counts.clip(0).sum() != stop - first:
            raise lacking
        tensor = torch.empty(0, *shape[1:])
        for start, count, rank, number in table[counts > 0].tolist():
            wanted = slice(max(first - start, 0), min(stop - start, count))
            piece = read_tensor(self._file(rank, number), f"{name}@{start}", wanted)
            if piece.shape[1:] != shape[1:]:
                raise lacking
            if len(piece) == stop - first:
                return piece
            # Pieces are copied in one by one, so that the tensor is never held twice.
            tensor = tensor if len(tensor) else piece.new_empty(stop - first, *shape[1:])
            tensor[max(start - first, 0) :][: len(piece)] = piece
        return tensor

    def read_carried(self, key: str) -> Tensor:
        return read_tensor(self._file(*self._index[f"carried:{key}"][0, 2:]), f"carried:{key}")

    def _file(self, rank: int, number: int) -> Path:
        return self.folder / f"rank-{rank}-{number:05}.safetensors"

    def descriptions(self) -> dict[str, bytes]:
        return {name: content for name, content in read_descriptions(self.folder).items() if name != MANIFEST}
