"""A world on disk: one SQLite file, with a table for each kind of thing beside `_design` and `_questions`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from pydantic import ValidationError

from nextstate.atomic import atomic_path
from nextstate.errors import UserError
from nextstate.synthesis.worlds.design import Design, Row, Table, slug

VERSION = 1
SITE = "https://world.test/"


@dataclass(eq=False)
class Entry:
    """A row, with its links followed."""

    table: Table
    name: str
    facts: Row
    """By their columns' labels."""
    parent: "Entry | None" = field(repr=False)
    members: list["Entry"] = field(default_factory=list, repr=False)

    @property
    def url(self) -> str:
        return f"{SITE}{self.table.name}/{slug(self.name)}"

    @property
    def introduction(self) -> str:
        return f"The {self.table.label} {self.name} is on record here."


@contextmanager
def new_database(path: Path, design: Design, tables: list[list[Row]], random: Random) -> Iterator[sqlite3.Connection]:
    """Holds the rows, each under a random parent. The file appears when the block ends."""
    with atomic_path(path) as scratch, closing(sqlite3.connect(scratch)) as database, database:
        database.execute(f"PRAGMA user_version = {VERSION}")
        database.execute("CREATE TABLE _design (json TEXT)")
        database.execute("INSERT INTO _design VALUES (?)", [design.model_dump_json()])
        for level, (table, rows) in enumerate(zip(design.tables, tables, strict=True)):
            # A design's names are plain identifiers, and values are always bound.
            link = f'REFERENCES "{design.tables[level - 1].name}"' if level else ""
            columns = [f'"{each.name}" {"INTEGER" if each.kind == "number" else "TEXT"}' for each in table.columns]
            columns = ["id INTEGER PRIMARY KEY", "name TEXT UNIQUE", f"parent INTEGER {link}", *columns]
            database.execute(f'CREATE TABLE "{table.name}" ({", ".join(columns)})')
            database.execute(f'CREATE INDEX "_{table.name}_parent" ON "{table.name}" (parent)')
            for id, row in enumerate(rows, 1):
                parent = random.randint(1, len(tables[level - 1])) if level else None
                values = [id, row["name"], parent, *(row[column.name] for column in table.columns)]
                database.execute(f'INSERT INTO "{table.name}" VALUES ({", ".join("?" * len(values))})', values)
        yield database


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Read-only, as the file holds the SQL of its questions."""
    if not path.is_file():
        raise UserError(f"{path}: no such file. Make a world with: nextstate world {path}")
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise UserError(f"{path}: this release reads worlds of version {VERSION}, not {version}; upgrade")
            yield database
    except (sqlite3.Error, ValidationError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not a sound world ({error}). Make one with `nextstate world`") from None


def read_entries(database: sqlite3.Connection) -> tuple[Design, list[Entry]]:
    design = Design.model_validate_json(database.execute("SELECT json FROM _design").fetchone()[0])
    entries, parents = list[Entry](), dict[int, Entry]()
    for table in design.tables:
        columns, level = ", ".join(f'"{column.name}"' for column in table.columns), {}
        for id, name, parent, *values in database.execute(f'SELECT id, name, parent, {columns} FROM "{table.name}"'):
            facts = {column.label: value for column, value in zip(table.columns, values, strict=True)}
            level[id] = entry = Entry(table, name, facts, parents.get(parent))
            if entry.parent:
                entry.parent.members.append(entry)
        entries, parents = [*entries, *level.values()], level
    return design, entries
