"""A fictional world. Its facts are invented, so an agent cannot recall them and scores only by searching."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from nextstate.data.actions import TOOL_ACTION_SPACE, ActionError, tool_action
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories
from nextstate.envs.calls import parse_tool, tool_schemas
from nextstate.envs.search.tools import TOOLS, DictMemory, Hit, SearchTools, WebSearch
from nextstate.errors import UserError
from nextstate.hashing import hex_digest
from nextstate.inference.futures import resolved
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.progress import notice
from nextstate.scoring.intervals import estimate
from nextstate.simulator.control import Control
from nextstate.simulator.episode import Episode
from nextstate.simulator.simulator import Simulator
from nextstate.synthesis.worlds import invention
from nextstate.synthesis.worlds.database import Entry, new_database, open_database, read_entries, shipped_designs
from nextstate.synthesis.worlds.questions import F1, WorldQuestion, add_questions, mark, read_questions
from nextstate.synthesis.writer import open_writer, prompt

if TYPE_CHECKING:
    from nextstate.endpoint.client import Endpoint

_WORD = re.compile(r"[^\W_]+")
_LISTED_VALUE = re.compile(r"^- .*?: (.+)$", re.MULTILINE)
_NAME_WEIGHT = 5.0


class World:
    def __init__(self, path: str | Path):
        """Open a file that `nextstate world` wrote."""
        with open_database(Path(path)) as database:
            design, entries = read_entries(database)
            self.questions = read_questions(database)
            self.id = hex_digest(list(database.iterdump()), 8)
        self.topic, self.web = design.topic, Web(entries)
        self._names = {entry.url: entry.name for entry in entries}
        self._start = Trajectory(
            id=self.id,
            domain="search",
            simulated=True,
            action_space=TOOL_ACTION_SPACE,
            initial_state=f"The index holds {len(entries)} pages of {design.topic}. The memory is empty.",
            tools=tool_schemas(TOOLS),
            turns=[],
        )

    def episode(
        self, simulator: Simulator | None = None, *, controls: Sequence[str | Control] = (), **options: Any
    ) -> Episode:
        """Start a search episode. `simulator` writes the observations, with these options; without one, a rule does."""
        if simulator:
            return simulator.episode_like(self._start, controls=[self.web.ground, *controls], **options)
        if controls or options.get("instruction"):
            raise UserError("controls and instructions need a model to obey them")
        return Simulator(ByRule(self.web)).episode_like(self._start, **options)

    def score(self, question: WorldQuestion, answer: str) -> F1:
        """The `item` and `row` F1 of the Markdown table in `answer`."""
        return mark(question, answer)

    def starts(self) -> list[Trajectory]:
        """Return a start for each question. Its plan opens the pages that are needed, but gives no answer."""
        starts = []
        for question in self.questions:
            plan = [
                tool_action("web_search", query=self._names[url]) for url in question.pages[:1] if url in self._names
            ]
            plan += [tool_action("web_extractor", url=url) for url in question.pages]
            meta = {"world": self.id, "question": question.id, "plan": plan}
            starts.append(self._start.model_copy(update={"task": question.text, "meta": meta}))
        return starts


def make_world(
    path: Path, seed: int, rows: int, questions: int, writer: "Endpoint | None" = None, topic: str = ""
) -> World:
    random = Random(seed)
    design = shipped_designs()[seed % len(shipped_designs())]
    if writer:
        design = invention.written_design(writer, topic, random) if topic else design
        tables = invention.written_rows(writer, design, rows, random)
    else:
        tables = invention.seeded_rows(design, rows, random)
    with new_database(path, design, tables, random) as database:
        add_questions(database, questions, random)
    return World(path)


def create_world(file: Path, seed: int, rows: int, questions: int, writer: str, writer_model: str, topic: str) -> None:
    """`nextstate world`: make a world in a new file, with the LLM at the URL `writer` if there is one."""
    if file.exists():
        raise UserError(f"{file} exists, and episodes may have been recorded in it. Remove it, or name another file")
    if topic and not writer:
        raise UserError("--topic needs an LLM: pass --writer URL and --writer-model NAME")
    with open_writer(writer, writer_model) as endpoint:
        made = make_world(file, seed, rows, questions, endpoint, topic)
    short = "" if len(made.questions) == questions else f" (there are too few rows for {questions:,})"
    notice(f"{file}: {rows:,} rows on {made.topic!r}, and {len(made.questions):,} questions{short}")


def score_episodes(world: World, path: Path) -> dict[str, Any]:
    questions = {question.id: question for question in world.questions}
    marks, asked, pages, unanswered, others = [], [], [], 0, 0
    for episode in read_trajectories(path):
        if episode.meta.get("world") != world.id or episode.meta.get("question") not in questions:
            others += 1
            continue
        f1 = world.score(questions[episode.meta["question"]], str(episode.meta.get("answer", "")))
        marks.append([f1.item, f1.row])
        asked.append(episode.meta["question"])
        unanswered += "answer" not in episode.meta
        pages += [faithful for faithful in map(world.web.is_faithful, episode.turns) if faithful is not None]
    if not marks:
        raise UserError(f"{path} has no episode of this world as it is now. Record some with `record search --world`")
    (item, item_interval), (row, row_interval) = estimate(marks, asked)
    return {
        "version": 1,
        "item_f1": item,
        "row_f1": row,
        "intervals": {"item_f1": item_interval, "row_f1": row_interval},
        "episodes": len(marks),
        "unanswered": unanswered,
        "questions_without_an_episode": len(questions.keys() - set(asked)),
        "episodes_of_other_worlds": others,
        "faithful_pages": sum(pages) / len(pages) if pages else None,
    }


class Web:
    """A world as searchable pages, one per entry. A snippet has one fact and no link, so agents must open pages."""

    def __init__(self, entries: list[Entry]):
        self._entries, self._by_url = entries, {entry.url: entry for entry in entries}
        self._index, self._lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()
        weakref.finalize(self, self._index.close)
        self._index.execute("CREATE VIRTUAL TABLE pages USING fts5(name, text, tokenize=porter)")
        for number, entry in enumerate(entries):
            text = " ".join(
                map(str, [entry.table.label, *entry.facts.values(), (entry.parent and entry.parent.name) or ""])
            )
            self._index.execute("INSERT INTO pages (rowid, name, text) VALUES (?, ?, ?)", [number, entry.name, text])

    def search(self, text: str, count: int) -> list[Hit]:
        # Quote each word, so that nothing is parsed as query syntax.
        if not (words := _WORD.findall(text.casefold())):
            return []
        sql = "SELECT rowid FROM pages WHERE pages MATCH ? ORDER BY bm25(pages, ?, 1), rowid LIMIT ?"
        with self._lock:
            found = self._index.execute(
                sql, [" OR ".join(f'"{word}"' for word in words), _NAME_WEIGHT, count]
            ).fetchall()
        return [_hit(self._entries[number], set(words)) for (number,) in found]

    def sections(self, page: str) -> dict[str, str]:
        return {page: prompt("page", entry=self._by_url[page])} if page in self._by_url else {}

    def ground(self, turns: Sequence[Turn], action: str, random: Random) -> str:
        """A control whose instruction gives the model the true result of this action, and no other facts."""
        call = _call(action)
        if isinstance(call, DictMemory):
            return ""
        return prompt("ground", searching=isinstance(call, WebSearch), result=SearchTools(self).step(action))

    def is_faithful(self, turn: Turn) -> bool | None:
        """Whether a page's observation holds every value and link of the true page. None for any other turn."""
        if not (values := _LISTED_VALUE.findall(SearchTools(self).step(turn.action))):
            return None
        return all(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", turn.observation) for value in values)


def _call(action: str) -> object:
    try:
        return parse_tool(action, TOOLS)
    except ActionError:
        return None


def _hit(entry: Entry, words: set[str]) -> Hit:
    facts = [f"{label}: {value}" for label, value in entry.facts.items()]
    Random(entry.url).shuffle(facts)
    nearest = max(facts, key=lambda fact: len(words.intersection(_WORD.findall(fact.casefold()))))
    return Hit(entry.url, f"{entry.name} ({entry.table.label})", f"{entry.introduction} ... {nearest} ...")


class ByRule(WorldModel):
    """Simulates a world without a model: its observations are the pages themselves."""

    name = "rule"

    def __init__(self, web: Web):
        self._web = web

    def submit(self, query: Query, temperature: float = 0.0, max_new_tokens: int | None = None) -> Future[Answer]:
        tools, turns = SearchTools(self._web), query.trajectory.turns
        for turn in turns[: query.turn]:
            if isinstance(_call(turn.action), DictMemory):
                tools.step(turn.action)
        return resolved(Answer(tools.step(turns[query.turn].action), source="derived", confidence=1.0))
