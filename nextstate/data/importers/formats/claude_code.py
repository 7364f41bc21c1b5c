"""Claude Code transcripts: one entry a line, with sessions and their subagents interleaved."""

from typing import Any

from nextstate.data.importers.episode import HARNESS, Call, CallResult, LoggedEpisode, match
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.formats.chat import read_blocks
from nextstate.data.importers.records import dig, first, get, need, text_of

_REFUSALS = ("The user doesn't want to ", "[Request interrupted by user", "Claude requested permissions to ")


def _is_entry(record: Any, context: Context) -> bool:
    return dig(record, "type") in ("user", "assistant") and dig(record, "message", "role") is not None


def _pieces(entry: Any, context: Context) -> list[tuple[str, Any]]:
    if need(entry, "type", str) not in ("user", "assistant"):
        return []
    session = text_of(first(entry, "sessionId", "session_id"))
    agent = text_of(
        entry.get("agentId") or "sidechain" if entry.get("isSidechain") else entry.get("parent_tool_use_id")
    )
    content = need(entry, "message", dict).get("content")
    found = list(read_blocks(content))
    said = text_of(content) if entry["type"] == "user" and not found and not entry.get("isMeta") else ""
    label = f"{session}/{agent}" if agent else session
    return [(label, (label, get(entry, "uuid", str), said, found))]


def _without_reminders(text: str) -> str:
    """Strip the `<system-reminder>` notes that the harness appends to a tool's output."""
    while text.rstrip().endswith("</system-reminder>") and "\n<system-reminder>" in text:
        text = text.rpartition("\n<system-reminder>")[0].removesuffix("\n")
    return text


def _convert(entries: Any, context: Context) -> list[LoggedEpisode]:
    episode = LoggedEpisode(label=entries[0][0])
    calls: list[Call] = []
    results: list[CallResult] = []
    seen = set()
    for _, uuid, said, found in entries:
        if uuid and uuid in seen:  # a resumed session writes its history again
            continue
        seen.add(uuid)
        if not episode.task and not said.startswith(("<command-", "<local-command-")):
            episode.task = said
        calls += [item for item in found if isinstance(item, Call)]
        results += [item for item in found if isinstance(item, CallResult)]
    # Ids are unique here, and results may arrive after later calls, so the session is one round.
    for call, result in match(calls, results, episode.dropped):
        if result.text.startswith(_REFUSALS):
            episode.dropped[HARNESS] += 1
        else:
            episode.add(call.action, _without_reminders(result.text))
            episode.called.append(call.name)
    return [episode]


FORMAT = LogFormat("claude-code", _convert, is_piece=_is_entry, pieces=_pieces, survives_gaps=True)
