"""Packing, the schedule, the optimisers and the metrics' other homes."""

import random

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nextstate.engine.engine import divide
from nextstate.engine.metrics import MetricsLog
from nextstate.engine.optimizer import BETAS, Optimizer, Shard
from nextstate.engine.settings import LoggingSettings, ParallelSettings, StageSettings
from nextstate.engine.stage import NextToken, accumulate
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks
from nextstate.kernels import attention
from nextstate.model.forest import Sample
from nextstate.model.loading import open_weights
from tests import tiny


@pytest.mark.parametrize("seed", range(10))
def test_ranks_get_equal_loads_and_equal_numbers_of_passes(seed):
    chance = random.Random(seed)
    sizes, ranks = [chance.randint(1, 300) for _ in range(200)] + [1500], chance.randint(1, 8)
    dealt = divide(sizes, ranks, 1000)
    assert sorted(index for batches in dealt for batch in batches for index in batch) == list(range(len(sizes)))
    assert len(dealt) == ranks
    assert len(set(map(len, dealt))) == 1
    assert all(len(batch) == 1 or sum(sizes[i] for i in batch) <= 1000 for batches in dealt for batch in batches)
    loads = [sum(sizes[index] for batch in batches for index in batch) for batches in dealt]
    assert max(loads) <= 1.25 * sum(loads) / ranks


def test_packed_equals_separate_through_the_batch_builder(tmp_path):
    folder = tiny.save(tiny.tiny_model(), tmp_path)
    engine = TorchEngine(open_weights(folder), StageSettings(), ParallelSettings(precision="fp32"), Ranks())
    sequences = tiny.random_tokens(1, 3, 63, 64, 65)
    trees = [[Sample(np.array(tokens), np.ones(len(tokens), dtype=bool))] for tokens in sequences]
    assert len(engine.micro_batches(trees)) == 1
    figures, _ = accumulate(engine, NextToken(trees), None, 0.0)
    oracle = tiny.load_oracle(folder)
    expected = -torch.cat([tiny.oracle_logprobs(oracle, tokens) for tokens in sequences]).mean()
    assert figures["loss"].item() == pytest.approx(expected.item(), abs=1e-5)
    tiny.assert_same_gradients({each.name: each.grad for each in engine.shards}, tiny.gradients(oracle, expected))


@pytest.mark.parametrize(("discount", "long", "short"), [(0.5, 3 / 5, 2 / 5), (1, 1 / 2, 1 / 2)])
@pytest.mark.parametrize("micro_batch_tokens", [16, 1000])
def test_the_length_discount_weighs_each_turn_whatever_the_micro_batches(
    tmp_path, discount, long, short, micro_batch_tokens
):
    folder = tiny.save(tiny.tiny_model(), tmp_path)
    parallel = ParallelSettings(precision="fp32", micro_batch_tokens=micro_batch_tokens)
    engine = TorchEngine(open_weights(folder), StageSettings(), parallel, Ranks())
    sequences, turns = tiny.random_tokens(16, 16), [(1, 10), (12, 16)]  # of 9 targets and of 4
    supervised = np.array([any(start <= place < stop for start, stop in turns) for place in range(16)])
    trees = [[Sample(np.array(tokens), supervised)] for tokens in sequences]
    figures, _ = accumulate(engine, NextToken(trees, discount), None, 0.0)
    oracle = tiny.load_oracle(folder)
    losses = -torch.stack([tiny.oracle_logprobs(oracle, tokens) for tokens in sequences])
    expected = long * losses[:, :9].mean() + short * losses[:, 11:].mean()
    assert figures["loss"].item() == pytest.approx(expected.item(), abs=1e-5)
    tiny.assert_same_gradients({each.name: each.grad for each in engine.shards}, tiny.gradients(oracle, expected))


def test_nan_under_the_mask_changes_nothing():
    """There is no padding between sequences. Where kernels pad, or take unset memory, it must never be read."""
    model, (prompt, *completions) = tiny.tiny_model(), tiny.random_tokens(70, 1, 3, 63)
    samples = [Sample.completing(prompt, completion) for completion in completions]
    clean = tiny.gradients(model, model.score(samples).logprobs.sum())
    unused = min(set(range(320)) - {token for sample in samples for token in sample.tokens})
    model.model.embed_tokens.weight.data[unused] = torch.nan
    torch.use_deterministic_algorithms(True)  # fills every new tensor with NaN
    try:
        assert torch.empty(1).isnan()
        poisoned = tiny.gradients(model, model.score(samples).logprobs.sum())
    finally:
        torch.use_deterministic_algorithms(False)
    tiny.assert_same_gradients(poisoned, clean, tolerance=1e-5)


def test_selective_recomputation_attends_once_and_changes_no_gradient(monkeypatch):
    model, (prompt, *completions) = tiny.tiny_model(), tiny.random_tokens(20, 3, 9)
    samples = [Sample.completing(prompt, completion) for completion in completions]
    calls, merged, gradients = [], attention._merged, {}
    monkeypatch.setattr(attention, "_merged", lambda *given: (calls.append(model.recompute), merged(*given))[1])
    for model.recompute in (False, True, "selective"):
        gradients[model.recompute] = tiny.gradients(model, model.score(samples).logprobs.sum())
    assert calls == [False, True, True, "selective"]
    tiny.assert_same_gradients(gradients["selective"], gradients[False], tolerance=1e-6)


def test_the_rate_warms_up_holds_and_decays():
    settings = StageSettings(steps=10, learning_rate=1, warmup=0.2, decay=0.4)
    assert [settings.rate(step) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_optimisers_equal_torchs(kind):
    """Ours takes three experts as one tensor; torch's takes three matrices."""
    torch.manual_seed(0)
    start = torch.randn(3, 24, 16)
    ours, theirs = torch.nn.Parameter(start.clone()), [torch.nn.Parameter(each.clone()) for each in start]
    settings = StageSettings(optimizer=kind, weight_decay=0.1)
    optimizer = Optimizer([Shard("experts.down_proj", ours, (3, 24, 16))], settings, torch.float32, torch.device("cpu"))
    if kind == "muon":
        peer = torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    else:
        peer = torch.optim.AdamW(theirs, 0.01, BETAS, weight_decay=0.1)
    for grad in torch.randn(4, 3, 24, 16):
        ours.grad = grad.clone()
        for parameter, part in zip(theirs, grad, strict=True):
            parameter.grad = part
        optimizer.step(0.01)
        peer.step()
    moved = torch.stack(theirs) - start
    assert (ours - start - moved).norm() < (0.03 if kind == "muon" else 1e-4) * moved.norm()  # torch's Muon is bf16


def test_metrics_reach_tensorboard_and_weights_and_biases(tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}.items():
        monkeypatch.setenv(name, value)
    log = MetricsLog(tmp_path, 0, LoggingSettings(wandb_project="test"))
    log.write(1, {"loss": 2.5, "tokens_per_second": 100.0})
    log.close()
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert (event.step, event.value) == (1, 2.5)
    assert b"tokens_per_second" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()
