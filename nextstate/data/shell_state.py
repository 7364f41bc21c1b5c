"""The files, folders and variables that a shell session has made, followed through its commands without running them.

It knows `echo`, `printf`, `cat`, `tee`, `touch`, `mkdir`, `cp`, `mv`, `ln`, `rm`, `cd`, `sed -i` and assignments. A
file that anything else writes has an unknown content, until `cat` shows it. So has one whose text needs a format, a
substitution or a variable from outside the session.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from nextstate.data.actions import plain
from nextstate.data.loss_mask import content
from nextstate.data.trajectory import Turn

HOME = "/~"
"""Stands for the home folder, where the session is taken to start."""
_HOME = re.compile(r"^(~|/home/[^/]+|/root)(?=/|$)")
_WORD = re.compile(r"""2>\S+|>&\d|&&|\|\||>>|<<|[|;<>]|(?:'[^']*'|"(?:\\.|[^"\\])*"|[^\s|&;<>])+""")
_QUOTED = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|([^'"]+)""")
VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)")
_SUBSTITUTION = re.compile(r"s/([\w ]+)/([\w ]*)/(g?)")
_DOCUMENT = re.compile(r"""(<<\s*['"]?(\w+)['"]?[^\n]*)\n(.*?)^\2$""", re.DOTALL | re.MULTILINE)
_UNKNOWN_TEXT = re.compile(r"^-\w|\$[\w({?]|`")
_REFUSAL = re.compile(r"^[\w-]+: .*(No such|cannot|failed|not found|Is a|Not a|omitting|same file)", re.MULTILINE)


@dataclass(frozen=True)
class ShellEntry:
    turns: frozenset[int]
    """The turns that made it what it is."""
    is_folder: bool = False
    lines: tuple[str, ...] | None = ()
    """None if they are unknown."""
    origin: str = ""
    """The name that it was first written under, if it was copied or moved since."""


@dataclass(frozen=True)
class SimpleCommand:
    words: list[str]
    """Without quotes, and with variables put in."""
    target: str = ""
    """Where its output is redirected."""
    appends: bool = False
    is_piped: bool = False


class FollowedShell:
    def __init__(self) -> None:
        self.cwd, self._turn = HOME, 0
        self.entries: dict[str, ShellEntry] = {}
        """By absolute path, the oldest first."""
        self.variables: dict[str, tuple[str, int]] = {}
        """Each value, with the turn that set it."""
        self.removals: dict[str, int] = {}
        """The turn in which each path last went away."""

    def path(self, word: str) -> str:
        return posixpath.normpath(posixpath.join(self.cwd, _HOME.sub(HOME, word)))

    def under(self, folder: str, deep: bool = False) -> list[str]:
        inside = [path for path in self.entries if path.startswith(folder + "/")]
        return inside if deep else [path for path in inside if posixpath.dirname(path) == folder]

    def commands(self, line: str) -> Iterator[SimpleCommand]:
        """Lazily, so that each sees the variables that those before it have set."""
        words, target, appends, is_piped = list[str](), "", False, False
        tokens = iter([*_WORD.findall(_without_documents(line).replace("\n", ";")), ";"])
        for token in tokens:
            if token in (">", ">>"):
                target, appends = self._unquoted(next(tokens)), token == ">>"
            elif token in ("&&", "||", ";", "|"):
                if words:
                    yield SimpleCommand(words, target, appends, is_piped)
                words, target, appends, is_piped = [], "", False, token == "|"
            elif token != "<" and not token.startswith(("2>", ">&")):
                words.append(self._unquoted(token))

    def add(self, turn: Turn) -> None:
        """Follow a turn's effects, unless the shell refused it."""
        line, output = plain(turn.action), content(turn)[1]
        printed: ShellEntry | None = None
        for command in () if _REFUSAL.search(output) else self.commands(line):
            printed = self._run(command, printed if command.is_piped else None, line)
            if command.target:
                self._write(command.target, printed, command.appends)
        shown = re.fullmatch(r"cat (\S+)", line)
        if shown and (known := self.entries.get(path := self.path(shown[1]))) and known.lines is None:
            self.entries[path] = replace(known, lines=tuple(output.splitlines()))
        self._turn += 1

    def _unquoted(self, token: str) -> str:
        def expanded(text: str) -> str:
            return VARIABLE.sub(lambda name: self.variables.get(name[1], (name[0],))[0], text)

        return "".join(single or expanded(double or bare) for single, double, bare in _QUOTED.findall(token))

    def _run(self, command: SimpleCommand, piped: ShellEntry | None, line: str) -> ShellEntry | None:
        """Carry out what it changes. Returns what it prints, if that is known."""
        program, *rest = command.words
        names = [word for word in rest if not word.startswith("-")]
        paths = [match for name in names for match in self._matches(self.path(name))]
        match program:
            case "echo" | "printf":
                text = " ".join(rest[rest[:1] == ["-e"] :])
                escapes = program == "printf" or rest[:1] == ["-e"]
                if _UNKNOWN_TEXT.search(text) or (program == "printf" and "%" in text):
                    return None
                return self._text(text.replace("\\n", "\n").splitlines() if escapes else [text])
            case "cat" if document := "<<" in rest and _DOCUMENT.search(line):
                return None if _UNKNOWN_TEXT.search(document[3]) else self._text(document[3].splitlines())
            case "cat":
                return self._joined([self.entries.get(path) for path in paths] or [piped])
            case "tee" if names:
                self._write(names[0], piped, "-a" in rest)
                return piped
            case "touch" | "mkdir":
                for path in paths[bool({"-m", "-d", "-t", "-r"} & {*rest}) :]:  # those flags take a value
                    self._create(path, is_folder=program == "mkdir")
            case "cp" | "mv" | "ln":
                for source in paths[:-1]:
                    self._copy(source, paths[-1], moves=program == "mv")
            case "rm" | "rmdir":
                for path in paths:
                    self._remove(path)
            case "cd":
                self.cwd = paths[0] if paths else HOME
            case "sed" if "-i" in rest:
                for name in names[1:]:
                    for path in self._matches(self.path(name)):
                        self._edit(names[0], path)
            case "unset":
                self.variables = {name: value for name, value in self.variables.items() if name not in names}
            case _ if assigned := _ASSIGNMENT.fullmatch(command.words[-1] if program == "export" else program):
                self.variables[assigned[1]] = assigned[2], self._turn
        return None

    def _matches(self, pattern: str) -> list[str]:
        siblings = self.under(posixpath.dirname(pattern)) if "*" in pattern else []
        return sorted(path for path in siblings if fnmatchcase(path, pattern)) or [pattern]

    def _text(self, lines: list[str]) -> ShellEntry:
        return ShellEntry(frozenset([self._turn]), lines=tuple(lines))

    def _joined(self, parts: list[ShellEntry | None]) -> ShellEntry:
        turns = frozenset([self._turn]).union(*(part.turns for part in parts if part))
        texts = [part.lines for part in parts if part and part.lines is not None]
        return ShellEntry(turns, lines=sum(texts, ()) if len(texts) == len(parts) else None)

    def _write(self, name: str, printed: ShellEntry | None, appends: bool) -> None:
        if (path := self.path(name)) != "/dev/null":
            before = self.entries.get(path) if appends else None
            written = self._joined([before, printed] if before else [printed])
            self.entries[path] = replace(written, origin=before.origin if before else "")

    def _create(self, path: str, is_folder: bool) -> None:
        if (parent := posixpath.dirname(path)).startswith(HOME + "/"):
            self._create(parent, is_folder=True)
        self.entries.setdefault(path, ShellEntry(frozenset([self._turn]), is_folder))

    def _copy(self, source: str, target: str, moves: bool) -> None:
        if target in (HOME, self.cwd) or ((there := self.entries.get(target)) and there.is_folder):
            target = f"{target}/{posixpath.basename(source)}"
        unknown = ShellEntry(frozenset(), lines=None)
        for path in [source, *self.under(source, deep=True)]:
            entry = self.entries.get(path, unknown)
            copy = replace(entry, turns=entry.turns | {self._turn}, origin=entry.origin or posixpath.basename(path))
            self.entries[target + path.removeprefix(source)] = copy
        if moves:
            self._remove(source)

    def _remove(self, path: str) -> None:
        for gone in [path, *self.under(path, deep=True)]:
            if self.entries.pop(gone, None):
                self.removals[gone] = self._turn

    def _edit(self, script: str, path: str) -> None:
        if entry := self.entries.get(path):
            lines, plain_text = None, _SUBSTITUTION.fullmatch(script)
            if plain_text and entry.lines is not None:
                old, new, everywhere = plain_text.groups()
                lines = tuple(line.replace(old, new, -1 if everywhere else 1) for line in entry.lines)
            self.entries[path] = replace(entry, turns=entry.turns | {self._turn}, lines=lines)


def _without_documents(line: str) -> str:
    """A here-document's text is no command."""
    return _DOCUMENT.sub(r"\1", line)
