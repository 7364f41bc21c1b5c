"""Sizes and CRC-32s of a folder's files, stored in the folder as `.checksums`, so that damage is noticed.

A folder without that file, such as one that release 0.1.0 wrote, passes every check.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nextstate.atomic import write_text
from nextstate.errors import UserError

CHECKSUMS = ".checksums"


class Damaged(UserError):
    """A stored file is missing, or is not what was written."""


class Checksum(BaseModel):
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        size = crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                size, crc = size + len(block), zlib.crc32(block, crc)
        return cls(size=size, crc32=crc)


class _Listing(BaseModel):
    version: Literal[1] = 1
    files: dict[str, Checksum]


def write_checksums(folder: Path, known: Mapping[str, Checksum] | None = None) -> None:
    """List every file directly in `folder`. Those named in `known` are not read."""
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("."))
    listing = _Listing(files={path.name: (known or {}).get(path.name) or Checksum.of(path) for path in files})
    write_text(folder / CHECKSUMS, listing.model_dump_json())


def read_checksums(folder: Path) -> dict[Path, Checksum]:
    try:
        listing = _Listing.model_validate_json((folder / CHECKSUMS).read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise Damaged(f"{folder / CHECKSUMS} is damaged") from None
    return {folder / name: checksum for name, checksum in listing.files.items()}


def verify_file(path: Path, expected: Checksum, contents: bool = True) -> None:
    """Raise `Damaged` unless the file has this size and, if `contents`, this CRC."""
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    if (size := path.stat().st_size) != expected.size:
        raise Damaged(f"{path} is damaged: it has {size:,} bytes, and was written with {expected.size:,}")
    if contents and Checksum.of(path) != expected:
        raise Damaged(f"{path} is damaged: its checksum is wrong")


def verify_folder(folder: Path, contents: bool = True, pattern: str = "*") -> None:
    """Verify the listed files whose names match `pattern`."""
    for path, expected in read_checksums(folder).items():
        if path.match(pattern):
            verify_file(path, expected, contents)
