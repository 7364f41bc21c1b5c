"""Rule-written reasoning, for SFT without a teacher: which earlier turns matter to an action, and what they left.

An earlier turn matters if it mentions one of the action's arguments, such as a file name or an id. The rule
`quotes` cites the first such turn, which usually made the thing, and the latest. It never looks at the turn's own
observation. The rule `shell` is in `shell_reasoning`.
"""

import re
from typing import Literal

from nextstate.data.loss_mask import content
from nextstate.data.shell_reasoning import shell_written
from nextstate.data.trajectory import Trajectory

Rule = Literal["quotes", "shell"]
NOTHING = "Nothing earlier bears on this."
_TERM = re.compile(r"\w[\w.@-]*\w|\w")
_SHORTEST_TERM = 3
_LONGEST_QUOTE = 120


def rule_written(trajectory: Trajectory, rule: Rule = "quotes") -> list[str]:
    """The reasoning for each turn."""
    return shell_written(trajectory) if rule == "shell" else _quoting(trajectory)


def _quoting(trajectory: Trajectory) -> list[str]:
    first: dict[str, int] = {}
    latest: dict[str, int] = {}
    quotes: list[str] = []
    reasonings = []
    for index, turn in enumerate(trajectory.turns):
        action, output, _ = content(turn)
        arguments = {term for term in _TERM.findall(action)[1:] if len(term) >= _SHORTEST_TERM}
        if known := arguments & first.keys():
            cited = sorted({min(first[term] for term in known), max(latest[term] for term in known)})
            reasonings.append("Earlier: " + "\nThen: ".join(quotes[earlier] for earlier in cited))
        else:
            reasonings.append(NOTHING)
        quotes.append(_clip(action) + (f" => {_clip(output)}" if output.strip() else ""))
        for term in arguments.union(_TERM.findall(output)):
            first.setdefault(term, index)
            latest[term] = index
    return reasonings


def _clip(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
