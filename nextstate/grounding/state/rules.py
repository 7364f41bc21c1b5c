"""What is learned about an environment's state: its tables, the views that show them and the writes that change them.

A table holds rows, which are JSON objects. A field whose name starts with `@` is never shown as JSON. It holds a key
that only the call names, the text that a tool returns for the row, or the label of the row's line in a listing.
"""

from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from nextstate.grounding.calls import as_text

Row = dict[str, Any]
Key = tuple[str, ...]


class RecordTable(BaseModel):
    key: list[str]
    """The fields that identify a row."""
    placeholder: Row = {}
    """A row of the usual shape, which holds no value of any one logged record."""
    new_keys: list[Any] = []
    """Where the environment chooses the key: those of an episode's first, second, ... new row."""

    def key_of(self, row: Row) -> Key:
        return tuple([as_text(row.get(field)) for field in self.key])

    def rank(self, row: Row) -> tuple[int, Key]:
        """To sort rows by. Whole numbers go by their value."""
        first = row.get(self.key[0])
        return first if isinstance(first, int) else 0, self.key_of(row)


class Condition(BaseModel):
    """A test that a row must pass to be listed. It passes if the call leaves out the argument.

    equals      the row's `field` is the argument, or one of its items
    contains    some text in the row contains the argument, in any case
    child       the row's key is a path directly inside the argument
    under       the row's key is a path anywhere inside the argument
    glob        the last part of the row's key matches the argument, as a shell pattern
    new         this call created the row
    links_any   the row names a row that the reply listed before it
    links_all   the row names two such rows, or one twice
    """

    test: Literal["equals", "contains", "child", "under", "glob", "new", "links_any", "links_all"]
    argument: str = ""
    field: str = ""


class View(BaseModel):
    """How one part of a tool's reply shows rows: as a JSON object, a JSON list, one row's text, or a line a row."""

    tool: str
    table: int
    form: Literal["object", "list", "text", "lines"]
    at: list[str] = []
    """The keys that lead to this part of a JSON reply."""
    fields: list[str] | None = None
    """The fields shown, if not all."""
    named_by: str | None = None
    """The argument that holds the row's key. An object without one is the row that the call created."""
    conditions: list[Condition] | None = None
    """Which rows a list or lines show. None until that is learned."""
    is_sorted: bool = False
    """By key. Otherwise the oldest row comes first."""
    parent: str | None = None
    """For lines: the argument that holds the folder, if a line has only the last part of the key."""
    label_words: int = 0
    """For lines: how many words come before the key."""
    empty: str = ""
    """For lines: the reply when there are none."""
    cuts: dict[str, Literal["head", "tail"]] = {}
    """For text: the arguments that ask for the first or the last lines only."""

    @property
    def own_field(self) -> str:
        return f"@{self.tool}"


class Change(BaseModel):
    """What a write does to one field. It does nothing if the call leaves out `source`.

    copy        becomes the argument `source`
    fill        becomes that list of objects, each completed from its old entry or else from `value`
    constant    becomes `value`
    format      becomes the text whose pieces are in `value`: literal text and arguments' names, by turns
    append      gains the argument, its items or its text; numbers are added
    union       gains those of the argument's items that it lacks
    remove      loses the argument's items; numbers are subtracted
    replace     has the text `source` replaced by the argument that `value` names
    entry       gains an object, whose fields are the arguments that `value` maps them to
    reverse     gains a copy of each of its entries with the numbers negated, as a ledger is reversed
    """

    field: str
    operation: Literal["copy", "fill", "constant", "format", "append", "union", "remove", "replace", "entry", "reverse"]
    source: str = ""
    value: Any = None


class WriteRule(BaseModel):
    """What a successful call does to a table. `create` leaves a row that exists as it is, and `put` overwrites it."""

    tool: str
    table: int
    mode: Literal["create", "put", "update", "delete"]
    each: str | None = None
    """A list argument. The write is done once for each of its items."""
    where: dict[str, str] = {}
    """For each field that picks the row, the argument that holds its value. Empty if the environment makes a key."""
    changes: list[Change] = []


class JsonStyle(BaseModel):
    """How a tool writes JSON."""

    sample: Any
    """A reply with its rows taken out."""
    indent: int | None = None
    compact: bool = False
    ascii: bool = False
    python: bool = False
    """As Python prints a dict or a list, which is how many agents log a tool's result."""
    counts: dict[str, list[str]] = {}
    """Top-level fields that hold the length of a list, with the keys that lead to the list."""


class Rules(BaseModel):
    tables: list[RecordTable] = []
    views: list[View] = []
    writes: list[WriteRule] = []
    layouts: dict[str, JsonStyle] = {}

    @cached_property
    def views_of(self) -> dict[str, list[View]]:
        return {tool: [view for view in self.views if view.tool == tool] for tool in {v.tool for v in self.views}}

    @cached_property
    def writes_of(self) -> dict[str, list[WriteRule]]:
        return {tool: [write for write in self.writes if write.tool == tool] for tool in {w.tool for w in self.writes}}
