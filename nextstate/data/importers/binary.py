"""Stream the records of binary files: Parquet, Arrow, and Inspect's `.eval` archives.

All three are compressed, so a small file can hold a huge record. Sizes are checked before anything is expanded.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import IO, Any

from nextstate.data.importers.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, parse

_BATCH_ROWS = 64
_BATCH_BYTES = 16 << 20
_SMALL_FILE = 1 << 20
_IMPLAUSIBLE_RATIO = 1000


def zstd() -> ModuleType:
    """Zstandard, which is in the standard library from Python 3.14."""
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def eval_records(file: IO[bytes], ignored: Counter[str]) -> Iterator[tuple[str, Any]]:
    """The header and the samples of an Inspect log, which is a zip archive with one JSON file for each."""
    zipfile = import_module("zipfile" if sys.version_info >= (3, 14) else "backports.zstd.zipfile")
    name = ""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename: member for member in archive.infolist()}  # a retried sample is written again
            if not (header := next((key for key in ("header.json", "_journal/start.json") if key in members), "")):
                raise BadRecord("this is a zip archive; unpack it and name the folder, or save its table as CSV")
            for name, member in members.items():
                if name != header and not (name.startswith("samples/") and name.endswith(".json")):
                    ignored["archive members that are no samples"] += 1
                elif member.file_size > MAX_RECORD_BYTES:
                    yield f": {name}", BadRecord(TOO_LARGE)
                else:
                    yield f": {name}", parse(archive.read(member))
    except BadRecord as error:
        yield name and f": {name}", error
    except (zipfile.BadZipFile, zstd().ZstdError, zlib.error, ValueError, RuntimeError) as error:
        yield name and f": {name}", BadRecord(f"not a valid Inspect log: {error}")


def _plain(value: Any) -> Any:
    """An Arrow value as JSON would give it. A struct has the keys of all rows, so its nulls are removed."""
    if type(value) is dict:
        return {key: item if type(item) is str else _plain(item) for key, item in value.items() if item is not None}
    if type(value) is list:
        if value and type(value[0]) is tuple:  # a map
            return {str(key): _plain(item) for key, item in value}
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _expanded_bytes(array: Any) -> int:
    """The size of an Arrow array once every repeated string is a copy of its own."""
    import pyarrow

    if pyarrow.types.is_dictionary(array.type):
        import pyarrow.compute

        if array.type.value_type not in (pyarrow.string(), pyarrow.binary(), pyarrow.large_string()):
            return array.nbytes
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if pyarrow.types.is_struct(array.type):
        return sum(map(_expanded_bytes, array.flatten()))
    if pyarrow.types.is_list(array.type) or pyarrow.types.is_large_list(array.type):
        return _expanded_bytes(values := array.flatten()) + 8 * len(values)
    return array.nbytes


def _parquet_batches(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(file)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [[group.column(index) for index in range(group.num_columns)] for group in groups]
    # Parquet stores a repeated string once. In a small file it is kept so, until its row's size has been checked.
    is_small = sum(chunk.total_compressed_size for own in chunks for chunk in own) <= _SMALL_FILE
    shared = [chunk.path_in_schema for own in chunks[:1] for chunk in own] if is_small else None
    reader = pyarrow.parquet.ParquetFile(
        file, metadata=metadata, read_dictionary=shared, buffer_size=_SMALL_FILE, pre_buffer=False
    )
    for index, (group, own) in enumerate(zip(groups, chunks, strict=True)):
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in own)
        stored, largest = sum(chunk.total_compressed_size for chunk in own), max(c.total_uncompressed_size for c in own)
        row_bytes = size // max(group.num_rows, 1)
        if row_bytes > MAX_RECORD_BYTES:
            raise BadRecord(TOO_LARGE)
        if largest > max(MAX_RECORD_BYTES, _IMPLAUSIBLE_RATIO * stored):
            raise BadRecord(f"{stored:,} bytes of Parquet expand to {size:,}; write it in smaller row groups")
        yield from reader.iter_batches(max(1, min(_BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1))), [index])


def arrow_records(file: IO[bytes], suffix: str) -> Iterator[tuple[str, Any]]:
    import pyarrow  # slow to import; `datasets` is slower still, and casts every row to one schema

    number = 0
    try:
        for batch in _parquet_batches(file) if suffix == ".parquet" else pyarrow.ipc.open_stream(file):
            is_light = sum(map(_expanded_bytes, batch.columns)) <= _BATCH_BYTES
            for rows in [batch] if is_light else (batch.slice(index, 1) for index in range(len(batch))):
                if not is_light and sum(map(_expanded_bytes, rows.columns)) > MAX_RECORD_BYTES:
                    number += 1
                    yield f": row {number}", BadRecord(TOO_LARGE)
                    continue
                for row in rows.to_pylist():
                    number += 1
                    yield f": row {number}", {column: _plain(value) for column, value in row.items()}
    except BadRecord as error:
        yield f": row {number + 1}", error
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        yield f": row {number + 1}", BadRecord(f"not valid {suffix[1:].title()}: {error}")
