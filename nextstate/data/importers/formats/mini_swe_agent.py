"""mini-swe-agent: a chat whose one tool is bash, called through the API or in a fenced block of the reply."""

import re
from typing import Any

from nextstate.data.importers.episode import HARNESS, CallResult, LoggedEpisode, tool_call
from nextstate.data.importers.format import Context
from nextstate.data.importers.formats.chat import chat_format, conversation
from nextstate.data.importers.messages import Found, Message, content_of, read_message
from nextstate.data.importers.records import dig, text_of
from nextstate.data.importers.tally import Tally

_FENCES = (("```mswea_bash_command", "\n```"), ("<mswea_bash_command>", "</mswea_bash_command>"), ("```bash", "\n```"))
_OUTPUT = re.compile(r'\s*(<returncode>|<exception>|\{\s*"returncode"|The last command <command>)')


def _commands(reply: str) -> list[str]:
    for opening, closing in _FENCES:
        if blocks := [part.partition(closing)[0].strip() for part in reply.split(opening)[1:] if closing in part]:
            return blocks
    return []


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    complaints, replied, messages = 0, False, context.chat(record).messages or []

    def read_text(message: Message, role: str, tally: Tally) -> Found:
        nonlocal complaints, replied
        text = text_of(content_of(message))
        if role == "assistant":
            replied = True
            return [tool_call("bash", {"command": command}) for command in _commands(text)]
        if role == "user" and _OUTPUT.match(text):
            return [CallResult(text)]
        complaints += role == "user" and replied
        return []

    fenced = any(
        dig(message, "role") == "assistant" and _commands(text_of(content_of(message))) for message in messages
    )
    episode = conversation(record, context, read_message if context.chat(record).style or not fenced else read_text)
    episode.domain = "swe"
    if complaints:
        episode.dropped[HARNESS] += complaints
    return [episode]


def _is_mini_swe_agent(record: Any, context: Context) -> bool:
    if text_of(dig(record, "trajectory_format")).startswith("mini-swe-agent"):
        return True
    messages, style = context.chat(record)
    return not style and any(
        dig(message, "role") == "user" and _OUTPUT.match(text_of(content_of(message))) for message in messages or []
    )


FORMAT = chat_format("mini-swe-agent", _is_mini_swe_agent, _convert, "trajectory_format messages info")
