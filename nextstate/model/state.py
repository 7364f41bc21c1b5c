"""What the model remembers of a sequence, and how it reads more.

A `State` never changes, so forking it, taking a snapshot and restoring one are all just keeping the reference.
A recurrent state cannot be cut back, and history drops reasoning: so an episode keeps the state from before a
prediction, and extends that one with the observation. A long state shares its older keys and values with the one
that it extends, so the states of an episode's turns hold its history once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.attention import forest_attention
from nextstate.kernels.convolution import causal_conv, final_tails
from nextstate.kernels.delta_rule import delta_rule
from nextstate.kernels.segments import Indices, Segments
from nextstate.model.forest import DeltaHeads, Forest
from nextstate.model.hybrid import HybridModel

Attended = dict[int, tuple[Tensor, Tensor]]
"""By layer: the keys and values of a run of tokens, [length, Hk, d] each."""
_SHARED_RUN = 1024  # a shorter run is copied when it is extended, so that a state has few runs


@dataclass(frozen=True, eq=False)
class State:
    tokens: Indices
    """All that was read."""
    recurrent: dict[int, tuple[Tensor, Tensor]]
    """By layer: the convolution's tail [K-1, C] and the delta rule's state [Hv, dk, dv]."""
    attended: tuple[Attended, ...]
    """The runs that make up the sequence, in order."""
    logits: Tensor
    """[V] For the next token."""

    @property
    def length(self) -> int:
        return len(self.tokens)

    def lasting(self) -> tuple[Attended, ...]:
        """The runs that a longer state shares with this one: all, unless the last is short."""
        return self.attended if _length(self.attended[-1]) >= _SHARED_RUN else self.attended[:-1]

    def precedes(self, tokens: Indices) -> bool:
        """Whether `tokens` start with what was read, and go on."""
        return self.length < len(tokens) and np.array_equal(self.tokens, tokens[: self.length])


def _length(run: Attended) -> int:
    return next((len(keys) for keys, _ in run.values()), 0)


@torch.no_grad()
def extend(model: HybridModel, states: Sequence[State | None], sequences: Sequence[Sequence[int]]) -> list[State]:
    """Read each sequence after its state (None: from the start), in one pass. Equal requests get the same object."""
    forest = Forest([np.asarray(tokens, dtype=np.int64) for tokens in sequences], [id(state) for state in states])
    pasts = [states[member] for member in forest.root_members]
    segments = Segments(
        forest.segments.lengths, forest.segments.parents, [past.length if past else 0 for past in pasts]
    )
    ends = sorted(set(forest.ends))
    mixer = _Prefill(segments, pasts, ends, model.device)
    last = [segments.last(end) for end in ends]
    logits = model(torch.as_tensor(forest.tokens, device=model.device), mixer, torch.tensor(last, device=model.device))
    members = {end: member for member, end in enumerate(forest.ends)}
    new = {}
    for end, recurrent, attended, row_logits in zip(ends, mixer.recurrent, mixer.attended, logits, strict=True):
        past, read = states[members[end]], forest.tokens[forest.rows(members[end])]
        tokens, runs = (np.append(past.tokens, read), past.lasting()) if past else (read, ())
        new[end] = State(tokens, recurrent, (*runs, attended), row_logits.clone())
    return [new[end] for end in forest.ends]


@torch.no_grad()
def logprobs_after(model: HybridModel, state: State, tokens: Sequence[int]) -> Tensor:
    """The log-prob of each of `tokens`, read after `state`."""
    read = torch.tensor(tokens, device=model.device)
    mixer = _Prefill(Segments([len(read)], [-1], [state.length]), [state], [0], model.device)
    later = model(read, mixer, labels=read.roll(-1)).logprobs[:-1]
    return torch.cat([state.logits.log_softmax(-1)[read[:1]], later])


class _Prefill:
    """Mixes a forest whose roots continue `pasts`, and keeps what each segment in `ends` leaves."""

    def __init__(self, segments: Segments, pasts: list[State | None], ends: list[int], device: torch.device):
        self.segments, self.pasts, self.ends = segments, pasts, ends
        self.positions = torch.as_tensor(segments.positions, device=device)
        self.recurrent: list[dict[int, tuple[Tensor, Tensor]]] = [{} for _ in ends]
        self.attended: list[Attended] = [{} for _ in ends]
        bounds = list(accumulate(segments.past, initial=segments.tokens))
        self.key_rows = []
        for end in ends:
            tree = segments.trees[end]
            shared = sum(map(_length, state.lasting())) if (state := pasts[tree]) else 0
            past = np.arange(bounds[tree] + shared, bounds[tree + 1])
            self.key_rows.append(torch.as_tensor(np.append(past, segments.indices(segments.paths[end])), device=device))

    def recur(self, layer: int, heads: DeltaHeads, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        tails = initial = None
        if known := next(filter(None, self.pasts), None):
            blank = tuple(map(torch.zeros_like, known.recurrent[layer]))
            memories = [past.recurrent[layer] if past else blank for past in self.pasts]
            tails, initial = map(torch.stack, zip(*memories, strict=True))
        q, k, v = heads.split(causal_conv(qkv, taps, self.segments, tails))
        output, finals = delta_rule(q, k, v, g, beta, self.segments, initial, self.ends)
        tails = final_tails(qkv, taps.shape[1], self.segments, tails, self.ends)
        for recurrent, tail, final in zip(self.recurrent, tails, finals, strict=True):
            recurrent[layer] = tail.clone(), final.clone()  # a view would keep the whole batch alive
        return output

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        runs = (run[layer] for past in self.pasts if past for run in past.attended)
        k, v = map(torch.cat, zip((k, v), *runs, strict=True))
        for attended, rows in zip(self.attended, self.key_rows, strict=True):
            attended[layer] = k.index_select(0, rows), v.index_select(0, rows)
        return forest_attention(q, k, v, self.segments)
