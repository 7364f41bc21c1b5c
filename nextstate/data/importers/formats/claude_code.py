"""Claude Code transcripts and its `stream-json` output: one entry a line, with sessions and subagents interleaved.

A subagent's entries are marked `isSidechain`, or have a `parent_tool_use_id`, or are wrapped in `progress` entries.
"""

import re
from typing import Any, NamedTuple

from nextstate.data.importers.episode import HARNESS, Call, CallResult, LoggedEpisode
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.messages import Found, read_message, said
from nextstate.data.importers.records import dig, first, get, kind_name, need, objects, text_of

_REFUSAL = re.compile(r"Interrupted by user$|Permission to (use|read|edit) .{1,9999} has been (auto-)?denied", re.S)
_NOT_A_TASK = ("<command-", "<local-command-", "<bash-", "<ide_", "<system-reminder>", "[Request interrupted")


class _TranscriptEntry(NamedTuple):
    label: str
    uuid: str
    said: str
    found: Found


def _has_message(entry: Any) -> bool:
    return type(entry) is dict and entry.get("type") in ("user", "assistant", "tool_result") and "message" in entry


def _is_entry(record: Any, context: Context) -> bool:
    if dig(record, "type") in ("summary", "file-history-snapshot"):  # some sessions hold nothing else
        return "leafUuid" in record or "snapshot" in record
    return _has_message(record) and dig(record, "message", "role") is not None


def _pieces(entry: Any, context: Context) -> list[tuple[str, _TranscriptEntry]]:
    session, prompt = text_of(first(entry, "sessionId", "session_id")), ""
    if _has_message(entry):
        agent = entry.get("agentId") or "sidechain" if entry.get("isSidechain") else entry.get("parent_tool_use_id")
    elif _has_message(dig(data := dig(entry, "data"), "message")):
        agent, prompt = data.get("agentId") or entry.get("parentToolUseID") or "sidechain", text_of(data.get("prompt"))
        entry = data["message"]
    else:
        context.tally.ignore(kind_name(data if dig(entry, "type") == "progress" else entry), "records")
        return []
    message = need(entry, "message", dict)
    if not (found := read_message(message, "assistant" if entry["type"] == "assistant" else "user", context.tally)):
        context.tally.ignore(entry["type"], "messages")
        if entry["type"] == "user" and not entry.get("isMeta"):
            prompt = prompt or _prompt(message)
    if "toolDenialKind" in entry or "tool_result_meta" in entry:
        unrun = [meta.get("id") for meta in objects(entry, "tool_result_meta") if meta.get("non_execution_kind")]
        for item in found:
            if isinstance(item, CallResult) and (entry.get("toolDenialKind") or item.id in unrun):
                item.dropped = HARNESS
    label = f"{session}/{text_of(agent)}" if agent else session
    return [(label, _TranscriptEntry(label, get(entry, "uuid", str), prompt, found))]


def _prompt(message: dict[str, Any]) -> str:
    """What the user typed, without the notes that the harness or an editor adds as parts of their own."""
    if isinstance(parts := message.get("content"), list):
        message = {"parts": [part for part in parts if not text_of(dig(part, "text")).startswith(_NOT_A_TASK)]}
    return "" if (text := said(message)).startswith(_NOT_A_TASK) else text


def _without_reminders(text: str) -> str:
    """Strip the `<system-reminder>` notes that the harness appends to a tool's output."""
    while text.rstrip().endswith("</system-reminder>") and "\n<system-reminder>" in text:
        text = text.rpartition("\n<system-reminder>")[0].removesuffix("\n")
    return text


def _convert(entries: list[_TranscriptEntry], context: Context) -> list[LoggedEpisode]:
    episode = LoggedEpisode(label=entries[0].label, task=next((entry.said for entry in entries if entry.said), ""))
    items: Found = []
    seen = set()
    for entry in entries:
        for index, item in enumerate(entry.found):
            # A resumed session writes its history again, and a subagent's may be there in two forms.
            content = item.action if isinstance(item, Call) else item.text
            if (key := (item.id or (entry.uuid or len(items), index), content)) in seen:
                context.tally.ignored["calls and results that were logged again"] += 1
            else:
                seen.add(key)
                items.append(item)
    if all(item.id for item in items):  # ids are unique, and concurrent writes can put a result before its call
        items.sort(key=lambda item: not isinstance(item, Call))
    for call, result in episode.paired(items):
        if _REFUSAL.match(result.text):
            episode.dropped[HARNESS] += 1
        else:
            episode.add(call.action, _without_reminders(result.text))
            episode.called.append(call.name)
    return [episode]


FORMAT = LogFormat(
    "claude-code",
    _convert,
    is_piece=_is_entry,
    pieces=_pieces,
    survives_gaps=True,
    fields="sessionId parentUuid isSidechain message tool_use_id",
)
