"""A trajectory with other names, words and ids, changed alike in its task, actions and observations.

Only what looks like data is changed: documents' names, plain words that the agent wrote, and the digits of its ids.
"""

import re
from collections.abc import Sequence
from random import Random

from nextstate.data.actions import plain
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.policy import WORDS

# Text is often JSON, where `\nword` is a new line and a word.
_TOKEN = re.compile(r"(?:(?<=\\[nt])|(?<![\w\\]))\w+")
_DOCUMENT = r"\.(?:txt|md|log|csv|tsv|cfg|dat|pdf|docx|xlsx|png|jpg)\b"
_IS_DOCUMENT = re.compile(_DOCUMENT)
_STEM = re.compile(rf"(?<![\w\\])([a-z]{{3,}}){_DOCUMENT}")
_WRITTEN = re.compile(
    r"\b(?:echo|mkdir|touch) ([a-z0-9 ]+)(?=$|[>|&;\"])"
    r"|^(?:export )?([a-z]+=[a-z0-9]+)$"
    r"|\"(?:content|text|value|title|body|message|comment|key)\": \"([a-z0-9 ]{1,60})(?:\\n)?\"",
    re.MULTILINE,
)
_ID = re.compile(r'(?<=["#-])\w+\d{4}(?=")')  # a whole argument, so not `sed -n 1055p` or `iso8601_re`
_PROGRAM = re.compile(r"(?:^|[|&;] *)(\w+)\b(?!=)|\"(\w+)\":|\"name\": \"(\w+)\"", re.MULTILINE)
_MEANINGFUL = (
    "the and for not with from this that was are has true false null file error user home tmp src "
    "readme requirements constraints setup robots license changelog"
)


def _texts(trajectory: Trajectory) -> list[str]:
    turns = [text for turn in trajectory.turns for text in (turn.state, turn.action, turn.observation)]
    return [trajectory.task, trajectory.initial_state, *turns]


class Renamer:
    def __init__(self, sources: Sequence[Trajectory]):
        """`sources` show which words are the environment's own."""
        self._meaningful, self._reserved = set(_MEANINGFUL.split()), set[str]()
        for declarations in {f"{source.action_space} {source.tools}" for source in sources}:
            self._reserved.update(_TOKEN.findall(declarations))
        for source in sources:
            used: set[str] = set()
            self._reserved.update(_TOKEN.findall(source.initial_state))
            for turn in source.turns:
                action = plain(turn.action)
                used.update(_TOKEN.findall(action))
                self._reserved.update(map("".join, _PROGRAM.findall(action)))
                self._reserved.update(word for word in _TOKEN.findall(turn.observation) if word not in used)
        self._reserved |= self._meaningful

    def vary(self, source: Trajectory, random: Random) -> Trajectory:
        """Turns lose their verifiers and reasoning, which were about the old text."""
        actions = "\n".join(plain(turn.action) for turn in source.turns)
        written = re.findall("[a-z]{3,}", " ".join(map("".join, _WRITTEN.findall(actions))))
        stems = set(_STEM.findall(actions)) - self._meaningful
        free = set(written) - self._reserved
        taken = self._reserved.union(*map(_TOKEN.findall, _texts(source)))
        spare = [word for word in WORDS if word not in taken]
        old = sorted(free | stems)[: len(spare)]
        # In the same alphabetical order, so that a sorted listing stays sorted.
        words = dict(zip(old, sorted(random.sample(spare, len(old))), strict=True))
        ids = {id: _other_digits(id, random) for id in sorted(set(_ID.findall(actions)))}

        def swap(token: re.Match[str]) -> str:
            if token[0] in free or _IS_DOCUMENT.match(token.string, token.end()):
                return words.get(token[0]) or ids.get(token[0], token[0])
            return ids.get(token[0], token[0])

        def renamed(item: Trajectory | Turn, *keys: str) -> dict[str, str]:
            return {key: _TOKEN.sub(swap, getattr(item, key)) for key in keys}

        turns = [
            Turn(tags=turn.tags, verifier=None, **renamed(turn, "action", "observation", "state", "instruction"))
            for turn in source.turns
        ]
        return source.model_copy(update={**renamed(source, "task", "initial_state", "instruction"), "turns": turns})


def _other_digits(id: str, random: Random) -> str:
    return re.sub(r"\d", lambda digit: str(random.randrange(0 if digit.start() else 1, 10)), id)
