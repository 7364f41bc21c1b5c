"""An action taken apart: its tool, the values that it passes, and a key that is the same however it is spelled."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from nextstate.data.actions import canonical, kind_of, parse_json, typed_text

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value inside JSON."""

_LONGEST_TEXT = 2000
_MOST_NAMES = 40
_MOST_VALUES = 2000  # bounds the time that one call can take from a server's other clients
_NAME = re.compile(r"(?<![\w./-])[\w./][\w./-]{2,}")
_NOT_A_FLAG = re.compile(r"(?<![\w-])[\w./*][\w./*-]*")


@dataclass(frozen=True, eq=False)
class ParsedCall:
    key: str
    """Equal for two actions that differ only in spacing, escapes, the order of keys, or 1 for 1.0."""
    tool: str
    """For an action that is no tool call, its first word."""
    is_tool_call: bool
    arguments: dict[str, Any]
    """Shared between callers, so never changed."""
    values: dict[Place, str]
    """Each argument's text, or the whole text of an action that is no tool call."""
    text: str
    """What the nearness of two actions is measured on."""
    shape: str
    """The action with its values left out: the arguments' names and types, or a command's flags and punctuation."""
    names: frozenset[str]
    """What the action may refer to, such as ids and paths."""


@lru_cache(maxsize=8192)
def read_call(action: str) -> ParsedCall:
    action = action.encode(errors="replace").decode()
    value = parse_json(canonical(action))
    if isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get("arguments"), dict):
        return _tool_call(value["name"], value["arguments"])
    typed = typed_text(action)
    key = typed if typed is not None else action if value is None else _key(value)
    text = key.strip()
    names = frozenset(_NAME.findall(text[:_LONGEST_TEXT].partition(" ")[2])[:_MOST_NAMES])
    return ParsedCall(key, kind_of(action), False, {}, {(): text}, text[:_LONGEST_TEXT], _command_shape(text), names)


def _tool_call(tool: str, arguments: dict[str, Any]) -> ParsedCall:
    found = sorted(islice(leaves(arguments), _MOST_VALUES), key=lambda leaf: str(leaf[0]))
    values = {place: as_text(value) for place, value in found}
    shapes = [(place, type(_plain_numbers(value)).__name__, values[place].count("/")) for place, value in found]
    shape, names = str(shapes), [text for text in values.values() if text][:_MOST_NAMES]
    if len(found) == 1 and " " in (command := as_text(found[0][1])):
        # A lone argument of several words is a command or a query, and is treated as one that was typed.
        shape = _command_shape(command)
        names += _NAME.findall(command[:_LONGEST_TEXT].partition(" ")[2])[:_MOST_NAMES]
    text = " ".join([tool, *(value[:_LONGEST_TEXT] for value in values.values())])[:_LONGEST_TEXT]
    return ParsedCall(_key([tool, arguments]), tool, True, arguments, values, text, shape, frozenset(names))


def _command_shape(command: str) -> str:
    first, _, rest = command[:200].partition("\n")[0].partition(" ")
    return f"{first} {_NOT_A_FLAG.sub('_', rest)}"


def _key(value: Any) -> str:
    return json.dumps(_plain_numbers(value), sort_keys=True)


def _plain_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_plain_numbers(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every string, number, boolean and null inside a JSON value, with its place."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*place, key))
    else:
        yield place, value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(_plain_numbers(value))


def is_identifier(value: Any) -> bool:
    """Whether a value could be an id, a path or a key: a whole number, or one word."""
    return type(value) is int or (isinstance(value, str) and len(value.split()) == 1)
