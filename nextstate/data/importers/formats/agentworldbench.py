"""AgentWorldBench rows. Several rows are prefixes of one trajectory, so only the longest is kept."""

import re
from typing import Any

from nextstate.data.importers.episode import LoggedEpisode, Step
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import BadRecord, dig, get, kind_name, need, text_of


def _step(prompt: Any, response: Any) -> Step:
    if not isinstance(prompt, str) or not isinstance(response, str):
        raise BadRecord("`prompt` and `response` must be lists of text")
    before, found, action = prompt.rpartition("\n**Action:**\n```")
    if found and "\n```" in action:
        action = action.partition("\n")[2].rpartition("\n```")[0]
    else:
        before, found, action = prompt.partition("**Action:**")
        action = action.strip()
    if not found:
        raise BadRecord("a prompt has no **Action:**")
    state = before.partition("**Current State:**")[2].strip("\n")
    observation = re.sub(r"\A\s*\*\*Environment Observation:\*\*[ \n]?", "", response)
    return action, observation, state


def _pieces(row: Any, context: Context) -> list[tuple[str, LoggedEpisode]]:
    if isinstance(row, dict) and "prompt" not in row and "response" not in row:
        context.tally.drop_unknown(kind_name(row), "records")
        return []
    prompts, responses = need(row, "prompt", list), need(row, "response", list)
    if len(prompts) != len(responses):
        raise BadRecord(f"{len(prompts)} prompts but {len(responses)} responses")
    domain = need(row, "task", str).rpartition("/")[2]
    episode = LoggedEpisode(label=text_of(row.get("id")), domain=domain, action_space=get(row, "system_str", str))
    for step in map(_step, prompts, responses):
        episode.add(*step)
    return [(f"{domain}/{episode.label}", episode)]


def _convert(rows: Any, context: Context) -> list[LoggedEpisode]:
    kept: list[LoggedEpisode] = []
    for row in sorted(rows, key=lambda row: -len(row.steps)):
        # Ids repeat between trajectories, so only the turns can tell that a row is a prefix of another.
        if longer := next((other for other in kept if other.steps[: len(row.steps)] == row.steps), None):
            longer.dropped["rows that a longer row contains"] += 1
        else:
            kept.append(row)
    return kept


def _is_row(record: Any, context: Context) -> bool:
    return dig(record, "system_str") is not None and "prompt" in record and "response" in record


FORMAT = LogFormat(
    "agentworldbench",
    _convert,
    is_piece=_is_row,
    pieces=_pieces,
    survives_gaps=True,
    fields="system_str prompt response",
)
