"""Calls written into the text: `<tool_call>` and `<tool_response>`, as Hermes and Qwen templates render them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nextstate.data.importers.episode import Call, CallResult, LoggedEpisode, tool_call, tool_schemas
from nextstate.data.importers.format import Context
from nextstate.data.importers.formats.chat import chat_format, conversation
from nextstate.data.importers.messages import Found, Message, content_of
from nextstate.data.importers.records import BadRecord, check_depth, decoded, dig, first, text_of
from nextstate.data.importers.tally import Tally

_TAG = re.compile(r"</?think>|<tool_call>|<tool_response>")
_BETWEEN_RESPONSES = re.compile(r"</tool_response>\s*<tool_response>")
_OBJECT = re.compile(r"[\s,\[]*(?=\{)")


def _inner(text: str) -> str:
    """Strip the one newline that the template adds on each side. Other white space is the tool's."""
    return text.removeprefix("\n").removesuffix("\n")


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON object that starts here and where it ends, or None."""
    if opening := _OBJECT.match(text, start):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, opening.end())
            return check_depth(value), end
    return None, start


def _call(body: str) -> Call:
    call = decoded(body)
    if isinstance(dig(call, "name"), str) and call["name"]:
        return tool_call(call["name"], first(call, "arguments", "parameters"))
    if function := re.match(r"\s*<function=([^<>\s]+)>", body):
        parameters = (part.partition(">") for part in body.split("<parameter=")[1:])
        return tool_call(function[1], {key: _inner(rest.rsplit("</parameter>", 1)[0]) for key, _, rest in parameters})
    return Call(body.strip())


def _scan(text: str) -> list[Call | CallResult]:
    """The calls in an assistant's text, and the responses if they were written into it. Reasoning may quote both."""
    found: list[Call | CallResult] = []
    position = 0
    while tag := _TAG.search(text, position):
        position = tag.end()
        if tag[0] == "</think>":  # the prompt held the opening tag
            found.clear()
            continue
        closing = f"</{tag[0][1:]}"
        # A call's JSON may itself quote the closing tag.
        end = text.find(closing, _json_at(text, position)[1] if tag[0] == "<tool_call>" else position)
        if end < 0 and tag[0] == "<think>":
            end = text.find("<tool_call>", position)
            position = len(text) if end < 0 else end
            continue
        body = text[position:] if end < 0 else text[position:end]
        position += len(body) + len(closing)
        if tag[0] == "<tool_call>":
            found.append(_call(body))
        elif tag[0] == "<tool_response>":
            if end < 0:
                raise BadRecord("a <tool_response> is never closed")
            found.append(CallResult(_inner(body)))
    return found


def _responses(text: str, role: str) -> Iterator[CallResult]:
    if text.lstrip().startswith("<tool_response>"):
        body, closed, _ = text.lstrip().removeprefix("<tool_response>").rpartition("</tool_response>")
        if not closed:
            raise BadRecord("a <tool_response> is never closed")
        yield from (CallResult(_inner(part)) for part in _BETWEEN_RESPONSES.split(body))
    elif role == "tool":
        yield CallResult(text)


def _declared_tools(prompt: str) -> list[dict[str, Any]]:
    declared = []
    for block in prompt.split("<tools>")[1:]:
        tool, position = _json_at(block, 0)
        while tool is not None:
            declared.append(tool)
            tool, position = _json_at(block, position)
    return tool_schemas(declared)


def _split_transcript(text: str) -> list[Message]:
    if "<|im_start|>" not in text:
        opening = _TAG.search(text)
        cut = opening.start() if opening else 0
        return [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut:]}]
    parts = (part.partition("\n") for part in text.split("<|im_start|>")[1:])
    return [{"role": role.strip(), "content": rest.rsplit("<|im_end|>", 1)[0]} for role, _, rest in parts]


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    if context.chat(record).messages is None and isinstance(dig(record, "text"), str):
        record = {**record, "messages": _split_transcript(record["text"])}
    messages = context.chat(record).messages or []
    answered_apart = any(text_of(content_of(m)).lstrip().startswith("<tool_response>") for m in messages)

    def read(message: Message, role: str, tally: Tally) -> Found:
        text = text_of(content_of(message))
        if role != "assistant":
            return list(_responses(text, role))
        found = _scan(text)
        if answered_apart:  # then a response in the assistant's own text is one that the model made up
            real = next((at for at, item in enumerate(found) if isinstance(item, CallResult)), len(found))
            if real < len(found):
                tally.dropped["calls and responses that the model made up"] += len(found) - real
            return found[:real]
        return found

    episode = conversation(record, context, read)
    # The prompt is what the agent saw, and a `functions` field beside it can disagree.
    episode.tools = _declared_tools("\n".join(text_of(content_of(m)) for m in messages[:2])) or episode.tools
    if "</tools>" in episode.task:
        episode.task = episode.task.rpartition("\nUser: ")[2]
    return [episode]


def _is_tagged(record: Any, context: Context) -> bool:
    messages, style = context.chat(record)
    if messages is None:
        return isinstance(text := dig(record, "text"), str) and "<tool_call>" in text
    return not style and any(
        first(message, "role", "from") in ("assistant", "gpt", "model")
        and "<tool_call>" in text_of(content_of(message))
        for message in messages
    )


FORMAT = chat_format("tagged-tool-calls", _is_tagged, _convert)
