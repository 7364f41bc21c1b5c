"""A scripted world model that knows the commands of the built-in tasks."""

import json

from nextstate import Simulator
from tests.scripted import Scripted


def _run(command, files, variables):
    match command.split():
        case ["ls"]:
            return "  ".join(sorted(files))
        case ["cat" | "rm" | "cp" | "mv" as program, name, *_] if name not in files:
            return f"{program}: {name}: No such file or directory"
        case ["cat", name]:
            return files[name]
        case ["rm", name]:
            del files[name]
        case ["cp" | "mv" as program, name, target]:
            files[target] = files[name] if program == "cp" else files.pop(name)
        case ["echo", text, ">" | ">>" as arrow, name]:
            files[name] = f"{files[name]}\n{text}" if arrow == ">>" and name in files else text
        case ["echo", text]:
            return variables.get(text, text)
        case [assignment] if "=" in assignment:
            name, _, value = assignment.partition("=")
            variables["$" + name] = value
        case [program, *_]:
            return f"bash: {program}: command not found"
    return ""


def answer(trajectory):
    files, variables = {}, {}
    for turn in trajectory.turns:
        command = json.loads(turn.action)[0]["keystrokes"].strip()
        output = "Permission denied" if turn.instruction else _run(command, files, variables)
    return "\n".join(filter(None, [command, output, "~$"]))


def shell_simulator(answer=answer):
    return Simulator(Scripted(answer))
