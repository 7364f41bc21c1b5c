"""Folders of safetensors files, read and written a piece at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nextstate.errors import UserError

INDEX = "model.safetensors.index.json"
FILE_BYTES = 1 << 29
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def _open(path: Path) -> Any:
    return safe_open(path, "pt")


_opener: ContextVar[Callable[[Path], Any]] = ContextVar("opener", default=_open)


@contextmanager
def reading_in_order() -> Iterator[None]:
    """Keep the last two files open inside the block, as opening one is slow on a shared file system.

    Elsewhere a file is mapped only during a read, to keep resident memory low.
    """
    token = _opener.set(lru_cache(2)(_open))
    try:
        yield
    finally:
        _opener.reset(token)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        yield _opener.get()(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"cannot read {path} ({error}); copy or download it again") from error


def read_tensor(path: Path, key: str, rows: slice | None = None) -> Tensor:
    with _reading(path) as file:
        return file.get_tensor(key) if rows is None else file.get_slice(key)[rows]


class TensorFiles:
    """An index of the tensors in some files, read from their headers."""

    def __init__(self, files: Iterable[Path]):
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in files:
            with _reading(path) as file:
                for key in file.offset_keys():
                    header = file.get_slice(key)
                    self.files[key], self.shapes[key] = path, tuple(header.get_shape())
                    self.dtypes[key] = _FLOATS.get(header.get_dtype(), header.get_dtype())

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        return read_tensor(self.files[key], key, rows)


def write_files(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Path]:
    """Write `<stem>-<n>.safetensors`, holding one file's worth of tensors at a time. Returns each key's file."""
    files: dict[str, Path] = {}
    held: dict[str, Tensor] = {}

    def flush() -> None:
        path = folder / f"{stem}-{len(set(files.values())) + 1:05}.safetensors"
        try:
            save_file(held, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        files.update(dict.fromkeys(held, path))
        held.clear()

    size = 0
    for key, tensor in tensors:
        held[key] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
        del tensor
        if size >= FILE_BYTES:
            flush()
            size = 0
    if held:
        flush()
    return files


def write_model_files(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write weights under the file names that transformers looks for."""
    name_model_files(folder, write_files(folder, "model", tensors))


def name_model_files(folder: Path, files: dict[str, Path]) -> dict[Path, str]:
    """Given each key's file, rename the files as transformers expects and index them. Returns their new names."""
    paths = sorted(set(files.values()))
    if len(paths) == 1:
        return {paths[0]: paths[0].rename(folder / "model.safetensors").name}
    size = sum(path.stat().st_size for path in paths)
    names = {
        path: path.rename(path.with_stem(f"model-{number:05}-of-{len(paths):05}")).name
        for number, path in enumerate(paths, 1)
    }
    index = {"metadata": {"total_size": size}, "weight_map": {key: names[path] for key, path in files.items()}}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    return names
