"""The GSPO objective (arXiv 2507.18071). For each completion, with A its reward standardised within its group:

s = exp(mean over its tokens of (log p - log p_old))
loss = -mean over completions of min(s A, clip(s, 1 - low, 1 + high) A)

Token-level GRPO has a ratio for each token instead, and takes the mean over a completion's tokens after clipping.

A completion that older weights sampled, with probabilities q, is corrected by truncated importance weights, which take
no part in the gradient: each token's share of it is multiplied by min(p_old / q, cap). The ratio s still starts at 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nextstate.model.forest import Sample
from nextstate.model.language_model import Scores
from nextstate.stages.settings import GspoSettings


@dataclass(frozen=True, eq=False)
class Rollout(Sample):
    advantage: float = 0.0
    old_logprobs: Tensor | None = None
    """None while the model is still the one that sampled it."""
    drawn: Sequence[float] | None = None
    """The log-probs that a server sampled it with. They enter the loss through `weights` alone."""
    weights: Tensor | None = None
    """The tokens' truncated importance weights, if it may have been sampled by older weights."""


def advantages(rewards: Sequence[float]) -> list[float]:
    return ((np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)).tolist()


class GspoUpdate:
    def __init__(self, groups: Sequence[Sequence[Rollout]], settings: GspoSettings):
        self.trees: Sequence[Sequence[Sample]] = groups
        self.temperature, self.settings = settings.temperature, settings
        self._completions = sum(map(len, groups))
        self._targets = sum(rollout.targets for group in groups for rollout in group)

    def loss(self, samples: Sequence[Rollout], scores: Scores) -> dict[str, Tensor]:
        new = scores.logprobs
        if weights := [rollout.weights for rollout in samples if rollout.weights is not None]:
            # The same values, with each token's gradient scaled by its weight.
            new = new.detach() + torch.cat(weights).to(new.device) * (new - new.detach())
        known = [rollout.old_logprobs for rollout in samples if rollout.old_logprobs is not None]
        old = torch.cat(known).to(new.device) if known else new.detach()
        lengths = [rollout.targets for rollout in samples]
        advantage, weight = new.new_tensor([rollout.advantage for rollout in samples]), new.new_ones(len(samples))
        if self.settings.ratio == "token":
            ratio, repeats = (new - old).exp(), torch.tensor(lengths, device=new.device)
            advantage, weight = advantage.repeat_interleave(repeats), (weight / repeats).repeat_interleave(repeats)
        else:
            ratio = torch.stack([change.mean() for change in (new - old).split(lengths)]).exp()
        free = ratio * advantage
        clipped = ratio.clamp(1 - self.settings.clip_low, 1 + self.settings.clip_high) * advantage
        return {
            "loss": -(weight * torch.minimum(free, clipped)).sum() / self._completions,
            "clip_fraction": (weight * (clipped < free)).sum() / self._completions,
            "ratio": (weight * ratio).sum() / self._completions,
            "entropy": scores.entropy.sum() / self._targets,
        }
