"""asciinema recordings, versions 2 and 3. A turn is the keys up to an Enter, and the output until the next key."""

import re
from dataclasses import dataclass, field
from typing import Any

from nextstate.data.actions import timed_keys_action
from nextstate.data.importers.episode import UNANSWERED, LoggedEpisode
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import BadRecord, NotALog, dig, kind_name, text_of
from nextstate.data.importers.tally import Tally

_KEY_NAMES = {"\t": "Tab", "\x7f": "BSpace", "\x1b": "Escape", "\x00": "C-Space", "\x1b[3~": "DC", "\x1b[Z": "BTab"}
_KEY_NAMES |= {"\x1b[5~": "PPage", "\x1b[6~": "NPage", "\x1b[1~": "Home", "\x1b[4~": "End"}
for _final, _name in zip("ABCDHF", ("Up", "Down", "Right", "Left", "Home", "End"), strict=True):
    _KEY_NAMES |= {f"\x1b[{_final}": _name, f"\x1bO{_final}": _name}

_KEY = re.compile(r"\x1b\[[\d;]*[~A-Z]|\x1bO[A-Z]|[\x00-\x09\x0b-\x1f\x7f]|[^\x00-\x1f\x7f]*\n|[^\x00-\x1f\x7f]+")
# The terminal itself writes these to the input: answers to queries, focus changes and the brackets of a paste.
_NOT_TYPED = re.compile(r"\x1b\[(?:[?>][\d;$]*[cuy]|[\d;]+R|[IO]|20[01]~)|\x1b[\]P][^\x07\x1b]*(?:\x07|\x1b\\)")
_OUTPUT = re.compile(
    r"\x1b\[(?P<count>[0-?]*)[ -/]*(?P<command>[@-~])|\x1b[\]P][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]"
    r"|(?P<text>[^\x00-\x08\x0a-\x1f\x7f]+)|[\r\n\x08]"
)
_FULL_SCREEN = re.compile(r"\x1b\[\?(?:1049|1047|47)([hl])")
_PASSWORD_PROMPT = re.compile(r"pass(word|phrase)[^\n]*: *$", re.I)
_INTERRUPTS = ("\x03", "\x1a", "\x1c")
_MAX_COLUMN = 10_000


@dataclass
class _Turn:
    keys: list[tuple[float, str]] = field(default_factory=list)
    output: list[tuple[float, str]] = field(default_factory=list)
    entered: bool = False


def _render(output: str, prompt: str) -> str:
    """Apply line editing to terminal output that follows `prompt`, without wrapping, and return the text."""
    lines, line, column = [], prompt, len(prompt)
    for token in _OUTPUT.finditer(output):
        command, digits = token["command"], token["count"] or ""
        count = min(int(digits), _MAX_COLUMN) if digits.isdigit() and len(digits) < 9 else 0
        if text := token["text"]:
            line = line[:column].ljust(column) + text + line[column + len(text) :]
            column += len(text)
        elif token[0] == "\n":
            lines.append(line)
            line, column = "", 0
        elif token[0] == "\r" or command == "G":
            column = max(count - 1, 0)
        elif token[0] == "\b" or command == "D":
            column = max(column - (count or 1), 0)
        elif command == "C":
            column += count or 1
        elif command in ("K", "J"):
            line = line[:column] if count == 0 else " " * column + line[column:] if count == 1 else ""
        elif command == "P":
            line = line[:column] + line[column + (count or 1) :]
        elif command == "@":
            line = line[:column] + " " * (count or 1) + line[column:]
    return "\n".join([*(done.rstrip(" ") for done in lines), line])


def _action(turn: _Turn) -> str:
    """Build the keystroke action: runs of text and tmux's key names, each with the time that its output took."""
    parts: list[tuple[str, float]] = []
    in_text = False
    for time, typed in turn.keys:
        for key in _KEY.findall(typed):
            is_text = key == "\n" or (key[0] >= " " and key != "\x7f")
            if is_text and in_text:
                parts[-1] = (parts[-1][0] + key, time)
            elif is_text or len(key) > 1:
                parts.append((_KEY_NAMES.get(key, key), time))
            else:
                parts.append((_KEY_NAMES.get(key) or f"C-{chr(ord(key) + 64).lower()}", time))
            in_text = is_text and not key.endswith("\n")
    ends = [time for _, time in parts[1:]] + [turn.output[-1][0] if turn.output else parts[-1][1]]
    waits = [max(round(end - time, 1), 0.1) for (_, time), end in zip(parts, ends, strict=True)]
    # Only the wait after Enter or the last key is the terminal's. The others are the typist's.
    waited = [key.endswith("\n") or index == len(parts) - 1 for index, (key, _) in enumerate(parts)]
    return timed_keys_action(
        [(key, wait if kept else 0.1) for (key, _), wait, kept in zip(parts, waits, waited, strict=True)]
    )


def _split_turns(events: list[Any], relative: bool, tally: Tally) -> list[_Turn]:
    """Split events into turns at each Enter. The first turn has no keys, and holds the opening screen."""
    turns, time = [_Turn(entered=True)], 0.0
    for number, event in enumerate(events, 1):
        if isinstance(event, dict) and "version" not in event:
            tally.drop_unknown(kind_name(event), "events")
            continue
        if not isinstance(event, list) or [type(item) for item in event] not in ([float, str, str], [int, str, str]):
            raise BadRecord(f"event {number} is not [time, code, text]")
        moment, code, data = event
        if not 0 <= moment < 1e10 or (not relative and moment < time - 1):
            raise BadRecord(f"event {number} goes back in time")
        time = time + moment if relative else moment
        if code == "o":
            turns[-1].output.append((time, data))
        elif code == "i" and (typed := _NOT_TYPED.sub("", data).replace("\r\n", "\n").replace("\r", "\n")):
            # An interrupt belongs to the command that it interrupts.
            if turns[-1].entered and not (typed in _INTERRUPTS and turns[-1].keys):
                turns.append(_Turn())
            turns[-1].keys.append((time, typed))
            turns[-1].entered = typed.endswith(("\n", "\x04", *_INTERRUPTS))
        else:
            tally.ignore(code, "events")
    return turns


def _convert(lines: Any, context: Context) -> list[LoggedEpisode]:
    start = next((index for index, line in enumerate(lines) if not isinstance(line, dict) or "version" in line), 0)
    header, events = lines[start], lines[:start] + lines[start + 1 :]
    if not _is_header(header, context):
        raise BadRecord("the first line is not a header with `version` and the terminal's size")
    opening, *turns = _split_turns(events, header["version"] == 3, context.tally)
    if not turns:
        raise NotALog(
            "this recording has no input events, so it has no actions. "
            "Record with `asciinema rec --stdin` (`--capture-input` in version 3)"
        )
    screen = _render("".join(text for _, text in opening.output), "")
    episode = LoggedEpisode(task=text_of(header.get("title")), domain="terminal", initial_state=screen)
    full_screen = False
    for turn in turns:
        prompt, output = screen.rpartition("\n")[2], "".join(text for _, text in turn.output)
        screen = _render(output, prompt)
        if context.options.redact and _PASSWORD_PROMPT.search(prompt[-200:]):
            turn.keys = [(turn.keys[-1][0], "REDACTED_PASSWORD\n")]  # never echoed, but recorded
        switches = _FULL_SCREEN.findall(output)
        if full_screen or switches:
            episode.dropped["actions in full-screen programs"] += 1
            full_screen = switches[-1] == "h" if switches else True
        elif turn.output or turn is not turns[-1]:
            episode.add(_action(turn), screen.removeprefix(prompt))
        else:
            episode.dropped[UNANSWERED] += 1
    return [episode]


def _is_header(record: Any, context: Context) -> bool:
    return dig(record, "version") in (1, 2, 3) and (dig(record, "width") or dig(record, "term", "cols")) is not None


FORMAT = LogFormat("asciinema", _convert, is_piece=_is_header)
