"""One episode: let a policy act, replay it to derive the verifiers, and tag the turns."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from random import Random
from typing import Any

from nextstate.data.trajectory import Trajectory, Turn
from nextstate.data.verifiers import verify
from nextstate.envs.environment import Environment
from nextstate.envs.policy import Move, Policy, drive
from nextstate.envs.real import EnvironmentFailed, RealEnvironment
from nextstate.envs.variation import Window, derive_verifier, may_hash_the_clock


@dataclass(frozen=True)
class _Played:
    move: Move
    observation: str
    failed: bool


def record_episode(environment: Environment, policy: Policy, id: str, seed: int, replays: int = 1) -> Trajectory:
    """Without replays nothing shows what varies, so the turns get no verifier."""
    start = time.time()
    opening = environment.reset(seed)
    played: list[_Played] = []

    def step(move: Move) -> str:
        played.append(_play(environment, move))
        return played[-1].observation

    ending = drive(policy(opening, Random(seed)), step)
    if not played:
        raise EnvironmentFailed("the policy made no move")
    window = Window(start, time.time())
    if replays and any(may_hash_the_clock(turn.observation) for turn in played):
        time.sleep(1 - window.end % 1)
    runs = [replay(environment, seed, (turn.move for turn in played)) for _ in range(replays)]
    turns = [_turn(environment, seed, turn, seen, window) for turn, *seen in zip(played, *runs, strict=True)]
    meta = {**opening.meta, "seed": seed} | ({"answer": ending.answer} if ending.answer else {})
    if faults := {str(number): turn.move.fault for number, turn in enumerate(played) if turn.move.fault}:
        meta["faults"] = faults
    fields: dict[str, Any] = asdict(opening) | {"meta": meta}
    return Trajectory(id=id, domain=environment.domain, source="recorded", task=ending.task, turns=turns, **fields)


def replay(environment: Environment, seed: int, moves: Iterable[Move]) -> list[str]:
    """The observations of `moves` in a fresh episode."""
    environment.reset(seed)
    return [_play(environment, move).observation for move in moves]


def recorded_moves(trajectory: Trajectory) -> list[Move]:
    """The moves that repeat a trajectory, with its faults. What we did not record has its statefulness measured."""
    faults = trajectory.meta.get("faults", {})
    ours = "seed" in trajectory.meta and not trajectory.simulated
    return [
        Move(
            turn.action,
            "stateful" in turn.tags if ours else None,
            fault=faults.get(str(number), ""),
            instruction=turn.instruction,
        )
        for number, turn in enumerate(trajectory.turns)
    ]


def _play(environment: Environment, move: Move) -> _Played:
    if not isinstance(environment, RealEnvironment):
        return _Played(move, environment.step(move.action), False)
    if move.fault:
        environment.set_fault(move.fault, True)
    played = _Played(move, environment.step(move.action), environment.failed)
    if move.fault:
        environment.set_fault(move.fault, False)
    return played


def _turn(environment: Environment, seed: int, played: _Played, replays: list[str], window: Window) -> Turn:
    move = played.move
    real = environment if isinstance(environment, RealEnvironment) else None
    output_of = real.output if real else str
    output = output_of(played.observation)
    silent = not output.strip()
    stateful = move.stateful or any(text in output for text in move.recalls)
    if move.stateful is None and replays and not silent:
        rule = derive_verifier(output, list(map(output_of, replays)), window)
        stateful = bool(rule and not verify(rule, output, output_of(replay(environment, seed, [move])[0])))
    tags = {
        "stateful": stateful and not silent,
        "error": played.failed,
        "silent": silent,
        "control": bool(move.fault) and played.failed,
    }
    return Turn(
        action=move.action,
        observation=played.observation,
        instruction=real.faults[move.fault] if real and move.fault else "",
        tags=[tag for tag, holds in tags.items() if holds],
        verifier=derive_verifier(played.observation, replays, window) if replays else None,
    )
