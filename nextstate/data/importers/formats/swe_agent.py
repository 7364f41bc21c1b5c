"""SWE-agent's `.traj` files. Turns come from `trajectory`, since `history` also holds demonstrations."""

from typing import Any

from nextstate.data.importers.episode import HARNESS, UNANSWERED, LoggedEpisode
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import decoded, dig, first, get, kind_name, need, objects, text_of

_FORCED_EXITS = ("exit_cost", "exit_context", "exit_error", "exit_format", "exit_api", "exit_forfeit")


def _issue(record: dict[str, Any]) -> str:
    if statement := dig(decoded(record.get("replay_config")), "problem_statement", "text"):
        return text_of(statement)
    prompts = (m for m in objects(record, "history") if m.get("role") == "user" and not m.get("is_demo"))
    return text_of(next(prompts, {}).get("content"))


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    need(record, "trajectory", list)
    episode = LoggedEpisode(label=text_of(record.get("instance_id")), task=_issue(record), domain="swe")
    if history := objects(record, "history"):
        context.tally.ignored["messages of `history`, which `trajectory` repeats"] += len(history)
    for step in objects(record, "trajectory"):
        if "action" not in step and "observation" not in step:
            context.tally.drop_unknown(kind_name(step), "steps")
            continue
        action = need(step, "action", str)
        if not action.strip() or action.strip() in _FORCED_EXITS:
            episode.dropped[HARNESS] += 1
        elif step.get("observation") is None:
            episode.dropped[UNANSWERED] += 1
        else:
            episode.add(action, get(step, "observation", str))
    return [episode]


def _is_swe_agent(record: Any, context: Context) -> bool:
    steps = dig(record, "trajectory")
    has_steps = isinstance(steps, list) and (not steps or any(dig(step, "action") is not None for step in steps))
    return has_steps and first(record, "environment", "history") is not None


FORMAT = LogFormat(
    "swe-agent",
    _convert,
    is_whole=_is_swe_agent,
    needs=("trajectory",),
    fields="trajectory history environment thought",
)
