"""The first pass: read and filter the sources into chunks with hashes, then decide what needs all the data.

Those decisions are the duplicates, the few-shot openings, and the sample that trains a tokenizer.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate, islice, pairwise
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from nextstate.atomic import publish
from nextstate.data.duplicates import Benchmark, few_shot_turns, first_equal, near_duplicates, prefix_hashes, signatures
from nextstate.data.filters import clean
from nextstate.data.importers.sources import ImportOptions, Source, Tally, read
from nextstate.data.knowledge import read_documents
from nextstate.data.pools import evenly, pool_of, task_hash
from nextstate.data.preparation.jobs import Tick
from nextstate.data.prepared import Account
from nextstate.data.settings import DataSettings, PoolShares
from nextstate.data.trajectory import Trajectory

CHUNK_BYTES = 48 << 20
"""Above the size of a source's parts, so that only a file that cannot be split gives several chunks."""
SCAN = "scan.json"
_BENCHMARK = "benchmark.json"
_BATCH_BYTES = 1 << 16

_Row = tuple[bytes, Trajectory | None]
"""A line, and the trajectory that it holds, if it is no document."""


class Chunk(BaseModel):
    """`PREFIX.jsonl` has one trajectory or document a line, and `PREFIX.npz` a row of hashes for each."""

    prefix: Path
    count: int
    size: int
    content: str

    @property
    def lines(self) -> Path:
        return self.prefix.with_suffix(".jsonl")

    def column(self, name: str) -> np.ndarray:
        """One column of hashes, as bytes of shape [count, width]."""
        with np.load(self.prefix.with_suffix(".npz")) as columns:
            return columns[name].reshape(self.count, -1)


class Scan(BaseModel):
    chunks: list[Chunk]
    account: Account

    @classmethod
    def load(cls, folder: Path) -> "Scan":
        scan = cls.model_validate_json((folder / SCAN).read_bytes())
        for chunk in scan.chunks:
            chunk.prefix = folder / chunk.prefix
        return scan


def index_benchmarks(sources: list[Source], folder: Path, tick: Tick) -> None:
    benchmark = Benchmark()
    for source in sources:
        benchmark.add(read(source, ImportOptions(), Tally()))
    (folder / _BENCHMARK).write_text(benchmark.model_dump_json())


@lru_cache(maxsize=1)
def _benchmark(folder: Path) -> Benchmark:
    return Benchmark.model_validate_json((folder / _BENCHMARK).read_bytes())


def scan_trajectories(
    sources: list[Source], settings: DataSettings, benchmark: Path | None, folder: Path, tick: Tick
) -> None:
    account, dropped = Account(), Counter[str]()

    def rejection(trajectory: Trajectory) -> str | None:
        if trajectory.simulated and not settings.simulated:
            return "simulated, and data.simulated is off"
        if benchmark and _benchmark(benchmark).overlaps(trajectory):
            return "overlaps a benchmark"
        return clean(trajectory, dropped, settings.fewest_turns)

    def rows() -> Iterator[_Row]:
        for source in sources:
            for trajectory in read(source, ImportOptions(), account.imported):
                if reason := rejection(trajectory):
                    account.count(reason, 1, len(trajectory.turns))
                else:
                    yield trajectory.to_line(), trajectory
        account.turns.update(dropped)

    _write(rows(), account, folder, tick)


def _hashes(trajectories: list[Trajectory]) -> dict[str, bytes]:
    """These trajectories' rows of each column."""
    exact, openings = zip(*map(prefix_hashes, trajectories), strict=True)
    # Our own recorder and simulator put no examples among the turns, so an opening that they repeat is real.
    suspect = [
        bytes(len(opening)) if each.source == "recorded" or each.simulated or each.demonstrations else opening
        for each, opening in zip(trajectories, openings, strict=True)
    ]
    return {
        "exact": b"".join(exact),
        "task": np.array([task_hash(each) for each in trajectories], "<u8").tobytes(),
        "openings": b"".join(suspect),
        "signature": signatures(trajectories).tobytes(),
    }


def _episodes_digest(folder: Path) -> bytes:
    """Identify a scan's episodes. An imported one is known by its id, which hashes its text before redaction."""
    scan, digest = Scan.load(folder), sha256()
    imported = scan.account.imported.episodes.keys() - {"trajectory"}
    for chunk in scan.chunks:
        with chunk.lines.open("rb") as lines:
            for line in lines:
                record = from_json(line)
                digest.update(record["id"].encode() if record.get("source") in imported else line)
    return digest.digest()


def keep_earlier_scans(folders: list[Path]) -> None:
    """Put the last preparation's scans in place of new ones, if they hold the same episodes.

    Logs that were only moved or touched are read again. Another release or redaction key would give them other
    placeholders, and the run could then not resume.
    """
    if not folders:
        return
    with FileLock(folders[0].parent / ".earlier.lock"):
        if earlier := sorted({*folders[0].parent.glob("scan-*")} - {*folders}):
            current = {_episodes_digest(folder): folder for folder in folders}
            twins = {folder: current.get(_episodes_digest(folder)) for folder in earlier}
            for folder, twin in twins.items() if all(twins.values()) else ():
                if twin and Scan.load(folder).account.imported.episodes.keys() != {"trajectory"}:
                    publish(folder, twin)


def scan_documents(sources: list[Source], folder: Path, tick: Tick) -> None:
    account = Account()
    texts = (text for source in sources for text in read_documents(source, account.imported))
    _write(((to_json(text) + b"\n", None) for text in texts), account, folder, tick)


def _write(rows: Iterable[_Row], account: Account, folder: Path, tick: Tick) -> None:
    chunks: list[Chunk] = []
    rows = iter(rows)
    row = next(rows, None)
    while row:
        chunk = Chunk(prefix=Path(str(len(chunks))), count=0, size=0, content="")
        content, columns = sha256(), defaultdict[str, bytearray](bytearray)
        count = size = 0
        with (folder / chunk.lines).open("wb") as file:
            while row and size < CHUNK_BYTES:
                batch, offsets, end = list[_Row](), [], min(size + _BATCH_BYTES, CHUNK_BYTES)
                while row and size < end:
                    batch.append(row)
                    offsets.append(size)
                    size, row = size + len(row[0]), next(rows, None)
                trajectories = [each for _, each in batch if each is not None]
                hashes = _hashes(trajectories) if trajectories else {}
                for name, value in (*hashes.items(), ("offset", np.array(offsets, "<u8").tobytes())):
                    columns[name] += value
                file.write(lines := b"".join([line for line, _ in batch]))
                content.update(lines)
                count += len(batch)
                tick(len(batch))
        arrays = {name: np.frombuffer(column, np.uint8) for name, column in columns.items()}
        np.savez(folder / chunk.prefix, **arrays)  # type: ignore[arg-type]
        chunks.append(chunk.model_copy(update={"count": count, "size": size, "content": content.hexdigest()}))
    (folder / SCAN).write_text(Scan(chunks=chunks, account=account).model_dump_json(), encoding="utf-8")


EXACT, NEAR = -1, -2
"""A trajectory's verdict is one of these, or else how many of its turns are demonstrations."""
_VERDICTS = "verdicts.npy"
_SAMPLE_CANDIDATES, _SAMPLE_TRAJECTORIES, _SAMPLE_CHARACTERS = 6000, 3000, 4_000_000
_SAMPLE_TURNS, _SAMPLE_TEXT = 16, 4000


def _gather(chunks: Sequence[Chunk], pick: Callable[[Chunk], np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, without holding everything twice."""
    first = pick(chunks[0])
    whole = np.empty((sum(chunk.count for chunk in chunks), *first.shape[1:]), first.dtype)
    for chunk, part in zip(chunks, _by_chunk(whole, chunks), strict=True):
        part[:] = pick(chunk)
    return whole


def _by_chunk(whole: np.ndarray, chunks: Sequence[Chunk]) -> list[np.ndarray]:
    return [whole[start:end] for start, end in pairwise([0, *accumulate(chunk.count for chunk in chunks)])]


def _numbers(chunks: Sequence[Chunk], name: str, index: int = 0) -> np.ndarray:
    return _gather(chunks, lambda chunk: chunk.column(name).view("<u8")[:, index])


def decide(chunks: Sequence[Chunk], folder: Path, tick: Tick) -> None:
    """Store each trajectory's verdict. Among duplicates, the first in source order is kept."""
    near = near_duplicates(_gather(chunks, lambda chunk: chunk.column("signature")))
    exact = first_equal(_numbers(chunks, "exact")) != np.arange(len(near))
    verdicts = few_shot_turns(
        lambda turns: _numbers(chunks, "openings", turns - 1), _numbers(chunks, "task"), (~near & ~exact).nonzero()[0]
    )
    verdicts[near], verdicts[exact] = NEAR, EXACT
    np.save(folder / _VERDICTS, verdicts)


def load_verdicts(chunks: Sequence[Chunk], folder: Path) -> list[np.ndarray]:
    return _by_chunk(np.load(folder / _VERDICTS), chunks)


def task_hashes(chunks: Sequence[Chunk], verdicts: list[np.ndarray]) -> Iterator[int]:
    """The task of each trajectory that is not a duplicate."""
    return map(int, _numbers(chunks, "task")[np.concatenate(verdicts) >= 0])


def tokenizer_sample(chunks: Sequence[Chunk], verdicts: list[np.ndarray], shares: PoolShares) -> list[Trajectory]:
    """Drawn by content hash from the training pools, with an equal share of text for each domain."""
    tasks, offsets = _numbers(chunks, "task"), _numbers(chunks, "offset")
    owners = np.repeat(np.arange(len(chunks)), [chunk.count for chunk in chunks])
    order = _numbers(chunks, "exact").argsort(kind="stable")
    rows = (row for row in order[np.concatenate(verdicts)[order] >= 0] if pool_of(int(tasks[row]), shares) != "test")
    candidates, characters = [], Counter[str]()
    for row in islice(rows, _SAMPLE_CANDIDATES):
        trajectory = _trimmed(chunks[owners[row]], offsets[row])
        if characters[trajectory.domain] <= _SAMPLE_CHARACTERS:
            candidates.append(trajectory)
            characters[trajectory.domain] += _characters(trajectory)
    sample = evenly(candidates, _characters)[:_SAMPLE_TRAJECTORIES]
    return sample[: 1 + bisect_right(list(accumulate(map(_characters, sample))), _SAMPLE_CHARACTERS)]


def _trimmed(chunk: Chunk, offset: int) -> Trajectory:
    """Read a trajectory and shorten it, so that a few long ones do not fill the tokenizer's sample."""
    with chunk.lines.open("rb") as file:
        file.seek(offset)
        trajectory = Trajectory.model_validate_json(file.readline())
    del trajectory.turns[_SAMPLE_TURNS:]
    for turn in trajectory.turns:
        texts = [text[:_SAMPLE_TEXT] for text in (turn.state, turn.action, turn.observation)]
        turn.state, turn.action, turn.observation = texts
    return trajectory


def _characters(trajectory: Trajectory) -> int:
    opening = len(trajectory.initial_state) + len(trajectory.action_space) + len(str(trajectory.tools)[:_SAMPLE_TEXT])
    return opening + sum(len(turn.state) + len(turn.action) + len(turn.observation) for turn in trajectory.turns)
