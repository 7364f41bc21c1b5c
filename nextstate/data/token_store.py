"""Tokens on disk, as Megatron's indexed dataset: `NAME.bin` holds them end to end, and `NAME.idx` says where.

A loss mask is a second indexed dataset, `NAME.mask.bin` and `NAME.mask.idx`, with one byte for each token.
NumPy maps our own files. megatron-core, an extra, maps users' corpora and interleaves large blends in C++.
"""

import struct
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nextstate.errors import UserError, import_extra

Document = tuple[np.ndarray, np.ndarray]
"""Tokens (int64), and for each whether it is a target (bool)."""

# Magic, version, element type, sequences, documents + 1. Then lengths, byte offsets and each document's first sequence.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


def token_type(vocabulary: int) -> np.dtype:
    return np.dtype(np.uint16 if vocabulary < 65500 else np.int32)  # Megatron's own rule


def write_indexed(prefix: Path, sequences: Sequence[np.ndarray]) -> None:
    """Write each sequence as one document. All must have the same dtype."""
    lengths = np.array([len(sequence) for sequence in sequences], dtype="<i4")
    dtype = sequences[0].dtype
    code = next(code for code, name in _TYPES.items() if name == dtype.name)
    np.concatenate(sequences).tofile(f"{prefix}.bin")
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1))
        lengths.tofile(file)
        ((lengths.cumsum(dtype="<i8") - lengths) * dtype.itemsize).tofile(file)
        np.arange(len(lengths) + 1, dtype="<i8").tofile(file)


class Indexed:
    """Maps an indexed dataset. `[i]` is sequence `i`."""

    def __init__(self, prefix: Path | str):
        try:
            index = np.memmap(f"{prefix}.idx", mode="r")
            magic, version, code, count, _ = _HEADER.unpack_from(index.data)
            if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
                raise ValueError("it is not a Megatron index of tokens")
            self.lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
            self._offsets = np.frombuffer(index, "<i8", count, _HEADER.size + self.lengths.nbytes)
            self._data, self._dtype = np.memmap(f"{prefix}.bin", mode="r"), np.dtype(_TYPES[code])
            self[count - 1]  # fails if the tokens were cut short
        except (OSError, ValueError, IndexError, struct.error) as error:
            raise UserError(f"cannot read {prefix}.idx and .bin: {error}") from error

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.frombuffer(self._data, self._dtype, self.lengths[index], self._offsets[index])


def _datasets(module: str) -> ModuleType:
    with warnings.catch_warnings(action="ignore"):  # about optimisers that want Transformer Engine
        return import_extra(f"megatron.core.datasets.{module}", "megatron")


def megatron_interleave(sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """megatron-core's implementation of `blend.interleave_reference`."""
    corpora, counts = np.empty(sum(sizes), np.int16), np.empty(sum(sizes), np.int64)
    _datasets("helpers").build_exhaustive_blending_indices(corpora, counts, np.array(sizes, np.int64), len(sizes))
    return corpora, counts


def _open(prefix: Path) -> Any:
    Indexed(prefix)  # says what is wrong with a damaged pair, where Megatron would assert
    return _datasets("indexed_dataset").IndexedDataset(str(prefix))


def windows(prefix: Path, max_tokens: int) -> np.ndarray:
    """Documents in pieces of at most `max_tokens`, as rows of (first sequence, offset, length). Reads no token."""
    dataset = _open(prefix)
    bounds = dataset.document_indices
    lengths = np.diff(np.concatenate([[0], dataset.sequence_lengths.cumsum(dtype=np.int64)])[bounds])
    pieces = -(-lengths // max_tokens)
    document = np.repeat(np.arange(len(lengths)), pieces)
    offsets = (np.arange(len(document)) - (pieces.cumsum() - pieces)[document]) * max_tokens
    rows = np.stack([bounds[document], offsets, np.minimum(max_tokens, lengths[document] - offsets)], axis=1)
    return rows[rows[:, 2] > 1]  # a window of one token has no target


class MegatronCorpus:
    """A user's `.bin` and `.idx`, read in place. Every token except a window's first is a target."""

    def __init__(self, prefix: Path, windows_file: Path, tokens: int, vocabulary: int):
        self._prefix, self._vocabulary, self.tokens = prefix, vocabulary, tokens
        self._windows = np.load(windows_file, mmap_mode="r")

    @cached_property
    def _dataset(self) -> Any:
        return _open(self._prefix)

    def __len__(self) -> int:
        return len(self._windows)

    def length(self, index: int) -> int:
        return int(self._windows[index, 2])

    def __getitem__(self, index: int) -> Document:
        # A document's sequences lie end to end, so a window may run on from its first one.
        tokens = self._dataset.get(*self._windows[index].tolist()).astype(np.int64)
        if tokens.min() < 0 or tokens.max() >= self._vocabulary:
            raise UserError(
                f"{self._prefix}.bin holds tokens from {tokens.min()} to {tokens.max()}, but the tokenizer has "
                f"{self._vocabulary:,}. Tokenise that corpus with the model's tokenizer"
            )
        return tokens, np.arange(len(tokens)) > 0
