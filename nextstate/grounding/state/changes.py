"""What a write does to the fields of a row, and which such change explains a logged one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from nextstate.grounding.calls import as_text
from nextstate.grounding.state.find_tables import placeholder
from nextstate.grounding.state.rules import Change, Row


def items_of(arguments: dict[str, Any], each: str | None) -> list[Row]:
    """The arguments, once for each item of the list `each`. An item that is an object adds its own fields."""
    # The fields of an argument that is an object, such as `changes` or `body`, count as arguments too.
    arguments = {n: v for inner in arguments.values() if isinstance(inner, dict) for n, v in inner.items()} | arguments
    if each is None:
        return [arguments]
    items = arguments.get(each)
    others = {name: value for name, value in arguments.items() if name != each}
    return [others | (i if isinstance(i, dict) else {each: i}) for i in (items if isinstance(items, list) else [])]


def changed_row(row: Row, changes: Iterable[Change], item: Row) -> Row:
    row = dict(row)
    for change in changes:
        if (value := changed_value(row.get(change.field), change, item)) is not None or change.operation == "constant":
            row[change.field] = value
    return row


def changed_value(old: Any, change: Change, item: Row) -> Any:
    """A field after a change. It stays as it is where the change does not fit its type."""
    operation, given = change.operation, item.get(change.source)
    if operation == "constant":
        return change.value
    if operation == "format":
        return "".join(as_text(item.get(piece, "")) if n % 2 else piece for n, piece in enumerate(change.value))
    if operation == "reverse" and isinstance(old, list):
        return old + [_negated(entry) for entry in old]
    if operation == "entry" and isinstance(old, list):
        return [*old, {field: item.get(argument) for field, argument in change.value.items()}]
    if given is None:
        return old
    if operation == "copy":
        return given
    if operation == "fill" and isinstance(given, list):
        return [_filled(entry, old if isinstance(old, list) else [], change.value) for entry in given]
    if isinstance(old, list) and operation in ("append", "union", "remove"):
        entries = given if isinstance(given, list) else [given]
        if operation == "remove":
            return [entry for entry in old if entry not in entries]
        return old + [entry for entry in entries if operation == "append" or entry not in old]
    if _is_number(old) and _is_number(given) and operation in ("append", "remove"):
        return round(old + given if operation == "append" else old - given, 9)
    if isinstance(old, str) and isinstance(given, str):
        if operation == "replace" and isinstance(new := item.get(change.value), str):
            return old.replace(given, new, 1)
        return old + given if operation == "append" else old
    return old


def _filled(entry: Any, old: list[Any], placeholder: Row) -> Any:
    if not isinstance(entry, dict):
        return entry
    earlier = next((each for each in old if isinstance(each, dict) and entry.items() <= each.items()), {})
    return placeholder | earlier | entry


def _negated(value: Any) -> Any:
    if isinstance(value, dict):
        return {field: _negated(inner) for field, inner in value.items()}
    return -value if _is_number(value) else value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


@dataclass
class Pair:
    """A call's arguments, with the row that they name as it was before, and as it was next shown."""

    item: Row
    before: Row | None
    after: Row


def best_change(field: str, pairs: list[Pair]) -> Change | None:
    """The change that gives the field's new value most often, if that is more often than leaving it alone."""
    cases = [
        (pair.item, (pair.before or {}).get(field), pair.after[field])
        for pair in pairs
        # A text or label that was unknown before may have been there all along.
        if field in pair.after and not (pair.before and field.startswith("@") and field not in pair.before)
    ]
    unchanged = sum(old == new for _, old, new in cases)
    if unchanged == len(cases):
        return None
    options = list(_possible_changes(field, [case for case in cases if case[1] != case[2]]))
    hits = [sum(_gives(change, *case) for case in cases) for change in options]
    return options[hits.index(max(hits))] if max(hits) > max(unchanged, len(cases) / 2) else None


def _possible_changes(field: str, cases: list[tuple[Row, Any, Any]]) -> Iterator[Change]:
    """The likelier first, since the first wins a tie."""
    names = sorted({name for item, _, _ in cases for name in item}, key=lambda name: (name != field, name))
    item, old, new = cases[0]
    for operation in ("copy", "union", "append", "remove"):
        yield from (Change(field=field, operation=operation, source=name) for name in names)
    if isinstance(old, str):
        yield from (Change(field=field, operation="replace", source=a, value=b) for a, b in permutations(names[:8], 2))
    if isinstance(new, str) and len(pieces := _pieces(new, item)) > 1 and len(cases) > 1:
        yield Change(field=field, operation="format", value=pieces)
    if isinstance(new, list) and new and isinstance(new[-1], dict):
        yield Change(field=field, operation="reverse")
        sources = {inner: name for inner, value in new[-1].items() for name in names if item.get(name) == value}
        yield Change(field=field, operation="entry", value=sources)
        entry = placeholder([entry for _, _, entries in cases if isinstance(entries, list) for entry in entries])
        yield from (Change(field=field, operation="fill", source=name, value=entry) for name in names)
    values = Counter(as_text(new) for _, _, new in cases)
    commonest = next(new for _, _, new in cases if as_text(new) == values.most_common(1)[0][0])
    # One logged list or object is somebody's data, and no constant.
    if not (commonest and isinstance(commonest, dict | list)) or len({str(item) for item, _, _ in cases}) >= 3:
        yield Change(field=field, operation="constant", value=commonest)
    else:
        yield Change(field=field, operation="copy", source=field)


def _pieces(text: str, item: Row) -> list[str]:
    """A text cut at the arguments in it, with their names in their places."""
    names = {as_text(value): name for name, value in item.items() if type(value) in (str, int, float) and value != ""}
    if not names:
        return [text]
    pieces = re.split(rf"(?<!\w)({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})(?!\w)", text)
    return [names[piece] if position % 2 else piece for position, piece in enumerate(pieces)]


def _gives(change: Change, item: Row, old: Any, new: Any) -> bool:
    if change.operation != "fill":
        return changed_value(old, change, item) == new
    given = item.get(change.source)
    if not (isinstance(given, list) and isinstance(new, list) and len(given) == len(new)):
        return False
    pairs = zip(given, new, strict=True)
    return all(isinstance(a, dict) and isinstance(b, dict) and a.items() <= b.items() for a, b in pairs)


def masked(field: str, pairs: list[Pair]) -> Change:
    value = placeholder([pair.after[field] for pair in pairs if field in pair.after])
    return Change(field=field, operation="constant", value=value)
