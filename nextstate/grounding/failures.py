"""Calls that must fail: those that break a declared schema, and the texts of errors that the logs do not show."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from nextstate.errors import UserError
from nextstate.grounding.calls import ParsedCall, as_text
from nextstate.progress import notice

DEFAULT_ERRORS = {
    "not_found": "Error: {name} {value} not found",
    "invalid_arguments": "Error: invalid arguments for {tool}: {problem}",
    "unknown_tool": "Error: unknown tool {tool}",
}
_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Fault:
    """Why a call fails."""

    kind: str
    """A key of `DEFAULT_ERRORS`."""
    tool: str
    name: str = ""
    """The argument at fault."""
    value: str = ""
    problem: str = ""
    check: str = ""
    """The schema's keyword that was broken, with the types involved."""


def schema_fault(call: ParsedCall, tools: Mapping[str, dict[str, Any]]) -> Fault | None:
    """How a call breaks the schemas of `tools`, if there are any and it does."""
    if not call.is_tool_call or not tools:
        return None
    if call.tool not in tools:
        return Fault("unknown_tool", call.tool, problem="there is no such tool")
    schema = tools[call.tool].get("parameters")
    validator = _validator(call.tool, json.dumps(schema)) if isinstance(schema, dict) else None
    try:
        error = next(validator.iter_errors(call.arguments), None) if validator else None
    except (Unresolvable, RecursionError):
        _warn_once(
            f"warning: the schema of {call.tool} has a $ref that leads nowhere, so its arguments are not checked"
        )
        return None
    if error is None:
        return None
    name, expected = next((step for step in reversed(error.path) if isinstance(step, str)), ""), error.schema
    if error.validator == "required":
        name = next(name for name in error.validator_value if name not in error.instance)
        expected = error.schema.get("properties", {}).get(name)
    wanted = expected.get("type") if isinstance(expected, dict) else None
    check = f"{error.validator} {wanted} {type(error.instance).__name__}"
    problem = f"{'.'.join(map(str, error.path))}: {error.message}" if error.path else error.message
    value = "" if error.validator == "required" else as_text(error.instance)
    return Fault("invalid_arguments", call.tool, name, value, problem[:1000], check)


@lru_cache(maxsize=4096)
def _validator(tool: str, schema_text: str) -> Any:
    schema = json.loads(schema_text)
    kind = validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        _warn_once(
            f"warning: the schema of {tool} is not valid, so its arguments are not checked: {error.message[:200]}"
        )
        return None
    # With a registry of its own, a $ref is never fetched from the network.
    return kind(schema, registry=Registry())


_warn_once = lru_cache(maxsize=256)(notice)


def by_name(tools: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {tool["name"]: tool for tool in tools if isinstance(tool.get("name"), str)}


def check_errors(errors: Mapping[str, str]) -> None:
    for name, text in errors.items():
        if not isinstance(name, str) or name.rpartition(".")[2] not in DEFAULT_ERRORS or not isinstance(text, str):
            kinds = ", ".join(DEFAULT_ERRORS)
            raise UserError(f"errors: {name!r} must be KIND or TOOL.KIND, with a text. The kinds: {kinds}")


def error_text(fault: Fault, call: ParsedCall, errors: Mapping[str, str]) -> str | None:
    """The text in `errors` for this fault, filled in. Braces that name nothing stay, so it may be JSON."""
    text = errors.get(f"{fault.tool}.{fault.kind}", errors.get(fault.kind))
    if text is None:
        return None
    values = {name: as_text(value) for name, value in call.arguments.items()}
    values |= {"tool": fault.tool, "name": fault.name, "value": fault.value, "problem": fault.problem}
    if text.lstrip().startswith(('{"', '["', "[{")):
        values = {name: json.dumps(value, ensure_ascii=False)[1:-1] for name, value in values.items()}
    return _FIELD.sub(lambda field: values.get(field[1], field[0]), text)
