"""Gemini CLI's saved sessions: one JSON document, or JSON Lines in which later lines update earlier ones."""

from typing import Any

from nextstate.data.importers.episode import HARNESS, Call, CallResult, LoggedEpisode
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.messages import said
from nextstate.data.importers.parts import read_call, read_part
from nextstate.data.importers.records import dig, get, kind_name, objects, text_of

_OWN_TOOLS = (
    *("read_file", "read_many_files", "write_file", "replace", "list_directory", "glob", "grep_search"),
    *("search_file_content", "run_shell_command"),
)
_NOT_A_TASK = ("<session_context>", "<hook_context>", "This is the Gemini CLI.")


def _is_header(record: Any, context: Context) -> bool:
    return dig(record, "projectHash") is not None and "sessionId" in record


def _is_session(record: Any, context: Context) -> bool:
    return _is_header(record, context) and bool(record.get("messages"))


def _messages(records: list[Any], episode: LoggedEpisode, context: Context) -> list[dict[str, Any]]:
    """Every version of every message that no rewind took back.

    Compression and masking replace the history with a shorter one, so the first version of a result is the real one.
    """
    messages: list[dict[str, Any]] = []
    for record in records:
        if dig(record, "id") is not None and "type" in record:
            messages.append(record)
        elif _is_header(record, context):
            messages += objects(record, "messages")
        elif (target := dig(record, "$rewindTo")) is not None:
            kept = next((index for index, message in enumerate(messages) if message.get("id") == target), len(messages))
            if undone := {text_of(call.get("id")) for m in messages[kept:] for call in objects(m, "toolCalls")}:
                episode.dropped["actions that the user rewound"] += len(undone)
            del messages[kept:]
            context.tally.ignore("$rewindTo", "records")
        else:
            context.tally.ignore(kind_name(record), "records")
            if type(dig(record, "$set")) is dict:
                messages += objects(get(record, "$set", dict), "messages")
    return messages


def _as_list(parts: Any) -> list[Any]:
    return parts if isinstance(parts, list) else [] if parts is None else [parts]


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    records = record if isinstance(record, list) else [record]
    episode = LoggedEpisode(label=next((text_of(r["sessionId"]) for r in records if _is_header(r, context)), ""))
    calls: dict[str, Call] = {}
    results: dict[str, CallResult] = {}

    def keep(item: Call | CallResult | None, id: str) -> None:
        if item is not None:
            item.id = item.id or id
            if item.id in (calls if isinstance(item, Call) else results):
                context.tally.ignored["calls and results that were logged again"] += 1
            elif isinstance(item, Call):
                calls[item.id] = item
            else:
                results[item.id] = item

    for message in _messages(records, episode, context):
        parts, listed = _as_list(message.get("content")), objects(message, "toolCalls")
        if not listed:
            context.tally.ignore(kind_name(message), "messages")
        for index, entry in enumerate(listed):
            call = read_call(entry)
            keep(call, f"{text_of(message.get('id'))}/{index}")
            if entry.get("status") == "cancelled":
                results.setdefault(call.id, CallResult("", id=call.id, dropped=HARNESS))
            for part in _as_list(entry.get("result")):
                keep(CallResult(part) if isinstance(part, str) else read_part(part, context.tally), call.id)
        for part in parts:
            if isinstance(part, dict) and (item := read_part(part, context.tally)):
                if item.id:
                    keep(item, item.id)
                else:
                    context.tally.ignored["parts that repeat a call"] += 1
        if message.get("type") == "user" and not episode.task:
            episode.task = "" if (text := said({"parts": parts})).startswith(_NOT_A_TASK) else text
    episode.add_items([*calls.values(), *results.values()])
    if 2 * sum(name in _OWN_TOOLS for name in episode.called) > len(episode.called):
        episode.domain = "swe"
    return [episode]


FORMAT = LogFormat(
    "gemini-cli",
    _convert,
    is_whole=_is_session,
    needs=("projectHash",),
    is_piece=_is_header,
    survives_gaps=True,
    fields="sessionId projectHash toolCalls functionResponse",
)
