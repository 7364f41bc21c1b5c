"""The open explorer's everyday commands, and what it believes about the files, folders and variables that they leave.

The beliefs only choose commands that make sense. Where they are wrong, the real shell's answer is still recorded.
"""

import posixpath
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from nextstate.envs.sandbox import HOME, SYSTEM_PATH
from nextstate.envs.terminal.open_text import Writer

_MISTYPED = ["cat", "ls", "echo", "mkdir", "touch", "grep", "python", "git", "clear", "head", "pwd", "whoami"]


class Inapplicable(Exception):
    """The shell's state offers nothing for this kind of command, such as a file to read."""


@dataclass(frozen=True)
class File:
    lines: tuple[str, ...]
    style: Callable[[], str]


class OpenShell:
    """Each public method without arguments returns one command line. Paths are held absolute."""

    def __init__(self, random: Random) -> None:
        self.random, self.writer = random, Writer(random, may_be_terse=True)
        self.chance = self.writer.chance
        self.cwd = HOME
        self.files: dict[str, File] = {}
        """The one changed last comes last."""
        self.folders: list[str] = []
        self.variables: dict[str, str] = {}
        self.gone: list[str] = []
        self.checks: list[str] = []
        """Commands that would show what the last change did."""

    def pick(self, options: Sequence[str]) -> str:
        if not options:
            raise Inapplicable
        return options[-1] if self.chance(0.35) else self.random.choice(options)

    def weighted(self, options: Mapping[str, float]) -> str:
        return self.random.choices(list(options), list(options.values()))[0]

    def spell(self, path: str) -> str:
        name = self._shortened(path)
        if " " not in name:
            return name
        quote = "" if name.startswith("~") else self.weighted({'"': 6, "'": 2, "": 2})
        return quote + name + quote if quote else name.replace(" ", "\\ ")

    def _shortened(self, path: str) -> str:
        if self.chance(0.015):
            return path.replace(HOME, "~") if self.chance(0.6) else path
        if path.startswith(HOME) != self.cwd.startswith(HOME):
            return path.replace(HOME, "~")
        return posixpath.relpath(path, self.cwd)

    def _near(self, paths: Sequence[str]) -> str:
        """Seldom one outside the current folder."""
        return self.pick(paths if self.chance(0.15) else [path for path in paths if path.startswith(self.cwd + "/")])

    def some_file(self, lines: int = 0) -> str:
        return self._near([path for path, file in self.files.items() if len(file.lines) >= lines])

    def some_folder(self) -> str:
        return self._near([path for path in self.folders if not (self.cwd + "/").startswith(path + "/")])

    def new_path(self, like: str = "") -> str:
        below = [path for path in self.folders if path.startswith(self.cwd + "/")]
        folder = self.pick(below) if below and self.chance(0.15 if like else 0.45) else self.cwd
        if self.files and self.chance(0.35 if like else 0.2):
            return f"{folder}/{self.writer.look_alike(posixpath.basename(like or self.pick(list(self.files))))}"
        if like and self.chance(0.7):
            return f"{folder}/{self.writer.stem()}{posixpath.splitext(like)[1]}"
        return f"{folder}/{self.writer.file_name()}"

    def listing(self, folder: str) -> str:
        return "ls" if folder == self.cwd else f"ls {self.spell(folder)}{'/' * self.chance(0.15)}"

    def store(self, path: str, file: File) -> str:
        """Note a file's new content, and return its name as it is typed."""
        self.files.pop(path, None)
        self.files[path] = file
        self.checks += [f"cat {self.spell(path)}"] * (3 if file.lines else 0) + [self.listing(posixpath.dirname(path))]
        return self.spell(path)

    def _forget(self, path: str) -> str:
        self.files = {name: file for name, file in self.files.items() if not (name + "/").startswith(path + "/")}
        self.folders = [name for name in self.folders if not (name + "/").startswith(path + "/")]
        self.gone.append(path)
        self.checks += [f"cat {self.spell(path)}", *[self.listing(posixpath.dirname(path))] * 2]
        return self.spell(path)

    def write(self) -> str:
        path = self.some_file() if self.files and self.chance(0.2) else self.new_path()
        style = self.writer.style()
        text, sign = style(), ">>" if path not in self.files and self.chance(0.06) else ">"
        redirect = self.weighted({f" {sign} ": 95, f" {sign}": 1.5, " | tee ": 3.5})
        return f"echo {self.writer.quoted(text)}{redirect}{self.store(path, File((text,), style))}"

    def append(self) -> str:
        file = self.files[path := self.some_file()]
        text = self.pick(file.lines) if file.lines and self.chance(0.06) else file.style()
        name = self.store(path, replace(file, lines=(*file.lines, text)))
        return f"echo {self.writer.quoted(text)} {self.weighted({'>>': 97, '| tee -a': 3})} {name}"

    def touch(self) -> str:
        if self.files and self.chance(0.04):
            return f"touch {self.spell(self.some_file())}"
        count = self.random.choices([1, 2, 3], [48, 32, 20])[0]
        return "touch " + " ".join(self.store(self.new_path(), File((), self.writer.style())) for _ in range(count))

    def copy_or_move(self) -> str:
        source, program = self.some_file(), self.random.choice(["cp", "mv"])
        target = self.some_file() if self.chance(0.15) else self.new_path(source)
        typed = self.spell(target)
        if self.folders and self.chance(0.55):
            folder = self.some_folder()
            target, typed = f"{folder}/{posixpath.basename(source)}", self.spell(folder) + "/" * self.chance(0.6)
        if target == source:
            raise Inapplicable
        self.store(target, self.files[source])
        name = self._forget(source) if program == "mv" else self.spell(source)
        return f"{program} {'-v ' * self.chance(0.02)}{name} {typed}"

    def remove(self) -> str:
        names = [self._forget(self.some_file())]
        if self.chance(0.15) and any(path.startswith(self.cwd + "/") for path in self.files):
            names.append(self._forget(self.some_file()))
        return f"{self.weighted({'rm': 88, 'rm -f': 9, 'rm -v': 3})} {' '.join(names)}"

    def _any_name(self, existing: float) -> str:
        """A file, with this chance. Otherwise a name that was removed or tried in vain, or else a new one."""
        if self.files and self.chance(existing):
            return self.random.choice(list(self.files))
        absent = [path for path in self.gone if path not in self.files]
        if absent and self.chance(0.6):
            return self.pick(absent)
        self.gone.append(self.new_path(self.pick(list(self.files)) if self.files and self.chance(0.5) else ""))
        return self.gone[-1]

    def try_writing(self) -> str:
        path, sign = self._any_name(0.5), self.random.choice([">", ">>"])
        file = self.files.get(path) or File((), self.writer.style())
        text = self.pick(file.lines) if file.lines and self.chance(0.12) else file.style()
        name = self.store(path, replace(file, lines=(*file.lines, text) if sign == ">>" else (text,)))
        return f"echo {self.writer.quoted(text)} {sign} {name}"

    def try_copying(self) -> str:
        """The source may be missing, or be the target."""
        program, source, target = self.random.choice(["cp", "mv"]), self._any_name(0.8), self._any_name(0.2)
        if source in self.files and source != target:
            self.store(target, self.files[source])
            if program == "mv":
                self._forget(source)
        self.checks = [f"cat {self.spell(source)}", f"cat {self.spell(target)}"] * 2 + ["ls"]
        return f"{program} {self.spell(source)} {self.spell(target)}"

    def try_removing(self) -> str:
        return f"rm {self._forget(self._any_name(0.65))}"

    def try_reading(self) -> str:
        return f"cat {self.spell(self._any_name(0.68))}"

    def _new_folder(self, path: str) -> str:
        self.folders.append(path)
        self.checks.append("ls")
        return self.spell(path)

    def make_folder(self) -> str:
        name = self._new_folder(path := f"{self.cwd}/{self.writer.stem()}")
        draw = self.random.random()
        if draw < 0.16:
            return f"mkdir -p {self._new_folder(f'{path}/{self.writer.stem()}')}"
        if draw < 0.28:
            return f"mkdir {name} {self._new_folder(f'{self.cwd}/{self.writer.stem()}')}"
        if draw < 0.36:
            self.cwd, self.checks = path, ["pwd"]
            return f"mkdir {name} && cd {name}"
        return f"mkdir {'-p ' * self.chance(0.06)}{name}"

    def remove_folder(self) -> str:
        path, program = self.some_folder(), self.weighted({"rmdir": 45, "rm -r": 30, "rm -rf": 25})
        if program == "rmdir" and any(name.startswith(path + "/") for name in [*self.files, *self.folders]):
            return f"rmdir {self.spell(path)}"
        name = self._forget(path)
        self.checks = ["ls", "ls", "ls", f"cd {name}", f"ls {name}"]
        return f"{program} {name}"

    def copy_or_move_folder(self) -> str:
        source, target = self.some_folder(), f"{self.cwd}/{self.writer.stem()}"
        for path in [path for path in self.files if path.startswith(source + "/")]:
            self.store(target + path.removeprefix(source), self.files[path])
        name = self._new_folder(target)
        return f"cp -r {self.spell(source)} {name}" if self.chance(0.6) else f"mv {self._forget(source)} {name}"

    def enter(self) -> str:
        path = self.random.choice(["/tmp", "/tmp", "/tmp", HOME]) if self.chance(0.02) else self.some_folder()
        name, self.cwd, self.checks = self.spell(path), path, ["pwd", "pwd", "ls"]
        return f"cd {name}{'/' * self.chance(0.08)}"

    def leave(self) -> str:
        if self.cwd == HOME:
            raise Inapplicable
        self.checks = ["pwd", "ls", "ls"]
        if self.cwd.startswith(HOME) and self.chance(0.72):
            levels = 2 if self.cwd.count("/") > 3 and self.chance(0.4) else 1
            self.cwd = self.cwd.rsplit("/", levels)[0]
            return "cd " + "/".join([".."] * levels)
        self.cwd = HOME
        return self.weighted({"cd ~": 5, "cd": 4, f"cd {HOME}": 1})

    def assign(self) -> str:
        name = self.pick(list(self.variables)) if self.variables and self.chance(0.3) else self.writer.variable()
        self.checks = [f"echo ${name}"]
        if name in self.variables and self.chance(0.35):
            return f"unset {name}"
        self.variables[name] = value = self.writer.value() if self.chance(0.75) else self.writer.sentence()
        typed = value if value.isalnum() and self.chance(0.8) else f'"{value}"'
        return f"{'export ' * self.chance(0.4)}{name}={typed}"

    def write_variable(self) -> str:
        name = self.pick(list(self.variables))
        text = f"${name}"
        if not self.chance(0.6):
            text = f'"{self.writer.cased()}{self.random.choice([" ", ": ", "="])}{text}"'
        return f"echo {text} > {self.store(self.new_path(), File((self.variables[name],), self.writer.cased))}"

    def expand(self) -> str:
        a = self.writer.variable() if self.chance(0.1) else self.pick(list(self.variables))
        b, word, text = self.pick([*self.variables, a]), self.writer.cased(), self.writer.sentence().rstrip("!")
        forms = {f"${a}": 45, f'"${a}"': 7, f'"{text} ${a}"': 16, f'"{word} ${a} {self.writer.word()}"': 7}
        forms |= {f"{word} ${a}": 4, f"'${a}'": 4, f"${{{a}}}": 3, f'"${{{a}}}{self.writer.extension()}"': 2}
        return "echo " + self.weighted(forms | {f"${a} ${b}": 8 * (a != b), f'"{word}, ${a}!"': 2})

    def cat(self) -> str:
        names = [self.some_file(int(self.chance(0.85))) for _ in range(1 + self.chance(0.12))]
        return "cat " + " ".join(map(self.spell, dict.fromkeys(names)))

    def slice(self) -> str:
        count = self.random.choices([1, 2, 3, 5, 10], [55, 30, 8, 5, 2])[0]
        option = self.weighted({f"-n {count} ": 52, f"-{count} ": 30, f"-n{count} ": 4, "": 14})
        return f"{self.random.choice(['head', 'tail'])} {option}{self.spell(self.some_file(1 + self.chance(0.8)))}"

    def count(self) -> str:
        path = self.some_file(self.random.choice([0, 1, 2]))
        return f"wc {self.weighted({'-l': 66, '-w': 32, '-c': 2})} {self.spell(path)}"

    def word_in(self, lines: Sequence[str]) -> str:
        """Mostly a word that the lines hold, or its start."""
        words = "".join(each if each.isalnum() else " " for each in " ".join(lines)).split()
        if not words or self.chance(0.12):
            return self.writer.word()
        word = self.random.choice(words)
        return word[:3] if self.chance(0.06) else word

    def grep(self) -> str:
        path, quote = self.some_file(1 + self.chance(0.7)), self.weighted({"": 70, '"': 22, "'": 8})
        return f"grep {quote}{self.word_in(self.files[path].lines)}{quote} {self.spell(path)}"

    def ls(self) -> str:
        draw = self.random.random()
        if draw < 0.08:
            return f"ls {self.spell(self.some_file())}"
        if draw < 0.3:
            return self.listing(self.some_folder())
        if not self.files and not self.folders and self.chance(0.5):
            raise Inapplicable
        return self.weighted({"ls": 88, "ls -a": 8, "ls -1": 3, "ls -l": 0.7, "ls -la": 0.3})

    def echo(self) -> str:
        return "echo" if self.chance(0.03) else f"echo {self.writer.quoted(self.writer.style()())}"

    def look_around(self) -> str:
        variables = {f"echo ${name}": 1 for name in ("HOME", "USER", "PWD", "SHELL")}
        return self.weighted({"pwd": 8, "whoami": 3, **variables})

    def missing(self) -> str:
        """A name that was removed, lies in another folder, resembles a real one, or is new."""
        elsewhere = [f"{self.cwd}/{posixpath.basename(path)}" for path in self.files]
        absent = [path for path in [*elsewhere, *self.gone] if path not in self.files]
        name = self.spell(self.pick(absent) if absent and self.chance(0.6) else self.new_path())
        other, folder = self.writer.file_name(), self.writer.stem()
        forms = {f"cat {name}": 40, f"ls {name}": 9, f"rm {name}": 12, f"cd {folder}": 12, f"ls {folder}": 3}
        forms |= {f"cp {name} {other}": 5, f"mv {name} {other}": 5, f"head {name}": 2, f"tail -n 1 {name}": 2}
        forms |= {f"wc -l {name}": 3, f"grep {self.writer.word()} {name}": 3, f"rmdir {folder}": 1, f"rm -f {name}": 1}
        return self.weighted(forms | {f"touch {folder}/{other}": 1, f"mkdir {folder}/{self.writer.stem()}": 1})

    def mistype(self) -> str:
        if self.chance(0.6):
            program = self.writer.misspelt(self.random.choice(_MISTYPED))
        else:
            program = self.writer.word() + self.writer.word()
        # A real program might wait for input.
        if program in _MISTYPED or shutil.which(program, path=SYSTEM_PATH):
            raise Inapplicable
        return program + self.random.choice(["", " " + self.writer.word(), " " + self.spell(self.new_path())])

    def misuse(self) -> str:
        if self.chance(0.15):
            return f"cd {self.spell(self.some_file())}"
        return f"{self.weighted({'mkdir': 4, 'cat': 3, 'rm': 3})} {self.spell(self.some_folder())}"
