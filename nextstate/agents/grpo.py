"""GRPO on whole episodes with TRL, which gets the rollouts through its public `rollout_func`."""

import logging
import os
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from random import Random
from typing import Any

import huggingface_hub
import torch
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from nextstate.agents.arena import Arena, tally
from nextstate.agents.policy import Policy
from nextstate.agents.settings import AgentSettings
from nextstate.agents.tasks import Task
from nextstate.atomic import atomic_path
from nextstate.engine.metrics import MetricsLog
from nextstate.engine.optimizer import muon_step, orthogonalize, slots
from nextstate.engine.settings import LoggingSettings
from nextstate.errors import UserError, import_extra
from nextstate.progress import Advance, progress

SMALL_PARAMETERS = 20_000_000
_PATIENCE = 3
_MOMENTUM = 0.8
# transformers has renamed this argument.
_RECOMPUTE = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)


def is_small(policy: Policy) -> bool:
    return bool(policy.model.num_parameters() <= SMALL_PARAMETERS)


def train(policy: Policy, arena: Arena, tasks: Sequence[Task], settings: AgentSettings, folder: Path) -> None:
    """Writes `metrics.jsonl` and `checkpoints/` in `folder`, and resumes from those.

    With LoRA it also writes `adapter/`, and then merges that into the policy's weights.
    """
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report the run to the hub
    trl, datasets = import_extra("trl", "agent"), import_extra("datasets", "agent")
    logging.getLogger(trl.GRPOTrainer.__module__).addFilter(_is_news)
    small, cuda, episodes = is_small(policy), policy.model.device.type == "cuda", settings.prompts * settings.group
    adapters = _adapters(settings)
    at_once = episodes if small else 1
    config = trl.GRPOConfig(
        output_dir=str(folder / "checkpoints"),
        seed=settings.seed,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": settings.steps // 3},
        max_steps=settings.steps,
        num_generations=settings.group,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=episodes // at_once,
        learning_rate=settings.learning_rate or (1e-3 if small else 2e-5 if adapters else 2e-6),
        beta=settings.kl,
        router_aux_loss_coef=0.0,
        shuffle_dataset=False,
        disable_dropout=True,
        **{_RECOMPUTE: not small},
        bf16=cuda,
        use_cpu=not cuda,
        save_steps=settings.checkpoint_every,
        save_total_limit=1,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    if config.world_size > 1 or config.n_gpu > 1:
        raise UserError("train-agent runs in one process on one device; choose it with CUDA_VISIBLE_DEVICES")
    # A checkpoint's state is written last, so one that a kill cut short has none.
    saved = [file.parent for file in folder.glob("checkpoints/*/trainer_state.json") if file.stat().st_size]
    done, checkpoint = max(((int(path.name.split("-")[-1]), str(path)) for path in saved), default=(0, None))
    with (
        closing(MetricsLog(folder, done, LoggingSettings())) as log,
        progress("agent", settings.steps, done) as advance,
    ):
        rollouts = _Rollouts(policy, arena, tasks, settings, log, advance)
        torch.manual_seed(settings.seed)  # for the adapters' first weights
        trainer = trl.GRPOTrainer(
            policy.model,
            reward_funcs=_solved,
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": _order(len(tasks), settings)}),
            processing_class=policy.renderer.tokenizer,
            rollout_func=rollouts.play,
            callbacks=[rollouts],
            optimizers=(_MuonAndAdamW(policy.model, config.learning_rate) if small and not adapters else None, None),
            peft_config=adapters,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=checkpoint)
    if adapters:
        with atomic_path(folder / "adapter") as scratch:
            trainer.model.save_pretrained(scratch)
        # In bf16, the sum would lose most of the update.
        policy.model = trainer.model.to("cpu", torch.float32).merge_and_unload()


def _adapters(settings: AgentSettings) -> Any:
    """PEFT's configuration, or None to train all the weights."""
    if not (rank := settings.lora_rank):
        return None
    return import_extra("peft", "agent").LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )


def _is_news(record: logging.LogRecord) -> bool:
    """Filter out TRL's warning about a failed episode, which prints its whole text. The metrics count failures."""
    return "All reward functions returned" not in record.getMessage()


def _order(count: int, settings: AgentSettings) -> list[str]:
    """The task numbers that serve as TRL's prompts, reshuffled for each epoch."""
    random, needed, order = Random(settings.seed), settings.steps * settings.prompts, list[int]()
    while len(order) < needed:
        order += random.sample(range(count), count)
    return list(map(str, order[:needed]))


def _solved(solved: list[float | None], **_: Any) -> list[float | None]:
    """TRL leaves an episode without a reward out of its group's mean, and gives it no advantage."""
    return solved


class _MuonAndAdamW(torch.optim.AdamW):
    """The engine's Muon step for matrices and AdamW for the rest, as the single optimiser that TRL takes.

    With AdamW alone, a small agent loses its ability to copy names before it learns better choices.
    """

    def __init__(self, model: torch.nn.Module, rate: float):
        super().__init__(model.parameters(), rate, (_MOMENTUM, 0.95), weight_decay=0)
        self._matrices = [
            each for name, each in model.named_parameters() if "momentum" in slots(name, each.shape, "muon")
        ]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for matrix in self._matrices:
            if matrix.grad is not None:
                if not (state := self.state[matrix]):
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))  # AdamW's loader reads `step`
                rate = self.param_groups[0]["lr"]
                muon_step(matrix, matrix.grad, state["momentum"], rate, _MOMENTUM, orthogonalize, matrix.shape)
                matrix.grad = None  # so that AdamW skips it
        super().step()


class _Rollouts(TrainerCallback):
    def __init__(
        self,
        policy: Policy,
        arena: Arena,
        tasks: Sequence[Task],
        settings: AgentSettings,
        log: MetricsLog,
        advance: Advance,
    ):
        self._policy, self._arena, self._tasks, self._settings = policy, arena, tasks, settings
        self._log, self._advance = log, advance
        self._recent: deque[Counter[str]] = deque(maxlen=_PATIENCE)

    def play(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        """`prompts` repeats each task for its group."""
        settings = self._settings
        assert len(prompts) == settings.prompts * settings.group
        tasks = [self._tasks[int(number)] for number in prompts]
        rollouts = self._arena.play(self._policy, tasks, f"train {settings.seed} {trainer.state.global_step}")
        self._recent.append(tally(rollouts))
        if sum(counts["failed"] == counts["episodes"] for counts in self._recent) == _PATIENCE:
            raise UserError(f"every episode of {_PATIENCE} updates in a row failed: {rollouts[0].failure}")
        # An episode may fail before the agent writes, and TRL needs a row for each.
        tokens = [each.transcript.tokens or [0, 0] for each in rollouts]
        # With a prompt of one token, TRL pads nothing on the left, where it would shift positions and recurrent states.
        return {
            "prompt_ids": [row[:1] for row in tokens],
            "completion_ids": [row[1:] for row in tokens],
            "env_mask": [each.transcript.own[1:] or [0] for each in rollouts],
            "logprobs": None,
            "solved": [each.reward for each in rollouts],
        }

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:  # the last call only sums up the run
            counts = self._recent[-1]
            figures = {key: logs[key] for key in ("loss", "grad_norm", "entropy", "reward", "learning_rate")}
            figures["action_tokens"] = logs["completions/mean_length"]
            known = {key: float("nan") if value is None else value for key, value in figures.items()}
            self._log.write(state.global_step, {**known, **counts})
            self._advance(status=f"solved {counts['solved']}/{counts['episodes']}, failed {counts['failed']}")
