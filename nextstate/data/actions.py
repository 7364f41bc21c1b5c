"""Tool calls and keystrokes: the one place that writes and reads them.

    tool call     {"name": "get_user", "arguments": {"id": "é1"}}
    keystrokes    [{"keystrokes": "ls\\n", "duration": 5}]

These are the canonical forms: the keys in this order, a space after `:` and `,`, and no escapes for non-ASCII text.
A model learns the spelling that it is trained on, so `prepare` and inference both put actions in this form.
Arguments keep their order. Any other action is plain text, and stays as it is.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from nextstate.errors import UserError, describe_invalid

TOOL_ACTION_SPACE = 'One tool call as JSON: {"name": TOOL, "arguments": {...}}.'
Action = str | dict[str, Any] | list[dict[str, Any]]
"""What a user may pass as an action: its text, or a tool call or keystrokes as Python values."""
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode  # faster than `json.dumps` each time
ONE_LINE = re.compile(r'(\[\{"keystrokes": ?")(.*)((\\n"(?:, ?"duration": ?|\}\]))[\d.]*(?:\}\])?)')
"""The text of an action that types one line: its opening, the line, its ending, and the ending up to the duration."""
_FUNCTION_CALL = re.compile(r"([A-Za-z_][\w.]*)\(")


class ActionError(Exception):
    """An action that cannot be carried out. The message becomes the observation."""


class ToolCall(BaseModel):
    name: str
    arguments: dict[str, Any] = {}


class Keystrokes(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    keystrokes: str
    duration: float = Field(1, ge=0)
    """The longest time to wait after them, in seconds."""


parse_keystrokes = TypeAdapter(list[Keystrokes]).validate_json


def call_action(name: str, arguments: Any) -> str:
    """`arguments` is an object, or the text of one that an agent wrote wrongly."""
    return _dump({"name": name, "arguments": arguments})


def tool_action(tool: str, /, **arguments: Any) -> str:
    return call_action(tool, arguments)


def timed_keys_action(keys: Iterable[tuple[str, Any]]) -> str:
    """From what was typed, each part with the seconds to wait after it."""
    return _dump([{"keystrokes": text, "duration": duration} for text, duration in keys])


def keys_action(*keystrokes: str, duration: float) -> str:
    return timed_keys_action((keys, duration) for keys in keystrokes)


def command_action(command: str, duration: float = 5) -> str:
    """The action that types one command line and enters it."""
    return keys_action(command + "\n", duration=duration)


def canonical(action: Action) -> str:
    """A tool call or keystrokes in the canonical form, however they are spelled. Other text comes back unchanged."""
    value: Any = parse_json(action) if isinstance(action, str) else action
    if value is None and isinstance(action, str):
        return action
    if isinstance(value, dict) and isinstance(value.get("name"), str) and value.keys() <= {"name", "arguments"}:
        arguments = value.get("arguments", {})
        # OpenAI's calls hold their arguments as JSON text.
        inner = parse_json(arguments) if isinstance(arguments, str) else None
        return call_action(value["name"], inner if isinstance(inner, dict) else arguments)
    if _is_keystrokes(value) and all(keys.keys() <= {"keystrokes", "duration"} for keys in value):
        return timed_keys_action((keys["keystrokes"], keys.get("duration", 1)) for keys in value)
    if isinstance(action, str | dict | list):
        return action if isinstance(action, str) else _dump(action)
    raise UserError(f'an action is text, or a tool call such as {{"name": ..., "arguments": ...}}, not {action!r:.100}')


def parse_json(action: str) -> Any:
    """The JSON object or list that an action is, or None. A shell command may open with a bracket, too."""
    try:
        return from_json(action) if action.lstrip().startswith(("[", "{")) else None
    except (ValueError, TypeError):
        return None


def parse_tool_call(action: str) -> ToolCall:
    try:
        return ToolCall.model_validate_json(action)
    except ValidationError as error:
        raise ActionError(f"not a tool call: {describe_invalid(error)}") from None


def parse_call(action: str) -> ToolCall | None:
    """The tool call that an action is, or None."""
    try:
        return parse_tool_call(action)
    except ActionError:
        return None


def looks_like_keystrokes(text: str) -> bool:
    """Whether text is meant as a keystroke action, even a malformed one, and not as a bare command."""
    return bool(re.match(r"\s*\[\s*[{\]]", text))


def typed_text(action: str) -> str | None:
    """All that a keystroke action types. None for any other action."""
    value = parse_json(action)
    return "".join(keys["keystrokes"] for keys in value) if _is_keystrokes(value) else None


def typed_lines(action: str) -> list[str]:
    """The lines that a terminal would echo: those of the keystrokes, or of a bare command."""
    text = (typed_text(action) or "") if action.startswith("[") else action
    return [line.strip() for line in text.split("\n") if line.strip()]


def entered_line(action: str) -> str:
    """The line of a keystroke action that types plain text and then Enter. Empty for any other action."""
    line, enter, rest = (typed_text(action) or "").partition("\n")
    return line if enter and not rest and line.isprintable() and line == line.strip() else ""


def last_duration(action: str) -> int | float | None:
    """The seconds that a keystroke action waits at its end. None for any other action."""
    value = parse_json(action)
    duration = value[-1].get("duration") if _is_keystrokes(value) else None
    return duration if isinstance(duration, int | float) else None


def plain(action: str) -> str:
    """Keystrokes without their JSON, for people to read. Any other action stays as it is."""
    return "\n".join(typed_lines(action)) or action if action.startswith("[") else action


def kind_of(action: str) -> str:
    """The tool's name, the function called, or the first word typed."""
    call = parse_json(action)
    call = call[0] if isinstance(call, list) and call else call
    if isinstance(call, dict):
        if "keystrokes" in call and not typed_lines(action):
            return "(wait)"
        for key in ("name", "tool", "action", "action_type", "event_type", "type"):
            if isinstance(call.get(key), str):
                return call[key][:60]
    text = re.sub(r"(?m)^import .*\n", "", plain(action)).strip()
    function = _FUNCTION_CALL.match(text)
    return (function[1] if function else next(iter(text.split()), "(empty)"))[:60]


def _is_keystrokes(value: Any) -> bool:
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(keys, dict) and isinstance(keys.get("keystrokes"), str) for keys in parts)


def _dump(value: Any) -> str:
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"an action must be JSON: {error}") from None
