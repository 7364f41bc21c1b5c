"""The inputs of a preparation, and its jobs: scan, find duplicates, get a tokenizer, and encode."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nextstate.checksums import Damaged
from nextstate.data import system_prompt
from nextstate.data.importers.sources import IMPORT_REVISION, PART_BYTES, ImportOptions, Source, batched, resolve, split
from nextstate.data.knowledge import split_documents
from nextstate.data.pools import validation_start
from nextstate.data.preparation.encode import (
    encode_documents,
    encode_trajectories,
    hash_content,
    index_external,
    verify_job,
)
from nextstate.data.preparation.jobs import CachedJob, Tick, hash_files, key_of, run_jobs
from nextstate.data.preparation.scan import (
    Chunk,
    Scan,
    decide,
    index_benchmarks,
    keep_earlier_scans,
    load_verdicts,
    scan_documents,
    scan_trajectories,
    task_hashes,
    tokenizer_sample,
)
from nextstate.data.prepared import VERSION, Account, Prepared, stamp_of
from nextstate.data.settings import DataSettings
from nextstate.errors import UserError
from nextstate.progress import notice

_TOKENIZER_FILES = ("tokenizer", "chat_template", "vocab", "merges", "special_tokens", "added_tokens")


@dataclass(frozen=True)
class DataInputs:
    sources: list[Source]
    benchmarks: list[Source]
    documents: dict[str, list[Source]]
    megatron: dict[str, Path]
    """Each corpus's path without `.bin` or `.idx`."""
    tokenizer: str | None
    """Identifies a given tokenizer: a hash of its files, or its hub id."""
    prompt: str
    """The source of the system prompt's template."""
    key: str
    """A hash of the settings, seed and inputs. It omits the release, so that a run keeps its data over an upgrade."""


def fingerprints(sources: list[Source]) -> list[str]:
    return [source.fingerprint for source in sources]


def find_inputs(settings: DataSettings, tokenizer_source: str | None, out: Path, seed: int) -> DataInputs:
    """Locate the sources, knowledge corpora and benchmarks that `settings` names, without reading them."""
    own = out.resolve()

    def find(key: str, names: Iterable[str]) -> list[Source]:
        """Resolve names to files, without repeats and without the files inside `out`."""
        try:
            found = {source.path.resolve(): source for name in names for source in resolve(name)}
        except UserError as error:
            raise UserError(f"data.{key}: {error}") from error
        if inside := [s.path for path, s in found.items() if path.is_relative_to(own) and not s.in_folder]:
            raise UserError(f"data.{key}: {inside[0]} lies in {out}, which prepare rewrites. Copy it elsewhere")
        return [source for path, source in found.items() if not path.is_relative_to(own)]

    documents, megatron = {}, {}
    for name, source in settings.documents.items():
        if source.endswith((".idx", ".bin")):
            megatron[name] = Path(source).expanduser().absolute().with_suffix("")
        else:
            documents[name] = find(f"documents.{name}", [source])
    sources, benchmarks = find("sources", settings.sources), find("benchmarks", settings.benchmarks)
    tokenizer = tokenizer_source
    if tokenizer_source is not None and (folder := Path(tokenizer_source)).is_dir():
        tokenizer = hash_files([f for f in folder.iterdir() if f.name.startswith(_TOKENIZER_FILES) and f.is_file()])
    prompt = system_prompt.source(system_prompt.for_cpt(settings.template))
    files = fingerprints([*sources, *benchmarks, *chain(*documents.values())])
    files += [str(stamp_of(prefix)) for prefix in megatron.values()]
    key = sha256(json.dumps([settings.model_dump(exclude_none=True), tokenizer, seed, files]).encode()).hexdigest()
    return DataInputs(sources, benchmarks, documents, megatron, tokenizer, prompt, key)


CACHE, SHARDS = "cache", "shards"
_RELEASE = (VERSION, version("nextstate"))
"""Part of every job's name, since another release may filter or render differently."""
_COMPRESSION = 8
"""About how much larger a compressed file's text is. It sizes the jobs, and changes no result."""


@dataclass
class Plan:
    """Each method finishes the jobs whose results the next one needs. `shards` returns the last jobs, not yet run."""

    settings: DataSettings
    inputs: DataInputs
    out: Path
    stand_in: bool = False
    """Train a plain BPE, whose token counts are like a pretrained tokenizer's."""
    sampled: bool = False
    """The inputs are a sample, which may lack a domain."""
    account: Account = field(default_factory=Account)
    folders: set[Path] = field(default_factory=set)
    """Every job's folder. Any other folder in `out` is stale."""

    def _job(self, kind: str, depends_on: list[Any], build: partial[None], size: int = 0) -> CachedJob:
        key = key_of(_RELEASE, depends_on)
        folder = self.out / SHARDS / key if kind == "shard" else self.out / CACHE / f"{kind}-{key}"
        self.folders.add(folder)
        if folder.exists():
            try:
                verify_job(folder)
            except Damaged as fault:
                notice(f"warning: {fault}. Rebuilding {folder}")
                shutil.rmtree(folder, ignore_errors=True)
        return CachedJob(folder, build, size)

    def scan(self, start: float) -> tuple[list[Chunk], dict[str, list[Chunk]]]:
        """Chunks of trajectories, and of each knowledge corpus. Array tasks `start` at different shares of the list."""
        benchmark, options = None, ImportOptions()
        if sources := self.inputs.benchmarks:
            job = self._job("benchmark", fingerprints(sources), partial(index_benchmarks, sources))
            job.run()
            benchmark = job.folder
        jobs: list[tuple[str | None, CachedJob]] = []
        parts = (part for source in self.inputs.sources for part in split(source, options, PART_BYTES))
        for batch in batched(parts, PART_BYTES):
            build = partial(scan_trajectories, batch, self.settings, benchmark)
            filters = self.settings.simulated, self.settings.fewest_turns, benchmark and benchmark.name
            depends_on = [IMPORT_REVISION, fingerprints(batch), *filters]
            jobs.append((None, self._job("scan", depends_on, build, text_size(batch))))
        for name, sources in self.inputs.documents.items():
            for batch in batched((part for one in sources for part in split_documents(one, PART_BYTES)), PART_BYTES):
                build = partial(scan_documents, batch)
                jobs.append((name, self._job("documents", fingerprints(batch), build, text_size(batch))))
        first = int(start * len(jobs))
        run_jobs("read", [job for _, job in jobs[first:] + jobs[:first]])
        with suppress(UserError):
            Prepared(self.out)  # raises unless an earlier preparation finished, in a format that this release reads
            keep_earlier_scans([job.folder for corpus, job in jobs if corpus is None])

        chunks: list[Chunk] = []
        documents: dict[str, list[Chunk]] = {name: [] for name in self.inputs.documents}
        for corpus, job in jobs:
            scan = Scan.load(job.folder)
            self.account.add(scan.account)
            (chunks if corpus is None else documents[corpus]).extend(scan.chunks)
        self._check(chunks, documents)
        return chunks, documents

    def _check(self, chunks: list[Chunk], documents: dict[str, list[Chunk]]) -> None:
        if not chunks:
            self.account.show()
            raise UserError("no trajectory is left to train on. The table above says why; check data.sources")
        if empty := [name for name, found in documents.items() if not found]:
            self.account.show()
            raise UserError(f"data.documents.{empty[0]} holds no text file and no record with a `text` field")
        domains = {domain for counts in self.account.imported.episodes.values() for domain in counts}
        if taken := sorted(domains & {*self.settings.documents}):
            raise UserError(f"data.documents.{taken[0]} has the name of a domain. Give the corpus another name")
        known = sorted({*domains, *self.settings.documents})
        if not self.sampled and (unknown := [name for name in self.settings.weights if name not in known]):
            raise UserError(f"data.weights.{unknown[0]} is no domain or corpus. The data has: {', '.join(known)}")

    def verdicts(self, chunks: list[Chunk]) -> list[np.ndarray]:
        job = self._job("verdicts", [chunk.content for chunk in chunks], partial(decide, chunks))
        job.run()
        return load_verdicts(chunks, job.folder)

    def given_tokenizer(self, source: str) -> Path:
        job = self._job("tokenizer", [self.inputs.tokenizer], partial(_copy_tokenizer, source))
        job.run()
        return job.folder

    def trained_tokenizer(self, chunks: list[Chunk], verdicts: list[np.ndarray]) -> Path:
        settings = self.settings.model_dump(include={"pools", "vocab_size", "word_pieces"})
        depends_on = [settings, self.inputs.prompt, [chunk.content for chunk in chunks]]
        job = self._job(
            "tokenizer", depends_on, partial(_train_tokenizer, chunks, verdicts, self.settings, self.stand_in)
        )
        job.run()
        return job.folder

    def shards(
        self,
        chunks: list[Chunk],
        verdicts: list[np.ndarray],
        documents: dict[str, list[Chunk]],
        tokenizer: Path,
        seed: int,
    ) -> list[CachedJob]:
        settings, jobs = self.settings, []
        common = [hash_content(tokenizer), settings.max_tokens]
        rendering = [self.inputs.prompt, settings.model_dump(include={"pools", "loss_mask", "min_turns"}), seed]
        held_out = validation_start(
            task_hashes(chunks, verdicts) if settings.validation else (), settings.pools, settings.validation or 0
        )
        for chunk, verdict in zip(chunks, verdicts, strict=True):
            build = partial(encode_trajectories, chunk, verdict, held_out, settings, tokenizer, seed)
            depends_on = [common, rendering, held_out, chunk.content, verdict.tobytes().hex()]
            jobs.append(self._job("shard", depends_on, build, chunk.size))
        for name, chunk in ((name, chunk) for name, found in documents.items() for chunk in found):
            build = partial(encode_documents, chunk, name, settings, tokenizer)
            jobs.append(self._job("shard", [common, name, chunk.content], build, chunk.size))
        for name, prefix in self.inputs.megatron.items():
            build = partial(index_external, name, prefix, settings.max_tokens, tokenizer, settings.template)
            jobs.append(self._job("shard", [common, name, str(prefix), stamp_of(prefix)], build))
        return jobs


def text_size(batch: list[Source]) -> int:
    return sum(part.size * (_COMPRESSION if part.path.suffix in (".gz", ".xz", ".parquet") else 1) for part in batch)


def _train_tokenizer(
    chunks: list[Chunk], verdicts: list[np.ndarray], settings: DataSettings, stand_in: bool, folder: Path, tick: Tick
) -> None:
    if not (sample := tokenizer_sample(chunks, verdicts, settings.pools)):
        raise UserError("every trajectory fell into the test pool. Add data with more tasks, or lower data.pools.test")
    notice(f"Training a tokenizer on {len(sample):,} trajectories")
    from nextstate.data.tokenizer import plain_tokenizer, train_tokenizer

    if stand_in:
        plain_tokenizer(sample).save_pretrained(folder)
        return
    train_tokenizer(sample, settings.vocab_size, settings.template, settings.word_pieces).save_pretrained(folder)


def _copy_tokenizer(source: str, folder: Path, tick: Tick) -> None:
    from nextstate.data.tokenizer import load_tokenizer

    load_tokenizer(source).save_pretrained(folder)
