"""Outputs that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from nextstate.errors import UserError


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write a file or folder at, and move it to `path` if the block succeeds.

    The scratch path keeps the suffix, so writers that choose a format by name choose the same one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield scratch
        publish(scratch, path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def flush(files: Iterable[Path]) -> None:
    """Wait until they are on disk. On a shared file system, only the node that wrote a file can see to that."""
    for file in files:
        with file.open("rb") as handle:
            os.fsync(handle.fileno())


def publish(scratch: Path, path: Path) -> None:
    """Flush a finished file or folder to disk and rename it to `path`, replacing what is there."""
    flush(file for file in (scratch.rglob("*") if scratch.is_dir() else [scratch]) if file.is_file())
    if scratch.is_dir() and path.is_dir():
        # A rename cannot replace a folder that holds files.
        old = path.rename(path.with_name(f".replaced-{os.getpid()}-{path.name}"))
        scratch.rename(path)
        shutil.rmtree(old)
    else:
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def lock_folder(folder: Path) -> AbstractContextManager[object]:
    """Lock `folder` against other runs until the result is exited, or this process ends."""
    from filelock import FileLock, Timeout  # slow to import, and most commands take no lock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another run is writing to {folder}; wait for it, or give another --out") from None


def check_not_an_input(out: Path, inputs: Iterable[str | Path]) -> None:
    if out.resolve() in [Path(name).resolve() for name in inputs]:
        raise UserError(f"--out {out} is also an input. Write to another file")
