"""Verifiers from reality: compare an observation with its replays, and free the fields that vary."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from nextstate.data.verifiers import FORMATS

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
class Window:
    """When an episode ran, in seconds since the epoch."""

    start: float
    end: float

    def days(self) -> list[datetime]:
        """Every date that it was then, in any time zone or once converted to another."""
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


def may_hash_the_clock(observation: str) -> bool:
    """A commit's hash depends on the second that it was made in, so a replay in the same second would not vary."""
    return bool(_HASH.search(observation))


def derive_verifier(truth: str, replays: Sequence[str], window: Window) -> dict[str, Any] | None:
    """The rule that accepts `truth` and its replays, or None where they have too little in common for one."""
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
        # With no other reading of the clock beside it, a weekday is just a word.
        varying = []
    if sum(end - start for start, end, name in varying if name == "text") * 2 > len(truth):
        return None
    return {"kind": "fields", "varying": [list(span) for span in varying]} if varying else {"kind": "exact"}


def _spans(line: str, rivals: list[str], window: Window) -> list[Span]:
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
    """The format of a field that a replay moments later agrees on, and one on another day would not."""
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
