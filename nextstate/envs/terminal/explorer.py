"""The `basic` and `careless` terminal explorers: files, folders and variables, with output that the history determines.

`builtin:terminal` is the basic explorer's output. Any change to what it draws means recording that corpus again.
"""

from collections.abc import Callable
from random import Random

from nextstate.data.actions import command_action
from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move, Moves, phrase
from nextstate.envs.sandbox import FILE_FAULTS

EXTENSIONS = ["txt", "md", "log", "csv", "cfg", "dat"]
TYPOS = ["cta", "caat", "lss", "ehco", "gerp", "haed", "tial", "touhc", "mkdri", "rmm"]
"""Unknown commands. Ordinary words are unsafe for this, since some machines have a `tree` or a `fish`."""

Draw = tuple[str, bool] | None
"""A command and whether its output depends on an earlier turn, or None if the shell's state allows no such command."""
_CHANGES = {
    "echo {text} > {file}": 3,
    "echo {text} >> {file}": 6,
    "rm {file}": 3,
    "cp {file} {other}": 3,
    "mv {file} {other}": 3,
    "{variable}={word}": 1,
    "echo ${variable} > {file}": 0.5,
}
_QUERIES = {"cat {file}": 12, "ls": 3, "echo ${variable}": 1.5, "echo ${word}": 0.5}
_SLIPS = {"{typo} {file}": 0.3, "{word}.txt": 0.2, "cp {file}": 0.2, "mv {file}": 0.2, "echo {file}": 0.3}
_NEW_NAME, _SAME_NAME, _REPEAT = 0.2, 0.1, 0.25


class ShellState:
    """The basic explorer's model of the shell. It only chooses commands; observations come from the real shell."""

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
        """Use a missing file. A fresh shell gives the same error, so this is not stateful even if it existed."""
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


CHANGES: dict[Callable[[ShellState], Draw], float] = {
    ShellState.write: 8,
    ShellState.append: 7,
    ShellState.copy_or_move: 3.5,
    ShellState.assign: 2.5,
    ShellState.make_folder: 2.5,
    ShellState.change_folder: 4,
    ShellState.remove: 3,
    ShellState.touch: 1,
}
QUERIES: dict[Callable[[ShellState], Draw], float] = {
    ShellState.cat: 36,
    ShellState.slice: 11,
    ShellState.ls: 11,
    ShellState.count: 7,
    ShellState.grep: 6,
    ShellState.pipe: 4,
    ShellState.expand: 18,
    ShellState.pwd: 6,
    ShellState.echo: 5,
    ShellState.missing: 10,
    ShellState.mistype: 1.5,
    ShellState.misuse: 3,
}
PRONE_TO: dict[Callable[[ShellState], Draw], str] = {
    **dict.fromkeys(
        [ShellState.write, ShellState.append, ShellState.touch, ShellState.copy_or_move, ShellState.make_folder],
        "read_only",
    ),
    **dict.fromkeys([ShellState.cat, ShellState.slice, ShellState.count, ShellState.grep], "unreadable"),
}


def explore(opening: Opening, random: Random) -> Moves:
    shell = ShellState(random)
    weights = CHANGES | QUERIES
    asked: set[str] = set()
    for turn in range(random.randint(10, 14)):
        while True:
            kind = random.choices(list(weights), list(weights.values()))[0] if turn else ShellState.write
            # Skip a query that was made since the last change, as a model could simply copy its answer.
            if (draw := kind(shell)) and (kind in CHANGES or draw[0] not in asked):
                break
        command, stateful = draw
        asked = set() if kind in CHANGES else asked | {command}
        yield Move(command_action(command), stateful, prone_to=PRONE_TO.get(kind, ""))
    return None


def explore_carelessly(random: Random, faults: float) -> Moves:
    """Run file commands on a few names, whether or not they exist. A share `faults` of them runs under a fault.

    The basic explorer seldom errs, so a model of its episodes expects every file to exist, and no line to be written
    twice. An agent that is still learning finds such gaps, and is rewarded for them.
    """
    variable, *words = random.sample(WORDS, 7)
    # Names share stems and extensions, and texts share words, so that a model must read the whole of each.
    names = [f"{stem}.{extension}" for extension in random.sample(EXTENSIONS, 2) for stem in words[:4]]
    forms, files = _CHANGES | _QUERIES | _SLIPS, list[str]()

    def name(known: list[str]) -> str:
        return random.choice(known[-3:] if known and random.random() > _NEW_NAME else names)

    def move(command: str, stateful: bool) -> Move:
        fault = random.choice(list(FILE_FAULTS)) if random.random() < faults else ""
        return Move(command_action(command), stateful, fault=fault)

    form = random.choice(["echo {text} > {file}"] * 3 + ["{variable}={word}"])
    for turn in range(random.randint(3, 7)):
        file = name(files)
        others = [] if random.random() < 0.5 else [each for each in files if each != file]
        other = file if random.random() < _SAME_NAME else name(others)
        text = random.choice([random.choice(words[4:]), phrase(random, 2)])
        parts = {"text": text, "word": random.choice(words[4:]), "typo": random.choice(TYPOS)}
        command = form.format(file=file, other=other, variable=variable, **parts)
        yield move(command, form in _QUERIES and ("{file}" not in form or file in files))
        while turn and form in _CHANGES and random.random() < _REPEAT:
            yield move(command, True)
        files += [each for each in dict.fromkeys([file, other]) if each in command and each not in files]
        (form,) = random.choices(list(forms), list(forms.values()))
    for file in random.sample(files, min(len(files), 3)):
        yield move(f"cat {file}", True)
    return None
