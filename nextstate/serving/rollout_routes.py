"""`--rollouts`: vLLM's routes for sampling token ids and for replacing the weights, on our own sampler."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from nextstate.endpoint.reply import RequestRejected
from nextstate.inference.generator import Generation, GenerationRequest, Generator
from nextstate.inference.local import DEFAULT_CONTEXT, LocalGenerator
from nextstate.inference.updatable import UpdatableModel
from nextstate.serving.gate import read_body
from nextstate.serving.refusal import Refusal


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class CompletionRequest(_Strict):
    """The options that would bend the distribution are accepted only at the values that turn them off."""

    prompt: list[NonNegativeInt] = Field(min_length=1)
    model: str | None = None
    max_tokens: PositiveInt | None = 16
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = None
    stop_token_ids: list[int] = []
    logprobs: Literal[0] | None = None
    return_token_ids: bool = False
    n: Literal[1] = 1
    stream: Literal[False] = False
    top_k: Literal[-1, 0] = -1
    min_p: float = Field(0.0, ge=0, le=0)
    repetition_penalty: float = Field(1.0, ge=1, le=1)
    presence_penalty: float = Field(0.0, ge=0, le=0)
    frequency_penalty: float = Field(0.0, ge=0, le=0)


class _InitInfo(_Strict):
    """An id means NCCL, as in vLLM. An address and a port mean gloo, with one message for each bucket."""

    master_address: str | None = None
    master_port: int | None = Field(None, ge=1, le=65535)
    nccl_unique_id_b64: Annotated[Base64Bytes, Field(min_length=128, max_length=128)] | None = None
    rank_offset: PositiveInt
    world_size: PositiveInt
    packed: Literal[False] = False

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if bool(self.nccl_unique_id_b64) == bool(self.master_address and self.master_port):
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be below world_size")
        return self


class _UpdateInfo(_Strict):
    names: list[str]
    dtype_names: list[Literal["float32", "bfloat16", "float16"]]
    shapes: list[list[NonNegativeInt]]

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        return self


class _InitRequest(_Strict):
    init_info: _InitInfo


class _UpdateRequest(_Strict):
    update_info: _UpdateInfo


class _FinishRequest(_Strict):
    weight_version: str | None = None


class _Reload(_Strict):
    weights_path: Path


class _RpcRequest(_Strict):
    method: Literal["reload_weights"]
    kwargs: _Reload


class _AdapterRequest(_Strict):
    lora_name: str = Field(min_length=1)
    lora_path: Path
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class _ChecksumRequest(_Strict):
    action: Literal["checksum"]


def rollout_routes(generator: Generator, context: int | None) -> APIRouter:
    """`context` is the user's own limit, if there is one."""
    assert isinstance(generator, LocalGenerator)
    # The trainer's own sampler reads past the length that a small model was trained at, so its stand-in must too.
    generator.context = context or max(generator.context, DEFAULT_CONTEXT)
    router, model = APIRouter(), UpdatableModel(generator)
    router.include_router(_Sampling(model).router)

    @router.get("/get_world_size")
    async def world_size() -> dict[str, Any]:
        return {"world_size": 1, "backends": model.backends}

    @router.get("/weight_info")
    async def weight_info() -> dict[str, str]:
        return {"weight_version": model.version}

    @router.post("/init_weight_transfer_engine")
    async def join(request: Request) -> dict[str, str]:
        info = (await read_body(request, _InitRequest)).init_info
        if info.nccl_unique_id_b64:
            await _carry_out(model.join_by_id, info.nccl_unique_id_b64, info.rank_offset, info.world_size)
        else:
            store = info.master_address, info.master_port
            await _carry_out(model.join_by_store, *store, info.rank_offset, info.world_size)
        return {"message": "joined"}

    @router.post("/start_weight_update")
    async def start() -> dict[str, str]:
        await _carry_out(model.begin_update)
        return {"message": "started"}

    @router.post("/update_weights")
    async def update(request: Request) -> dict[str, str]:
        info = (await read_body(request, _UpdateRequest)).update_info
        await _carry_out(model.receive, info.names, [getattr(torch, name) for name in info.dtype_names], info.shapes)
        return {"message": "received"}

    @router.post("/finish_weight_update")
    async def finish(request: Request) -> dict[str, str]:
        await _carry_out(model.finish_update, (await read_body(request, _FinishRequest)).weight_version)
        return {"message": "finished"}

    @router.post("/collective_rpc")
    async def reload(request: Request) -> dict[str, Any]:
        await _carry_out(model.load, (await read_body(request, _RpcRequest)).kwargs.weights_path)
        return {"results": [None]}

    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> dict[str, str]:
        body = await read_body(request, _AdapterRequest)
        await _carry_out(model.load_adapter, body.lora_name, body.lora_path)
        return {"message": "loaded"}

    @router.post("/reset_prefix_cache")
    async def reset_cache() -> dict[str, bool]:
        await _carry_out(model.forget_prefixes)
        return {"success": True}

    @router.post("/weight_checker")
    async def check(request: Request) -> dict[str, Any]:
        await read_body(request, _ChecksumRequest)
        return {"checksums": await _carry_out(model.checksums)}

    return router


async def _carry_out(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return await asyncio.to_thread(work, *arguments)
    except (RuntimeError, OSError) as error:  # how gloo and NCCL report a member that is gone
        raise Refusal(500, "transfer_failed", str(error).strip().partition("\n")[0]) from None


class _Sampling:
    """The completions route, and the routes that pause it."""

    def __init__(self, model: UpdatableModel):
        self._model, self._generator, self._paused = model, model.generator, ""
        self._running: set[asyncio.Future[Generation]] = set()
        self._vocabulary = len(model.generator.renderer.tokenizer)
        if rows := [shape[0] for name, shape in model.generator.model.shapes.items() if "embed_tokens" in name]:
            self._vocabulary = rows[0]  # the table may have spare rows, which can be sampled
        self.router = APIRouter()
        self.router.post("/v1/completions")(self._complete)
        self.router.post("/pause")(self._pause)
        self.router.post("/resume")(self._resume)
        self.router.get("/is_paused")(self._is_paused)

    async def _complete(self, request: Request) -> Response:
        self._check(body := await read_body(request, CompletionRequest))
        seed = secrets.randbits(62) if body.seed is None else body.seed
        asked = GenerationRequest((), body.max_tokens, body.temperature, body.top_p, seed, tokens=body.prompt)
        try:
            self._running.add(work := asyncio.wrap_future(self._generator.submit(asked)))
        except RequestRejected as error:
            raise Refusal(400, "context_length_exceeded", str(error)) from None
        try:
            await asyncio.wait([work])
        finally:
            work.cancel()
            self._running.discard(work)
        done = Generation(finish_reason="abort", logprobs=[]) if work.cancelled() else work.result()
        renderer = self._generator.renderer
        choice = {
            "index": 0,
            "text": renderer.decode([token for token in done.tokens if token not in renderer.stop_tokens]),
            "finish_reason": done.finish_reason,
            "token_ids": done.tokens if body.return_token_ids else None,
            "logprobs": None if body.logprobs is None else {"token_logprobs": done.logprobs},
        }
        head = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion", "created": int(time.time())}
        named = self._model.adapter or self._generator.name
        return JSONResponse(head | {"model": named, "choices": [choice], "usage": done.usage})

    def _check(self, body: CompletionRequest) -> None:
        refuse, stop_tokens = partial(Refusal, 400, "invalid_request"), self._generator.renderer.stop_tokens
        if self._paused in ("abort", "wait"):
            raise Refusal(503, "paused", "the server is paused; call /resume")
        if body.model and body.model != (served := self._model.adapter or self._generator.name):
            raise Refusal(404, "model_not_found", f"this server's model is {served}")
        if max(body.prompt) >= self._vocabulary:
            raise refuse(f"token {max(body.prompt):,} is beyond this model's vocabulary of {self._vocabulary:,}")
        if not set(body.stop_token_ids) <= set(stop_tokens):
            raise refuse(f"this model stops at tokens {sorted(stop_tokens)} alone. Serve the one that is being trained")

    async def _pause(self, request: Request) -> dict[str, str]:
        if (mode := request.query_params.get("mode", "abort")) not in ("abort", "wait", "keep"):
            raise Refusal(400, "invalid_request", "mode must be abort, wait or keep")
        already, self._paused = self._paused, mode
        for work in self._running if mode == "abort" else ():
            work.cancel()
        if mode == "wait" and self._running and not already:
            await asyncio.wait(self._running)
        await _carry_out(self._model.hold, "pause")
        return {"status": "paused"}

    async def _resume(self) -> dict[str, str]:
        self._paused = ""
        await _carry_out(self._model.release, "pause")
        return {"status": "resumed"}

    async def _is_paused(self) -> dict[str, bool]:
        return {"is_paused": bool(self._paused)}
