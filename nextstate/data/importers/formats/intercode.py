"""InterCode: the environment's own logs (`trajectory`), and its experiments' results (`turn_history`)."""

import re
from itertools import zip_longest
from typing import Any

from nextstate.data.importers.episode import GENERIC, HARNESS, ORPHANED, UNANSWERED, LoggedEpisode
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import BadRecord, dig, get, kind_name, objects, text_of

_REACT_ACTION = re.compile(r"\s*execute\[(.*)\]\s*", re.S)
# The experiments answer a reply that holds no code themselves.
_RETRY = re.compile(r"\s*(No \w+ code was found in your last response|Error executing query: Your last `execute`)")


def _steps(record: dict[str, Any], context: Context) -> list[tuple[Any, Any]]:
    if history := get(record, "turn_history", dict):
        actions, observations = get(history, "actions", list), get(history, "observations", list)
        # Only a reply that the model's API blocked is logged without an observation, and it ends the episode.
        if len(actions) - (actions[-1:] == ["blocked"]) != len(observations):
            raise BadRecord(f"{len(actions)} actions but {len(observations)} observations")
        return list(zip_longest(actions, observations))
    steps = []
    for step in objects(record, "trajectory"):
        if "action" in step or "observation" in step:
            steps.append((step.get("action"), step.get("observation")))
        else:
            context.tally.drop_unknown(kind_name(step), "steps")
    return steps


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    environment = text_of(record.get("environment"))
    domain = "terminal" if environment in ("ic_bash", "ic_ctf") else GENERIC
    episode = LoggedEpisode(label=environment, task=text_of(record.get("query")), domain=domain)
    for action, observation in _steps(record, context):
        if action is None or observation is None:
            episode.dropped[ORPHANED if action is None else UNANSWERED] += 1
            continue
        action, observation = text_of(action), text_of(observation)
        # `submit` runs nothing, and is logged with the observation before it.
        if action.split()[:1] == ["submit"] or _RETRY.match(observation):
            episode.dropped[HARNESS] += 1
        else:
            episode.add(found[1] if (found := _REACT_ACTION.fullmatch(action)) else action, observation)
    return [episode]


def _is_intercode(record: Any, context: Context) -> bool:
    if dig(record, "turn_history", "actions") is not None:
        return True
    return isinstance(name := dig(record, "environment"), str) and name.startswith("ic_") and "trajectory" in record


FORMAT = LogFormat(
    "intercode",
    _convert,
    is_whole=_is_intercode,
    needs=("turn_history", "environment"),
    fields="environment query turn_history trajectory",
)
