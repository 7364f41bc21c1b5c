"""GSPO: sample a group of completions for one turn of each trajectory, judge them, and learn from the differences."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from nextstate.engine.engine import Engine
from nextstate.engine.stage import Stage, Stalled, Update
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.inference.generator import Generator
from nextstate.machine import switch_threads_often
from nextstate.progress import notice
from nextstate.scoring.reward import Rewards
from nextstate.scoring.rubric import DIMENSIONS
from nextstate.scoring.settings import JudgeSettings
from nextstate.stages.gspo.objective import GspoUpdate, Rollout, advantages
from nextstate.stages.gspo.prompts import Prompts, PromptStream
from nextstate.stages.gspo.references import References
from nextstate.stages.gspo.rollouts import Group, Judged, RolloutInputs, RolloutQueue, StepGroups, sample_in_trainer
from nextstate.stages.gspo.sending import WeightSender
from nextstate.stages.sampling import EngineGenerator

_LARGE_GAP = 0.1
"""In nats a token. Rounding in bf16 stays well below it."""
GRACE_SECONDS = 20.0
"""After a signal, rollouts have this long to finish. Then the step is given up, and the one before it is saved."""


class Gspo(Stage):
    def __init__(self, prompts: Prompts, judge: JudgeSettings, fingerprint: str, folder: Path, world: Ranks):
        """`fingerprint` names the settings of this stage and of those before it."""
        self.prompts, self.settings, self.world = prompts, prompts.settings, world
        self._cache, self._open, self._warned = folder / "judged", ExitStack(), set[str]()
        settings, server = prompts.settings, prompts.settings.server
        self.served = bool(server.urls)
        if not self.served and (settings.staleness or server.count) and world.first:
            notice("gspo: gspo.server.urls is empty, so the trainer samples its own rollouts, and none lags")
        sharing = 1 if self.served else world.size  # with servers, the first rank makes every request
        # Overlapped rollouts differ after a restart, so their verdicts would never be used again.
        self.judge = self._open.enter_context(judge.open(None if settings.overlaps else self._cache, sharing))
        threads = ThreadPoolExecutor(judge.share(sharing), "reward")
        self._open.callback(threads.shutdown, wait=False, cancel_futures=True)
        self.rewards = Rewards(settings.reward, settings.rule_weight, self.judge, threads)
        self.servers = None
        if self.served and world.first:
            from nextstate.inference.rollout_servers import RolloutServers  # the SDK is slow to import

            self._open.callback(shutil.rmtree, folder / "served", ignore_errors=True)
            self.servers = self._open.enter_context(
                RolloutServers(server.kind, server.urls, prompts.renderer.stop_tokens, **server.limits())
            )
        self._scaled = world.once(lambda: bool(self.servers and self.servers.scales_logprobs))
        self._sender, self._sent = WeightSender(self.servers, settings, folder / "served"), False
        self.references = None
        if settings.reward == "reference":
            self.references = References(folder / f"references-{fingerprint}", prompts)
        self._paid, self._first_step, self._deadline = 0, 0, float("inf")

    def begin(self, engine: Engine) -> None:
        if self.references:
            self.references.complete(self.world, partial(self.policy, engine), self.served)
        self._sent = False  # a checkpoint may be restored next

    def saving(self) -> Callable[[], None]:
        """Verdicts are kept for the steps that a restart would repeat. Over a whole run they would be millions."""
        return partial(_delete, list(self._cache.rglob("*.json")))

    def _forget_verdicts(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    def close(self) -> None:
        self._open.close()
        if self.world.first and not any(self._cache.rglob("*.json")):
            self._forget_verdicts()

    def policy(self, engine: Engine) -> Generator | None:
        """A generator with the engine's present weights. Every rank calls this. Only the first gets the servers."""
        if not self.served:
            return EngineGenerator(engine, self.prompts.renderer, self.prompts.reasoning, self._overdue)
        if not self._sent:
            self._sender.send(engine)
            self._sent = True
        return self.servers

    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        settings, self._first_step = self.settings, self._first_step or step
        try:
            batch = self._batch(step, engine, metrics)
            self._check(step, [each for group in batch.groups for each in group.members], metrics)
        except UserError as error:
            raise Stalled(str(error)) from error
        self.position, self.backlog, self._sent = batch.position, batch.backlog, False
        paid, self._paid = self._paid, sum(self.world.gather(self.judge.usage.tokens))
        if self._paid > paid:
            metrics["judge_tokens"] = self._paid - paid

        # Equal rewards give no gradient, so such a group is not worth a pass.
        groups = [_rollouts(group) for group in batch.groups if group.teaches]
        metrics |= _figures([each for group in batch.groups for each in group.answered])
        metrics["groups_skipped"] = len(batch.groups) - len(groups)
        metrics["staleness"] = max((step - 1 - group.version for group in batch.groups if group.teaches), default=0)
        if settings.most_groups > settings.prompts:
            metrics["groups_refilled"] = len(batch.groups) - settings.prompts
        if settings.overlaps:
            metrics["groups_restarted"] = batch.restarted
        if metrics["untagged"] == 1 and self.world.first:
            notice(f"warning: step {step} got no tagged answer to learn from. Raise gspo.max_new_tokens or sft.steps")

        # The old log-probs come from the trainer, in the very micro-batches of the update. The sampler's own would
        # differ by top-p, by rounding and by their lag, which is more than the clip range allows.
        minibatches = [groups[start :: settings.minibatches] for start in range(min(settings.minibatches, len(groups)))]
        for minibatch in minibatches[1:]:
            for group, old in zip(minibatch, engine.logprobs(minibatch, settings.temperature), strict=True):
                group[:] = [replace(rollout, old_logprobs=each) for rollout, each in zip(group, old, strict=True)]
        if self.served:
            compared = minibatches or [[_rollouts(group) for group in batch.groups if group.answered]]
            metrics |= self._compare(compared, engine)
        for minibatch in minibatches:
            yield GspoUpdate(minibatch, settings)

    @cached_property
    def _inputs(self) -> RolloutInputs:
        """Made in the first step, since a checkpoint may set the position before that."""
        stream = PromptStream(self.prompts, self._first_step, self.position, self.backlog)
        return RolloutInputs(stream, self.rewards, self.references, self._overdue)

    @cached_property
    def _queue(self) -> RolloutQueue:
        assert self.servers
        switch_threads_often()  # the requests and the judge run on threads beside the training
        self._open.callback((queue := RolloutQueue(self._inputs, self.servers)).close)
        return queue

    def _overdue(self) -> bool:
        if self.signalled():
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        return time.monotonic() >= self._deadline

    def _batch(self, step: int, engine: Engine, metrics: dict[str, float]) -> StepGroups:
        """The step's groups, on every rank. Whatever stops one rank is raised on all."""
        started, policy = time.perf_counter(), self.policy(engine)
        sent = time.perf_counter()
        if self.served:
            metrics["send_seconds"], taken = sent - started, list[StepGroups]()
            self.world.once(lambda: taken.append(self._queue.take(step)))
            (batch,) = self.world.broadcast(taken)
        else:
            assert policy
            batch = sample_in_trainer(self._inputs, policy, step, self.world)
        metrics["rollout_seconds"] = time.perf_counter() - sent
        if self.served:
            metrics["rollout_servers"] = self.world.once(lambda: self.servers.serving if self.servers else 0)
        return batch

    def _check(self, step: int, everyone: list[Judged], metrics: dict[str, float]) -> None:
        """Count the requests that failed, and raise if all did."""
        refusals = [each.sampled.error for each in everyone if each.sampled.error]
        if len(refusals) == len(everyone):
            raise UserError(f"the rollout server refused every request of step {step} ({refusals[0]})")
        if self.served:
            metrics["rollout_failures"] = len(refusals)
        if refusals:
            self._warn(
                "refused", f"a rollout was refused ({refusals[0]}). It is left out, and counted in rollout_failures"
            )
        if any(each.reward.failed for each in everyone):
            reasons = sum(self.world.gather(self.judge.failures.copy()), Counter())
            reason = next(iter(reasons.most_common(1)), (f"{self.settings.reward} returned None",))[0]
            asked = [each.reward.failed for each in everyone if each.tagged]
            if all(asked) and len(asked) >= self.settings.group_size:
                self.world.once(self._forget_verdicts)  # or a repaired judge would never be asked
                raise UserError(f"all {len(asked):,} judgements of step {step} failed ({reason}). Check the judge")
            self._warn("failed", f"a judgement failed ({reason}). It earns 0, and is counted in judge_failures")

    def _compare(self, minibatches: list[list[list[Rollout]]], engine: Engine) -> dict[str, float]:
        """Measure how far the servers' log-probs are from the trainer's. Overlapped rollouts get weights from that."""
        settings, gaps = self.settings, list[Tensor]()
        temperature = settings.temperature if self._scaled else 1.0
        if settings.overlaps and temperature != settings.temperature:
            self._warn(
                "temperature",
                "these servers give log-probs before the temperature, so lag is corrected only approximately. "
                "Set gspo.temperature=1 for exact importance weights",
            )
        for minibatch in minibatches:
            ours: Sequence[Sequence[Tensor]] = [
                [each.old_logprobs for each in group if each.old_logprobs is not None] for group in minibatch
            ]
            if not ours[0] or temperature != settings.temperature:
                ours = engine.logprobs(minibatch, temperature)
            for group, own in zip(minibatch, ours, strict=True):
                drifts = [each - torch.tensor(rollout.drawn) for each, rollout in zip(own, group, strict=True)]
                gaps += drifts
                if settings.overlaps:
                    weights = (drift.exp().clamp(max=settings.importance_cap) for drift in drifts)
                    group[:] = [replace(rollout, weights=each) for rollout, each in zip(group, weights, strict=True)]
        ratios, gap = torch.cat(gaps).exp(), torch.cat(gaps).abs()
        if gap.mean() > _LARGE_GAP:
            lag = "Rollouts may lag too far for this learning rate, or the" if settings.overlaps else "The"
            self._warn(
                "gap", f"logprob_gap is {gap.mean():.2f}. {lag} rollout server may not be loading the new weights"
            )
        figures = {"logprob_gap": gap.mean().item(), "logprob_gap_max": gap.max().item()}
        if settings.overlaps:
            figures["importance_truncated"] = (ratios > settings.importance_cap).float().mean().item()
        return figures

    def _warn(self, kind: str, message: str) -> None:
        """Once for each kind. The metrics have the rest."""
        if kind not in self._warned and self.world.first:
            notice(f"warning: {message}")
        self._warned.add(kind)


def _delete(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _rollouts(group: Group) -> list[Rollout]:
    rewards = [each.reward.value for each in group.answered]
    gains = advantages(rewards) if group.teaches else [0.0] * len(rewards)
    return [
        replace(Rollout.completing(group.prompt, each.sampled.tokens), advantage=gain, drawn=each.sampled.logprobs)
        for each, gain in zip(group.answered, gains, strict=True)
    ]


def _figures(judged: list[Judged]) -> dict[str, float]:
    marked = [each.reward.marks for each in judged if each.reward.marks]
    return {
        "reward": fmean(each.reward.value for each in judged),
        **{f"reward/{name}": fmean(marks[name] for marks in marked) for name in DIMENSIONS if marked},
        "length": fmean(len(each.sampled.tokens) for each in judged),
        "untagged": fmean(not each.tagged for each in judged),
        "judge_failures": sum(each.reward.failed for each in judged),
    }
