"""A world's tables. They form a chain: each row belongs to one row of the table before."""

import re
import tomllib
from importlib.resources import files
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from nextstate.settings import Settings

Identifier = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
Cell = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^|\n\r]{1,80}$")]
"""Fits one cell of a Markdown table."""
Number = Annotated[int, Field(gt=-(10**15), lt=10**15)]
Row = dict[str, str | int]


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


class Table(_Named):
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
    tables: list[Table] = Field(min_length=2, max_length=3)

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
