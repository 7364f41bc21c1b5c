"""The open terminal explorer: everyday commands and short pipes, on names and text that come from no closed list.

`builtin:terminal-open` is this explorer's output. Any change to what it draws means recording that corpus again.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from random import Random

from nextstate.envs.policy import Move, Moves
from nextstate.envs.terminal import open_tools
from nextstate.envs.terminal.open_shell import Inapplicable, OpenShell

Kind = Callable[[OpenShell], str]

_CHANGES: dict[Kind, float] = {
    OpenShell.write: 9,
    OpenShell.append: 10,
    OpenShell.touch: 4,
    OpenShell.copy_or_move: 8,
    OpenShell.remove: 4.5,
    OpenShell.make_folder: 6.5,
    OpenShell.remove_folder: 4,
    OpenShell.copy_or_move_folder: 0.7,
    OpenShell.enter: 20,
    OpenShell.leave: 12,
    OpenShell.assign: 3.2,
    OpenShell.write_variable: 3,
}
_QUERIES: dict[Kind, float] = {
    OpenShell.cat: 10,
    OpenShell.slice: 14,
    OpenShell.count: 8,
    OpenShell.grep: 10,
    OpenShell.ls: 8,
    OpenShell.expand: 18,
    OpenShell.misuse: 2.5,
}
_STATELESS: dict[Kind, float] = {
    OpenShell.echo: 1.5,
    OpenShell.look_around: 2,
    OpenShell.missing: 5,
    OpenShell.mistype: 1,
}
_WIDER_CHANGES: dict[Kind, float] = {
    open_tools.write_lines: 9,
    open_tools.edit: 8,
    open_tools.remove_by_pattern: 1,
    open_tools.script: 3,
}
_WIDER_QUERIES: dict[Kind, float] = {open_tools.filter_file: 85, open_tools.search: 20, open_tools.examine: 8}
_WIDER_STATELESS: dict[Kind, float] = {open_tools.filter_text: 8, open_tools.compute: 9}
_DURATIONS = [0.1, 0.5, 1.0, 1.0, 1, 2, 2.0, 3, 5.0, 10]
_WIDER_SHARE = 0.4
"""Of the episodes. The others keep to everyday commands."""
_CHECK, _CHAIN = 0.45, 0.04
"""How often a change is followed by a look at its effect: in the next command, or on the same line."""


def _typist(random: Random) -> Callable[[str], str]:
    """Writes an episode's actions. Most wait 5 seconds, since a simulator takes its default from the majority."""
    durations: list[float] = [5] if random.random() < 0.62 else random.sample(_DURATIONS, 2)
    if durations != [5] and random.random() < 0.25:
        durations.append(random.choice([random.randint(1, 60), round(random.uniform(0.1, 9), random.randint(1, 2))]))
    separators = (",", ":") if random.random() < 0.03 else None
    omitted = random.random() < 0.015

    def action(command: str) -> str:
        wait = {} if omitted else {"duration": random.choice(durations)}
        return json.dumps([{"keystrokes": command + "\n", **wait}], separators=separators)

    return action


def _draw(shell: OpenShell, weights: dict[Kind, float]) -> tuple[Kind, str]:
    while True:
        (kind,) = shell.random.choices(list(weights), list(weights.values()))
        with suppress(Inapplicable):
            return kind, kind(shell)


def explore_openly(random: Random) -> Moves:
    shell, action, wider = OpenShell(random), _typist(random), random.random() < _WIDER_SHARE
    weights = _CHANGES | _QUERIES | _STATELESS
    if wider:
        weights = {kind: weight / 2 for kind, weight in weights.items()}
        weights |= _WIDER_CHANGES | _WIDER_QUERIES | _WIDER_STATELESS
    # People often begin by filling a file.
    opening: list[Kind] = []
    if random.random() < 0.4:
        appends = [OpenShell.write, *[OpenShell.append] * random.choice([0, 1, 1, 2, 2, 3])]
        opening = [open_tools.write_lines] if wider and random.random() < 0.55 else [*appends]
    previous = ""
    for _ in range(random.randint(16, 24) if random.random() < 0.06 else random.randint(7, 13)):
        checks, shell.checks = shell.checks, []
        if checks and not opening and random.random() < _CHECK:
            command, stateful = random.choice(checks), True
        else:
            kind, command = _draw(shell, {opening.pop(0): 1} if opening else weights)
            if command == previous and not shell.checks:
                kind, command = _draw(shell, weights)
            stateful = kind in _QUERIES or kind in _WIDER_QUERIES
            if shell.checks and "\n" not in command and random.random() < _CHAIN * (1 + wider):
                command += random.choice([" && ", " && ", "; "]) + random.choice(shell.checks)
                shell.checks = []
        previous = command
        yield Move(action(command), stateful)
    return None
