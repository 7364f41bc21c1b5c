"""Parse a log's JSON records and read their fields, with a clear error where a record has the wrong shape."""

import json
from typing import Any, TypeVar

from pydantic_core import from_json

MAX_RECORD_BYTES = 128 << 20
MAX_DEPTH = 200  # the limit that pydantic's parser enforces by itself
TOO_LARGE = f"a record is over the limit of {MAX_RECORD_BYTES >> 20} MB; write one episode a line"
TOO_DEEP = f"a record is nested over the limit of {MAX_DEPTH} levels"

T = TypeVar("T")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", float: "a number", bool: "a boolean"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "document", "file")

to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


class BadRecord(Exception):
    """What is wrong with a record. The reader adds the file and line."""


class NotALog(BadRecord):
    """The file is sound but holds no actions. That is an error only if the user named it."""


def check_depth(value: Any) -> Any:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return value
    raise BadRecord(TOO_DEEP)


def parse(text: str | bytes) -> Any:
    try:
        return from_json(text)
    except (ValueError, TypeError):
        # The slower parser names the fault better, and accepts half a character where a logger cut a string.
        return check_depth(json.loads(text if isinstance(text, str) else text.decode()))


def decoded(value: Any) -> Any:
    """Parse a string that holds a JSON object or list. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return parse(value)
        except RecursionError:
            raise BadRecord(TOO_DEEP) from None
        except ValueError:
            pass
    return value


def kind_of(value: Any) -> str:
    return "null" if value is None else _KINDS.get(type(value), type(value).__name__)


def need(record: Any, key: str, kind: type[T]) -> T:
    if not isinstance(record, dict):
        raise BadRecord(f"expected an object with `{key}`, found {kind_of(record)}")
    value = record.get(key)
    if isinstance(value, kind):
        return value
    if kind is dict or kind is list:
        value = decoded(value)
        if isinstance(value, kind):
            return value
    raise BadRecord(f"`{key}` is missing" if value is None else f"`{key}` must be {_KINDS[kind]}, not {kind_of(value)}")


def get(record: Any, key: str, kind: type[T]) -> T:
    """Like `need`, but an absent, null or empty field gives an empty value."""
    if isinstance(record, dict):
        value = record.get(key)
        if type(value) is kind:
            return value
        if value is None or value == "":
            return kind()
    return need(record, key, kind)


def objects(record: Any, key: str) -> list[dict[str, Any]]:
    """An optional list of objects."""
    return all_objects(get(record, key, list), f"`{key}`")


def all_objects(items: Any, what: str) -> list[dict[str, Any]]:
    if not isinstance(items, list):
        raise BadRecord(f"{what} must be a list, not {kind_of(items)}")
    for item in items:
        if type(item) is not dict:
            raise BadRecord(f"item {items.index(item) + 1} of {what} must be an object, not {kind_of(item)}")
    return items


def dig(value: Any, *keys: str | int) -> Any:
    """Follow keys and indices into optional data, giving None where the path ends."""
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and isinstance(key, int) and -len(value) <= key < len(value):
            value = value[key]
        else:
            return None
    return value


def first(record: Any, *keys: str) -> Any:
    """The first of several spellings of a field that is set."""
    if isinstance(record, dict):
        for key in keys:
            if record.get(key) is not None:
                return record[key]
    return None


def text_of(content: Any) -> str:
    """Render content as text: a string unchanged, parts one a line (`[image]` for a picture), all else as JSON."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if isinstance(content, list) and any(dig(part, "type") in _TEXT_PARTS + _MEDIA_PARTS for part in content):
        parts = [_part_text(part) for part in content]
        if None not in parts:
            return "\n".join(map(str, parts))
    return to_json(content)


def _part_text(part: Any) -> str | None:
    kind = dig(part, "type")
    if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
        return part["text"]
    # A tool's own result can be a list such as [{"type": "file", "name": ...}], which is no attachment.
    if kind in _MEDIA_PARTS and first(part, kind, "source", "data", "image_url") is not None:
        return f"[{kind.removeprefix('input_').removesuffix('_url')}]"
    return None
