"""The format of a training checkpoint: safetensors files in which each rank stores the rows that it holds.

    checkpoint.json         the format's version, the loop's progress, and the source's layout
    rank-R-N.safetensors    `<parameter>@<first row>`, `<parameter>:<optimiser slot>@<first row>`, `carried:<key>`
    .checksums              each file's size and CRC-32
    config.json, ...        the small files of a Hugging Face folder

Any rank can read any rows, so a checkpoint loads at another world size, and converts a tensor at a time.
Nothing in it is pickled.
"""

from collections import defaultdict
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from nextstate.errors import UserError, describe_invalid
from nextstate.model.tensor_files import TensorFiles
from nextstate.model.weights import Layout, Weights, read_descriptions, read_json

VERSION = 1
MANIFEST = "checkpoint.json"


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
        self._tensors = TensorFiles(sorted(folder.glob("rank-*.safetensors")))
        self._starts = defaultdict(list)
        for key in self._tensors.shapes:
            if not key.startswith("carried:"):
                name, _, start = key.rpartition("@")
                self._starts[name].append(int(start))

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        first, stop, _ = rows.indices(shape[0])
        pieces = []
        for start in sorted(self._starts[name]):
            key = f"{name}@{start}"
            wanted = slice(max(first - start, 0), min(stop - start, self._tensors.shapes[key][0]))
            if wanted.start < wanted.stop:
                pieces.append(self._tensors.read(key, wanted))
        tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces or [torch.empty(0, *shape[1:])])
        if tensor.shape != (stop - first, *shape[1:]):
            raise UserError(f"{self.folder} lacks part of {name}; a file is missing, or it is another model's")
        return tensor

    def read_carried(self, key: str) -> Tensor:
        return self._tensors.read(f"carried:{key}")

    def descriptions(self) -> dict[str, bytes]:
        return {name: content for name, content in read_descriptions(self.folder).items() if name != MANIFEST}
