"""Generate a small Python project with tests and one bug from a seed.

Projects are made of the source text of the functions below, so editing one changes what is recorded.
"""

import inspect
import io
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from nextstate.envs.policy import WORDS


def mean(values: list[int]) -> float:
    return round(sum(values) / len(values), 2)


def spread(values: list[int]) -> int:
    return max(values) - min(values)


def largest(values: list[int], count: int) -> list[int]:
    ordered = sorted(values, reverse=True)
    return ordered[:count]


def running_total(values: list[int]) -> list[int]:
    total, totals = 0, []
    for value in values:
        total += value
        totals.append(total)
    return totals


def chunks(values: list[int], size: int) -> list[list[int]]:
    starts = range(0, len(values), size)
    return [values[start : start + size] for start in starts]


def discounted(price: int, percent: int) -> int:
    saving = price * percent // 100
    return price - saving


def initials(name: str) -> str:
    return "".join(part[0].upper() for part in name.split())


def slug(title: str) -> str:
    return "-".join(title.lower().split())


def word_lengths(text: str) -> dict[str, int]:
    return {word: len(word) for word in text.split()}


def clock(seconds: int) -> str:
    minutes, rest = divmod(seconds, 60)
    return f"{minutes}m{rest:02d}"


def _numbers(random: Random) -> list[int]:
    return random.sample(range(1, 100), random.randint(3, 5))


def _title(random: Random) -> tuple[str]:
    return (" ".join(random.sample(WORDS, random.randint(2, 3))).capitalize(),)


@dataclass(frozen=True)
class Specimen:
    """A function, a generator of arguments for its test, and the bugs that it can be given."""

    function: Callable[..., Any]
    arguments: Callable[[Random], tuple[Any, ...]]
    bugs: dict[str, str]
    """Right text, and the wrong text to put in its place. Each fails for all arguments."""


SPECIMENS = [
    Specimen(mean, lambda r: (_numbers(r),), {"/ len(values)": "/ (len(values) - 1)", "sum(values)": "max(values)"}),
    Specimen(spread, lambda r: (_numbers(r),), {"- min(values)": "+ min(values)", "max(values)": "max(value)"}),
    Specimen(largest, lambda r: (_numbers(r), 2), {"reverse=True": "reverse=False", "[:count]": "[count:]"}),
    Specimen(running_total, lambda r: (_numbers(r),), {"total += value": "total = value", "= 0, []": "= 1, []"}),
    Specimen(chunks, lambda r: (_numbers(r), 2), {"range(0,": "range(1,", "start + size]": "start + size - 1]"}),
    Specimen(
        discounted,
        lambda r: (r.randint(100, 900), r.randint(5, 40)),
        {"// 100": "// 10 + 1", "price - saving": "price + saving"},
    ),
    Specimen(initials, _title, {".upper()": ".lower()", "part[0]": "part[:2]"}),
    Specimen(slug, _title, {'"-".join': '"_".join', ".lower()": ".lower"}),
    Specimen(word_lengths, _title, {"len(word)": "len(text)", "text.split()": "text.split(',')"}),
    Specimen(
        clock, lambda r: (r.randint(200, 3000),), {"seconds, 60": "seconds, 100", "minutes, rest =": "rest, mins ="}
    ),
]


@dataclass(frozen=True)
class Bug:
    path: str
    function: str
    wrong: str
    right: str
    """The whole line, as it is and as it should be."""


@dataclass(frozen=True)
class Project:
    files: dict[str, str]
    bug: Bug

    def archive(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for name, text in self.files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(text.encode()), 1_700_000_000
                tar.addfile(member, io.BytesIO(text.encode()))
        return buffer.getvalue()


def generate_project(seed: int) -> Project:
    random = Random(f"project {seed}")
    stem, *modules = random.sample(WORDS, 3)
    package = f"{stem}kit"
    specimens = random.sample(SPECIMENS, 4)
    files = {"README.md": f"# {package}\n\nRun the tests with `python3 -m pytest`.\n", f"{package}/__init__.py": ""}
    paths = []
    for module, members in zip(modules, [specimens[:2], specimens[2:]], strict=True):
        paths += [f"{package}/{module}.py"] * len(members)
        files[paths[-1]] = "\n\n".join(inspect.getsource(member.function) for member in members)
        tests = [f"from {package}.{module} import {', '.join(member.function.__name__ for member in members)}\n"]
        for member in members:
            name, arguments = member.function.__name__, member.arguments(random)
            call = f"{name}({', '.join(map(repr, arguments))})"
            tests.append(f"def test_{name}():\n    assert {call} == {member.function(*arguments)!r}\n")
        files[f"tests/test_{module}.py"] = "\n\n".join(tests)
    path, broken = random.choice(list(zip(paths, specimens, strict=True)))
    right, wrong = random.choice(list(broken.bugs.items()))
    line = next(line.strip() for line in inspect.getsource(broken.function).split("\n") if right in line)
    bug = Bug(path, broken.function.__name__, line.replace(right, wrong), line)
    files[path] = files[path].replace(bug.right, bug.wrong)
    return Project(files, bug)
