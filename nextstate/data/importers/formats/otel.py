"""OpenTelemetry spans, in the GenAI conventions or those of OpenInference, OpenLLMetry and several frameworks.

The spans come from OTLP JSON, Tempo's or Jaeger's exports, or one a line as SDKs and Phoenix write them.
An episode is a conversation, or a trace that names none.
"""

import re
from collections.abc import Iterator
from typing import Any

from nextstate.data.importers.episode import tool_call, tool_schemas
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import (
    BadRecord,
    all_objects,
    decoded,
    dig,
    first,
    get,
    kind_name,
    need,
    objects,
    text_of,
)
from nextstate.data.importers.tally import Tally
from nextstate.data.importers.traces import Span, convert_spans, instant

Attributes = dict[str, Any]

# After the convention's own name come those of Google's ADK, Pydantic AI, Vercel's AI SDK and the others.
_NAME = ("gen_ai.tool.name", "ai.toolCall.name", "tool.name")
_CALL_ID = ("gen_ai.tool.call.id", "ai.toolCall.id", "tool.id", "tool_call.id")
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args", "tool_arguments", "ai.toolCall.args"),
    *("ai.toolCall.input", "gen_ai.tool.arguments", "gen_ai.tool.input", "input.value", "traceloop.entity.input"),
)
_RESULT = (
    *("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "tool_response", "ai.toolCall.result"),
    *("ai.toolCall.output", "gen_ai.tool.output", "gen_ai.tool.message", "output.value", "traceloop.entity.output"),
)
_SENT = ("gen_ai.input.messages", "ai.prompt.messages", "pydantic_ai.all_messages", "all_messages_events")
_CONVERSATION = ("gen_ai.conversation.id", "session.id")
_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content")
_PREFIXES = (
    *("gen_ai.", "gcp.vertex.", "ai.", "tool", "llm.", "input.value", "output.value", "openinference."),
    *("traceloop.", "pydantic_ai.", "all_messages_events", "session.id"),
)
_TRACE_ID = ("traceId", "traceID", "trace_id", "context.trace_id")
_SPAN_ID = ("spanId", "spanID", "span_id", "context.span_id")
_PARENT_ID = ("parentSpanId", "parent_span_id", "parent_id", "parentId")
_START = ("startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time", "timestamp")
_END = ("endTimeUnixNano", "end_time_unix_nano", "endTime", "end_time")


def _any_value(value: dict[str, Any]) -> Any:
    if "stringValue" in value:
        return value["stringValue"]
    if (array := first(value, "arrayValue", "array_value")) is not None:
        return [_any_value(item) for item in objects(array, "values")]
    if (pairs := first(value, "kvlistValue", "kvlist_value")) is not None:
        return _key_values(objects(pairs, "values"))
    number = text_of(first(value, "intValue", "int_value"))  # OTLP writes 64-bit integers as strings
    return int(number) if re.fullmatch(r"-?\d{1,20}", number) else next(iter(value.values()), None)


def _key_values(pairs: list[dict[str, Any]]) -> Attributes:
    return {
        need(pair, "key", str): _any_value(value) if type(value := pair.get("value")) is dict else value
        for pair in pairs
    }


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Phoenix nests OpenInference's attributes, and these are their dotted names again."""
    is_nested = key in ("input", "output", "tool", "session") or key.partition(".")[0] in ("llm", "openinference")
    if is_nested and isinstance(value, dict | list) and not key.endswith(("json_schema", "arguments", ".content")):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{key}.{name}", inner)
    elif value is not None:
        yield key, value


def _own_attributes(holder: dict[str, Any]) -> Attributes:
    name = "attributes" if holder.get("attributes") else "span_attributes" if "span_attributes" in holder else "tags"
    given = decoded(holder.get(name))
    if type(given) is list:
        return _key_values(all_objects(given, f"`{name}`"))
    columns = {key.removeprefix("attributes."): value for key, value in holder.items() if key.startswith("attributes.")}
    attributes = (get(holder, name, dict) if given else {}) | columns
    return dict(pair for key, value in attributes.items() for pair in _flattened(key, value))


def _attributes(span: dict[str, Any]) -> Attributes:
    """A span's attributes, with the content that some instrumentations put in its events."""
    attributes = _own_attributes(span)
    for event in objects(span, "events") if span.get("events") else ():
        details = _own_attributes(event)
        attributes = {key: value for key, value in details.items() if key.startswith("gen_ai.")} | attributes
        if attributes.get("gen_ai.operation.name") == "execute_tool":  # Strands
            if event.get("name") == "gen_ai.tool.message":
                attributes.setdefault("gen_ai.tool.call.arguments", details.get("content"))
            elif event.get("name") == "gen_ai.choice":
                blocks = decoded(details.get("message"))
                text = dig(blocks, 0, "text") if isinstance(blocks, list) and len(blocks) == 1 else None
                attributes.setdefault("gen_ai.tool.call.result", blocks if text is None else text)
    return attributes


def _resources(record: Any) -> list[dict[str, Any]] | None:
    otlp = first(record, "trace", "result") or record  # the wrappers of Tempo's API v2 and Jaeger's API v3
    return (
        all_objects(found, "the resources")
        if isinstance(found := first(otlp, "resourceSpans", "resource_spans", "batches"), list)
        else None
    )


def _id(span: Any, keys: tuple[str, ...]) -> str:
    return text_of(first(span, *keys) or first(dig(span, "context"), *keys))


def _is_span(value: Any) -> bool:
    return type(value) is dict and bool(_id(value, _TRACE_ID) and _id(value, _SPAN_ID)) and _has_attributes(value)


def _has_attributes(span: dict[str, Any]) -> bool:
    return any(key.startswith(("attributes", "span_attributes")) or key == "operationName" for key in span)


def _is_export(record: Any, context: Context) -> bool:
    inner = dig(record, "data", 0) or record
    return (
        _resources(record) is not None
        or (dig(inner, "traceID") is not None and dig(inner, "spans") is not None)
        or _is_span(dig(inner, "spans", 0) or dig(inner, 0) or inner)
    )


def _spans(record: Any, tally: Tally) -> Iterator[tuple[dict[str, Any], str]]:
    """Each span of a record, with the name of the library that wrote it if that is known."""
    if (resources := _resources(record)) is not None:
        for resource in resources:
            for key in ("scopeSpans", "scope_spans", "instrumentationLibrarySpans"):
                for scope in objects(resource, key) if key in resource else ():
                    yield from ((span, text_of(dig(scope, "scope", "name"))) for span in objects(scope, "spans"))
    elif type(record) is dict and _id(record, _SPAN_ID):
        yield record, ""
        for child in objects(record, "child_spans"):
            yield from _spans(child, tally)
    elif isinstance(inner := record if isinstance(record, list) else first(record, "spans", "data"), list):
        for item in inner:
            yield from _spans(item, tally)
    else:
        tally.drop_unknown(kind_name(record), "records")


def _numbered(attributes: Attributes, prefix: str, wrapper: str = "") -> list[Attributes]:
    """The list that attributes such as `prefix.0.wrapper.name` spell out."""
    items: dict[int, Attributes] = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and (found := re.fullmatch(r"\.(\d{1,9})\.(.+)", key[len(prefix) :])):
            items.setdefault(int(found[1]), {})[found[2].removeprefix(wrapper).removeprefix("function.")] = value
    return [items[index] for index in sorted(items)]


def _numbered_messages(attributes: Attributes, openinference: str, openllmetry: str) -> list[Attributes]:
    messages = _numbered(attributes, openinference, "message.") or _numbered(attributes, openllmetry)
    for message in messages:
        message["tool_calls"] = _numbered(message, "tool_calls", "tool_call.")
        if name := message.get("function_call_name") or message.get("function_call.name"):
            arguments = first(message, "function_call_arguments_json", "function_call.arguments")
            message["function_call"] = {"name": name, "arguments": arguments}
        if "content" not in message:
            parts = _numbered(message, "contents", "message_content.")
            texts = (text_of(part.get("text", f"[{kind_name(part)}]")) for part in parts)
            message["content"] = "\n".join(texts)
    return messages


def _declared_tools(attributes: Attributes, adk_request: Any) -> list[dict[str, Any]]:
    return tool_schemas(
        first(attributes, "gen_ai.tool.definitions", "ai.prompt.tools")
        or [tool.get("json_schema") for tool in _numbered(attributes, "llm.tools", "tool.")]
        or _numbered(attributes, "llm.request.functions")
        or dig(adk_request, "config", "tools")
    )


def read_attributes(span: Span, attributes: Attributes, name: str, library: str, tally: Tally) -> None:
    """Fill in a span from its attributes. `name` is the span's own."""
    tool, operation = text_of(first(attributes, *_NAME)), attributes.get("gen_ai.operation.name")
    kind = text_of(first(attributes, "openinference.span.kind", "traceloop.span.kind")).lower()
    arguments, span.call_id = first(attributes, *_ARGUMENTS), text_of(first(attributes, *_CALL_ID))
    is_tool = span.is_tool or operation == "execute_tool" or kind == "tool" or bool(tool)
    # ADK adds a span that sums up parallel calls.
    span.is_tool = is_tool and operation not in _MODEL_OPERATIONS and tool not in ("(merged tools)", "(merged)")
    if span.is_tool:
        span.name = (
            tool or text_of(attributes.get("traceloop.entity.name")) or name.removeprefix("execute_tool").strip()
        )
        output = first(attributes, *_RESULT)
        if "traceloop.entity.input" in attributes and type(given := decoded(arguments)) is dict and "kwargs" in given:
            arguments, output = first(given, "inputs", "input_str") or given, dig(decoded(output), "output") or output
        elif "langchain" in library and type(wrapper := decoded(output)) is dict and wrapper.keys() == {"output"}:
            output = wrapper["output"]
        elif isinstance(output, str) and "ai.toolCall.name" in attributes and output.startswith('"'):
            output = dig(decoded(f"[{output}]"), 0) or output  # the AI SDK writes even text as JSON
        span.arguments, span.result_is_exact = arguments, first(attributes, *_RESULT[:3]) is not None
        span.read_result(output)
        return
    sent = first(attributes, *_SENT)
    if isinstance(sent := decoded(sent), str):
        tally.dropped["message histories that were cut short"] += 1
        sent = None
    request = decoded(attributes.get("gcp.vertex.agent.llm_request"))
    span.tools = _declared_tools(attributes, request)
    span.read_messages(
        sent
        or _numbered_messages(attributes, "llm.input_messages", "gen_ai.prompt")
        or first(attributes, "input.value", "gen_ai.prompt", "ai.prompt", "traceloop.entity.input"),
        attributes.get("gen_ai.output.messages")
        or _numbered_messages(attributes, "llm.output_messages", "gen_ai.completion")
        or first(attributes, "output.value", "gen_ai.completion", "traceloop.entity.output"),
        tally,
    )
    if tool and operation in _MODEL_OPERATIONS and arguments is not None:  # the call that the model asked for
        span.returned = span.returned or [tool_call(tool, arguments, span.call_id)]
    prompts = (
        dig(request, "contents", 0, "parts", 0, "text"),
        dig(decoded(attributes.get("ai.prompt")), "prompt"),
        decoded(attributes.get("gen_ai.prompt") or (attributes.get("input.value") if not span.parent else None)),
    )
    span.task = span.task or next((prompt for prompt in prompts if isinstance(prompt, str)), "")


def _pieces(record: Any, context: Context) -> Iterator[tuple[str, Span]]:
    for given, library in _spans(record, context.tally):
        attributes = _attributes(given)
        if not any(key.startswith(_PREFIXES) for key in attributes):
            context.tally.ignored["spans without GenAI attributes"] += 1
            continue
        trace, start = _id(given, _TRACE_ID), first(given, *_START)
        if not trace or not ((moment := instant(start)) or start in (0, "0")):
            raise BadRecord("a span has no trace id or no start time")
        if conversation := text_of(first(attributes, *_CONVERSATION)):
            context.spool.link(trace, conversation)
        parent = first(given, *_PARENT_ID) or dig(given, "references", 0, "spanID")
        span = Span(_id(given, _SPAN_ID), text_of(parent), conversation or trace, moment)
        read_attributes(
            span, attributes, text_of(first(given, "name", "operationName", "span_name")), library, context.tally
        )
        span.end = instant(first(given, *_END)) if span.returned else 0
        yield trace, span


FORMAT = LogFormat(
    "otel",
    convert_spans,
    is_piece=_is_export,
    pieces=_pieces,
    survives_gaps=True,
    fields="resourceSpans spans traceId spanId attributes trace_id span_id",
)
