"""OpenAI's routes for models and chat completions."""

import json
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from nextstate.serving.bodies import read_body
from nextstate.serving.completion import ChatRequest, Completer, Delta, Ending
from nextstate.serving.refusal import Refusal

Pieces = AsyncGenerator[Delta | Ending, None]


def chat_routes(model: str, completer: Completer) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "nextstate"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != model:
            raise Refusal(404, "model_not_found", f"this server's model is {model}")
        return card

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        pieces = completer.complete(body)
        if body.stream:
            # Until the first piece is here, a refusal can still have its own status.
            return _Stream(head, await anext(pieces), pieces, body.stream_options.include_usage)
        return JSONResponse(head | await _whole(pieces))

    return router


async def _whole(pieces: Pieces) -> dict[str, Any]:
    *rest, ending = [piece async for piece in pieces]
    assert isinstance(ending, Ending)
    deltas = [piece for piece in rest if isinstance(piece, Delta)]
    whole = Delta("".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas))
    message = {"role": "assistant", "content": ""} | _fields(whole)
    choice = {"index": 0, "message": message, "finish_reason": ending.finish_reason}
    return {"object": "chat.completion", "choices": [choice], "usage": ending.usage}


def _fields(delta: Delta) -> dict[str, str]:
    """Clients are divided between the two names for reasoning."""
    fields = {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning, "content": delta.content}
    return {name: text for name, text in fields.items() if text}


class _Stream(StreamingResponse):
    def __init__(self, head: dict[str, Any], first: Delta | Ending, pieces: Pieces, with_usage: bool):
        self._head, self._pieces = head | {"object": "chat.completion.chunk"}, pieces
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(self._events(first, with_usage), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):  # or a reply that was given up would run on until it is collected
            await super().__call__(scope, receive, send)

    async def _events(self, piece: Delta | Ending, with_usage: bool) -> AsyncGenerator[str, None]:
        yield self._chunk({"role": "assistant", "content": ""})
        try:
            while isinstance(piece, Delta):
                if fields := _fields(piece):
                    yield self._chunk(fields)
                piece = await anext(self._pieces)
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        yield self._chunk({}, piece.finish_reason)
        if with_usage:
            yield _event(self._head | {"choices": [], "usage": piece.usage})
        yield "data: [DONE]\n\n"

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> str:
        return _event(self._head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"
