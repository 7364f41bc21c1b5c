"""Exports of tracing platforms: LangSmith runs, Langfuse traces and observations, and OpenAI Agents SDK traces."""

from collections.abc import Callable, Iterator
from typing import Any

from nextstate.data.importers.episode import tool_schemas
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.formats.otel import read_attributes
from nextstate.data.importers.records import BadRecord, decoded, dig, first, kind_name, objects, text_of
from nextstate.data.importers.traces import Span, convert_spans, instant, python_literal

Pieces = Iterator[tuple[str, Span]]


def _platform(
    name: str, is_own: Callable[[Any], bool], read: Callable[[Any, Context], Pieces], fields: str
) -> LogFormat:
    """A format whose records stand alone, or in the list of an API's reply."""

    def listed(record: Any) -> list[Any]:
        inner = record if isinstance(record, list) or is_own(record) else first(record, "data", "runs", "traces")
        return inner if isinstance(inner, list) else [record]

    def pieces(record: Any, context: Context) -> Pieces:
        for item in listed(record):
            if is_own(item):
                yield from read(item, context)
            else:
                context.tally.drop_unknown(kind_name(item), "records")

    def is_piece(record: Any, context: Context) -> bool:
        return any(map(is_own, listed(record)[:2]))

    return LogFormat(name, convert_spans, is_piece=is_piece, pieces=pieces, survives_gaps=True, fields=fields)


def _prompt(value: Any) -> str:
    """The user's request in a trace's input, where that is not a list of messages."""
    text = value if isinstance(value, str) else first(value, "input", "question", "query", "prompt")
    return text if isinstance(text, str) else ""


def _is_run(record: Any) -> bool:
    return dig(record, "id") is not None and (
        isinstance(record.get("run_type"), str) or "dotted_order" in record or record.get("operation") == "patch"
    )


def _read_run(run: dict[str, Any], context: Context, root: str = "") -> Pieces:
    """A run may be logged twice: its inputs when it starts, and its outputs, perhaps with no type, when it ends."""
    id, parent, kind = text_of(run["id"]), text_of(run.get("parent_run_id")), run.get("run_type")
    top = text_of(run.get("dotted_order")).partition(".")[0].partition("Z")[2]
    trace = text_of(run.get("trace_id")) or root or top or parent or id
    extra, inputs, outputs = (decoded(run.get(key)) for key in ("extra", "inputs", "outputs"))
    if thread := text_of(first(dig(extra, "metadata"), "thread_id", "session_id", "conversation_id")):
        context.spool.link(trace, thread)
    if trace != id and kind and not run.get("trace_id"):
        context.spool.link(id, trace)
    span = Span(id, parent, thread or trace, instant(run.get("start_time")), instant(run.get("end_time")))
    span.is_tool, span.name = kind == "tool", text_of(run.get("name"))
    if kind in ("tool", None):
        span.call_id, span.arguments = text_of(dig(extra, "tool_call_id")), inputs
        # LangChain logs the arguments of some tools as one string, and a result that is no object under `output`.
        if isinstance(text := dig(inputs, "input"), str) and len(inputs) == 1 and text.startswith("{"):
            span.arguments = value if isinstance(value := decoded(python_literal(text)), dict) else inputs
        if outputs:
            span.read_result(outputs["output"] if type(outputs) is dict and outputs.keys() == {"output"} else outputs)
    if kind != "tool":
        span.tools = tool_schemas(first(dig(extra, "invocation_params"), "tools", "functions"))
        span.read_messages(inputs, outputs, context.tally)
        span.task = span.task or ("" if parent else _prompt(inputs))
    yield trace, span
    for child in objects(run, "child_runs"):
        if not _is_run(child):
            raise BadRecord("a child run has no `id` or no `run_type`")
        yield from _read_run(child, context, trace)


def _is_observation(record: Any) -> bool:
    kinds = (
        "GENERATION",
        "SPAN",
        "EVENT",
        "TOOL",
        "AGENT",
        "CHAIN",
        "RETRIEVER",
        "EVALUATOR",
        "EMBEDDING",
        "GUARDRAIL",
    )
    return dig(record, "type") in kinds and first(record, "traceId", "trace_id") is not None


def _is_langfuse(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    trace = record["trace"] if type(record.get("trace")) is dict else record
    is_trace = "timestamp" in trace and "id" in trace and first(trace, "projectId", "project_id", "htmlPath")
    return bool(is_trace and "input" in trace) or _is_observation(dig(record, "observations", 0) or record)


def _value(value: Any) -> Any:
    """Langfuse stores input and output as JSON, so text may be in quotes. An object stays the text that it is."""
    if isinstance(value, str) and len(value) > 1 and value[0] == '"' == value[-1]:
        unquoted = dig(decoded(f"[{value}]"), 0)
        return unquoted if isinstance(unquoted, str) else value
    return value


def _read_observation(given: dict[str, Any], context: Context, episode: str) -> Span:
    parent = text_of(first(given, "parentObservationId", "parent_observation_id"))
    start, end = (instant(first(given, f"{edge}Time", f"{edge}_time")) for edge in ("start", "end"))
    span = Span(text_of(given.get("id")), parent, episode, start, end, is_tool=given.get("type") == "TOOL")
    # What came in through OpenTelemetry keeps its attributes, less those that became the input and the output.
    metadata = decoded(given.get("metadata"))
    attributes = found if type(found := decoded(dig(metadata, "attributes"))) is dict else {}
    attributes = {key: value for key, value in attributes.items() if not key.startswith(("llm.input", "llm.output"))}
    attributes |= {f"{key}.value": _value(given.get(key)) for key in ("input", "output")}
    name = text_of(given.get("name")).removeprefix("running tool: ")
    read_attributes(span, attributes, name, text_of(dig(metadata, "scope", "name")), context.tally)
    span.tools = span.tools or tool_schemas(dig(metadata, "tools"))
    return span


def _read_langfuse(record: dict[str, Any], context: Context) -> Pieces:
    trace = record["trace"] if type(record.get("trace")) is dict else record
    id = text_of(first(trace, "traceId", "trace_id", "id") or dig(record, "observations", 0, "traceId"))
    if session := text_of(first(trace, "sessionId", "session_id")):
        context.spool.link(id, session)
    if _is_observation(record):
        yield id, _read_observation(record, context, session or id)
        return
    for holder in [trace] if trace is record else [trace, record]:
        for given in holder["observations"] if isinstance(holder.get("observations"), list) else []:
            if type(given) is dict:
                yield id, _read_observation(given, context, session or id)
            else:
                context.tally.dropped["observations that the export names only by id"] += 1
    # The trace's own input and output come last: its observations say the same with more detail.
    span, sent = Span("", episode=session or id, start=1 << 100), decoded(_value(trace.get("input")))
    span.read_messages(sent, _value(trace.get("output")), context.tally)
    span.task = span.task or _prompt(sent)
    yield id, span


def _is_agents_record(record: Any) -> bool:
    return dig(record, "object") in ("trace", "trace.span") and "id" in record


def _read_agents_record(record: dict[str, Any], context: Context) -> Pieces:
    trace, data = text_of(record.get("trace_id") or record["id"]), record.get("span_data")
    if group := text_of(record.get("group_id")):
        context.spool.link(trace, group)
    start, end = instant(record.get("started_at")), instant(record.get("ended_at"))
    span = Span(text_of(record["id"]), text_of(record.get("parent_id")), group or trace, start, end)
    if dig(data, "type") == "function":
        span.is_tool, span.name, span.arguments = True, text_of(dig(data, "name")), dig(data, "input")
        span.read_result(dig(data, "output"))
    else:
        span.read_messages(dig(data, "input"), dig(data, "output"), context.tally)
    yield trace, span


LANGSMITH = _platform("langsmith", _is_run, _read_run, "run_type dotted_order parent_run_id inputs outputs")
LANGFUSE = _platform("langfuse", _is_langfuse, _read_langfuse, "observations traceId parentObservationId startTime")
OPENAI_TRACES = _platform("openai-traces", _is_agents_record, _read_agents_record, "span_data trace_id started_at")
