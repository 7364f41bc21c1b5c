"""The frame of an observation: the echo of what was typed and an unchanged prompt, which cost nothing to predict."""

import re
from dataclasses import dataclass

from nextstate.data.actions import typed_lines

_PROMPT = re.compile(r"([$#]|>>>)\s*$")


@dataclass(frozen=True)
class Parts:
    frame: list[str]
    body: list[str]


class Frame:
    """Found in a real observation, then used to cut that observation and predictions of it alike."""

    def __init__(self, action: str, observation: str, previous: str = ""):
        lines = observation.rstrip().split("\n")
        # A prompt that changed, after `cd` for instance, is news and so belongs to the body.
        unchanged = lines[-1] == previous.rstrip().rpartition("\n")[2] if previous else _PROMPT.search(lines[-1])
        self._prompt = lines[-1] if unchanged and len(lines) > 1 else None
        self._echoes: list[str] = []
        typed = typed_lines(action)
        for line in lines:
            if len(self._echoes) < len(typed) and _is_echo(line, typed[len(self._echoes)]):
                self._echoes.append(typed[len(self._echoes)])

    def cut(self, text: str) -> Parts:
        """Blank lines belong to neither part."""
        lines = [line.rstrip() for line in text.split("\n") if line.strip()]
        prompt = [lines.pop()] if lines and lines[-1] == self._prompt else []
        echoes: list[str] = []
        body: list[str] = []
        for number, line in enumerate(lines):
            typed = self._echoes[len(echoes)] if len(echoes) < len(self._echoes) else None
            # A first line that opens with the command is an echo even if mistyped, or its words would pass for output.
            echoed = typed and (_is_echo(line, typed) or (number == 0 and line.split()[0] == typed.split()[0]))
            (echoes if echoed else body).append(line)
        return Parts(echoes + prompt, body)


def _is_echo(line: str, typed: str) -> bool:
    line = line.strip()
    return line.endswith(typed) and line.removesuffix(typed).rstrip()[-1:] in ("", "$", "#", ">", "%")
