"""What a job's servers are given, and what is kept of them."""

import torch

from nextstate.inference.generator import GenerationRequest
from nextstate.inference.opening import open_generator
from nextstate.inference.served import ServedFolder
from nextstate.model import lora
from nextstate.model.loading import open_weights, skeleton
from nextstate.runs.folder import RunFolder
from nextstate.runs.recipe import load_recipe
from tests.rollout_server import OwnServer


def test_an_adapter_on_a_server_answers_as_it_does_here(base_run, tmp_path):
    base, folder = open_weights(base_run / "sft/model"), tmp_path / "adapter"
    lora.add_lora(model := skeleton(base.config), 2, 1.0)
    peft = lora.new_adapter(base, str(base_run / "sft/model"), model.shapes, 2, 2, 0).peft
    folder.mkdir()
    torch.manual_seed(0)
    lora.Adapted(base, peft, lambda _, shape: torch.randn(shape) / 4, base.descriptions()).write(folder, model.shapes)
    request = GenerationRequest([{"role": "user", "content": "ls"}], 8, 1.0, seed=1)
    with OwnServer(base_run / "sft/model") as server, open_generator(folder) as local:
        without = server.generator.submit(request).result().tokens
        with ServedFolder(folder, "nextstate", [server.url], 4, 60) as served:
            assert served.submit(request).result().tokens == local.submit(request).result().tokens != without


def test_the_urls_of_a_jobs_own_servers_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTSTATE_JOB_URLS", "http://127.0.0.1:1 http://127.0.0.1:2")
    settings = ["gspo.server.urls=http://127.0.0.1:1", "judge.url=http://127.0.0.1:2/v1"]
    settings += ["judge.model=judge", "judge.gpus=1"]
    used = (run := RunFolder(tmp_path)).adopt(load_recipe(["smoke"], settings))
    stored = load_recipe([run.recipe])
    assert (len(used.gspo.server.urls), used.judge.unstarted) == (1, False)
    assert (stored.gspo.server.urls, stored.judge.unstarted) == ([], True)
