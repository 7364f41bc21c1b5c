"""Each rank reads its own share of a batch, and answers its own share of the evaluation."""

import json
import shutil
from functools import partial

import pytest

from nextstate.data.prepared import Prepared, StoredPool, _Corpus
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.model.loading import open_weights
from nextstate.runs.pipeline import make_engine, make_stage, run_recipe
from nextstate.runs.report import evaluate_run, load_local
from nextstate.runs.spread import with_all_ranks
from tests.ranks import on_ranks
from tests.rollout_server import OwnServer
from tests.runs import small_recipe


def read_for_one_step(world, corpus, base_run):
    """By stage: the records read, and the bytes of the step's samples. Step 2 is read ahead."""
    recipe, found = small_recipe(corpus, "sft.batch_trajectories=40", "cpt.batch_tokens=4000"), {}
    data = Prepared(base_run / "data")
    renderer = Renderer(load_tokenizer(data.tokenizer_path), "compact")
    engine = make_engine(open_weights(base_run / "sft/model"), recipe.cpt, recipe.parallel, world)
    for name, store in (("cpt", _Corpus), ("sft", StoredPool)):
        with pytest.MonkeyPatch.context() as patch:
            reads, real = [], store.__getitem__
            patch.setattr(store, "__getitem__", lambda *given, r=reads, f=real: (r.append(1), f(*given))[1])
            stage = make_stage(recipe, name, data, renderer, True, base_run / "unused", world)
            update = next(stage.updates(1, engine, {}))
            (ahead,) = stage._ahead.values()
            later = ahead.result().update
            assert len(reads) == len(update.trees) + len(later.trees)
            assert next(stage.updates(2, engine, {})) is later
            stage.close()
        held = sum(sample.tokens.nbytes + sample.supervised.nbytes for tree in update.trees for sample in tree)
        found[name] = held, update.trees.whole.tokens
    return found


def evaluated(world, corpus, run):
    asked = []

    def load(folder):
        model = load_local(folder)
        predict = model.predict
        model.predict = lambda queries, *rest: (asked.extend(queries), predict(queries, *rest))[1]
        return model

    def missing(_):
        raise UserError(f"rank {world.rank} has no model")

    settings = small_recipe(corpus, "eval.log_turns=0", "eval.max_new_tokens=24").eval
    with pytest.raises(UserError, match="rank 2 has no model") if world.size > 1 else pytest.raises(UserError):
        failing = missing if world.rank == 2 % world.size else load_local
        with_all_ranks(world, failing, partial(evaluate_run, run / "failing", settings, 0))
    with_all_ranks(world, load, partial(evaluate_run, run / "sound", settings, 0))
    return len(asked)


def both(world, corpus, base_run, folder):
    for name in ("failing", "sound") if world.first else ():
        for part in ("data", "sft/model"):
            shutil.copytree(base_run / part, folder / name / part)
        shutil.copy(base_run / "sft/metrics.jsonl", folder / name / "sft")
    return read_for_one_step(world, corpus, base_run), evaluated(world, corpus, folder)


@pytest.fixture(scope="module")
def results(corpus, base_run, tmp_path_factory):
    one, four = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("four")
    return (one, both(Ranks(), corpus, base_run, one)), (four, on_ranks(4, both, corpus, base_run, four))


@pytest.mark.parametrize("stage", ["cpt", "sft"])
def test_a_rank_holds_a_quarter_of_the_batch_at_four_ranks(results, stage):
    (_, (single, _)), (_, ranks) = results
    whole, tokens = single[stage]
    shares = [read[stage][0] for read, _ in ranks]
    print(f"{stage}: {whole:,} bytes at one rank, and {shares} at four")
    assert sum(shares) == whole
    assert max(shares) < 0.32 * whole
    assert {read[stage][1] for read, _ in ranks} == {tokens}


def test_four_ranks_share_the_evaluation_and_write_the_report_of_one(results):
    (one, (_, asked)), (four, ranks) = results
    assert sum(count for _, count in ranks) == asked
    assert all(count for _, count in ranks)
    ours, expected = (json.loads((folder / "sound/report.json").read_text()) for folder in (four, one))
    for key in ("overall", "exact", "rows"):
        assert ours["stages"]["sft"][key] == expected["stages"]["sft"][key]
    assert ours["verdict"] == expected["verdict"]


@pytest.mark.parametrize("lora", [0, 2])
def test_servers_load_each_stage_and_give_the_report_of_one_process(corpus, base_run, tmp_path, monkeypatch, lora):
    settings = [f"model={{init='{base_run}', lora_rank={lora}}}", "gspo.steps=0", "sft.learning_rate=1e-2"]
    settings += ["eval={trajectories=3, log_turns=0, max_new_tokens=24}"]
    run_recipe(small_recipe(corpus, *settings), tmp_path)
    expected = {stage: answers(tmp_path, stage) for stage in ("cpt", "sft")}
    assert [*expected["cpt"].values()] != [*expected["sft"].values()]
    shutil.rmtree(tmp_path / "evaluation")
    layout = "parallel.expert=2"  # one process could not train with it, and must still evaluate
    with OwnServer(base_run / "sft/model") as server:
        monkeypatch.setattr(
            "nextstate.inference.local.load_for_sampling", lambda *_: pytest.fail("a model was loaded here")
        )
        run_recipe(small_recipe(corpus, *settings, f"eval.urls={server.url}", layout), tmp_path)
    assert {stage: answers(tmp_path, stage) for stage in expected} == expected
    assert not list(tmp_path.rglob(".partial-*"))


def answers(run, stage):
    lines = map(json.loads, filter(None, (run / f"evaluation/{stage}.jsonl").read_text().split("\n")))
    return {key: (answer["raw"], answer["observation"], answer["truncated"]) for key, answer in lines}
