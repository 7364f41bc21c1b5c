"""A batch of rows that each advance one token a step, or several of a draft. Rows join and leave while the others run.

Rows forked from one state read a single copy of its keys and values, and keep only what they add. The cache is
allocated by `reserve`. Rows and prompts fill its first places: joining writes in place, and leaving moves the last ones
into the gaps.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nextstate.kernels.convolution import causal_conv, causal_conv_step
from nextstate.kernels.delta_rule import delta_rule, delta_rule_step
from nextstate.kernels.segments import Segments
from nextstate.model.cache_size import Room
from nextstate.model.forest import DeltaHeads
from nextstate.model.hybrid import HybridModel
from nextstate.model.state import State

_GROWTH = 32  # the fewest tokens of room that rows are given when they run out
_WINDOW = 256  # on an accelerator, attention reads the rows' own keys in whole windows, so that shapes seldom change


class _Tried(NamedTuple):
    """What a Gated DeltaNet layer was given in a trial, from which any part of the trial can be kept."""

    window: Tensor  # [B, K-1 + n, C] the convolution's tail, then its inputs
    inputs: tuple[Tensor, ...]  # q, k, v, g, beta
    finals: Tensor  # the states after all n tokens


@lru_cache(64)
def _side_by_side(rows: int, length: int) -> Segments:
    """Kept, as it holds the kernels' plans."""
    return Segments([length] * rows, [-1] * rows)


def closing_gaps(live: Sequence[int]) -> list[int]:
    """The places `live`, in the order that moves the fewest of them when they are packed to the front."""
    staying, moving = set(live), [place for place in live if place >= len(live)]
    return [place if place in staying else moving.pop() for place in range(len(live))]


class DecodingBatch:
    copies_prompts = True
    """Their keys and values go into the cache, padded alike, so that one product serves all prompts."""

    def __init__(self, model: HybridModel):
        self.model = model
        self.room, self._tail_dtype = Room(), model.compute_dtype
        self.origins: list[State] = []
        """Each row's prompt, without the tensors that the cache holds. Rows that share one have the same object."""
        self.logits = torch.empty(0)
        """[B, V] For each row's next token."""
        self._added: list[int] = []
        self._numbers: dict[State, int] = {}  # each prompt's place in `_shared`, in that order
        self._memory: dict[int, list[Tensor]] = {}  # tails [rows, K-1, C], states [rows, Hv, dk, dv]
        self._recurrent: dict[int, list[Tensor]] = {}  # the first B rows of those
        self._own: dict[int, Tensor] = {}  # keys and values [2, rows, Hk, added, d]
        self._shared: dict[int, Tensor] = {}  # keys and values [2, prompts, Hk, longest, d]
        self._tried: dict[int, _Tried] = {}

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def used(self) -> Room:
        longest = max((prompt.length for prompt in self._numbers), default=0)
        return Room(len(self), max(self._added, default=0), len(self._numbers), longest)

    def reserve(self, room: Room) -> None:
        """Give the cache this size, or what its rows use if that is more. It is replaced a layer at a time."""
        config, dtype, used = self.model.config, self.model.compute_dtype, self.used
        self.room, self._recurrent = (room := room.widened(used)), {}
        if not self.origins:
            self._memory, self._own, self._shared = {}, {}, {}

        def resized(old: Tensor | None, shape: tuple[int, ...], kept: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            if old is not None and old.shape == shape:
                return old
            new = torch.zeros(shape, dtype=dtype, device=self.model.device)  # masked places must still be finite
            if old is not None:
                part = tuple(map(slice, kept))
                new[part] = old[part]
            return new

        heads, width = config.num_key_value_heads, config.head_dim
        state = (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
        tail = (config.linear_conv_kernel_dim - 1, 2 * config.linear_num_key_heads * state[1] + state[0] * state[2])
        for layer in range(config.num_hidden_layers):
            if config.attends(layer):
                for store, at in [(self._own, 0), *[(self._shared, 2)] * self.copies_prompts]:
                    shape, kept = (2, room[at], heads, room[at + 1], width), (2, used[at], heads, used[at + 1])
                    store[layer] = resized(store.get(layer), shape, kept, dtype)
            else:
                tails, states = self._memory.get(layer, [None, None])
                self._memory[layer] = [
                    resized(tails, (room.rows, *tail), (used.rows,), self._tail_dtype),
                    resized(states, (room.rows, *state), (used.rows,), torch.float32),
                ]
        self._rows_changed()

    @torch.no_grad()
    def join(self, states: Sequence[State]) -> None:
        prompts = {
            state: replace(state, recurrent={}, attended=() if self.copies_prompts else state.attended)
            for state in dict.fromkeys(states)
        }
        rows = slice(len(self), len(self) + len(states))
        needed = Room(rows.stop, 0, len(self._numbers) + len(prompts), max(state.length for state in prompts))
        if not self.room.holds(needed):
            self.reserve(self.room.widened(needed))
        for layer, memory in self._memory.items():
            for side, store in enumerate(memory):
                torch.stack([state.recurrent[layer][side] for state in states], out=store[rows])
        for state, prompt in prompts.items():
            number = self._numbers[prompt] = len(self._numbers)
            for layer, shared in self._shared.items():
                start = 0
                for keys, values in (run[layer] for run in state.attended):
                    into, start = shared[:, number, :, start : start + len(keys)].transpose(1, 2), start + len(keys)
                    into[0], into[1] = keys, values
        self.logits = torch.cat([*([self.logits] if self.origins else []), *(state.logits[None] for state in states)])
        self.origins += [prompts[state] for state in states]
        self._added += [0] * len(states)
        self._rows_changed()

    @torch.no_grad()
    def keep(self, rows: Sequence[int]) -> None:
        """Retire every other row, and put these in this order. Only those whose place changes are copied."""
        self.logits = self.logits[list(rows)]
        self.origins, self._added = [self.origins[row] for row in rows], [self._added[row] for row in rows]
        if moved := [(new, old) for new, old in enumerate(rows) if new != old]:
            new, old = torch.tensor(moved, device=self.model.device).unbind(1)
            written = max(self._added[place] for place, _ in moved)
            for store in (each for memory in self._memory.values() for each in memory):
                store[new] = store[old]
            for own in self._own.values():
                own[:, new, :, :written] = own[:, old, :, :written]
        prompts = list(self._numbers)
        order = closing_gaps(sorted({self._numbers[origin] for origin in self.origins}))
        for gap, last in ((gap, last) for gap, last in enumerate(order) if gap != last):
            for shared in self._shared.values():
                for side in shared:
                    side[gap, :, : prompts[last].length] = side[last, :, : prompts[last].length]
        self._numbers = {prompts[old]: new for new, old in enumerate(order)}
        self._rows_changed()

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
        cached = dict(self._recurrent)
        self._recur_after(counts, self._trial_logits.shape[1])
        for layer, memory in cached.items():
            for store, advanced in zip(memory, self._recurrent[layer], strict=True):
                store.copy_(advanced)
        self._recurrent = cached
        self.logits = self._trial_logits[range(len(self)), [count - 1 for count in counts]]
        self._added = [added + count for added, count in zip(self._added, counts, strict=True)]

    @torch.no_grad()
    def _read(self, tokens: Tensor) -> Tensor:
        self._make_room(tokens.shape[1])
        return self._forward(tokens)

    def _make_room(self, length: int) -> None:
        self._longest = max(self._added) + length
        if self.room.added < self._longest:
            self.reserve(self.room._replace(added=self._longest + max(_GROWTH, self._longest // 2)))

    def _forward(self, tokens: Tensor) -> Tensor:
        """[B, n] -> [B n, V]. Only if n is 1 do the recurrent states and the rows' places advance.

        Such a step reads nothing from the host and changes the cache in place. Until a row joins or leaves, or the
        longest enters another window, every step runs the same kernels, so a CUDA graph could replay it.
        """
        if not tokens.is_cpu:
            self._longest = min(self.room.added, self._longest + -self._longest % _WINDOW)
        length, self._segments = tokens.shape[1], _side_by_side(*tokens.shape)
        self._place = self._next + torch.arange(length, device=tokens.device)
        self._unwritten = torch.arange(self._longest, device=tokens.device) > self._place[:, None, None, :, None]
        self.positions = (self._start + self._place).flatten()
        if length == 1:
            self._next += 1
        return self.model(tokens.flatten(), self)

    def _recur_after(self, counts: Sequence[int], length: int) -> None:
        """Advance the recurrent states by this much of a trial."""
        kept = torch.tensor(counts, device=self.model.device)
        self._next += kept[:, None]
        real = (torch.arange(length, device=kept.device) < kept[:, None]).view(-1, 1)
        for layer, (window, (q, k, v, g, beta), finals) in self._tried.items():
            tails, states = self._recurrent[layer]
            if min(counts) < length:  # a token with g = beta = 0 leaves the state as it is
                finals = delta_rule(q, k, v, g * real, beta * real, self._segments, states, range(len(self)))[1]
            tail_rows = kept[:, None] + torch.arange(tails.shape[1], device=kept.device)
            self._recurrent[layer] = [window[self._row, tail_rows], finals]
        self._tried = {}

    def _rows_changed(self) -> None:
        self._recurrent = {layer: [store[: len(self)] for store in memory] for layer, memory in self._memory.items()}
        self._arrange()

    def _arrange(self) -> None:
        """Group rows by prompt, so that rows with the same prompt share its keys and values."""
        device = self.model.device
        if not self.origins:
            return
        lengths = [prompt.length for prompt in self._numbers]
        padding = torch.arange(max(lengths), device=device) >= torch.tensor(lengths, device=device)[:, None]
        self._padding = padding[:, None, None]
        taken: Counter[State] = Counter()
        seats = []
        for origin in self.origins:
            seats.append(taken[origin])
            taken[origin] += 1
        self._seats = max(taken.values())
        self._prompt = torch.tensor([self._numbers[origin] for origin in self.origins], device=device)
        self._seat = torch.tensor(seats, device=device)
        self._start = torch.tensor([[origin.length] for origin in self.origins], device=device)
        self._next = torch.tensor(self._added, device=device)[:, None]
        self._row = torch.arange(len(self), device=device)[:, None]

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        memory = self._recurrent[layer]
        if len(qkv) == len(self):
            convolved, tails = causal_conv_step(qkv, taps, memory[0])
            memory[0].copy_(tails)
            return delta_rule_step(*heads.split(convolved), g, beta, memory[1])
        inputs = (*heads.split(causal_conv(qkv, taps, self._segments, memory[0])), g, beta)
        output, finals = delta_rule(*inputs, self._segments, memory[1], range(len(self)))
        self._tried[layer] = _Tried(torch.cat([memory[0], qkv.unflatten(0, (len(self), -1))], dim=1), inputs, finals)
        return output

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own, rows, (_, key_heads, width) = self._own[layer], self._place.shape, k.shape
        own[:, self._row, :, self._place] = torch.stack([k, v], dim=1).unflatten(0, rows)
        own_keys, own_values = own[:, : len(self), :, : self._longest]
        keys, values = self._shared[layer][:, : len(self._numbers), :, : self._padding.shape[-1]]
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
        seated = x.new_zeros(len(self._numbers), x.shape[1], self._seats, *x.shape[2:])
        seated[self._prompt, :, self._seat] = x
        return seated.flatten(2, 3)

    def _to_rows(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self._seats, -1))[self._prompt, :, self._seat]
