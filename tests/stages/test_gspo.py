from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import nextstate
from nextstate.data.prepared import Prepared
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine.stage import run_update
from nextstate.engine.world import Ranks
from nextstate.model.checkpoint import Progress
from nextstate.model.language_model import Scores
from nextstate.model.loading import open_weights
from nextstate.runs.pipeline import make_engine, make_stage
from nextstate.stages.gspo.objective import GspoUpdate, Rollout, advantages
from nextstate.stages.settings import GspoSettings
from tests import tiny
from tests.runs import metrics, small_recipe, train_alone


@pytest.mark.parametrize("ratio", ["sequence", "token"])
def test_loss_and_gradient_equal_trl_on_its_own_rollouts(base_run, tmp_path, ratio):
    """TRL updates twice on one batch. The second time the policy has moved, so some ratios are clipped."""
    folder, seen, steps = base_run / "sft/model", {}, []
    tokenizer = load_tokenizer(folder)

    def reward(prompts, completion_ids, **_):
        seen.update(prompts=prompts, completions=completion_ids, rewards=[sum(ids) % 7 for ids in completion_ids])
        return seen["rewards"]

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            steps.append({name: (each.detach().clone(), each.grad.clone()) for name, each in model.named_parameters()})

    arguments = GRPOConfig(
        tmp_path,
        importance_sampling_level=ratio,
        loss_type="grpo",
        epsilon=3e-4,
        epsilon_high=4e-4,
        router_aux_loss_coef=0.0,
        temperature=0.8,
        num_generations=6,
        per_device_train_batch_size=12,
        max_completion_length=20,
        num_iterations=2,
        max_steps=2,
        learning_rate=2e-6,
        max_grad_norm=0,
        logging_steps=1,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    # Of one length: transformers' left padding is not under test.
    prompts = Dataset.from_dict({"prompt": [f"<|user|>{text}<|assistant|><think>" for text in "xy"]})
    trainer = GRPOTrainer(
        tiny.load_oracle(folder), reward, arguments, prompts, processing_class=tokenizer, callbacks=[Watch()]
    )
    trainer.train()

    model, old = nextstate.load_model(folder, "cpu"), [None] * 12
    advantage = advantages(seen["rewards"][:6]) + advantages(seen["rewards"][6:])
    samples = [
        Rollout.completing(tokenizer.encode(p), c) for p, c in zip(seen["prompts"], seen["completions"], strict=True)
    ]
    for theirs, logged in zip(steps, trainer.state.log_history, strict=False):
        model.load_state_dict({name: value for name, (value, _) in theirs.items()})
        rollouts = [Rollout(s.tokens, s.supervised, a, o) for s, a, o in zip(samples, advantage, old, strict=True)]
        scores = model.score(rollouts, 0.8)
        ours = GspoUpdate([rollouts[:6], rollouts[6:]], GspoSettings(temperature=0.8, ratio=ratio)).loss(
            rollouts, scores
        )
        assert ours["loss"].item() == pytest.approx(logged["loss"], abs=1e-6)
        if ratio == "sequence":  # by token, TRL's share is of all tokens, and ours a mean over completions
            assert ours["clip_fraction"].item() == pytest.approx(logged["clip_ratio/region_mean"])
        tiny.assert_same_gradients(
            tiny.gradients(model, ours["loss"]), {name: grad for name, (_, grad) in theirs.items()}
        )
        old = scores.logprobs.detach().split([sample.targets for sample in samples])
    assert len(steps) == 2
    assert 0 < ours["clip_fraction"] < 1


@pytest.mark.parametrize("setting", ["gspo.temperature=0.7", "gspo.top_p=0.8", "parallel.precision=bf16"])
def test_the_ratio_is_one_until_the_weights_move(corpus, base_run, setting, tmp_path):
    recipe, data = small_recipe(corpus, setting, "gspo.prompts=12", "gspo.minibatches=3"), Prepared(base_run / "data")
    renderer = Renderer(load_tokenizer(data.tokenizer_path), "compact")
    stage = make_stage(recipe, "gspo", data, renderer, True, tmp_path, Ranks())
    engine, progress = (
        make_engine(open_weights(base_run / "sft/model"), recipe.gspo, recipe.parallel, Ranks()),
        Progress(),
    )
    rates = (0.0, 1e-3, 0.0)
    updates = zip(stage.updates(1, engine, {}), rates, strict=True)
    first, second, third = (run_update(engine, update, progress, rate, 0.0) for update, rate in updates)
    for figures in (first, second):
        assert (figures["ratio"], figures["clip_fraction"]) == (pytest.approx(1, abs=1e-6), 0)
    assert third["clip_fraction"] > 0


@pytest.mark.parametrize("ratio", ["sequence", "token"])
def test_importance_weights_scale_each_tokens_gradient_and_leave_the_ratio_at_one(ratio):
    weights = [torch.tensor([0.5, 2.0]), torch.tensor([1.0, 0.25, 1.5])]
    group = [
        replace(Rollout.completing([1], [2] * len(each)), advantage=advantage, weights=each)
        for each, advantage in zip(weights, (1.0, -3.0), strict=True)
    ]
    logprobs = torch.full((5,), -1.0, requires_grad=True)
    shares = GspoUpdate([group], GspoSettings(ratio=ratio)).loss(group, Scores(logprobs, torch.zeros(5)))
    shares["loss"].backward()
    assert (shares["ratio"].item(), shares["clip_fraction"].item()) == (pytest.approx(1), 0)
    assert logprobs.grad.tolist() == pytest.approx([-0.5 / 4, -2 / 4, 3 / 6, 0.75 / 6, 4.5 / 6])


def test_reward_rises_and_everything_is_logged(corpus, base_run, tmp_path):
    settings = ["gspo.steps=20", "gspo.prompts=16", "gspo.minibatches=1", "gspo.checkpoint_every=20"]
    lines = metrics(train_alone(small_recipe(corpus, f"model.init={base_run}", *settings), tmp_path, ["gspo"]), "gspo")
    rewards = torch.tensor([line["reward"] for line in lines])
    assert rewards[-5:].mean() > rewards[:5].mean() + 0.5
    assert {"reward/factuality", "clip_fraction", "entropy", "length", "expert_load_max"} <= lines[0].keys()
