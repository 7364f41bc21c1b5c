"""A world's questions, and the scoring of answers. A question needs several pages, and its stored SQL gives the answer.

An answer is a Markdown table, whose rows are matched by their first column. Item F1 counts cells: one is right if its
row is wanted and it has the wanted value. Row F1 counts rows whose cells are all right.

F1 = 2 * right / (given + wanted). A repeated row counts as given twice and right once.
"""

import json
import re
import sqlite3
from dataclasses import dataclass
from itertools import groupby
from random import Random

from nextstate.synthesis.worlds.database import Entry, read_entries

MAX_PAGES = 30
_MISSES_IN_A_ROW = 500
_BORDER = re.compile(r"[\s|:-]+")
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)")
_NUMBER = re.compile(r"(-?\d{1,3}(?:[, ]\d{3})+|-?\d{1,18})(?:\.0+)?(?: ?[^\W\d][^\d]*)?")  # a unit may follow


@dataclass(frozen=True)
class WorldQuestion:
    id: int
    text: str
    columns: list[str]
    rows: list[tuple[str | int, ...]]
    """The answer. The first column names a row."""
    pages: list[str]
    """The URLs needed to answer it: the page of the thing that it names, then pages linked from earlier ones."""


@dataclass(frozen=True)
class _Selection:
    """Some rows `a` of one table, in words and in SQL."""

    words: str
    sql: str
    """What follows `FROM table a`."""
    parameters: list[str | int]
    passed: list[Entry]
    """The entries whose pages lead to the candidates."""
    candidates: list[Entry]


def _members(entry: Entry) -> _Selection | None:
    if not entry.members:
        return None
    words = f"the {entry.members[0].table.plural} of the {entry.table.label} {entry.name}"
    sql = f'JOIN "{entry.table.name}" b ON a.parent = b.id WHERE b.name = ?'
    return _Selection(words, sql, [entry.name], [entry], entry.members)


def _siblings(entry: Entry) -> _Selection | None:
    if not entry.parent or not (others := [each for each in entry.parent.members if each is not entry]):
        return None
    words = f"the other {entry.table.plural} of the {entry.parent.table.label} that {entry.name} belongs to"
    sql = f'JOIN "{entry.table.name}" b ON a.parent = b.parent WHERE b.name = ? AND a.id != b.id'
    return _Selection(words, sql, [entry.name], [entry, entry.parent], others)


def _members_of_members(entry: Entry) -> _Selection | None:
    if not (found := [each for member in entry.members for each in member.members]):
        return None
    middle = entry.members[0].table
    words = f"the {found[0].table.plural} of all {middle.plural} of the {entry.table.label} {entry.name}"
    sql = f'JOIN "{middle.name}" b ON a.parent = b.id JOIN "{entry.table.name}" c ON b.parent = c.id WHERE c.name = ?'
    return _Selection(words, sql, [entry.name], [entry, *entry.members], found)


_ROUTES = [_members, _siblings, _members_of_members]


def _condition(candidates: list[Entry], random: Random) -> tuple[str, str, list[str | int]]:
    """Draw a filter on the candidates, which may be empty. Returns its wording, SQL and parameters."""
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
    """Add up to `count` questions, of which no two ask for the same rows."""
    database.execute(
        "CREATE TABLE _questions (id INTEGER PRIMARY KEY, text TEXT, sql TEXT, parameters TEXT, pages TEXT)"
    )
    design, entries = read_entries(database)
    levels = [[entry for entry in entries if entry.table is table] for table in design.tables]
    asked, misses = set[frozenset[str]](), 0
    while len(asked) < count and misses < _MISSES_IN_A_ROW:
        misses += 1
        if not (selection := random.choice(_ROUTES)(random.choice(random.choice(levels)))):
            continue
        table = selection.candidates[0].table
        shown = ["name", *(column.name for column in random.sample(table.columns, 2))]
        words, condition, more = _condition(selection.candidates, random)
        header = ", ".join(name.replace("_", " ") for name in shown)
        text = f"Find {selection.words}.{words} Answer with a Markdown table with the columns: {header}."
        selected = ", ".join(f'a."{name}"' for name in shown)
        sql = f'SELECT {selected} FROM "{table.name}" a {selection.sql}{condition}'
        parameters = selection.parameters + more
        names = frozenset(row[0] for row in database.execute(sql, parameters))
        if names not in asked and names and len(selection.passed + selection.candidates) <= MAX_PAGES:
            asked.add(names)
            misses, pages = 0, [entry.url for entry in selection.passed + selection.candidates]
            row = [len(asked), text, sql, json.dumps(parameters), json.dumps(pages)]
            database.execute("INSERT INTO _questions VALUES (?, ?, ?, ?, ?)", row)


def read_questions(database: sqlite3.Connection) -> list[WorldQuestion]:
    questions = []
    for id, text, sql, parameters, pages in database.execute("SELECT * FROM _questions ORDER BY id").fetchall():
        answer = database.execute(sql, json.loads(parameters))
        columns = [column[0].replace("_", " ") for column in answer.description]
        questions.append(WorldQuestion(id, text, columns, answer.fetchall(), json.loads(pages)))
    return questions


@dataclass(frozen=True)
class F1:
    item: float
    row: float


def mark(question: WorldQuestion, answer: str) -> F1:
    given = read_table(answer, question.columns)
    wanted = {_plain(str(row[0])): row for row in question.rows}
    cells = rows = 0
    for row in given:
        if truth := wanted.pop(row[0], None):
            right = sum(map(_same, row, truth))
            cells, rows = cells + right, rows + (right == len(truth))
    total = len(given) + len(question.rows)
    return F1(2 * cells / total / len(question.columns), 2 * rows / total) if total else F1(1, 1)


def read_table(answer: str, columns: list[str]) -> list[list[str]]:
    """The rows of the last Markdown table, in the order of `columns`. A header that lacks one is read by position."""
    tables = [list(lines) for is_row, lines in groupby(answer.splitlines(), lambda line: "|" in line) if is_row]
    lines = next((table for table in reversed(tables) if len(table) > 1), tables[-1] if tables else [])
    rows = [
        [_plain(cell) for cell in line.strip().strip("|").split("|")] for line in lines if not _BORDER.fullmatch(line)
    ]
    names, order = list(map(_plain, columns)), list(range(len(columns)))
    if rows and set(names) <= set(rows[0]):
        order = list(map(rows.pop(0).index, names))
    elif rows and len(lines) > 1 and _BORDER.fullmatch(lines[1]):
        del rows[0]
    return [[row[place] if place < len(row) else "" for place in order] for row in rows]


def _plain(cell: str) -> str:
    return " ".join(re.sub(r"[*_`]", " ", _LINK.sub(r"\1", cell)).casefold().split())


def _same(cell: str, value: str | int) -> bool:
    if isinstance(value, int):
        number = _NUMBER.fullmatch(cell)
        return bool(number and re.sub("[, ]", "", number[1]) == str(value))
    return cell == _plain(str(value))
