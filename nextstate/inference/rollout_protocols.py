"""One rollout server's routes, in vLLM's protocol or SGLang's: token ids in, token ids and log-probs out, new weights.

GSPO needs the tokens that were drawn, and tokenising a completion's text again may give others.
"""

import asyncio
import json
import math
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from nextstate.data.actions import parse_json
from nextstate.endpoint.client import LiveEndpoint
from nextstate.endpoint.reply import EndpointDown, RequestFailed
from nextstate.endpoint.settings import SEEDS
from nextstate.inference.generator import Generation, GenerationRequest
from nextstate.inference.weight_groups import (
    GROUP_SECONDS,
    OWN_GROUP,
    NcclGroup,
    PackedGroup,
    TorchGroup,
    WeightGroup,
    open_store,
)

Body = dict[str, Any]
Listing = tuple[list[str], list[str], list[list[int]]]
"""The names, dtypes and shapes of a bucket's tensors."""
Invitation = tuple[Body, Callable[[], WeightGroup]]
"""What a server needs to find a new group, and the call by which the trainer joins it."""

# A server takes its defaults from the model's generation_config.json, and any of these would bend the distribution.
_PLAIN = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_WAITS = (0, 0.5, 2, 8)  # seconds before each try of a cache reset
_RETRIES = 2  # too few for a server to restart unnoticed, with other weights


class TokenServer(ABC):
    """Its coroutines go to `run`. They raise `RequestFailed` for a refusal, and `EndpointDown` for no answer."""

    scales_logprobs: bool
    """Whether its log-probs are those after the temperature."""
    _advice: str
    _PAUSE: tuple[str, Body]
    _RESUME: str
    _BEGIN: str
    _END: str
    _ABOUT_WEIGHTS: str

    def __init__(self, url: str, stop_tokens: Collection[int], concurrency: int, timeout: float):
        connect = partial(LiveEndpoint, url, "", "rollout server", timeout=timeout, retries=_RETRIES)
        # Paused requests hold every slot of the first client, so the call that resumes them needs another.
        self._sampling, self._control = connect(concurrency=concurrency), connect()
        self.url, self.paused, self._resumed_once = self._control.url, False, False
        self._stop_tokens, self._adapters = sorted(stop_tokens), list[str]()

    def sample(self, request: GenerationRequest) -> Future[Generation]:
        return self._sampling.schedule(self._sample(request))

    def run(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return self._control.schedule(work)

    def close(self) -> None:
        self._sampling.close()
        self._control.close()

    async def healthy(self, seconds: float) -> bool:
        with suppress(RequestFailed, EndpointDown):
            await self._call("/health", None, seconds, retry=False)
            return True
        return False

    async def version(self) -> str | None:
        """The name that the last broadcast gave its weights. A server that has restarted has lost it."""
        return (await self._call(self._ABOUT_WEIGHTS, None)).get("weight_version")

    async def pause(self) -> None:
        """Freeze the running requests. When they go on, the server first reads their tokens again."""
        self.paused = True
        await self._call(*self._PAUSE)

    async def resume(self) -> None:
        if self.paused:
            await self._call(self._RESUME, {})
        elif not self._resumed_once:  # an earlier trainer may have died while it was paused
            with suppress(RequestFailed, EndpointDown):
                await self._call(self._RESUME, {}, retry=False)
        self.paused, self._resumed_once = False, True

    async def begin_update(self) -> None:
        await self.pause()
        try:
            await self._call(self._BEGIN, {}, retry=False)
        except (RequestFailed, EndpointDown):  # an update that broke off may still be open
            with suppress(RequestFailed, EndpointDown):
                await self._call(self._END, {}, retry=False)
            await self._call(self._BEGIN, {}, retry=False)

    @abstractmethod
    async def workers(self, device: torch.device) -> int:
        """How many ranks it takes in a group. Raises if it cannot join one with a trainer on this device."""

    @staticmethod
    @abstractmethod
    def invitation(address: str, size: int, device: torch.device) -> Invitation: ...

    @abstractmethod
    async def join(self, invitation: Body, first_rank: int) -> None: ...

    @abstractmethod
    async def receive(self, listing: Listing, version: str) -> None:
        """Returns once the trainer has broadcast these tensors, and the server has loaded them."""

    @abstractmethod
    async def finish_update(self, version: str) -> None: ...

    @abstractmethod
    async def load(self, folder: Path) -> None:
        """Load the weights in a Hugging Face folder, and forget cached prefixes."""

    @abstractmethod
    async def load_adapter(self, folder: Path, in_use: Collection[str]) -> None:
        """Load a PEFT adapter for all later requests. `in_use` names the folders that running requests may need."""

    @abstractmethod
    def _request(self, request: GenerationRequest, sampling: Body) -> tuple[str, Body]:
        """The route and the body."""

    @abstractmethod
    def _read(self, reply: Any) -> tuple[str, list[int], list[float]]:
        """Why it ended, the tokens, and their log-probs."""

    async def _sample(self, request: GenerationRequest) -> Generation:
        shared = {"temperature": request.temperature, "top_p": request.top_p, "stop_token_ids": self._stop_tokens}
        body = await self._sampling.call(*self._request(request, _PLAIN | shared), self._advice)
        try:
            ending, tokens, logprobs = self._read(json.loads(body))
            tokens, logprobs = [int(token) for token in tokens], [float(each) for each in logprobs]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EndpointDown(
                f"the rollout server at {self.url} sent no token ids with log-probs. {self._advice}"
            ) from None
        if ending not in ("stop", "length"):
            raise RequestFailed(f"the server ended it with {ending!r:.40}")
        if not tokens or len(tokens) != len(logprobs) or not all(map(math.isfinite, logprobs)):
            raise RequestFailed("the reply lacks a finite log-prob for each token")
        return Generation(tokens=tokens, logprobs=logprobs, finish_reason=ending)

    async def _call(
        self, route: str, body: Body | None, seconds: float | None = GROUP_SECONDS, retry: bool = True
    ) -> Body:
        """A GET if there is no body. A server can refuse with HTTP 200 and `success: false`."""
        try:
            raw = await asyncio.wait_for(self._control.call(route, body, self._advice, retry), seconds)
        except TimeoutError:
            raise EndpointDown(f"the rollout server at {self.url} gave no answer to {route} in {seconds} s") from None
        reply = parse_json(raw.decode(errors="replace"))
        if isinstance(reply, dict) and reply.get("success") is False:
            raise RequestFailed(f"{route} answered {json.dumps(reply):.200}")
        return reply if isinstance(reply, dict) else {}

    async def _reset_cache(self, route: str) -> None:
        """A server refuses while any request holds blocks, which a cancelled one does for a moment."""
        for wait in _WAITS:
            await asyncio.sleep(wait)
            try:
                await self._call(route, {})
                return
            except RequestFailed as error:
                refusal = error
        raise refusal


class Vllm(TokenServer):
    """Also the protocol of `nextstate serve --rollouts`, which alone has gloo."""

    scales_logprobs = False
    _advice = (
        "Check that it is `nextstate serve --rollouts`, or vLLM started with VLLM_SERVER_DEV_MODE=1, "
        "or set gspo.server.kind"
    )
    _PAUSE, _RESUME = ("/pause?mode=keep&clear_cache=true", {}), "/resume"
    _BEGIN, _END, _ABOUT_WEIGHTS = "/start_weight_update", "/finish_weight_update", "/weight_info"

    async def workers(self, device: torch.device) -> int:
        reply, backend = await self._call("/get_world_size", None), "nccl" if device.type == "cuda" else "gloo"
        if backend not in reply.get("backends", ["nccl"]) or not isinstance(reply.get("world_size"), int):
            raise RequestFailed(f"it cannot join a {backend} group, which a trainer on {device.type} needs")
        return reply["world_size"]

    @staticmethod
    def invitation(address: str, size: int, device: torch.device) -> Invitation:
        if device.type == "cuda":
            unique_id = NcclGroup.unique_id()
            found_by = {"nccl_unique_id_b64": b64encode(unique_id).decode(), "world_size": size}
            return found_by, partial(NcclGroup, unique_id, 0, size, device)
        store = open_store(address)
        found_by = {"master_address": address, "master_port": store.port, "world_size": size}
        return found_by, partial(PackedGroup, store, 0, size)

    async def join(self, invitation: Body, first_rank: int) -> None:
        body = {"init_info": invitation | {"rank_offset": first_rank}}
        await self._call("/init_weight_transfer_engine", body, retry=False)

    async def receive(self, listing: Listing, version: str) -> None:
        body = {"update_info": dict(zip(("names", "dtype_names", "shapes"), listing, strict=True))}
        await self._call("/update_weights", body, retry=False)

    async def finish_update(self, version: str) -> None:
        await self._call(self._END, {"weight_version": version}, retry=False)
        await self._reset_cache("/reset_prefix_cache")

    async def load(self, folder: Path) -> None:
        await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}, None)
        await self._reset_cache("/reset_prefix_cache")
        self._adapters = []

    async def load_adapter(self, folder: Path, in_use: Collection[str]) -> None:
        """One adapter is replaced in place. Its path is part of the cache's key, so old prefixes are not reused."""
        await self.pause()
        body = {"lora_name": OWN_GROUP, "lora_path": str(folder), "load_inplace": True, "is_3d_lora_weight": True}
        await self._call("/v1/load_lora_adapter", body, None)
        self._adapters = [OWN_GROUP]

    def _request(self, request: GenerationRequest, sampling: Body) -> tuple[str, Body]:
        own = {"prompt": list(request.tokens), "max_tokens": request.max_new_tokens, "seed": request.seed % SEEDS}
        adapter = {"model": self._adapters[-1]} if self._adapters else {}
        return "/v1/completions", {**own, **adapter, **sampling, "logprobs": 0, "return_token_ids": True}

    def _read(self, reply: Any) -> tuple[str, list[int], list[float]]:
        choice = reply["choices"][0]
        return choice["finish_reason"], choice["token_ids"], choice["logprobs"]["token_logprobs"]


class Sglang(TokenServer):
    scales_logprobs = True
    _advice = "Check that it is SGLang, or set gspo.server.kind"
    _PAUSE, _RESUME = ("/pause_generation", {"mode": "retract"}), "/continue_generation"
    _BEGIN, _END, _ABOUT_WEIGHTS = "/begin_weight_update", "/end_weight_update", "/model_info"
    _group = ""

    async def workers(self, device: torch.device) -> int:
        reply = await self._call("/server_info", None)
        if reply.get("dp_size", 1) != 1 or reply.get("pp_size", 1) != 1 or not isinstance(reply.get("tp_size"), int):
            raise RequestFailed("SGLang takes a broadcast with tensor parallelism alone")
        if reply.get("device", "cuda") != device.type:
            raise RequestFailed(f"it does not run on {device.type}, as the trainer does")
        return reply["tp_size"]

    @staticmethod
    def invitation(address: str, size: int, device: torch.device) -> Invitation:
        store, name = open_store(address), f"{OWN_GROUP}-{uuid4().hex[:12]}"
        found_by = {"master_address": address, "master_port": store.port, "world_size": size, "group_name": name}
        backend = {"backend": "nccl" if device.type == "cuda" else "gloo"}
        return found_by | backend, partial(TorchGroup, store, name, 0, size, device)

    async def join(self, invitation: Body, first_rank: int) -> None:
        if self._group:
            with suppress(RequestFailed):  # it has restarted since
                await self._call("/destroy_weights_update_group", {"group_name": self._group})
        self._group = invitation["group_name"]
        await self._call("/init_weights_update_group", invitation | {"rank_offset": first_rank}, retry=False)

    async def receive(self, listing: Listing, version: str) -> None:
        body = dict(zip(("names", "dtypes", "shapes"), listing, strict=True))
        more = {"group_name": self._group, "weight_version": version, "flush_cache": False}
        await self._call("/update_weights_from_distributed", body | more, retry=False)

    async def finish_update(self, version: str) -> None:
        await self._call(self._END, {}, retry=False)
        await self._reset_cache("/flush_cache")

    async def load(self, folder: Path) -> None:
        await self._call("/update_weights_from_disk", {"model_path": str(folder)}, None)  # it flushes its cache itself
        self._adapters = []

    async def load_adapter(self, folder: Path, in_use: Collection[str]) -> None:
        """SGLang cannot replace an adapter that is in use, so each has its own name, and no pause is needed."""
        await self._call("/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)}, None)
        older, self._adapters = self._adapters, [*(name for name in self._adapters if name in in_use), folder.name]
        for name in sorted({*older} - {*in_use}):
            with suppress(RequestFailed):  # it has restarted since
                await self._call("/unload_lora_adapter", {"lora_name": name})

    def _request(self, request: GenerationRequest, sampling: Body) -> tuple[str, Body]:
        sampling = {**sampling, "max_new_tokens": request.max_new_tokens, "sampling_seed": request.seed % SEEDS}
        body = {"input_ids": list(request.tokens), "sampling_params": sampling, "return_logprob": True}
        return "/generate", body | ({"lora_path": self._adapters[-1]} if self._adapters else {})

    def _read(self, reply: Any) -> tuple[str, list[int], list[float]]:
        # Each row is a log-prob, a token id and, if asked for, its text. A request that was aborted may have none.
        rows = reply["meta_info"].get("output_token_logprobs") or []
        return reply["meta_info"]["finish_reason"]["type"], [row[1] for row in rows], [row[0] for row in rows]


PROTOCOLS: dict[str, type[TokenServer]] = {"vllm": Vllm, "nextstate": Vllm, "sglang": Sglang}
