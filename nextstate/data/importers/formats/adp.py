"""The Agent Data Protocol's standard form: one list of actions and observations, paired by order."""

from collections import Counter
from typing import Any

from nextstate.data.importers.episode import (
    NO_TEXT,
    ORPHANED,
    Call,
    CallResult,
    LoggedEpisode,
    domain_of_tools,
    tool_call,
)
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import decoded, dig, get, need, objects, text_of, to_json

Item = dict[str, Any]
_SCREENS = ("web_observation", "image_observation")


def _is_quoted(value: Any) -> bool:
    return isinstance(value, str) and len(value) > 1 and value[0] == value[-1] == '"'


def _unquoted(value: Any) -> Any:
    if not _is_quoted(value):
        return value
    parsed = decoded(f"[{value}]")
    return parsed[0] if isinstance(parsed, list) and len(parsed) == 1 else value[1:-1]


def _quotes_twice(items: list[Item]) -> bool:
    """Whether this data set stores arguments as source code, with quotes that are not part of the value."""
    votes = Counter(
        _is_quoted(value) for item in items for value in get(item, "kwargs", dict).values() if isinstance(value, str)
    )
    return votes[True] >= votes[False]


def _screen(item: Item) -> str:
    if item["class_"] == "web_observation":
        return get(item, "axtree", str) or get(item, "html", str)
    lines = []
    for element in objects(item, "annotations"):
        box = " ".join(f"{key}={value}" for key, value in get(element, "bounding_box", dict).items())
        lines.append(f"{text_of(element.get('element_type'))} {to_json(text_of(element.get('text')))} {box}".strip())
    return "\n".join(lines)


def _domain(items: list[Item]) -> str:
    kinds = {need(item, "class_", str) for item in items}
    if "web_observation" in kinds:
        return "web"
    if "image_observation" in kinds:
        types = (text_of(element.get("element_type")) for item in items for element in objects(item, "annotations"))
        return "android" if any(name.startswith("android") for name in types) else "os"
    languages = {text_of(item.get("language")) for item in items if item["class_"] == "code_action"}
    if "api_action" not in kinds and languages == {"bash"}:
        return "terminal"
    return "swe" if languages else domain_of_tools([text_of(item["function"]) for item in items if "function" in item])


def _call(item: Item, domain: str, unquote: bool) -> Call:
    if item["class_"] == "code_action":
        code, language = need(item, "content", str), get(item, "language", str) or "code"
        if domain == "terminal":
            return Call(code)
        return tool_call(language, {"command" if language == "bash" else "code": code})
    name = need(item, "function", str)
    arguments = {key: _unquoted(value) if unquote else value for key, value in get(item, "kwargs", dict).items()}
    if domain in ("web", "android", "os"):
        return Call(f"{name}({', '.join(f'{key}={to_json(value)}' for key, value in arguments.items())})")
    return tool_call(name, arguments)


def _convert(record: Any, context: Context) -> list[LoggedEpisode]:
    need(record, "content", list)
    items = objects(record, "content")
    episode = LoggedEpisode(label=text_of(record.get("id")), domain=_domain(items))
    unquote, is_gui = _quotes_twice(items), any(item["class_"] in _SCREENS for item in items)
    said: list[str] = []
    calls: list[Call] = []
    results: list[CallResult] = []
    state = ""

    def close_round() -> None:
        nonlocal state
        for call, result in episode.paired([*calls, *results]):
            episode.add(call.action, result.text, state)
            state = ""
        if results:
            state = results[-1].text if is_gui else ""
        calls.clear()
        results.clear()

    for index, item in enumerate(items):
        kind = item["class_"]
        if kind in ("api_action", "code_action"):
            if results:
                close_round()
            calls.append(_call(item, episode.domain, unquote))
        elif kind == "message_action":
            close_round()
            context.tally.ignore(kind, "items")
            if index == 0:  # some data sets state the goal this way
                said.append(text_of(item.get("content")))
        elif kind in _SCREENS:
            if not calls:
                context.tally.ignored["screens that answer no action"] += 1
                state = _screen(item)
            elif screen := _screen(item):
                results.append(CallResult(screen))
            else:
                episode.dropped[NO_TEXT] += len(calls)
                calls.clear()
                results.clear()
                state = ""
        elif kind != "text_observation":
            close_round()  # it may have been an action
            context.tally.drop_unknown(kind, "items")
        elif len(results) < len(calls) or (calls and item.get("source") != "user"):
            # Whatever answers an action is its observation, though some data sets mark it `source: user`.
            results.append(CallResult(need(item, "content", str)))
        elif item.get("source") == "user":
            said.append(need(item, "content", str))
        elif not episode.steps:
            state = need(item, "content", str)
        else:
            episode.dropped[ORPHANED] += 1
    close_round()
    # Where a few-shot opening comes first, the real goal is a later message.
    episode.task = "\n\n".join(said)
    return [episode]


def _is_adp(record: Any, context: Context) -> bool:
    return dig(decoded(dig(record, "content")), 0, "class_") is not None


FORMAT = LogFormat("adp", _convert, is_whole=_is_adp, needs=("content",), fields="content class_ kwargs source")
