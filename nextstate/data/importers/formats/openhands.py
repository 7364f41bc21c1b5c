"""OpenHands event streams. An observation's `cause` is the `id` of its action."""

from typing import Any

from nextstate.data.importers.episode import (
    HARNESS,
    Call,
    CallResult,
    LoggedEpisode,
    tool_call,
    tool_result,
    tool_schemas,
)
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import all_objects, dig, first, get, kind_name, need, objects, text_of

_HARNESS_ACTIONS = ("think", "finish", "reject", "recall", "condensation", "condensation_request", "delegate")
_BOOKKEEPING = ("message", "system", "change_agent_state", "agent_state_changed", "null")
_NOT_ARGUMENTS = ("thought", "hidden", "blocking", "confirmation_state", "security_risk", "impl_source")


def _is_event(value: Any) -> bool:
    if not isinstance(value, dict) or ("id" not in value and "source" not in value):
        return False
    return (isinstance(value.get("action"), str) and "args" in value and value.get("observation") is None) or (
        isinstance(value.get("observation"), str) and "extras" in value and value.get("action") is None
    )


def _events(record: Any) -> list[Any]:
    """A saved trajectory is a list. An evaluation's output holds `history`, once as [action, observation] pairs."""
    events = record if isinstance(record, list) else first(record, "history", "events", "trajectory")
    if isinstance(dig(events, 0), list):
        return [event for pair in events for event in (pair if isinstance(pair, list) else [pair])]
    return events if isinstance(events, list) else []


def _call(event: dict[str, Any]) -> Call:
    """The call as the model wrote it, where that was saved. `args` is the runtime's translation of it."""
    id, metadata = need(event, "id", int), get(event, "tool_call_metadata", dict)
    message = dig(metadata, "model_response", "choices", 0, "message") or {}
    written = [call for call in objects(message, "tool_calls") if call.get("id") == metadata.get("tool_call_id")]
    if len(written) == 1:
        function = need(written[0], "function", dict)
        return tool_call(function.get("name"), function.get("arguments"), id)
    arguments = {key: value for key, value in need(event, "args", dict).items() if key not in _NOT_ARGUMENTS}
    return tool_call(event["action"], arguments, id)


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    episode = LoggedEpisode(label=text_of(dig(record, "instance_id")))
    calls: list[Call] = []
    results: list[CallResult] = []
    ignored = set()
    for event in all_objects(_events(record), "the events"):
        if first(event, "action", "observation") is None:
            context.tally.drop_unknown(kind_name(event), "events")
            continue
        kind = need(event, "observation" if event.get("action") is None else "action", str)
        if kind == "message" and event.get("source") == "user":
            episode.task = episode.task or text_of(dig(event, "args", "content"))
        elif kind == "system":
            episode.tools = tool_schemas(dig(event, "args", "tools"))
        if event.get("action") is not None:
            if kind in _HARNESS_ACTIONS + _BOOKKEEPING:
                ignored.add(text_of(event.get("id")))
                context.tally.ignore(kind, "events")
            else:
                calls.append(_call(event))
        elif kind in _BOOKKEEPING:
            context.tally.ignore(kind, "events")
        elif event.get("cause") is None or text_of(event["cause"]) in ignored or kind == "user_rejected":
            episode.dropped[HARNESS] += 1
        else:
            results.append(tool_result(need(event, "content", str), id=need(event, "cause", int)))
    episode.add_items([*calls, *results])
    return [episode]


FORMAT = LogFormat(
    "openhands",
    _convert,
    is_whole=lambda record, context: _is_event(dig(_events(record), 0)),
    needs=("history", "events", "trajectory"),
    is_piece=lambda record, context: _is_event(record),
    survives_gaps=True,
    fields="action args observation extras cause source",
)
