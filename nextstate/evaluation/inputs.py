"""From the DATA that a user names to queries: trajectories, other tools' logs, a run's test pool, or benchmark rows."""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nextstate.data.importers import sources
from nextstate.data.prepared import MANIFEST, Prepared
from nextstate.data.trajectory import Trajectory
from nextstate.data.verifiers import verify
from nextstate.errors import UserError
from nextstate.evaluation import benchmark
from nextstate.evaluation.results import every_turn
from nextstate.hashing import digest
from nextstate.inference.world_model import Query
from nextstate.progress import notice


@dataclass(frozen=True)
class Inputs:
    queries: list[Query]
    is_benchmark: bool


def read_inputs(names: Sequence[str], seed: int, limit: int | None, out: Path) -> Inputs:
    """`limit` keeps that many trajectories, chosen by the seed."""
    files = {name: _benchmark_files(name, out) for name in names}
    if not any(files.values()):
        return Inputs(every_turn(gather_trajectories(names, seed, limit, out), seed), is_benchmark=False)
    if others := [name for name in names if not files[name]]:
        raise UserError(f"{others[0]} holds no AgentWorldBench rows, but other DATA does. Evaluate the two apart")
    paths = dict.fromkeys(path.resolve() for found in files.values() for path in found)
    queries = [query for path in paths for query in benchmark.read_rows(path, seed)]
    kept = set(sorted({query.trajectory.id for query in queries}, key=lambda name: digest(seed, name))[:limit])
    return Inputs([query for query in queries if query.trajectory.id in kept], is_benchmark=True)


def gather_trajectories(names: Sequence[str], seed: int, limit: int | None, out: Path) -> list[Trajectory]:
    tally = sources.Tally()
    found = _real_if_any(trajectory for trajectory in _stream(names, tally, out) if trajectory.turns)
    kept = heapq.nsmallest(limit, found, key=lambda trajectory: digest(seed, trajectory.id)) if limit else list(found)
    if tally.dropped or tally.redacted or tally.inferred or tally.passed_over_count:
        tally.show()
    if not kept:
        raise UserError(f"{', '.join(names)}: no trajectory with a turn was found")
    _check_verifiers(kept)
    if simulated := sum(trajectory.simulated for trajectory in kept):
        notice(f"warning: a simulator wrote {simulated:,} of these trajectories, so they are not ground truth")
    return kept


def _real_if_any(trajectories: Iterable[Trajectory]) -> Iterator[Trajectory]:
    """Simulated ones count only where the user named nothing else."""
    simulated, real = [], False
    for trajectory in trajectories:
        if trajectory.simulated:
            simulated.append(trajectory)
        else:
            real = True
            yield trajectory
    if not real:
        yield from simulated
    elif simulated:
        notice(f"Left out {len(simulated):,} simulated trajectories")


def _is_run(name: str) -> bool:
    return (Path(name).expanduser() / "data" / MANIFEST).is_file()


def _resolve(name: str, out: Path) -> list[sources.Source]:
    if re.fullmatch(r"[\w-]+/AgentWorldBench", name) and not Path(name).exists():
        name = f"hf://datasets/{name}"
    # An earlier run's output may lie inside the folder.
    inside = out.resolve()
    return [
        found for found in sources.resolve(name) if not (found.in_folder and inside in found.path.resolve().parents)
    ]


def _benchmark_files(name: str, out: Path) -> list[Path]:
    if _is_run(name):
        return []
    paths = [source.path for source in _resolve(name, out) if source.path.is_file()]
    published = [path for path in paths if path.name.endswith("_test.jsonl")]
    if any(map(benchmark.holds_rows, published)):
        return published
    return paths if paths and all(map(benchmark.holds_rows, paths)) else []


def _stream(names: Iterable[str], tally: sources.Tally, out: Path) -> Iterator[Trajectory]:
    read = set()
    for name in dict.fromkeys(names):
        if _is_run(name):
            yield from Prepared(Path(name).expanduser() / "data").pool("test")
            continue
        for source in _resolve(name, out):
            if source.path.resolve() not in read:
                read.add(source.path.resolve())
                yield from sources.read(source, sources.ImportOptions(), tally)


def _check_verifiers(trajectories: list[Trajectory]) -> None:
    """A broken rule should stop the evaluation before any prediction is paid for."""
    for trajectory in trajectories:
        for number, turn in enumerate(trajectory.turns, 1):
            try:
                if turn.verifier:
                    verify(turn.verifier, turn.observation, "")
            except UserError as error:
                raise UserError(f"trajectory {trajectory.id}, turn {number}: {error}") from None
