"""Whole steps, with clipping and AdamW, beside TRL's trainers.

TRL runs with `grouped_mm` experts, its fused output head, no padding, no recomputation and no reference model.
Both sides start from the same weights, so the norms of their first gradients must agree.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.speed.bench import Bench, Result
from benchmarks.speed.inference import terminal_log
from benchmarks.speed.training import every_turn, group_shape
from nextstate.data.rendering import Renderer
from nextstate.engine.metrics import training_flops
from nextstate.engine.stage import NextToken, run_update
from nextstate.model.checkpoint import Progress
from nextstate.model.completion import Request
from nextstate.model.sampler import sampler_for
from nextstate.stages.gspo.objective import GspoUpdate, Rollout, advantages
from nextstate.stages.settings import GspoSettings, SftSettings

_RATE = 1e-6


def sft(bench: Bench) -> Iterator[Result]:
    bench = bench.for_training()
    samples, engine = every_turn(bench, 12), bench.engine(SftSettings())
    rows = [
        {"input_ids": each.tokens.tolist(), "labels": np.where(each.supervised, each.tokens, -100).tolist()}
        for each in samples
    ]
    options = SFTConfig(**_options(bench, len(rows), 1), max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    peer = SFTTrainer(_master(bench), options, train_dataset=Dataset.from_list(rows), processing_class=bench.tokenizer)

    def step() -> float:
        return run_update(engine, NextToken([samples]), Progress(), _RATE, 0.0)["grad_norm"]

    seconds, difference = _alternate(bench, peer, step, step)
    yield Result("SFT step: 12 turns", "SFTTrainer", seconds, difference, _flops(bench, samples))


def gspo(bench: Bench) -> Iterator[Result]:
    bench = bench.for_training()
    length, new_tokens = group_shape(bench)
    prompt = bench.tokenizer.encode(terminal_log(Renderer(bench.tokenizer, "compact"), length)[0])[:length]
    text = bench.tokenizer.decode(prompt)
    assert bench.tokenizer.encode(text) == prompt
    settings, sampled = GspoSettings(), list[list[int]]()
    engine = bench.engine(settings)

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Next to free on both sides, and different within a group."""
        sampled[:] = completion_ids
        return [sum(tokens) % 101 / 101 for tokens in completion_ids]

    def learn(completions: list[list[int]]) -> float:
        pairs = zip(completions, advantages(reward(completions)), strict=True)
        group = [replace(Rollout.completing(prompt, tokens), advantage=advantage) for tokens, advantage in pairs]
        return run_update(engine, GspoUpdate([group], settings), Progress(), _RATE, 0.0)["grad_norm"]

    def step() -> float:
        requests = [Request(prompt, new_tokens, temperature=1.0, seed=seed) for seed in range(8)]
        with engine.sampling():
            completions = [each.tokens for each in sampler_for(engine.model, ()).generate(requests)]
        return learn(completions)

    options = GRPOConfig(
        **_options(bench, 8, 1),
        max_completion_length=new_tokens,
        generation_kwargs={"eos_token_id": None},
        importance_sampling_level="sequence",
        loss_type="grpo",
        epsilon=settings.clip_low,
        epsilon_high=settings.clip_high,
    )
    data = Dataset.from_list([{"prompt": text}])
    peer = GRPOTrainer(_master(bench), reward, options, train_dataset=data, processing_class=bench.tokenizer)
    seconds, difference = _alternate(bench, peer, lambda: learn(list(sampled)), step)
    flops = _flops(bench, [Rollout.completing(prompt, tokens) for tokens in sampled]) * 4 / 3  # sampling is a forward
    yield Result(f"GSPO step: {length:,} + 8 x {new_tokens:,}", "GRPOTrainer", seconds, difference, flops)


def _master(bench: Bench) -> Any:
    """fp32 weights, as ours are in training. On a GPU both sides compute in bf16."""
    return bench.peer(dtype=torch.float32)


def _flops(bench: Bench, samples: Sequence[Any]) -> float:
    return training_flops(bench.shape, bench.shapes, [samples])


def _options(bench: Bench, samples: int, at_once: int) -> dict[str, Any]:
    return {
        "output_dir": bench.folder / "trl",
        "max_steps": bench.repeats + 1,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": samples // at_once,
        "learning_rate": _RATE,
        "optim": "adamw_torch_fused",
        "use_cpu": not bench.on_gpu,
        "bf16": bench.on_gpu,
        "gradient_checkpointing": False,
        "router_aux_loss_coef": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _alternate(bench: Bench, peer: Any, first: Callable[[], float], later: Callable[[], float]) -> tuple[list, str]:
    """Take a step of ours after each of the peer's. The first of each is not timed."""
    rounds, norms = [], []

    class Turns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = bench.now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            theirs = bench.now() - self.started
            if norms:
                rounds.append((bench.seconds(later), theirs))
            else:
                norms.append(first())

    peer.remove_callback(PrinterCallback)
    peer.add_callback(Turns())
    peer.train()
    difference = bench.agree(type(peer).__name__, abs(peer.state.log_history[0]["grad_norm"] / norms[0] - 1))
    return list(map(statistics.median, zip(*rounds, strict=True))), difference
