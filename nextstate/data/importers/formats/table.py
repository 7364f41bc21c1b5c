"""Plain tables: one turn a row, under `action` and `observation`, with optional `episode`, `task` and `state`."""

from collections.abc import Iterable
from typing import Any

from nextstate.data.importers.episode import UNANSWERED, LoggedEpisode
from nextstate.data.importers.format import COLUMNS, Context, ImportOptions, LogFormat
from nextstate.data.importers.records import BadRecord, kind_name, kind_of, to_json

_SAMPLE_ROWS = 500
_SAMPLE_CHARACTERS = 20_000


def _heading(options: ImportOptions, column: str) -> str:
    return options.columns.get(column, column).strip().casefold()


def has_columns(names: Iterable[str], options: ImportOptions) -> bool:
    return {_heading(options, "action"), _heading(options, "observation")} <= {n.strip().casefold() for n in names}


def _cell(value: Any) -> str | None:
    """A cell as text, or None if it is missing. pandas writes a missing value as NaN."""
    if value is None or value != value:
        return None
    return value if isinstance(value, str) else to_json(value)


def _pieces(row: Any, context: Context) -> list[tuple[str, Any]]:
    if not isinstance(row, dict):
        raise BadRecord(f"a row must be an object, not {kind_of(row)}")
    cells = {name.strip().casefold(): value for name, value in row.items()}
    if _heading(context.options, "action") not in cells and _heading(context.options, "observation") not in cells:
        context.tally.drop_unknown(kind_name(row), "records")
        return []
    for column in ("action", "observation", *context.options.columns):
        if (heading := _heading(context.options, column)) not in cells:
            raise BadRecord(f"no column `{heading}` among {', '.join(row)[:200]}; name it with --column {column}=NAME")
    action, observation, episode, task, state = (_cell(cells.get(_heading(context.options, c))) for c in COLUMNS)
    if not action and not observation and not context.sample:  # a spreadsheet's row of units, below its header
        context.tally.ignored["opening rows with no action and no observation"] += 1
        return []
    if action is None:
        raise BadRecord("the action is null")
    if _heading(context.options, "episode") in cells and not (episode := (episode or "").strip()):
        raise BadRecord("the episode is empty; fill it in on every row")
    if len(context.sample) < _SAMPLE_ROWS:
        context.sample.append((action[:_SAMPLE_CHARACTERS], (observation or "")[:_SAMPLE_CHARACTERS]))
    return [(episode or task or "", (episode or "", task or "", action, observation, state or ""))]


def _convert(rows: Any, context: Context) -> list[LoggedEpisode]:
    # One domain for the file: a short episode says too little.
    episode = LoggedEpisode(label=rows[0][0], domain=context.sample_domain)
    for _, task, action, observation, state in rows:
        episode.task = episode.task or task
        if observation is None:
            episode.dropped[UNANSWERED] += 1
        else:
            episode.add(action, observation, state)
    return [episode]


def _is_row(record: Any, context: Context) -> bool:
    return isinstance(record, dict) and has_columns(record, context.options)


FORMAT = LogFormat(
    "table", _convert, is_piece=_is_row, pieces=_pieces, survives_gaps=True, fields="action observation episode"
)
