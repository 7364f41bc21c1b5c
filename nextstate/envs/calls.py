"""How an environment declares and carries out calls: tools as pydantic models, and `click("3")` as functions."""

import ast
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, validate_call

from nextstate.data.actions import ActionError, parse_tool_call
from nextstate.errors import describe_invalid


class Tool(BaseModel):
    """A tool's arguments. The class's docstring describes the tool."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


AnyTool = TypeVar("AnyTool", bound=Tool)


def parse_tool(action: str, tools: Mapping[str, type[AnyTool]]) -> AnyTool:
    call = parse_tool_call(action)
    if call.name not in tools:
        raise ActionError(f"unknown tool {call.name}; the tools are: {', '.join(tools)}")
    try:
        return tools[call.name].model_validate(call.arguments)
    except ValidationError as error:
        raise ActionError(f"invalid arguments for {call.name}: {describe_invalid(error)}") from None


def tool_schemas(tools: Mapping[str, type[Tool]]) -> list[dict[str, Any]]:
    schemas = []
    for name, tool in tools.items():
        schema = tool.model_json_schema()
        # Titles repeat the names, and would cost tokens in every prompt.
        properties = {
            key: {k: v for k, v in each.items() if k != "title"} for key, each in schema["properties"].items()
        }
        parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
        schemas.append({"name": name, "description": schema["description"], "parameters": parameters})
    return schemas


def function_action(name: str, *arguments: str | int) -> str:
    return f"{name}({', '.join(json.dumps(argument, ensure_ascii=False) for argument in arguments)})"


def call_function(action: str, functions: Mapping[str, Callable[..., None]]) -> None:
    """Carry out one call with literal arguments. The action is parsed, never evaluated."""
    try:
        call = ast.parse(action.strip(), mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise ActionError("expected one call with literal arguments") from None
    if call.func.id not in functions:
        raise ActionError(f"unknown action {call.func.id}; the actions are: {', '.join(functions)}")
    try:
        validate_call(config=ConfigDict(coerce_numbers_to_str=True))(functions[call.func.id])(*arguments, **keywords)
    except ValidationError:
        usage = describe_functions({call.func.id: functions[call.func.id]})
        raise ActionError(f"invalid arguments; use {usage}") from None


def describe_functions(functions: Mapping[str, Callable[..., None]]) -> str:
    return ", ".join(f"{name}({', '.join(inspect.signature(each).parameters)})" for name, each in functions.items())
