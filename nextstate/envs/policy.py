"""Policies, which choose an episode's actions. A policy is a generator that yields moves and is sent observations."""

from collections.abc import Callable, Container, Generator, Iterable
from dataclasses import dataclass, replace
from importlib.resources import files
from random import Random

from nextstate.envs.environment import Opening

WORDS = files("nextstate.envs").joinpath("words.txt").read_text(encoding="utf-8").split()
"""The words that explorers use for names and contents. The shipped terminal corpora depend on their order."""


@dataclass(frozen=True)
class Move:
    action: str
    stateful: bool | None = False
    """Whether the output depends on an earlier turn. With None the recorder measures it, which costs a reset."""
    recalls: tuple[str, ...] = ()
    """Text entered in earlier turns. An output that shows any of it is stateful too."""
    prone_to: str = ""
    """A fault of the environment that would make this action fail."""
    fault: str = ""
    """The fault to cause while this action runs."""
    instruction: str = ""
    """The simulation instruction that describes the fault, for when the environment is a simulator."""


@dataclass(frozen=True)
class Outcome:
    task: str = ""
    answer: str = ""
    """What the agent reported when it was done."""


Moves = Generator[Move, str, Outcome | str | None]
"""One episode's moves. The generator may return the task that it pursued, alone or with its answer."""
Policy = Callable[[Opening, Random], Moves]


def phrase(random: Random, most: int = 3) -> str:
    return " ".join(random.sample(WORDS, random.randint(1, most)))


def scripted(moves: Iterable[Move], task: str = "") -> Moves:
    """Yield fixed moves, whatever their observations."""
    for move in moves:  # noqa: UP028 - `yield from` would pass the observations on, which a list cannot take
        yield move
    return task


def drive(moves: Moves, step: Callable[[Move], str]) -> Outcome:
    """Carry out every move with `step`, which returns its observation."""
    try:
        move = next(moves)
        while True:
            move = moves.send(step(move))
    except StopIteration as end:
        return end.value if isinstance(end.value, Outcome) else Outcome(end.value or "")


def with_faults(moves: Moves, faults: Container[str], share: float, random: Random) -> Moves:
    """Run a share of the moves that are `prone_to` a fault under that fault first.

    The move is then repeated without the fault, so the explorer's model of the state stays correct.
    """
    try:
        move = next(moves)
        while True:
            if move.prone_to in faults and random.random() < share:
                yield replace(move, fault=move.prone_to, stateful=False, recalls=())
            move = moves.send((yield move))
    except StopIteration as end:
        return end.value
