"""vLLM and SGLang as samplers: token ids in, token ids and log-probs out, and new weights from disk.

GSPO needs the tokens that were drawn, and tokenising a completion's text again may give others.
"""

import asyncio
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nextstate.data.actions import parse_json
from nextstate.endpoint.client import Endpoint
from nextstate.endpoint.reply import EndpointDown, RequestFailed
from nextstate.endpoint.settings import SEEDS
from nextstate.inference.generator import Generation, GenerationRequest, Generator, OnDelta

# A server takes its defaults from the model's generation_config.json, and any of these would bend the distribution.
_PLAIN = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_WAITS = (0, 0.5, 2, 8)  # seconds before each try


class RolloutServers(Generator):
    """A generator for prompts of tokens. Requests with the same prompt go to the same server, to share its prefix."""

    name = "the rollout servers"

    def __init__(self, kind: str, endpoints: Sequence[Endpoint], stop_tokens: Collection[int], first: int = 0):
        """The servers take turns, starting with number `first`."""
        self._servers = [SERVERS[kind](endpoint, stop_tokens) for endpoint in endpoints]
        self.scales_logprobs = SERVERS[kind].scales_logprobs
        self._turn = first - 1
        self._prompt: Sequence[int] = ()

    def submit(self, request: GenerationRequest, on_delta: OnDelta | None = None) -> Future[Generation]:
        self._turn, self._prompt = self._turn + (request.tokens != self._prompt), request.tokens
        return self._servers[self._turn % len(self._servers)].sample(request)

    def load(self, folder: Path) -> None:
        """Have every server load the weights in a Hugging Face folder, and forget its cached prefixes."""
        for loading in [server.load(folder) for server in self._servers]:
            loading.result()

    def close(self) -> None:
        for server in self._servers:
            server.endpoint.close()


class TokenServer(ABC):
    scales_logprobs: bool
    """Whether its log-probs are those after the temperature."""
    _advice: str

    def __init__(self, endpoint: Endpoint, stop_tokens: Collection[int]):
        self.endpoint, self._stop_tokens = endpoint, sorted(stop_tokens)

    def sample(self, request: GenerationRequest) -> Future[Generation]:
        """The future raises `RequestFailed` if this request was refused, and `EndpointDown` if any would be."""
        return self.endpoint.schedule(self._sample(request))

    def load(self, folder: Path) -> Future[None]:
        return self.endpoint.schedule(self._load(str(folder.resolve())))

    async def _sample(self, request: GenerationRequest) -> Generation:
        shared = {"temperature": request.temperature, "top_p": request.top_p, "stop_token_ids": self._stop_tokens}
        body = await self.endpoint.call(*self._request(request, _PLAIN | shared), self._advice)
        try:
            ending, tokens, logprobs = self._read(json.loads(body))
            tokens, logprobs = [int(token) for token in tokens], [float(each) for each in logprobs]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EndpointDown(
                f"the rollout server at {self.endpoint.url} sent no token ids with log-probs. {self._advice}"
            ) from None
        if ending not in ("stop", "length"):
            raise RequestFailed(f"the server ended it with {ending!r:.40}")
        if not tokens or len(tokens) != len(logprobs) or not all(map(math.isfinite, logprobs)):
            raise RequestFailed("the reply lacks a finite log-prob for each token")
        return Generation(tokens=tokens, logprobs=logprobs, finish_reason=ending)

    async def _load(self, folder: str) -> None:
        try:
            for route, body in self._reloading(folder):
                await self._call_until_done(route, body)
        except RequestFailed as error:
            raise EndpointDown(
                f"the rollout server at {self.endpoint.url} did not load {folder} ({error}). "
                "It must see that path, and have been started on a model of the same shape"
            ) from None

    async def _call_until_done(self, route: str, body: dict[str, Any]) -> None:
        """A server can refuse with HTTP 200, as vLLM does a cache reset while any request still holds blocks."""
        for wait in _WAITS:
            await asyncio.sleep(wait)
            reply = parse_json((await self.endpoint.call(route, body, self._advice)).decode(errors="replace"))
            if not (isinstance(reply, dict) and reply.get("success") is False):
                return
        raise RequestFailed(f"{route} answered {json.dumps(reply):.200}")

    @abstractmethod
    def _request(self, request: GenerationRequest, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The route and the body."""

    @abstractmethod
    def _read(self, reply: Any) -> tuple[str, list[int], list[float]]:
        """Why it ended, the tokens, and their log-probs."""

    @abstractmethod
    def _reloading(self, folder: str) -> list[tuple[str, dict[str, Any]]]: ...


class Vllm(TokenServer):
    scales_logprobs = False
    _advice = "Check that it is vLLM, started with VLLM_SERVER_DEV_MODE=1, or set gspo.server.kind"

    def _request(self, request: GenerationRequest, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        own = {"prompt": list(request.tokens), "max_tokens": request.max_new_tokens, "seed": request.seed % SEEDS}
        return "/v1/completions", {**own, **sampling, "logprobs": 0, "return_token_ids": True}

    def _read(self, reply: Any) -> tuple[str, list[int], list[float]]:
        choice = reply["choices"][0]
        return choice["finish_reason"], choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def _reloading(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        return [("/collective_rpc", reload), ("/reset_prefix_cache", {})]


class Sglang(TokenServer):
    scales_logprobs = True
    _advice = "Check that it is SGLang, or set gspo.server.kind"

    def _request(self, request: GenerationRequest, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        sampling = {**sampling, "max_new_tokens": request.max_new_tokens, "sampling_seed": request.seed % SEEDS}
        return "/generate", {"input_ids": list(request.tokens), "sampling_params": sampling, "return_logprob": True}

    def _read(self, reply: Any) -> tuple[str, list[int], list[float]]:
        # Each row is a log-prob, a token id and, if asked for, its text. A request that was aborted may have none.
        rows = reply["meta_info"].get("output_token_logprobs") or []
        return reply["meta_info"]["finish_reason"]["type"], [row[1] for row in rows], [row[0] for row in rows]

    def _reloading(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        return [("/update_weights_from_disk", {"model_path": folder})]  # it flushes its cache itself


SERVERS: dict[str, type[TokenServer]] = {"vllm": Vllm, "sglang": Sglang}
