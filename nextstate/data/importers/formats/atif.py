"""The Agent Trajectory Interchange Format, which Harbor writes. A step holds its calls and their results."""

import re
from collections.abc import Iterator
from typing import Any

from nextstate.data.actions import timed_keys_action
from nextstate.data.importers.episode import (
    HARNESS,
    ORPHANED,
    UNANSWERED,
    Call,
    CallResult,
    LoggedEpisode,
    tool_call,
    tool_result,
    tool_schemas,
)
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import all_objects, decoded, dig, first, get, need, objects, text_of

_SCREEN_HEADING = re.compile(r"^(?:New Terminal Output|Current Terminal Screen):\n", re.M)
_CONFIRMATION = "\n\nAre you sure you want to mark the task as complete?"
_DONE = "mark_task_complete"


def _screen(reply: str) -> str:
    """Extract the terminal's text from between Terminus's warnings and heading, and its closing question."""
    if heading := _SCREEN_HEADING.search(reply):
        reply = reply[heading.end() :]
    return reply.partition(_CONFIRMATION)[0]


def _typed(commands: list[dict[str, Any]]) -> str:
    return timed_keys_action([(need(command, "keystrokes", str), command.get("duration", 1.0)) for command in commands])


def _add_terminus_step(episode: LoggedEpisode, step: dict[str, Any], results: list[CallResult]) -> None:
    """Add a step's keystrokes as one action, since Terminus sends them all before it reads the terminal."""
    calls = [call for call in objects(step, "tool_calls") if call.get("function_name") != _DONE]
    commands = [need(call, "arguments", dict) for call in calls]
    screens = [CallResult(_screen(result.text), id=result.id) for result in results]
    if len(results) > 1:
        ids = [text_of(call.get("tool_call_id")) for call in calls]
        episode.add_items([*(Call(_typed([keys]), id=id) for keys, id in zip(commands, ids, strict=True)), *screens])
        return
    if not results:
        if commands:
            episode.dropped[UNANSWERED] += 1
        return
    waited = False
    if not step.get("tool_calls"):  # the agent waited, or its reply was saved unparsed
        message = text_of(step.get("message"))
        reply = decoded(message[message.find("{") : message.rfind("}") + 1])
        commands = all_objects(dig(reply, "commands") or [], "`commands`")
        waited = dig(reply, "commands") == [] or (message.startswith("Analysis:") and step.get("tool_calls") is None)
    if results[0].text.startswith("Previous response had parsing errors"):
        episode.dropped[HARNESS] += 1
    elif commands or (waited and _SCREEN_HEADING.search(results[0].text)):
        episode.add(_typed(commands) if commands else timed_keys_action([("", 0.0)]), screens[0].text)
    else:
        episode.dropped[HARNESS if step.get("tool_calls") else ORPHANED] += 1


def _convert(record: Any, context: Context) -> Iterator[LoggedEpisode]:
    need(record, "steps", list)
    steps, agent = objects(record, "steps"), get(record, "agent", dict)
    episode = LoggedEpisode(
        label=text_of(first(record, "trajectory_id", "session_id")), tools=tool_schemas(agent.get("tool_definitions"))
    )
    is_terminus = text_of(agent.get("name")).startswith("terminus") or any(
        dig(step, "tool_calls", 0, "arguments", "keystrokes") is not None for step in steps
    )
    for step in steps:
        source = need(step, "source", str)
        if source not in ("system", "user", "agent"):
            context.tally.drop_unknown(source, "steps")
            continue
        if source != "agent" or not (step.get("tool_calls") or step.get("observation")):
            context.tally.ignore(source, "steps")
        if source == "user":
            episode.task = episode.task or text_of(step.get("message"))
        if source != "agent":
            continue
        if step.get("is_copied_context"):
            episode.dropped["steps copied from an earlier trajectory"] += 1
            continue
        saved = objects(get(step, "observation", dict), "results")
        results = [tool_result(r["content"], id=r.get("source_call_id")) for r in saved if r.get("content") is not None]
        if len(saved) > len(results):
            context.tally.ignored["results without content"] += len(saved) - len(results)
        if is_terminus:
            _add_terminus_step(episode, step, results)
        else:
            listed = objects(step, "tool_calls")
            calls = [tool_call(c.get("function_name"), c.get("arguments"), c.get("tool_call_id")) for c in listed]
            episode.add_items([*calls, *results])
    if is_terminus:
        task, _, state = episode.task.partition("\n\nCurrent terminal state:\n")
        episode.domain, episode.initial_state = "terminal", _screen(state).strip("\n")
        episode.task = task.split("Task Description:\n", 1)[-1]
    yield episode
    for subagent in objects(record, "subagent_trajectories"):
        yield from _convert(subagent, context)


def _is_atif(record: Any, context: Context) -> bool:
    return text_of(dig(record, "schema_version")).startswith("ATIF")


FORMAT = LogFormat(
    "atif",
    _convert,
    is_whole=_is_atif,
    needs=("schema_version",),
    fields="schema_version steps source observation source_call_id",
)
