"""Plan a recording: which episodes there are, with which ids and seeds, and who acts in them."""

import codecs
import hashlib
import json
import lzma
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from nextstate.data.trajectory import Trajectory, open_bytes, read_trajectories
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.episode import recorded_moves
from nextstate.envs.policy import Move, Moves, Policy, scripted, with_faults
from nextstate.envs.real import RealEnvironment
from nextstate.envs.recorder import EpisodeJob
from nextstate.errors import UserError
from nextstate.hashing import hex_digest

EPISODES_PER_SEED = 10_000_000


def _prefix(environment: RealEnvironment, actor: object = None) -> str:
    """Return the prefix of episode ids. It hashes the settings, so a run resumes only episodes made with them."""
    options = environment.options.model_dump(mode="json", exclude_defaults=True)
    if not options and actor is None:
        return environment.domain
    return f"{environment.domain}-{hex_digest([options, actor], 8)}"


def named_jobs(prefix: str, policies: Sequence[Policy], seed: int) -> list[EpisodeJob]:
    return [
        EpisodeJob(f"{prefix}-{seed}-{n}", seed * EPISODES_PER_SEED + n, policy) for n, policy in enumerate(policies)
    ]


def numbered_jobs(
    environment: RealEnvironment, policies: Sequence[Policy], seed: int, actor: object = None
) -> list[EpisodeJob]:
    return named_jobs(_prefix(environment, actor), policies, seed)


def explorer(environment: RealEnvironment) -> Policy:
    """Return the environment's explorer as a policy, with faults injected."""

    def explore(opening: Opening, random: Random) -> Moves:
        # Faults draw from a generator of their own, so the explorer's moves are the same at any share of them.
        chance = Random(repr(random.getstate()))
        return with_faults(environment.explore(opening, random), environment.faults, environment.options.faults, chance)

    return explore


def explorer_jobs(environment: RealEnvironment, episodes: int, seed: int) -> list[EpisodeJob]:
    return numbered_jobs(environment, [explorer(environment)] * episodes, seed)


def following(moves: list[Move], task: str = "") -> Policy:
    """Return a policy that makes these moves."""
    return lambda opening, random: scripted(moves, task)


def read_actions(environment: Environment, path: Path) -> tuple[str, list[Policy], list[Trajectory]]:
    """Read a file of trajectories, or of JSON lists of actions. Returns its hash, policies and any trajectories."""
    try:
        with open_bytes(path) as file:
            unmarked = (line.removeprefix(codecs.BOM_UTF8) for line in file)
            lines = [(number, line) for number, line in enumerate(unmarked, 1) if line.strip()]
    except (EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not lines:
        raise UserError(f"{path} has no actions")
    actor = hashlib.sha256(b"".join(line for _, line in lines)).hexdigest()
    if lines[0][1].lstrip().startswith(b"["):
        return actor, [following(_listed_moves(environment, f"{path}:{number}", line)) for number, line in lines], []
    trajectories = list(read_trajectories(path))
    if other := next((each for each in trajectories if each.domain != environment.domain), None):
        raise UserError(f"{path}: {other.id} is a {other.domain} episode, not one of {environment.domain}")
    return actor, [following(recorded_moves(each), each.task) for each in trajectories], trajectories


def replay_jobs(environment: RealEnvironment, path: Path, seed: int) -> list[EpisodeJob]:
    actor, policies, trajectories = read_actions(environment, path)
    if unknown := {move.fault for each in trajectories for move in recorded_moves(each)} - {"", *environment.faults}:
        raise UserError(f"{path} has faults that this environment cannot cause: {', '.join(sorted(unknown))}")
    jobs = numbered_jobs(environment, policies, seed, actor)
    if not trajectories:
        return jobs
    return [replace(job, seed=each.meta.get("seed", job.seed)) for job, each in zip(jobs, trajectories, strict=True)]


def _listed_moves(environment: Environment, place: str, line: bytes) -> list[Move]:
    try:
        actions = json.loads(line)
    except ValueError as error:
        raise UserError(f"{place}: not JSON: {error}. Write each episode as one list on one line") from None
    if not isinstance(actions, list) or not actions:
        raise UserError(f"{place}: expected a list of actions")
    texts = [action if isinstance(action, str) else json.dumps(action, ensure_ascii=False) for action in actions]
    return [Move(environment.expand(text), stateful=None) for text in texts]


def read_task_lines(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    if not (tasks := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{path} has no tasks; write one a line")
    return tasks
