"""A batch of rows that each advance one token a step, or several of a draft. Rows join and leave while the others run.

Rows forked from one state read a single copy of its keys and values, and keep only what they add.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nextstate.kernels.convolution import causal_conv, causal_conv_step
from nextstate.kernels.delta_rule import delta_rule, delta_rule_step
from nextstate.kernels.segments import Segments
from nextstate.model.forest import DeltaHeads
from nextstate.model.hybrid import HybridModel
from nextstate.model.state import State

_GROWTH = 32  # tokens of room added to the rows' own keys and values at a time


class _Tried(NamedTuple):
    """What a Gated DeltaNet layer was given in a trial, from which any part of the trial can be kept."""

    window: Tensor  # [B, K-1 + n, C] the convolution's tail, then its inputs
    inputs: tuple[Tensor, ...]  # q, k, v, g, beta
    finals: Tensor  # the states after all n tokens


@lru_cache(64)
def _side_by_side(rows: int, length: int) -> Segments:
    """Kept, as it holds the kernels' plans."""
    return Segments([length] * rows, [-1] * rows)


class DecodingBatch:
    def __init__(self, model: HybridModel):
        self.model = model
        self.origins: list[State] = []
        self.logits = torch.empty(0)
        """[B, V] For each row's next token."""
        self._added: list[int] = []
        self._recurrent: dict[int, list[Tensor]] = {}  # tails [B, K-1, C], states [B, Hv, dk, dv]
        self._own: dict[int, Tensor] = {}  # keys and values [2, B, Hk, room, d]
        self._shared: dict[int, Tensor] = {}  # keys and values [2, prompts, Hk, longest, d]
        self._prompts: list[State] = []
        self._numbers: dict[State, int] = {}
        self._tried: dict[int, _Tried] = {}

    def __len__(self) -> int:
        return len(self.origins)

    def join(self, states: Sequence[State]) -> None:
        running = bool(self.origins)

        def joined(old: Tensor | None, new: Tensor, dim: int = 0) -> Tensor:
            return torch.cat([old, new], dim) if running and old is not None else new

        for layer in states[0].recurrent:
            new = map(torch.stack, zip(*(state.recurrent[layer] for state in states), strict=True))
            self._recurrent[layer] = list(map(joined, self._recurrent.get(layer, [None, None]), new))
        for layer, (keys, _) in states[0].attended.items():
            room = self._own[layer].shape[3] if running else _GROWTH
            blank = keys.new_zeros(2, len(states), keys.shape[1], room, keys.shape[2])
            self._own[layer] = joined(self._own.get(layer), blank, dim=1)
        self.logits = joined(self.logits, torch.stack([state.logits for state in states]))
        self.origins += states
        self._added += [0] * len(states)
        self._arrange()

    def keep(self, rows: Sequence[int]) -> None:
        """Retire every other row."""
        index = torch.tensor(rows, dtype=torch.long, device=self.model.device)
        self._recurrent = {layer: [x.index_select(0, index) for x in pair] for layer, pair in self._recurrent.items()}
        self._own = {layer: own.index_select(1, index) for layer, own in self._own.items()}
        self.logits = self.logits.index_select(0, index)
        self.origins, self._added = [self.origins[row] for row in rows], [self._added[row] for row in rows]
        self._arrange()

    def step(self, tokens: Tensor) -> None:
        """Read one token for each row."""
        self.logits = self._read(tokens[:, None])
        self._added = [added + 1 for added in self._added]

    def trial(self, tokens: Tensor) -> Tensor:
        """Read tokens [B, n > 1] without keeping them, and return the logits [B, n, V] after each. Then `accept`."""
        self._trial_logits = self._read(tokens).unflatten(0, tokens.shape)
        return self._trial_logits

    @torch.no_grad()
    def accept(self, counts: Sequence[int]) -> None:
        """Keep this many of each row's tried tokens, at least one. The keys past them are simply overwritten later."""
        self._recur_after(counts, self._trial_logits.shape[1])
        self.logits = self._trial_logits[range(len(self)), [count - 1 for count in counts]]
        self._added = [added + count for added, count in zip(self._added, counts, strict=True)]

    @torch.no_grad()
    def _read(self, tokens: Tensor) -> Tensor:
        self._longest = max(self._added) + tokens.shape[1]
        for layer, own in self._own.items():
            if own.shape[3] < self._longest:
                self._own[layer] = F.pad(own, (0, 0, 0, max(_GROWTH, self._longest // 2, tokens.shape[1])))
        return self._forward(tokens)

    def _forward(self, tokens: Tensor) -> Tensor:
        """[B, n] -> [B n, V]. Only if n is 1 do the recurrent states advance."""
        length, self._segments = tokens.shape[1], _side_by_side(*tokens.shape)
        self._place = torch.tensor([range(added, added + length) for added in self._added], device=tokens.device)
        self._unwritten = torch.arange(self._longest, device=tokens.device) > self._place[:, None, None, :, None]
        self.positions = (self._start + self._place).flatten()
        return self.model(tokens.flatten(), self)

    def _recur_after(self, counts: Sequence[int], length: int) -> None:
        """Advance the recurrent states by this much of a trial."""
        kept = torch.tensor(counts, device=self.model.device)
        real = (torch.arange(length, device=kept.device) < kept[:, None]).view(-1, 1)
        for layer, (window, (q, k, v, g, beta), finals) in self._tried.items():
            tails, states = self._recurrent[layer]
            if min(counts) < length:  # a token with g = beta = 0 leaves the state as it is
                finals = delta_rule(q, k, v, g * real, beta * real, self._segments, states, range(len(self)))[1]
            tail_rows = kept[:, None] + torch.arange(tails.shape[1], device=kept.device)
            self._recurrent[layer] = [window[self._row, tail_rows], finals]
        self._tried = {}

    def _arrange(self) -> None:
        """Lay out the distinct prompts, and give each row a seat at its own."""
        device = self.model.device
        prompts = list(dict.fromkeys(self.origins))
        if not prompts:
            self._prompts, self._shared, self._numbers = [], {}, {}
            return
        if not set(prompts) <= set(self._prompts) or 2 * len(prompts) <= len(self._prompts):
            self._prompts = prompts
            for layer in prompts[0].attended:
                sides = [[prompt.attended[layer][side] for prompt in prompts] for side in range(2)]
                self._shared[layer] = torch.stack([pad_sequence(x, batch_first=True).transpose(1, 2) for x in sides])
            lengths = torch.tensor([prompt.length for prompt in prompts], device=device)
            longest = max(prompt.length for prompt in prompts)
            self._padding = (torch.arange(longest, device=device) >= lengths[:, None])[:, None, None]
        self._numbers = {prompt: number for number, prompt in enumerate(self._prompts)}
        taken: Counter[State] = Counter()
        seats = []
        for origin in self.origins:
            seats.append(taken[origin])
            taken[origin] += 1
        self._seats = max(taken.values())
        self._prompt = torch.tensor([self._numbers[origin] for origin in self.origins], device=device)
        self._seat = torch.tensor(seats, device=device)
        self._start = torch.tensor([[origin.length] for origin in self.origins], device=device)
        self._row = torch.arange(len(self), device=device)[:, None]

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        memory = self._recurrent[layer]
        if len(qkv) == len(self):
            convolved, memory[0] = causal_conv_step(qkv, taps, memory[0])
            return delta_rule_step(*heads.split(convolved), g, beta, memory[1])
        inputs = (*heads.split(causal_conv(qkv, taps, self._segments, memory[0])), g, beta)
        output, finals = delta_rule(*inputs, self._segments, memory[1], range(len(self)))
        self._tried[layer] = _Tried(torch.cat([memory[0], qkv.unflatten(0, (len(self), -1))], dim=1), inputs, finals)
        return output

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own, rows, (_, key_heads, width) = self._own[layer], self._place.shape, k.shape
        own[:, self._row, :, self._place] = torch.stack([k, v], dim=1).unflatten(0, rows)
        (own_keys, own_values), (keys, values) = own[:, :, :, : self._longest], self._shared[layer]
        q = q.reshape(*rows, key_heads, -1, width).permute(0, 2, 3, 1, 4) * width**-0.5  # [B, Hk, Hq / Hk, n, d]
        q, grouped = q.flatten(2, 3), q.shape[2:4]
        shared_scores = self._to_rows((self._to_seats(q) @ keys.mT).masked_fill_(self._padding, -torch.inf))
        own_scores = (q @ own_keys.mT).unflatten(2, grouped).masked_fill_(self._unwritten, -torch.inf).flatten(2, 3)
        weights = torch.cat([shared_scores, own_scores], dim=-1).softmax(-1, dtype=torch.float32).to(q.dtype)
        shared_weights, own_weights = weights.split([keys.shape[2], self._longest], dim=-1)
        output = self._to_rows(self._to_seats(shared_weights) @ values) + own_weights @ own_values
        return output.unflatten(2, grouped).permute(0, 3, 1, 2, 4).reshape(len(k), -1, width)

    def _to_seats(self, x: Tensor) -> Tensor:
        """[B, Hk, n, m] -> [prompts, Hk, seats n, m]"""
        seated = x.new_zeros(len(self._prompts), x.shape[1], self._seats, *x.shape[2:])
        seated[self._prompt, :, self._seat] = x
        return seated.flatten(2, 3)

    def _to_rows(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self._seats, -1))[self._prompt, :, self._seat]
