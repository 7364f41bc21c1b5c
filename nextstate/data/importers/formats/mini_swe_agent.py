"""mini-swe-agent: a chat whose one tool is bash, called through the API or in a fenced block of the reply."""

import re
from typing import Any

from nextstate.data.importers.episode import HARNESS, Call, CallResult, LoggedEpisode, tool_call
from nextstate.data.importers.format import Context
from nextstate.data.importers.formats.chat import (
    Message,
    call_style,
    chat_format,
    content_of,
    conversation,
    find_messages,
    need_messages,
    read_message,
)
from nextstate.data.importers.records import dig, text_of

_FENCES = (("```mswea_bash_command", "\n```"), ("<mswea_bash_command>", "</mswea_bash_command>"), ("```bash", "\n```"))
_OUTPUT = re.compile(r'\s*(<returncode>|<exception>|\{\s*"returncode"|The last command <command>)')


def _commands(reply: str) -> list[str]:
    for opening, closing in _FENCES:
        if blocks := [part.partition(closing)[0].strip() for part in reply.split(opening)[1:] if closing in part]:
            return blocks
    return []


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    complaints, replied = 0, False

    def read_text(message: Message, role: str) -> list[Call | CallResult]:
        nonlocal complaints, replied
        text = text_of(content_of(message))
        if role == "assistant":
            replied = True
            return [tool_call("bash", {"command": command}) for command in _commands(text)]
        if role == "user" and _OUTPUT.match(text):
            return [CallResult(text)]
        complaints += role == "user" and replied
        return []

    episode = conversation(record, read_message if call_style(need_messages(record)) else read_text)
    episode.domain = "swe"
    if complaints:
        episode.dropped[HARNESS] += complaints
    return [episode]


def _is_mini_swe_agent(record: Any) -> bool:
    if text_of(dig(record, "trajectory_format")).startswith("mini-swe-agent"):
        return True
    messages = find_messages(record) or []
    return not call_style(messages) and any(
        dig(message, "role") == "user" and _OUTPUT.match(text_of(content_of(message))) for message in messages
    )


FORMAT = chat_format("mini-swe-agent", _convert, _is_mini_swe_agent)
