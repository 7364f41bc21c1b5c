"""The entry points of importing: find the files that a name stands for, read them, and write a trajectory file.

`resolve` turns a name into sources, `split` cuts a source into parts for parallel workers, and `read` streams one
source's trajectories. `import_sources` does all of it on every core.
"""

import glob
import io
import multiprocessing
import re
import shutil
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nextstate.atomic import atomic_path
from nextstate.data.importers import containers
from nextstate.data.importers.format import ImportOptions
from nextstate.data.importers.formats.table import has_columns
from nextstate.data.importers.messages import MESSAGE_KEYS
from nextstate.data.importers.reader import Reader
from nextstate.data.importers.records import BadRecord
from nextstate.data.importers.tally import Tally
from nextstate.data.trajectory import Trajectory, open_bytes
from nextstate.errors import UserError
from nextstate.machine import cores
from nextstate.progress import Advance, progress

__all__ = ["ImportOptions", "Source", "Tally", "batched", "import_sources", "read", "resolve", "split"]

PART_BYTES = 32 << 20
IMPORT_REVISION = 2
"""Raise it when a log gives other trajectories than before, so that cached readings are not mixed with new ones."""
_SHIPPED = Path(__file__).parents[1] / "corpora"


@dataclass(frozen=True)
class Source:
    """A file, a folder of one file an event, or the lines of a file that begin in the bytes from `start` to `end`."""

    path: Path
    size: int
    """Bytes on disk that this source covers."""
    stamp: str
    in_folder: bool = False
    """Whether it was found in a folder or by a glob. If such a file is not a log, it is passed over."""
    start: int = 0
    end: int | None = None

    @property
    def fingerprint(self) -> str:
        """A string that changes when the file's size or modification time does."""
        return f"{self.path.absolute()}:{self.stamp}:{self.start}:{self.end}"

    def parts(self, part_bytes: int) -> list["Source"]:
        """Cut an uncompressed JSON Lines file into byte ranges."""
        return [
            replace(self, start=start, end=start + part_bytes, size=min(part_bytes, self.size - start))
            for start in range(0, self.size, part_bytes)
        ]


def _source(path: Path, in_folder: bool = False) -> Source:
    statuses = [file.stat() for file in (containers.event_files(path) if path.is_dir() else [path])]
    size, changed = sum(status.st_size for status in statuses), max((s.st_mtime_ns for s in statuses), default=0)
    return Source(path, size, f"{size}:{changed}", in_folder)


def _files_under(path: Path) -> Iterator[Path]:
    """Walk a folder, without hidden entries: those are version control, caches and unfinished outputs."""
    if path.is_file():
        yield path.parent.parent if containers.is_event_file(path) else path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            leads_back = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not child.name.startswith(".") and not leads_back:
                yield from _files_under(child)


def _download(source: str) -> Path:
    """Download a hub data set's log files into the hub's cache, and return the local file, folder or glob."""
    import huggingface_hub  # slow to import, and most sources are local

    if not (parts := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", source)):
        raise UserError(
            f"{source}: name a hub data set as hf://datasets/OWNER/NAME, optionally with @REVISION or /PATH"
        )
    name, revision, inside = parts[1], parts[2], (parts[3] or "").strip("/")
    folder = f"{inside}/" if inside else ""
    patterns = [
        f"{folder}*{suffix}{packed}" for suffix in containers.LOG_SUFFIXES for packed in ("", *containers.COMPRESSED)
    ]
    if inside:
        patterns.append(inside.replace("**/", "*"))
    try:
        root = huggingface_hub.snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns)
    except Exception as error:  # the hub's client lets the errors of its HTTP and storage libraries through
        reason = str(error).strip().partition("\n")[0]
        advice = "Check the name and the network; for a private data set, run `hf auth login`"
        raise UserError(f"cannot download {source}: {reason}. {advice}") from error
    return Path(root, inside)


def resolve(source: str) -> list[Source]:
    """The files that a path, folder, glob, `hf://datasets/OWNER/NAME` or `builtin:NAME` names, in a fixed order."""
    if source.startswith("builtin:"):
        path = _SHIPPED / f"{source.removeprefix('builtin:')}.jsonl.xz"
        if not path.is_file():
            shipped = ", ".join(f"builtin:{file.name.partition('.')[0]}" for file in sorted(_SHIPPED.glob("*.xz")))
            raise UserError(f"{source}: no such corpus. The shipped ones: {shipped}")
    else:
        path = _download(source) if source.startswith("hf://") else Path(source).expanduser()
    if path.is_file():
        return [_source(path)]
    if path.exists() and not path.is_dir():
        raise UserError(f"{source} is a pipe or a device. Save it to a file first")
    roots = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not (paths := dict.fromkeys(file for root in roots for file in _files_under(root))):
        hint = " A hub data set is named hf://datasets/OWNER/NAME." if re.fullmatch(r"[\w-]+/[\w-]+", source) else ""
        raise UserError(f"{source}: {'the folder holds no files' if roots else 'no such file or folder'}.{hint}")
    return [_source(path, in_folder=True) for path in paths]


def _records(source: Source, options: ImportOptions, ignored: Counter[str]) -> Generator[containers.Record, None, None]:
    def is_header(cells: list[str]) -> bool:
        if options.paths:
            return any(cell and cell in path for cell in cells for path in options.paths.values()) and len(cells) > 1
        return has_columns(cells, options) or any(key in cells for key in (*MESSAGE_KEYS[:2], "run_type"))

    return containers.read_records(source.path, is_header, source.start, source.end, ignored)


def split(source: Source, options: ImportOptions, part_bytes: int = PART_BYTES) -> list[Source]:
    """Cut a source into parts that give the same trajectories, in the same order.

    Only uncompressed JSON Lines with whole episodes on each line can be cut.
    """
    path = source.path
    if source.size <= part_bytes or source.end is not None or path.suffix not in (".jsonl", ".ndjson", ".json"):
        return [source]
    if not path.is_file() or not containers.holds_lines(path):
        return [source]
    with closing(_records(source, options, Counter())) as records:
        try:
            found = Reader(options, Tally(), str).recognise(next(records, (0, None))[1])
        except BadRecord:  # `read` reports it
            found = None
    if found is None or found[1]:
        return [source]
    return source.parts(part_bytes)


def batched(parts: Iterable[Source], batch_bytes: int) -> list[list[Source]]:
    """Group consecutive sources up to a size. Appending data changes only the last batch, so caches stay valid."""
    joined: list[list[Source]] = []
    size = 0
    for part in parts:
        if not joined or size + part.size > batch_bytes:
            joined.append([])
            size = 0
        joined[-1].append(part)
        size += part.size
    return joined


def read(source: Source, options: ImportOptions, tally: Tally) -> Iterator[Trajectory]:
    """Stream a source's trajectories, and count in `tally` what was kept and dropped."""
    lines_before = cache(lambda: containers.lines_before(source.path, source.start))

    def locate(place: containers.Place) -> str:
        return f"{source.path}:{lines_before() + place}" if isinstance(place, int) else f"{source.path}{place}"

    reader = Reader(options, tally, locate)
    if source.end is None:
        suffix = ".json" if source.path.is_dir() else containers.suffix_of(source.path)
        yield from reader.read_file(partial(_records, source, options), source.in_folder, suffix)
    else:
        with closing(_records(source, options, tally.ignored)) as records:
            yield from reader.read_wholes(records)


def _write(batch: list[Source], options: ImportOptions, path: Path, report: Callable[[Tally], None] | None) -> Tally:
    tally = Tally()
    raw: Any = open_bytes(path, "wb")
    with io.BufferedWriter(raw, 1 << 20) as file:
        for count, trajectory in enumerate(item for source in batch for item in read(source, options, tally)):
            file.write(trajectory.to_line())
            if count % 256 == 0:
                if report:
                    report(tally)
                elif not path.exists():  # another job failed, and the scratch folder is gone
                    break
    return tally


def _written(
    batches: list[list[Source]], options: ImportOptions, out: Path, workers: int, advance: Advance, total: Tally
) -> Generator[tuple[Path, Tally], None, None]:
    """Write each batch to a file of its own, and yield the file and tally, in order."""

    def report(tally: Tally) -> None:
        advance(0, f"{total.total_episodes + tally.total_episodes:,} episodes")

    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) if workers > 1 else None
    try:
        with TemporaryDirectory(prefix=".partial-", dir=out.parent, ignore_cleanup_errors=True) as folder:
            paths = [Path(folder, f"{index}{out.suffix}") for index in range(len(batches))]
            if pool is None:
                for batch, path in zip(batches, paths, strict=True):
                    yield path, _write(batch, options, path, report)
                return
            jobs = [pool.submit(_write, batch, options, path, None) for batch, path in zip(batches, paths, strict=True)]
            for job, path in zip(jobs, paths, strict=True):
                while not wait([job], timeout=1).done:
                    report(Tally())
                yield path, job.result()
    except BrokenProcessPool as error:
        raise UserError("a worker was killed, most likely for memory. Use fewer cores, as with `taskset`") from error
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def import_sources(
    sources: list[Source], options: ImportOptions, out: Path, workers: int | None = None, part_bytes: int = PART_BYTES
) -> Tally:
    """Write `out` whole, or raise and leave it as it was. Finding no turn at all is an error."""
    batches = batched((part for source in sources for part in split(source, options, part_bytes)), part_bytes)
    sizes = [-(-sum(source.size for source in batch) // 10**6) for batch in batches]
    total = Tally()
    with (
        atomic_path(out) as scratch,
        scratch.open("wb") as file,
        progress("import, MB", sum(sizes)) as advance,
        closing(_written(batches, options, out, min(workers or cores(), len(batches)), advance, total)) as written,
    ):
        for size, (path, tally) in zip(sizes, written, strict=True):
            with path.open("rb") as part:
                shutil.copyfileobj(part, file, 1 << 20)  # gzip and xz streams may be joined, too
            path.unlink()
            total.add(tally)
            advance(size, f"{total.total_episodes:,} episodes")
        if not total.total_episodes:
            total.show()
            raise UserError("found no action with an observation, so nothing was written")
    return total
