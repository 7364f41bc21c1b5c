"""Invent a world's rows: from a seed, or with an LLM."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model

from nextstate.errors import UserError
from nextstate.progress import notice, progress
from nextstate.synthesis.worlds.database import Cell, Column, Design, Number, Row, WorldTable, slug
from nextstate.synthesis.writer import WritingFailed, prompt, write

if TYPE_CHECKING:
    from nextstate.endpoint.client import Endpoint

MEMBERS = 4
"""The mean number of rows that belong to one row."""
_BATCH, _ROUNDS = 10, 4
_ONSETS = ("b", "br", "d", "dr", "f", "g", "h", "k", "kr", "l", "m", "n", "p", "r", "s", "sk", "t", "th", "v", "z")
_ENDINGS = ("", "l", "m", "n", "r", "sh", "th", "x", "nd", "sk")


def table_sizes(design: Design, rows: int) -> list[int]:
    shares = [MEMBERS**level for level in range(len(design.tables))]
    upper = [max(1, rows * share // sum(shares)) for share in shares[:-1]]
    return [*upper, rows - sum(upper)]


def _word(random: Random, syllables: int = 3) -> str:
    body = "".join(random.choice(_ONSETS) + random.choice("aeiou") for _ in range(syllables))
    return (body + random.choice(_ENDINGS)).title()


def _value(column: Column, random: Random) -> str | int:
    if column.kind == "number":
        return random.randint(column.low, column.high)
    return random.choice(column.choices) if column.kind == "choice" else f"{_word(random, 2)} {_word(random)}"


def seeded_rows(design: Design, rows: int, random: Random) -> list[list[Row]]:
    """The rows of each table. No two in the world share a name."""
    names: dict[str, None] = {}
    while len(names) < rows:
        names[_word(random)] = None
    unused = iter(names)
    return [
        [{"name": next(unused), **{each.name: _value(each, random) for each in table.columns}} for _ in range(size)]
        for table, size in zip(design.tables, table_sizes(design, rows), strict=True)
    ]


def written_design(endpoint: "Endpoint", topic: str, random: Random) -> Design:
    try:
        return write(endpoint, prompt("design", topic=topic), Design, random.getrandbits(31))
    except WritingFailed as error:
        raise UserError(f"no tables were designed: {error}. Try another --seed, or a stronger model") from None


def written_rows(endpoint: "Endpoint", design: Design, rows: int, random: Random) -> list[list[Row]]:
    """Like `seeded_rows`. Rows that are unusable, or repeat a name, are asked for again."""
    tables, slugs, repeats, failures = list[list[Row]](), {""}, 0, list[WritingFailed]()

    def ask(table: WorldTable, seed: int) -> list[Row]:
        sounds = [_word(Random(seed + number), 2) for number in range(4)]
        request = prompt("rows", topic=design.topic, table=table, count=_BATCH, sounds=sounds)
        try:
            return write(endpoint, request, _batch_shape(table), seed).model_dump(by_alias=True)["rows"]
        except WritingFailed as error:
            failures.append(error)
            return []

    with progress("write rows", rows) as advance:
        for table, size in zip(design.tables, table_sizes(design, rows), strict=True):
            found: list[Row] = []
            for _ in range(_ROUNDS):
                seeds = [random.getrandbits(31) for _ in range(len(found), size, _BATCH)]
                threads = ThreadPoolExecutor(endpoint.concurrency)
                try:
                    for row in (row for batch in threads.map(partial(ask, table), seeds) for row in batch):
                        if slug(str(row["name"])) in slugs:
                            repeats += 1
                        elif len(found) < size:
                            slugs.add(slug(str(row["name"])))
                            found.append(row)
                            advance()
                finally:  # do not wait for the replies after Ctrl-C
                    threads.shutdown(wait=False, cancel_futures=True)
            if len(found) < size:
                reason = failures[-1] if failures else "it repeats names"
                raise UserError(f"only {len(found)} of {size} {table.plural} were written: {reason}. Try fewer --rows")
            tables.append(found)
    notice(f"{repeats:,} rows repeated a name and {len(failures):,} batches were unusable; both were asked for again")
    return tables


def _batch_shape(table: WorldTable) -> Any:
    # Aliases, as a column may be named like a method of the model.
    fields: dict[str, Any] = {"name": (Cell, ...)}
    for number, column in enumerate(table.columns):
        kinds: dict[str, Any] = {"number": Number, "person": Cell}
        kind = kinds.get(column.kind) or Literal[tuple(column.choices)]
        bounds: dict[str, Any] = {"ge": column.low, "le": column.high} if column.kind == "number" else {}
        fields[f"column{number}"] = (int if bounds else kind, Field(alias=column.name, **bounds))
    row: Any = create_model("Row", **fields)
    return create_model("Rows", rows=(list[row], Field(min_length=1, max_length=2 * _BATCH)))
