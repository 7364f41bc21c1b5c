"""The model's states after earlier prompts, so that a prompt that continues one costs only its new tokens.

A recurrent state cannot be cut back, so a state serves only the prompts that contain all of its tokens. The cache
keeps the most recently used states within a budget. It also finds any state that someone else still holds, such as
an episode, so a busy server cannot evict the state of a running episode.
"""

import threading
from weakref import WeakValueDictionary

import numpy as np

from nextstate.kernels.segments import Indices
from nextstate.model.forest import common_prefix
from nextstate.model.state import State

_MAX_KEPT = 512  # a search reads every key


class PrefixCache:
    def __init__(self, max_bytes: int):
        self.max_bytes, self.bytes = max_bytes, 0
        self._alive: WeakValueDictionary[bytes, State] = WeakValueDictionary()
        self._kept: dict[State, int] = {}  # with their sizes, the least recently used first
        self._lock = threading.Lock()

    def find(self, tokens: Indices) -> tuple[State | None, int]:
        """The longest state that `tokens` begin with, and the most tokens that they share with any state."""
        key = _key(tokens)
        with self._lock:
            states = dict(self._alive.items())
            best = states.get(max(filter(key.startswith, states), key=len, default=b""))
            if best in self._kept:
                self._kept[best] = self._kept.pop(best)
        # In sorted order, the keys that share most with this one are its two neighbours.
        neighbours = max(filter(key.__ge__, states), default=b""), min(filter(key.__lt__, states), default=b"")
        return best, max((common_prefix(states[each].tokens, tokens) for each in neighbours if each), default=0)

    def add(self, state: State) -> State:
        """Return the state to hold: this one, or an equal one that is already here."""
        with self._lock:
            state = self._alive.setdefault(_key(state.tokens), state)
            if state not in self._kept and (size := _bytes(state)) <= self.max_bytes:
                self._kept[state] = size
                self.bytes += size
            while self.bytes > self.max_bytes or len(self._kept) > _MAX_KEPT:
                self.bytes -= self._kept.pop(next(iter(self._kept)))
            return state


def _key(tokens: Indices) -> bytes:
    return tokens.astype(np.int32).tobytes()


def _bytes(state: State) -> int:
    """All the memory that a state keeps alive: a view counts as its whole storage, and a shared run in full."""
    pairs = [*state.recurrent.values(), *(pair for run in state.attended for pair in run.values())]
    storages = [tensor.untyped_storage() for tensor in (state.logits, *(each for pair in pairs for each in pair))]
    return state.tokens.nbytes + sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
