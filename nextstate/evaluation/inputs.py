"""From the DATA that a user names to queries: trajectories, other tools' logs, a run's test pool, or benchmark rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nextstate.data.gathering import files_of, gather_trajectories, is_run
from nextstate.errors import UserError
from nextstate.evaluation import benchmark
from nextstate.evaluation.results import every_turn
from nextstate.hashing import digest
from nextstate.inference.world_model import Query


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


def _benchmark_files(name: str, out: Path) -> list[Path]:
    if is_run(name):
        return []
    paths = [source.path for source in files_of(name, out) if source.path.is_file()]
    published = [path for path in paths if path.name.endswith("_test.jsonl")]
    if any(map(benchmark.holds_rows, published)):
        return published
    return paths if paths and all(map(benchmark.holds_rows, paths)) else []
