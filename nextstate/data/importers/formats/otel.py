"""OpenTelemetry GenAI spans, from OTLP JSON and from Tempo's and Jaeger's exports.

An episode is a conversation, or a trace that names none. Turns come from the spans of tool executions. Capturing
content is optional there, so the message history on model spans is used instead where it holds more turns.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from nextstate.data.importers.episode import (
    UNANSWERED,
    Call,
    CallResult,
    LoggedEpisode,
    tool_call,
    tool_result,
    tool_schemas,
)
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.formats.chat import Message, read_message, walk
from nextstate.data.importers.records import BadRecord, decoded, dig, first, get, need, objects, text_of

# After the convention's own name come those of Google's ADK, Pydantic AI, Vercel's AI SDK and OpenInference.
_NAME = ("gen_ai.tool.name", "ai.toolCall.name", "tool.name")
_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "gcp.vertex.agent.tool_call_args",
    "tool_arguments",
    "ai.toolCall.args",
    "input.value",
)
_RESULT = (
    "gen_ai.tool.call.result",
    "gcp.vertex.agent.tool_response",
    "tool_response",
    "ai.toolCall.result",
    "output.value",
)
_PREFIXES = ("gen_ai.", "gcp.vertex.", "ai.toolCall.", "tool", "llm.request.", "input.value", "output.value")


class Span(NamedTuple):
    start: int
    id: str
    parent: str
    episode: str
    attributes: dict[str, Any]


def _any_value(value: dict[str, Any]) -> Any:
    if "arrayValue" in value:
        return [_any_value(item) for item in objects(get(value, "arrayValue", dict), "values")]
    if "kvlistValue" in value:
        return _key_values(objects(get(value, "kvlistValue", dict), "values"))
    number = text_of(value.get("intValue"))  # OTLP writes 64-bit integers as strings
    return int(number) if re.fullmatch(r"-?\d{1,20}", number) else next(iter(value.values()), None)


def _key_values(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {need(pair, "key", str): _any_value(get(pair, "value", dict)) for pair in pairs}


def _otlp_resources(record: Any) -> str | None:
    return next((key for key in ("resourceSpans", "batches") if isinstance(dig(record, key), list)), None)


def _is_export(record: Any, context: Context) -> bool:
    jaeger = dig(record, "data", 0) or record
    return bool(_otlp_resources(_unwrapped(record)) or (dig(jaeger, "traceID") and dig(jaeger, "spans") is not None))


def _unwrapped(record: Any) -> Any:
    """Remove the wrapper around OTLP: `trace` in Tempo's API v2, `result` in Jaeger's API v3."""
    return first(record, "trace", "result") or record


def _spans(record: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    if key := _otlp_resources(otlp := _unwrapped(record)):
        for resource in objects(otlp, key):
            for scope in objects(resource, "scopeSpans") + objects(resource, "instrumentationLibrarySpans"):
                for span in objects(scope, "spans"):
                    yield span, _key_values(objects(span, "attributes"))
    else:
        for trace in objects(record, "data") or [record]:
            need(trace, "spans", list)
            for span in objects(trace, "spans"):
                yield span, {need(tag, "key", str): tag.get("value") for tag in objects(span, "tags")}


def _pieces(record: Any, context: Context) -> Iterator[tuple[str, Span]]:
    for span, attributes in _spans(record):
        if not (attributes := {key: value for key, value in attributes.items() if key.startswith(_PREFIXES)}):
            continue
        trace = text_of(first(span, "traceId", "traceID"))
        start = text_of(first(span, "startTimeUnixNano", "startTime"))
        if not trace or not re.fullmatch(r"\d{1,20}", start):
            raise BadRecord("a span has no trace id or no start time")
        if conversation := text_of(attributes.get("gen_ai.conversation.id")):
            context.spool.link(trace, conversation)
        parent = text_of(span.get("parentSpanId") or dig(span, "references", 0, "spanID"))
        yield (
            trace,
            Span(int(start), text_of(first(span, "spanId", "spanID")), parent, conversation or trace, attributes),
        )


def _numbered(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The list that attributes such as `prefix.0.name` spell out."""
    items: dict[int, dict[str, Any]] = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and (found := re.fullmatch(r"\.(\d{1,9})\.(.+)", key[len(prefix) :])):
            items.setdefault(int(found[1]), {})[found[2]] = value
    return [items[index] for index in sorted(items)]


def _read_parts(message: Message, role: str) -> Iterator[Call | CallResult]:
    if "parts" not in message:
        yield from read_message(message, role)
    for part in objects(message, "parts"):
        if part.get("type") == "tool_call":
            yield tool_call(part.get("name"), part.get("arguments"), part.get("id"))
        elif part.get("type") == "tool_call_response":
            yield tool_result(first(part, "response", "result"), id=part.get("id"))


def _history(attributes: dict[str, Any]) -> LoggedEpisode:
    """The turns in the messages that one model call was given."""
    history = LoggedEpisode()
    try:
        messages = objects(attributes, "gen_ai.input.messages")
    except BadRecord:  # exporters cut long attributes short
        history.dropped["message histories that were cut short"] += 1
        return history
    for message in messages:
        texts = [part.get("content") for part in objects(message, "parts") if part.get("type") == "text"]
        message.setdefault("content", "\n".join(map(text_of, texts)))
    flat = [{**m, "tool_calls": _numbered(m, "tool_calls")} for m in _numbered(attributes, "gen_ai.prompt")]
    walk(history, messages or flat, lambda message, role: list(_read_parts(message, role)))
    return history


def _declared_tools(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    return tool_schemas(
        attributes.get("gen_ai.tool.definitions")
        or _numbered(attributes, "llm.request.functions")
        or dig(decoded(attributes.get("gcp.vertex.agent.llm_request")), "config", "tools")
    )


def _executions(spans: list[Span]) -> list[Span]:
    """Select one span a call. A client and its server may both record it, and ADK adds one for parallel calls."""
    names = {span.id: first(span.attributes, *_NAME) for span in spans if span.id}
    return [
        span
        for span in spans
        if (name := first(span.attributes, *_NAME)) not in (None, "(merged tools)", "(merged)")
        and names.get(span.parent) != name
    ]


def _convert(pieces: Any, context: Context) -> list[LoggedEpisode]:
    spans = sorted({span.id or index: span for index, span in enumerate(pieces)}.values(), key=lambda span: span.start)
    episode, told = LoggedEpisode(label=spans[0].episode), LoggedEpisode()
    tools: dict[str, dict[str, Any]] = {}
    seen: Counter[Any] = Counter()
    for span in spans:
        tools |= {tool["name"]: tool for tool in _declared_tools(span.attributes)}
        history = _history(span.attributes)
        request = decoded(span.attributes.get("gcp.vertex.agent.llm_request"))
        episode.task = episode.task or history.task or text_of(dig(request, "contents", 0, "parts", 0, "text"))
        told.dropped |= history.dropped
        # Each model call repeats the turns before it.
        repeats: Counter[Any] = Counter()
        for step, name in zip(history.steps, history.called, strict=True):
            repeats[step] += 1
            if repeats[step] > seen[step]:
                told.steps.append(step)
                told.called.append(name)
        seen |= repeats
    episode.tools = list(tools.values())
    for span in _executions(spans):
        arguments, result = first(span.attributes, *_ARGUMENTS), first(span.attributes, *_RESULT)
        if arguments is None or result is None:
            episode.dropped[UNANSWERED] += 1
        else:
            episode.add_round([tool_call(first(span.attributes, *_NAME), arguments)], [tool_result(result)])
    if len(told.steps) > len(episode.steps) or not (episode.steps or episode.dropped):
        episode.steps, episode.called, episode.dropped = told.steps, told.called, told.dropped
    return [episode]


FORMAT = LogFormat("otel", _convert, is_piece=_is_export, pieces=_pieces, survives_gaps=True)
