"""Record one episode: let a policy act, replay its actions, and tag the turns.

A turn's verifier comes from comparing its observation with the replays. Fields that differ between them, or that show
the current date or time, may take any value of their format. The rest must match.
"""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import takewhile
from random import Random
from typing import Any

from nextstate.data.trajectory import Trajectory, Turn
from nextstate.data.verifiers import FORMATS, verify
from nextstate.envs.environment import Environment
from nextstate.envs.policy import Move, Policy, drive
from nextstate.envs.real import EnvironmentFailed, RealEnvironment

Span = tuple[int, int, str]

_TOKEN = re.compile(
    r"(?:{date})(?!\d)|T(?=\d\d:)|{time}|(?:{uuid}|{address}|{hex})\b|{number}(?=(?:m?s)?\b)|{word}|{space}|.".format(
        **FORMATS
    )
)
_DURATION = re.compile(r"\d+\.\d+m?s\b")
_CLOCK_HINT = re.compile("|".join([FORMATS["date"], FORMATS["time"], FORMATS["weekday"], _DURATION.pattern]))
_HASH = re.compile(rf"\b{FORMATS['hex']}\b")
DAY = 86_400


@dataclass(frozen=True)
class _Played:
    move: Move
    observation: str
    failed: bool


@dataclass(frozen=True)
class Window:
    """When an episode ran, in seconds since the epoch."""

    start: float
    end: float

    def days(self) -> list[datetime]:
        """Return every date that the episode could show, in any time zone or after conversion to another."""
        return [datetime.fromtimestamp(self.start + shift * DAY, UTC) for shift in range(-2, 3)]

    def shows_date(self, text: str) -> bool:
        text = re.sub(r" +0?", " ", text)
        return any(text in (f"{day:%Y-%m-%d}", f"{day:%b} {day.day}") for day in self.days())

    def shows_time(self, text: str) -> bool:
        hours, minutes, *seconds = map(float, text.split(":"))
        # Time zones differ by quarters of an hour. Without seconds that would match too much, so only UTC counts.
        period, slack = (900, 1) if seconds else (DAY, 60)
        elapsed = (hours * 3600 + minutes * 60 + sum(seconds) - self.start + slack) % period
        return elapsed <= self.end - self.start + slack + 1


def record_episode(environment: Environment, policy: Policy, id: str, seed: int, replays: int = 1) -> Trajectory:
    """Play one episode and return its trajectory. With `replays=0` its turns get no verifier."""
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
    """Return the moves that repeat a trajectory, with its faults. Only our own recordings' tags are trusted."""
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


def may_hash_the_clock(observation: str) -> bool:
    """Whether the text has a hash. A commit's depends on the time, so its replay must wait for the next second."""
    return bool(_HASH.search(observation))


def derive_verifier(truth: str, replays: Sequence[str], window: Window) -> dict[str, Any] | None:
    """Return a verifier that accepts `truth` and its replays, or None if they have too little in common."""
    lines = truth.split("\n")
    others = [replay.split("\n") for replay in replays]
    if any(len(other) != len(lines) for other in others):
        return None
    varying: list[Span] = []
    offset = 0
    for line, *rivals in zip(lines, *others, strict=True):
        varying += [(offset + start, offset + end, name) for start, end, name in _spans(line, rivals, window)]
        offset += len(line) + 1
    if all(name == "weekday" for _, _, name in varying) and all(replay == truth for replay in replays):
        # Without a date or time in the observation, a weekday is treated as an ordinary word.
        varying = []
    if sum(end - start for start, end, name in varying if name == "text") * 2 > len(truth):
        return None
    return {"kind": "fields", "varying": [list(span) for span in varying]} if varying else {"kind": "exact"}


def _spans(line: str, rivals: list[str], window: Window) -> list[Span]:
    """Return the spans of a line that vary, each with its format."""
    if all(rival == line for rival in rivals) and not _CLOCK_HINT.search(line):
        return []
    tokens = list(_TOKEN.finditer(line))
    rival_tokens = [_TOKEN.findall(rival) for rival in rivals]
    if any(len(rival) != len(tokens) for rival in rival_tokens):
        return [_differing_middle([[token[0] for token in tokens], *rival_tokens])]
    spans = []
    for token, *seen in zip(tokens, *rival_tokens, strict=True):
        values = {token[0], *seen}
        if len(values) > 1:
            name = next(name for name, form in FORMATS.items() if all(re.fullmatch(form, value) for value in values))
            if name == "hex" and len(set(map(len, values))) > 1:
                name = "word"
        else:
            name = _clock_reading(token, window)
        if name:
            spans.append((token.start(), token.end(), name))
    return spans


def _common_start(lines: list[list[str]]) -> list[str]:
    return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*lines, strict=False))]


def _differing_middle(lines: list[list[str]]) -> Span:
    head = _common_start(lines)
    tail = _common_start([line[len(head) :][::-1] for line in lines])
    return len("".join(head)), len("".join(lines[0])) - len("".join(tail)), "text"


def _clock_reading(token: re.Match[str], window: Window) -> str:
    """Return the format of a token that shows the clock. Replays agree on its value, but a later run will not."""
    text = token[0]
    if re.fullmatch(FORMATS["date"], text) and window.shows_date(text):
        return "date"
    if re.fullmatch(FORMATS["time"], text) and window.shows_time(text):
        return "time"
    if re.fullmatch(FORMATS["weekday"], text):
        return "weekday"
    if _DURATION.match(token.string, token.start()):
        return "number"
    dates = re.findall(FORMATS["date"], token.string) if text == f"{window.days()[2]:%Y}" else []
    return "number" if any(map(window.shows_date, dates)) else ""
