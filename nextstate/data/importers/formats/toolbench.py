"""ToolBench and StableToolBench: their answer files, and ToolLLaMA's training rows with calls as `Action:` text."""

import re
from collections.abc import Iterator
from typing import Any

from nextstate.data.importers.episode import HARNESS, Call, Item, LoggedEpisode, tool_call, tool_result, tool_schemas
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.formats.chat import conversation
from nextstate.data.importers.messages import Found, Message, content_of, read_message, read_messages
from nextstate.data.importers.records import dig, get, objects, text_of
from nextstate.data.importers.tally import Tally

_ACTION = re.compile(r"^Action: *(\S+)\s*\nAction Input:", re.M)
_FINISH = "Finish"


def _searched_calls(record: dict[str, Any]) -> Iterator[Call]:
    """Every call of the search, in the order in which it ran: a depth-first tree, or one chain a try."""
    chains = [node for attempt in objects(record, "trys") for node in objects(attempt, "chain")]
    stack, name = chains[::-1] or [get(get(record, "tree", dict), "tree", dict)], ""
    while stack:
        node = stack.pop()
        if node.get("node_type") == "Action":
            name = text_of(node.get("description"))
        elif node.get("node_type") == "Action Input" and name:
            call, name = tool_call(name, node.get("description")), ""
            call.result = None if node.get("observation") is None else tool_result(node["observation"])
            yield call
        stack += objects(node, "children")[::-1]


def _convert_answer(record: dict[str, Any], context: Context) -> LoggedEpisode:
    """The path that led to the answer. A search that found none has no such path, so all its calls are kept."""
    answer = get(record, "answer_generation", dict)
    episode = LoggedEpisode(task=text_of(answer.get("query")), tools=tool_schemas(answer.get("function")))
    items: list[Item] = [*_searched_calls(record)]
    if prefixes := get(answer, "train_messages", list):
        searched, items = len(items), read_messages(prefixes[-1], context.tally)[0]
        if (abandoned := searched - sum(isinstance(item, Call) for item in items)) > 0:
            episode.dropped["actions on abandoned branches of the search"] += abandoned
        if len(prefixes) > 1:
            context.tally.ignored["histories that a longer one contains"] += len(prefixes) - 1
    for call, result in episode.paired(items):
        if call.name == _FINISH:
            episode.dropped[HARNESS] += 1
        else:
            episode.add(call.action, result.text)
    return episode


def _read_text(message: Message, role: str, tally: Tally) -> Found:
    text = text_of(content_of(message))
    if role == "assistant" and (found := _ACTION.search(text)):
        return [tool_call(found[1], text[found.end() :].strip())]
    return read_message(message, role, tally)


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    is_answer = dig(record, "answer_generation") is not None
    episode = _convert_answer(record, context) if is_answer else conversation(record, context, _read_text)
    episode.domain = "mcp"
    return [episode]


def _is_toolbench(record: Any, context: Context) -> bool:
    if dig(record, "answer_generation") is not None:
        return True
    messages, style = context.chat(record)
    return (
        not style
        and dig(messages, 0, "from") != "human"
        and any(
            dig(message, "from") == "assistant" and _ACTION.search(text_of(content_of(message)))
            for message in messages or []
        )
    )


FORMAT = LogFormat("toolbench", _convert, is_whole=_is_toolbench, fields="answer_generation train_messages node_type")
