"""The open terminal explorer: everyday commands and short pipes, on names and text that come from no closed list.

`builtin:terminal-open` and `builtin:terminal-open-more` are this explorer's output. Any change to what it draws means
recording them again.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import NamedTuple

from nextstate.envs.policy import Move, Moves
from nextstate.envs.terminal import open_tools as tools
from nextstate.envs.terminal.open_shell import Inapplicable
from nextstate.envs.terminal.open_shell import OpenShell as Shell

Kind = Callable[[Shell], str]


class Topic(NamedTuple):
    """What an episode is about.

    People work on one thing at a time. It also teaches more: two files that are written in turn, moved and read back
    make a model track each of them, and commands that are drawn from all kinds seldom add up to that.
    """

    share: float
    openings: list[list[Kind]]
    """The episode starts with one of these."""
    changes: dict[Kind, float]
    queries: dict[Kind, float]
    stateless: dict[Kind, float]
    unusual: bool = False
    """Its names have spaces, or its words have letters outside ASCII."""


_FILLING: list[list[Kind]] = [[Shell.write, *[Shell.append] * count] for count in (1, 1, 2, 2, 3)]
_LINES: list[Kind] = [tools.write_lines]
_CONTENTS = Topic(
    17,
    [*_FILLING, [Shell.write], [Shell.write, Shell.write, Shell.append]],
    {Shell.write: 7, Shell.append: 12, Shell.copy_or_move: 10, Shell.remove: 2.5, Shell.touch: 1},
    {Shell.cat: 18, Shell.slice: 16, Shell.count: 13, Shell.grep: 16, Shell.ls: 2},
    {Shell.missing: 3, Shell.echo: 0.5},
)
# If commands nearly always succeed, a model learns to expect that instead of checking which files exist.
_TRIALS = Topic(
    19,
    [[Shell.write] * count for count in (1, 1, 1, 2, 2)],
    {Shell.try_writing: 14, Shell.try_copying: 20, Shell.try_removing: 6},
    {Shell.try_reading: 22, Shell.ls: 9},
    {},
)
_LISTINGS = Topic(
    14,
    [[Shell.touch], [Shell.touch], [Shell.write], [Shell.touch, Shell.write], [Shell.write] * 2, [Shell.make_folder]],
    {Shell.touch: 8, Shell.write: 5, Shell.copy_or_move: 13, Shell.remove: 11}
    | {Shell.make_folder: 4, Shell.remove_folder: 9, Shell.copy_or_move_folder: 1.5},
    {Shell.ls: 26, Shell.cat: 3, Shell.misuse: 5},
    {Shell.missing: 4.5},
)
_FOLDERS = Topic(
    11,
    [[Shell.make_folder], [Shell.make_folder, Shell.enter], [Shell.make_folder, Shell.write], [Shell.write]],
    {Shell.make_folder: 5, Shell.enter: 18, Shell.leave: 15, Shell.touch: 6, Shell.write: 8, Shell.append: 1}
    | {Shell.copy_or_move: 12, Shell.remove: 2.5, Shell.remove_folder: 4, Shell.copy_or_move_folder: 1.5},
    {Shell.ls: 19, Shell.cat: 12, Shell.misuse: 3.5},
    {Shell.look_around: 2.5, Shell.missing: 2.5},
)
_VARIABLES = Topic(
    4,
    [[Shell.assign], [Shell.assign], [Shell.assign] * 2],
    {Shell.assign: 10, Shell.write_variable: 4},
    {Shell.expand: 24, Shell.cat: 3},
    {Shell.echo: 1.5, Shell.look_around: 2},
)
_UNUSUAL = Topic(
    3,
    [[Shell.write], [Shell.write], [Shell.touch], [Shell.make_folder]],
    {Shell.write: 8, Shell.append: 3, Shell.touch: 5, Shell.copy_or_move: 7, Shell.remove: 3}
    | {Shell.make_folder: 2, Shell.enter: 5, Shell.leave: 3},
    {Shell.cat: 18, Shell.ls: 16},
    {Shell.missing: 2, Shell.echo: 2},
    unusual=True,
)
_FILTERS = Topic(
    19,
    [*_FILLING[1:4], *[_LINES] * 5],
    {tools.write_lines: 3, Shell.append: 2.5, tools.edit: 8},
    {tools.filter_file: 85, Shell.slice: 2, Shell.count: 2, Shell.grep: 3},
    {tools.filter_text: 2},
)
_SEARCHES = Topic(
    7,
    [[Shell.touch], [Shell.touch] * 2, [Shell.make_folder, Shell.touch], [Shell.make_folder, Shell.write, Shell.touch]],
    {Shell.touch: 7, Shell.write: 2, Shell.make_folder: 2, tools.remove_by_pattern: 3, tools.script: 4},
    {tools.search: 42, tools.examine: 12},
    {tools.sift: 3},
)
_ONE_LINERS = Topic(
    6,
    [[]],
    {tools.script: 2},
    {tools.examine: 2},
    {tools.filter_text: 13, tools.compute: 13, tools.sift: 5}
    | {Shell.echo: 3, Shell.look_around: 3, Shell.missing: 4, Shell.mistype: 4},
)
_TOPICS = [_CONTENTS, _TRIALS, _LISTINGS, _FOLDERS, _VARIABLES, _UNUSUAL, _FILTERS, _SEARCHES, _ONE_LINERS]
_TWO_TOPICS = 0.2
"""Of the episodes."""
_DURATIONS = [0.1, 0.5, 1.0, 1.0, 1, 2, 2.0, 3, 5.0, 10]
_CHECK, _CHAIN = 0.45, 0.04
"""How often a change is followed by a look at its effect: in the next command, or on the same line."""
_ASKED_AGAIN = 0.05
"""How often a command is kept that has been typed since the last change, and so would show nothing new."""


def _typist(random: Random) -> Callable[[str], str]:
    """Writes an episode's actions. Most wait 5 seconds, since a simulator takes its default from the majority."""
    durations: list[float] = [5] if random.random() < 0.62 else random.sample(_DURATIONS, 2)
    if durations != [5] and random.random() < 0.25:
        durations.append(random.choice([random.randint(1, 60), round(random.uniform(0.1, 9), random.randint(1, 2))]))
    separators = (",", ":") if random.random() < 0.03 else None
    omitted = random.random() < 0.015

    def action(command: str) -> str:
        wait = {} if omitted else {"duration": random.choice(durations)}
        return json.dumps([{"keystrokes": command + "\n", **wait}], separators=separators, ensure_ascii=False)

    return action


def _draw(shell: Shell, weights: dict[Kind, float], asked: set[str]) -> tuple[Kind, str]:
    while True:
        (kind,) = shell.random.choices(list(weights), list(weights.values()))
        with suppress(Inapplicable):
            if (command := kind(shell)) not in asked or shell.checks or shell.chance(_ASKED_AGAIN):
                return kind, command


def explore_openly(random: Random) -> Moves:
    shell, action = Shell(random), _typist(random)
    topics = random.choices(_TOPICS, [topic.share for topic in _TOPICS], k=1 + shell.chance(_TWO_TOPICS))
    if any(topic.unusual for topic in topics):
        shell.writer.unusual = "spaces" if shell.chance(0.55) else "letters"
    changes = {kind: weight for topic in topics for kind, weight in topic.changes.items()}
    queries = {kind: weight for topic in topics for kind, weight in topic.queries.items()}
    stateless = {kind: weight for topic in topics for kind, weight in topic.stateless.items()}
    opening, asked = [*random.choice(topics[0].openings)], set[str]()
    for remaining in reversed(range(random.randint(16, 24) if shell.chance(0.05) else random.randint(7, 13))):
        checks, shell.checks = shell.checks, []
        if checks and not opening and (shell.chance(_CHECK) or not remaining):
            command, stateful = random.choice(checks), True
            shell.checks = [each for each in checks if each != command]
        else:
            # The last command changes nothing, since no later one would show the effect.
            weights = {opening.pop(0): 1.0} if opening else queries | stateless | (changes if remaining else {})
            kind, command = _draw(shell, weights, asked)
            stateful = kind in queries
            if kind not in queries and kind not in stateless:
                asked.clear()
            if shell.checks and "\n" not in command and shell.chance(_CHAIN):
                command += random.choice([" && ", " && ", "; "]) + random.choice(shell.checks)
                shell.checks = []
        asked.add(command)
        yield Move(action(command), stateful)
    return None
