"""Folders of safetensors files, read and written a piece at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nextstate.errors import UserError

INDEX = "model.safetensors.index.json"
FILE_BYTES = 1 << 29
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class TensorFiles:
    """An index of the tensors in some files. A file is mapped only during a read, to keep resident memory low."""

    def __init__(self, files: Iterable[Path]):
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.offset_keys():
                        header = file.get_slice(key)
                        self.files[key], self.shapes[key] = path, tuple(header.get_shape())
                        self.dtypes[key] = _FLOATS.get(header.get_dtype(), header.get_dtype())
            except (SafetensorError, OSError) as error:
                raise UserError(f"cannot read {path} ({error}); copy or download it again") from error

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key) if rows is None else file.get_slice(key)[rows]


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
    files = write_files(folder, "model", tensors)
    paths = sorted(set(files.values()))
    if len(paths) == 1:
        paths[0].rename(folder / "model.safetensors")
        return
    size = sum(path.stat().st_size for path in paths)
    names = {path: path.rename(path.with_stem(f"{path.stem}-of-{len(paths):05}")).name for path in paths}
    index = {"metadata": {"total_size": size}, "weight_map": {key: names[path] for key, path in files.items()}}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
