"""Chat completions from the model in this process, in the same batch as its episodes."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2
import numpy as np
from tokenizers.decoders import DecodeStream

from nextstate.data.markup import THINK
from nextstate.model.sampler import Request
from nextstate.model.state import State
from nextstate.serving.completion import ChatRequest, Delta, Ending
from nextstate.serving.prefix_cache import PrefixCache
from nextstate.serving.refusal import Refusal
from nextstate.serving.relay import on_this_loop, relay
from nextstate.serving.splitter import Splitter
from nextstate.simulator.local_predictor import LocalPredictor

_WORTH_AN_ENTRY = 64  # shared tokens, against the cost of one more pass


class LocalCompleter:
    def __init__(self, predictor: LocalPredictor, cache_bytes: int):
        self._predictor, self._renderer = predictor, predictor.renderer
        self.cache = PrefixCache(cache_bytes)
        added = self._renderer.tokenizer.added_tokens_decoder.values()
        self._control = re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    async def complete(self, request: ChatRequest) -> AsyncGenerator[Delta | Ending, None]:
        renderer, context = self._renderer, self._predictor.context
        lasting, cue = await asyncio.to_thread(self._prompt, request)
        prompt, limit = lasting + cue, request.max_tokens or self._predictor.max_new_tokens
        if len(prompt) + limit > context:
            message = f"{len(prompt):,} tokens and {limit:,} for the answer exceed the model's context of {context:,}"
            raise Refusal(400, "context_length_exceeded", message)
        state, cached = await self._resume(lasting)
        seed = secrets.randbits(62) if request.seed is None else request.seed
        sampling = Request(prompt, limit, request.temperature, request.top_p, seed, cue=len(cue))

        splitter = Splitter(renderer.decode(prompt[-4:]).rstrip().endswith(THINK), request.stop)
        decoder, tokens, decoded, ended = DecodeStream(skip_special_tokens=False), list[int](), 0, False
        async with aclosing(self._sample(_after(state, sampling))) as sampled:
            async for token in sampled:
                if ended := token in renderer.stop_tokens:
                    continue
                tokens.append(token)
                text = decoder.step(renderer.tokenizer.backend_tokenizer, token) or ""
                decoded += len(text)
                yield splitter.add(text)
                if splitter.stopped:
                    break
        yield splitter.add(renderer.decode(tokens)[decoded:], last=True)  # with any character that was cut in two
        written = len(tokens) + ended
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
        reason = "stop" if ended or splitter.stopped else "length"
        yield Ending(reason, usage | {"prompt_tokens_details": {"cached_tokens": cached}})

    def _prompt(self, request: ChatRequest) -> tuple[list[int], list[int]]:
        """The tokens that the conversation's next request will repeat, and the cue that it will not."""
        renderer, messages = self._renderer, [message.plain() for message in request.messages]
        for message in messages:  # text cannot end its own message. What a client has escaped already stays as it is
            message["content"] = self._control.sub(lambda found: renderer.markup.escape(found[0]), message["content"])
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": True}
        try:
            text = str(renderer.tokenizer.apply_chat_template(messages, **options))
        except jinja2.TemplateError as error:
            raise Refusal(400, "invalid_request", f"the chat template refuses these messages: {error}") from None
        if text.endswith(usual := renderer.decode(renderer.cues[True])):
            return renderer.encode(text.removesuffix(usual)), renderer.cues[self._predictor.reasoning]
        tokens = renderer.encode(text)
        return tokens[:-1], tokens[-1:]

    async def _resume(self, lasting: list[int]) -> tuple[State | None, int]:
        """The state to go on from, and how many tokens the cache has saved."""
        state, shared = self.cache.find(np.array(lasting, dtype=np.int64))
        cached = state.length if state else 0
        if cached + _WORTH_AN_ENTRY <= shared < len(lasting):
            reading = self._predictor.scheduler.submit(_after(state, Request(lasting[: shared + 1], 1, cue=1)))
            if state := (await asyncio.wrap_future(reading)).snapshot:
                self.cache.add(state)
        return state, cached

    async def _sample(self, request: Request) -> AsyncGenerator[int, None]:
        start = partial(self._predictor.scheduler.submit, request, on_snapshot=on_this_loop(self.cache.add))
        async with aclosing(relay(start)) as arrivals:
            async for tokens in arrivals:
                for token in tokens:
                    yield token


def _after(state: State | None, request: Request) -> Request:
    return replace(request, state=state, prompt=request.prompt[state.length :]) if state else request
