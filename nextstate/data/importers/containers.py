"""Stream the records of JSON, JSON Lines, CSV, Parquet and other files, each with its place in the file."""

import csv
import io
import json
import lzma
import re
import zlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from nextstate.data.importers.binary import arrow_records, eval_records, zstd
from nextstate.data.importers.records import MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE, BadRecord, check_depth, parse
from nextstate.data.trajectory import open_bytes

Place = int | str
"""A line number, or the rest of a location after the file's name."""
Record = tuple[Place, Any]
"""A broken record's value is the `BadRecord` that describes it, so that reading can go on."""

LINE_SUFFIXES = (".jsonl", ".ndjson", ".cast")
LOG_SUFFIXES = (*LINE_SUFFIXES, ".json", ".traj", ".csv", ".tsv", ".parquet", ".arrow", ".eval")
COMPRESSED = (".gz", ".xz", ".zst")
_CHUNK = 1 << 20
_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"
_NOT_UTF8 = "this is not UTF-8 text; save the file as UTF-8"
_ZIP = b"PK\x03\x04"
_BINARY = {
    b"\x1f\x8b": "this is a gzip file; add .gz to its name",
    b"\xfd7zXZ": "this is an xz file; add .xz to its name",
    b"\x28\xb5\x2f\xfd": "this is a Zstandard file; add .zst to its name",
    b"PAR1": "this is a Parquet file; end its name with .parquet",
    b"SQLite format": "this is an SQLite database; export its rows as JSON Lines or CSV",
}
_EVENT_FILE = re.compile(r"events/(event_.*|\d+)\.json|states/(state_.*\.json|screen_.*)")
_NOT_SPACE = re.compile(r"\S")


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()


def read_records(
    path: Path,
    is_header: Callable[[list[str]], bool],
    start: int = 0,
    end: int | None = None,
    ignored: Counter[str] | None = None,
) -> Generator[Record, None, None]:
    """Stream a file's records. With a byte range it must be JSON Lines, and line numbers start at the range.

    `ignored` counts what the file holds besides records, such as a title above a table.
    """
    place: Place = 0
    ignored = Counter() if ignored is None else ignored
    damaged: type[Exception] = zstd().ZstdError if path.suffix == ".zst" else OSError
    try:
        if path.is_dir():
            for file in event_files(path):
                for line, value in read_records(file, is_header):
                    yield f"/{file.relative_to(path)}:{line}", value
            return
        suffix = suffix_of(path)
        with _open(path) as file_bytes:
            opening = file_bytes.read(16)
            file_bytes.seek(0)
            records: Iterator[Record]
            if suffix in (".parquet", ".arrow"):
                records = arrow_records(file_bytes, suffix)
            elif suffix == ".eval" or opening.startswith(_ZIP):
                records = eval_records(file_bytes, ignored)
            elif fault := next((fault for magic, fault in _BINARY.items() if opening.startswith(magic)), ""):
                records = iter([(1, BadRecord(fault))])
            elif suffix in (".csv", ".tsv"):
                records = _csv(_text(file_bytes), is_header, ignored)
            elif end is not None or holds_lines(path):
                records = _json_lines(file_bytes, start, end, comments=suffix == ".cast")
            else:
                records = _json_document(_text(file_bytes))
            for place, value in records:
                yield place, value
    except (OSError, EOFError, lzma.LZMAError, zlib.error, damaged) as error:
        reason = getattr(error, "strerror", None) or error
        yield place + 1 if isinstance(place, int) else place, BadRecord(f"cannot read on from here: {reason}")


def _open(path: Path) -> IO[bytes]:
    return zstd().open(path) if path.suffix == ".zst" else open_bytes(path)


def is_event_file(path: Path) -> bool:
    """DroidBot and OpenHands save a run as one file an event. The folder above is then read as one log."""
    return _EVENT_FILE.fullmatch(f"{path.parent.name}/{path.name}") is not None


def event_files(folder: Path) -> list[Path]:
    files = filter(is_event_file, chain(folder.glob("states/*.json"), folder.glob("events/*.json")))
    return sorted(files, key=lambda file: (file.parent.name, len(file.name) if file.stem.isdigit() else 0, file.name))


def holds_lines(path: Path) -> bool:
    """Whether a file has one JSON value a line. Suffixes are unreliable, so its first lines decide."""
    with _open(path) as file:
        head = file.read(_CHUNK).removeprefix(BOM_UTF8).lstrip()
    opening, _, rest = head.partition(b"\n")
    if suffix_of(path) in LINE_SUFFIXES:
        return opening.strip() not in (b"[", b"{")
    return opening[:1] + opening.rstrip()[-1:] + rest.lstrip()[:1] in (b"{}{", b"{}[", b"[][")


def lines_before(path: Path, start: int) -> int:
    """How many lines precede the first one of a byte range. Only an error message needs to know."""
    if not start:
        return 0
    with path.open("rb") as file:
        return 1 + sum(file.read(min(_CHUNK, start - 1 - at)).count(b"\n") for at in range(0, start - 1, _CHUNK))


def _text(file: IO[bytes]) -> IO[str]:
    # Escaping bad bytes, not raising, lets `_first_bad_byte` name their line.
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline="")


def _first_bad_byte(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _invalid(error: ValueError | RecursionError) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord(TOO_DEEP)
    if isinstance(error, UnicodeError):
        return BadRecord(_NOT_UTF8)
    if isinstance(error, json.JSONDecodeError):
        return BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    return BadRecord(f"not valid JSON: {error}")


def _finish_line(file: IO[bytes]) -> None:
    while (rest := file.readline(_CHUNK)) and not rest.endswith(b"\n"):
        pass


def _json_lines(raw: Any, start: int, end: int | None, comments: bool) -> Iterator[Record]:
    file = io.BufferedReader(raw, _CHUNK)
    if start:
        file.seek(start - 1)
        _finish_line(file)
    number, position = 0, file.tell()
    while (end is None or position < end) and (line := file.readline(MAX_RECORD_BYTES + 1)):
        number, position = number + 1, position + len(line)
        if len(line) > MAX_RECORD_BYTES:
            yield number, BadRecord(TOO_LARGE)
            if not line.endswith(b"\n"):
                _finish_line(file)
                position = file.tell()
            continue
        line = line.removeprefix(BOM_UTF8).rstrip()
        if line and not (comments and line.startswith(b"#")):
            try:
                value = parse(line)
            except (ValueError, RecursionError) as error:
                value = _invalid(error)
            except BadRecord as error:
                value = error
            yield number, value


class _Window:
    """A sliding buffer over a JSON document, which lets `json` decode a long array one item at a time.

    ijson is not used because it rejects the NaN that Python writes, and reports no line numbers.
    """

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _grow(self) -> bool:
        held = len(self.text) - self.at
        if not (more := self.file.read(max(_CHUNK, min(3 * held, MAX_RECORD_BYTES + 1 - held)))):
            return False
        self.text, self.at = self.text[self.at :] + more, 0
        if (bad := _first_bad_byte(more)) is not None:
            self._move(held + bad)
            raise BadRecord(_NOT_UTF8)
        return True

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self._move(len(self.text))
            if not self._grow():
                return ""
        self._move(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        taken = self.peek() == character
        self.at += taken
        return taken

    def record(self) -> Record:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_RECORD_BYTES:
                    raise BadRecord(TOO_LARGE) from None
                if not (cut_short and self._grow()):
                    self._move(error.pos)
                    raise _invalid(error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(error) from None
            else:
                check_depth(value)
                self._move(end)
                return line, value


def _json_document(file: IO[str]) -> Iterator[Record]:
    """The items of a top-level array, or one value after another."""
    window = _Window(file)
    try:
        if not window.take("["):
            while window.peek():
                yield window.record()
            return
        while not window.take("]"):
            yield window.record()
            if not window.take(",") and window.peek() != "]":
                raise BadRecord("not valid JSON: expected `,` or `]`")
        if window.peek():
            raise BadRecord("not valid JSON: text follows the closing `]`")
    except BadRecord as error:
        yield window.line, BadRecord(f"{error} (nothing after this can be read)")


def _csv_lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_RECORD_BYTES + 1):
        if len(line) > MAX_RECORD_BYTES:
            raise BadRecord(TOO_LARGE)
        if _first_bad_byte(line) is not None:
            raise BadRecord(_NOT_UTF8)
        yield line


def _find_header(head: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str, bool] | None:
    """Find the header, which may be below a title. Returns its index, its delimiter and whether spaces follow that."""
    for index, line in enumerate(head):
        for delimiter in _DELIMITERS:
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                return index, delimiter, line.count(f"{delimiter} ") == line.count(delimiter) > 0
    return None


def _csv(file: IO[str], is_header: Callable[[list[str]], bool], ignored: Counter[str]) -> Iterator[Record]:
    """Read every cell as text, so `007` and `NA` are kept. Without a known header, yield only the headings."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines, line = _csv_lines(file), 0
    head: list[str] = []
    try:
        head.extend(islice(lines, _HEADER_SEARCH_LINES))
        if (found := _find_header(head, is_header)) is None:
            if head:
                yield 1, dict.fromkeys(head[0].strip().split(max(_DELIMITERS, key=head[0].count)))
            return
        skipped, delimiter, padded = found
        rows = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
        line = skipped + 1
        ignored.update("lines above a table's header" for text in head[:skipped] if text.strip())
        header = next(rows)
        names = Counter(name.strip().casefold() for name in header)
        if twice := [name for name, count in names.items() if name and count > 1]:
            raise BadRecord(f"two columns are named `{twice[0]}`; rename one")
        line += 1
        for row in rows:
            if row == header:
                ignored["repeated headers"] += 1
            elif any(map(str.strip, row)):
                if len(row) == len(header):
                    yield line, dict(zip(header, row, strict=True))
                else:
                    advice = f"quote cells that hold `{delimiter}` or a line break"
                    yield line, BadRecord(f"the header has {len(header)} cells and this row {len(row)}; {advice}")
            line = skipped + rows.line_num + 1
    except (csv.Error, BadRecord) as error:
        reason = f"not valid CSV: {error}" if isinstance(error, csv.Error) else error
        yield line or len(head) + 1, BadRecord(f"{reason} (nothing after this can be read)")
