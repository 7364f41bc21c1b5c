"""Record simulated episodes, with the real recorder's policies, journal and resuming."""

import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random

from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.envs.agent import GIVEN, opening_for_agent
from nextstate.envs.environment import Opening
from nextstate.envs.isolated import Isolated
from nextstate.envs.jobs import explorer, following
from nextstate.envs.policy import Move, Moves, Policy, drive
from nextstate.envs.real import EnvironmentFailed, RealEnvironment
from nextstate.envs.recorder import EpisodeJob, Summary, produce
from nextstate.errors import UserError
from nextstate.simulator.control import Control
from nextstate.simulator.simulator import Simulator

DEFAULT_WORKERS = 32
_KEPT_META = ("origin", "world", "question")


@dataclass(frozen=True)
class Conditions:
    """The settings that all episodes of a run share."""

    domain: str
    outline: RealEnvironment | None = None
    """Gives the opening of a job that has no start. It is only reset, and runs no action."""
    instruction: str = ""
    controls: Sequence[str | Control] = ()
    temperature: float = 0.0


def read_starts(path: Path, domain: str) -> list[Trajectory]:
    if not (starts := list(read_trajectories(path))):
        raise UserError(f"{path} has no starts; write some with `nextstate scale`")
    for start in starts:
        plan = start.meta.get("plan", [])
        if start.domain != domain:
            raise UserError(f"{path}: {start.id} is a {start.domain} episode, not one of {domain}")
        if not isinstance(plan, list) or not all(isinstance(action, str) for action in plan):
            raise UserError(f"{path}: the meta.plan of {start.id} must be a list of actions, each as text")
    return starts


def planned(start: Trajectory) -> Policy:
    """Return a policy that follows the start's plan."""
    if not start.meta.get("plan"):
        raise UserError(f"the start {start.id} has no plan of actions, so pass --agent URL and --agent-model NAME")
    return following([Move(action) for action in start.meta["plan"]], start.task)


def wary_explorer(outline: RealEnvironment) -> Policy:
    """Return the explorer as a policy that loses the episode if it cannot parse a simulated observation."""

    def explore(opening: Opening, random: Random) -> Moves:
        try:
            return (yield from explorer(outline)(opening, random))
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise EnvironmentFailed(f"the explorer could not read a simulated observation: {error!r}") from None

    return explore


def record_simulated(
    simulator: Simulator, conditions: Conditions, jobs: Sequence[EpisodeJob], out: Path, workers: int | None = None
) -> Summary:
    """Record the jobs that are not yet in `out`. Episodes run concurrently, so that their steps share batches."""
    real = Isolated(conditions.outline) if conditions.outline else None
    faults, resetting = real.faults if real else {}, threading.Lock()

    def begin(job: EpisodeJob) -> Trajectory:
        if job.start:
            return job.start
        if not real:
            return simulator.episode(conditions.domain).trajectory
        with resetting:
            return Trajectory(id=job.id, domain=conditions.domain, turns=[], **asdict(real.reset(job.seed)))

    def play(job: EpisodeJob) -> Trajectory:
        start = begin(job)
        given = [turn.model_copy(update={"tags": [GIVEN], "verifier": None}) for turn in start.turns]
        with simulator.episode_like(
            start,
            instruction="\n\n".join(filter(None, [start.instruction, conditions.instruction])),
            hidden_state=start.meta.get("hidden_state", ""),
            controls=conditions.controls,
            temperature=conditions.temperature,
            seed=job.seed,
        ) as episode:
            for turn in given:
                episode.observe(turn.action, turn.observation, turn.instruction)
            moves = job.policy(opening_for_agent(start.model_copy(update={"turns": given})), Random(job.seed))
            ending = drive(moves, lambda move: episode.step(move.action, faults.get(move.fault, move.instruction)))
            played = episode.trajectory
        if not (new := played.turns[len(given) :]):
            raise EnvironmentFailed("the policy made no move")
        meta = played.meta | {key: start.meta[key] for key in _KEPT_META if key in start.meta} | {"seed": job.seed}
        meta |= {"answer": ending.answer} if ending.answer else {}
        return played.model_copy(update={"id": job.id, "task": ending.task, "meta": meta, "turns": given + new})

    try:
        count = min(workers or DEFAULT_WORKERS, len(jobs))
        return produce(f"simulate {conditions.domain}", [play] * count, jobs, out)
    finally:
        if real:
            real.close()
