"""DeepSpeed equals the torch engine, and resumed equals unbroken. It patches torch, so it runs in other processes."""

import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from nextstate.engine import loop
from nextstate.engine.saving import checkpoints, save_checkpoint
from nextstate.engine.settings import ParallelSettings, StageSettings, check_layout
from nextstate.engine.stage import NextToken, run_update
from nextstate.engine.world import Ranks
from nextstate.errors import Interrupted, UserError
from nextstate.model.checkpoint import Checkpoint, Progress
from nextstate.model.forest import Sample
from nextstate.model.loading import open_weights
from nextstate.model.tensor_files import TensorFiles
from nextstate.model.weights import Initial
from nextstate.runs.pipeline import make_engine
from nextstate.settings import STAGES
from tests.ranks import on_ranks
from tests.runs import metrics, small_recipe, train_stages
from tests.tiny import CONFIG, DENSE, random_tokens

ZERO = {
    "2": "zero_stage=2",
    "3": "zero_stage=3",
    "2-offload": "zero_stage=2 offload=true micro_batch_tokens=60",
    "3-offload": "zero_stage=3 offload=true micro_batch_tokens=60 recompute=true",
}
_OUTPUT = "model.layers.0.linear_attn.out_proj.weight"
SMALL = CONFIG.model_copy(update={"num_experts": 16, "num_hidden_layers": 2, "full_attention_interval": 2})


def assert_same_checkpoint(folder, expected_folder, tolerance):
    """The moments hold every gradient of every update."""
    got, expected = Checkpoint(folder), Checkpoint(expected_folder)
    stored = TensorFiles(expected_folder.glob("rank-*")).shapes
    shapes = {}
    for key, shape in stored.items():
        name = key.rpartition("@")[0]
        shapes[name] = (shapes.get(name, (0,))[0] + shape[0], *shape[1:])
    assert any(name.endswith(":exp_avg_sq") for name in shapes)
    for name, shape in shapes.items():
        wanted = expected.read(name, shape)
        assert got.read(name, shape).dtype == torch.float32
        assert (got.read(name, shape) - wanted).norm() <= tolerance * wanted.norm(), (folder, name)


# Whole runs


def recipe_for(corpus, base_run, layout, *more):
    engine = [f"parallel.{setting}" for setting in f"engine=deepspeed {layout}".split()] if layout else []
    stages = [
        f"{stage}.{key}"
        for stage in STAGES
        for key in (f"steps={2 if stage == 'gspo' else 3}", "learning_rate=1e-4", "weight_decay=1.0")
    ]
    return small_recipe(corpus, f"model.init={base_run / 'sft/model'}", *stages, *engine, *more)


def train(world, recipe, out):
    """GSPO starts from the base model too: from weights that differ by rounding, it may draw another token."""
    train_stages(world, recipe, out / "supervised", ["cpt", "sft"])
    train_stages(world, recipe, out / "rl", ["gspo"])


def train_all(world, recipes, folder):
    for name, recipe in recipes.items():
        train(world, recipe, folder / name)


def train_with_breaks(world, recipe, out):
    """Stop after every step. Returns how many times that was."""
    stop_signals, breaks = loop._stop_signals, 0
    loop._stop_signals = lambda *_: nullcontext([15])
    try:
        while True:
            try:
                train(world, recipe, out)
                return breaks
            except Interrupted:
                breaks += 1
    finally:
        loop._stop_signals = stop_signals


def assert_same_run(out, expected, tolerance):
    for stage, part in zip(STAGES, ("supervised", "supervised", "rl"), strict=True):
        steps = list(zip(metrics(out / part, stage), metrics(expected / part, stage), strict=True))
        drifts = stage == "gspo" and tolerance  # its first step makes two updates, and its second samples after them
        for got, wanted in steps[:1] if drifts else steps:
            assert wanted["grad_norm"] > 0
            for key in {"step", "loss", "grad_norm", "balance_loss", "reward"} & wanted.keys():
                assert got[key] == pytest.approx(wanted[key], rel=tolerance, abs=tolerance / 100), (out, stage, key)
        if not drifts:
            assert_same_checkpoint(*(checkpoints(run / part / stage)[-1] for run in (out, expected)), 10 * tolerance)


def two_rank_runs(world, corpus, base_run, folder):
    train_all(world, {name: recipe_for(corpus, base_run, layout) for name, layout in ZERO.items()}, folder)
    return [train_with_breaks(world, recipe_for(corpus, base_run, ZERO[n]), folder / f"{n}-broken") for n in "23"]


@pytest.fixture(scope="module")
def runs(corpus, base_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    train(Ranks(), recipe_for(corpus, base_run, ""), folder / "torch")
    assert on_ranks(2, two_rank_runs, corpus, base_run, folder) == [[8, 8]] * 2
    return folder


@pytest.mark.parametrize("layout", ZERO)
def test_all_stages_equal_the_torch_engine(runs, layout):
    assert_same_run(runs / layout, runs / "torch", 1e-4)


@pytest.mark.parametrize("layout", "23")
def test_resumed_equals_unbroken(runs, layout):
    assert_same_run(runs / f"{layout}-broken", runs / layout, 0)


def test_lora_equals_the_torch_engine(corpus, base_run, tmp_path):
    train(Ranks(), recipe_for(corpus, base_run, "", "model.lora_rank=4"), tmp_path / "torch")
    recipes = {name: recipe_for(corpus, base_run, ZERO[name], "model.lora_rank=4") for name in ("2", "3-offload")}
    on_ranks(2, train_all, recipes, tmp_path)
    for name in recipes:
        assert_same_run(tmp_path / name, tmp_path / "torch", 1e-4)


# Single updates


def engine_for(world, weights, layout, precision="fp32"):
    chosen = dict(setting.split("=") for setting in f"engine=deepspeed {layout}".split()) if layout else {}
    values = {key: value if key == "engine" else value == "true" or int(value) for key, value in chosen.items()}
    return make_engine(weights, StageSettings(weight_decay=1.0), ParallelSettings(precision=precision, **values), world)


def batch(seed):
    """At three ranks: one has a tree with branches, one has a document with no target, and one has nothing."""
    trunk, *branches, silent = random_tokens(70, 3, 9, 20, seed=seed)
    return NextToken(
        [[Sample.completing(trunk, branch) for branch in branches], [Sample(np.array(silent), np.zeros(20, bool))]]
    )


def advance(engine, start, out, steps):
    progress = Progress()
    if start:
        engine.restore(Checkpoint(start))
        progress = Checkpoint(start).progress
    figures = [run_update(engine, batch(progress.updates), progress, 1e-3, 0.1) for _ in range(steps)]
    save_checkpoint(out, engine.pieces(), engine.source, engine.shapes, progress, engine.world)
    return figures


def source(name, folder):
    return open_weights(folder / name) if name == "llama" else Initial({"sparse": SMALL, "dense": DENSE}[name], 0)


MODELS = ("sparse", "dense", "llama")


def go_on_from_torch(world, folder):
    for name in MODELS:
        for layout, settings in ZERO.items():
            engine = engine_for(world, source(name, folder), settings)
            advance(engine, folder / f"{name}-1", folder / f"{name}-3-{layout}-on-{world.size}", 2)


@pytest.fixture(scope="module")
def torch_checkpoints(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("updates")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["mlp_bias"] = True  # so that it runs on transformers' layers
    config = LlamaConfig(vocab_size=CONFIG.vocab_size, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "llama")
    for name in MODELS:
        for steps in (1, 3):
            advance(engine_for(Ranks(), source(name, folder), ""), None, folder / f"{name}-{steps}", steps)
    return folder


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_goes_on_from_the_torch_engine_at_any_world_size(torch_checkpoints, ranks):
    """Three ranks cut most tensors in the middle of a row, and a one-row tensor twice."""
    on_ranks(ranks, go_on_from_torch, torch_checkpoints)
    for name in MODELS:
        for layout in ZERO:
            got = torch_checkpoints / f"{name}-3-{layout}-on-{ranks}"
            assert_same_checkpoint(got, torch_checkpoints / f"{name}-3", 1e-3)


def state_of(engine):
    return {(name, start): tensor.clone() for name, start, tensor in engine.pieces()}


def assert_non_finite_gradients_change_nothing(world, layout, precision, folder):
    engine, progress = engine_for(world, Initial(SMALL, 0), layout, precision), Progress()
    block = engine.model.layers[0].linear_attn
    # The first is ZeRO's, and the second is kept from it.
    for parameter in (block.out_proj.weight, block.A_log):
        before = state_of(engine)
        with parameter.register_hook(lambda grad: grad * (1 if world.first else torch.nan)):
            assert not np.isfinite(run_update(engine, batch(9), progress, 1e-3, 0.1)["grad_norm"])
        torch.testing.assert_close(state_of(engine), before, rtol=0, atol=0)
        run_update(engine, batch(progress.updates), progress, 1e-3, 0.1)
    assert (progress.skipped, progress.updates) == (2, 2)
    after = state_of(engine)
    engine = engine_for(world, Initial(SMALL, 0), layout, precision)
    advance(engine, None, folder, 2)
    torch.testing.assert_close(after, state_of(engine), rtol=0, atol=0)


def assert_a_failing_disk_hangs_no_rank(engine, folder):
    def failing(pieces):
        yield next(pieces)
        if engine.world.first:
            raise OSError("No space left on device")
        yield from pieces

    with pytest.raises(UserError, match="No space left"):
        save_checkpoint(folder, failing(engine.pieces()), engine.source, engine.shapes, Progress(), engine.world)


def faults(world, folder):
    for name, layout in ZERO.items():
        for precision in ("fp32", "bf16"):
            assert_non_finite_gradients_change_nothing(world, layout, precision, folder / f"{name}-{precision}")
        assert_a_failing_disk_hangs_no_rank(engine_for(world, Initial(SMALL, 0), layout), folder / "full")


def test_non_finite_gradients_and_a_failing_disk(tmp_path):
    on_ranks(2, faults, tmp_path)


def in_bf16(world, layout, folder):
    engine, seen = engine_for(world, Initial(SMALL, 0), layout, "bf16"), []
    block = engine.model.layers[0].linear_attn
    with block.register_forward_pre_hook(lambda it, _: seen.append((it.A_log.dtype, it.out_proj.weight.dtype))):
        advance(engine, None, folder / f"{layout}-0", 0)
        figures = advance(engine, None, folder / f"{layout}-2", 2)
    held = getattr(block.out_proj.weight, "ds_tensor", block.out_proj.weight).numel() / np.prod(engine.shapes[_OUTPUT])
    model = weakref.ref(engine.model)
    del engine, block
    gc.collect()
    gc.collect()
    return set(seen), figures, held, model() is None


def all_in_bf16(world, folder):
    return [in_bf16(world, layout, folder) for layout in ZERO.values()]


def test_bf16_computes_on_fp32_masters_and_a_finished_engine_frees_its_model(tmp_path):
    engine = engine_for(Ranks(), Initial(SMALL, 0), "")
    advance(engine, None, tmp_path / "torch-0", 0)
    expected = advance(engine, None, tmp_path / "torch-2", 2)
    for layout, (seen, figures, held, freed) in zip(ZERO.values(), on_ranks(2, all_in_bf16, tmp_path)[0], strict=True):
        assert seen == {(torch.float32, torch.bfloat16)}
        assert_same_checkpoint(tmp_path / f"{layout}-0", tmp_path / "torch-0", 0)
        for got, wanted in zip(figures, expected, strict=True):
            assert got["loss"] == pytest.approx(wanted["loss"], rel=0.02)
            assert got["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.2)
        assert held == (0.5 if "zero_stage=3" in layout else 1)
        assert freed, layout


@pytest.mark.parametrize(
    ("parallel", "optimizer", "message"),
    [({}, "muon", "Muon"), *(({key: 2}, "adamw", f"parallel.{key} needs") for key in ("expert", "context", "shard"))],
)
def test_what_zero_cannot_do_is_refused(parallel, optimizer, message):
    with pytest.raises(UserError, match=message):
        check_layout(ParallelSettings(engine="deepspeed", **parallel), StageSettings(optimizer=optimizer), CONFIG, 2)
