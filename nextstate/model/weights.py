"""Sources of weights (a Hugging Face folder, or a random initialisation), and writing them to a Hugging Face folder.

Text tensors stand under `model.language_model.` in the released checkpoints and under `model.` in others. Experts are
fused (`gate_up_proj`) or stored one by one. Vision and multi-token-prediction tensors may lie beside them. A model is
written back with the keys and dtypes that it came with, and with those other tensors carried through, so whatever
loaded the source loads the result.
"""

import json
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nextstate.errors import UserError
from nextstate.model import tensor_files
from nextstate.model.config import ModelConfig
from nextstate.model.copying import CopyingCircuit
from nextstate.model.tensor_files import INDEX, TensorFiles, name_model_files, write_files
from nextstate.progress import progress

Shapes = dict[str, tuple[int, ...]]

_NESTED = "model.language_model."
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_DESCRIPTIONS = (".json", ".jinja", ".txt", ".model")


class Layout:
    def __init__(self, dtypes: dict[str, str], tied: bool = False):
        """`dtypes` names every stored tensor. If it is empty, parameters keep their names and dtypes."""
        self.dtypes, self.tied = dtypes, tied
        self._nested = any(key.startswith(_NESTED) for key in dtypes)
        # Of two tied tensors, a source may have kept either.
        self._head_only = "lm_head.weight" in dtypes and not any(key.endswith("embed_tokens.weight") for key in dtypes)

    def keys(self, name: str, rows: int) -> str | list[list[str]]:
        """A parameter's key or, where experts are stored one by one, the keys of each expert."""
        if name in self.dtypes or not self.dtypes:
            return name
        if self.tied and name.endswith("embed_tokens.weight") and self._head_only:
            return "lm_head.weight"
        if (bare := name.partition(".")[2]) in self.dtypes:  # the backbone was saved alone, with no prefix
            return bare
        key = re.sub(r"^model\.", _NESTED, name) if self._nested else name
        if key not in self.dtypes and (fused := _FUSED.fullmatch(key)):
            return [
                [f"{fused[1]}.{expert}.{part}_proj.weight" for part in fused[2].split("_")] for expert in range(rows)
            ]
        return key

    def pieces(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        keys = self.keys(name, len(tensor))
        if isinstance(keys, str):
            yield keys, self._cast(keys, tensor)
            # A source may store its tied head as well. Carried through, that copy would keep the untrained weights.
            if self.tied and keys.endswith("embed_tokens.weight") and "lm_head.weight" in self.dtypes:
                yield "lm_head.weight", self._cast("lm_head.weight", tensor).clone()
            return
        for parts, expert in zip(keys, tensor, strict=True):
            for key, piece in zip(parts, expert.chunk(len(parts)), strict=True):
                yield key, self._cast(key, piece).clone()

    def carried(self, shapes: Shapes) -> list[str]:
        """The stored tensors that belong to none of these parameters."""
        used = {
            key for name, shape in shapes.items() for key, _ in self.pieces(name, torch.empty(shape, device="meta"))
        }
        return [key for key in self.dtypes if key not in used]

    def _cast(self, key: str, tensor: Tensor) -> Tensor:
        return tensor.to(getattr(torch, self.dtypes[key])) if key in self.dtypes else tensor


class Weights(ABC):
    config: dict[str, Any]
    layout = Layout({})

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        """Read these rows of a parameter, without reading the rest."""

    def read_carried(self, key: str) -> Tensor:
        raise KeyError(key)

    def buffer(self, name: str) -> Tensor | None:
        """A stored tensor that the model holds but does not train. Our layers have none."""
        return self.read_carried(name) if name in self.layout.dtypes else None

    def descriptions(self) -> dict[str, bytes]:
        """The small files of a model folder, by name: its config, tokenizer and so on."""
        return {"config.json": json.dumps(self.config, indent=2).encode()}

    def write(self, folder: Path, shapes: Shapes, quiet: bool = False) -> None:
        """Write a Hugging Face folder, a tensor at a time."""
        self.write_descriptions(folder)
        name_model_files(folder, self.write_share(folder, shapes, 0, 1, quiet))

    def write_share(self, folder: Path, shapes: Shapes, rank: int, ranks: int, quiet: bool) -> dict[str, Path]:
        """Write one rank's run of the tensors, and return each key's file. `name_model_files` completes the folder.

        No more ranks write than there are files to fill. They are evenly spaced, to spread the work over the nodes.
        """
        sizes = list(map(math.prod, shapes.values()))
        total, starts = sum(sizes), accumulate(sizes[:-1], initial=0)
        writers = max(1, min(ranks, 4 * total // tensor_files.FILE_BYTES))
        owners = (start * writers // total * ranks // writers for start in starts)
        own = {name: shapes[name] for name, owner in zip(shapes, owners, strict=True) if owner == rank}
        carried = [] if rank else self.layout.carried(shapes)
        return write_files(folder, f"part-{rank:05}", self._stored(own, carried, quiet))

    def write_descriptions(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.descriptions().items():
            (folder / name).write_bytes(content)

    def _stored(self, shapes: Shapes, carried: list[str], quiet: bool) -> Iterable[tuple[str, Tensor]]:
        with nullcontext(lambda: None) if quiet else progress("writing weights", len(shapes)) as advance:
            for name, shape in shapes.items():
                yield from self.layout.pieces(name, self.read(name, shape))
                advance()
        for key in carried:
            yield key, self.read_carried(key)


def read_descriptions(folder: Path) -> dict[str, bytes]:
    files = (path for path in sorted(folder.iterdir()) if path.suffix in _DESCRIPTIONS)
    return {path.name: path.read_bytes() for path in files if not path.name.endswith(".index.json")}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


class Pretrained(Weights):
    """The weights in a Hugging Face folder of a model that runs on our layers."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.config = read_json(folder / "config.json")
        indexed = (folder / INDEX).exists()
        names = sorted(set(read_json(folder / INDEX)["weight_map"].values())) if indexed else ["model.safetensors"]
        if not indexed and not (folder / names[0]).exists():
            raise UserError(
                f"{folder} has no model.safetensors. Weights load from safetensors only: convert them first"
            )
        self._tensors = TensorFiles(folder / name for name in names)
        tied = self.config.get("tie_word_embeddings", self.config.get("text_config", {}).get("tie_word_embeddings"))
        self.layout = Layout(self._tensors.dtypes, bool(tied))

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        keys = self.layout.keys(name, shape[0])
        if isinstance(keys, str):
            return self._read(keys, shape, rows)
        part = (shape[1] // len(keys[0]), shape[2])
        experts = [torch.cat([self._read(key, part) for key in expert]) for expert in keys[rows]]
        return torch.stack(experts) if experts else torch.empty(0, *shape[1:])

    def read_carried(self, key: str) -> Tensor:
        return self._tensors.read(key)

    def descriptions(self) -> dict[str, bytes]:
        return read_descriptions(self.folder)

    def _read(self, key: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        # Fatal, because a parameter left at a random start would go unnoticed.
        if key not in self._tensors.shapes:
            raise UserError(f"{self.folder} has no tensor {key}; is the checkpoint complete?")
        if (found := self._tensors.shapes[key]) != shape:
            raise UserError(f"{self.folder}: {key} has shape {list(found)}, but config.json implies {list(shape)}")
        return self._tensors.read(key, rows)


class Initial(Weights):
    """Random initial weights. They depend on the seed alone, not on how the model is sharded."""

    def __init__(self, config: ModelConfig, seed: int, end_token: int | None = None, copying: bool = False):
        self._circuit = CopyingCircuit(config) if copying else None
        self.config = config.to_hugging_face() | {"eos_token_id": end_token}
        self._deviation, self._seed = config.initializer_range, seed

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        if self._circuit and name == "lm_head.weight":
            name = "model.embed_tokens.weight"
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        tensor = torch.empty(shape)
        if name.endswith("linear_attn.norm.weight"):
            tensor.fill_(1)
        elif name.endswith("norm.weight"):
            tensor.zero_()
        elif name.endswith("A_log"):
            tensor.uniform_(1, 16, generator=generator).log_()
        elif name.endswith("dt_bias"):
            # With A above, heads start with memories from a few tokens to a thousand. This inverts the softplus.
            tensor.uniform_(math.log(1e-3), math.log(1e-1), generator=generator).exp_().expm1_().log_()
        elif name.endswith("conv1d.weight"):
            tensor.uniform_(-(shape[-1] ** -0.5), shape[-1] ** -0.5, generator=generator)
        else:
            tensor.normal_(0, self._deviation, generator=generator)
        if self._circuit:
            self._circuit.write(name, tensor)
        return tensor[rows]
