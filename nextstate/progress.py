"""Progress and notices on standard error: a live bar in a terminal, a line now and then in a log file."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
LOG_INTERVAL_SECONDS = 15


class Advance(Protocol):
    def __call__(self, amount: int = 1, status: str = "") -> None: ...


def printable(text: str) -> str:
    """Logs and a model's text may hold escape sequences, which the user's terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def notice(message: str) -> None:
    console.print(printable(message), soft_wrap=True)


@contextmanager
def progress(label: str, total: int | None = None, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(amount=1, status="")`, which reports work done."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
    )
    task = bar.add_task(label, total=total, completed=done, status="")
    logged = time.monotonic()

    def advance(amount: int = 1, status: str = "") -> None:
        nonlocal done, logged
        done += amount
        if console.is_terminal:
            bar.update(task, completed=done, status=status)
        elif time.monotonic() - logged >= LOG_INTERVAL_SECONDS:
            logged = time.monotonic()
            notice(f"{label} {done:,}{f'/{total:,}' if total else ''} {status}".rstrip())

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
