"""Inspect's evaluation logs: a `.json` log, or the samples that the container reader finds in an `.eval` archive.

A sample's `messages` are its last history. Its `events` also hold the calls of subagents and those that compaction
removed. All of them act on the sample's one sandbox, so they make one episode.
"""

from collections.abc import Iterator
from typing import Any

from nextstate.data.importers.episode import LoggedEpisode, tool_schemas
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.messages import read_messages, read_tool_message
from nextstate.data.importers.records import dig, get, kind_name, objects, text_of
from nextstate.data.importers.traces import Span, convert_spans

_ATTACHMENT = "attachment://"


def _resolved(value: Any, attachments: dict[str, Any]) -> Any:
    """Long strings are stored once, and referred to by their hash."""
    if isinstance(value, str):
        return attachments.get(value.removeprefix(_ATTACHMENT), value) if value.startswith(_ATTACHMENT) else value
    if isinstance(value, dict):
        return {key: _resolved(inner, attachments) for key, inner in value.items()}
    return [_resolved(inner, attachments) for inner in value] if isinstance(value, list) else value


def _sample(sample: dict[str, Any], context: Context) -> list[LoggedEpisode]:
    attachments, events = get(sample, "attachments", dict), objects(sample, "events")
    history = Span("", episode=text_of(sample.get("id")))
    history.sent, spoken = read_messages(_resolved(objects(sample, "messages"), attachments), context.tally)
    given = _resolved(sample.get("input"), attachments)
    history.task = given if isinstance(given, str) else next(iter(spoken), "")
    spans = [history]
    tools: dict[str, dict[str, Any]] = {}
    for number, event in enumerate(events, 1):
        if event.get("event") != "tool":
            context.tally.ignore(text_of(event.get("event")) or kind_name(event), "events")
            tools |= {tool["name"]: tool for tool in tool_schemas(event.get("tools"))}
            continue
        event = _resolved({key: value for key, value in event.items() if key != "events"}, attachments)
        span = Span("", start=number, is_tool=True, name=text_of(event.get("function")))
        span.call_id, span.arguments = text_of(event.get("id")), event.get("arguments")
        span.result = None if event.get("pending") else read_tool_message(event)
        spans.append(span)
    history.tools = _resolved(list(tools.values()), attachments)
    return convert_spans(spans, context)


def _is_sample(record: Any) -> bool:
    return dig(record, "epoch") is not None and "target" in record and "input" in record and "messages" in record


def _is_log(record: Any, context: Context) -> bool:
    return _is_sample(record) or (dig(record, "eval", "task") is not None and "model" in record["eval"])


def _convert(record: Any, context: Context) -> Iterator[LoggedEpisode]:
    if not (samples := [record] if _is_sample(record) else objects(record, "samples")):
        context.tally.ignored["log headers"] += 1
    for sample in samples:
        if "messages" in sample:
            yield from _sample(sample, context)
        else:
            context.tally.drop_unknown(kind_name(sample), "samples")


FORMAT = LogFormat(
    "inspect", _convert, is_whole=_is_log, needs=("epoch", "eval"), fields="eval samples epoch target messages"
)
