"""One MCP server behind blocking calls. The SDK's client is asynchronous, and runs in a portal's event loop."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import psutil
from anyio.from_thread import BlockingPortal
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

from nextstate.envs.mcp.config import Server
from nextstate.envs.mcp.results import error_text, output_schemas, result_text, tool_schema
from nextstate.envs.real import EnvironmentFailed

CALL_SECONDS = 60


class McpConnection:
    def __init__(self, name: str, server: Server, portal: BlockingPortal) -> None:
        self.name, self._server, self._portal = name, server, portal
        self._stack = ExitStack()
        self._errors = self._stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._killed = False
        before = set(psutil.Process().children())
        try:
            self._client = self._stack.enter_context(portal.wrap_async_context_manager(self._connect()))
            listed = portal.call(self._list_tools)
            self.tools, self.output_schemas = list(map(tool_schema, listed)), output_schemas(listed)
        except Exception as error:
            failure = self._failure("did not start", error)
            self.close()
            raise failure from None
        self._processes = set(psutil.Process().children()) - before
        self.version = getattr(self._client.server_info, "version", "") or "unknown"

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        server = self._server
        async with AsyncExitStack() as stack:
            if server.command:
                parameters = StdioServerParameters(**server.model_dump(include={"command", "args", "env", "cwd"}))
                transport = stdio_client(parameters, self._errors)
            elif server.type == "sse":
                transport = sse_client(server.url, headers=server.headers)
            else:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=CALL_SECONDS))
                transport = streamable_http_client(server.url, http_client=http)
            # A result that breaks its tool's `outputSchema` is still what the server answered.
            client = Client(transport, read_timeout_seconds=CALL_SECONDS, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    async def _list_tools(self) -> list[dict[str, Any]]:
        tools, cursor = [], None
        with anyio.fail_after(CALL_SECONDS):
            while True:
                page = await self._client.list_tools(cursor=cursor)
                tools += [tool.model_dump(by_alias=True, mode="json") for tool in page.tools]
                if not (cursor := page.next_cursor):
                    return tools

    def call(self, tool: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result as text, and whether it is an error."""
        try:
            result = self._portal.call(self._client.call_tool, tool, arguments)
        except MCPError as error:
            # A server that dies unasked is a broken set-up, not an observation to learn from.
            if error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT) and not self._killed:
                raise self._failure("stopped answering", error) from None
            return error_text(error.code, error.message), True
        return result_text(result.model_dump(by_alias=True, mode="json"))

    def kill(self) -> None:
        self._killed = True
        for process in self._processes:
            family = [process, *process.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()

    def _failure(self, what: str, error: BaseException) -> EnvironmentFailed:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        size = os.fstat(self._errors.fileno()).st_size
        said = os.pread(self._errors.fileno(), 600, max(0, size - 600)).decode(errors="replace").strip()
        message = f"the MCP server {self.name} {what}: {error or type(error).__name__}"
        return EnvironmentFailed(f"{message}. It said: {said}" if said else message)

    def close(self) -> None:
        # A transport that has already failed raises that failure again as it closes.
        with suppress(Exception):
            self._stack.close()
