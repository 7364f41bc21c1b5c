"""The episode that an importer builds: pairing calls with results, and inferring the domain."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from nextstate.data.actions import call_action
from nextstate.data.importers.records import decoded, dig, first, parts_text, text_of

UNANSWERED = "actions with no observation"
ORPHANED = "observations with no action"
AMBIGUOUS = "actions whose observation cannot be told from another's"
HARNESS = "replies from the harness"
NO_TEXT = "actions whose screen was saved only as a picture"
NOT_SAVED = "actions whose observation was not saved"
UNREADABLE = "actions whose name, arguments or observation are not in a known field"
REPEATED = "observations that were logged twice"

_SCHEMA_KEYS = ("input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")
# What harnesses write in place of the result of a call that they did not run: Claude Code, Codex, Gemini CLI,
# Pydantic AI, the OpenAI Agents SDK and LangChain. Wording that a tool might use too is left to the format's module.
_HARNESS_REPLY = re.compile(
    r"The user doesn't want to (proceed|take this)|\[Request interrupted by user|Claude requested permissions to "
    r"|Permission for this tool use was denied|User rejected tool use$|Execution stopped by PreToolUse hook"
    r"|(<tool_use_error>)?(Sibling tool call errored|Cancelled: parallel tool call|Error: Streaming fallback - )"
    r"|\[Tool result missing due to internal error\]|PreToolUse:\S+ hook error"
    r"|Wall time: .{1,20}\naborted by user|aborted by user after |(exec command|patch) rejected by user"
    r"|\[Operation Cancelled\]|Tool execution denied by policy"
    r"|(Final result processed|Output tool not used - .*|Tool not executed - a final result was already processed)\.$"
    r"|Tool execution was not approved\.$|User rejected the tool call for `"
)


@dataclass(slots=True)
class CallResult:
    text: str
    name: str = ""
    id: str = ""
    dropped: str = ""
    """Why this is not the environment's answer, if it is not. Its call is then counted under that reason."""

    def __reduce__(self) -> tuple[Any, ...]:  # much faster to pickle than slots are
        return CallResult, (self.text, self.name, self.id, self.dropped)


@dataclass(slots=True)
class Call:
    action: str
    name: str = ""
    id: str = ""
    result: CallResult | None = None
    """Set by `pair`, unless the log stores the result inside the call."""
    dropped: str = ""
    """Why it cannot be a turn, if it cannot. It is still paired, so that its result goes to no other call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.action, self.name, self.id, self.result, self.dropped)


Item = Call | CallResult | None
"""What a log says, in its order. None ends a round: call ids may repeat, so no later result answers an earlier call."""
Step = tuple[str, str, str]
"""Action, observation and state."""


def tool_call(name: Any, arguments: Any, id: Any = None) -> Call:
    """Build a call. Arguments that are not valid JSON stay text, since that text is what the tool received."""
    if not isinstance(name, str) or not name:
        return Call(call_action("", {}), "", text_of(id), dropped=UNREADABLE)
    action = call_action(name, decoded(arguments) if arguments else {})
    return Call(action, name, id if type(id) is str else text_of(id))


def tool_result(content: Any, name: Any = None, id: Any = None) -> CallResult:
    """Build a result from text, content parts, an MCP result object or any other JSON value."""
    text = content if type(content) is str else text_of(content)
    if text[:1] in "{[" and '"image' in text and type(content) is str:  # parts that were saved as JSON text
        text = parts_text(decoded(text)) or text
    id = id if type(id) is str else text_of(id)
    return CallResult(text, text_of(name) if name else "", id, HARNESS if _HARNESS_REPLY.match(text) else "")


def qualified(namespace: str, name: str) -> str:
    """The name of a tool that OpenAI's API files under a namespace."""
    return name if namespace in ("", name) else f"{namespace.removesuffix('__')}__{name}"


def tool_schemas(declared: Any) -> list[dict[str, Any]]:
    """Extract `name`, `description` and `parameters` from any vendor's tool declarations. Bare names are skipped."""
    if not declared:
        return []
    declared = decoded(declared)
    schemas = []
    for entry in map(decoded, declared if isinstance(declared, list) else []):
        schemas += tool_schemas(first(entry, "function_declarations", "functionDeclarations"))
        if dig(entry, "type") == "namespace":
            space = text_of(entry.get("name"))
            schemas += [tool | {"name": qualified(space, tool["name"])} for tool in tool_schemas(entry.get("tools"))]
            continue
        tool = decoded(dig(entry, "function") or entry)
        if isinstance(name := first(tool, "name", "name_for_model"), str):
            schema = {
                "name": name,
                "description": first(tool, "description", "description_for_model"),
                "parameters": decoded(first(tool, "parameters", *_SCHEMA_KEYS)),
            }
            schemas.append({key: value for key, value in schema.items() if value is not None})
    return schemas


def pair(items: Sequence[Item]) -> tuple[list[Call], list[CallResult]]:
    """Give each call its result. Returns all the calls in order, and the results that were left over.

    Where every call has an id of its own, a result may come any time after its call. Otherwise calls and results are
    matched within each round, which ends at a None or at the first call after a result.
    """
    if (paired := _pair_by_unique_ids(items)) is not None:
        return paired
    calls: list[Call] = []
    results: list[CallResult] = []
    left_over: list[CallResult] = []
    for item in (*items, None):
        if isinstance(item, CallResult):
            results.append(item)
            continue
        if item is None or results:
            left_over += _pair_round(calls, results)
            calls, results = [], []
        if item and item.result is None:
            calls.append(item)
    return [item for item in items if isinstance(item, Call)], left_over


def _pair_by_unique_ids(items: Sequence[Item]) -> tuple[list[Call], list[CallResult]] | None:
    calls: dict[str | int, Call] = {}
    answers: dict[str, CallResult] = {}
    left_over = []
    for position, item in enumerate(items):
        if item is None:
            continue
        if isinstance(item, Call):
            if item.id in calls or not (item.id or item.result):
                return None
            calls[item.id or position] = item
        elif not item.id:
            return None
        elif (call := calls.get(item.id)) is None:
            left_over.append(item)
        elif (earlier := call.result or answers.get(item.id)) is None:
            answers[item.id] = item
        elif earlier.text == item.text:
            left_over.append(replace(item, dropped=REPEATED))
        else:
            return None
    for id, result in answers.items():
        calls[id].result = result
    return list(calls.values()), left_over


def _pair_round(calls: list[Call], results: list[CallResult]) -> list[CallResult]:
    """Match by id, then by tool name, then by order, and return the results that answer no call.

    Order is used only if there are as many results as calls. Otherwise the missing one is unknown, so all are dropped.
    """
    if len(calls) == 1 == len(results) and calls[0].id == results[0].id and results[0].name in ("", calls[0].name):
        calls[0].result = results[0]
        return []
    ids = {result.id for result in results if result.id} if any(call.id for call in calls) else set()
    left_over = []
    for id, (asked, answers) in _grouped(calls, results, lambda item: item.id if item.id in ids else "").items():
        names = {answer.name for answer in answers}
        # An id that belongs to one call decides, even if the log spells the tool's name in two ways.
        by_name = "" not in names and (not id or (len(asked) > 1 and not names.isdisjoint(c.name for c in asked)))
        for own, given in _grouped(asked, answers, lambda item: item.name).values() if by_name else [(asked, answers)]:
            if not own:
                left_over += given
            elif len(own) == len(given):
                for call, answer in zip(own, given, strict=True):
                    call.result = answer
            elif given:
                for call in own:
                    call.result = CallResult("", dropped=AMBIGUOUS)
    return left_over


def _grouped(
    calls: list[Call], results: list[CallResult], key: Callable[[Call | CallResult], str]
) -> dict[str, tuple[list[Call], list[CallResult]]]:
    groups: dict[str, tuple[list[Call], list[CallResult]]] = defaultdict(lambda: ([], []))
    for call in calls:
        groups[key(call)][0].append(call)
    for result in results:
        groups[key(result)][1].append(result)
    return groups


@dataclass
class LoggedEpisode:
    """What a format makes of a log. The reader redacts it, names it and turns it into a trajectory."""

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

    def add_items(self, items: Sequence[Item]) -> None:
        """Pair calls with their results, append those turns, and count the rest."""
        turns = self.paired(items)
        self.steps += [(call.action, result.text, "") for call, result in turns]
        self.called += [call.name for call, _ in turns]

    def paired(self, items: Sequence[Item]) -> list[tuple[Call, CallResult]]:
        """Like `add_items`, but return the turns for a caller that appends them itself."""
        calls, left_over = pair(items)
        for result in left_over:
            self.dropped[REPEATED if result.dropped == REPEATED else ORPHANED] += 1
        turns = []
        for call in calls:
            if call.result is None or call.result.dropped or call.dropped:
                self.dropped[call.dropped or (call.result.dropped if call.result else UNANSWERED)] += 1
            else:
                turns.append((call, call.result))
        return turns


GENERIC = "generic"

_TOOL_NAMES = {
    "swe": r"(execute_|run_)?(bash|shell|terminal|ipython)\w*|run|exec_command|read|write|(multi|notebook)?edit|glob"
    r"|local_shell|write_stdin|command_execution"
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
    domains = list(map(_tool_domain, called))
    return max(dict.fromkeys(domains), key=domains.count, default=GENERIC)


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
