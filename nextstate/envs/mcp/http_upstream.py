"""A streamable HTTP server behind the proxy. The SDK's transport keeps the session; this adds the routing headers."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import inbound
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp.types import PROTOCOL_VERSION_META_KEY, JSONRPCError, JSONRPCRequest, JSONRPCResponse, jsonrpc_message_adapter

from nextstate.errors import UserError
from nextstate.progress import notice

_CONNECT_SECONDS = 30
_DRAIN_SECONDS = 5


class HttpUpstream:
    """The transport runs in an event loop on a thread of its own, and queues carry the lines to and from it."""

    def __init__(self, url: str, headers: list[str]) -> None:
        if not url.startswith(("http://", "https://")):
            raise UserError("--url must start with http:// or https://")
        if not all(":" in header for header in headers):
            raise UserError("--header takes 'NAME: VALUE', such as 'Authorization: Bearer $TOKEN'")
        pairs = (header.partition(":") for header in headers)
        self._url, self._headers = url, {name.strip(): os.path.expandvars(value.strip()) for name, _, value in pairs}
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._incoming: SimpleQueue[bytes | BaseException | None] = SimpleQueue()
        self._methods: dict[Any, str] = {}
        self._version = ""
        self._header_maps: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, line: bytes) -> None:
        self._outgoing.put(line)

    def lines(self) -> Iterator[bytes]:
        while isinstance(line := self._incoming.get(), bytes):
            yield line
        while isinstance(line, BaseExceptionGroup):
            line = line.exceptions[0]
        if line is not None:
            raise UserError(f"the MCP server at --url stopped answering: {line or type(line).__name__}") from line

    def finish(self) -> None:
        self._outgoing.put(None)

    def close(self) -> None:
        self._methods.clear()
        self.finish()
        self._thread.join(_DRAIN_SECONDS)

    def _run(self) -> None:
        try:
            anyio.run(self._exchange)
        except Exception as error:
            self._incoming.put(error)
        self._incoming.put(None)

    async def _exchange(self) -> None:
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=None)  # the client decides how long a tool may take
        async with (
            httpx2.AsyncClient(headers=self._headers, timeout=timeout) as http,
            streamable_http_client(self._url, http_client=http, max_sse_event_size=None) as (replies, requests),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(self._receive, replies)
            try:
                while (line := await anyio.to_thread.run_sync(self._outgoing.get, abandon_on_cancel=True)) is not None:
                    try:
                        message = jsonrpc_message_adapter.validate_json(line)
                    except ValueError:
                        notice("The client sent a line that is not one JSON-RPC message. It was not passed on.")
                        continue
                    await requests.send(SessionMessage(message, ClientMessageMetadata(headers=self._routing(message))))
            finally:
                self._outgoing.put(None)  # frees the thread that may still be waiting for a line
            with anyio.move_on_after(_DRAIN_SECONDS):
                while self._methods:
                    await anyio.sleep(0.02)
            tasks.cancel_scope.cancel()

    async def _receive(self, replies: Any) -> None:
        async for reply in replies:
            if isinstance(reply, Exception):
                notice(f"The server sent something that is not JSON-RPC: {reply}")
                continue
            message = reply.message
            if isinstance(message, JSONRPCResponse | JSONRPCError):
                method, result = self._methods.pop(message.id, ""), getattr(message, "result", {})
                if method == "initialize":
                    self._version = result.get("protocolVersion", "")
                with suppress(LookupError, TypeError):  # a malformed list is the client's to refuse
                    for tool in result.get("tools", []) if method == "tools/list" else []:
                        self._header_maps[tool["name"]] = inbound.x_mcp_header_map(tool["inputSchema"])
            self._incoming.put(message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    def _routing(self, message: Any) -> dict[str, str]:
        """The headers that the protocol asks of an HTTP client, and that a stdio client has no way to send."""
        method, parameters = getattr(message, "method", ""), getattr(message, "params", None) or {}
        if isinstance(message, JSONRPCRequest):
            self._methods[message.id] = method
        if not (version := (parameters.get("_meta") or {}).get(PROTOCOL_VERSION_META_KEY)):
            return {inbound.MCP_PROTOCOL_VERSION_HEADER: self._version} if self._version else {}
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: version, inbound.MCP_METHOD_HEADER: method}
        if isinstance(name := parameters.get(inbound.NAME_BEARING_METHODS.get(method, "")), str):
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
            headers |= inbound.mcp_param_headers(self._header_maps.get(name, {}), parameters.get("arguments") or {})
        return headers
