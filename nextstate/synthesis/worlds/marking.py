"""Item and row F1 of an answer's table against a question's rows. Rows are matched by their first column.

    item F1    over cells: one is right if its row is wanted and it has the wanted value
    row F1     over rows: one is right if all its cells are

F1 = 2 * right / (given + wanted). A repeated row counts as given twice and right once.
"""

import re
from dataclasses import dataclass
from itertools import groupby

from nextstate.synthesis.worlds.questions import Question

_BORDER = re.compile(r"[\s|:-]+")
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)")
_NUMBER = re.compile(r"(-?\d{1,3}(?:[, ]\d{3})+|-?\d{1,18})(?:\.0+)?(?: ?[^\W\d][^\d]*)?")  # a unit may follow


@dataclass(frozen=True)
class F1:
    item: float
    row: float


def mark(question: Question, answer: str) -> F1:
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
