"""Whether an observation reports a failure. Logs keep only the text of a reply, so the text has to tell.

The evidence is read in this order:

1. An exit code that the harness put around a command's output. It decides, whatever the output says.
2. A failure flag: MCP's `isError`, or a JSON reply's `error`, `success: false` or error status. Many servers leave the
   flag off when they fail, so the text inside a reply without it is read too.
3. The wording: a message that opens with "Error" or the like, an exception, or a Unix program's diagnostic.

The wording is English. A command that fails silently and has no exit code counts as a success.
"""

import errno
import re
from dataclasses import dataclass
from typing import Any

from nextstate.data.actions import parse_json

_EDGE = 2000
"""Wording is read in this many characters at each end of a text, where programs put their complaints."""
_CODE = r"(?:exit|return)(?:ed with(?: exit)?)?[ _]?(?:code|status)[:=]? ?(-?\d{1,9})\b"
_CODE_FIRST = re.compile(
    r"\s*(?:<exception>.*?</exception>\s*)?<returncode>(-?\d{1,9})</returncode>"
    rf"|\s*\[?(?:(?:command|process) )?{_CODE}",
    re.IGNORECASE | re.DOTALL,
)
_CODE_LAST = re.compile(
    rf"[\[(]?(?:(?:the )?(?:command|process) (?:(?:finished|completed|failed) with )?)?{_CODE}[.\])]*",
    re.IGNORECASE,
)
_CODE_KEYS = ("returncode", "return_code", "exit_code", "exitCode", "exit_status")
_FAILED_STATUS = {"error", "failed", "failure", "fail"}
_MESSAGE_KEYS = {"message", "msg", "detail", "title", "reason", "error"}
_TEXT_KEYS = ("content", "text", "result", "output", "response", "message", "detail")
# How Python prints the MCP SDK's result, which is what many agents log.
_PRINTED_RESULT = re.compile(
    r"""(?:CallToolResult\()?(?:_?meta=\S+ )?content=\[(?:TextContent\(type='text', text=(['"]))?"""
)
_PRINTED_FLAG = re.compile(r"\bis_?error=(True|False)\b", re.IGNORECASE)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}

_OPENING = re.compile(
    r"[^\w#]{0,4}(?:(?:mcp|tool|tool_use|api|http|input validation|validation|internal|internal server)[ _])?"
    r"(?:error\b(?![-./,]\w)|exception[:>]|fatal[: ]|something went wrong|an? (?:\w+ )?error (?:has )?occurred"
    r"|(?:failed|unable) to |failed[:.!]|could(?: not|n't) |can(?:not|'t) |invalid [\w'\"]|no such |missing required"
    r"|unknown (?:tool|command|function|method|option|action)|(?:permission|access) denied|success: false"
    r"|unauthori[sz]ed\W*$|forbidden\W*$|(?:\w+ ){1,3}(?:failed|timed out)(?:[:.!]|$| with | after )"
    r"|[45]\d\d:? (?:bad|unauth|forbidden|not |too many|internal|service|gateway|client error|server error)"
    r"|your .{0,40}syntax error)",
    re.IGNORECASE,
)
_SHORT_REFUSAL = re.compile(
    r"[^\n{}<>|]{0,160}\b(?:not found|does not exist|already exists|is invalid|not allowed|limit exceeded)"
    r"(?:[.!]?|[:.] [^\n]{0,160})",
    re.IGNORECASE,
)
_EXCEPTION = re.compile(
    r"(?:Uncaught )?(?:[\w.]*(?:Error|Exception)|ERROR|E|panic)(?::\s|$)|FAILED \(|=+ .*\d failed"
    rf"|(?:{'|'.join(errno.errorcode.values())}): "
)
_DIAGNOSTIC = re.compile(
    # What the C library and the shells say, after the name of whatever went wrong.
    r"^[^\n]{0,400}(?:: | \()(?:No such (?:file|process|device)|Permission denied|(?:Is|Not) a directory|File exists"
    r"|Operation not (?:permitted|supported)|Directory not empty|Invalid argument|Read-only file system|No space left"
    r"|Connection refused|Too many levels|File name too long|Argument list too long|command not found|not found$"
    r"|No module named|[Ss]yntax error|unexpected EOF|bad substitution|ambiguous redirect|unbound variable)"
    # A program's name, and then its complaint.
    r"|^(?:[\w.]*/)*[a-z][\w+-]*: (?:[^\n:]{1,80}: ){0,3}(?i:cannot|can't|couldn't|could not|unable to|failed to"
    r"|invalid|illegal|unrecognized|unknown \w|missing \w|extra operand|unexpected|unterminated|unmatched|error\b"
    r"|fatal|bad \w|no such|too (?:many|few)|refusing|[^\n:]{0,80}(?:not a directory|must precede|failed\b))"
    r"|^[a-z]+: (?:line \d+: |[^\n]{0,400} (?:are the same file|omitting directory))"
    r"|^(?:error|fatal): |^[\w./-]+:\d+(?::\d+)?: (?:fatal )?error: |^Try '[^\n]{1,40} --help'|^Segmentation fault"
    r"|^Traceback \(most recent call last\):",
    re.MULTILINE,
)


@dataclass(frozen=True)
class ReportedStatus:
    failed: bool
    flagged: bool | None = None
    """What an exit code or a flag says, apart from the wording. None if the observation has neither."""


def is_failure(observation: str) -> bool:
    """Whether the action failed, going by its observation."""
    return outcome_of(observation).failed


def misreports_outcome(truth: str, prediction: str) -> bool:
    """Whether a prediction gets success or failure wrong. Clients go by the flag, so one that is off is wrong too."""
    real, guess = outcome_of(truth), outcome_of(prediction)
    return real.failed != guess.failed or (real.flagged is True and guess.flagged is False)


def outcome_of(observation: str, depth: int = 4) -> ReportedStatus:
    """`depth` is how many envelopes may be opened: a proxy wraps a server's reply, which wraps a tool's."""
    text = observation.strip()
    if (code := _exit_code(text)) is not None:
        return ReportedStatus(code != 0, code != 0)
    if depth and (printed := _PRINTED_RESULT.match(text)):
        flags = _PRINTED_FLAG.findall(text[-_EDGE:])
        inner = _printed_string(text[printed.end() :], printed[1]) if printed[1] else ""
        return _wrapped(flags[-1].lower() == "true" if flags else None, inner, depth)
    if depth and (reply := parse_json(text)) is not None:
        return _of_json(reply, depth)
    return ReportedStatus(_worded_as_failure(text))


def _exit_code(text: str) -> int | None:
    found = _CODE_FIRST.match(text[: 2 * _EDGE]) or _CODE_LAST.fullmatch(text[-_EDGE:].rpartition("\n")[2])
    return int(found[found.lastindex or 0]) if found else None


def _printed_string(text: str, quote: str) -> str:
    """The Python string literal that `text` continues, which a log may have cut short."""
    literal = re.match(rf"(?:[^\\{quote}]++|\\.)*+", text)
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), literal[0] if literal else "")


def _wrapped(flag: bool | None, text: str, depth: int) -> ReportedStatus:
    if flag:
        return ReportedStatus(True, True)
    inner = outcome_of(text, depth - 1)
    return ReportedStatus(inner.failed, flag if inner.flagged is None else inner.flagged)


def _of_json(reply: dict[str, Any] | list[Any], depth: int) -> ReportedStatus:
    """Only the top level counts: a list of jobs, one of which failed, is the result of a successful call."""
    if isinstance(reply, list):
        return _wrapped(None, _text_of(reply), depth)
    for key in _CODE_KEYS:
        if type(code := reply.get(key)) is int:
            return ReportedStatus(code != 0, code != 0)
    statuses = [str(reply.get(key)).lower() for key in ("status", "status_code", "statusCode", "code")]
    bad_status = any(status in _FAILED_STATUS or re.fullmatch(r"[45]\d\d", status) for status in statuses)
    flags = [reply[key] for key in ("isError", "is_error") if isinstance(reply.get(key), bool)]
    flags += [not reply[key] for key in ("success", "ok") if isinstance(reply.get(key), bool)]
    # A record that was looked up may have a failed status, and an error, of its own.
    if "id" not in reply or "jsonrpc" in reply:
        if reply.get("error") or reply.get("Error") or (reply.get("errors") and not reply.get("data")):
            return ReportedStatus(True, any(flags) if flags else True)
        if bad_status and (len(reply) == 1 or _MESSAGE_KEYS & reply.keys()):
            return ReportedStatus(True, True)
    text = next((_text_of(reply[key]) for key in _TEXT_KEYS if reply.get(key)), "") if flags or len(reply) <= 3 else ""
    return _wrapped(any(flags) if flags else None, text, depth)


def _text_of(content: Any) -> str:
    """A string, or the first of a list of MCP text blocks."""
    if isinstance(content, list) and content and isinstance(content[0], dict) and content[0].get("type") == "text":
        content = content[0].get("text")
    return content if isinstance(content, str) else ""


def _worded_as_failure(text: str) -> bool:
    head, tail = text[:_EDGE], text[max(0, len(text) - _EDGE) :]
    first, last = head.splitlines()[:2], tail.splitlines()[-3:]
    # On a terminal's screen the first line is the echo, and the last is the prompt.
    return bool(
        (first and _OPENING.match(first[0]))
        or _SHORT_REFUSAL.fullmatch(head)
        or any(_EXCEPTION.match(line) for line in first + last)
        or _DIAGNOSTIC.search(head)
        or (len(text) > _EDGE and _DIAGNOSTIC.search(tail))
    )
