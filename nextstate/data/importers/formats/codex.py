"""Codex CLI: the rollout files of its sessions, and the output of `codex exec --json`.

A rollout holds Responses API items, as the model saw them. Its `event_msg` records repeat those for the screen.
"""

from typing import Any, NamedTuple

from nextstate.data.importers.episode import (
    HARNESS,
    NOT_SAVED,
    Call,
    CallResult,
    LoggedEpisode,
    tool_call,
    tool_result,
    tool_schemas,
)
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.messages import said
from nextstate.data.importers.parts import read_part
from nextstate.data.importers.records import dig, first, get, kind_name, need, text_of

# The harness sends its own context in the user's name.
_NOT_A_TASK = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions", "<turn_aborted>", "<skill>")


class _SessionStart(NamedTuple):
    id: str
    tools: list[dict[str, Any]]


class _UserText(NamedTuple):
    text: str
    typed: bool
    """Whether the log says that the user typed it."""


def _is_old_header(record: Any) -> bool:
    """Early rollouts have a bare header, and bare items after it."""
    return type(record) is dict and {"id", "timestamp", "instructions"} <= record.keys() and len(record) < 6


def _is_line(record: Any, context: Context) -> bool:
    kind = dig(record, "type")
    return (
        (kind in ("session_meta", "response_item", "event_msg", "turn_context") and "payload" in record)
        or (kind == "thread.started" and "thread_id" in record)
        or (kind == "item.completed" and "item" in record)
        or _is_old_header(record)
    )


def _completed_call(item: dict[str, Any]) -> Call | None:
    """An item of `codex exec --json`, which holds both the call and its outcome."""
    kind = item.get("type") or item.get("item_type")
    if kind == "command_execution":
        call, result = tool_call(kind, {"command": item.get("command")}), item.get("aggregated_output")
    elif kind == "mcp_tool_call":
        call, result = tool_call(item.get("tool"), item.get("arguments")), item.get("result")
        result = dig(item, "error", "message") or result
    elif kind in ("file_change", "web_search"):
        call, result = tool_call(kind, {}), None
    else:
        return None
    call.result = CallResult("", dropped=NOT_SAVED) if result is None else tool_result(result)
    if item.get("status") == "declined":
        call.result.dropped = HARNESS
    return call


def _piece(record: Any, context: Context) -> _SessionStart | _UserText | Call | CallResult | None:
    kind, payload = dig(record, "type"), dig(record, "payload")
    if kind in ("session_meta", "thread.started") or _is_old_header(record):
        header = payload or record
        return _SessionStart(text_of(first(header, "id", "thread_id")), tool_schemas(dig(header, "dynamic_tools")))
    if kind == "event_msg":
        context.tally.ignore(kind_name(payload), "events")
        if dig(payload, "type") == "user_message":
            return _UserText(text_of(payload.get("message")), True)
        return _UserText(said(payload["item"]), True) if dig(payload, "item", "type") == "UserMessage" else None
    if kind == "item.completed":
        if (call := _completed_call(get(record, "item", dict))) is None:
            context.tally.ignore(kind_name(record.get("item")), "items")
        return call
    item = need(record, "payload", dict) if kind == "response_item" else record
    if isinstance(role := dig(item, "role"), str):
        context.tally.ignore(role, "messages")
        return _UserText(said(item), False) if role == "user" else None
    found = read_part(item, context.tally, "records")
    if isinstance(found, CallResult) and found.text in ("aborted", "aborted by user", "rejected by user"):
        found.dropped = HARNESS
    return found


def _pieces(record: Any, context: Context) -> list[tuple[str, Any]]:
    return [] if (piece := _piece(record, context)) is None else [("", piece)]


def _convert(pieces: list[Any], context: Context) -> list[LoggedEpisode]:
    sessions: list[tuple[_SessionStart, list[Any]]] = []
    for piece in pieces:
        if not isinstance(piece, _SessionStart):
            if not sessions:
                sessions.append((_SessionStart("", []), []))
            sessions[-1][1].append(piece)
        elif sessions and (piece.id == sessions[-1][0].id or not sessions[-1][1]):  # resumed, or forked from this one
            context.tally.ignore("session_meta", "records")
        else:
            sessions.append((piece, []))
    episodes = []
    for start, own in sessions:
        texts = sorted((piece for piece in own if isinstance(piece, _UserText)), key=lambda piece: not piece.typed)
        task = next((piece.text for piece in texts if piece.text and not piece.text.startswith(_NOT_A_TASK)), "")
        episodes.append(episode := LoggedEpisode(label=start.id, task=task, tools=start.tools))
        episode.add_items([piece for piece in own if not isinstance(piece, _UserText)])
    return episodes


FORMAT = LogFormat(
    "codex", _convert, is_piece=_is_line, pieces=_pieces, survives_gaps=True, fields="payload call_id cli_version"
)
