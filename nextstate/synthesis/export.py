"""Export trajectories as chat data for training an agent, with actions as the assistant's messages.

Only what the agent saw is written: no simulation instruction, hidden state or world-model reasoning.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nextstate.atomic import atomic_path, check_not_an_input
from nextstate.data.actions import ActionError, ToolCall, parse_tool_call
from nextstate.data.trajectory import Trajectory, Turn, open_bytes, read_trajectories
from nextstate.envs.agent import GIVEN, NO_OUTPUT, opening_for_agent, prompt
from nextstate.errors import UserError
from nextstate.progress import notice, progress

Message = dict[str, Any]
NO_TASK = "Explore the environment."
ACT = "act"


class NotExportable(Exception):
    """A trajectory cannot be exported. The message is the reason."""


def to_chat(trajectory: Trajectory, as_tool: bool = False) -> dict[str, Any]:
    """One row in OpenAI's chat format. `as_tool` offers a domain that has no tools as the single tool `act`."""
    turns = [turn for turn in trajectory.turns if GIVEN not in turn.tags]
    if not turns:
        raise NotExportable("no action")
    calls, tools = _calls(trajectory, turns), trajectory.tools
    if not calls and as_tool:
        calls = [ToolCall(name=ACT, arguments={"action": turn.action}) for turn in turns]
        parameters = {"type": "object", "properties": {"action": {"type": "string"}}, "required": ["action"]}
        description = f"Take one action. {trajectory.action_space}".strip()
        tools = [{"name": ACT, "description": description, "parameters": parameters}]
    opening, task = opening_for_agent(trajectory), trajectory.task or NO_TASK
    answer = str(trajectory.meta.get("answer", ""))
    if calls:
        opening, messages = replace(opening, action_space="", tools=[]), _with_calls(task, turns, calls, answer)
    else:
        messages = _with_text(task, turns, answer)
    system = {"role": "system", "content": prompt("environment", domain=trajectory.domain, opening=opening)}
    row = {"id": trajectory.id, "simulated": trajectory.simulated, "messages": [system, *messages]}
    return row | ({"tools": [{"type": "function", "function": tool} for tool in tools]} if tools else {})


def _calls(trajectory: Trajectory, turns: list[Turn]) -> list[ToolCall]:
    """Parse the actions as tool calls, or return [] if they are not. Many logs have calls but declare no tools."""
    try:
        calls = [parse_tool_call(turn.action) for turn in turns]
    except ActionError:
        if trajectory.tools:
            raise NotExportable("an action that is no valid tool call") from None
        return []
    # An object such as {"name": "Ada", "op": "add"} only looks like a call, and would lose its other keys.
    whole = all(json.loads(turn.action).keys() <= ToolCall.model_fields.keys() for turn in turns)
    return calls if trajectory.tools or whole else []


def _with_calls(task: str, turns: list[Turn], calls: list[ToolCall], answer: str) -> list[Message]:
    messages: list[Message] = [{"role": "user", "content": task}]
    for number, (turn, call) in enumerate(zip(turns, calls, strict=True)):
        id = f"call{number:05}"  # Mistral's template wants nine letters and digits
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        messages += [{"role": "user", "content": turn.state}] if turn.state else []
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [{"id": id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": id, "content": turn.observation},
        ]
    return messages + ([{"role": "assistant", "content": answer}] if answer else [])


def _with_text(task: str, turns: list[Turn], answer: str) -> list[Message]:
    """Write fenced actions, as `record --agent` expects them, so that a model tuned on these can be that agent."""
    messages: list[Message] = [{"role": "user", "content": prompt("act", task=task)}]
    for turn in turns:
        messages[-1]["content"] += f"\n\n{turn.state}" if turn.state else ""
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", turn.action)), default=0))
        messages += [
            {"role": "assistant", "content": f"{fence}\n{turn.action}\n{fence}"},
            {"role": "user", "content": turn.observation or NO_OUTPUT},
        ]
    return messages + ([{"role": "assistant", "content": f"DONE\n{answer}"}] if answer else [])


def write_chats(trajectories: Iterable[Trajectory], out: Path, as_tool: bool = False) -> Counter[str]:
    """Write JSON Lines atomically, and count what was written and left out."""
    counts = Counter(written=0)
    with atomic_path(out) as scratch, open_bytes(scratch, "wb") as file, progress("export") as advance:
        for trajectory in trajectories:
            try:
                file.write(json.dumps(to_chat(trajectory, as_tool), ensure_ascii=False).encode() + b"\n")
            except NotExportable as reason:
                counts[f"left out for {reason}"] += 1
            else:
                counts.update({"written": 1, "simulated": trajectory.simulated, "without a task": not trajectory.task})
            advance()
        if not counts["written"]:
            raise UserError(f"nothing to export{''.join(f'; {n:,} {what}' for what, n in (+counts).items())}")
    return +counts


def export_chats(files: list[Path], out: Path, as_tool: bool) -> None:
    check_not_an_input(out, files)
    counts = write_chats((trajectory for file in files for trajectory in read_trajectories(file)), out, as_tool)
    notice(f"{out}: " + ", ".join(f"{count:,} {what}" for what, count in counts.items()))
