"""The rows that one episode has seen or changed. They lie over the rows that the logs show episodes to start with."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from nextstate.grounding.calls import as_text
from nextstate.grounding.state.changes import changed_row, items_of
from nextstate.grounding.state.rules import Key, Row, Rules, View, WriteRule
from nextstate.grounding.state.views import passes, render

_DELETES = re.compile(r"(?:^|[_.-])(?:delete|remove|destroy|erase)(?![a-z])|Delete|Remove")
Shown = Sequence[tuple[View, list[Row]]]
"""The rows in a reply, by the view that shows them."""


class StartRows(Protocol):
    def row(self, table: int, key: Key) -> Row | None: ...

    def keys(self, table: int) -> Iterable[Key]: ...


class Store:
    def __init__(self, rules: Rules, start: StartRows | None = None) -> None:
        self.rules, self.start = rules, start
        self.rows: list[dict[Key, Row | None]] = [{} for _ in rules.tables]
        """By table, oldest first. None marks a deleted row. A row is replaced, never changed in place."""
        self.changed: set[tuple[int, Key]] = set()
        """The rows that a write of this episode has named."""
        self.created: set[tuple[int, Key]] = set()
        self.observed: set[tuple[int, Key]] = set()
        self.new: set[tuple[int, Key]] = set()
        """The rows that the latest call created."""
        self.removed: dict[tuple[int, Key], Row] = {}
        """The rows that the latest call deleted, which its own reply may still show."""

    def copy(self) -> "Store":
        other = Store(self.rules, self.start)
        other.rows = [rows.copy() for rows in self.rows]
        other.changed, other.created = self.changed.copy(), self.created.copy()
        return other

    def row(self, table: int, key: Key) -> Row | None:
        if key in self.rows[table]:
            return self.rows[table][key]
        return self.start.row(table, key) if self.start else None

    def shown_row(self, table: int, key: Key) -> Row | None:
        """A row as the latest call's reply would show it."""
        return self.row(table, key) or self.removed.get((table, key))

    def writes_of(self, tool: str, arguments: dict[str, Any]) -> list[WriteRule]:
        """The learned writes. Agents seldom read what they have deleted, so failing those, the tool's name counts."""
        if tool in self.rules.writes_of or len(arguments) != 1 or not _DELETES.search(tool):
            return self.rules.writes_of.get(tool, [])
        ((name, value),) = arguments.items()
        each = name if isinstance(value, list) else None
        for number, table in enumerate(self.rules.tables):
            where = {field: field for field in table.key} if len(table.key) > 1 else {table.key[0]: name}
            keys = [
                tuple(as_text(item.get(argument)) for argument in where.values()) for item in items_of(arguments, each)
            ]
            if any(self.row(number, key) for key in keys):
                return [WriteRule(tool=tool, table=number, mode="delete", each=each, where=where)]
        return []

    def all_rows(self, table: int) -> Iterator[tuple[Key, Row]]:
        start = [key for key in self.start.keys(table) if (table, key) not in self.created] if self.start else []
        for key in dict.fromkeys([*start, *self.rows[table]]):
            if (row := self.row(table, key)) is not None:
                yield key, row

    def write(self, writes: Iterable[WriteRule], arguments: dict[str, Any], shown: Shown = ()) -> None:
        """Carry out a successful call. Its reply, if known, says which key the environment gave a new row."""
        self.new, self.removed = set(), {}
        for write in writes:
            for item in items_of(arguments, write.each):
                if not write.where:
                    self._create(write, self._new_key(write.table, shown), item)
                elif all(argument in item for argument in write.where.values()):
                    self._write_item(write, {field: item[argument] for field, argument in write.where.items()}, item)

    def _write_item(self, write: WriteRule, wanted: Row, item: Row) -> None:
        table = self.rules.tables[write.table]
        if list(wanted) == table.key:
            keys = [table.key_of(wanted)]
        else:
            keys = [key for key, row in self.all_rows(write.table) if wanted.items() <= row.items()]
        for key in keys:
            row = self.row(write.table, key)
            if row is None and write.mode in ("create", "put"):
                self._create(write, wanted, item)
            elif write.mode != "create":
                self.changed.add((write.table, key))
                if write.mode == "delete":
                    self.rows[write.table][key] = None
                    self.removed |= {(write.table, key): row} if row else {}
                elif row is not None:
                    self._update(write.table, key, changed_row(row, write.changes, item))

    def _create(self, write: WriteRule, key_fields: Row, item: Row) -> None:
        table = self.rules.tables[write.table]
        row = changed_row(key_fields, write.changes, item)
        self._insert(write.table, {field: row[field] for field in table.placeholder if field in row} | row)

    def _update(self, table: int, key: Key, row: Row) -> None:
        if self.rules.tables[table].key_of(row) == key:
            self.rows[table][key] = row
        else:
            self.rows[table][key] = None
            self._insert(table, row)

    def _insert(self, table: int, row: Row) -> None:
        key = self.rules.tables[table].key_of(row)
        self.rows[table].pop(key, None)
        self.rows[table][key] = row
        for marks in (self.changed, self.created, self.new):
            marks.add((table, key))

    def _new_key(self, number: int, shown: Shown) -> Row:
        """The key in the reply, or else the first of the usual ones that is free, or else the next number."""
        table = self.rules.tables[number]
        for view, rows in shown:
            if view.table == number and view.form == "object" and rows:
                return {field: rows[0][field] for field in table.key}
        usual = iter(table.new_keys)
        key = next(usual, 1)
        while (as_text(key),) in self.rows[number] or self.row(number, (as_text(key),)) is not None:
            key = next(usual, None) or _following(key)
        return {table.key[0]: key}

    def observe(self, shown: Shown) -> list[tuple[int, Key, Row]]:
        """Believe a reply over the rules. Return the rows in it that tell something new about the episode's start."""
        news = []
        for view, rows in shown:
            for row in rows:
                key = self.rules.tables[view.table].key_of(row)
                known = self.rows[view.table].get(key)
                is_old = (view.table, key) in self.observed and known and row.keys() <= known.keys()
                if (view.table, key) not in self.created and not is_old:
                    news.append((view.table, key, row))
                self.observed.add((view.table, key))
                known = known or (self.start.row(view.table, key) if self.start else None) or {}
                whole = view.form in ("object", "list") and not view.fields
                kept = {field: value for field, value in known.items() if field.startswith("@") or not whole}
                if (view.table, key) not in self.removed:
                    self.rows[view.table][key] = kept | row
        return news

    def select(self, view: View, arguments: dict[str, Any], listed: set[str]) -> list[Row]:
        """The rows that a view would show now."""
        if view.named_by:
            row = self.shown_row(view.table, (as_text(arguments.get(view.named_by)),))
            return [] if row is None else [row]
        if view.form == "object":
            return [row for key, row in self.rows[view.table].items() if row and (view.table, key) in self.new]
        found = [
            (key, row)
            for key, row in self.all_rows(view.table)
            if all(
                passes(condition, row, key[0], arguments, (view.table, key) in self.new, listed)
                for condition in view.conditions or ()
            )
        ]
        rows = [row for _, row in found]
        return sorted(rows, key=self.rules.tables[view.table].rank) if view.is_sorted else rows

    def reply(self, tool: str, arguments: dict[str, Any]) -> tuple[str | None, list[tuple[int, Key]]]:
        """What the call would return if it succeeded, and the rows that it would show. This store stays as it is."""
        after = self.copy()
        after.write(self.writes_of(tool, arguments), arguments)
        parts, keys = [], list[tuple[int, Key]]()
        for view in self.rules.views_of.get(tool, ()):
            table = self.rules.tables[view.table]
            rows = after.select(view, arguments, {key[0] for _, key in keys})
            keys += [(view.table, table.key_of(row)) for row in rows]
            parts.append((view, table, rows))
        return render(parts, self.rules.layouts.get(tool), arguments) if parts else None, keys


def _following(key: Any) -> Any:
    """7 is followed by 8, T-009 by T-010, and abc by abc1."""
    if isinstance(key, int):
        return key + 1
    digits = re.search(r"\d{1,18}$", text := as_text(key))
    return text[: digits.start()] + str(int(digits[0]) + 1).zfill(len(digits[0])) if digits else text + "1"
