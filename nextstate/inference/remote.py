"""A generator behind an OpenAI-compatible server. The server batches requests and caches prefixes itself."""

from concurrent.futures import Future
from itertools import accumulate
from typing import Any

from nextstate.data.markup import END_THINK
from nextstate.data.prompting import Prompting
from nextstate.data.system_prompt import Template
from nextstate.endpoint.client import Endpoint
from nextstate.endpoint.reply import RequestFailed
from nextstate.endpoint.settings import SEEDS
from nextstate.inference.generator import Delta, Generation, GenerationRequest, Generator, OnDelta
from nextstate.inference.splitter import Splitter
from nextstate.progress import notice


class ServerGenerator(Generator):
    def __init__(
        self, endpoint: Endpoint, template: Template = "full", max_new_tokens: int | None = None, scored: bool = False
    ):
        self.scored, self._warned = scored, False
        self.endpoint, self.name, self.usage = endpoint, endpoint.model, endpoint.usage
        self.prompting, self._max_new_tokens = Prompting(template=template), max_new_tokens
        self._ahead = 2 * endpoint.concurrency  # keeps every connection busy, without holding every prompt

    def submit(self, request: GenerationRequest, on_delta: OnDelta | None = None) -> Future[Generation]:
        parameters = {
            "temperature": request.temperature,
            "top_p": request.top_p if request.temperature else None,
            "seed": request.seed % SEEDS if request.temperature else None,
            "max_tokens": request.max_new_tokens or self._max_new_tokens,
            "stop": list(request.stop) or None,
        }
        work = self._stream(request, parameters, on_delta) if on_delta else self._whole(request, parameters)
        return self.endpoint.schedule(work)

    def close(self) -> None:
        self.endpoint.close()

    async def _whole(self, request: GenerationRequest, parameters: dict[str, Any]) -> Generation:
        # Left out, top_k would come from the model's generation_config.json, and bend the samples.
        extensions = {"top_k": -1 if request.temperature else None, "logprobs": self.scored or None}
        reply = await self.endpoint.chat(request.messages, **parameters, **extensions)
        if self.scored and not (reply.logprobs or self._warned):
            self._warned = True
            notice(
                f"warning: {self.name} gives no log-probs, so its answers have a confidence only where the logs agree"
            )
        reasoning_ends = "".join(text for text, _ in reply.logprobs).rfind(END_THINK)
        starts = accumulate((len(text) for text, _ in reply.logprobs), initial=0)
        logprobs = [
            logprob for (_, logprob), start in zip(reply.logprobs, starts, strict=False) if start > reasoning_ends
        ]
        reason = "length" if reply.truncated else "stop"
        return Generation(reply.content, reply.reasoning, logprobs=logprobs, finish_reason=reason)

    async def _stream(self, request: GenerationRequest, parameters: dict[str, Any], on_delta: OnDelta) -> Generation:
        splitter, deltas, reason, usage = Splitter(thinking=False), list[Delta](), None, None

        def take(chunk: dict[str, Any]) -> None:
            nonlocal reason, usage
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or []:
                sent, reason = choice.get("delta") or {}, choice.get("finish_reason") or reason
                thought = sent.get("reasoning_content") or sent.get("reasoning") or ""
                deltas.append(Delta(thought, sent.get("content") or ""))
                on_delta(Delta(thought))
                on_delta(splitter.add(deltas[-1].content))

        await self.endpoint.stream(request.messages, take, **parameters)
        if not reason:
            raise RequestFailed("the reply was not streamed to its end")
        on_delta(splitter.add("", last=True))
        text, reasoning = "".join(each.content for each in deltas), "".join(each.reasoning for each in deltas)
        return Generation(text, reasoning, finish_reason=reason, usage=usage)
