"""MCP over HTTP. At /mcp each session has an episode of its own; /mcp/ID acts in one made by the episode routes."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from mcp.server import ServerRequestContext
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types import INTERNAL_ERROR, UNSUPPORTED_PROTOCOL_VERSION
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from nextstate.serving.episodes import EpisodeOptions, Episodes
from nextstate.serving.mcp_server import mcp_server
from nextstate.serving.refusal import Refusal
from nextstate.simulator.episode import Episode


def mcp_routes(episodes: Episodes) -> APIRouter:
    endpoint = _Endpoint(episodes)

    @asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        async with endpoint.manager.run():
            yield

    router = APIRouter(lifespan=lifespan)
    for path in ("/mcp", "/mcp/{name}"):
        router.add_route(path, endpoint, methods=["GET", "POST", "DELETE"])  # type: ignore[arg-type]
    return router


class _Endpoint:
    def __init__(self, episodes: Episodes):
        self._episodes, limits = episodes, episodes.limits
        self.manager = StreamableHTTPSessionManager(
            mcp_server(self._use_episode, episodes.tools_of),
            session_idle_timeout=limits.idle_seconds,
            max_request_body_size=limits.request_bytes,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        name, version = _episode_of(request), request.headers.get("mcp-protocol-version")
        try:
            if name:
                self._episodes.get(name)  # a 404 tells the client that its session is over
                await self.manager.handle_request(scope, receive, send)
                if request.method == "DELETE" and not request.path_params and name in self._episodes:
                    self._episodes.delete(name)
            elif version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
                await self._open_session(scope, receive, send)
            else:
                # Later versions have no sessions, so nothing would tell whose history a call belongs to.
                message = "/mcp needs a protocol version with sessions. With others, use /mcp/ID for an episode's ID"
                versions = {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version}
                await _error(400, code=UNSUPPORTED_PROTOCOL_VERSION, message=message, data=versions)(
                    scope, receive, send
                )
        except Refusal as refusal:
            await _error(refusal.status, code=INTERNAL_ERROR, message=str(refusal))(scope, receive, send)

    async def _open_session(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The episode takes its place under the limit first, and the session's id once there is one."""
        name = self._episodes.open(EpisodeOptions())

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 200:
                self._episodes.rename(name, Headers(raw=message["headers"])[MCP_SESSION_ID_HEADER])
            await send(message)

        try:
            await self.manager.handle_request(scope, receive, watch)
        finally:
            if name in self._episodes:
                self._episodes.delete(name)

    def _use_episode(self, context: ServerRequestContext) -> AbstractAsyncContextManager[Episode]:
        assert context.request
        return self._episodes.use(_episode_of(context.request))


def _episode_of(request: Request) -> str:
    return request.path_params.get("name") or request.headers.get(MCP_SESSION_ID_HEADER, "")


def _error(status: int, **error: Any) -> JSONResponse:
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)
