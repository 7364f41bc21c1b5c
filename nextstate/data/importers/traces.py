"""What the tracing formats share: one span type, and the rule that makes an episode of a trace's spans.

A trace tells of a call in two places. The tool's span has its own view: arguments as a Python repr, a result in the
framework's wrapper. The next model call's messages have the text that the agent really saw, but miss the last call
and are not always captured. So turns come from the messages, and tool spans fill in what those lack.
"""

import ast
import re
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any

from nextstate.data.actions import parse_json
from nextstate.data.importers.episode import (
    ORPHANED,
    REPEATED,
    UNANSWERED,
    Call,
    CallResult,
    Item,
    LoggedEpisode,
    pair,
    tool_call,
    tool_result,
    tool_schemas,
)
from nextstate.data.importers.format import Context
from nextstate.data.importers.messages import find_messages, read_messages, read_tool_message, role_of, unwrapped
from nextstate.data.importers.records import BadRecord, decoded, dig, text_of, to_json
from nextstate.data.importers.tally import Tally

_MAX_REPR = 1 << 20
_TOOL_MESSAGE_REPR = re.compile(r"content=(.*) name='[^']*'(?: id='[^']*')? tool_call_id='([^']*)'", re.S)


@dataclass
class Span:
    """One operation of a trace. Records with the same id are merged, so each may hold only some of the fields."""

    id: str
    parent: str = ""
    episode: str = ""
    start: int = 0
    end: int = 0
    is_tool: bool = False
    name: str = ""
    call_id: str = ""
    arguments: Any = None
    result: CallResult | None = None
    result_is_exact: bool = False
    """Whether the log promises that `result` is the tool's own, and not a traced function's return value."""
    sent: list[Item] = field(default_factory=list)
    """The calls and results in the messages that it was given."""
    returned: list[Item] = field(default_factory=list)
    task: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:  # the spool pickles every span, and this is smaller and faster
        return Span, tuple(vars(self).values())

    def read_messages(self, sent: Any, returned: Any, tally: Tally) -> None:
        """Read whatever messages the input and the output of a model, agent or chain hold."""
        try:
            messages = _messages_in(sent)
            self.sent, spoken = read_messages(messages, tally)
            self.returned, more = read_messages(_messages_in(returned), tally)
        except BadRecord:
            tally.dropped["message histories that could not be read"] += 1
            return
        self.task = self.task or next(iter(spoken + more), "")
        listed = [message["content"] for message in messages if dig(message, "content", "type") == "function"]
        self.tools = self.tools or tool_schemas(dig(decoded(sent), "tools") or listed)

    def read_result(self, output: Any) -> None:
        """Set a tool span's result, without LangChain's `ToolMessage` around it."""
        if output is None:
            return
        if isinstance(output, str) and "tool_call_id" not in output:
            self.result = tool_result(output)
            return
        value = decoded(output)
        message = unwrapped(dig(value, "update", "messages", -1) or value)
        if type(message) is dict and "tool_call_id" in message and role_of(message) == "tool":
            self.result = read_tool_message(message)
        elif isinstance(value, str) and (found := _TOOL_MESSAGE_REPR.match(value)):
            self.result = tool_result(python_literal(found[1]), id=found[2])
        else:
            self.result = tool_result(output)


def instant(value: Any) -> int:
    """A time as a number that sorts, or 0. Numbers keep their unit, and a date becomes nanoseconds."""
    if type(value) is str and value.isdecimal() and len(value) < 30:
        return int(value)
    with suppress(ValueError, OverflowError, TypeError):
        if isinstance(value, list):  # JavaScript's [seconds, nanoseconds]
            return int(value[0]) * 10**9 + int(value[-1]) if value else 0
        if isinstance(value, float):
            return int(value * 1e9 if value < 1e11 else value)
        if not isinstance(value, str):
            return int(value)
        moment = datetime.fromisoformat(value)
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 10**6) * 1000
    return 0


def python_literal(text: str) -> Any:
    """The JSON value that a Python repr spells, or the text itself. Nothing is executed."""
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about invalid escapes
        if len(text) <= _MAX_REPR:
            return decoded(to_json([ast.literal_eval(text)]))[0]
    return text


def _messages_in(value: Any) -> list[Any]:
    if not (value := decoded(value)):
        return []
    if isinstance(dig(value, "messages", 0), list):  # a LangChain model takes a batch
        value = value["messages"][0]
    generations = dig(value, "generations", 0) or dig(value, "choices", 0)
    candidates = (
        value,
        dig(value, "update") or dig(value, "output", "update"),
        generations if isinstance(generations, list) else [generations],
        [dig(value, "candidates", 0, "content") or value],
    )
    return next((messages for messages in map(find_messages, candidates) if messages), [])


def _arguments(value: Any) -> Any:
    value = decoded(value)
    if isinstance(value, str) and value.startswith("{"):
        value = python_literal(value)
    # Tracing decorators log a Python function's `args` and `kwargs`.
    return value["kwargs"] if dig(value, "args") == [] and type(value.get("kwargs")) is dict else value


def _merged(records: list[Span], tally: Tally) -> list[Span]:
    spans: dict[str | int, Span] = {}
    for index, record in enumerate(records):
        if (span := spans.setdefault(record.id or index, record)) is not record:
            tally.ignored["further records of a span"] += 1
            for each in fields(Span):
                if (value := getattr(record, each.name)) or getattr(span, each.name) is None:
                    setattr(span, each.name, value)
    return sorted(spans.values(), key=lambda span: span.start)


def _told(spans: list[Span], episode: LoggedEpisode, tally: Tally) -> list[Call]:
    """The calls in all the spans' messages, each once: first those with a result, in order, and then the others."""
    histories = [(span.start, False, span.sent) for span in spans if span.sent]
    histories += [(max(span.start, span.end), True, span.returned) for span in spans if span.returned]
    answered: list[Call] = []
    waiting: dict[Hashable, Call] = {}
    seen: Counter[Hashable] = Counter()
    orphans: set[tuple[str, str]] = set()
    for number, (_, is_output, items) in enumerate(sorted(histories, key=lambda history: history[0])):
        calls, left_over = pair(items)
        for result in left_over:  # with a conversation kept by the server, a request holds only the new results
            if asked := waiting.get(result.id):
                calls.append(replace(asked, result=result))
            elif result.dropped != REPEATED:
                orphans.add((result.id, result.text))
        occurrences: Counter[Hashable] = Counter()
        for index, call in enumerate(calls):
            if call.result is None:
                key = call.id or ((number, index) if is_output else call.action)
                if waiting.setdefault(key, call) is not call:
                    tally.ignored["calls that another span repeats"] += 1
                continue
            # By id too, because a harness may shorten an old result.
            keys = [(call.action, "", call.result.text)] + [(call.action, call.id)] * bool(call.id)
            occurrences.update(keys)
            if all(occurrences[key] > seen[key] for key in keys):
                answered.append(call)
            else:
                tally.ignored["calls that another span repeats"] += 1
        seen |= occurrences
    ids, texts = {call.id for call in answered if call.id}, {call.result.text for call in answered if call.result}
    if lost := sum(id not in ids and text not in texts for id, text in orphans):
        episode.dropped[ORPHANED] += lost
    # A call without an id is the same as an answered one that has its action.
    unclaimed = Counter(call.action for call in answered if call.id not in waiting)
    unanswered = []
    for call in waiting.values():
        if call.id in ids or unclaimed[call.action] > 0:
            unclaimed[call.action] -= call.id not in ids
            tally.ignored["calls that another span repeats"] += 1
        else:
            unanswered.append(call)
    return answered + unanswered


def _executions(spans: list[Span], tally: Tally) -> list[Span]:
    """The tool spans, one a call: a client and its server may both record it."""
    names = {span.id: span.name for span in spans if span.is_tool and span.id}
    executions: list[Span] = []
    asked: list[Call] = []
    for span in spans:
        if not span.is_tool:
            tally.ignored["spans of models, agents and other steps"] += 1
            asked = [item for item in span.returned if isinstance(item, Call)] or asked
        elif names.get(span.parent) == span.name:
            tally.ignored["tool spans inside another for the same call"] += 1
        else:
            span.call_id = span.call_id or (span.result.id if span.result else "")
            span.arguments = _arguments(span.arguments)
            # A span may leave its arguments to the model call that asked for it.
            fitting = [call for call in asked if span.name in ("", call.name)]
            if span.arguments is None and not span.call_id and len(fitting) == 1:
                span.name, span.arguments = fitting[0].name, parse_json(fitting[0].action)["arguments"]
                asked = [call for call in asked if call is not fitting[0]]
            executions.append(span)
    return executions


def _own_call(span: Span) -> Call | None:
    return tool_call(span.name, span.arguments, span.call_id) if span.name and span.arguments is not None else None


def _sole_argument(call: Call) -> str:
    """The value of a call's only argument, which is all that OpenInference keeps of it."""
    arguments = dig(parse_json(call.action), "arguments")
    return text_of(next(iter(arguments.values())) if type(arguments) is dict and len(arguments) == 1 else arguments)


def _match(executions: list[Span], told: list[Call]) -> dict[int, int]:
    """For each tool span, the index of the call that it carried out. Stronger evidence is tried first."""

    def text(call: Call) -> str | None:
        return call.result.text if call.result else None

    own = [_own_call(span) or Call("", span.name, span.call_id) for span in executions]
    for call, span in zip(own, executions, strict=True):
        call.result = span.result
    both_have_ids = all(call.id for call in own + told)
    evidence: list[Callable[[Call], Hashable]] = [
        lambda call: call.id and (call.id, call.action),
        lambda call: call.id,
        lambda call: call.action and (call.action, text(call)),
        lambda call: call.action,
        lambda call: call.action and (call.name, _sole_argument(call)),
        lambda call: text(call),
        # A name alone proves too little to give a call a result, but it stops a turn from being kept twice.
        lambda call: call.result and not both_have_ids and call.name,
    ]
    matched: dict[int, int] = {}
    for key_of in evidence:
        taken, free = set(matched.values()), defaultdict[Hashable, deque[int]](deque)
        for index, call in enumerate(told):
            if index not in taken and (key := key_of(call)):
                free[key].append(index)
        for number, call in enumerate(own):
            if number not in matched and (candidates := free.get(key_of(call))):
                matched[number] = candidates.popleft()
    return matched


def convert_spans(records: list[Span], context: Context) -> list[LoggedEpisode]:
    """The episode of one trace or conversation."""
    spans = _merged(records, context.tally)
    episode = LoggedEpisode(label=spans[0].episode, task=next((span.task for span in spans if span.task), ""))
    episode.tools = list({tool["name"]: tool for span in spans for tool in span.tools}.values())
    executions, told = _executions(spans, context.tally), _told(spans, episode, context.tally)
    matched = _match(executions, told) if told and executions else {}
    timed: list[tuple[int, Call]] = []
    starts, start = {index: executions[number].start for number, index in matched.items()}, 0
    for index, call in enumerate(told):
        timed.append((start := starts.get(index, start), call))
    for number, span in enumerate(executions):
        if number in matched:
            if (call := told[matched[number]]).result:
                context.tally.ignored["tool spans that a model's messages repeat"] += 1
            call.result = (span.result if span.result_is_exact else None) or call.result or span.result
        elif own := _own_call(span):
            own.result = span.result
            timed.append((span.start, own))
        else:
            episode.dropped[UNANSWERED if span.result is None else ORPHANED] += 1
    episode.add_items([call for _, call in sorted(timed, key=lambda entry: entry[0])])
    return [episode]
