"""Learn which calls change which rows, by trying rules against the logs.

Each table is learned alone, in rounds. The logs are replayed under the rules so far, which shows each call beside the
row that it names, as that row was before and as it was next shown. Those pairs suggest writes. A write is kept if the
replay then gets fewer rows wrong. Then each listing gets the conditions that best explain which rows it showed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from nextstate.grounding.calls import as_text, leaves
from nextstate.grounding.state.changes import Pair, best_change, items_of, masked
from nextstate.grounding.state.find_tables import Example, find_tables
from nextstate.grounding.state.fit_views import Case, Step, UntouchedRows, fit_view
from nextstate.grounding.state.rules import Change, Row, Rules, View, WriteRule
from nextstate.grounding.state.store import Store
from nextstate.grounding.state.views import lacks_row, shown_rows

_ROUNDS = 3
_MOST_EPISODES = 100
"""To try a write on."""
_MOST_PAIRS = 100
"""Of a call and the row that it names, for one suggestion."""


def learn_rules(episodes: Sequence[Sequence[Example]]) -> Rules:
    rules = find_tables(episodes)
    for number in range(len(rules.tables)):
        rules.writes += _TableLearner(rules, number, episodes).learn()
    # Rows that nothing changes and nothing looks up are better replayed whole. A reply needs all of its parts.
    useful = {write.table for write in rules.writes} | {view.table for view in rules.views if view.named_by}
    tools = {view.tool for view in rules.views if view.table in useful}
    # A reply lists the rows that others link to first.
    views = sorted((view for view in rules.views if view.tool in tools), key=_links)
    layouts = {tool: layout for tool, layout in rules.layouts.items() if tool in tools}
    return Rules(tables=rules.tables, views=views, writes=rules.writes, layouts=layouts)


def _links(view: View) -> bool:
    return any(condition.test.startswith("links") for condition in view.conditions or ())


class _TableLearner:
    def __init__(self, rules: Rules, number: int, episodes: Sequence[Sequence[Example]]) -> None:
        self.rules, self.number, self.table = rules, number, rules.tables[number]
        self.views = [view for view in rules.views if view.table == number]
        tools = {view.tool for view in self.views}
        self.episodes = [
            [self._step(example) for example in episode]
            for episode in episodes
            if any(example.call.tool in tools for example in episode)
        ]
        self.start = UntouchedRows(self.table, self.episodes)
        self.writes: list[WriteRule] = []
        self._counted: dict[tuple[int, ...], tuple[float, list[WriteRule]]] = {}
        """Errors by the ids of an episode and of writes. The writes are held, so that their ids stay theirs."""

    def _step(self, example: Example) -> Step:
        call, shown, listed = example.call, [], set[str]()
        for view in self.rules.views_of.get(call.tool, ()):
            table = self.rules.tables[view.table]
            rows = [] if example.failed else shown_rows(view, table, call.arguments, example.observation)
            if view.table == self.number:
                shown.append((view, rows))
            else:
                listed.update(table.key_of(row)[0] for row in rows)
        values, failed = frozenset(call.values.values()), example.failed or lacks_row(shown)
        return Step(call.tool, call.arguments, values, example.observation, failed, shown, listed)

    def learn(self) -> list[WriteRule]:
        tried: set[str] = set()
        for round in range(_ROUNDS):
            before = list(self.writes)
            for write in self._suggestions(deletions=round > 0):
                # A deletion may only pay once the other writes are known.
                if write.mode == "delete" or write.model_dump_json() not in tried:
                    tried.add(write.model_dump_json())
                    self._try(write)
            self._fit_views()
            self._prune()
            if round and self.writes == before:
                break
        self._find_new_keys()
        return self.writes

    def _prune(self) -> None:
        """Drop each write that only made up for another that was not known yet."""
        for write in list(self.writes):
            others, episodes = [other for other in self.writes if other is not write], self._calling(write.tool)
            if self._errors(others, episodes) <= self._errors(self.writes, episodes):
                self.writes = others

    def _calling(self, tool: str) -> list[list[Step]]:
        """Some of the episodes in which a call of the tool succeeds."""
        calling = [steps for steps in self.episodes if any(step.tool == tool and not step.failed for step in steps)]
        return calling[:_MOST_EPISODES]

    def _try(self, write: WriteRule) -> None:
        """A tool writes a table in one way, except that it may delete by several fields."""
        kept = [old for old in self.writes if old.tool != write.tool or old.mode == write.mode == "delete"]
        if write not in self.writes:
            episodes = self._calling(write.tool)
            # Deleting by a field other than the key is seldom right, so it needs more than one example.
            needed = 1.5 if write.mode == "delete" and list(write.where) != self.table.key else 1e-6
            if self._errors([*kept, write], episodes) < self._errors(self.writes, episodes) - needed:
                self.writes = [*kept, write]

    def _replay(self, writes: list[WriteRule], steps: list[Step]) -> Iterator[tuple[Step, Store]]:
        """Yield each step that shows the table, with the rows as the rules expect them just then."""
        store = Store(self.rules, self.start)
        for step in steps:
            made = [write for write in writes if write.tool == step.tool and not step.failed]
            store.write(made, step.arguments, step.shown)
            if step.shown:
                yield step, store
                store.observe(step.shown)

    def _errors(self, writes: list[WriteRule], episodes: list[list[Step]]) -> float:
        """An episode is replayed once for each set of writes that concerns it."""
        total = 0.0
        for steps in episodes:
            tools = {step.tool for step in steps}
            used = [write for write in writes if write.tool in tools]
            if (mark := (id(steps), *map(id, used))) not in self._counted:
                replay = self._replay(used, steps)
                errors = sum(self._view_errors(*shown, step, store) for step, store in replay for shown in step.shown)
                self._counted[mark] = errors, used
            total += self._counted[mark][0]
        return total

    def _view_errors(self, view: View, rows: list[Row], step: Step, store: Store) -> float:
        """One for each row that is missing or should not be there, and a share of one for each wrong field."""
        if step.failed:
            # A call with further arguments may have failed for their sake.
            return len(store.select(view, step.arguments, set())) if view.named_by and len(step.arguments) == 1 else 0
        errors, keys = 0.0, set()
        for row in rows:
            keys.add(key := self.table.key_of(row))
            known = store.shown_row(self.number, key)
            errors += 1 if known is None else sum(_wrong(known.get(field), row[field]) for field in row) / len(row)
        if view.conditions is not None:
            errors += sum(self.table.key_of(row) not in keys for row in store.select(view, step.arguments, step.listed))
        return errors

    def _suggestions(self, deletions: bool) -> Iterator[WriteRule]:
        pairs: dict[tuple[str, str | None, tuple[str, ...]], list[Pair]] = defaultdict(list)
        others: dict[str, WriteRule] = {}
        for steps in self.episodes:
            store = Store(self.rules, self.start)
            for position, step in enumerate(steps):
                if step.failed:
                    continue
                for each, item in _items(step.arguments):
                    for where in self._namings(each, item, step):
                        if len(found := pairs[step.tool, each, where]) < _MOST_PAIRS:
                            found += self._pair(store, steps[position:], item, where)
                    for write in self._moves_and_deletions(store, step.tool, each, item) if deletions else ():
                        others.setdefault(f"{write.tool} {each} {write.where} {write.changes}", write)
                store.write([write for write in self.writes if write.tool == step.tool], step.arguments, step.shown)
                store.observe(step.shown)
        for (tool, each, where), found in pairs.items():
            yield from self._explanations(tool, each, dict(zip(self.table.key, where, strict=False)), found)
        yield from others.values()

    def _namings(self, each: str | None, item: Row, step: Step) -> Iterator[tuple[str, ...]]:
        """The arguments that could hold a row's key. None do if the reply is a row that the call does not name."""
        if len(self.table.key) > 1:
            if item.keys() >= set(self.table.key):
                yield tuple(self.table.key)
        elif each is None and any(view.form == "object" and not view.named_by for view, _ in step.shown):
            yield ()
        else:
            yield from ((name,) for name, value in item.items() if type(value) in (str, int))

    def _pair(self, store: Store, steps: list[Step], item: Row, where: tuple[str, ...]) -> list[Pair]:
        """The row before the first of these steps, and as it is next shown, unless another call names it first."""
        if not where:
            return [Pair(item, None, row) for view, rows in steps[0].shown if view.form == "object" for row in rows]
        key, after = tuple(as_text(item[name]) for name in where), dict[str, Any]()
        for step in steps:
            rows = [row for _, rows in step.shown for row in rows if self.table.key_of(row) == key]
            if step is not steps[0] and not step.failed and step.values >= set(key):
                is_written = any(write.tool == step.tool for write in self.writes)
                if is_written or not step.shown or (after and steps[0].shown):
                    break
            if rows:
                after = after | {field: value for field, value in rows[0].items() if field not in after}
                if step is steps[0]:
                    break
        return [Pair(item, store.row(self.number, key), after)] if after else []

    def _moves_and_deletions(self, store: Store, tool: str, each: str | None, item: Row) -> Iterator[WriteRule]:
        """Any call that names a row might delete it, or move it to the key in another argument."""
        if any(view.tool == tool and view.form != "object" for view in self.views):
            return
        base: dict[str, Any] = {"tool": tool, "table": self.number, "each": each}
        plain = {name: value for name, value in item.items() if type(value) in (str, int)}
        key = self.table.key
        if len(key) > 1 and store.row(self.number, self.table.key_of(item)):
            yield WriteRule(**base, mode="delete", where={field: field for field in key})
            return
        named = [store.row(self.number, (as_text(value),)) for value in plain.values()]
        for row in [*filter(None, named), *(row for _, row in store.all_rows(self.number))]:
            for field, name in ((f, n) for f, value in row.items() for n in plain if plain[n] == value):
                if field in key or isinstance(plain[name], str):
                    yield WriteRule(**base, mode="delete", where={field: name})
                for other in plain.keys() - {name} if [field] == key else ():
                    move = Change(field=field, operation="copy", source=other)
                    yield WriteRule(**base, mode="update", where={field: name}, changes=[move])

    def _explanations(
        self, tool: str, each: str | None, where: dict[str, str], pairs: list[Pair]
    ) -> Iterator[WriteRule]:
        """The writes that would turn the rows before into the rows after."""
        base: dict[str, Any] = {"tool": tool, "table": self.number, "each": each, "where": where}
        fields = [
            field for field in dict.fromkeys(f for pair in pairs for f in pair.after) if field not in self.table.key
        ]
        if old := [pair for pair in pairs if pair.before is not None]:
            changes = [change for field in fields if (change := best_change(field, old))]
            if changes:
                yield WriteRule(**base, mode="update", changes=changes)
        if new := [pair for pair in pairs if pair.before is None]:
            changes = [best_change(field, new) or masked(field, new) for field in fields]
            sources = [set(each.value[1::2] if each.operation == "format" else [each.source]) for each in changes]
            copied = sum(bool(names - {"", *where.values()}) for names in sources)
            # A call on a row that no log has shown yet must not pass for its creation.
            looks_up = any(view.tool == tool and view.named_by for view in self.views)
            has_content = any(not field.startswith("@") for field in fields)
            supplies = copied and (2 * (copied + 1) >= len(fields) or not (old or looks_up))
            if supplies or not where or not (has_content or looks_up):
                if where:
                    yield WriteRule(**base, mode="put", changes=changes)
                yield WriteRule(**base, mode="create", changes=changes)

    def _fit_views(self) -> None:
        """Learn each listing's conditions and order, and each text's cuts."""
        seen: dict[int, list[Case]] = defaultdict(list)
        for steps in self.episodes:
            for step, store in self._replay(self.writes, steps):
                for view, rows in step.shown:
                    if not step.failed and len(seen[id(view)]) < 2 * _MOST_PAIRS:
                        then = store.copy()
                        then.new = store.new
                        seen[id(view)].append((step, rows, then))
        self._counted.clear()
        for view in self.views:
            fit_view(view, self.table, seen[id(view)])

    def _find_new_keys(self) -> None:
        makers = {write.tool for write in self.writes if not write.where}
        by_position: dict[int, Counter[Any]] = defaultdict(Counter)
        for steps in self.episodes:
            made = [row for step in steps if step.tool in makers for _, rows in step.shown for row in rows]
            for position, row in enumerate(made):
                by_position[position][row[self.table.key[0]]] += 1
        self.table.new_keys = [keys.most_common(1)[0][0] for keys in by_position.values()]


def _wrong(expected: Any, real: Any) -> float:
    """0 for the real value and 1 for another. A list or object with some values right is between a half and 1."""
    if expected == real or not isinstance(real, dict | list):
        return float(expected != real)
    values = set(leaves(real))
    return 1 - len(values & set(leaves(expected))) / (2 * len(values) + 1)


def _items(arguments: dict[str, Any]) -> Iterator[tuple[str | None, Row]]:
    for each in (None, *(name for name, value in arguments.items() if isinstance(value, list))):
        for item in items_of(arguments, each)[:10]:
            yield each, item
