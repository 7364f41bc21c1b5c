"""The turns that a run trained on, up to a bound: what the nearest-turn baseline searches, and what is "seen"."""

import random
from dataclasses import dataclass, field

from nextstate.data.prepared import Prepared
from nextstate.data.settings import Pool
from nextstate.data.trajectory import Trajectory
from nextstate.progress import progress

MAX_TURNS = 250_000
MAX_CHARACTERS = 256_000_000
_TRAINING_POOLS: tuple[Pool, ...] = ("cpt", "sft", "rl")


@dataclass(frozen=True, slots=True)
class TrainingTurn:
    domain: str
    action: str
    observation: str
    previous: str
    """What the agent was looking at."""


@dataclass
class TrainingTurns:
    turns: list[TrainingTurn] = field(default_factory=list)
    complete: bool = True
    """False if the pools outgrew the bound, and these are a random sample of their trajectories."""
    _contents: set[int] = field(default_factory=set)

    def add(self, trajectory: Trajectory) -> None:
        self._contents.add(_content(trajectory))
        for index, turn in enumerate(trajectory.turns):
            self.turns.append(TrainingTurn(trajectory.domain, turn.action, turn.observation, screen(trajectory, index)))

    def __contains__(self, trajectory: Trajectory) -> bool:
        return _content(trajectory) in self._contents


def screen(trajectory: Trajectory, turn: int) -> str:
    """The last that the environment showed before `turn`."""
    return trajectory.turns[turn].state or (trajectory.turns[turn - 1].observation if turn else "")


def read_training_turns(prepared: Prepared) -> TrainingTurns:
    pools = [prepared.pool(name) for name in _TRAINING_POOLS if prepared.size(name)]
    total = sum(map(len, pools))
    places = random.Random(0).sample(range(total), min(total, MAX_TURNS))
    training, characters = TrainingTurns(complete=len(places) == total), 0
    with progress("Reading the training turns", len(places)) as advance:
        for place in places:
            if len(training.turns) >= MAX_TURNS or characters >= MAX_CHARACTERS:
                training.complete = False
                break
            for pool in pools:
                if place < len(pool):
                    break
                place -= len(pool)
            training.add(trajectory := pool[place])
            characters += sum(len(turn.action) + len(turn.observation) + len(turn.state) for turn in trajectory.turns)
            advance()
    return training


def _content(trajectory: Trajectory) -> int:
    return hash(tuple((turn.action, turn.observation) for turn in trajectory.turns))
