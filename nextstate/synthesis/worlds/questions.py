"""Questions that need several pages. Each is stored with its SQL, and the answer is whatever that returns."""

import json
import sqlite3
from dataclasses import dataclass
from random import Random

from nextstate.synthesis.worlds.database import Entry, read_entries

MAX_PAGES = 30
_MISSES_IN_A_ROW = 500


@dataclass(frozen=True)
class Question:
    id: int
    text: str
    columns: list[str]
    rows: list[tuple[str | int, ...]]
    """The answer. The first column names a row."""
    pages: list[str]
    """The URLs that settle it: first that of the thing it names, then each linked from one before."""


@dataclass(frozen=True)
class _Choice:
    """Some rows `a` of one table, in words and in SQL."""

    words: str
    sql: str
    """What follows `FROM table a`."""
    parameters: list[str | int]
    passed: list[Entry]
    """On the way to the candidates."""
    candidates: list[Entry]


def _members(entry: Entry) -> _Choice | None:
    if not entry.members:
        return None
    words = f"the {entry.members[0].table.plural} of the {entry.table.label} {entry.name}"
    sql = f'JOIN "{entry.table.name}" b ON a.parent = b.id WHERE b.name = ?'
    return _Choice(words, sql, [entry.name], [entry], entry.members)


def _siblings(entry: Entry) -> _Choice | None:
    if not entry.parent or not (others := [each for each in entry.parent.members if each is not entry]):
        return None
    words = f"the other {entry.table.plural} of the {entry.parent.table.label} that {entry.name} belongs to"
    sql = f'JOIN "{entry.table.name}" b ON a.parent = b.parent WHERE b.name = ? AND a.id != b.id'
    return _Choice(words, sql, [entry.name], [entry, entry.parent], others)


def _members_of_members(entry: Entry) -> _Choice | None:
    if not (found := [each for member in entry.members for each in member.members]):
        return None
    middle = entry.members[0].table
    words = f"the {found[0].table.plural} of all {middle.plural} of the {entry.table.label} {entry.name}"
    sql = f'JOIN "{middle.name}" b ON a.parent = b.id JOIN "{entry.table.name}" c ON b.parent = c.id WHERE c.name = ?'
    return _Choice(words, sql, [entry.name], [entry, *entry.members], found)


_ROUTES = [_members, _siblings, _members_of_members]


def _condition(candidates: list[Entry], random: Random) -> tuple[str, str, list[str | int]]:
    """Words, SQL and parameters that narrow the candidates down, or leave them."""
    column = random.choice(candidates[0].table.columns)
    values = [each.facts[column.label] for each in candidates]
    value, name = random.choice(values), f'a."{column.name}"'
    if column.kind == "choice":
        return f" Keep those whose {column.label} is {value}.", f" AND {name} = ?", [value]
    if column.kind == "person":
        return "", "", []
    if random.random() < 0.4 and len(set(values)) == len(values) > 2:  # with a tie, two answers would be right
        return f" Keep the two with the highest {column.label}.", f" ORDER BY {name} DESC LIMIT 2", []
    words, sign = random.choice([("at least", ">="), ("at most", "<=")])
    return f" Keep those whose {column.label} is {words} {value}.", f" AND {name} {sign} ?", [value]


def add_questions(database: sqlite3.Connection, count: int, random: Random) -> None:
    """Up to `count`, of which no two ask for the same rows."""
    database.execute(
        "CREATE TABLE _questions (id INTEGER PRIMARY KEY, text TEXT, sql TEXT, parameters TEXT, pages TEXT)"
    )
    design, entries = read_entries(database)
    levels = [[entry for entry in entries if entry.table is table] for table in design.tables]
    asked, misses = set[frozenset[str]](), 0
    while len(asked) < count and misses < _MISSES_IN_A_ROW:
        misses += 1
        if not (choice := random.choice(_ROUTES)(random.choice(random.choice(levels)))):
            continue
        table = choice.candidates[0].table
        shown = ["name", *(column.name for column in random.sample(table.columns, 2))]
        words, condition, more = _condition(choice.candidates, random)
        header = ", ".join(name.replace("_", " ") for name in shown)
        text = f"Find {choice.words}.{words} Answer with a Markdown table with the columns: {header}."
        selected = ", ".join(f'a."{name}"' for name in shown)
        sql, parameters = f'SELECT {selected} FROM "{table.name}" a {choice.sql}{condition}', choice.parameters + more
        names = frozenset(row[0] for row in database.execute(sql, parameters))
        if names not in asked and names and len(choice.passed + choice.candidates) <= MAX_PAGES:
            asked.add(names)
            misses, pages = 0, [entry.url for entry in choice.passed + choice.candidates]
            row = [len(asked), text, sql, json.dumps(parameters), json.dumps(pages)]
            database.execute("INSERT INTO _questions VALUES (?, ?, ?, ?, ?)", row)


def read_questions(database: sqlite3.Connection) -> list[Question]:
    questions = []
    for id, text, sql, parameters, pages in database.execute("SELECT * FROM _questions ORDER BY id").fetchall():
        answer = database.execute(sql, json.loads(parameters))
        columns = [column[0].replace("_", " ") for column in answer.description]
        questions.append(Question(id, text, columns, answer.fetchall(), json.loads(pages)))
    return questions
