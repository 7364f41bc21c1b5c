"""Logs, opened for grounding: their index is built once, stored, and rebuilt when they change."""

import json
import sqlite3
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from nextstate.atomic import atomic_path
from nextstate.data.importers import sources
from nextstate.data.pools import task_hash
from nextstate.data.prompting import Start
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.errors import UserError
from nextstate.grounding.building import EPISODES, MANIFEST, VERSION, IndexManifest, Toolbox, build_index, task_key
from nextstate.grounding.calls import read_call
from nextstate.grounding.history import EpisodeState, words
from nextstate.grounding.index import TurnIndex
from nextstate.grounding.library import Library, nearness, overlap
from nextstate.hashing import hex_digest
from nextstate.machine import cache_folder
from nextstate.progress import notice

_UNUSABLE = (ValueError, OSError, sqlite3.Error)


@dataclass(frozen=True)
class Neighbour:
    action: str
    observation: str
    episode: str
    turn: int
    """Counted from 0."""
    nearness: float
    """From 0 to 1. The same action on the same screen has 1."""


class Logs:
    def __init__(self, folder: Path) -> None:
        """Use `open`, `build` or `load`."""
        self.manifest = IndexManifest.model_validate_json((folder / MANIFEST).read_bytes())
        self.library = Library(self.manifest.rules, TurnIndex(folder, create=False), self.manifest.turns)
        self.fingerprint, self._folder = self.manifest.fingerprint, folder
        self.episodes, self.turns = self.manifest.episodes, self.manifest.turns
        self.starts: dict[str, Start] = dict(self.manifest.starts)
        self.toolbox = Toolbox(self.manifest.declared_tools, self.manifest.inferred_tools)
        self._added: dict[str, list[tuple[str, str]]] = {}
        self._lock = threading.Lock()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def open(cls, paths: Sequence[str | Path], folder: Path | None = None) -> Self:
        """Logs in any importable format. Their index is kept in `folder`, or else in the user's cache."""
        names = [str(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
        if not names:
            raise UserError("no logs were given")
        if len(names) == 1 and not folder and cls.is_stored(Path(names[0]).expanduser()):
            return cls.load(Path(names[0]).expanduser())
        found = _resolve(names, folder)
        stamp = hex_digest([source.fingerprint for source in found])
        places = [str(Path(name).expanduser().absolute()) for name in names]
        folder = folder or cache_folder() / "logs" / hex_digest(places, 16)
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Processes that start together build the index once.
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if _header(folder) == (VERSION, stamp):
                try:
                    return cls(folder)
                except _UNUSABLE as error:
                    notice(f"The index in {folder} is damaged, and is built again: {error}")
            _store(_read(found, names), folder, stamp)
            return cls(folder)

    @classmethod
    def build(cls, trajectories: Iterable[Trajectory], folder: Path | None = None) -> Self:
        """The folder then holds the episodes too, and can be moved. Without one, nothing is kept."""
        if folder:
            _store(trajectories, folder)
            return cls(folder)
        scratch = tempfile.TemporaryDirectory(prefix="nextstate-logs-")
        build_index(trajectories, Path(scratch.name))
        logs = cls(Path(scratch.name))
        logs._scratch = scratch
        return logs

    @classmethod
    def load(cls, folder: Path) -> Self:
        """A stored index. One that cannot be used as it is gets built again in the cache, from its episodes."""
        if not cls.is_stored(folder):
            raise UserError(f"{folder} holds no index of logs")
        try:
            if _header(folder)[0] == VERSION:
                return cls(folder)
        except _UNUSABLE as error:
            # tantivy takes a lock in the folder, so it cannot open a read-only one.
            notice(f"The index in {folder} cannot be opened, so a copy in the cache is used: {error}")
        return cls.open([folder / EPISODES])

    @staticmethod
    def is_stored(folder: Path) -> bool:
        return (folder / MANIFEST).is_file() and (folder / EPISODES).is_file()

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The declared schemas, and one inferred for each tool that the logs only call."""
        return [*self.toolbox.declared.values(), *self.toolbox.inferred.values()]

    def trajectories(self) -> Iterator[Trajectory]:
        """The episodes that the index was built from."""
        return read_trajectories(self._folder / EPISODES)

    def example_actions(self, count: int = 6, domain: str | None = None) -> list[str]:
        """Logged actions that succeeded, each of another kind."""
        return self.manifest.examples.get(domain or next(iter(self.starts), ""), [])[:count]

    def add(self, trajectory: Trajectory) -> None:
        """Use one more episode, until the process ends. Of one that has grown since it was added, the new turns count.

        The rules of state and the confidence stay as they were learned.
        """
        with self._lock:
            steps = [(turn.action, turn.observation) for turn in trajectory.turns]
            known = self._added.get(trajectory.id, [])
            first = len(known) if steps[: len(known)] == known else 0
            if first == len(steps):
                return
            self.library.add(trajectory, task_key(task_hash(trajectory)), first, self.toolbox.to_check(trajectory))
            self._added[trajectory.id] = steps
            self.toolbox.add(trajectory)
            self.toolbox.infer()
            self.starts.setdefault(trajectory.domain, Start())
            self.episodes, self.turns = self.episodes + (first == 0), self.turns + len(steps) - first
            self.fingerprint = hex_digest([self.fingerprint, steps], 16)

    def nearest(
        self, trajectory: Trajectory, turn: int, count: int, exclude_task: int | None = None
    ) -> list[Neighbour]:
        """The distinct logged turns whose actions are most like that of `turn`, nearest first.

        Among equal actions, the one taken on the most similar screen comes first. `exclude_task` is a `task_hash`.
        """
        now, excluded = trajectory.turns[turn], None if exclude_task is None else task_key(exclude_task)
        screen = now.state or (trajectory.turns[turn - 1].observation if turn else trajectory.initial_state)
        call, library = read_call(now.action), self.library
        keys = EpisodeState(library.rules, screen).situation(call, "", "").keys
        found = [
            t for rule in ("same_screen", "same_action", "same_tool") for t in library.find(keys[rule], count, excluded)
        ]
        neighbours = [
            Neighbour(
                logged.action,
                logged.observation,
                logged.episode,
                logged.number,
                nearness(call, logged.call) * (0.9 + 0.1 * overlap(words(library.screen(logged)), words(screen))),
            )
            for logged in [*found, *library.search(call, 4 * count + 8, excluded)]
        ]
        distinct: dict[tuple[str, str], Neighbour] = {}
        for neighbour in sorted(neighbours, key=lambda neighbour: -neighbour.nearness):
            distinct.setdefault((read_call(neighbour.action).key, neighbour.observation), neighbour)
        return list(distinct.values())[:count]


def _header(folder: Path) -> tuple[object, object]:
    """A stored index's version and sources. A damaged one has neither, and so is built again."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest["version"], manifest["sources"]
    except (OSError, ValueError, KeyError, TypeError):
        return None, None


def _store(trajectories: Iterable[Trajectory], folder: Path, stamp: str = "") -> None:
    if (
        folder.exists()
        and not (folder / "turns.sqlite").is_file()
        and not Logs.is_stored(folder)
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise UserError(f"{folder} holds other files, so the index of the logs cannot go there. Name a new folder")
    with atomic_path(folder) as scratch:
        build_index(trajectories, scratch, stamp)


def _resolve(names: Sequence[str], folder: Path | None) -> list[sources.Source]:
    """Each file once. The index may lie among the logs, and is none of them."""
    found: dict[Path, sources.Source] = {}
    for name in names:
        is_index = Logs.is_stored(Path(name).expanduser())
        for source in sources.resolve(str(Path(name) / EPISODES) if is_index else name):
            if not (folder and source.in_folder and source.path.resolve().is_relative_to(folder.resolve())):
                found.setdefault(source.path.resolve(), source)
    return list(found.values())


def _read(found: Sequence[sources.Source], names: Sequence[str]) -> Iterator[Trajectory]:
    tally, kept, simulated = sources.Tally(), 0, 0
    for source in found:
        for trajectory in sources.read(source, sources.ImportOptions(), tally):
            kept, simulated = kept + bool(trajectory.turns), simulated + trajectory.simulated
            yield trajectory
    if tally.dropped or tally.redacted or tally.passed_over_count:
        tally.show()
    if not kept:
        raise UserError(f"{', '.join(names)}: no episode with a turn was found")
    if simulated:
        notice(
            f"warning: a simulator wrote {simulated:,} of these episodes, and they are replayed as if they were real"
        )
