"""Chat logs with structured tool calls. One reader serves them all, and the first call's spelling names the format."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from nextstate.data.importers.episode import Call, LoggedEpisode, tool_result, tool_schemas
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.messages import (
    REQUEST_KEYS,
    Found,
    Message,
    ReadMessage,
    content_of,
    is_message,
    read_message,
    read_messages,
    unwrapped,
)
from nextstate.data.importers.parts import read_call
from nextstate.data.importers.records import BadRecord, check_depth, decoded, dig, first, text_of
from nextstate.data.importers.tally import Tally

_TOOL_KEYS = ("tools", "functions", "available_tools")
_CALL_START = re.compile(r'(\[\s*)?\{\s*"')


def conversation(record: Any, context: Context, read: ReadMessage = read_message) -> LoggedEpisode:
    """The episode of a record that holds a list of messages."""
    if (messages := context.chat(record).messages) is None:
        raise BadRecord("no list of messages, each with a `role`")
    episode = LoggedEpisode(label=text_of(first(record, "id", "instance_id", "uuid", "task_id")))
    items, spoken = read_messages(messages, context.tally, read)
    episode.add_items(items)
    episode.task = spoken[0] if spoken else ""
    if type(record) is dict:
        episode.simulated = record.get("simulated") is True
        if len(spoken) > 1 and record.get("task_id") is not None:
            # In a dialogue the opening line is not the goal, and trials of one task must land in one pool.
            episode.task = f"task {text_of(record['task_id'])}"
        request = decoded(first(record, *REQUEST_KEYS)) if record.get("messages") is None else None
        episode.tools = tool_schemas(first(request, *_TOOL_KEYS) or first(record, *_TOOL_KEYS))
        if record.get("rejected"):
            episode.dropped["rejected completions"] += 1
    return episode


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    return [conversation(record, context)]


def is_message_record(record: Any, context: Context) -> bool:
    return is_message(unwrapped(record))


def chat_format(
    name: str,
    is_marked: Callable[[Any, Context], bool] | None = None,
    convert: Callable[[Any, Context], list[LoggedEpisode]] = _convert,
    fields: str = "",
) -> LogFormat:
    """Define a chat format. A chat without calls fits every such format, so `--format` may name any of them."""

    def is_whole(record: Any, context: Context) -> bool:
        if context.options.format == name and context.chat(record).messages is not None:
            return True
        return is_marked(record, context) if is_marked else context.chat(record).style == name

    return LogFormat(name, convert, is_whole, is_message_record, fields=fields)


def _written_calls(content: Any) -> Found:
    """The calls in a ShareGPT `function_call` message, which may come after reasoning or inside tags."""
    value = decoded(content)
    if type(value) is dict:
        return [read_call(value)]
    if isinstance(value, str):
        text, end = value.partition("</think>")[2] if "</think>" in value else value, 0
        values: list[Any] = []
        for start in islice(_CALL_START.finditer(text), 100):
            with suppress(ValueError, RecursionError):
                if start.start() >= end:
                    found, end = json.JSONDecoder().raw_decode(text, start.start())
                    values += check_depth(found) if isinstance(found, list) else [check_depth(found)]
        # An object inside a call that is cut short may have a `name` too, but it has no `arguments`.
        value = [call for call in values if dig(call, "name") and "arguments" in call] or text.strip()
    calls = value if isinstance(value, list) else [value]
    return [read_call(call) if isinstance(call, dict) else Call(text_of(call)) for call in calls]


def _is_call_message(message: Any) -> bool:
    return type(message) is dict and (message.get("from") or message.get("role")) in ("function_call", "tool_call")


def _convert_sharegpt(record: Any, context: Context) -> list[LoggedEpisode]:
    parallel = 0

    def read(message: Message, role: str, tally: Tally) -> Found:
        """LLaMA-Factory answers a list of parallel calls with one message that holds a list of results."""
        nonlocal parallel
        found = _written_calls(content_of(message)) if _is_call_message(message) else read_message(message, role, tally)
        if role == "tool" and parallel > 1:
            results = decoded(content_of(message))
            if isinstance(results, list) and len(results) == parallel:
                found = [tool_result(result) for result in results]
        parallel = len(found) if role == "assistant" else 0
        return found

    return [conversation(record, context, read)]


def _is_sharegpt(record: Any, context: Context) -> bool:
    messages, style = context.chat(record)
    return bool(messages) and (
        dig(messages, 0, "from") is not None or (not style and any(map(_is_call_message, messages or [])))
    )


def _is_openai(record: Any, context: Context) -> bool:
    """A chat without calls, or with the Responses API's items, counts as OpenAI's."""
    messages, style = context.chat(record)
    return style == "openai-chat" or (not style and messages is not None)


SHAREGPT = chat_format("sharegpt", _is_sharegpt, _convert_sharegpt, "conversations from value")
OPENAI = chat_format(
    "openai-chat", _is_openai, fields="messages role content tool_calls tool_call_id function arguments"
)
ANTHROPIC = chat_format("anthropic", fields="messages role content tool_use_id input")
GEMINI = chat_format("gemini", fields="contents parts functionCall functionResponse")
LANGCHAIN = chat_format("langchain", fields="messages additional_kwargs tool_calls args tool_call_id")
PYDANTIC_AI = chat_format("pydantic-ai", fields="parts part_kind tool_name tool_call_id")
VERCEL_AI = chat_format("vercel-ai", fields="role toolCallId toolName input output")
