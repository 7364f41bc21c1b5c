"""MCP's tools and results, in their wire form, as a trajectory holds them."""

import json
import re
from collections.abc import Iterable
from typing import Any

_ERROR_AS_TEXT = re.compile(r"(MCP )?error\b", re.IGNORECASE)


def tool_schema(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = {key: value for key, value in (tool.get("inputSchema") or {}).items() if key != "$schema"}
    return {"name": tool["name"], "description": tool.get("description") or "", "parameters": parameters}


def output_schemas(tools: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """By name, for the tools that declare one."""
    return {tool["name"]: tool["outputSchema"] for tool in tools if isinstance(tool.get("outputSchema"), dict)}


def result_text(result: dict[str, Any]) -> tuple[str, bool]:
    """A tool's result as text, and whether it is an error. Some servers say so only in the text."""
    parts = [_part_text(part) for part in result.get("content") or []]
    if not parts and result.get("structuredContent") is not None:
        parts = [json.dumps(result["structuredContent"], ensure_ascii=False)]
    text = "\n".join(parts)
    return text, bool(result.get("isError") or _ERROR_AS_TEXT.match(text))


def error_text(code: Any, message: Any) -> str:
    return f"MCP error {code}: {message}"


def _part_text(part: dict[str, Any]) -> str:
    content = part.get("resource") or part
    if content.get("text") is not None:
        return content["text"]
    return f"[{' '.join(filter(None, [part['type'], content.get('mimeType'), content.get('uri')]))}]"
