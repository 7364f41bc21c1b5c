"""Calls and results as the content parts of a message, in every vendor's spelling.

The items of OpenAI's Responses API stand outside any message, but have the same shape and are read here too.
"""

from typing import Any

from nextstate.data.importers.episode import (
    HARNESS,
    NOT_SAVED,
    UNREADABLE,
    Call,
    CallResult,
    qualified,
    tool_call,
    tool_result,
)
from nextstate.data.importers.records import (
    decoded,
    dig,
    first,
    get,
    kind_name,
    text_of,
)
from nextstate.data.importers.tally import Tally

NAME_KEYS = ("name", "toolName", "tool_name", "function")
ARGUMENT_KEYS = (
    *("arguments", "input", "args", "parameters", "params", "tool_input", "tool_args"),
    *("action", "actions", "operation", "queries", "code"),  # of the tools that are built into an API
)
ID_KEYS = ("call_id", "callId", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")
RESULT_KEYS = ("content", "output", "result", "response", "server_tool_call_response", "tools", "error")
_INLINE_RESULT = ("output", "result", "results", "outputs", "error")
_KNOWN_KEYS = {
    *(*NAME_KEYS, *ID_KEYS, *RESULT_KEYS, *_INLINE_RESULT, "type", "role", "from", "status", "tool_call_ids"),
    *("caller", "cache_control", "metadata", "providerData", "providerOptions", "additional_kwargs", "timestamp"),
}
# Each kind of call part, and the format that it is a mark of.
_CALL_PARTS = {
    **dict.fromkeys(("tool_use", "server_tool_use", "mcp_tool_use", "toolUse"), "anthropic"),
    **dict.fromkeys(("tool-call", "tool-invocation", "dynamic-tool"), "vercel-ai"),
    **dict.fromkeys(("functionCall", "executableCode"), "gemini"),
    **dict.fromkeys(("builtin-tool-call", "tool_call", "toolCall", "server_tool_call", "program"), "openai-chat"),
}
_NAMED_CALLS = ("function_call", "custom_tool_call", "mcp_call", "hosted_tool_call", "tool_call")
_RESULT_ENDINGS = (
    *("tool_result", "_call_output", "_call_result", "tool_call_response", "tool_search_output", "program_output"),
    *("tool-result", "tool-return", "tool-error", "toolResult", "functionResponse", "codeExecutionResult"),
)
# Gemini's and Bedrock's parts have no type. Their one key says what they are.
_KEYED_PARTS = {
    **{key: key for key in ("functionCall", "functionResponse", "executableCode", "codeExecutionResult")},
    **{"function_call": "functionCall", "function_response": "functionResponse"},
    **{"toolUse": "toolUse", "toolResult": "toolResult"},
}


def _typed(part: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A part's kind, and the object that holds its fields."""
    if isinstance(kind := part.get("part_kind") or part.get("type"), str):
        return kind, (get(part, "toolInvocation", dict) if kind == "tool-invocation" else part)
    for key, kind in _KEYED_PARTS.items():
        if type(part.get(key)) is dict:
            return kind, part[key]
    return ("text" if "text" in part else kind_name(part)), part


def _is_call(kind: str, part: dict[str, Any]) -> bool:
    return kind in _CALL_PARTS or kind.endswith("_call") or (kind.startswith("tool-") and "state" in part)


def read_part(part: Any, tally: Tally, unit: str = "parts") -> Call | CallResult | None:
    """The call or result that a content part is. Any other part is counted."""
    if type(part) is dict:  # Anthropic's and OpenTelemetry's parts are the commonest, so they skip the search
        kind = part.get("type")
        if kind == "tool_use" and "input" in part and "id" in part:
            return tool_call(part.get("name"), part["input"], part["id"])
        if kind == "tool_result" and "tool_use_id" in part and "content" in part:
            return tool_result(part["content"], id=part["tool_use_id"])
        if kind == "tool_call" and len(part) == 4 and {"id", "name", "arguments"} < part.keys():
            return tool_call(part["name"], part["arguments"], part["id"])
        if kind == "tool_call_response" and len(part) == 3 and "id" in part and type(part.get("response")) is str:
            return tool_result(part["response"], id=part["id"])
        if kind == "text" or kind == "thinking":
            tally.ignore(kind, unit)
            return None
    kind, fields = _typed(part) if type(part) is dict else (kind_name(part), {})
    if _is_call(kind, fields):
        return _call_part(kind, fields)
    if kind.endswith(_RESULT_ENDINGS) or (kind == "retry-prompt" and fields.get("tool_name")):
        return _result_part(kind, fields)
    tally.ignore(kind, unit)
    return None


def _has_other_data(fields: dict[str, Any], kind: Any) -> bool:
    """Whether a field that no table lists holds something. If the expected field is missing, it may be that one."""
    return any(value and isinstance(value, kind) and key not in _KNOWN_KEYS for key, value in fields.items())


def lacks_result(fields: dict[str, Any]) -> bool:
    """Whether a result is in a field that is not known, as opposed to being empty."""
    return fields.keys().isdisjoint((*RESULT_KEYS, "value", "parts")) and _has_other_data(fields, str | dict | list)


def _call_part(kind: str, part: dict[str, Any]) -> Call:
    name, arguments = first(part, *NAME_KEYS), first(part, *ARGUMENT_KEYS)
    if type(name) is dict:
        return read_call(part)
    if kind == "server_tool_call" and type(details := part.get(kind)) is dict:
        arguments = details.get("arguments") or {key: value for key, value in details.items() if key != "type"}
    elif kind == "executableCode":
        name, arguments = "code_execution", part
    elif name is None and kind.startswith("tool-") and kind not in _CALL_PARTS:
        name = kind.removeprefix("tool-")
    elif name is None and kind not in _NAMED_CALLS and (kind == "program" or kind not in _CALL_PARTS):
        name = kind.removesuffix("_call")  # a tool that is built into the API
        arguments = {key: part[key] for key in ("actions", "queries", "code") if part.get(key)} or arguments
    if isinstance(name, str) and isinstance(part.get("namespace"), str):
        name = qualified(part["namespace"], name)
    call = tool_call(name, arguments, first(part, *ID_KEYS))
    if arguments is None and _has_other_data(part, dict):
        call.dropped = UNREADABLE
    if kind == "image_generation_call" and part.get("result"):
        call.result = CallResult("[image]")
    elif kind == "web_search_call" and not part.get("results"):
        call.result = CallResult("", dropped=NOT_SAVED)
    else:
        call.result = inline_result(part)
    return call


def inline_result(call: dict[str, Any]) -> CallResult | None:
    state = call.get("state")
    if state == "output-denied":
        return CallResult("", dropped=HARNESS)
    if state == "output-available":
        return tool_result(call.get("output"))
    error = first(call, "errorText", "error")
    content = error or first(call, *_INLINE_RESULT)
    return None if content is None else tool_result(dig(error, "message") or content)


def _bedrock_text(block: Any) -> str:
    value = first(block, "text", "json")
    return f"[{kind_name(block).strip('{}')}]" if value is None else text_of(value)


def _result_part(kind: str, part: dict[str, Any]) -> CallResult:
    content, dropped = first(part, *RESULT_KEYS), ""
    if kind == "functionResponse":
        # Gemini asks that a result be wrapped in `output` or `error`.
        if type(content) is dict and len(content) == 1:
            content = content.get("output", content.get("error", content))
    elif kind == "toolResult" and type(content) is list:
        content = "\n".join(map(_bedrock_text, content))
    elif kind == "server_tool_call_response" and type(content) is dict:
        fields = {key: value for key, value in content.items() if key not in ("type", "status", "call_id")}
        content = next(iter(fields.values())) if len(fields) == 1 else fields
        dropped = "" if fields else NOT_SAVED
    elif type(content) is dict:
        if content.get("type") in ("text", "json", "error-text", "error-json", "content") and "value" in content:
            content = content["value"]  # Vercel
        elif content.get("type") == "execution-denied":
            dropped = HARNESS
        elif kind == "tool-error" and not content:  # JSON.stringify empties an Error
            dropped = NOT_SAVED
        elif content.keys() == {"content", "success"}:
            content = content["content"]  # Codex
    # Without content, only Anthropic's result and a patch's mean that the tool returned nothing.
    is_missing = part.keys().isdisjoint(RESULT_KEYS) and "tool_use_id" not in part and kind != "apply_patch_call_output"
    if part.get("outcome") in ("denied", "interrupted", "skipped") or part.get("status") == "cancelled":
        dropped = HARNESS
    elif is_missing or "tool_id" in part:  # Gemini CLI's stream has what the user was shown, and not the model
        dropped = NOT_SAVED
    elif lacks_result(part):
        dropped = UNREADABLE
    result = tool_result(content, first(part, *NAME_KEYS[:3]), first(part, *ID_KEYS))
    result.dropped = dropped or result.dropped
    return result


def read_call(call: dict[str, Any]) -> Call:
    """One entry of a message's `tool_calls`."""
    function = call.get("function")
    if len(call) == 2 and "arguments" in call and "name" in call:
        return tool_call(call["name"], call["arguments"])
    if type(function) is dict and "arguments" in function and "name" in function and "id" in call:  # OpenAI's
        return tool_call(function["name"], function["arguments"], call["id"])
    if type(function) is not dict:
        function = decoded(function or call.get("custom"))
        function = function if type(function) is dict else call
    name = function.get("name") or first(function, *NAME_KEYS)
    arguments = function.get("arguments") or first(function, *ARGUMENT_KEYS)
    read = tool_call(name, arguments, call.get("id") or first(call, *ID_KEYS))
    if arguments is None and _has_other_data(function, dict):
        read.dropped = UNREADABLE
    return read


def part_style(part: Any) -> str:
    """The name of the format that a call part is written in, or nothing if the part is no call."""
    if type(part) is not dict or not _is_call(*(typed := _typed(part))):
        return ""
    default = "vercel-ai" if typed[0].startswith("tool-") else "openai-chat"
    return "pydantic-ai" if "part_kind" in part else _CALL_PARTS.get(typed[0], default)


def is_result_part(part: Any) -> bool:
    return type(part) is dict and _typed(part)[0].endswith(_RESULT_ENDINGS)
