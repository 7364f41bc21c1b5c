"""A world's design, and its SQLite file: a table for each kind of thing, plus `_design` and `_questions`.

The tables form a chain: each row has a parent in the table before.
"""

import re
import sqlite3
import tomllib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from random import Random
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, ValidationError, model_validator

from nextstate.atomic import atomic_path
from nextstate.errors import UserError
from nextstate.settings import Settings

Identifier = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
Cell = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^|\n\r]{1,80}$")]
"""Fits one cell of a Markdown table."""
Number = Annotated[int, Field(gt=-(10**15), lt=10**15)]
Row = dict[str, str | int]
VERSION = 1
SITE = "https://world.test/"


class _Named(Settings):
    name: Identifier

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")


class Column(_Named):
    kind: Literal["number", "choice", "person"]
    low: Number = 0
    high: Number = 0
    """A number's range."""
    choices: list[Cell] = Field(default_factory=list, max_length=20)

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if (self.kind == "number" and self.low >= self.high) or (self.kind == "choice" and len(self.choices) < 2):
            raise ValueError("a number needs `low` below `high`, and a choice two `choices` or more")
        return self


class WorldTable(_Named):
    name: Identifier
    """What one row is, in the singular."""
    plural: Cell
    columns: list[Column] = Field(min_length=2, max_length=8)

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        names = ["id", "name", "parent", *(column.name for column in self.columns)]
        if len(set(names)) < len(names) or self.name.startswith("sqlite_"):
            raise ValueError("columns must differ from each other, and from id, name and parent")
        return self


class Design(Settings):
    topic: Cell
    tables: list[WorldTable] = Field(min_length=2, max_length=3)

    @model_validator(mode="after")
    def _tables_differ(self) -> Self:
        if len({table.name for table in self.tables}) < len(self.tables):
            raise ValueError("tables must differ in name")
        return self


def shipped_designs() -> list[Design]:
    text = files(__package__).joinpath("designs.toml").read_text(encoding="utf-8")
    return [Design(**design) for design in tomllib.loads(text)["designs"]]


def slug(name: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", name.casefold()))


@dataclass(eq=False)
class Entry:
    """A row, with its parent and its members resolved."""

    table: WorldTable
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
    """Create the database, and give each row a random parent. The file appears when the block ends."""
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
    """Open a world read-only, since the SQL of its questions comes from the file and is executed."""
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
