"""A client for OpenAI's chat route, with bounded concurrency, time-outs, back-off and a disk cache.

Requests run on an event loop in the endpoint's own thread. So blocking code (`ask`), threads and pipelines (`submit`)
and other event loops (`chat`) can share one endpoint and its limit.
"""

import asyncio
import json
import os
import re
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

import openai
from pydantic import ValidationError

from nextstate.atomic import write_text
from nextstate.endpoint.reply import (
    ContextFull,
    EndpointDown,
    Reply,
    RequestFailed,
    RequestRejected,
    Usage,
    parse_reply,
)
from nextstate.endpoint.settings import base_url
from nextstate.errors import UserError
from nextstate.hashing import hex_digest
from nextstate.progress import notice

Conversation = Sequence[Mapping[str, Any]]
_Value = TypeVar("_Value")
_UNUSABLE_TRIES = 3
CHECK_THE_SERVER = "Check the server, then run the same command again"
_EXTENSIONS = ("top_k", "logprobs")  # not every server has these, nor says so when it refuses them
_NEWER_LIMIT = ("HTTP 400", "max_completion_tokens", "upported")
# How OpenAI, vLLM, SGLang, llama.cpp and our own server refuse a long prompt.
_TOO_LONG = re.compile(r"context|maximum (allowed|model) length|too long", re.IGNORECASE)
_PROBE = {"messages": [{"role": "user", "content": "Say OK."}], "max_tokens": 16}


class _NoAnswer(RequestFailed):
    """A failure that a dead server would show too."""


def _failure(status: int, said: str) -> RequestFailed:
    kind = _NoAnswer if status >= 500 or status in (408, 429) else RequestFailed
    if status in (400, 413, 422):
        kind = ContextFull if _TOO_LONG.search(said) else RequestRejected
    return kind(f"HTTP {status}: {said}")


def _cache_file(folder: Path, key: str) -> Path:
    """Each reply has its own file, written atomically, so processes can share a cache on any file system."""
    return folder / key[:2] / f"{key}.json"


def _read_cached(file: Path) -> Reply | None:
    try:
        return Reply.model_validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


class Endpoint:
    def __init__(
        self,
        url: str,
        model: str,
        role: str = "model",
        *,
        concurrency: int = 32,
        timeout: float = 600,
        retries: int = 5,
        cache: Path | None = None,
        may_move: bool = False,
    ):
        """`role` names the server in messages, and its key: `NEXTSTATE_<ROLE>_API_KEY`, or else `OPENAI_API_KEY`.

        With `may_move`, the cache key leaves out the URL, so cached replies are still used after it has changed.
        """
        self.model, self.role, self.concurrency = model, role, concurrency
        self.usage = Usage()
        self._key_variable = f"NEXTSTATE_{role.split()[0].upper()}_API_KEY"
        try:
            self.url = base_url(url, self._key_variable)
        except ValueError as error:
            raise UserError(f"the {role}'s {error}") from None
        self._key = os.environ.get(self._key_variable, os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"the {role}'s API key holds characters that no key has. Set {self._key_variable} again")
        # The SDK retries time-outs, lost connections, 429 and 5xx with back-off, and honours Retry-After.
        self._client = openai.AsyncOpenAI(
            base_url=self.url, api_key=self._key or "none", timeout=timeout, max_retries=retries
        )
        self._cache = cache
        self._identity = [model] if may_move else [self.url, model]
        self._slots = asyncio.Semaphore(concurrency)
        self._probing = asyncio.Lock()
        self._running: dict[str, asyncio.Task[Reply]] = {}
        self._signs_of_life = 0
        self._down = ""
        self._limit_name, self._refused = "max_tokens", set[str]()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=f"{role} endpoint", daemon=True)
        self._thread.start()

    def submit(self, messages: Conversation, **parameters: Any) -> Future[Reply]:
        """Start a request. `parameters` are the chat route's own; those that are None are left out.

        A request with a `seed`, or at `temperature` 0, is sent once: its reply is cached, and shared with equal
        requests under way. The future raises `RequestFailed` or `EndpointDown`.
        """
        given = {name: value for name, value in parameters.items() if value is not None}
        return self.schedule(self._request({"messages": list(messages), **given}))

    def ask(self, messages: Conversation, **parameters: Any) -> Reply:
        return self.submit(messages, **parameters).result()

    async def chat(self, messages: Conversation, **parameters: Any) -> Reply:
        return await asyncio.wrap_future(self.submit(messages, **parameters))

    async def stream(self, messages: Conversation, take: Callable[[dict[str, Any]], None], **parameters: Any) -> None:
        """Pass each chunk of a streamed reply to `take`, from a coroutine given to `schedule`. It is never cached."""
        body: Any = {name: value for name, value in parameters.items() if value is not None} | {"messages": messages}
        try:
            async with await self._client.chat.completions.create(
                model=self.model, stream=True, stream_options={"include_usage": True}, **body
            ) as chunks:
                async for chunk in chunks:
                    take(chunk.to_dict(warnings=False))
        except openai.APIStatusError as error:
            raise _failure(error.status_code, self._redact(error.response.text)) from None
        except (openai.APIError, json.JSONDecodeError) as error:
            raise RequestFailed(self._redact(str(error))) from None

    async def call(self, route: str, body: Mapping[str, Any] | None, advice: str, retry: bool = True) -> bytes:
        """Post to another route, from a coroutine given to `schedule`. It raises as a chat does, and is never cached.

        `route` starts at the server's root. `advice` is for a user whose server does not have it. Without a `body`
        it is a GET.
        """
        async with self._slots:
            try:
                return await self._exchange(self.url.removesuffix("/v1") + route, body, advice, retry)
            except _NoAnswer as error:
                raise self._give_up(str(error), CHECK_THE_SERVER) from None

    def schedule(self, work: Coroutine[Any, Any, _Value]) -> Future[_Value]:
        """Run a coroutine that makes several requests, such as a judge's three tries."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Cancel the requests in flight, and stop the thread."""
        if not self._loop.is_closed():
            self.schedule(self._shut_down()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _shut_down(self) -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_default_executor()

    async def _request(self, request: dict[str, Any]) -> Reply:
        try:
            if "seed" not in request and request.get("temperature") != 0:
                return await self._send(request, None)
            key = hex_digest([*self._identity, request])
            if key in self._running:
                reply = await asyncio.shield(self._running[key])
            elif self._cache and (kept := _read_cached(_cache_file(self._cache, key))):
                reply = kept
            else:
                self._running[key] = asyncio.create_task(self._send(request, key))
                self._running[key].add_done_callback(lambda _: self._running.pop(key))
                return await asyncio.shield(self._running[key])
        except RequestFailed:
            self.usage.failed += 1
            raise
        self.usage.cached += 1
        return reply

    async def _send(self, request: dict[str, Any], key: str | None) -> Reply:
        async with self._slots:
            signs = self._signs_of_life
            try:
                reply = await self._usable_reply(request)
            except _NoAnswer:
                await self._check_alive(signs)
                raise
            # The slot is held until the reply is on disk, so a kill loses at most `concurrency` replies.
            if self._cache and key:
                await asyncio.to_thread(write_text, _cache_file(self._cache, key), reply.model_dump_json())
        self.usage.answered += 1
        return reply

    async def _usable_reply(self, request: dict[str, Any]) -> Reply:
        for _ in range(_UNUSABLE_TRIES):
            try:
                reply = parse_reply(await self._post(request))
            except ValueError as error:
                fault: RequestFailed = _NoAnswer(self._redact(str(error)))
                continue
            self._signs_of_life += 1
            self.usage.prompt_tokens += reply.prompt_tokens
            self.usage.completion_tokens += reply.completion_tokens
            if not (reply.empty or reply.broken_off):
                return reply
            fault = RequestFailed(
                f"the server ended the reply with {reply.broken_off}"
                if reply.broken_off
                else "the reply had no content"
            )
        raise fault

    async def _post(self, request: dict[str, Any]) -> bytes:
        """Send a chat request, and adapt it to a server that refuses some of its parameters."""
        body = {self._limit_name if name == "max_tokens" else name: value for name, value in request.items()}
        body = {name: value for name, value in body.items() if name not in self._refused}
        advice = f"Check the model's name ({self.model}) and the URL, which usually ends in /v1"
        try:
            return await self._exchange("/chat/completions", {"model": self.model, **body}, advice)
        except RequestRejected as error:
            if "max_tokens" in body and all(word in str(error) for word in _NEWER_LIMIT):
                self._limit_name = "max_completion_tokens"  # OpenAI's reasoning models refuse the older name
                return await self._post(request)
            named = [name for name in (*_EXTENSIONS, "temperature", "top_p") if name in body and name in str(error)]
            refused = named or [name for name in _EXTENSIONS if name in body]
            if not refused or isinstance(error, ContextFull):
                raise
        reply = await self._post({name: value for name, value in request.items() if name not in refused})
        if new := sorted({*refused} - self._refused):  # only now is it known that they were the cause
            self._refused.update(new)
            notice(f"warning: the {self.role} refuses {' and '.join(new)}, so its own defaults apply")
        return reply

    async def _exchange(self, route: str, body: Mapping[str, Any] | None, advice: str, retry: bool = True) -> bytes:
        if self._down:
            raise EndpointDown(self._down)
        options: openai.RequestOptions = {} if retry else {"max_retries": 0}
        try:
            if body is None:
                return await self._client.get(route, cast_to=bytes, options=options)
            return await self._client.post(route, body=body, cast_to=bytes, options=options)
        except openai.APITimeoutError:
            raise _NoAnswer(f"no answer within {self._client.timeout} seconds") from None
        except openai.APIConnectionError:
            raise _NoAnswer("no connection") from None
        except openai.APIStatusError as error:
            status, said = error.status_code, self._redact(error.response.text)
        if status in (401, 403):
            raise self._give_up(f"HTTP {status}: {said}", f"Put a valid key in {self._key_variable}")
        if status in (404, 405):
            raise self._give_up(f"HTTP {status}: {said}", advice)
        raise _failure(status, said)

    async def _check_alive(self, signs: int) -> None:
        """Probe the server with a minimal request, unless it has answered since the failed one began."""
        async with self._probing:
            if self._signs_of_life == signs:
                try:
                    await self._usable_reply(_PROBE)
                except _NoAnswer as error:
                    raise self._give_up(str(error), CHECK_THE_SERVER) from None
                except RequestFailed:
                    self._signs_of_life += 1

    def _give_up(self, reason: str, advice: str) -> EndpointDown:
        self._down = self._down or f"the {self.role} at {self.url} does not answer ({reason}). {advice}"
        return EndpointDown(self._down)

    def _redact(self, text: str) -> str:
        """Shorten a server's error message, and remove the key, which some servers quote."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


class LiveEndpoint(Endpoint):
    """For episodes, not batch jobs: it drops a request that nobody waits for, and tries again after an outage."""

    async def _request(self, request: dict[str, Any]) -> Reply:
        """Send without deduplication or caching, so that cancelling the caller cancels the request."""
        return await self._send(request, None)

    def _give_up(self, reason: str, advice: str) -> EndpointDown:
        down, self._down = super()._give_up(reason, advice), ""
        return down
