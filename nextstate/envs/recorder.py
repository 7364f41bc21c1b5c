"""Record many episodes of any environment: in parallel, with progress, and resuming where the last run stopped."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

from filelock import lock_descriptor
from pydantic import ValidationError

from nextstate.data.trajectory import Trajectory, read_trajectories, write_trajectories
from nextstate.envs.environment import Environment
from nextstate.envs.episode import record_episode
from nextstate.envs.isolated import Isolated
from nextstate.envs.policy import Policy
from nextstate.envs.real import EnvironmentFailed, RealEnvironment
from nextstate.errors import UserError
from nextstate.machine import cores
from nextstate.progress import notice, progress

MAX_LOST_IN_A_ROW = 8
MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class EpisodeJob:
    """One episode to record."""

    id: str
    seed: int
    policy: Policy
    start: Trajectory | None = None
    """For a simulator: how the episode begins, and the turns that have already happened."""


Work = TypeVar("Work", EpisodeJob, Trajectory)


@dataclass
class Summary:
    recorded: int = 0
    kept: int = 0
    """Episodes that the file already had."""
    lost: int = 0
    turns: int = 0
    verified: int = 0
    tags: Counter[str] = field(default_factory=Counter)

    def add(self, trajectory: Trajectory) -> None:
        self.recorded += 1
        self.turns += len(trajectory.turns)
        self.verified += sum(turn.verifier is not None for turn in trajectory.turns)
        self.tags.update(tag for turn in trajectory.turns for tag in turn.tags)

    def __str__(self) -> str:
        text = f"{self.recorded:,} episodes recorded, {self.kept:,} already there, {self.lost:,} lost"
        if not self.turns:
            return text
        counts = [*sorted(self.tags.items()), ("with a verifier", self.verified)]
        shares = ", ".join(f"{n / self.turns:.0%} {name}" for name, n in counts if n)
        return f"{text}. {self.turns:,} turns{shares and ': '}{shares}"


def record_real(
    environment: RealEnvironment, jobs: Sequence[EpisodeJob], out: Path, workers: int | None = None
) -> Summary:
    """Record with isolated copies of a real environment."""
    # In a live environment workers would disturb each other, and a replay would make each change twice.
    workers = workers or (1 if environment.live else min(cores(), MAX_DEFAULT_WORKERS))
    replays = int(not environment.live) if environment.options.replays is None else environment.options.replays
    return record([Isolated(environment) for _ in range(min(workers, len(jobs)))], jobs, out, replays)


def record(environments: Sequence[Environment], jobs: Sequence[EpisodeJob], out: Path, replays: int = 1) -> Summary:
    """Record the jobs that are not yet in `out`. Each environment is one worker, and all are closed at the end."""

    def play(environment: Environment, job: EpisodeJob) -> Trajectory:
        return record_episode(environment, job.policy, job.id, job.seed, replays)

    try:
        return produce(f"record {environments[0].domain}", [partial(play, each) for each in environments], jobs, out)
    finally:
        with ThreadPoolExecutor(len(environments)) as closers:
            list(closers.map(lambda environment: environment.close(), environments))


def produce(label: str, workers: Sequence[Callable[[Work], Trajectory]], jobs: Sequence[Work], out: Path) -> Summary:
    """Run the jobs that are not yet in `out`, and add their trajectories. `EnvironmentFailed` loses one job."""
    with Journal(out) as journal:
        missing = [job for job in jobs if job.id not in journal]
        # Missing jobs before an earlier run's last success probably failed there. Retry them last.
        reached = max((place for place, job in enumerate(jobs) if job.id in journal), default=0)
        doubtful = {job.id for job in jobs[:reached]}
        missing.sort(key=lambda job: job.id in doubtful)
        summary = Summary(kept=len(jobs) - len(missing))
        waiting: SimpleQueue[Work] = SimpleQueue()
        finished: SimpleQueue[tuple[Work, Trajectory | Exception]] = SimpleQueue()
        stop = threading.Event()
        for job in missing:
            waiting.put(job)

        def work(worker: Callable[[Work], Trajectory]) -> None:
            while not stop.is_set():
                try:
                    job = waiting.get_nowait()
                except Empty:
                    return
                try:
                    finished.put((job, worker(job)))
                except Exception as error:
                    finished.put((job, error))

        try:
            # Daemon threads, so that Ctrl-C does not wait for an agent's answer.
            for worker in workers:
                threading.Thread(target=work, args=[worker], daemon=True).start()
            with progress(label, len(jobs), summary.kept) as advance:
                lost_in_a_row = 0
                for _ in missing:
                    job, result = finished.get()
                    if isinstance(result, Trajectory):
                        journal.append(result)
                        summary.add(result)
                        lost_in_a_row = 0
                    elif isinstance(result, EnvironmentFailed):
                        notice(f"lost {job.id}: {result}")
                        summary.lost += 1
                        lost_in_a_row += job.id not in doubtful
                        if lost_in_a_row == min(MAX_LOST_IN_A_ROW, len(jobs)):
                            raise UserError(f"stopped after losing {lost_in_a_row} episodes in a row: {result}")
                    else:
                        raise result
                    advance(status=f"{summary.lost} lost" if summary.lost else "")
        finally:
            stop.set()
    return summary


class Journal:
    """Appends episodes to `FILE.part` as they finish, and merges them into `FILE` at the end.

    After a crash the journal keeps the finished episodes, and the next run recovers them.
    """

    def __init__(self, out: Path) -> None:
        self._out = out
        self._path = out.with_name(out.name + ".part")
        self._offsets: dict[str, int] = {}
        out.parent.mkdir(parents=True, exist_ok=True)
        self._published = {trajectory.id for trajectory in self._earlier()}
        self._file = self._path.open("a+b")
        if not lock_descriptor(self._file.fileno(), blocking=False):
            self._file.close()
            raise UserError(f"another recorder is writing {out}; wait for it, or choose another --out")
        self._recover()

    def _earlier(self) -> Iterator[Trajectory]:
        return read_trajectories(self._out) if self._out.exists() else iter(())

    def _recover(self) -> None:
        self._file.seek(0)
        whole = 0
        for line in self._file:
            try:
                id = Trajectory.model_validate_json(line).id
            except ValidationError:
                break
            if not line.endswith(b"\n"):
                break
            if id not in self._published:
                self._offsets[id] = whole
            whole += len(line)
        # A crash can cut the last line short.
        self._file.truncate(whole)

    def __contains__(self, id: str) -> bool:
        return id in self._published or id in self._offsets

    def append(self, trajectory: Trajectory) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(trajectory.to_line())
        self._file.flush()
        self._offsets[trajectory.id] = offset

    def _appended(self) -> Iterator[Trajectory]:
        # Ids end in a number. Sorting by it makes the order independent of which worker finished first.
        for id in sorted(self._offsets, key=lambda id: (len(id), id)):
            self._file.seek(self._offsets[id])
            yield Trajectory.model_validate_json(self._file.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._file:
            if self._offsets:
                write_trajectories(self._out, chain(self._earlier(), self._appended()))
            self._path.unlink()
