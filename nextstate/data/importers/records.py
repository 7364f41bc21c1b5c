"""Parse a log's JSON records and read their fields, with a clear error where a record has the wrong shape."""

import json
import re
from itertools import islice
from typing import Any, TypeVar

from pydantic_core import from_json

MAX_RECORD_BYTES = 128 << 20
MAX_DEPTH = 200  # the limit that pydantic's parser enforces by itself
TOO_LARGE = f"a record is over the limit of {MAX_RECORD_BYTES >> 20} MB; write one episode a line"
TOO_DEEP = f"a record is nested over the limit of {MAX_DEPTH} levels"

T = TypeVar("T")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", float: "a number", bool: "a boolean"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_KEYS = {"type", "text", "annotations", "providerData", "meta", "_meta"}
_MEDIA_PART = re.compile(r"(?:input_|computer_)?(image|audio|video|document|file|screenshot)(?:[_-](?:url|data|id))?")
_MCP_RESULT_KEYS = {
    *("content", "isError", "is_error", "structuredContent", "structured_content"),
    *("meta", "_meta", "resultType", "result_type"),
}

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
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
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
        if type(value) is dict:
            if (value := value.get(key)) is None:
                return None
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


def kind_name(record: Any) -> str:
    """What a record or part calls itself, for the tally. One that has no type is named by its first fields."""
    kind = first(record, "part_kind", "type", "role", "from", "kind", "object")
    if isinstance(kind, str):
        return kind
    return f"{{{', '.join(islice(record, 3))}}}" if isinstance(record, dict) else kind_of(record)


def text_of(content: Any) -> str:
    """Render content as text: a string unchanged, parts one a line (`[image]` for a picture), all else as JSON."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    text = parts_text(content)
    return to_json(content) if text is None else text


def parts_text(content: Any) -> str | None:
    """The text of a content part, a list of parts or an MCP result object. None for a tool's own data."""
    if type(content) is dict:
        if type(parts := content.get("content")) is not list or not content.keys() <= _MCP_RESULT_KEYS:
            return part_text(content) if content.keys() <= _PART_KEYS or _medium(content) else None
        if not parts:
            return text_of(first(content, "structuredContent", "structured_content")) if len(content) > 1 else None
        content = parts
    if type(content) is not list or not content:
        return None
    texts = [part_text(part) for part in content]
    if len(texts) == 1:
        return texts[0]
    if None in texts and not any(map(_medium, content)):
        return None
    return "\n".join(text_of(part) if text is None else text for part, text in zip(content, texts, strict=True))


def part_text(part: Any) -> str | None:
    if type(part) is not dict:
        return None
    kind = part.get("type")
    if kind in _TEXT_PARTS and isinstance(text := part.get("text"), str):
        return text
    if kind == "resource" and isinstance(text := dig(part, "resource", "text"), str):
        return text
    return f"[{medium}]" if (medium := _medium(part)) else None


def _medium(part: Any) -> str:
    """`image`, `audio`, `video`, `document` or `file` if this part is an attachment, in any vendor's spelling."""
    if type(part) is not dict:
        return ""
    kind = part.get("type") or part.get("kind")
    inner = first(part, "inlineData", "inline_data", "fileData") or (kind == "resource" and part.get("resource"))
    if (inner and first(inner, "data", "blob", "fileUri")) or kind in ("binary", "blob", "media"):
        mime = first(inner or part, "mimeType", "mime_type", "mediaType", "media_type")
        family = mime.partition("/")[0] if isinstance(mime, str) else ""
        return family if family in ("image", "audio", "video", "") else "file"
    if not isinstance(kind, str) or not (found := _MEDIA_PART.fullmatch(kind)):
        return ""
    # A tool's own result can be a list such as [{"type": "file", "name": ...}], which is no attachment.
    keys = ("url",) if kind.endswith("-url") else ()
    if first(part, kind, found[1], "source", "data", "base64", "image_url", "file_id", "file_data", "fileId", *keys):
        return found[1].replace("screenshot", "image")
    return ""
