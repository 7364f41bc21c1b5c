"""The default terminal explorer: files, folders and variables, with output that the history fully determines.

The shipped corpus is this explorer's output. Any change to what it draws means recording the corpus again.
"""

from collections.abc import Callable
from random import Random

from nextstate.data.actions import command_action
from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move, Moves

EXTENSIONS = ["txt", "md", "log", "csv", "cfg", "dat"]
TYPOS = ["cta", "caat", "lss", "ehco", "gerp", "haed", "tial", "touhc", "mkdri", "rmm"]
"""Plain words would not do as unknown commands: some machines have a `tree` or a `fish`."""

Draw = tuple[str, bool] | None
"""A command and whether its output depends on an earlier turn, or None where the shell's state offers no such thing."""


class Shell:
    """What the explorer believes about the shell. It chooses commands; observations come from the real one."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.cwd = ""
        self.folders: dict[str, dict[str, list[str]]] = {"": {}}
        """Folder, then file, then lines. The home folder is "", and the others lie directly in it."""
        self.variables: dict[str, str] = {}
        self.gone: list[str] = []
        self._names = iter(random.sample(WORDS, 100))

    @property
    def files(self) -> dict[str, list[str]]:
        return self.folders[self.cwd]

    def _new_file(self) -> str:
        return f"{next(self._names)}.{self.random.choice(EXTENSIONS)}"

    def _text(self) -> str:
        count = self.random.choices([1, 2, 3], [5, 4, 2])[0]
        return " ".join(
            str(self.random.randrange(100)) if self.random.random() < 0.12 else self.random.choice(WORDS)
            for _ in range(count)
        )

    def _pick(self, names: list[str]) -> str:
        return self.random.choice(names) if names else ""

    def _file(self) -> str:
        return self._pick([name for name, lines in self.files.items() if lines])

    def _folder(self) -> str:
        return "" if self.cwd else self._pick([name for name in self.folders if name])

    def write(self) -> Draw:
        name = (self.random.random() < 0.15 and self._file()) or self._new_file()
        text = self._text()
        self.files[name] = [text]
        if self.random.random() < 0.2:
            return f"echo {text} | tee {name}", False
        return f"echo {text} > {name}", False

    def append(self) -> Draw:
        if not (name := self._pick(list(self.files))):
            return None
        self.files[name].append(self._text())
        return f"echo {self.files[name][-1]} >> {name}", False

    def touch(self) -> Draw:
        name = self._new_file()
        self.files[name] = []
        return f"touch {name}", False

    def copy_or_move(self) -> Draw:
        if not (source := self._file()):
            return None
        program, target = self.random.choice(["cp", "mv"]), self._new_file()
        self.files[target] = list(self.files[source])
        if program == "mv":
            del self.files[source]
            self.gone.append(source)
        return f"{program} {source} {target}", False

    def remove(self) -> Draw:
        if len(self.files) < 2:
            return None
        name = self._pick(list(self.files))
        del self.files[name]
        self.gone.append(name)
        return f"rm {name}", False

    def make_folder(self) -> Draw:
        if len(self.folders) > 1:
            return None
        name = next(self._names)
        self.folders[name] = {}
        if self.random.random() < 0.4:
            self.cwd = name
            return f"mkdir {name} && cd {name}", False
        return f"mkdir {name}", False

    def change_folder(self) -> Draw:
        if len(self.folders) == 1:
            return None
        self.cwd = self._folder()
        return f"cd {self.cwd or '..'}", False

    def assign(self) -> Draw:
        name = next(self._names)
        self.variables[name] = self._text().split()[0]
        return f"{self.random.choice(['', 'export '])}{name}={self.variables[name]}", False

    def cat(self) -> Draw:
        return (f"cat {name}", True) if (name := self._file()) else None

    def slice(self) -> Draw:
        program = self.random.choice(["head", "tail"])
        return (f"{program} -n {self.random.choice([1, 1, 2])} {name}", True) if (name := self._file()) else None

    def count(self) -> Draw:
        if not (name := self._pick(list(self.files))):
            return None
        return f"wc {self.random.choice(['-l', '-l', '-w'])} {name}", True

    def grep(self) -> Draw:
        if not (name := self._file()):
            return None
        return f"grep {self._pick(' '.join(self.files[name]).split())} {name}", True

    def pipe(self) -> Draw:
        if not (name := self._file()):
            return None
        return self.random.choice([f"cat {name} | wc -l", f"cat {name} | tail -n 1", "ls | wc -l"]), True

    def ls(self) -> Draw:
        if not self.files:
            return None
        return f"ls {self._pick(list(self.files))}" if self.random.random() < 0.25 else "ls", True

    def expand(self) -> Draw:
        return (f"echo ${name}", True) if (name := self._pick(list(self.variables))) else None

    def pwd(self) -> Draw:
        return ("pwd", bool(self.cwd)) if self.cwd or self.random.random() < 0.2 else None

    def echo(self) -> Draw:
        return f"echo {self._text()}", False

    def missing(self) -> Draw:
        """The same error as in a fresh shell, even for a file that once existed, so it does not count as stateful."""
        elsewhere = [name for folder, files in self.folders.items() if folder != self.cwd for name in files]
        name = (self.random.random() < 0.7 and self._pick(self.gone + elsewhere)) or self._new_file()
        program = self.random.choice(["cat", "cat", "cat", "ls", "rm", "wc -l", "head -n 1", "cd"])
        return f"{program} {name.partition('.')[0] if program == 'cd' else name}", False

    def mistype(self) -> Draw:
        return f"{self.random.choice(TYPOS)} {self._file() or self._new_file()}", False

    def misuse(self) -> Draw:
        if folder := self._folder():
            return f"{self.random.choice(['mkdir', 'cat', 'rm'])} {folder}", True
        return (f"cd {name}", True) if (name := self._file()) else None


CHANGES: dict[Callable[[Shell], Draw], float] = {
    Shell.write: 8,
    Shell.append: 7,
    Shell.copy_or_move: 3.5,
    Shell.assign: 2.5,
    Shell.make_folder: 2.5,
    Shell.change_folder: 4,
    Shell.remove: 3,
    Shell.touch: 1,
}
QUERIES: dict[Callable[[Shell], Draw], float] = {
    Shell.cat: 36,
    Shell.slice: 11,
    Shell.ls: 11,
    Shell.count: 7,
    Shell.grep: 6,
    Shell.pipe: 4,
    Shell.expand: 18,
    Shell.pwd: 6,
    Shell.echo: 5,
    Shell.missing: 10,
    Shell.mistype: 1.5,
    Shell.misuse: 3,
}
PRONE_TO: dict[Callable[[Shell], Draw], str] = {
    **dict.fromkeys([Shell.write, Shell.append, Shell.touch, Shell.copy_or_move, Shell.make_folder], "read_only"),
    **dict.fromkeys([Shell.cat, Shell.slice, Shell.count, Shell.grep], "unreadable"),
}


def explore(opening: Opening, random: Random) -> Moves:
    shell = Shell(random)
    weights = CHANGES | QUERIES
    asked: set[str] = set()
    for turn in range(random.randint(10, 14)):
        while True:
            kind = random.choices(list(weights), list(weights.values()))[0] if turn else Shell.write
            # A query repeated with nothing changed in between would be answered by copying.
            if (draw := kind(shell)) and (kind in CHANGES or draw[0] not in asked):
                break
        command, stateful = draw
        asked = set() if kind in CHANGES else asked | {command}
        yield Move(command_action(command), stateful, prone_to=PRONE_TO.get(kind, ""))
    return None
