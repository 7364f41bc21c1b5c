"""A DroidBot output folder. Each file in `events/` names the states before and after it by their `state_str`."""

from typing import Any

from nextstate.data.importers.episode import LoggedEpisode
from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import BadRecord, dig, get, kind_name, need, objects, text_of, to_json

_FLAGS = ("clickable", "long_clickable", "editable", "scrollable", "checked", "selected", "focused")
_LABELS = {"text": "text", "content_description": "description", "resource_id": "id"}
_MAX_INDENT = 64


def _view(view: dict[str, Any]) -> str:
    words = [text_of(view.get("class")).rpartition(".")[2]]
    words += [f"{label}={to_json(view[key])}" for key, label in _LABELS.items() if view.get(key)]
    return " ".join([*words, f"bounds={to_json(view.get('bounds')).replace(' ', '')}"])


def _hierarchy(state: dict[str, Any]) -> str:
    """The visible views, indented under their parents. DroidBot lists a parent before its children."""
    lines = [text_of(state.get("foreground_activity"))]
    depths: dict[int, int] = {}
    for index, view in enumerate(objects(state, "views")):
        depths[index] = min(depths.get(need(view, "parent", int), -1) + 1, _MAX_INDENT)
        if view.get("visible", True):
            flags = [flag for flag in _FLAGS if view.get(flag)] + ["disabled"] * (view.get("enabled") is False)
            lines.append("  " * depths[index] + " ".join([_view(view), *flags]))
    return "\n".join(lines)


def _action(event: dict[str, Any]) -> str:
    arguments = [
        f"{key}=<{_view(value)}>" if isinstance(value, dict) else f"{key}={to_json(value)}"
        for key, value in sorted(event.items())
        if value is not None and key not in ("event_type", "log_lines")
    ]
    return f"{need(event, 'event_type', str)}({', '.join(arguments)})"


def _pieces(record: Any, context: Context) -> list[tuple[str, Any]]:
    if dig(record, "views") is not None:
        return [("", (need(record, "state_str", str), _hierarchy(record)))]
    if not _is_droidbot(record, context):
        context.tally.drop_unknown(kind_name(record), "records")
        return []
    states = get(record, "start_state", str), get(record, "stop_state", str)
    return [("", (text_of(record.get("tag")), _action(need(record, "event", dict)), *states))]


def _convert(pieces: Any, context: Context) -> list[LoggedEpisode]:
    screens = dict(piece for piece in pieces if len(piece) == 2)
    events = sorted((piece for piece in pieces if len(piece) == 4), key=lambda event: event[0])
    if not screens or not events:
        raise BadRecord("events and states are read together; name the folder that holds `events/` and `states/`")
    if unused := len(pieces) - len(events) - len(screens.keys() & {name for event in events for name in event[2:]}):
        context.tally.ignored["screens that no action leads to or from"] += unused
    episode = LoggedEpisode(label=events[0][0], domain="android")
    for _, action, before, after in events:
        if before in screens and after in screens:
            episode.add(action, screens[after], screens[before])
        else:
            episode.dropped["actions whose screen was not saved"] += 1
    return [episode]


def _is_droidbot(record: Any, context: Context) -> bool:
    return isinstance(record, dict) and (
        {"event", "start_state"} <= set(record) or {"views", "state_str"} <= set(record)
    )


FORMAT = LogFormat(
    "droidbot",
    _convert,
    is_piece=_is_droidbot,
    pieces=_pieces,
    survives_gaps=True,
    fields="start_state stop_state views",
)
