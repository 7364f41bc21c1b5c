"""Reasoning for shell sessions: what a command reads, and the state that earlier commands have left it in.

    wc -l todo.txt      todo.txt < list.txt     a file, the name it was written under, and its numbered lines
                        1 buy milk
                        2 call the dentist
    ls                  .: todo.txt notes       a folder's entries, the oldest first
    echo $HOST          HOST=example.org

Finding a file's lines and then counting, slicing or sorting them are two easy steps where the answer alone is one hard
step. A command that only writes gets no reasoning. The turn's own observation is never looked at.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from nextstate.data.actions import plain
from nextstate.data.shell_state import VARIABLE, FollowedShell, SimpleCommand
from nextstate.data.trajectory import Trajectory

_NOT_READING = {"echo", "printf", "touch", "mkdir", "rmdir", "rm", "cp", "mv", "ln", "cd", "chmod", "tee", "test", "["}
_MOST_LINES, _MOST_ENTRIES = 20, 40


@dataclass(frozen=True)
class Fact:
    text: str
    turns: frozenset[int]
    """The earlier turns that it rests on."""


def facts_by_turn(trajectory: Trajectory) -> list[list[Fact]]:
    state, found = FollowedShell(), []
    for turn in trajectory.turns:
        found.append(list(dict.fromkeys(_facts(state, plain(turn.action)))))
        state.add(turn)
    return found


def shell_written(trajectory: Trajectory) -> list[str]:
    """The reasoning for each turn."""
    return ["\n".join(fact.text for fact in facts) for facts in facts_by_turn(trajectory)]


def _facts(state: FollowedShell, line: str) -> Iterator[Fact]:
    for name in VARIABLE.findall(line):
        if name in state.variables:
            value, turn = state.variables[name]
            yield Fact(f"{name}={value}", frozenset([turn]))
    for command in state.commands(line):
        if command.target or command.words[0] in _NOT_READING or command.words[:2] == ["sed", "-i"]:
            if not command.is_piped and "|" not in line:
                return  # what follows on the line reads what this wrote
        elif command.words[0] in ("ls", "find"):
            yield from _listing(state, command)
        else:
            yield from _contents(state, command)


def _listing(state: FollowedShell, command: SimpleCommand) -> Iterator[Fact]:
    program, *rest = command.words
    name = next((word for word in rest[: 1 if program == "find" else None] if word[:1] != "-" and "*" not in word), ".")
    folder = state.path(name)
    if name == "." or ((entry := state.entries.get(folder)) and entry.is_folder):
        paths = state.under(folder, deep=program == "find" or "-R" in rest)[:_MOST_ENTRIES]
        changes = {min(state.entries[path].turns) for path in paths}
        changes |= {turn for path, turn in state.removals.items() if posixpath.dirname(path) == folder}
        yield Fact(" ".join([f"{name}:", *(posixpath.relpath(path, folder) for path in paths)]), frozenset(changes))


def _contents(state: FollowedShell, command: SimpleCommand) -> Iterator[Fact]:
    for name in command.words[1:]:
        if (entry := state.entries.get(state.path(name))) and not entry.is_folder:
            origin = f" < {entry.origin}" if entry.origin not in ("", posixpath.basename(name)) else ""
            lines = [f"{number} {line}" for number, line in enumerate((entry.lines or ())[:_MOST_LINES], 1)]
            yield Fact("\n".join([name + origin, *(["?"] if entry.lines is None else lines)]), entry.turns)
