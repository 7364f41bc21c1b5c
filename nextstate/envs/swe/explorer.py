"""The swe explorers: one fixes a generated project's bug, and the other reads and edits any repository."""

import re
from collections.abc import Iterator
from random import Random

from nextstate.data.actions import tool_action
from nextstate.envs.policy import WORDS, Move, Moves, phrase, scripted
from nextstate.envs.swe.project import Project


def _shell(command: str, stateful: bool = False) -> Move:
    return Move(tool_action("shell", command=command), stateful)


def _read(path: str, stateful: bool = False, **window: int) -> Move:
    return Move(tool_action("read", path=path, **window), stateful, prone_to="unreadable")


def _edit(path: str, old: str, new: str, stateful: bool = False) -> Move:
    return Move(tool_action("edit", path=path, old=old, new=new), stateful, prone_to="read_only")


def _mistake(random: Random, path: str) -> Move:
    word = random.choice(WORDS)
    actions = [
        tool_action("read", path=f"{word}_config.py"),
        tool_action("read", file=path),
        tool_action("edit", path=path, old=f"def {word}_of(", new=f"def {word}("),
        tool_action("grep", pattern=f"({word}"),
        tool_action("shell", command=f"python3 -c 'import {word}_utils'"),
        tool_action("shell", command=f"git checkout fix-{word}"),
    ]
    return Move(random.choice(actions))


def _note(random: Random) -> Iterator[Move]:
    """Write a file, and read it back in one of several ways."""
    name, text = f"notes/{random.choice(WORDS)}.md", f"{phrase(random)}\n{phrase(random)}\n"
    yield Move(tool_action("write", path=name, content=text), prone_to="read_only")
    found = Move(tool_action("grep", pattern=text.split()[0], path="notes"), stateful=True)
    yield random.choice([_read(name, True), found, _shell(f"wc -w {name}", True), _shell("git status --short", True)])


def _finish(random: Random) -> Iterator[Move]:
    yield _shell(random.choice(["git diff", "git diff --stat", "git status --short"]), True)
    if random.random() < 0.4:
        yield _shell(f"git add -A && git commit -m 'Fix the {phrase(random, 2)}'", True)
        yield _shell(random.choice(["git log --oneline", "git show --stat"]), True)


def _fix(project: Project, random: Random) -> Iterator[Move]:
    bug = project.bug
    tests = f"tests/test_{bug.path.split('/')[1]}"
    pytest = f"python3 -m pytest -q {random.choice(['', '-x ', '--tb=short ', '--tb=line '])}{tests}"
    if random.random() < 0.5:
        yield Move(tool_action("glob", pattern=random.choice(["**/*.py", "tests/*", "*.md", "*.toml"])))
    yield _read(tests)
    if random.random() < 0.5:
        yield Move(tool_action("grep", pattern=random.choice([f"def {bug.function}", bug.function])))
    yield _read(bug.path)
    if random.random() < 0.6:
        yield _shell(pytest)
    yield _mistake(random, bug.path)
    # Some attempts change the line without repairing it, so that tests after an edit do not always pass.
    new = bug.right if random.random() < 0.7 else f"{bug.wrong}  # {phrase(random)}"
    yield _edit(bug.path, bug.wrong, new)
    if random.random() < 0.3:
        yield _edit(bug.path, bug.wrong, bug.right, stateful=True)
    yield _read(bug.path, True) if random.random() < 0.3 else _shell(pytest, new == bug.right)
    if random.random() < 0.6:
        yield from _note(random)
    yield from _finish(random)


def explore_project(project: Project, random: Random) -> Moves:
    return scripted(_fix(project, random))


def explore_repository(paths: list[str], random: Random) -> Moves:
    for path in random.sample(paths, min(2, len(paths))):
        text = yield _read(path, limit=40)
        if names := re.findall(r"[A-Za-z_]{6,}", text):
            name = random.choice(names)
            yield Move(tool_action("grep", pattern=name, path=path))
            line = random.choice([row.partition("\t")[2] for row in text.split("\n") if name in row])
            renamed = f"{name}_{random.choice(WORDS)}"
            yield _edit(path, line or name, (line or name).replace(name, renamed))
            yield Move(tool_action("read", path=path, limit=40), recalls=(renamed,))
        yield _mistake(random, path)
    return (yield from scripted([*_note(random), *_finish(random)]))
