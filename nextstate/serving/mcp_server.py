"""An MCP server whose tools are an episode's, and whose results the model predicts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from nextstate.data.actions import tool_action
from nextstate.data.outcomes import is_failure
from nextstate.envs.mcp.structured import OUTPUT_SCHEMA, structured
from nextstate.errors import UserError
from nextstate.serving.episodes import provenance
from nextstate.serving.refusal import Refusal
from nextstate.simulator.episode import Episode

UseEpisode = Callable[[ServerRequestContext], AbstractAsyncContextManager[Episode]]
"""Lends the episode that a request belongs to, to one request at a time."""


def mcp_server(use_episode: UseEpisode, tools_of: Callable[[Episode], list[dict[str, Any]]]) -> Server:
    @asynccontextmanager
    async def using(context: ServerRequestContext) -> AsyncIterator[tuple[Episode, list[dict[str, Any]]]]:
        try:
            async with use_episode(context) as episode:
                yield episode, tools_of(episode)
        except (UserError, Refusal) as error:
            # A protocol error, since in a result the simulator's own failure would pass for the tool's.
            raise MCPError(types.INTERNAL_ERROR, f"nextstate: {error}") from None

    async def list_tools(context: ServerRequestContext, _: Any) -> types.ListToolsResult:
        async with using(context) as (_, tools):
            return types.ListToolsResult(tools=[_offer(tool) for tool in tools])

    async def call_tool(context: ServerRequestContext, call: types.CallToolRequestParams) -> types.CallToolResult:
        async with using(context) as (episode, tools):
            if tool := next((tool for tool in tools if tool["name"] == call.name), None):
                return await _call(episode, tool, call.arguments or {})
        raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {call.name}")

    return Server("nextstate", version=version("nextstate"), on_list_tools=list_tools, on_call_tool=call_tool)


async def _call(episode: Episode, tool: dict[str, Any], arguments: dict[str, Any]) -> types.CallToolResult:
    text = await episode.astep(tool_action(tool["name"], **arguments))
    content, failed, meta = types.TextContent(text=text), is_failure(text), provenance(episode.turns[-1])
    result = types.CallToolResult(content=[content], is_error=failed, _meta=meta)
    if (schema := tool.get(OUTPUT_SCHEMA)) and not failed:
        result.structured_content = structured(text, schema)
        if result.structured_content is None:
            episode.rewind()
            raise UserError(
                f"the simulated result of {tool['name']} does not fit its output schema: {text[:200]!r}. "
                "Add logs of this tool or a handler, or give --tools without that schema"
            )
    return result


async def serve_stdio(episode: Episode, tools: list[dict[str, Any]]) -> None:
    """Until the client closes standard input."""
    lock = asyncio.Lock()

    @asynccontextmanager
    async def use_episode(_: ServerRequestContext) -> AsyncIterator[Episode]:
        async with lock:
            yield episode

    server = mcp_server(use_episode, lambda _: tools)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _offer(tool: dict[str, Any]) -> types.Tool:
    schema = tool.get("parameters", {}) | {"type": "object"}
    output = tool.get(OUTPUT_SCHEMA) or None
    return types.Tool(name=tool["name"], description=tool.get("description"), input_schema=schema, output_schema=output)
