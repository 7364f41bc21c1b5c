"""Find the tables in logged replies, and the views that show them.

1. JSON objects with the same fields are rows of one table, whichever tools return them.
2. A tool that takes one id and returns a different text for each is a look-up of that text.
3. A tool whose lines name things that the episode named before is a listing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from typing import Any

from nextstate.grounding.calls import ParsedCall, as_text, is_identifier, leaves
from nextstate.grounding.state.rules import JsonStyle, RecordTable, Row, Rules, View
from nextstate.grounding.state.views import dump, parse_reply, part_at, shown_rows

MOST = 0.8
"""A pattern holds if this share of the examples follow it."""
_DEEPEST = 2


@dataclass(frozen=True, eq=False)
class Example:
    """A logged tool call."""

    call: ParsedCall
    observation: str
    failed: bool


@dataclass
class _Part:
    """A place in one tool's JSON replies that holds objects."""

    view: View
    replies: list[tuple[ParsedCall, list[Row]]]
    fields: list[str]

    @property
    def rows(self) -> list[Row]:
        return [row for _, rows in self.replies for row in rows]


def find_tables(episodes: Sequence[Sequence[Example]]) -> Rules:
    by_tool: dict[str, list[Example]] = defaultdict(list)
    passed_to: dict[str, set[str]] = defaultdict(set)
    for example in (example for episode in episodes for example in episode):
        for value in example.call.values.values():
            passed_to[value].add(example.call.tool)
        if not example.failed:
            by_tool[example.call.tool].append(example)

    rules, parts, plain = Rules(), list[_Part](), {}
    for tool, examples in by_tool.items():
        replies = [(each.call, reply) for each in examples if (reply := parse_reply(each.observation)) is not None]
        if 2 * len(replies) > len(examples):
            parts += _parts(tool, replies, [], passed_to)
        else:
            plain[tool] = examples
    for group in _same_fields(parts):
        _add_json_table(rules, group, passed_to)
    for tool in dict.fromkeys(view.tool for view in rules.views):
        rules.layouts[tool] = _layout(by_tool[tool], [view for view in rules.views if view.tool == tool])
    _add_text_tables(rules, plain, episodes)
    return rules


def _parts(
    tool: str, replies: list[tuple[ParsedCall, Any]], at: list[str], passed_to: dict[str, set[str]]
) -> list[_Part]:
    """An object is a row if it has an id and values of its own. Otherwise it is an envelope, and is opened."""
    lists = [(call, reply) for call, reply in replies if isinstance(reply, list)]
    if lists and len(lists) >= MOST * len(replies):
        found = [(call, [row for row in reply if isinstance(row, dict)]) for call, reply in lists]
        return _part(View(tool=tool, table=0, form="list", at=at), found)
    objects = [(call, reply) for call, reply in replies if isinstance(reply, dict)]
    if 2 * len(objects) <= len(replies):
        return []
    fields, inner = _usual_fields([row for _, row in objects]), []
    for field in fields if len(at) < _DEEPEST else ():
        inner += _parts(tool, [(call, row.get(field)) for call, row in objects], [*at, field], passed_to)
    here = _part(View(tool=tool, table=0, form="object", at=at), [(call, [row]) for call, row in objects])
    if not here or not inner:
        return here
    has_id = any(
        len(passed := {row[field] for _, row in objects if is_identifier(row.get(field))}) > min(1, len(objects) - 1)
        and any(as_text(value) in passed_to for value in passed)
        for field in fields
    )
    argument = sole_identifier([call for call, _ in objects])
    looked_up = argument and not any(_holds(part, argument) for part in inner)
    return here if _has_own_values(here[0]) and (has_id or looked_up) else inner


def _part(view: View, replies: list[tuple[ParsedCall, list[Row]]]) -> list[_Part]:
    fields = _usual_fields([row for _, rows in replies for row in rows])
    usual = [(call, rows) for call, rows in replies if all(row.keys() & fields for row in rows)]
    return [_Part(view, usual, fields)] if fields else []


def _usual_fields(rows: Sequence[Row]) -> list[str]:
    return [field for field, count in Counter(field for row in rows for field in row).items() if 2 * count > len(rows)]


def _has_own_values(part: _Part) -> bool:
    """Whether some plain field is neither a constant, nor an argument given back, nor the length of a list."""
    own: dict[str, set[str]] = defaultdict(set)
    for call, rows in part.replies:
        for row in rows:
            given = {*call.values.values(), *(str(len(value)) for value in row.values() if isinstance(value, list))}
            for field, value in row.items():
                if not isinstance(value, dict | list) and as_text(value) not in given:
                    own[field].add(as_text(value))
    calls = len({call.key for call, _ in part.replies})
    return any(len(values) >= min(2, calls) for values in own.values())


def sole_identifier(calls: Sequence[ParsedCall]) -> str | None:
    """The one argument that all these calls pass, if it is an id."""
    always = [name for name in calls[0].arguments if all(name in call.arguments for call in calls)]
    named = len(always) == 1 and sum(is_identifier(call.arguments[always[0]]) for call in calls) >= MOST * len(calls)
    return always[0] if named else None


def _holds(part: _Part, argument: str) -> bool:
    return part.view.form == "object" and any(_naming(part, field) == argument for field in part.fields)


def _naming(part: _Part, field: str) -> str | None:
    """The argument that a field gives back."""
    pairs = [(call, row) for call, rows in part.replies for row in rows if field in row]
    same = Counter(
        name
        for call, row in pairs
        for name, value in call.arguments.items()
        if isinstance(value, str | int) and as_text(value) == as_text(row[field])
    )
    return next((name for name, count in same.most_common(1) if count >= MOST * len(pairs)), None)


def _same_fields(parts: list[_Part]) -> list[list[_Part]]:
    """Group parts whose fields are mostly among those of the group's widest part."""
    groups: list[list[_Part]] = []
    for part in sorted(parts, key=lambda part: -len(part.fields)):
        if group := next((group for group in groups if _same_rows(part, group)), None):
            group.append(part)
        else:
            groups.append([part])
    return groups


def _same_rows(part: _Part, group: list[_Part]) -> bool:
    """Users and projects may have the same fields and ids, so rows that share an id must also agree."""
    shared = [field for field in part.fields if field in group[0].fields]
    if len(shared) < max(2, 0.75 * len(part.fields)):
        return False
    rows = [row for other in group for row in other.rows]
    plain = [field for field in shared if all(is_identifier(row.get(field, 0)) for row in part.rows)]
    id = max(plain, key=lambda field: ("id" in field.lower(), len({row.get(field) for row in part.rows})), default="")
    by_id = defaultdict(list)
    for row in rows if id else ():
        by_id[str(row.get(id))].append(row)
    agreeing = [
        any(2 * sum(row.get(f) == other.get(f) for f in shared) > len(shared) for other in others)
        for row in part.rows[:200]
        if (others := by_id.get(str(row.get(id))))
    ]
    if agreeing:
        return 4 * sum(agreeing) >= len(agreeing)
    return len(shared) == len(part.fields) >= len(group[0].fields) - 1


def _add_json_table(rules: Rules, group: list[_Part], passed_to: dict[str, set[str]]) -> None:
    if not (key := _key(group, passed_to)):
        return
    views = []
    for part in group:
        view = part.view.model_copy(update={"table": len(rules.tables)})
        # One constant field more, such as `"status": "cancelled"`, is a write's mark on the row.
        lacking = [field for field in group[0].fields if field not in part.fields]
        if len(lacking) > 1 or any(len({str(row.get(field)) for row in group[0].rows}) > 1 for field in lacking):
            view.fields = part.fields
        if view.form == "object" and key[0].startswith("@"):
            view.named_by = key[0][1:] if all(key[0][1:] in call.arguments for call, _ in part.replies) else None
        elif view.form == "object" and len(key) == 1:
            view.named_by = _naming(part, key[0])
        if view.named_by if key[0].startswith("@") else set(key) <= set(part.fields):
            views.append((view, part))
    # A reply that only confirms its arguments, such as {"id": 7, "deleted": true}, is no record.
    if any(_has_own_values(part) for _, part in views):
        rules.views += [view for view, _ in views]
        rows = [row for view, part in views if not view.fields for row in part.rows]
        distinct = {str([row.get(field, row) for field in key]): row for row in reversed(rows)}
        rules.tables.append(RecordTable(key=key, placeholder=placeholder(list(distinct.values())) or {}))


def _key(group: list[_Part], passed_to: dict[str, set[str]]) -> list[str]:
    """The field that most tools refer to rows by. Failing that, the argument of a look-up, or all plain fields."""
    for part in group:
        argument = sole_identifier([call for call, _ in part.replies]) if part.view.form == "object" else None
        if argument and not _holds(part, argument):
            return [f"@{argument}"]
    rows = [row for part in group for row in part.rows]
    plain = [field for field in group[0].fields if all(type(row.get(field, "")) in (str, int) for row in rows)]
    lists = [listed for part in group for _, listed in part.replies if len(listed) > 1]

    def references(field: str) -> int:
        if any(len(values := [row[field] for row in listed if field in row]) > len(set(values)) for listed in lists):
            return 0
        tools = {tool for row in rows if field in row for tool in passed_to.get(as_text(row[field]), ())}
        return len(tools) + 2 * sum(part.view.form == "object" and bool(_naming(part, field)) for part in group)

    if plain and references(best := max(plain, key=references)):
        return [best]
    return plain if lists else []


def placeholder(values: Sequence[Any]) -> Any:
    """A value of the same shape as these. It is the commonest if that is a category, and is otherwise masked."""
    if objects := [value for value in values if isinstance(value, dict)]:
        return {field: placeholder([row[field] for row in objects if field in row]) for field in _usual_fields(objects)}
    if lists := [value for value in values if isinstance(value, list)]:
        length = sorted(map(len, lists))[len(lists) // 2]
        return [placeholder([entry for entries in lists for entry in entries])] * min(length, 3) if length else []
    counts = Counter(values or [None])
    value, count = counts.most_common(1)[0]
    if (count >= 3 and len(counts) <= max(1, min(8, len(values) / 4))) or value is None or isinstance(value, bool):
        return value
    return re.sub(r"\d", "0", re.sub(r"[^\W\d_]", "x", value[:80])) if isinstance(value, str) else 0


def _layout(examples: list[Example], views: list[View]) -> JsonStyle:
    replies = [(each.observation, parse_reply(each.observation)) for each in examples]
    kinds = [(view.at, list if view.form == "list" else dict) for view in views]
    replies = [(text, reply) for text, reply in replies if all(isinstance(part_at(reply, at), t) for at, t in kinds)]
    styles = [
        JsonStyle(sample=None, indent=indent, compact=compact, ascii=ascii)
        for ascii, (indent, compact) in product((False, True), ((None, False), (None, True), (2, False), (4, False)))
    ]
    styles.append(JsonStyle(sample=None, python=True))
    layout = max(styles, key=lambda style: sum(dump(reply, style) == text for text, reply in replies[:50]))
    if all(view.at for view in views):
        envelopes = [deepcopy(reply) for _, reply in replies]
        layout.sample = placeholder(envelopes * 3 if len(envelopes) < 3 else envelopes) if envelopes else {}
        for view in views:
            envelope = layout.sample
            for key in view.at[:-1]:
                envelope = envelope.setdefault(key, {})
            envelope[view.at[-1]] = None
            for field in layout.sample if view.form == "list" and replies else ():
                if all(reply.get(field) == len(part_at(reply, view.at)) for _, reply in replies):
                    layout.counts[field] = view.at
    return layout


def _add_text_tables(rules: Rules, plain: dict[str, list[Example]], episodes: Sequence[Sequence[Example]]) -> None:
    """Look-ups by an argument of the same name share a table, and a listing joins the table whose keys it shows."""
    lookups = {tool: argument for tool, examples in plain.items() if (argument := _looked_up(examples))}
    keys: dict[str, set[str]] = defaultdict(set)
    for tool, argument in lookups.items():
        keys[argument] |= {as_text(example.call.arguments[argument]) for example in plain[tool]}
    views: dict[str, list[View]] = defaultdict(list)
    for tool, examples in plain.items():
        if listing := max(_listings(tool, examples, episodes), key=lambda found: len(found[1]), default=None):
            argument = max(keys, key=lambda name: len(keys[name] & listing[1]), default="")
            if (joins := bool(keys.get(argument, set()) & listing[1])) or (tool not in lookups and listing[2] > 0.5):
                views[argument if joins else f"{tool} item"].append(listing[0])
                continue
        if tool in lookups:
            views[lookups[tool]].append(View(tool=tool, table=0, form="text", named_by=lookups[tool]))
    for argument, found in views.items():
        rules.views += [view.model_copy(update={"table": len(rules.tables)}) for view in found]
        rules.tables.append(RecordTable(key=[f"@{argument}"]))


def _looked_up(examples: list[Example]) -> str | None:
    if not (argument := sole_identifier([example.call for example in examples])):
        return None
    replies = {as_text(example.call.arguments[argument]): example.observation for example in examples}
    different = {reply.replace(key, "") for key, reply in replies.items()}
    return argument if len(different) >= max(2, len(replies) / 4) else None


def _listings(
    tool: str, examples: list[Example], episodes: Sequence[Sequence[Example]]
) -> Iterator[tuple[View, set[str], float]]:
    """The ways to read a tool's lines as keys that other calls have passed, each with those keys and their share."""
    folders = {name for each in examples for name, value in each.call.arguments.items() if is_identifier(value)}
    wanted, table = set(examples[:100]), RecordTable(key=["@key"])
    cases = []
    for episode in episodes:
        passed: set[str] = set()
        for example in episode:
            if example in wanted and len(example.observation) < 20_000:
                cases.append((example, passed - set(example.call.values.values())))
            passed.update(value for _, value in leaves(example.call.arguments) if isinstance(value, str))
    for parent, label_words in product([None, *sorted(folders)], range(3)):
        view = View(tool=tool, table=0, form="lines", parent=parent, label_words=label_words)
        share, found, others = 0.0, set[str](), Counter[str]()
        for example, passed in cases:
            keys = {row["@key"] for row in shown_rows(view, table, example.call.arguments, example.observation)}
            share += len(keys & passed) / max(1, len(keys))
            found |= keys & passed
            # A message such as "No matches" is told from a row by its spaces.
            if len(keys) <= 1 and not keys & passed and all(" " in key for key in keys):
                others[example.observation] += 1
        if len(found) >= 2 and share >= 0.1 * len(cases):
            view.empty = max(others, key=others.__getitem__, default="")
            yield view, found, share / len(cases)
