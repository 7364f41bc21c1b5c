"""Every request that we send, against the request models and routes in vLLM's and SGLang's released sources."""

import ast
import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
import torch.distributed as dist
from pydantic import TypeAdapter, ValidationError

from nextstate.inference import weight_groups
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.rollout_protocols import Sglang, Vllm
from nextstate.runs.job import rollouts_command
from nextstate.runs.recipe import load_recipe
from tests.chat_server import ChatServer, Raw
from tests.conftest import _unavailable
from tests.inference.released_servers import WHEELS, definition, source
from tests.ranks import on_ranks

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
REPLY = {
    "world_size": 2,
    "tp_size": 2,
    "choices": [{"finish_reason": "stop", "token_ids": [3], "logprobs": {"token_logprobs": [-1.0]}}],
    "meta_info": {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[-1.0, 3, None]]},
}


@pytest.fixture(scope="module", autouse=True)
def wheels():
    if not all(any(WHEELS.glob(f"{name}-*.whl")) for name in ("vllm", "sglang")):
        _unavailable("the servers' wheels are not downloaded: see .ci/setup-servers.sh")


def everything_sent(protocol, monkeypatch):
    """The route and the body of each kind of request of a trainer on a GPU. A GET has no body."""
    monkeypatch.setattr(weight_groups.NcclGroup, "unique_id", lambda: bytes(range(128)))
    sent, request = [], GenerationRequest((), 16, 0.7, 0.9, seed=2**61, tokens=[5, 6, 7])
    with ChatServer(None) as recorder:
        recorder.route = lambda path, body: (sent.append((path, body)), Raw(200, json.dumps(REPLY)))[1]
        server = protocol(recorder.url, [3, 4], 8, 60)

        async def train():
            await server.healthy(60), await server.version()
            invitation, _ = protocol.invitation("127.0.0.1", 1 + await server.workers(CUDA), CUDA)
            await server.join(invitation, 1), await server.join(invitation, 1), await server.begin_update()
            await server.receive((["model.norm.weight"], ["bfloat16"], [[8]]), "v1")
            await server.finish_update("v1"), await server.resume(), await server.load(Path("/weights"))
            await server.load_adapter(Path("/a"), ["a"]), await server.load_adapter(Path("/b"), ["b"])

        server.sample(request).result(), server.run(train()).result(), server.sample(request).result()
        server.close()
    return sent


def handlers(*modules):
    """Each route's function, by method and path."""
    found = {}
    for node in (node for module in modules for node in ast.walk(ast.parse(source(module)))):
        for call in getattr(node, "decorator_list", ()):
            if match := re.match(r"(?:app|router)\.(get|post|api_route)\('([^']+)'(.*)", ast.unparse(call)):
                for method in re.findall("GET|POST", match[3] if match[1] == "api_route" else match[1].upper()):
                    found[method, match[2]] = node
    return found


def validate(model, body):
    """Both servers ignore or only log a key that they do not know, so that is checked here."""
    fields = model.model_fields if hasattr(model, "model_fields") else [f.name for f in dataclasses.fields(model)]
    assert set(body) <= set(fields)
    return TypeAdapter(model).validate_python(body)


def test_vllm_accepts_every_request(monkeypatch):
    entry, transfer = "vllm.entrypoints", "vllm.distributed.weight_transfer"
    routers = ("rl.online", "openai.completion", "serve.lora", "serve.dev.cache", "serve.dev.rpc")
    routes = handlers(*(f"{entry}.{name}.api_router" for name in routers), f"{entry}.serve.instrumentator.health")
    unused = ("StructuredOutputsParams", "RepetitionDetectionParams", "AnyResponseFormat", "MMPayload", "logger")
    completion = definition(f"{entry}.openai.completion.protocol", "CompletionRequest", unused)
    models = {
        "/v1/completions": completion,
        "/v1/load_lora_adapter": definition(f"{entry}.serve.lora.protocol", "LoadLoRAAdapterRequest"),
        "init_info": definition(f"{transfer}.nccl_common", "NCCLWeightTransferInitInfo"),
        "update_info": definition(f"{transfer}.nccl_engine", "NCCLWeightTransferUpdateInfo"),
    }
    validated = set()
    for url, body in everything_sent(Vllm, monkeypatch):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        handler = routes["GET" if body is None else "POST", path]
        parts = {path: body} if path in models else body or {}
        if path == "/collective_rpc":  # it reads its body by hand
            assert all(f"body.get('{key}'" in ast.unparse(handler) for key in body)
            assert re.search(
                rf"def {body['method']}\([^)]*\b{min(body['kwargs'])}\b", source("vllm.v1.worker.gpu_worker")
            )
        else:
            assert {*query, *parts} - {path} <= {argument.arg for argument in handler.args.args}
        if "mode" in query:
            assert query["mode"] in get_args(definition("vllm.v1.engine", "PauseMode"))
        validated |= {key for key in parts if key in models and validate(models[key], parts[key])}
    assert validated == set(models)
    with pytest.raises(Exception, match="logprobs"):  # its validators do run
        validate(completion, {"prompt": [1], "logprobs": -5})


def test_sglang_accepts_every_request(monkeypatch):
    routes, structs = handlers("sglang.srt.entrypoints.http_server"), "sglang.srt.managers.io_struct"
    unused = ("PositionalEmbeds", "ImageData", "VideoData", "Image", "KvHintsEnvelope", "WatermarkRequestConfig")
    sampling = definition("sglang.srt.sampling.sampling_params", "SamplingParams", unused)
    validated = set()
    for path, body in everything_sent(Sglang, monkeypatch):
        handler = routes["GET" if body is None else "POST", path]
        if named := re.search(r"\w+ReqInput", ast.unparse(handler.args)):
            validate(definition(structs, named[0], unused), body)
            validated.add(named[0])
        else:
            assert not body
        if path == "/generate":
            validate(sampling, body["sampling_params"])
    assert len(validated) == 11
    with pytest.raises(ValidationError):
        validate(definition(structs, "PauseGenerationReqInput"), {"mode": "keep"})


def _join_as_sglang(_, invitation):
    join = definition("sglang.srt.utils.process_group", "init_custom_process_group")
    address = f"tcp://{invitation['master_address']}:{invitation['master_port']}"
    group = join(invitation["backend"], address, world_size=2, rank=1, group_name=invitation["group_name"])
    dist.broadcast(received := torch.empty(2, 3, dtype=torch.bfloat16), src=0, group=group)
    return received


def test_sglangs_own_code_joins_our_group():
    (invitation, join), sent = Sglang.invitation("127.0.0.1", 2, CPU), torch.randn(2, 3).bfloat16()

    def send():
        (group := join()).broadcast([sent])
        return group

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        (received,) = on_ranks(1, _join_as_sglang, invitation)
        sending.result().close()
    assert torch.equal(received, sent)


def test_nccls_constants_are_vllms():
    types = definition("vllm.distributed.device_communicators.pynccl_wrapper", "ncclDataTypeEnum")
    for dtype, number in weight_groups._NCCL_TYPES.items():
        assert getattr(types, f"nccl{str(dtype).removeprefix('torch.').capitalize()}") == number


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_servers_have_the_flags_that_a_job_gives_them(kind):
    command = rollouts_command(load_recipe(["35b-a3b"], [f"gspo.server.kind={kind}", "model.lora_rank=2"]))
    flags = re.findall(r" --([a-z-]+)", command)
    if kind == "vllm":
        modules = ("engine.arg_utils", "entrypoints.common.cli_args")
    else:
        modules = [f"srt.arg_groups.fields.{name}" for name in ("model", "serving", "parallel", "lora")]
    declared = "".join(source(f"{kind}.{module}") for module in modules)
    assert len(flags) > 8
    assert [
        flag for flag in flags if f'"--{flag}"' not in declared and f"    {flag.replace('-', '_')}: " not in declared
    ] == []
