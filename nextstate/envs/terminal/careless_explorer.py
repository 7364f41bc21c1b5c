"""The careless terminal explorer: file commands on a few names, whether or not those exist.

The default explorer keeps track of the shell and seldom errs, so a model of it expects every file that is asked for to
be there, and no line to be written twice. An agent that is still learning finds such blind spots, and is paid for them.
"""

from random import Random

from nextstate.data.actions import command_action
from nextstate.envs.policy import WORDS, Move, Moves, phrase
from nextstate.envs.sandbox import FILE_FAULTS
from nextstate.envs.terminal.explorer import EXTENSIONS, TYPOS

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


def explore_carelessly(random: Random, faults: float) -> Moves:
    """A share `faults` of all commands runs under a fault, which may not concern it."""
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
