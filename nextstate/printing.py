"""Lines and tables on standard output. Users' text is never read as markup or as control codes."""

import re
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    share: float | None = None
    """How much of the cell a bar fills."""


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[Cell]
    baseline: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[Row]
    note: str = ""


def literal(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda code: repr(code[0])[1:-1], text), style)


def say(line: str) -> None:
    Console().print(literal(line), soft_wrap=True)


def show(table: Table) -> None:
    if table.rows:
        shown = titled_table(table.title)
        shown.add_column(overflow="fold")
        for column in table.columns:
            shown.add_column(literal(column), justify="right")
        # A wide table has no room for intervals; the report has them.
        intervals = len(table.columns) <= 4
        for row in table.rows:
            cells = [
                literal(cell.text) + literal(f" ({cell.interval})" if intervals and cell.interval else "", "dim")
                for cell in row.cells
            ]
            shown.add_row(literal(row.name, "italic" if row.baseline else "bold"), *cells)
        print_table(shown)
    if table.note:
        say(table.note)


def titled_table(title: str, show_lines: bool = False, box: box.Box = box.SIMPLE_HEAD) -> RichTable:
    Console().print(literal(f"\n{title}", "bold"), soft_wrap=True)
    return RichTable(box=box, show_lines=show_lines, show_edge=False, pad_edge=False, collapse_padding=True)


def print_table(table: RichTable) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 120
    console.print(table)
