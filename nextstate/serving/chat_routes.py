"""OpenAI's routes for models and chat completions."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator
from starlette.types import Receive, Scope, Send

from nextstate.endpoint.reply import ContextFull, RequestFailed, RequestRejected
from nextstate.inference.futures import awaited
from nextstate.inference.generator import Delta, Generation, GenerationRequest, Generator
from nextstate.serving.gate import read_body
from nextstate.serving.listener import MOST_TURNS
from nextstate.serving.refusal import Refusal

Pieces = AsyncGenerator[Delta | Generation, None]
# Clients send these unasked, and they change no reply.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "response_format": {"type": "text"},
    "tool_choice": "none",
    "repetition_penalty": 1,
    "top_k": -1,
}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text] | None = None

    def plain(self) -> dict[str, str]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[ChatMessage] = Field(min_length=1, max_length=2 * MOST_TURNS)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and key not in (*_HARMLESS, "max_tokens") and value != _NEUTRAL.get(key):
                raise ValueError(f"`{key}` is not supported; leave it out")
        return self


def chat_routes(generator: Generator) -> APIRouter:
    router, model = APIRouter(prefix="/v1"), generator.name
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
        pieces = _pieces(generator, body)
        if body.stream:
            # Until the first piece is here, a refusal can still have its own status.
            return _Stream(head, await anext(pieces), pieces, body.stream_options.include_usage)
        return JSONResponse(head | await _whole(pieces))

    return router


async def _pieces(generator: Generator, body: ChatRequest) -> Pieces:
    """Yield the reply's deltas, and then the whole generation. Closing this cancels the work."""
    loop, arrivals = asyncio.get_running_loop(), asyncio.Queue[Delta | None]()

    def post(delta: Delta) -> None:
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(arrivals.put_nowait, delta)

    messages, seed = [each.plain() for each in body.messages], secrets.randbits(62) if body.seed is None else body.seed
    request = GenerationRequest(messages, body.max_tokens, body.temperature, body.top_p, seed, body.stop)
    work = asyncio.ensure_future(awaited(partial(generator.submit, request, post)))
    work.add_done_callback(lambda _: arrivals.put_nowait(None))
    try:
        while delta := await arrivals.get():
            yield delta
        yield work.result()
    except RequestRejected as error:
        code = "context_length_exceeded" if isinstance(error, ContextFull) else "invalid_request"
        raise Refusal(400, code, str(error)) from None
    except RequestFailed as error:
        raise Refusal(502, "upstream_failed", f"the model's server failed: {error}") from None
    finally:
        work.cancel()


async def _whole(pieces: Pieces) -> dict[str, Any]:
    *rest, ending = [piece async for piece in pieces]
    assert isinstance(ending, Generation)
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
    def __init__(self, head: dict[str, Any], first: Delta | Generation, pieces: Pieces, with_usage: bool):
        self._head, self._pieces = head | {"object": "chat.completion.chunk"}, pieces
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(self._events(first, with_usage), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):  # or a reply that was given up would run on until it is collected
            await super().__call__(scope, receive, send)

    async def _events(self, piece: Delta | Generation, with_usage: bool) -> AsyncGenerator[str, None]:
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
