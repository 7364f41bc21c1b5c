"""What every request passes first: who may ask, how much, and an end to its work once its client has gone."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import Collection
from secrets import compare_digest
from typing import TypeVar

from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nextstate.errors import describe_invalid
from nextstate.serving.listener import KEY_VARIABLE, Limits, is_loopback
from nextstate.serving.refusal import Refusal


class Gate:
    def __init__(self, app: ASGIApp, key: str, limits: Limits, open_paths: Collection[str]):
        """`open_paths` need no key."""
        self._app, self._key, self._limits, self._open_paths = app, key, limits, open_paths
        self._under_way = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        self._under_way += 1
        try:
            self._admit(scope["path"], request.headers)
            body = await self._read(request)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._serve(scope, body, receive, send)
        finally:
            self._under_way -= 1

    def _admit(self, path: str, headers: Headers) -> None:
        # Any page in the user's browser can send requests here, under its own name or under ours.
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._key and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            message = f"this server answers only as localhost. To allow other names, set {KEY_VARIABLE}"
            raise Refusal(403, "forbidden_host", message)
        own = {f"http://{host}"}
        if self._key:  # it may be behind a proxy, with TLS and another name
            names = (host, headers.get("x-forwarded-host", host).lower())
            own = {f"{scheme}://{name}" for scheme in ("http", "https") for name in names}
        if origin is not None and origin.lower() not in own:
            raise Refusal(403, "forbidden_origin", "pages from other origins may not use this server")
        if self._key and path not in self._open_paths:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.strip().encode(), self._key.encode()):
                raise Refusal(401, "invalid_api_key", "send the server's API key, as `Authorization: Bearer KEY`")
        if self._under_way > self._limits.requests:
            raise Refusal(429, "too_many_requests", f"{self._limits.requests:,} requests are under way; try again soon")

    async def _read(self, request: Request) -> bytes:
        most, body = self._limits.request_bytes, bytearray()
        declared = int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(self._limits.upload_seconds):
                chunks = request.stream()
                while max(declared, len(body)) <= most and (chunk := await anext(chunks, None)) is not None:
                    body += chunk
        except TimeoutError:
            raise Refusal(408, "slow_request", "the request's body did not arrive in time") from None
        if max(declared, len(body)) > most:
            raise Refusal(
                413, "request_too_large", f"the request is over the limit of {most:,} bytes (--max-request-mb)"
            )
        return bytes(body)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        gone = asyncio.ensure_future(receive())  # after the body, nothing else can arrive
        started = answered = False

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(gone)

        async def answer(message: Message) -> None:
            nonlocal started, answered
            started = True
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work = asyncio.ensure_future(self._app(scope, replay, answer))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not answered:  # the end of a response counts as a disconnection too
                work.cancel()
            await work
        except asyncio.CancelledError:
            if not (started or gone.done()):  # the client is still there, so the server is stopping
                work.cancel()
                refusal = Refusal(503, "shutting_down", "the server is stopping, and this request was not carried out")
                await refusal_response(refusal)(scope, replay, send)
        finally:
            work.cancel()
            gone.cancel()


Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, kind: type[Body]) -> Body:
    """Unlike FastAPI's, this parser bounds nesting, refuses half a character, and needs no content type."""
    try:
        return kind.model_validate_json((await request.body()).removeprefix(BOM_UTF8) or b"{}")
    except ValidationError as error:
        raise Refusal(400, "invalid_request", describe_invalid(error)) from None


def refusal_response(refusal: Refusal) -> JSONResponse:
    return JSONResponse(refusal.body, refusal.status, {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {})
