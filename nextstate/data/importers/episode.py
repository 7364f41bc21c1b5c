"""The episode that an importer builds: pairing calls with results, and inferring the domain."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from nextstate.data.actions import call_action
from nextstate.data.importers.records import BadRecord, decoded, dig, first, text_of

UNANSWERED = "actions with no observation"
ORPHANED = "observations with no action"
AMBIGUOUS = "actions whose observation cannot be told from another's"
HARNESS = "replies from the harness"
NO_TEXT = "actions whose screen was saved only as a picture"


@dataclass(slots=True)
class Call:
    action: str
    name: str = ""
    id: str = ""


@dataclass(slots=True)
class CallResult:
    text: str
    name: str = ""
    id: str = ""


Step = tuple[str, str, str]
"""Action, observation and state."""


def tool_call(name: Any, arguments: Any, id: Any = None) -> Call:
    """Build a call. Arguments that are not valid JSON stay text, since that text is what the tool received."""
    if not isinstance(name, str) or not name:
        raise BadRecord("a tool call has no name")
    arguments = decoded(arguments) if arguments else {}
    return Call(call_action(name, arguments), name, text_of(id))


def tool_result(content: Any, name: Any = None, id: Any = None) -> CallResult:
    return CallResult(text_of(content), text_of(name) if name else "", text_of(id))


def tool_schemas(declared: Any) -> list[dict[str, Any]]:
    """Extract `name`, `description` and `parameters` from any vendor's tool declarations. Bare names are skipped."""
    if not declared:
        return []
    declared = decoded(declared)
    schemas = []
    for entry in map(decoded, declared if isinstance(declared, list) else []):
        schemas += tool_schemas(first(entry, "function_declarations", "functionDeclarations"))
        tool = decoded(dig(entry, "function") or entry)
        if isinstance(name := first(tool, "name", "name_for_model"), str):
            schema = {
                "name": name,
                "description": first(tool, "description", "description_for_model"),
                "parameters": decoded(first(tool, "parameters", "input_schema", "inputSchema")),
            }
            schemas.append({key: value for key, value in schema.items() if value is not None})
    return schemas


def match(calls: list[Call], results: list[CallResult], dropped: Counter[str]) -> list[tuple[Call, CallResult]]:
    """Pair one round of calls and results: by id, else by tool name, else by order.

    Order is used only if there are as many results as calls. Otherwise the missing one is unknown, so all are dropped.
    """
    if not results:
        if calls:
            dropped[UNANSWERED] += len(calls)
        return []
    if len(calls) == 1 == len(results) and calls[0].id == results[0].id and results[0].name in ("", calls[0].name):
        return [(calls[0], results[0])]
    ids = {result.id for result in results if result.id} if any(call.id for call in calls) else set()
    by_name = all(result.name for result in results if result.id not in ids)
    groups: dict[tuple[str, str], tuple[list[int], list[CallResult]]] = defaultdict(lambda: ([], []))

    def group(item: Call | CallResult) -> tuple[list[int], list[CallResult]]:
        return groups[(item.id, "") if item.id in ids else ("", item.name if by_name else "")]

    for index, call in enumerate(calls):
        group(call)[0].append(index)
    for result in results:
        group(result)[1].append(result)
    paired: dict[int, CallResult] = {}
    for indices, answers in groups.values():
        if len(indices) == len(answers):
            paired.update(zip(indices, answers, strict=True))
        elif not indices:
            dropped[ORPHANED] += len(answers)
        else:
            dropped[AMBIGUOUS if answers else UNANSWERED] += len(indices)
    return [(calls[index], paired[index]) for index in sorted(paired)]


@dataclass
class LoggedEpisode:
    label: str = ""
    """The log's own name for the episode, if it has one."""
    task: str = ""
    domain: str = ""
    """Left empty, it is inferred from the tools that were called."""
    initial_state: str = ""
    action_space: str = ""
    simulated: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    called: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    def add(self, action: str, observation: str, state: str = "") -> None:
        """Append a turn. `state`, what the agent saw before acting, is kept if it differs from the last observation."""
        if not self.steps:
            self.initial_state = state or self.initial_state
        seen = self.steps[-1][1] if self.steps else self.initial_state
        self.steps.append((action, observation, "" if state == seen else state))

    def add_round(self, calls: list[Call], results: list[CallResult]) -> None:
        for call, result in match(calls, results, self.dropped):
            self.steps.append((call.action, result.text, ""))
            self.called.append(call.name)


GENERIC = "generic"

_TOOL_NAMES = {
    "swe": r"(execute_|run_)?(bash|shell|terminal|ipython)\w*|run|exec_command|read|write|(multi|notebook)?edit|glob"
    r"|grep|ls|str_replace\w*|apply_patch|file_editor|(find|search|edit|view)_file|search_dir|open|create|submit",
    "search": r"(web_?|google_?|bing_?)?search|visit|web_?(extractor|fetch)|dict_memory",
    "web": r"(\w*__)?browser?(_\w+)?|click|fill|goto|go_back|go_forward|hover|select_option|new_tab|tab_focus",
    "android": r"tap|swipe|long_press|open_app|input_text|navigate_(back|home)|mobile_use",
    "os": r"computer(_use)?|(left|right|double)_click|hotkey",
}
_ACTIONS = {
    "terminal": r"\[\s*\{\s*\"keystrokes\"|(\$ |sudo )?(\.{0,2}/\w|(ls|cd|cat|echo|find|grep|rm|cp|mv|mkdir|pwd|wc|head"
    r"|tail|sed|awk|tar|du|df|diff|ln|chmod|chown|sort|ps|git|python3?|pip3?|make|curl|export|printf|date|whoami"
    r"|uname|which|kill|docker|kubectl|npm|apt|apt-get|touch)(\s|$))",
    "os": r"(import )?pyautogui",
    "web": r"(click|fill|goto|hover|select_option|go_back|type)(\(| \[)",
    "android": r"(tap|swipe|long_press|long_touch|set_text|input_text|open_app)\b|(touch|scroll) <\w+ id=|adb ",
}
_OBSERVATIONS = {"android": r"android\.(widget|view)\.", "web": r"RootWebArea"}


@lru_cache(maxsize=4096)
def _tool_domain(name: str) -> str:
    return next((domain for domain, names in _TOOL_NAMES.items() if re.fullmatch(names, name, re.I)), "mcp")


def domain_of_tools(called: list[str]) -> str:
    """The domain of most calls. Tools that belong to no other domain are `mcp`."""
    return Counter(map(_tool_domain, called)).most_common(1)[0][0] if called else GENERIC


def _turn_domain(action: str, observation: str) -> str:
    if action.startswith("{") and isinstance(name := dig(decoded(action), "name"), str):
        return _tool_domain(name)
    for domain, pattern in _OBSERVATIONS.items():
        if re.search(pattern, observation[:2000]):
            return domain
    # Android first: its `touch <button id=1>` would pass for a shell command.
    matches = (domain for domain in reversed(_ACTIONS) if re.match(_ACTIONS[domain], action.lstrip()))
    return next(matches, GENERIC)


def domain_of_turns(turns: Iterable[tuple[str, str]]) -> str:
    """The domain that at least half of the turns look like, or the generic one."""
    votes = Counter(_turn_domain(action, observation) for action, observation in turns)
    known = (domain for domain, count in votes.most_common() if domain != GENERIC and 2 * count >= votes.total())
    return next(known, GENERIC)
