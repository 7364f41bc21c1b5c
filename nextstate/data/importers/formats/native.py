"""Trajectory files, which pass through unchanged."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from nextstate.data.importers.format import Context, LogFormat
from nextstate.data.importers.records import BadRecord, dig
from nextstate.data.trajectory import Trajectory
from nextstate.errors import describe_invalid


def _is_trajectory(record: Any, context: Context) -> bool:
    if isinstance(dig(record, "turns"), list):
        return "version" in record or "domain" in record
    return dig(record, "version") is not None and "domain" in record and "id" in record


def _convert(record: Any, context: Context) -> list[Trajectory]:
    try:
        trajectory = Trajectory.model_validate(record)
        to_json(record)  # validation lets half of a surrogate pair through, and writing does not
    except ValidationError as error:
        raise BadRecord(describe_invalid(error)) from None
    except PydanticSerializationError:
        raise BadRecord("a string holds half of a surrogate pair") from None
    return [trajectory]


FORMAT = LogFormat(
    "trajectory", _convert, is_whole=_is_trajectory, needs=("turns", "domain"), fields="domain turns action observation"
)
