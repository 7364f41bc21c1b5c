"""A world as searchable pages, one per entry. A snippet shows one fact and no link, so an agent must open pages."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from random import Random

from nextstate.data.actions import ActionError
from nextstate.data.trajectory import Turn
from nextstate.envs.calls import parse_tool
from nextstate.envs.search.tools import TOOLS, DictMemory, Hit, SearchTools, WebSearch
from nextstate.inference.futures import resolved
from nextstate.inference.world_model import Answer, Query, WorldModel
from nextstate.synthesis.worlds.database import Entry
from nextstate.synthesis.writer import prompt

_WORD = re.compile(r"[^\W_]+")
_LISTED_VALUE = re.compile(r"^- .*?: (.+)$", re.MULTILINE)
_NAME_WEIGHT = 5.0


class Web:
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
        return resolved(Answer(tools.step(turns[query.turn].action)))
