"""From the DATA that a user names to trajectories: our own files, other tools' logs, or a run's test pool."""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nextstate.data.importers import sources
from nextstate.data.prepared import MANIFEST, Prepared
from nextstate.data.trajectory import Trajectory
from nextstate.data.verifiers import verify
from nextstate.errors import UserError
from nextstate.hashing import digest
from nextstate.progress import notice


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


def is_run(name: str) -> bool:
    return (Path(name).expanduser() / "data" / MANIFEST).is_file()


def files_of(name: str, out: Path) -> list[sources.Source]:
    if re.fullmatch(r"[\w-]+/AgentWorldBench", name) and not Path(name).exists():
        name = f"hf://datasets/{name}"
    # An earlier run's output may lie inside the folder.
    inside = out.resolve()
    return [
        found for found in sources.resolve(name) if not (found.in_folder and inside in found.path.resolve().parents)
    ]


def _stream(names: Iterable[str], tally: sources.Tally, out: Path) -> Iterator[Trajectory]:
    read = set()
    for name in dict.fromkeys(names):
        if is_run(name):
            yield from Prepared(Path(name).expanduser() / "data").pool("test")
            continue
        for source in files_of(name, out):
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
