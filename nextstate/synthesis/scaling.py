"""Environment scaling: make many starts from a few real trajectories, by renaming or with an LLM.

A start is a simulated trajectory that has yet to be played: a task, an initial state, the turns that have already
happened, and in `meta` its `origin`, any `hidden_state`, and any `plan` of actions for the task.
"""

import re
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, StringConstraints

from nextstate.atomic import check_not_an_input
from nextstate.data.actions import plain
from nextstate.data.gathering import gather_trajectories
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.agent import GIVEN
from nextstate.envs.policy import WORDS, phrase
from nextstate.envs.real import clip
from nextstate.envs.recorder import produce
from nextstate.errors import UserError
from nextstate.progress import notice
from nextstate.synthesis.writer import open_writer, prompt, write

if TYPE_CHECKING:
    from nextstate.endpoint.client import Endpoint

MAX_STEPS = 12
_REPEATS_IN_A_ROW = 200
_NEWS_WORDS = 5
_QUOTED_TURNS, _QUOTED_CHARACTERS = 6, 1500
_DIFFICULTIES = (
    "easy, for two or three actions",
    "ordinary, for about six actions",
    "hard, for a dozen actions that depend on each other",
    "tricky: the obvious first try fails, for a reason that the agent can find and get around",
)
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


class Situation(BaseModel):
    initial_state: str
    hidden_state: str
    task: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def varied_starts(sources: Sequence[Trajectory], count: int, seed: int, prefix: str) -> list[Trajectory]:
    """Make distinct starts, each a renamed source cut at a random turn. There may be fewer than `count`."""
    renamer, random = Renamer(sources), Random(seed)
    starts: dict[bytes, Trajectory] = {}
    tries = repeats = 0
    while len(starts) < count and repeats < _REPEATS_IN_A_ROW:
        start = _cut(renamer.vary(sources[tries % len(sources)], random), random)
        content = sha256(start.model_dump_json(exclude={"id": True, "meta": {"origin"}}).encode()).digest()
        tries, repeats = tries + 1, repeats + 1 if content in starts else 0
        starts.setdefault(content, start.model_copy(update={"id": f"{prefix}-{seed}-{len(starts)}"}))
    return list(starts.values())


def _cut(varied: Trajectory, random: Random) -> Trajectory:
    # Cut in the first half, so that most of the task is left. Without a task, the steps after the cut become one.
    cut = random.randint(0, len(varied.turns) // 2 if varied.task else max(0, len(varied.turns) - 2))
    past, rest = varied.turns[:cut], varied.turns[cut : None if varied.task else cut + MAX_STEPS]
    meta = {"origin": varied.id, "plan": [turn.action for turn in rest]}
    if news := _news(varied.initial_state, past, rest):
        meta["hidden_state"] = prompt("known", turns=_quoted(news))
    task = varied.task or prompt("steps", steps=[plain(turn.action) for turn in rest])
    turns = [turn.model_copy(update={"tags": [GIVEN]}) for turn in past]
    return varied.model_copy(update={"source": "scaled", "simulated": True, "task": task, "meta": meta, "turns": turns})


def _news(initial_state: str, past: list[Turn], rest: list[Turn]) -> list[Turn]:
    """Return the turns of `rest` that show something the history does not, such as a customer's record."""
    known, news = set(re.findall(r"\w+", initial_state)), []
    for number, turn in enumerate(past + rest):
        known.update(re.findall(r"\w+", plain(turn.action)))
        shown = set(re.findall(r"\w+", turn.observation))
        if number >= len(past) and len(shown - known) >= _NEWS_WORDS and "error" not in turn.tags:
            news.append(turn)
        known |= shown
    return news


def _quoted(turns: Sequence[Turn]) -> list[Turn]:
    return [
        Turn(action=clip(turn.action, _QUOTED_CHARACTERS), observation=clip(turn.observation, _QUOTED_CHARACTERS))
        for turn in turns[:_QUOTED_TURNS]
    ]


def examples(sources: Sequence[Trajectory], count: int, seed: int, prefix: str) -> list[Trajectory]:
    """Make the inputs of `written_start`: each is a source, with some consecutive turns as demonstrations."""
    random, found = Random(seed), []
    for number in range(count):
        source = sources[number % len(sources)]
        first = random.randint(0, max(0, len(source.turns) - _QUOTED_TURNS))
        changes = {"id": f"{prefix}-{seed}-{number}", "demonstrations": _quoted(source.turns[first:]), "turns": []}
        found.append(source.model_copy(update=changes | {"meta": {"origin": source.id}}))
    return found


def written_start(endpoint: "Endpoint", example: Trajectory) -> Trajectory:
    """Have the LLM invent a start in the example's environment. It has no plan, so an agent must play it."""
    random = Random(example.id)
    request = prompt("start", example=example, difficulty=random.choice(_DIFFICULTIES), theme=phrase(random))
    new = write(endpoint, request, Situation, random.getrandbits(31))
    meta = example.meta | {"hidden_state": new.hidden_state, "writer": endpoint.model}
    changes = {"initial_state": new.initial_state, "task": new.task, "instruction": "", "meta": meta}
    return example.model_copy(update=changes | {"source": "scaled", "simulated": True})


def _texts(trajectory: Trajectory) -> list[str]:
    turns = [text for turn in trajectory.turns for text in (turn.state, turn.action, turn.observation)]
    return [trajectory.task, trajectory.initial_state, *turns]


class Renamer:
    """Replaces values consistently in a trajectory's task, actions and observations.

    Only what looks like data is replaced: file names, plain words that the agent wrote, and the digits of ids.
    """

    def __init__(self, sources: Sequence[Trajectory]):
        """Learn from `sources` which words belong to the environment, and so must not be replaced."""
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
        """Return a renamed copy. Its turns lose their verifiers and reasoning, which refer to the old text."""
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


def scale(data: list[str], out: Path, count: int, seed: int, writer: str, writer_model: str) -> None:
    """Write `count` starts to `out`: by the LLM at the URL `writer`, or without one by renaming and cutting."""
    check_not_an_input(out, data)
    with open_writer(writer, writer_model) as endpoint:
        # Earlier starts may lie in a folder of DATA, and an id must not depend on them.
        sources = [each for each in gather_trajectories(data, seed, None, out) if each.source != "scaled"]
        if len(domains := sorted({source.domain for source in sources})) != 1:
            raise UserError(f"scale the episodes of one domain at a time; these hold: {', '.join(domains) or 'starts'}")
        settings = sha256(b"".join([writer_model.encode(), *(source.to_line() for source in sources)]))
        prefix = f"{domains[0]}-start-{settings.hexdigest()[:8]}"
        if endpoint:
            jobs = examples(sources, count, seed, prefix)
            summary = produce("scale", [partial(written_start, endpoint)] * endpoint.concurrency, jobs, out)
        else:
            jobs = varied_starts(sources, count, seed, prefix)
            summary = produce("scale", [lambda start: start], jobs, out)
    notice(
        f"{out}: {summary.recorded:,} starts written from {min(len(sources), len(jobs)):,} trajectories, "
        f"{summary.kept:,} already there, {summary.lost:,} lost"
    )
    if len(jobs) < count:
        notice(f"warning: renaming and cutting give only {len(jobs):,} different starts. For more, pass --writer")
