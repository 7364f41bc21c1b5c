"""A model that is itself behind a server, as a long-lived server of ours needs it."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import openai

from nextstate.endpoint.client import LiveEndpoint
from nextstate.serving.completion import ChatRequest, Delta, Ending
from nextstate.serving.refusal import Refusal
from nextstate.serving.relay import relay
from nextstate.serving.splitter import Splitter


class Upstream(LiveEndpoint):
    """An endpoint that also streams."""

    async def complete(self, request: ChatRequest) -> AsyncGenerator[Delta | Ending, None]:
        splitter, reason, usage = Splitter(thinking=False), None, None
        async with aclosing(relay(lambda post: self.schedule(self._stream(request, post)))) as chunks:
            async for chunk in chunks:
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    delta, reason = choice.get("delta") or {}, choice.get("finish_reason") or reason
                    yield Delta(delta.get("reasoning_content") or delta.get("reasoning") or "")
                    yield splitter.add(delta.get("content") or "")
        if not reason:
            raise Refusal(502, "upstream_failed", "the model's server did not stream a reply to its end")
        yield splitter.add("", last=True)
        yield Ending(reason, usage)

    async def _stream(self, request: ChatRequest, post: Callable[[Any], None]) -> None:
        body = request.model_dump(include={"temperature", "top_p", "seed", "max_tokens", "stop"}, exclude_none=True)
        body |= {"messages": [message.plain() for message in request.messages], "stop": request.stop or openai.omit}
        try:
            async with await self._client.chat.completions.create(
                model=self.model, stream=True, stream_options={"include_usage": True}, **body
            ) as chunks:
                async for chunk in chunks:
                    post(chunk.to_dict(warnings=False))
        except openai.APIStatusError as error:
            said = f"the model's server says: HTTP {error.status_code}: {self._redact(error.response.text)}"
            if error.status_code in (400, 413, 422):
                raise Refusal(400, "invalid_request", said) from None
            raise Refusal(502, "upstream_failed", said) from None
        except (openai.APIError, json.JSONDecodeError) as error:
            raise Refusal(502, "upstream_failed", f"the model's server failed: {self._redact(str(error))}") from None
