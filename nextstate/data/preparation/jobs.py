"""Cached jobs: each atomically writes one folder, named by a hash of everything that it depends on.

A second run, or another machine on the same file system, skips folders that exist, and never uses stale output.
"""

import gc
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nextstate.atomic import atomic_path
from nextstate.checksums import write_checksums
from nextstate.errors import UserError
from nextstate.hashing import hex_digest
from nextstate.machine import cores
from nextstate.progress import Advance, progress

WORTH_WORKERS = 48 << 20
"""Bytes of input below which one process is faster than starting workers that each import transformers."""

Tick = Callable[[int], None]
"""Reports that so many more records are done."""


def key_of(*parts: Any) -> str:
    return hex_digest(parts, 24)


def hash_files(files: Sequence[Path]) -> str:
    digests = {}
    for path in files:
        with path.open("rb") as file:
            digests[path.name] = file_digest(file, "sha256").hexdigest()
    return key_of(digests)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Let a batch's objects die before the garbage collector looks at them. Otherwise it takes a third of the time."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 200_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@dataclass(frozen=True)
class CachedJob:
    folder: Path
    build: Callable[[Path, Tick], None]
    size: int = 0
    """Bytes of input."""

    def run(self, tick: Tick = lambda records: None, patient: bool = True) -> None:
        """Build the folder unless it exists. If another process is building it, wait if `patient`, or else return."""
        if self.folder.exists():
            return
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.lock"), timeout=-1 if patient else 0)
        with suppress(Timeout), lock:
            if not self.folder.exists():
                with atomic_path(self.folder) as scratch, rare_collections():
                    scratch.mkdir()
                    self.build(scratch, tick)
                    write_checksums(scratch)


def run_jobs(label: str, jobs: Sequence[CachedJob]) -> None:
    """Return when every job is done, by this process's workers or by anyone else."""
    jobs = [job for job in jobs if not job.folder.exists()]
    if not jobs:
        return
    workers = min(cores(), len(jobs)) if sum(job.size for job in jobs) >= WORTH_WORKERS else 1
    with progress(f"{label}, MB", sum(map(_megabytes, jobs))) as advance:
        records = 0

        def tick(more: int) -> None:
            nonlocal records
            records += more
            advance(0, f"{records:,} records")

        if workers > 1:
            _run_in_workers(jobs, workers, max(1, cores() // workers), advance, tick)
        else:
            for job in jobs:
                job.run(tick, patient=False)
                advance(_megabytes(job))
        for job in jobs:  # those that others had taken
            job.run(tick)


def _megabytes(job: CachedJob) -> int:
    return -(-job.size // 10**6)


def _run_in_workers(jobs: Sequence[CachedJob], workers: int, threads: int, advance: Advance, tick: Tick) -> None:
    # A fork would inherit the locks of torch's and the tokenizer's threads, but not the threads.
    context = multiprocessing.get_context("spawn")
    counter, (lifeline, held) = context.Value("q"), context.Pipe(duplex=False)
    with ProcessPoolExecutor(workers, context, _start_worker, (counter, lifeline, threads)) as pool:
        waiting, counted = list(reversed(jobs)), 0
        running: dict[Future[None], CachedJob] = {}
        try:
            while waiting or running:
                while waiting and len(running) < 2 * workers:
                    running[pool.submit(_work, waiting[-1])] = waiting[-1]
                    waiting.pop()
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    future.result()
                    advance(_megabytes(running.pop(future)))
                tick(more := counter.get_obj().value - counted)
                counted += more
        except BrokenProcessPool as error:
            raise UserError("a worker was killed, most likely for memory. Run again on fewer cores") from error
        except BaseException:
            held.close()
            raise


_worker_tick: Tick


def _start_worker(counter: Any, lifeline: Connection, threads: int) -> None:
    global _worker_tick
    _worker_tick = partial(_count, counter)
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()


def _count(counter: Any, records: int) -> None:
    with counter.get_lock():
        counter.value += records


def _end_with_parent(lifeline: Connection) -> None:
    """Exit the worker as soon as the parent fails or is killed, which closes the pipe. A job can take hours."""
    lifeline.poll(None)
    os._exit(1)


def _work(job: CachedJob) -> None:
    job.run(_worker_tick, patient=False)
