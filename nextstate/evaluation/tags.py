"""The kind of each turn: the tags that `nextstate record` sets, inferred for logs that have none; and trivial turns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from nextstate.data.actions import kind_of, parse_call, parse_json
from nextstate.data.loss_mask import content
from nextstate.data.outcomes import is_failure
from nextstate.data.trajectory import Trajectory, Turn

_RECORDED = {"control", "error", "silent", "stateful"}
_SCREENS = {"android", "os", "web"}
"""Domains in which the same action means something else on another screen."""
_WORD = re.compile(r"\w+")
_ENVELOPE = re.compile(r"<returncode>0</returncode>|</?output>")
_EMPTY = ("", "[]", "{}", "null", "None", '""')
_ACKNOWLEDGEMENT = 200
"""A reply of up to this many characters may be to an action that wrote something."""
_CONSTANT_AFTER = 3


class TurnKinds:
    """Sorts the turns of these trajectories. It changes none of them, so no model sees an inferred tag."""

    def __init__(self, trajectories: Iterable[Trajectory]):
        distinct = {id(trajectory): trajectory for trajectory in trajectories}
        tagged = {
            (trajectory.domain, trajectory.source)
            for trajectory in distinct.values()
            if any(turn.verifier or _RECORDED.intersection(turn.tags) for turn in trajectory.turns)
        }
        self._inferred = {
            place: list(infer_tags(trajectory))
            for place, trajectory in distinct.items()
            if (trajectory.domain, trajectory.source) not in tagged
        }
        self._replies: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for trajectory in distinct.values():
            for turn in trajectory.turns:
                if not is_failure(turn.observation):
                    self._replies[trajectory.domain, kind_of(turn.action)][turn.observation] += 1

    def inferred(self, trajectory: Trajectory, turn: int) -> list[str] | None:
        """None if the trajectory's source has tags of its own."""
        tags = self._inferred.get(id(trajectory))
        return tags[turn] if tags else None

    def is_trivial(self, trajectory: Trajectory, turn: int) -> bool:
        """The turn succeeded and printed nothing, or gave the one reply that its tool always gives."""
        now = trajectory.turns[turn]
        replies = self._replies[trajectory.domain, kind_of(now.action)]
        constant = len(replies) == 1 and replies[now.observation] >= _CONSTANT_AFTER
        return now.observation in replies and (constant or "silent" in now.tags or _output(now) in _EMPTY)


def infer_tags(trajectory: Trajectory) -> Iterator[list[str]]:
    """Each turn's tags. Logs cannot be replayed, so `stateful` marks only turns that show their dependence.

    Such a turn repeats an earlier action and gets another reply, or returns a changed version of a record that was
    returned before, or prints two neighbouring words that an earlier action wrote.
    """
    on_screens = trajectory.domain in _SCREENS or any(turn.state for turn in trajectory.turns)
    replies: dict[tuple[str, str], str] = {}
    shown, written, screen = _pairs(trajectory.initial_state), set[tuple[str, str]](), ""
    for turn in trajectory.turns:
        failed, output = is_failure(turn.observation), _output(turn)
        asked, printed = _pairs(content(turn)[0]), _pairs(output)
        subjects = [(turn.state or screen, turn.action), *_record(turn)]
        changed = any(replies.get(subject, output) != output for subject in subjects)
        stateful = bool(output) and (changed or not written.isdisjoint(printed - asked))
        tags = {"stateful": stateful, "error": failed, "silent": not output}
        yield [tag for tag, holds in tags.items() if holds]
        replies |= dict.fromkeys(subjects, output)
        shown |= printed | _pairs(turn.state)
        if not failed and len(output) <= _ACKNOWLEDGEMENT:
            written |= asked - shown
        screen = turn.observation if on_screens else ""


def _record(turn: Turn) -> list[tuple[str, str]]:
    """The field and value that name the record in a JSON reply: the call's first argument, if the reply repeats it."""
    call, reply = parse_call(turn.action), parse_json(turn.observation)
    if not call or not isinstance(reply, dict):
        return []
    return [(name, str(value)) for name, value in islice(call.arguments.items(), 1) if reply.get(name) == value]


def _output(turn: Turn) -> str:
    """The observation without its echo, prompt or envelope."""
    return _ENVELOPE.sub("", content(turn)[1]).strip()


def _pairs(text: str) -> set[tuple[str, str]]:
    return set(pairwise(_WORD.findall(text)))
