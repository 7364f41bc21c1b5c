"""Structured results for simulated MCP tools.

An observation is a result's text, which is what an agent's model reads. A tool with an `outputSchema` must also return
that result as an object, so the object is rebuilt from the text. Recordings keep the schemas in a trajectory's `meta`,
where they reach no prompt.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nextstate.data.actions import parse_call
from nextstate.data.outcomes import is_failure
from nextstate.data.trajectory import Trajectory

OUTPUT_SCHEMAS = "output_schemas"
"""The key in `meta`: a schema for each tool that had one."""
OUTPUT_SCHEMA = "output_schema"
"""The key in a tool that a server offers."""
_CHECKED_RESULTS = 20
_FLAGS = ("success", "ok")


def structured(text: str, schema: dict[str, Any]) -> dict[str, Any] | None:
    """The object that `text` stands for, or None if no reading of it fits the schema.

    The text is the object as JSON, or the value of the object's one field, as SDKs wrap a string, a number or a list.
    """
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # An empty registry keeps a `$ref` from being fetched. Someone else's schema can be broken in any way.
    with suppress(Exception):
        validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        return next(filter(validator.is_valid, _readings(text, schema)), None)
    return None


def _readings(text: str, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    values, required = _json_values(text), schema.get("required", ())
    flags = {name: True for name in _FLAGS if name in required}  # a failure has no structured result
    fields = [name for name in required or schema.get("properties", ()) if name not in flags]
    if len(values) == 1 and isinstance(values[0], dict):
        yield values[0]
    if len(fields) == 1:
        # A list comes as one block of text for each item.
        for value in (text, *values[: len(values) == 1], *[values] * bool(values), text.splitlines()):
            yield flags | {fields[0]: value}


def _json_values(text: str) -> list[Any]:
    """The JSON values that make up the whole text, or none."""
    decoder, values, rest = json.JSONDecoder(), [], text.strip()
    try:
        while rest:
            value, end = decoder.raw_decode(rest)
            values.append(value)
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError):
        return []
    return values


class OutputSchemas:
    """Collects the output schemas of recorded tools, and tries each on the tool's first results."""

    def __init__(self) -> None:
        self._schemas: dict[str, dict[str, Any] | None] = {}
        self._checked: Counter[str] = Counter()

    def add(self, trajectory: Trajectory) -> None:
        declared = trajectory.meta.get(OUTPUT_SCHEMAS)
        if not declared or not isinstance(declared, dict):
            return
        self._schemas = {name: each for name, each in declared.items() if isinstance(each, dict)} | self._schemas
        for turn in trajectory.turns:
            name = call.name if (call := parse_call(turn.action)) else ""
            schema = self._schemas.get(name)
            if schema and self._checked[name] < _CHECKED_RESULTS and not is_failure(turn.observation):
                self._checked[name] += 1
                if structured(turn.observation, schema) is None:
                    self._schemas[name] = None

    def found(self) -> dict[str, dict[str, Any] | None]:
        """By tool. None where a result's text did not hold its object, which a simulator then cannot give."""
        return self._schemas
