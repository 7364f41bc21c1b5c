"""Context parallelism: each rank of a group holds a slice of the forest's tokens.

Where tokens must see each other, an all-to-all trades "some tokens, all heads" for "all tokens, some heads"
(DeepSpeed-Ulysses, arXiv 2309.14509). The forest kernels then run unchanged, for both kinds of layer.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nextstate.engine.world import all_to_all
from nextstate.kernels.segments import Segments
from nextstate.model.forest import DeltaHeads, Forest, ForestMixer, Sample
from nextstate.model.language_model import LanguageModel, Scores


def score_in_slices(
    model: LanguageModel, samples: Sequence[Sample], temperature: float, group: dist.ProcessGroup
) -> Scores:
    """Score samples over a context group.

    Every rank gets all log-probs, but gradients and router totals cover only its own tokens.
    """
    forest, device = Forest([sample.tokens for sample in samples]), model.device
    segments, padding = forest.segments, -len(forest.tokens) % group.size()
    if padding:  # padding forms a separate tree with no targets
        segments = Segments([*segments.lengths, padding], [*segments.parents, -1])
    size = segments.tokens // group.size()
    own = slice(group.rank() * size, (group.rank() + 1) * size)
    rows, labels = forest.targets(samples)
    held = np.flatnonzero(rows // size == group.rank())
    tokens, multiplicity = (np.pad(array, (0, padding))[own] for array in (forest.tokens, forest.multiplicity))
    inputs = (tokens, rows[held] % size, labels[held], multiplicity.astype(np.float32), held)
    own_tokens, own_rows, own_labels, counts, places = (torch.as_tensor(array, device=device) for array in inputs)

    mixer = _SlicedMixer(ForestMixer(segments, device), own, group)
    scores = model(own_tokens, mixer, own_rows, own_labels, counts, temperature)
    mine = scores.logprobs.new_zeros(2, len(rows)).index_copy(1, places, torch.stack([scores.logprobs, scores.entropy]))
    everyone = mine.detach().clone()
    dist.all_reduce(everyone, group=group)
    return Scores(everyone[0] + (mine[0] - mine[0].detach()), everyone[1], scores.routing)


class _SlicedMixer:
    def __init__(self, whole: ForestMixer, own: slice, group: dist.ProcessGroup):
        self.whole, self.group, self.ranks = whole, group, group.size()
        self.positions = whole.positions[own]

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        # The convolution is per channel, so its taps are dealt out just as the channels are.
        own_taps = self._deal(*heads.split(taps.T))[self.group.rank()].T
        own_heads = heads._replace(
            key_heads=math.lcm(heads.key_heads, self.ranks) // self.ranks, value_heads=heads.value_heads // self.ranks
        )
        g, beta = self._exchange(self._deal(g[..., None], beta[..., None].float())).flatten(0, 1).chunk(2, dim=1)
        qkv = self._exchange(self._deal(*heads.split(qkv))).flatten(0, 1)
        return self._give_back(self.whole.recur(layer, own_heads, qkv, own_taps, g, beta.to(qkv.dtype)))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = self._exchange(self._deal(q, k, v)).flatten(0, 1).unflatten(1, (-1, q.shape[2]))
        key_heads = math.lcm(k.shape[1], self.ranks) // self.ranks
        return self._give_back(
            self.whole.attend(layer, *own.split([q.shape[1] // self.ranks, key_heads, key_heads], 1))
        )

    def _deal(self, *tensors: Tensor) -> Tensor:
        """[T, H, d] each -> [ranks, T, channels]: each rank's heads. Key heads are repeated if they are too few."""
        dealt = []
        for x in tensors:
            if (repeats := math.lcm(x.shape[1], self.ranks) // x.shape[1]) > 1:
                x = x.repeat_interleave(repeats, dim=1)
            dealt.append(x.unflatten(1, (self.ranks, -1)).flatten(2).transpose(0, 1))
        return torch.cat(dealt, dim=2)

    def _exchange(self, x: Tensor) -> Tensor:
        return all_to_all(x, [1] * self.ranks, [1] * self.ranks, self.group)

    def _give_back(self, x: Tensor) -> Tensor:
        """[T, H / ranks, d] -> [T / ranks, H, d]"""
        return self._exchange(x.unflatten(0, (self.ranks, -1))).transpose(0, 1).flatten(1, 2)
