"""Sharded equals single: losses and every gradient, in all three stages."""

import pytest
import torch
from torch.distributed.distributed_c10d import _world

from nextstate.data.prepared import Prepared
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine.stage import run_update
from nextstate.engine.world import TIMEOUT, Ranks
from nextstate.model.checkpoint import Progress
from nextstate.model.loading import open_weights
from nextstate.runs.pipeline import make_engine, make_stage
from nextstate.settings import STAGES
from tests.ranks import on_ranks
from tests.runs import small_recipe

# Three documents, two trajectories and five prompts: at four ranks, some have no work at all.
LAYOUTS = {
    2: ["", "expert=2", "context=2", "expert=2 context=2 recompute=selective", "shard=1", "offload=true"],
    4: [
        "micro_batch_tokens=60",
        "expert=2",
        "expert=4 recompute=true micro_batch_tokens=60",
        "context=4",
        "expert=2 context=2 shard=2 recompute=true",
    ],
}


def assert_every_subgroup_has_our_timeout():
    _, *subgroups = _world.pg_map
    assert {group._get_backend(torch.device("cpu")).options._timeout for group in subgroups} == {TIMEOUT}


def two_updates(world, corpus, base_run, name, layout, *more, rate=1e-5):
    """The figures and this rank's gradients. The balance loss starts with the second update."""
    settings = [f"parallel.{setting}" for setting in layout.split()]
    recipe = small_recipe(corpus, *settings, *more)
    data = Prepared(base_run / "data")
    renderer = Renderer(load_tokenizer(data.tokenizer_path), "compact")
    stage = make_stage(recipe, name, data, renderer, True, base_run / "unused", world)
    engine = make_engine(open_weights(base_run / "sft/model"), getattr(recipe, name), recipe.parallel, world)
    apply, gradients, figures, progress = engine.optimizer.step, [], [], Progress()

    def record(rate):
        gradients.append({(each.name, each.start): each.grad.clone() for each in engine.shards if each.primary})
        apply(rate)

    engine.optimizer.step = record
    for step in (1, 2) if name != "gspo" else (1,):
        figures += [run_update(engine, update, progress, rate, 0.1) for update in stage.updates(step, engine, {})]
    stage.close()
    return figures, gradients


def all_cases(world, corpus, base_run):
    cases = [(name, layout) for layout in LAYOUTS[world.size] for name in STAGES]
    results = {case: two_updates(world, corpus, base_run, *case) for case in cases}
    assert_every_subgroup_has_our_timeout()
    return results


@pytest.fixture(scope="module")
def single(corpus, base_run):
    return {name: two_updates(Ranks(), corpus, base_run, name, "") for name in STAGES}


def assert_equal(parts, expected, case):
    figures, gradients = expected
    assert len(figures) == 2
    assert "balance_loss" in figures[1]
    for rank_figures, _ in parts:
        for got, wanted in zip(rank_figures, figures, strict=True):
            assert got == pytest.approx(wanted, rel=1e-4, abs=1e-5), case
    for update, wanted in enumerate(gradients):
        pieces = sorted((item for _, own in parts for item in own[update].items()), key=lambda item: item[0])
        for (name, _), gradient in wanted.items():
            got = torch.cat([piece for (owner, _), piece in pieces if owner == name])
            assert (got - gradient).norm() <= 1e-3 * gradient.norm(), (case, update, name)


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_every_layout_equals_one_process(corpus, base_run, single, ranks):
    results = on_ranks(ranks, all_cases, corpus, base_run)
    for case in results[0]:
        assert_equal([result[case] for result in results], single[case[0]], case)


@pytest.mark.parametrize("name", STAGES)
def test_micro_batch_size_and_recomputation_change_nothing(corpus, base_run, single, name):
    got = two_updates(Ranks(), corpus, base_run, name, "micro_batch_tokens=1 recompute=true")
    assert_equal([got], single[name], name)


def test_muon_on_shards_equals_muon_on_whole_matrices(corpus, base_run):
    arguments = (corpus, base_run, "cpt", "expert=2", "cpt.optimizer=muon")
    assert_equal(
        on_ranks(2, _muon_weights, *arguments), _muon_weights(Ranks(), *arguments[:3], "", arguments[4]), "muon"
    )


def _muon_weights(world, corpus, base_run, name, layout, optimizer):
    """The second update's gradient is taken at weights that Muon has moved a long way."""
    return two_updates(world, corpus, base_run, name, layout, optimizer, rate=1e-2)


def dtypes_in_bf16(world, corpus, base_run):
    recipe = small_recipe(corpus, "parallel.precision=bf16", "parallel.expert=2")
    engine = make_engine(open_weights(base_run / "sft/model"), recipe.cpt, recipe.parallel, world)
    seen = {}
    block = engine.model.layers[0].linear_attn
    block.register_forward_pre_hook(lambda *_: seen.update({name: p.dtype for name, p in block.named_parameters()}))
    stage = make_stage(recipe, "cpt", Prepared(base_run / "data"), None, False, base_run / "unused", Ranks())
    figures = run_update(engine, next(stage.updates(1, engine, {})), Progress(), 1e-3, 0.1)
    return figures["loss"], seen, {tensor.dtype for _, _, tensor in engine.pieces()}


def test_bf16_computes_on_fp32_masters_and_keeps_a_log_in_fp32(corpus, base_run, single):
    for loss, computed, stored in on_ranks(2, dtypes_in_bf16, corpus, base_run):
        assert computed["A_log"] == computed["norm.weight"] == torch.float32
        assert computed["out_proj.weight"] == torch.bfloat16
        assert stored == {torch.float32}
        assert loss == pytest.approx(single["cpt"][0][0]["loss"], rel=0.02)
