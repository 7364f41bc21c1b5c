"""Reading a prepared folder, and the account of what it kept and dropped. Trajectories and tokens stay on disk."""

import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import overload

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from rich.table import Table

from nextstate.checksums import Damaged, verify_folder
from nextstate.data.blend import Blend, Corpus
from nextstate.data.importers.tally import Tally
from nextstate.data.loss_mask import KEPT
from nextstate.data.settings import ALL_POOLS, POOLS, DataSettings, Pool
from nextstate.data.token_store import Document, Indexed, MegatronCorpus
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from nextstate.progress import console
from nextstate.settings import STAGES

CUT_TURNS, UNFIT_TRAJECTORIES = "turns past data.max_tokens", "the first turn ends past data.max_tokens"


class Account(BaseModel):
    """Counts of what a preparation read, kept and dropped. Each job fills one, and `add` merges them."""

    imported: Tally = Field(default_factory=Tally)
    trajectories: Counter[str] = Field(default_factory=Counter)
    """By outcome: a pool's name, or the reason for being dropped."""
    turns: Counter[str] = Field(default_factory=Counter)
    """By outcome, likewise. Every turn that was read is counted exactly once."""
    tokens: Counter[str] = Field(default_factory=Counter)
    """By pool."""
    cut: int = 0
    """Trajectories that lost turns to `data.max_tokens`."""
    targetless: int = 0
    """CPT trajectories whose every turn is masked, so that they make no document."""
    documents: Counter[str] = Field(default_factory=Counter)
    """By knowledge corpus."""
    document_tokens: Counter[str] = Field(default_factory=Counter)
    blank_documents: int = 0
    categories: Counter[str] = Field(default_factory=Counter)
    """CPT turns by loss-mask category."""
    targets: Counter[str] = Field(default_factory=Counter)
    """Those of them that the loss covers."""

    def count(self, fate: str, trajectories: int, turns: int) -> None:
        if trajectories:
            self.trajectories[fate] += trajectories
        if turns:
            self.turns[fate] += turns

    def add(self, other: "Account") -> None:
        self.imported.add(other.imported)
        for name, value in other:
            if name != "imported":
                setattr(self, name, getattr(self, name) + value)

    def show(self) -> None:
        """Print the summary table, after the import's table if that dropped, inferred or skipped anything."""
        if self.imported.dropped or self.imported.inferred or self.imported.passed_over_count:
            self.imported.show()
            console.print()
        console.print(self.table())

    def table(self) -> Table:
        table = Table("", "what", box=None, pad_edge=False)
        for column in ("count", "turns", "tokens"):
            table.add_column(column, justify="right")

        def row(verb: str, what: str, *counts: int) -> None:
            table.add_row(verb, what, *(f"{count:,}" if count or what.endswith(" pool") else "" for count in counts))

        row("read", "trajectories", self.imported.total_episodes, self.imported.total_turns)
        for fate in sorted({*self.trajectories, *self.turns} - {*ALL_POOLS}):
            row("dropped", fate, self.trajectories[fate], self.turns[fate])
        if self.blank_documents:
            row("dropped", "blank documents", self.blank_documents)
        if self.cut:
            row("cut", "at data.max_tokens", self.cut)
        for pool in reversed(ALL_POOLS):
            if pool in POOLS or self.trajectories[pool]:
                row("kept", f"{pool} pool", self.trajectories[pool], self.turns[pool], self.tokens[pool])
        for name, count in sorted(self.documents.items()):
            row("kept", f"documents of {name}", count, 0, self.document_tokens[name])
        if self.targetless:
            row("masked", "every turn, in cpt", self.targetless)
        for category in KEPT:
            if masked := self.categories[category] - self.targets[category]:
                row("masked", f"{category}, in cpt", 0, masked)
        return table


VERSION = 1
MANIFEST, CRC = "manifest.json", ".crc"
_REPAIR = "Run `nextstate prepare` with the run's recipe to rebuild it"
_DOMAIN_SAMPLE = 2000
_OPEN_FILES = 64  # each holds two file descriptors, and macOS allows a process 256


class Part(BaseModel):
    """The files of one shard that belong to one pool or one corpus."""

    path: str
    """Without suffixes, relative to the prepared folder."""
    count: int
    tokens: int
    domains: dict[str, int] = {}
    """A pool's trajectories by domain. Release 0.1.0 did not store this."""
    checksums: bool = False
    """Whether `PATH.crc` holds a CRC-32 for each record."""


def document_crc(tokens: np.ndarray, mask: np.ndarray) -> int:
    return zlib.crc32(mask.data, zlib.crc32(tokens.data))


class External(BaseModel):
    """A user's own Megatron corpus, which stays where it is."""

    prefix: Path
    stamp: list[int]
    windows: str
    """The file that lists its documents, cut to length. Relative to the prepared folder."""
    tokens: int
    vocabulary: int


def stamp_of(prefix: Path) -> list[int]:
    try:
        statuses = [Path(f"{prefix}{suffix}").stat() for suffix in (".bin", ".idx")]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    return [number for status in statuses for number in (status.st_size, status.st_mtime_ns)]


class Manifest(BaseModel):
    version: int = VERSION
    inputs: str
    """A hash of the settings, the seed, the tokenizer, and the sources' sizes and times."""
    content: str
    """A hash of the tokenizer, the weights and every shard's bytes."""
    settings: DataSettings
    pools: dict[Pool, list[Part]]
    corpora: dict[str, list[Part]]
    external: dict[str, External] = {}
    account: Account


class _Parts:
    def __init__(self, folder: Path, parts: list[Part]):
        self._folder, self._parts = folder, parts
        self._starts = [0, *accumulate(part.count for part in parts)]
        self.tokens = sum(part.tokens for part in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int, with_crc: bool = True) -> tuple[str, int, int | None]:
        """A record's files without their suffixes, its row in them, and its CRC-32 if that was stored."""
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        part, row = self._parts[number], index - self._starts[number]
        prefix = f"{self._folder}/{part.path}"
        return prefix, row, _read_number(prefix + CRC, row, 4) if part.checksums and with_crc else None


def _read_number(file: str, row: int, width: int) -> int:
    with Path(file).open("rb") as numbers:
        numbers.seek(width * row)
        return int.from_bytes(numbers.read(width), "little")


def _damaged(prefix: str, row: int) -> Damaged:
    """The error for a bad record. It names the file at fault if the folder's checksums show which that is."""
    try:
        verify_folder(Path(prefix).parent)
    except Damaged as fault:
        return Damaged(f"{fault}. {_REPAIR}")
    return Damaged(f"record {row + 1:,} of {prefix}.* is damaged. {_REPAIR}")


class StoredPool(_Parts, Sequence[Trajectory]):
    @overload
    def __getitem__(self, index: int) -> Trajectory: ...

    @overload
    def __getitem__(self, index: slice) -> list[Trajectory]: ...

    def __getitem__(self, index: int | slice) -> Trajectory | list[Trajectory]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        prefix, row, crc = self._locate(index)
        with suppress(ValueError, FileNotFoundError), Path(f"{prefix}.jsonl").open("rb") as lines:
            lines.seek(start := _read_number(f"{prefix}.offsets", row, 8))
            line = lines.readline()
            if crc in (None, zlib.crc32(line)) and (start > 0) == (row > 0):
                return Trajectory.model_validate_json(line)
        raise _damaged(prefix, row)

    def record_bytes(self, index: int) -> int:
        """A trajectory's size on disk, without reading it."""
        prefix, row, _ = self._locate(index, with_crc=False)
        with suppress(FileNotFoundError):
            start, stop = (_read_number(f"{prefix}.offsets", each, 8) for each in (row, row + 1))
            if stop > start:
                return stop - start
        raise _damaged(prefix, row)


class _Corpus(_Parts):
    def __init__(self, folder: Path, parts: list[Part], open_indexed: Callable[[str], Indexed]):
        super().__init__(folder, parts)
        self._open = open_indexed

    def length(self, index: int) -> int:
        prefix, row, _ = self._locate(index, with_crc=False)
        with suppress(UserError, IndexError):
            if (length := int(self._open(prefix).lengths[row])) > 0:
                return length
        raise _damaged(prefix, row)

    def __getitem__(self, index: int) -> Document:
        prefix, row, crc = self._locate(index)
        with suppress(UserError, ValueError, IndexError):
            tokens, mask = self._open(prefix)[row], self._open(f"{prefix}.mask")[row]
            if crc in (None, document_crc(tokens, mask)):
                return tokens.astype(np.int64), mask.astype(bool)
        raise _damaged(prefix, row)


class Prepared:
    def __init__(self, path: Path):
        self.path = Path(path)
        try:
            self.manifest = Manifest.model_validate_json((self.path / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{path} holds no prepared data. Run `nextstate prepare` first") from None
        except ValidationError:
            raise Damaged(f"{self.path / MANIFEST} is damaged or from another release") from None
        if self.manifest.version != VERSION:
            raise UserError(f"{path} has format {self.manifest.version}, not {VERSION}. Delete it and prepare again")
        self._open = lru_cache(_OPEN_FILES)(Indexed)
        self.tokenizer_path = self.path / "tokenizer"
        self.fingerprint = self.manifest.content
        """Equal for two folders that give the same trajectories and documents, wherever their sources lay."""

    def size(self, pool: Pool) -> int:
        """How many trajectories a pool holds. Unlike `pool`, it accepts an empty one."""
        return sum(part.count for part in self.manifest.pools.get(pool, []))

    def domains(self, pool: Pool) -> Counter[str]:
        """A pool's trajectories by domain. For a shard that did not store its counts, they come from a sample."""
        parts = self.manifest.pools.get(pool, [])
        if all(part.domains for part in parts):
            return sum((Counter(part.domains) for part in parts), Counter())
        stride = -(-self.size(pool) // _DOMAIN_SAMPLE)
        return Counter(
            {name: n * stride for name, n in Counter(each.domain for each in self.pool(pool)[::stride]).items()}
        )

    def sample(self, count: int) -> Iterator[Trajectory]:
        """About `count` evenly spaced trajectories of each training pool."""
        for name in ("cpt", "sft", "rl"):
            if size := self.size(name):
                yield from self.pool(name)[:: max(1, size // count)]

    def pool(self, pool: Pool) -> StoredPool:
        if not self.size(pool):
            raise self._empty(pool)
        return StoredPool(self.path, self.manifest.pools.get(pool, []))

    def documents(self, seed: int) -> Blend:
        """The CPT pool and the knowledge corpora, as an endless stream of `(tokens, supervised)`."""
        manifest = self.manifest
        weights = {name: manifest.settings.weights.get(name, 1) for name in (*manifest.corpora, *manifest.external)}
        names = [name for name in sorted(weights) if weights[name]]
        if not names and weights:
            raise UserError(f"data.weights gives 0 to all of {', '.join(weights)}, so CPT has nothing to train on")
        if not names and self.size("cpt"):
            raise UserError("the loss mask left no turn of the cpt pool as a target. Set data.loss_mask=false")
        if not names:
            raise self._empty("cpt")
        return Blend([self._corpus(name) for name in names], [weights[name] for name in names], seed)

    def _corpus(self, name: str) -> Corpus:
        if not (external := self.manifest.external.get(name)):
            return _Corpus(self.path, self.manifest.corpora[name], self._open)
        if stamp_of(external.prefix) != external.stamp:
            raise UserError(f"{external.prefix}.bin or .idx changed after {self.path} was prepared. Prepare again")
        return MegatronCorpus(external.prefix, self.path / external.windows, external.tokens, external.vocabulary)

    def _empty(self, pool: Pool) -> UserError:
        sizes = ", ".join(f"{name} {self.size(name):,}" for name in reversed(POOLS))
        return UserError(
            f"the {pool} pool is empty (trajectories: {sizes}). Trajectories with one task share one pool, "
            f"so add data with more tasks, or raise data.pools.{pool}"
        )


def find_prepared(model: Path) -> Prepared | None:
    """The data of the run that a run folder, a stage's folder or its `model/` belongs to."""
    model = model.expanduser().resolve()
    stage = model.parent if model.name == "model" else model
    run = stage.parent if stage.name in STAGES else model
    return next((Prepared(root / "data") for root in (model, run) if (root / "data" / MANIFEST).is_file()), None)
