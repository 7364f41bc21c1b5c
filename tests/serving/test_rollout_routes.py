"""`nextstate serve --rollouts`, as a trainer or a careless client uses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nextstate
from nextstate.data.tokenizer import load_tokenizer
from nextstate.inference.opening import open_generator
from nextstate.inference.rollout_protocols import Vllm
from nextstate.inference.updatable import UpdatableModel
from nextstate.model.sampler import Sampler
from tests import tiny
from tests.rollout_server import OwnServer
from tests.serving.servers import until

ASKED = {
    "prompt": [5, 6, 7, 8],
    "max_tokens": 12,
    "temperature": 2.0,
    "seed": 3,
    "logprobs": 0,
    "return_token_ids": True,
}


@pytest.fixture(scope="module")
def server(base_run):
    with OwnServer(base_run / "sft/model") as server:
        yield server


def complete(server, **changes):
    return server.http.post("/v1/completions", json=ASKED | changes).json()["choices"][0]


def test_log_probs_are_the_models_before_the_temperature(server, base_run):
    choice = complete(server)
    (expected,) = nextstate.load_model(base_run, "cpu").logprobs([ASKED["prompt"] + choice["token_ids"]])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected[3:].tolist(), abs=1e-4)


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_a_pause_keeps_or_aborts_a_running_request(server, monkeypatch, mode):
    expected, real, samplers = complete(server), Sampler.tick, []

    def stuck_at_three_tokens(sampler):
        samplers.append(sampler)
        return [] if sampler is samplers[0] and sampler._rows and len(sampler._rows[0].tokens) >= 3 else real(sampler)

    monkeypatch.setattr(Sampler, "tick", stuck_at_three_tokens)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(complete, server)
        until(lambda: len(samplers) > 8)
        server.http.post("/pause", params={"mode": mode})
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        if mode == "abort":
            assert running.result()["finish_reason"] == "abort"
            assert server.http.post("/v1/completions", json=ASKED).status_code == 503
        server.http.post("/resume")
        choice = running.result() if mode == "keep" else complete(server)
    assert choice["token_ids"] == expected["token_ids"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-4)


def test_a_model_stored_in_bf16_is_widened_to_take_fp32_updates(base_run, tmp_path):
    load_tokenizer(base_run / "sft/model").save_pretrained(tiny.save(tiny.tiny_model(tiny.DENSE).bfloat16(), tmp_path))
    with open_generator(tmp_path) as generator:
        UpdatableModel(generator)
        assert {each.dtype for each in generator.model.parameters()} == {torch.float32}


def test_nothing_is_sampled_from_half_an_update(server, base_run):
    (invitation, join), post = Vllm.invitation("127.0.0.1", 2, torch.device("cpu")), server.http.post
    expected = complete(server)
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(
            post, "/init_weight_transfer_engine", json={"init_info": invitation | {"rank_offset": 1}}
        )
        group = join()
        assert joining.result().is_success
        post("/start_weight_update")
        for name, status in (("model.norm.weight", 200), ("model.other.weight", 400)):
            listing = {"names": [name], "dtype_names": ["bfloat16"], "shapes": [[32]]}
            receiving = threads.submit(post, "/update_weights", json={"update_info": listing})
            group.broadcast([torch.full((32,), 9.0).bfloat16()])
            assert receiving.result().status_code == status
        assert "the update lacked" in post("/finish_weight_update").text
        waiting = threads.submit(complete, server)
        until(lambda: server.generator.active)
        post("/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": f"{base_run}/sft/model"}})
        assert waiting.result()["token_ids"] == expected["token_ids"]
    group.close()


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/completions", ASKED | {"prompt": [10**6]}, "beyond this model's vocabulary"),
        ("/v1/completions", ASKED | {"top_k": 20}, "top_k"),
        ("/v1/completions", ASKED | {"stop_token_ids": [77]}, "stops at tokens"),
        ("/v1/completions", ASKED | {"model": "other"}, "this server's model is"),
        ("/v1/completions", ASKED | {"max_tokens": 10**6}, "exceed the model's context"),
        ("/pause?mode=soon", {}, "mode must be"),
        ("/update_weights", {"update_info": {"names": [], "dtype_names": [], "shapes": []}}, "/start_weight_update"),
        ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "world_size": 2}}, "give either"),
        ("/collective_rpc", {"method": "exec", "kwargs": {}}, "reload_weights"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "{tmp}"}}, "another shape"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "{tmp}"}, "sees no adapter"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(server, tmp_path, route, body, message):
    if "{tmp}" in str(body):
        folder = str(tiny.save(tiny.tiny_model(tiny.DENSE), tmp_path))
        body = body | ({"lora_path": folder} if "lora_path" in body else {"kwargs": {"weights_path": folder}})
    before, reply = server.checksums(), server.http.post(route, json=body)
    assert reply.is_client_error
    assert message in reply.json()["error"]["message"]
    assert server.checksums() == before
    assert complete(server, max_tokens=1)["token_ids"]
