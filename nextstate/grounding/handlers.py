"""The user's own functions for tools: how they are loaded from a file, and how they are called."""

import inspect
import json
import runpy
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from nextstate.data.trajectory import Turn
from nextstate.errors import UserError
from nextstate.grounding.calls import ParsedCall
from nextstate.grounding.failures import Fault, check_errors

Handler = Callable[..., Any]
"""Takes a call's arguments by name, and the earlier turns if it has a parameter `history`. For an action that is no
tool call, it takes `action`. It returns text, a value for JSON, or NotImplemented to leave the call to the logs."""


def read_handlers(path: Path) -> tuple[dict[str, Handler], dict[str, str]]:
    """Run a Python file, and return its `HANDLERS` and its `ERRORS`."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"{path}: {type(error).__name__}: {error}") from error
    handlers, errors = names.get("HANDLERS", {}), names.get("ERRORS", {})
    if not (isinstance(handlers, Mapping) and isinstance(errors, Mapping) and (handlers or errors)):
        raise UserError(f"{path} must define HANDLERS, a dict of functions by tool, or ERRORS, a dict of texts")
    check_handlers(handlers)
    check_errors(errors)
    return dict(handlers), dict(errors)


def check_handlers(handlers: Mapping[str, Handler]) -> None:
    for tool, handler in handlers.items():
        if not callable(handler) or inspect.iscoroutinefunction(handler):
            raise UserError(f"the handler of {tool} must be a function, and not an async one")


def run_handler(handler: Handler, call: ParsedCall, action: str, history: Sequence[Turn]) -> str | Fault | None:
    """The handler's answer, or a fault if the call's arguments do not fit it, or None if it declines."""
    signature = inspect.signature(handler)
    arguments: dict[str, Any] = deepcopy(call.arguments) if call.is_tool_call else {"action": action}
    if "history" in signature.parameters and "history" not in arguments:
        arguments["history"] = [turn.model_copy() for turn in history]
    try:
        signature.bind(**arguments)
    except TypeError as error:
        return Fault("invalid_arguments", call.tool, problem=str(error))
    try:
        result = handler(**arguments)
        if result is NotImplemented:
            return None
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    except Exception as error:
        raise UserError(f"the handler of {call.tool} failed: {type(error).__name__}: {error}") from error
