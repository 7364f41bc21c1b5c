"""The large recipes, checked without a cluster."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import gpu_check
from nextstate.engine import sharding
from nextstate.engine.stage import NextToken, accumulate
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks
from nextstate.model import loading
from nextstate.model.config import RELEASED, ModelConfig
from nextstate.model.forest import Sample
from nextstate.model.hybrid import HybridModel
from nextstate.model.loading import read_config, skeleton
from nextstate.model.weights import Layout, Weights
from nextstate.runs.plan import plan
from nextstate.runs.recipe import load_recipe, shipped_names
from tests.ranks import on_ranks
from tests.runs import metrics, small_recipe, train_stages


def test_the_35b_has_the_released_names_and_shapes(shared_data):
    reference = json.loads((shared_data / "reference/Qwen3.5-35B-A3B.shapes.json").read_text())
    layout = Layout(dict.fromkeys(reference, "bfloat16"))
    shapes = skeleton(read_config(load_recipe(["35b-a3b"]).model.init)).shapes
    assert {layout.keys(name, shape[0]): list(shape) for name, shape in shapes.items()} == reference
    assert plan(load_recipe(["35b-a3b"]))["parameters"] == 34_660_610_688


@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B", "Qwen3.5-397B-A17B"])
def test_the_shipped_shapes_are_the_released_configs(shared_data, name):
    config = ModelConfig.from_hugging_face(json.loads((shared_data / f"reference/{name}.config.json").read_text()))
    assert config.to_hugging_face() == RELEASED[f"Qwen/{name}"].to_hugging_face()


@pytest.mark.parametrize("name", [name for name in shipped_names() if name != "smollm2" and "/" not in name])
def test_every_shipped_recipe_fits_its_hardware(name):
    assert plan(load_recipe([name]))["fits"]


def test_a_layout_that_is_too_small_does_not_fit():
    assert not plan(load_recipe(["35b-a3b"], ["plan.ranks=8"]))["fits"]


def measured_peak(_, recipe, out):
    return metrics(train_stages(Ranks(), recipe, out, ["cpt"]), "cpt")[-1]["memory_gib"]


@pytest.mark.parametrize("recompute", ["false", "true"])
def test_the_memory_estimate_is_within_a_fifth_of_a_real_run(corpus, tmp_path, recompute):
    shape = "hidden_size=256, num_experts=256, num_experts_per_tok=8, moe_intermediate_size=64, num_hidden_layers=4"
    shape += ", full_attention_interval=4, linear_key_head_dim=64, linear_value_head_dim=64, head_dim=64"
    sizes = ["cpt.batch_tokens=8000", "parallel.micro_batch_tokens=4096", "cpt.steps=1", "sft.steps=0", "gspo.steps=0"]
    recipe = small_recipe(corpus, f"model.shape={{{shape}}}", f"parallel.recompute={recompute}", *sizes)
    (measured,) = on_ranks(1, measured_peak, recipe, tmp_path)
    print(f"estimated {plan(recipe)['total_gib']:.2f} GiB, measured {measured:.2f} GiB")
    assert plan(recipe)["total_gib"] == pytest.approx(measured, rel=0.2)


def test_the_gpu_check_runs_on_a_cpu_and_its_peaks_are_near_the_plans(tmp_path):
    shares = gpu_check.check(tmp_path, tiny=True)
    assert list(shares) == ["train", "sample", "evaluate"]
    assert all(gpu_check.BOUNDS[0] <= share <= gpu_check.BOUNDS[1] for share in shares.values()), shares


class _Unset(Weights):
    def __init__(self, config):
        self.config = config

    def read(self, name, shape, rows=slice(None)):
        return torch.empty(shape)[rows]


class _Imagined(Ranks):
    def gather(self, value):
        return [value] * self.size


def traced_step(_, name):
    """Forward, backward, gradient norm and optimiser, as the last rank would run them. Returns what it holds."""
    recipe = load_recipe([name])
    world = _Imagined(recipe.plan.ranks - 1, recipe.plan.ranks)
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=world.rank, world_size=world.size)
    random = np.random.default_rng(0)
    prompts = random.integers(200_000, size=(world.size // recipe.parallel.context, 60)).tolist()
    trees = [[Sample.completing(prompt, [branch] * 35) for branch in range(2)] for prompt in prompts]
    sharding.init_device_mesh = unset_fake_temporarily()(sharding.init_device_mesh)  # rank numbers must be real
    # Fake tensors cannot be moved off the meta device, so they start where they end.
    loading.skeleton, sharding._allocate = lambda config: HybridModel(loading.hybrid_config(config)), lambda *_: None
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = TorchEngine(_Unset(read_config(recipe.model.init)), recipe.cpt, recipe.parallel, world)
        config = engine.model.config
        figures, _ = accumulate(
            engine, NextToken(trees), torch.ones(config.num_hidden_layers, config.num_experts), 1e-3
        )
        reached = all(shard.parameter.grad is not None for shard in engine.shards)
        engine.gradient_norm()
        engine.optimizer.step(1e-5)
    return set(figures), reached, sum(shard.value.numel() for shard in engine.shards)


@pytest.mark.parametrize("name", ["35b-a3b", "397b-a17b"])
def test_a_whole_step_traces_at_the_real_world_size(name):
    ((figures, reached, held),) = on_ranks(1, traced_step, name)
    planned = plan(load_recipe([name]))
    assert figures == {"loss", "balance_loss"}
    assert reached
    assert held == pytest.approx(planned["parameters"] / planned["ranks"], rel=0.01)
