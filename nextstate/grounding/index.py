"""The stored index of logged turns: SQLite finds them by key, and tantivy by the words of their actions."""

import json
import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import tantivy

from nextstate.grounding.calls import ParsedCall, read_call
from nextstate.grounding.history import Missing, words
from nextstate.grounding.state.rules import Key, Row

_TABLES = """
CREATE TABLE turns (
    id INTEGER PRIMARY KEY, episode TEXT, number INTEGER, task INTEGER, action TEXT, observation TEXT, state TEXT,
    failed INTEGER, context TEXT
);
CREATE TABLE keys (key INTEGER, draw INTEGER, turn INTEGER, task INTEGER, PRIMARY KEY (key, draw, turn)) WITHOUT ROWID;
CREATE TABLE records (
    tab INTEGER, key TEXT, written INTEGER, fields TEXT, task INTEGER, turn INTEGER, row TEXT,
    UNIQUE (tab, key, written, fields, task)
);
"""
_TOKEN = re.compile(r"\w{1,40}|[^\w\s]")
_MOST_TOKENS = 80
_MOST_POSTINGS = 40_000
"""A search leaves out its commonest words once the others occur this often, which bounds its time."""
_MOST_LISTED = 500
_SIGHTINGS = 24


@dataclass(frozen=True, eq=False)
class LoggedTurn:
    id: int
    """An episode's turns have consecutive ids."""
    episode: str
    number: int
    task: int
    action: str
    observation: str
    state: str
    """The turn's own state, or for a first turn the episode's initial state."""
    failed: bool
    related: list[int]
    rows: list[Row]
    """These two are those of the turn's `ActionInContext`."""
    missing: Missing | None
    """For a call that failed: the row that it named, if its episode did not hold one."""

    @property
    def call(self) -> ParsedCall:
        return read_call(self.action)


@dataclass(frozen=True)
class Sighting:
    """A row that a logged episode saw and had not created."""

    row: Row
    written: bool
    """The episode had already changed it, so it may have started otherwise."""
    task: int
    turn: int


class TurnIndex:
    def __init__(self, folder: Path | None, create: bool, first_id: int = 0) -> None:
        """Without a folder, it is kept in memory. A stored index is opened read-only."""
        builder = tantivy.SchemaBuilder()
        for field in ("action", "answer"):
            builder.add_text_field(field, tokenizer_name="whitespace", index_option="freq")
        builder.add_integer_field("task", indexed=True)
        builder.add_integer_field("turn", fast=True)
        self._schema = builder.build()
        address = f"{(folder / 'turns.sqlite').absolute().as_uri()}{'' if create else '?immutable=1'}" if folder else ""
        self._sql = sqlite3.connect(address or ":memory:", uri=True, check_same_thread=False)
        if create:
            self._sql.executescript(
                f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-200000; {_TABLES}"
            )
            if folder:
                (folder / "words").mkdir()
        self._sql.execute("SELECT 1 FROM turns LIMIT 1")  # a damaged file fails here, and not in a step
        self._words = tantivy.Index(self._schema, path=str(folder / "words") if folder else None)
        self._words.config_reader("manual")
        self._lock = threading.Lock()
        self.next_id = first_id
        self.turn = lru_cache(maxsize=8192)(self._turn)
        self.sightings = lru_cache(maxsize=8192)(self._sightings)
        self.record_keys = lru_cache(maxsize=64)(self._record_keys)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._writer = self._words.writer(heap_size=100_000_000, num_threads=1)
        self._written: set[int] = set()
        try:
            yield
            self._sql.commit()
            self._writer.commit()
        finally:
            self._writer.wait_merging_threads()
            del self._writer, self._written
        self._words.reload()
        self.sightings.cache_clear()
        self.record_keys.cache_clear()

    def add(
        self, turn: LoggedTurn, keys: Iterable[int], searchable: bool, seen: Iterable[tuple[int, Key, Row, bool]]
    ) -> None:
        """`seen` holds each sighting's table, key, row, and whether it was written."""
        texts = (
            turn.action,
            turn.observation,
            turn.state,
            turn.failed,
            json.dumps([turn.related, turn.rows, turn.missing]),
        )
        # Turns with one key come back in a shuffled order, so that the first few are a fair sample.
        draw = turn.id * 2654435761 % 65521
        with self._lock:
            self._sql.execute(
                "INSERT INTO turns VALUES (?,?,?,?,?,?,?,?,?)",
                (turn.id, turn.episode, turn.number, turn.task, *texts),
            )
            self._sql.executemany(
                "INSERT OR IGNORE INTO keys VALUES (?,?,?,?)", [(k, draw, turn.id, turn.task) for k in keys]
            )
            for table, key, row, written in seen:
                values = (table, json.dumps(key), written, json.dumps(sorted(row)), turn.task, turn.id, json.dumps(row))
                self._sql.execute("INSERT OR IGNORE INTO records VALUES (?,?,?,?,?,?,?)", values)
        if searchable and (mark := hash((turn.call.key, turn.task))) not in self._written:
            self._written.add(mark)
            document = tantivy.Document()
            document.add_text("action", " ".join(_terms(turn.call)))
            document.add_text("answer", " ".join(words(turn.observation)).lower())
            document.add_integer("task", turn.task)
            document.add_integer("turn", turn.id)
            self._writer.add_document(document)

    def _select(self, query: str, *values: object) -> list[tuple]:
        with self._lock:
            return self._sql.execute(query, values).fetchall()

    def _turn(self, id: int) -> LoggedTurn:
        found = self._select("SELECT * FROM turns WHERE id = ?", id)
        _, episode, number, task, action, observation, state, failed, context = found[0]
        related, rows, missing = json.loads(context)
        return LoggedTurn(
            id,
            episode,
            number,
            task,
            action,
            observation,
            state,
            bool(failed),
            related,
            rows,
            missing and Missing(*missing),
        )

    def find(self, key: int, count: int, excluded: int | None) -> list[int]:
        """Some turns with this key, none of them from the excluded task."""
        query = "SELECT turn FROM keys WHERE key = ? AND task IS NOT ? LIMIT ?"
        return [id for (id,) in self._select(query, key, excluded, count)]

    def search(self, call: ParsedCall, count: int, excluded: int | None, field: str) -> Sequence[int]:
        """The turns whose `action`, or whose `answer`, has most of this action's words, by BM25."""
        searcher, clauses, postings = self._words.searcher(), list[tuple[tantivy.Occur, tantivy.Query]](), 0
        for frequency, term in sorted((searcher.doc_freq(field, term), term) for term in _terms(call)):
            if clauses and (postings := postings + frequency) > _MOST_POSTINGS:
                break
            if frequency:
                clauses.append((tantivy.Occur.Should, tantivy.Query.term_query(self._schema, field, term, "freq")))
        if not clauses:
            return []
        if excluded is not None:
            clauses.append((tantivy.Occur.MustNot, tantivy.Query.term_query(self._schema, "task", excluded)))
        hits = searcher.search(tantivy.Query.boolean_query(clauses), count, count=False).hits
        return [int(id or 0) for id in searcher.fast_field_values("turn", [address for _, address in hits])]

    def _sightings(self, table: int, key: Key) -> list[Sighting]:
        """Some of a row's sightings, for each set of fields that it was seen with. The unwritten come first."""
        where, values = "FROM records WHERE tab = ? AND key = ?", (table, json.dumps(key))
        return [
            Sighting(json.loads(row), bool(written), task, turn)
            for written, fields in self._select(f"SELECT DISTINCT written, fields {where} ORDER BY written", *values)
            for row, task, turn in self._select(
                f"SELECT row, task, turn {where} AND written = ? AND fields = ? LIMIT {_SIGHTINGS}",
                *values,
                written,
                fields,
            )
        ]

    def _record_keys(self, table: int) -> list[Key]:
        """The keys of a table's rows, in the order that they were first seen. None of a table too large to list."""
        query = f"SELECT key, min(rowid) FROM records WHERE tab = ? GROUP BY key LIMIT {_MOST_LISTED + 1}"
        found = sorted(self._select(query, table), key=lambda pair: pair[1])
        return [tuple(json.loads(key)) for key, _ in found] if len(found) <= _MOST_LISTED else []

    def close(self) -> None:
        self._sql.close()


def _terms(call: ParsedCall) -> set[str]:
    tokens = _TOKEN.findall(call.text.lower())[:_MOST_TOKENS]
    return {*tokens, *(f"{a}·{b}" for a, b in pairwise(["", *tokens, ""]))}
