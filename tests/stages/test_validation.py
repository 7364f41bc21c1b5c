"""Validation, keeping the best, early stopping, and sizing by epochs."""

import time
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from nextstate.data.markup import Prediction
from nextstate.data.pools import validation_start
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import Prompting
from nextstate.data.rendering import Renderer
from nextstate.data.settings import ALL_POOLS, PoolShares
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine import loop
from nextstate.engine.saving import checkpoints
from nextstate.engine.settings import StageSettings
from nextstate.engine.world import Ranks
from nextstate.model.loading import load_model
from nextstate.runs.recipe import load_recipe
from nextstate.runs.report import evaluate_run
from nextstate.settings import STAGES
from nextstate.stages.sft.stage import turn_samples
from tests.ranks import on_ranks, processes
from tests.runs import metrics, small_recipe, train_alone, train_stages

WATCHED = ["validation.turns=6", "eval.max_new_tokens=24", *(f"{stage}.validate_every=2" for stage in STAGES)]
# At this rate the first steps help and the later ones overfit the few documents that are left.
OVERFITTING = [
    "data.pools={cpt=0.3, sft=3, rl=2, test=4}",
    "cpt={steps=60, learning_rate=3e-2, warmup=0, decay=0, validate_every=3, keep_best=true, patience=3}",
]


def weights(run, stage):
    return load_file(next((run / stage / "model").glob("*.safetensors")))


def validations(run, stage, key="validation_loss"):
    return {line["step"]: line[key] for line in metrics(run, stage, 0) if key in line}


@pytest.fixture(scope="module")
def recipe_for(corpus, base_run):
    return lambda *more: small_recipe(corpus, f"model.init={base_run}", *more)


@pytest.fixture(scope="module")
def watched(recipe_for, tmp_path_factory):
    return train_alone(recipe_for(*WATCHED), tmp_path_factory.mktemp("watched"))


@pytest.fixture(scope="module")
def overfitted(corpus, tmp_path_factory):
    return train_alone(small_recipe(corpus, *OVERFITTING), tmp_path_factory.mktemp("overfitted"), ["cpt"])


def test_validation_changes_no_training_pool_loss_or_weight(recipe_for, watched, tmp_path):
    plain = train_alone(recipe_for(), tmp_path)
    for stage in STAGES:
        assert list(validations(watched, stage)) == [0, 2, 4]
        assert [line["loss"] for line in metrics(watched, stage)] == [line["loss"] for line in metrics(plain, stage)]
        torch.testing.assert_close(weights(watched, stage), weights(plain, stage), rtol=0, atol=0)
    split, whole = Prepared(watched / "data"), Prepared(plain / "data")
    ids = {pool: {each.id for each in split.pool(pool)} for pool in ALL_POOLS}
    assert ids["test"] | ids["validation"] == {each.id for each in whole.pool("test")}
    assert sum(map(len, ids.values())) == len(set().union(*ids.values()))


def test_the_loss_is_that_of_the_observations_and_a_stage_starts_where_the_last_ended(watched):
    data, model = Prepared(watched / "data"), load_model(watched / "cpt/model")
    histories = Renderer(load_tokenizer(data.tokenizer_path), "compact").histories(list(data.pool("validation")))
    with torch.no_grad():
        logprobs = [(model.logprobs([each.tokens])[0], each.answers) for each in histories]
    expected = -torch.cat([own[start - 1 : stop - 1] for own, spans in logprobs for start, stop in spans]).mean()
    assert validations(watched, "cpt")[4] == pytest.approx(expected.item(), rel=1e-5)
    assert validations(watched, "cpt", "validation_loss/terminal") == validations(watched, "cpt")
    assert validations(watched, "sft")[0] == pytest.approx(validations(watched, "cpt")[4], rel=1e-6)
    assert validations(watched, "gspo", "validation_score")[0] == validations(watched, "sft", "validation_score")[4]


def train_leniently(world, recipe, out, stage):
    """Take whatever the tiny model writes as its observation, as it seldom closes its tags."""
    with patch.object(Renderer, "read", lambda self, tokens, _: Prediction(self.decode(tokens))):
        return train_stages(world, recipe, out, [stage])


def test_two_ranks_give_the_figures_of_one(recipe_for, watched, tmp_path):
    on_ranks(2, train_stages, recipe_for(*WATCHED, "parallel.expert=2", "cpt.keep_best=true"), tmp_path / "a", ["cpt"])
    assert validations(tmp_path / "a", "cpt") == pytest.approx(validations(watched, "cpt"), rel=1e-4)
    scoring = recipe_for(*WATCHED, "sft.steps=2", "validation={turns=5, batch_turns=2}")
    on_ranks(2, train_leniently, scoring, tmp_path / "two", "sft")
    one = train_leniently(Ranks(), scoring, tmp_path / "one", "sft")
    assert validations(one, "sft", "validation_score")[0] > 0
    for key in ("validation_loss", "validation_score", "loss"):
        assert validations(tmp_path / "two", "sft", key) == pytest.approx(validations(one, "sft", key), rel=1e-4)


def test_an_overfitting_stage_stops_early_and_hands_on_its_best(corpus, overfitted, tmp_path):
    losses = validations(overfitted, "cpt")
    best = min(losses, key=losses.get)
    assert 0 < best == max(losses) - 9 < 50
    stopped = train_alone(
        small_recipe(corpus, *OVERFITTING, f"cpt.steps={best}", "cpt.keep_best=false"), tmp_path, ["cpt"]
    )
    torch.testing.assert_close(weights(overfitted, "cpt"), weights(stopped, "cpt"), rtol=0, atol=0)
    assert len(checkpoints(overfitted / "cpt")) == 2
    assert [path.name for path in (overfitted / "cpt/best").iterdir()] == [f"step-{best:08}"]
    recipe = small_recipe(corpus, "eval={trajectories=1, max_new_tokens=4}")
    figures = evaluate_run(overfitted, recipe.eval, 0)["validation"]["cpt"]
    assert figures["kept"] == {"step": best, "loss": losses[best]}
    assert "Validation loss" in (overfitted / "report.html").read_text()


def test_a_run_that_dies_after_every_few_steps_ends_as_the_unbroken(corpus, overfitted, tmp_path, monkeypatch):
    """It dies without saving, so each start repeats the validations that came after a checkpoint."""
    recipe, real, made = small_recipe(corpus, *OVERFITTING, "cpt.checkpoint_every=4"), loop._step, []

    def dying(*arguments):
        made.append(None)
        if len(made) % 8 == 0:
            raise SystemError
        return real(*arguments)

    monkeypatch.setattr(loop, "_step", dying)
    while not (tmp_path / "cpt/model").exists():
        with suppress(SystemError):
            train_alone(recipe, tmp_path, ["cpt"])
    assert len(made) > 16
    assert validations(tmp_path, "cpt") == validations(overfitted, "cpt")
    torch.testing.assert_close(weights(tmp_path, "cpt"), weights(overfitted, "cpt"), rtol=0, atol=0)


def _train_on_one_thread(recipe, out):
    torch.set_num_threads(1)
    train_alone(recipe, out, ["cpt"])


def test_sigkill_while_the_best_is_saved_loses_nothing(corpus, overfitted, tmp_path):
    recipe = small_recipe(corpus, *OVERFITTING, "cpt.checkpoint_every=4")
    for moment in ("best/*step-*6", "checkpoints/*step-*12"):
        process = processes.Process(target=_train_on_one_thread, args=(recipe, tmp_path))
        process.start()
        while process.is_alive() and not list((tmp_path / "cpt").glob(moment)):
            time.sleep(0.001)
        process.kill()
        process.join()
    train_alone(recipe, tmp_path, ["cpt"])
    assert validations(tmp_path, "cpt") == pytest.approx(validations(overfitted, "cpt"), rel=1e-6)
    torch.testing.assert_close(weights(tmp_path, "cpt"), weights(overfitted, "cpt"))


def test_deepspeed_validates_and_keeps_the_same_best(corpus, tmp_path):
    settings = [*WATCHED, "sft={steps=3, validate_every=1, keep_best=true, validate_scores=false, learning_rate=1e-4}"]
    expected = train_alone(small_recipe(corpus, *settings), tmp_path / "torch", ["sft"])
    on_ranks(2, train_stages, small_recipe(corpus, *settings, "parallel.engine=deepspeed"), tmp_path / "zero", ["sft"])
    assert list(expected.glob("sft/best/*"))
    for key in ("validation_loss", "best_step", "loss"):
        assert validations(tmp_path / "zero", "sft", key) == pytest.approx(validations(expected, "sft", key), rel=1e-4)


def test_another_architecture_validates_and_can_hand_on_its_start(corpus, base_run, tmp_path):
    tokenizer = load_tokenizer(base_run / "sft/model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    for part in (tokenizer, LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))):
        part.save_pretrained(tmp_path / "llama")
    harmful = "cpt={steps=2, learning_rate=30, keep_best=true, validate_scores=true}"
    run = train_alone(
        small_recipe(corpus, f"model.init={tmp_path}/llama", *WATCHED, harmful), tmp_path / "run", ["cpt"]
    )
    assert list(validations(run, "cpt", "validation_score")) == [0, 2]
    torch.testing.assert_close(weights(run, "cpt"), load_file(tmp_path / "llama/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("lora", [0, 2])
def test_a_stage_that_only_harms_hands_on_its_start_with_its_prompting(recipe_for, base_run, tmp_path, capsys, lora):
    harmful = "cpt={learning_rate=3, validate_every=2, keep_best=true}"
    run = train_alone(recipe_for(harmful, f"model.lora_rank={lora}"), tmp_path, ["cpt"])
    assert "no step of cpt beat its start" in capsys.readouterr().err
    torch.testing.assert_close(load_model(run).state_dict(), load_model(base_run).state_dict(), rtol=0, atol=0)
    assert Prompting.read(run / "cpt/model") == Prompting.read(base_run / "sft/model")


def test_the_best_is_chosen_by_score_or_by_loss_above_the_starts_score():
    def choose(best_by, *figures):
        best = None
        for step, (loss, score) in enumerate(figures):
            measured = {"validation_loss": loss, "validation_score": score}
            best = loop._select(best, step, measured, StageSettings(best_by=best_by))
        return best.step, best.stale

    assert choose("loss", (2, 50), (1.5, 51), (1, 40), (float("nan"), 60)) == (1, 1)
    assert choose("score", (2, 50), (3, 60), (2.5, 60), (1, 55)) == (2, 1)
    assert choose("loss", (1, 50), (4, 50), (3, 50), (2, 50)) == (0, 0)  # it is recovering, so patience lasts


def test_a_users_reward_is_the_score(recipe_for, tmp_path):
    (tmp_path / "mine.py").write_text("def half(case):\n    return 0.5\n")
    recipe = recipe_for(*WATCHED, f"gspo.reward={tmp_path}/mine.py:half", "gspo.steps=1")
    line = metrics(train_leniently(Ranks(), recipe, tmp_path / "run", "gspo"), "gspo", 0)[0]
    assert line["validation_reward"] == line["validation_reward/terminal"] == 0.5


def test_a_run_without_a_validation_pool_goes_on_without_one(recipe_for, tmp_path, capsys):
    fingerprint = Prepared(train_alone(recipe_for(), tmp_path, ["cpt"]) / "data").fingerprint
    train_alone(recipe_for(*WATCHED, "cpt.keep_best=true"), tmp_path, ["cpt", "sft"])
    assert "goes on without validation" in capsys.readouterr().err
    assert (Prepared(tmp_path / "data").fingerprint, validations(tmp_path, "sft")) == (fingerprint, {})


@pytest.mark.parametrize(
    ("tasks", "validated"), [([1], []), ([1, 2], [2]), ([7, 8, 9, 60], [8, 9]), ([1, 4, 6], [6]), ([1, 6, 7], [6, 7])]
)
def test_few_held_out_tasks_are_still_divided(tasks, validated):
    """The held-out hashes are those below 10, in hundredths of the range."""
    start = validation_start([task * 2**64 // 100 for task in tasks], PoolShares(), 0.5)
    assert [task for task in tasks if task < 10 and task * 2**64 // 100 >= start] == validated


def test_epochs_decide_the_steps(corpus, tmp_path, capsys):
    run = train_alone(
        small_recipe(corpus, "cpt.epochs=1.5", "sft.epochs=0.5", "sft.batch_trajectories=8"), tmp_path, ["cpt", "sft"]
    )
    data = Prepared(run / "data")
    assert sum(line["tokens"] for line in metrics(run, "cpt")) == pytest.approx(1.5 * data.documents(0).tokens, rel=0.1)
    assert len(metrics(run, "sft")) == -(-data.size("sft") // 16)
    assert f"cpt: {len(metrics(run, 'cpt'))} steps, 1.5" in capsys.readouterr().err
    assert load_recipe([run / "recipe.toml"]).cpt.epochs == 1.5


def test_the_last_of_steps_and_epochs_decides():
    assert load_recipe(["smoke"], ["cpt.epochs=2", "cpt.steps=7"]).cpt.epochs is None
    assert load_recipe(["smoke"], ["cpt.steps=0", "cpt.epochs=2"]).stages == list(STAGES)
    assert load_recipe(["smoke"], ["cpt.epochs=2"], "ablations/no-cpt").stages == ["sft", "gspo"]


def test_rule_written_reasoning_can_be_context_alone(watched):
    data = Prepared(watched / "data")
    renderer, trajectory = Renderer(load_tokenizer(data.tokenizer_path), "compact"), data.pool("sft")[0]
    taught, kept = (turn_samples(trajectory, renderer, True, learn) for learn in (True, False))
    for whole, part, turn in zip(taught, kept, trajectory.turns, strict=True):
        assert whole.tokens.tolist() == part.tokens.tolist()
        assert renderer.decode(part.tokens[part.supervised]) == renderer.markup.wrap(turn.observation) + "<|end|>"


def test_a_model_from_scratch_states_the_context_that_it_was_trained_on(corpus, tmp_path):
    recipe = load_recipe(["smoke"], [f"data.sources={corpus}", "data.max_tokens=90", "cpt={steps=1, validate_every=0}"])
    train_alone(recipe, tmp_path, [])
    train_alone(load_recipe([tmp_path / "recipe.toml"]), tmp_path, ["cpt"])
    assert load_model(tmp_path).config.max_position_embeddings == 90
