"""Chat messages in every vendor's spelling: finding them in a record, and reading their calls and results.

OpenAI (chat and Responses), Anthropic, Gemini, Bedrock, LangChain, Pydantic AI, the Vercel AI SDK, Inspect and
OpenTelemetry all log the same conversation under other field names. The tables here and in `parts.py` list
them, so a new spelling is usually a new entry.
"""

from collections.abc import Callable
from typing import Any

from nextstate.data.importers.episode import (
    HARNESS,
    UNREADABLE,
    Call,
    CallResult,
    Item,
    tool_result,
)
from nextstate.data.importers.parts import (
    ID_KEYS,
    NAME_KEYS,
    RESULT_KEYS,
    inline_result,
    is_result_part,
    lacks_result,
    part_style,
    read_call,
    read_part,
)
from nextstate.data.importers.records import (
    all_objects,
    decoded,
    dig,
    first,
    get,
    kind_name,
    objects,
    part_text,
    text_of,
)
from nextstate.data.importers.tally import Tally

Message = dict[str, Any]
Found = list[Call | CallResult]
ReadMessage = Callable[[Message, str, Tally], Found]
"""Finds the calls and results in a message, given its role."""

MESSAGE_KEYS = (
    *("messages", "conversations", "conversation", "traj", "trajectory", "history", "chat", "input", "prompt"),
    *("contents", "items", "all_messages", "chat_history", "originalInput", "original_input", "steps"),
)
# Where a record holds the rest of its conversation: TRL's rows, a response, and the Agents SDK's saved state.
_CONTINUATIONS = ("completion", "chosen", "output", "generatedItems", "generated_items")
REQUEST_KEYS = ("request", "body")
_SEARCHED = frozenset((*MESSAGE_KEYS, *_CONTINUATIONS, *REQUEST_KEYS))
_MESSAGE_WRAPPERS = ("kwargs", "data", "message", "rawItem", "raw_item", "message_data")
_ROLES = {
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "agent", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("response", "aimessage", "aimessagechunk", "chatbot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    **dict.fromkeys(("toolmessage", "functionmessage", "toolresult", "tool_result"), "tool"),
    **dict.fromkeys(("user", "human", "request", "humanmessage"), "user"),
    **dict.fromkeys(("system", "developer", "exit", "systemmessage"), "system"),
}
_WITHOUT_TURN = {role: f"`{role}` messages" for role in _ROLES.values()}
_LANGCHAIN_TYPES = ("human", "ai", "tool", "system", "function", "AIMessageChunk")

_CALL_FIELDS = frozenset(
    ("tool_calls", "invalid_tool_calls", "function_call", "toolCalls", "toolInvocations", "additional_kwargs")
)


def _has_role(value: Any) -> bool:
    return type(value) is dict and (
        type(value.get("role")) is str or (type(value.get("from")) is str and "value" in value)
    )


def is_message(value: Any) -> bool:
    if type(value) is not dict or _has_role(value):
        return type(value) is dict
    kind = value.get("type")
    return (
        (kind in ("human", "ai") and "content" in value)
        or (kind == "tool" and "tool_call_id" in value)
        or (kind in ("function_call", "function_call_output", "mcp_call") and first(value, *ID_KEYS) is not None)
        or (value.get("kind") in ("request", "response") and "parts" in value)
    )


def unwrapped(message: Any) -> Any:
    """The message inside a serialiser's wrapper, such as LangChain's `kwargs` or `data`, or inside JSON text."""
    message = decoded(message)
    if type(message) is not dict or "role" in message:
        return message
    if "finishReason" in message and type(message.get("content")) is list:  # a step of a Vercel result
        return {"role": "assistant", "content": message["content"]}
    if "lc" in message and type(inner := message.get("kwargs")) is dict:
        return {"role": text_of(dig(message, "id", -1)), **inner}
    inner = decoded(first(message, *_MESSAGE_WRAPPERS))
    if type(inner) is dict and message.get("type") in _LANGCHAIN_TYPES and "content" in inner:
        return {"role": message["type"], **inner}
    return inner if is_message(inner) or "rawItem" in message or "raw_item" in message else message


def find_messages(record: Any) -> list[Any] | None:
    """Find a record's list of messages, which Parquet and CSV often store as a JSON string."""
    if type(record) is list:
        if record and _has_role(record[0]):
            return record
        messages = [unwrapped(item) for item in record]
        return messages if any(map(is_message, messages)) else None
    if type(record) is not dict or _SEARCHED.isdisjoint(record):
        return None
    if type(listed := record.get("messages")) is list and (not listed or _has_role(listed[0])):
        return listed
    key, opening = _first_messages(record, MESSAGE_KEYS)
    if key in MESSAGE_KEYS[:2]:
        return opening
    if (rest := _first_messages(record, _CONTINUATIONS)[1]) is None:
        return opening or _first_messages(record, REQUEST_KEYS)[1]
    if opening is None and isinstance(prompt := first(record, *MESSAGE_KEYS), str):
        opening = [{"role": "user", "content": prompt}]
    # A continuation may repeat its opening, as the `chosen` of some preference data does.
    return rest if not opening or rest[: len(opening)] == opening else opening + rest


def _first_messages(record: dict[str, Any], keys: tuple[str, ...]) -> tuple[str, list[Any] | None]:
    for key in keys:
        if key in record and (messages := find_messages(decoded(record[key]))) is not None:
            return key, messages
    return "", None


def role_of(message: Message) -> str:
    """`user`, `assistant`, `tool` or `system`. Empty for a Responses item, or a role that is not known."""
    name = message.get("role") or message.get("from") or message.get("kind")
    if name is None and message.get("type") in _LANGCHAIN_TYPES:
        name = message["type"]
    role = _ROLES.get(name.lower(), "") if type(name) is str else ""
    if (
        "tool_call_id" in message
        and name
        and role in ("user", "")
        and message["tool_call_id"]
        and type(message["tool_call_id"]) is str
    ):
        return "tool"
    return role or ("assistant" if message.get("tool_calls") else "")


def content_of(message: Any) -> Any:
    if type(message) is not dict:
        return None
    content = message.get("content")
    return message.get("value") if content is None else content


def _parts(message: Message) -> list[Any]:
    parts = message.get("parts") or message.get("content")
    return parts if type(parts) is list else []


def said(message: Message) -> str:
    """The text of a user's message."""
    if not (parts := _parts(message)):
        return text_of(content_of(message))
    texts = []
    for part in parts:
        if kind_name(part) in ("user-prompt", "text") and "content" in part:
            content = part["content"]
            texts.append(said({"parts": content}) if type(content) is list else text_of(content))
        elif (text := part if isinstance(part, str) else part_text(part) or dig(part, "text")) is not None:
            texts.append(text_of(text))
    return "\n".join(texts)


def read_tool_message(message: Message) -> CallResult:
    content, error = content_of(message), message.get("error")
    if content is None:
        content = first(message, *RESULT_KEYS, "parts")
    if error and (type(error) is dict or (type(error) is str and not content)):
        content = dig(error, "message") or error
    id = message.get("tool_call_id") or first(message, *ID_KEYS[:-1]) or dig(message, "tool_call_ids", 0)
    # A message's `id` is its own, except in tau2-bench.
    id = id or (message.get("id") if "requestor" in message else dig(message, "additional_kwargs", "tool_call_id"))
    result = tool_result(content, first(message, *NAME_KEYS), id)
    if error and dig(error, "type") in ("approval", "cancelled"):  # Inspect
        result.dropped = HARNESS
    elif content is None and lacks_result(message):
        result.dropped = UNREADABLE
    return result


def _listed_calls(message: Message) -> Found:
    """The calls in an assistant message's own fields, as opposed to its parts."""
    if message.get("invalid_tool_calls"):  # LangChain's, whose arguments did not parse
        invalid = [call for call in objects(message, "invalid_tool_calls") if call.get("name")]
        return [read_call(call) for call in objects(message, "tool_calls") + invalid]
    if message.get("tool_calls"):
        return [read_call(call) for call in objects(message, "tool_calls")]
    if message.get("function_call"):
        return [read_call(get(message, "function_call", dict))]
    calls: Found = []
    for entry in objects(message, "toolCalls") or objects(message, "toolInvocations"):
        calls.append(call := read_call(entry))
        call.result = inline_result(entry)
    extra = message.get("additional_kwargs")
    return calls or (_listed_calls(extra) if type(extra) is dict else [])


def read_message(message: Message, role: str, tally: Tally) -> Found:
    """The calls and results of one message. Its other parts are counted."""
    content = message.get("content")
    if type(content) is not list and "parts" not in message:  # the commonest messages, which have no parts
        if role == "assistant":
            calls = None if "invalid_tool_calls" in message else message.get("tool_calls")
            if type(calls) is list and len(calls) == 1 and type(calls[0]) is dict:
                return [read_call(calls[0])]
            return _listed_calls(message)
        if role == "tool" and type(content) is str and (id := message.get("tool_call_id")) and "error" not in message:
            return [tool_result(content, message.get("name"), id)]
        if role == "tool" and len(message) == 2 and "value" in message:  # ShareGPT's
            return [tool_result(message["value"])]
    parts = _parts(message)
    if role == "tool":
        if dig(message, "content", "type") == "function":  # Langfuse lists tool schemas among the messages
            return []
        if not any(map(is_result_part, parts)):
            return [read_tool_message(message)]
    found = [] if _CALL_FIELDS.isdisjoint(message) else _listed_calls(message)  # a user may have tools
    if parts:
        listed = {call.id for call in found} if found else ()
        for part in parts:
            if (item := read_part(part, tally)) is None:
                continue
            # LangChain and Vercel keep each call in both places.
            if item.id in listed and isinstance(item, Call):
                tally.ignored["parts that repeat a call"] += 1
            else:
                found.append(item)
    return found


def read_messages(messages: list[Any], tally: Tally, read: ReadMessage = read_message) -> tuple[list[Item], list[str]]:
    """All the calls and results of a conversation, ready for pairing, and what the user said."""
    items: list[Item] = []
    spoken: list[str] = []
    previous = ""
    for message in all_objects(messages, "the messages"):
        role = message.get("role")
        if role != "assistant" and role != "tool" and not (role := role_of(message)):
            if "role" in message or "from" in message or "type" not in message:
                tally.drop_unknown(kind_name(message), "messages")
            elif item := read_part(message, tally, "items"):
                items.append(item)
                previous = "assistant" if isinstance(item, Call) else "tool"
                continue
            # It may have been a call. Without ids, its result would go to the call before it.
            if items and items[-1] and not items[-1].id:
                items.append(None)
            continue
        if role == "assistant" and previous != "assistant":
            items.append(None)
        previous = role
        if found := read(message, role, tally):
            items += found
            continue
        tally.ignored[_WITHOUT_TURN[role]] += 1
        if role == "user" and (text := said(message)):
            spoken.append(text)
    return items, spoken


def call_style(messages: list[Any]) -> str:
    """The name of the format that the first structured call is written in, or nothing if there is none."""
    for message in messages:
        if type(message) is not dict or (len(message) == 2 and "value" in message):
            continue
        if message.get("tool_calls") or message.get("function_call") or message.get("toolCalls"):
            return "langchain" if dig(message, "tool_calls", 0, "args") is not None else "openai-chat"
        if message.get("toolInvocations"):
            return "vercel-ai"
        for part in _parts(message):
            if style := part_style(part):
                return style
    return ""
