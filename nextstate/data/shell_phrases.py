"""The boilerplate of short shell sessions, for a tokenizer with `data.word_pieces`.

A name appears in the keystrokes, in their echo and in later output. A small model copies it best if it is the same few
tokens in all three places. So these phrases hold the JSON around the keystrokes, programs, operators, prompts and stock
messages, and none of them takes in part of a name.
"""

import re
from collections import Counter
from collections.abc import Sequence

from nextstate.data.actions import ONE_LINE
from nextstate.data.trajectory import Trajectory

ESCAPES = ["\\\\n", "\\n", '\\"']
"""Each is a token even before a letter, so that `one\\ntwo` holds the same `two` as the output does."""

_OPERATORS = [" | ", " && ", " || ", " -", "  ", "\n~$", "\n~/", "..", "}]"]
_REDIRECTS = [quote + sign for quote in ("", '"', '\\"', "'") for sign in (" > ", " >> ")]
_WORD = re.compile(r"[^\W\d_]+")
# The share of turns in which a phrase must occur.
_COMMON, _EXTENSION, _STOCK = 0.015, 0.003, 0.0005


def is_shell(sample: Sequence[Trajectory]) -> bool:
    """Whether nearly every action types one line."""
    turns = [turn for trajectory in sample for turn in trajectory.turns]
    return sum(bool(ONE_LINE.fullmatch(turn.action)) for turn in turns) >= 0.9 * len(turns)


def typed_words(trajectory: Trajectory) -> list[str]:
    found = (ONE_LINE.fullmatch(turn.action) for turn in trajectory.turns)
    return [word for action in found if action for word in _WORD.findall(action[2].replace("\\n", " "))]


def shell_phrases(sample: Sequence[Trajectory]) -> list[str]:
    common, extensions, stock = Counter[str](), Counter[str](), Counter[str]()
    for trajectory in sample:
        typed = set(typed_words(trajectory))
        for turn in trajectory.turns:
            if not (action := ONE_LINE.fullmatch(turn.action)):
                continue
            opening, line, ending, before_duration = action.groups()
            stock.update([opening, before_duration, *re.findall(r"(?:^|\| )([a-z]{2,})\b", line)])
            common[ending] += 1
            extensions.update(re.findall(r"\.[a-z]+", line))
            if program := re.match(r"[a-z]+( |$)", line):
                common.update([program[0], opening + program[0]])
            # What the shell says by itself is the text between typed words, numbers and line ends.
            output = re.split(r"([^\W\d_]+)", turn.observation.partition("\n")[2])
            said = "".join("\n" if part in typed else part for part in output)
            stock.update({part for part in re.split(r"[\n\d]", said) if _WORD.search(part)})
    turns = sum(len(trajectory.turns) for trajectory in sample)
    phrases = [phrase for phrase, count in common.items() if count >= _COMMON * turns]
    phrases += [phrase for phrase, count in extensions.items() if count >= max(3, _EXTENSION * turns)]
    phrases += [phrase for phrase, count in stock.items() if count >= max(3, _STOCK * turns)]
    return sorted({*phrases, *_OPERATORS, *_REDIRECTS})
