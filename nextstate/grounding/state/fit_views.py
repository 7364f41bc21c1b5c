"""What the logged replies of one table say: the rows that episodes start with, and which rows each view picks."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from nextstate.grounding.state.find_tables import MOST
from nextstate.grounding.state.rules import Condition, Key, RecordTable, Row, View
from nextstate.grounding.state.store import Shown, Store
from nextstate.grounding.state.views import cut_text, passes


@dataclass(frozen=True)
class Step:
    """A logged call, as one table sees it."""

    tool: str
    arguments: dict[str, Any]
    values: frozenset[str]
    observation: str
    failed: bool
    shown: Shown
    listed: set[str]
    """The keys of other tables' rows in the same reply."""


Case = tuple[Step, list[Row], Store]
"""A successful call, the rows that one view of its reply showed, and the rows that the rules expected to exist."""


class UntouchedRows:
    """The rows that episodes saw before any call had named them, and so started with."""

    def __init__(self, table: RecordTable, episodes: list[list[Step]]) -> None:
        writers = _writers(table, episodes)
        self._rows: dict[Key, Row] = {}
        for steps in episodes:
            named: set[str] = set()
            for step in steps:
                shown = [(view, table.key_of(row), row) for view, rows in step.shown for row in rows]
                for view, key, row in shown:
                    is_looked_up = view.named_by and len(step.arguments) == 1
                    is_listed = view.form in ("list", "lines") and key[0] not in step.values
                    if (is_looked_up or is_listed) and key[0] not in named and step.tool not in writers:
                        self._rows[key] = row | self._rows.get(key, {})
                named |= step.values | {key[0] for _, key, _ in shown}

    def row(self, table: int, key: Key) -> Row | None:
        return self._rows.get(key)

    def keys(self, table: int) -> list[Key]:
        """None are listed, since each episode may have had a world of its own."""
        return []


def _writers(table: RecordTable, episodes: list[list[Step]]) -> set[str]:
    """The tools that mostly show a row other than it was last shown, though no call has named it in between."""
    differs: dict[str, list[bool]] = defaultdict(list)
    for steps in episodes:
        last: dict[Key, Row] = {}
        for step in steps:
            shown = {table.key_of(row): row for _, rows in step.shown for row in rows}
            for key in shown.keys() & last.keys():
                differs[step.tool].append(any(last[key].get(field, new) != new for field, new in shown[key].items()))
            last = {key: row for key, row in last.items() if key[0] not in step.values} | shown
    return {tool for tool, found in differs.items() if 2 * sum(found) > len(found)}


def fit_view(view: View, table: RecordTable, cases: list[Case]) -> None:
    """Set a listing's conditions and order, the usual label of a new row's line, and a text's cuts."""
    if view.form in ("list", "lines"):
        view.conditions = _conditions(view, table, cases)
        orders = [[table.rank(row) for row in rows] for _, rows, _ in cases if len(rows) > 1]
        # Names on lines are usually sorted, and JSON rows are not.
        view.is_sorted = all(keys == sorted(keys) for keys in orders) if orders else view.form == "lines"
    if view.form == "lines":
        made = [row for _, rows, store in cases for row in rows if (view.table, table.key_of(row)) in store.created]
        labels = Counter(row[view.own_field] for row in made)
        table.placeholder[view.own_field] = max(labels, key=labels.__getitem__, default="")
    if view.form == "text":
        view.cuts = _cuts(view, cases)


def _conditions(view: View, table: RecordTable, cases: list[Case]) -> list[Condition]:
    """Add conditions one by one, while they rule out more rows that were not shown than rows that were."""
    trials = []
    for step, rows, store in cases:
        shown = {table.key_of(row): row for row in rows}
        for key, row in (dict(store.all_rows(view.table)) | shown).items():
            trials.append((key in shown, (row, key[0], step.arguments, (view.table, key) in store.new, step.listed)))
    trials = trials[:: 1 + len(trials) // 1000]
    names = sorted({name for step, _, _ in cases for name in step.arguments})
    fields = sorted({field for _, (row, *_) in trials for field in row})
    options = [Condition(test="equals", argument=name, field=field) for name in names for field in fields]
    options += [
        Condition(test=test, argument=name) for test in ("child", "under", "glob", "contains") for name in names
    ]
    options += [Condition(test=test) for test in ("new", "links_all", "links_any")]
    chosen: list[Condition] = []
    while options:
        gains = [sum(1 - 2 * shown for shown, case in trials if not passes(each, *case)) for each in options]
        best = options.pop(gains.index(max(gains)))
        # An argument that every shown row meets is taken for a filter, even if the logs never saw it exclude one.
        unused = best.argument and best.argument not in {condition.argument for condition in chosen}
        if max(gains) < 0:
            break
        if max(gains) > 0 or (unused and any(shown and best.argument in case[2] for shown, case in trials)):
            chosen.append(best)
            trials = [(shown, case) for shown, case in trials if passes(best, *case)]
            options = [each for each in options if not best.argument or each.argument != best.argument]
    return chosen


def _cuts(view: View, cases: list[Case]) -> dict[str, Any]:
    hits: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for step, _, store in cases:
        for row in store.select(view, step.arguments, set()):
            for name in step.arguments.keys() - {view.named_by} if isinstance(row.get(view.own_field), str) else ():
                for cut in ("head", "tail"):
                    hits[name, cut].append(
                        cut_text(row[view.own_field], {name: cut}, step.arguments) == step.observation
                    )
    ranked = sorted(hits, key=lambda pair: sum(hits[pair]))
    return {name: cut for name, cut in ranked if sum(hits[name, cut]) >= MOST * len(hits[name, cut])}
