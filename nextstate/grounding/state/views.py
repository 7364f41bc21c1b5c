"""Views in both directions: the rows that a reply shows, and the reply that shows some rows."""

import ast
import json
from collections.abc import Collection, Sequence
from copy import deepcopy
from fnmatch import fnmatchcase
from typing import Any

from nextstate.data.actions import parse_json
from nextstate.grounding.calls import as_text, leaves
from nextstate.grounding.state.rules import Condition, JsonStyle, RecordTable, Row, View


def parse_reply(observation: str) -> Any:
    """The object or list that a reply is, in JSON or as Python prints it. Otherwise None."""
    if not observation.startswith(("{'", "[{'")):
        return parse_json(observation)
    try:
        return json.loads(json.dumps(ast.literal_eval(observation)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def part_at(reply: Any, at: Sequence[str]) -> Any:
    for key in at:
        reply = reply.get(key) if isinstance(reply, dict) else None
    return reply


def shown_rows(view: View, table: RecordTable, arguments: dict[str, Any], observation: str) -> list[Row]:
    """The rows in a successful reply, each with its key."""
    key = table.key[0]
    if view.form == "lines":
        return [] if observation == view.empty else _line_rows(view, key, arguments, observation)
    named = {key: arguments[view.named_by]} if view.named_by and view.named_by in arguments else {}
    if view.form == "text":
        # Any further argument may ask for only a part of the text.
        return [named | {view.own_field: observation}] if named and len(arguments) == 1 else []
    part = part_at(parse_reply(observation), view.at)
    if view.form == "object":
        usual = view.fields or table.placeholder
        is_row = isinstance(part, dict) and 2 * len(part.keys() & usual) >= len(usual)
        part = [part | named if key.startswith("@") else part] if is_row else []
    rows = part if isinstance(part, list) else []
    return [row for row in rows if isinstance(row, dict) and all(field in row for field in table.key)]


def lacks_row(shown: Sequence[tuple[View, list[Row]]]) -> bool:
    """A reply without the record that its tool returns is a failure, in whatever words or language."""
    return bool(shown) and all(view.form == "object" and not rows for view, rows in shown)


def _line_rows(view: View, key: str, arguments: dict[str, Any], observation: str) -> list[Row]:
    folder = as_text(arguments.get(view.parent, "")).rstrip("/") + "/" if view.parent else ""
    rows = []
    for line in observation.split("\n"):
        if name := line.split(" ", view.label_words)[-1]:
            rows.append({key: folder + name, view.own_field: line.removesuffix(name)})
    return rows


def passes(
    condition: Condition, row: Row, key: str, arguments: dict[str, Any], is_new: bool, listed: Collection[str]
) -> bool:
    """`listed` holds the keys of the rows in the earlier parts of the same reply."""
    if condition.test == "new":
        return is_new
    if condition.test in ("links_any", "links_all"):
        links = sum(isinstance(value, str | int) and as_text(value) in listed for value in row.values())
        return links >= (1 if condition.test == "links_any" else 2)
    if (wanted := arguments.get(condition.argument)) is None:
        return True
    if condition.test == "equals":
        return row.get(condition.field) in (wanted if isinstance(wanted, list) else [wanted])
    wanted = as_text(wanted)
    if condition.test == "contains":
        return any(isinstance(value, str) and wanted.lower() in value.lower() for _, value in leaves(row))
    folder, _, name = key.rpartition("/")
    if condition.test == "glob":
        return fnmatchcase(name, wanted.removeprefix("**/"))
    return folder == wanted.rstrip("/") if condition.test == "child" else key.startswith(wanted.rstrip("/") + "/")


def render(
    parts: Sequence[tuple[View, RecordTable, list[Row]]], layout: JsonStyle | None, arguments: dict[str, Any]
) -> str | None:
    """The reply that shows each view's rows. None if a row that it needs is missing, or its text is unknown."""
    reply: Any = deepcopy(layout.sample) if layout else None
    for view, table, rows in parts:
        if view.form == "lines":
            return "\n".join(_line(view, table, row) for row in rows) or view.empty
        if view.form == "text":
            text = rows[0].get(view.own_field) if rows else None
            return cut_text(text, view.cuts, arguments) if isinstance(text, str) else None
        if view.form == "object" and not rows:
            return None
        objects = [_visible(row, view, table) for row in rows]
        part = objects[0] if view.form == "object" else objects
        if view.at:
            part_at(reply, view.at[:-1])[view.at[-1]] = part
        else:
            reply = part
    assert layout is not None
    for field, at in layout.counts.items():
        reply[field] = len(part_at(reply, at))
    return dump(reply, layout)


def _visible(row: Row, view: View, table: RecordTable) -> Row:
    """A field that no reply has shown for this row yet comes from the placeholder."""
    fields = view.fields or [*(row if table.placeholder.keys() <= row.keys() else table.placeholder | row)]
    return {field: row.get(field, table.placeholder.get(field)) for field in fields if not field.startswith("@")}


def _line(view: View, table: RecordTable, row: Row) -> str:
    key = as_text(row[table.key[0]])
    label = row.get(view.own_field, table.placeholder.get(view.own_field, ""))
    return f"{label}{key.rpartition('/')[2] if view.parent else key}"


def cut_text(text: str, cuts: dict[str, Any], arguments: dict[str, Any]) -> str:
    for argument, cut in cuts.items():
        if isinstance(count := arguments.get(argument), int) and count > 0:
            lines = text.split("\n")
            return "\n".join(text.removesuffix("\n").split("\n")[:count] if cut == "head" else lines[-count:])
    return text


def dump(reply: Any, layout: JsonStyle) -> str:
    if layout.python:
        return repr(reply)
    separators = (",", ":") if layout.compact else None
    return json.dumps(reply, indent=layout.indent, separators=separators, ensure_ascii=layout.ascii)
