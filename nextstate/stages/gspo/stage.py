"""GSPO: sample a group of completions for one turn of each trajectory, judge them, and learn from the differences."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from nextstate.engine.engine import Engine
from nextstate.engine.stage import Stage, Stalled, Update
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.inference.generator import Generation, Generator
from nextstate.progress import notice
from nextstate.scoring.reward import Rewarded, Rewards
from nextstate.scoring.rubric import DIMENSIONS
from nextstate.scoring.settings import JudgeSettings
from nextstate.stages.gspo.objective import GspoUpdate, Rollout, advantages
from nextstate.stages.gspo.prompts import Prompt, Prompts
from nextstate.stages.gspo.references import References
from nextstate.stages.sampling import EngineGenerator, send_weights

_LARGE_GAP = 0.1
"""In nats a token. Rounding in bf16 stays well below it."""


@dataclass(frozen=True)
class _Judged:
    sampled: Generation
    tagged: bool
    reward: Rewarded


class Gspo(Stage):
    def __init__(self, prompts: Prompts, judge: JudgeSettings, fingerprint: str, folder: Path, world: Ranks):
        """`fingerprint` names the settings of this stage and of those before it."""
        self.prompts, self.settings, self.world = prompts, prompts.settings, world
        self._cache, self._open, self._warned = folder / "judged", ExitStack(), set[str]()
        settings, stop_tokens = prompts.settings, prompts.renderer.stop_tokens
        self.judge = self._open.enter_context(judge.open(self._cache, world.size))
        threads = ThreadPoolExecutor(judge.share(world.size), "reward")
        self._open.callback(threads.shutdown, wait=False, cancel_futures=True)
        self.rewards = Rewards(settings.reward, settings.rule_weight, self.judge, threads)
        self.servers, self._weights = None, folder / "served"
        if settings.server.urls:
            from nextstate.endpoint.client import Endpoint  # the SDK is slow to import
            from nextstate.inference.rollout_servers import RolloutServers

            limits = settings.server.limits(world.size)
            endpoints = [Endpoint(url, "", "rollout server", **limits) for url in settings.server.urls]
            if world.first:
                self._open.callback(shutil.rmtree, self._weights, ignore_errors=True)
            self.servers = self._open.enter_context(
                RolloutServers(settings.server.kind, endpoints, stop_tokens, world.rank)
            )
        self.references = None
        if settings.reward == "reference":
            self.references = References(folder / f"references-{fingerprint}", prompts)

    def begin(self, engine: Engine) -> None:
        if self.references:
            self.references.complete(self.world, partial(self.policy, engine))

    def saving(self) -> Callable[[], None]:
        """Verdicts are kept for the steps that a restart would repeat. Over a whole run they would be millions."""
        return partial(_delete, list(self._cache.rglob("*.json")))

    def _forget_verdicts(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    def close(self) -> None:
        self._open.close()
        if self.world.first and not any(self._cache.rglob("*.json")):
            self._forget_verdicts()

    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        settings, paid = self.settings, self.judge.usage.tokens
        prompts, self.position = self.prompts.draw(step, self.position)
        try:
            judged = self._judged(step, prompts, engine, metrics)
        except UserError as error:
            raise Stalled(str(error)) from error
        if tokens := sum(self.world.gather(self.judge.usage.tokens - paid)):
            metrics["judge_tokens"] = tokens

        every_group = [_rollouts(prompt, group) for prompt, group in zip(prompts, judged, strict=True) if group]
        # Equal rewards give no gradient, so such a group is not worth a pass.
        groups = [group for group in every_group if any(rollout.advantage for rollout in group)]
        metrics |= _figures([each for group in judged for each in group])
        metrics["groups_skipped"] = len(prompts) - len(groups)
        if metrics["untagged"] == 1 and self.world.first:
            notice(f"warning: step {step} got no tagged answer to learn from. Raise gspo.max_new_tokens or sft.steps")

        # The old log-probs come from the trainer, in the very micro-batches of the update. The sampler's own would
        # differ by top-p and by rounding, which is more than the clip range allows.
        minibatches = [groups[start :: settings.minibatches] for start in range(min(settings.minibatches, len(groups)))]
        for minibatch in minibatches[1:]:
            for group, old in zip(minibatch, engine.logprobs(minibatch, settings.temperature), strict=True):
                group[:] = [replace(rollout, old_logprobs=each) for rollout, each in zip(group, old, strict=True)]
        metrics |= self._gap(minibatches or [every_group], engine)
        for minibatch in minibatches:
            yield GspoUpdate(minibatch, settings)

    def _judged(
        self, step: int, prompts: list[Prompt], engine: Engine, metrics: dict[str, float]
    ) -> list[list[_Judged]]:
        """Each prompt's group, on every rank. Whatever stops one rank is raised on all."""
        known = self.references
        references = self.world.once(lambda: known.of(step)) if known else [None] * len(prompts)
        policy = self.policy(engine)
        groups = self.world.share(list(zip(prompts, references, strict=True)), partial(self._roll_out, policy))
        everyone = [each for group in groups for each in group]
        refusals = [each.sampled.error for each in everyone if each.sampled.error]
        if len(refusals) == len(everyone):
            raise UserError(f"the rollout server refused every request of step {step} ({refusals[0]})")
        if self.settings.server.urls:
            metrics["rollout_failures"] = len(refusals)
        if refusals:
            self._warn(
                "refused", f"a rollout was refused ({refusals[0]}). It is left out, and counted in rollout_failures"
            )
        if any(each.reward.failed for each in everyone):
            reasons = sum(self.world.gather(self.judge.failures), Counter())
            reason = next(iter(reasons.most_common(1)), (f"{self.settings.reward} returned None",))[0]
            asked = [each.reward.failed for each in everyone if each.tagged]
            if all(asked) and len(asked) >= self.settings.group_size:
                self.world.once(self._forget_verdicts)  # or a repaired judge would never be asked
                raise UserError(f"all {len(asked):,} judgements of step {step} failed ({reason}). Check the judge")
            self._warn("failed", f"a judgement failed ({reason}). It earns 0, and is counted in judge_failures")
        return [[each for each in group if not each.sampled.error] for group in groups]

    def policy(self, engine: Engine) -> Generator:
        """A generator with the engine's present weights."""
        if not self.servers:
            return EngineGenerator(engine, self.prompts.renderer, self.prompts.reasoning)
        send_weights(engine, self.servers, self._weights)
        return self.servers

    def _roll_out(self, policy: Generator, work: list[tuple[Prompt, str | None]]) -> list[list[_Judged]]:
        size = self.settings.group_size
        requests = [self.prompts.request(prompt, member) for prompt, _ in work for member in range(size)]
        pending = {}
        for index, sampled in policy.generate(requests):
            prompt, reference = work[index // size]
            case = self.prompts.case(prompt, sampled.tokens)
            pending[index] = sampled, case.prediction is not None, self.rewards.start(case, reference)
        judged = [_Judged(sampled, tagged, wait()) for _, (sampled, tagged, wait) in sorted(pending.items())]
        return [judged[start : start + size] for start in range(0, len(judged), size)]

    def _gap(self, minibatches: list[list[list[Rollout]]], engine: Engine) -> dict[str, float]:
        """How far a server's log-probs are from the trainer's, which shows both rounding and stale weights."""
        if not self.servers:
            return {}
        temperature = self.settings.temperature if self.servers.scales_logprobs else 1.0
        gaps = []
        for minibatch in minibatches:
            rollouts = [rollout for group in minibatch for rollout in group]
            ours: Sequence[Tensor] = [each.old_logprobs for each in rollouts if each.old_logprobs is not None]
            if not ours or temperature != self.settings.temperature:
                ours = [each for group in engine.logprobs(minibatch, temperature) for each in group]
            gaps += [own - torch.tensor(rollout.drawn) for own, rollout in zip(ours, rollouts, strict=True)]
        gap = torch.cat(gaps).abs()
        if gap.mean() > _LARGE_GAP:
            self._warn("gap", f"logprob_gap is {gap.mean():.2f}. The rollout server may not be loading the new weights")
        return {"logprob_gap": gap.mean().item(), "logprob_gap_max": gap.max().item()}

    def _warn(self, kind: str, message: str) -> None:
        """Once for each kind. The metrics have the rest."""
        if kind not in self._warned and self.world.first:
            notice(f"warning: {message}")
        self._warned.add(kind)


def _delete(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _rollouts(prompt: Prompt, group: list[_Judged]) -> list[Rollout]:
    rewards = [each.reward.value for each in group]
    gains = advantages(rewards) if len(set(rewards)) > 1 else [0.0] * len(group)
    return [
        replace(Rollout.completing(prompt.tokens, each.sampled.tokens), advantage=gain, drawn=each.sampled.logprobs)
        for each, gain in zip(group, gains, strict=True)
    ]


def _figures(judged: list[_Judged]) -> dict[str, float]:
    marked = [each.reward.marks for each in judged if each.reward.marks]
    return {
        "reward": fmean(each.reward.value for each in judged),
        **{f"reward/{name}": fmean(marks[name] for marks in marked) for name in DIMENSIONS if marked},
        "length": fmean(len(each.sampled.tokens) for each in judged),
        "untagged": fmean(not each.tagged for each in judged),
        "judge_failures": sum(each.reward.failed for each in judged),
    }
