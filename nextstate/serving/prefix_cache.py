"""The model's states after recent prompts, so that a conversation's next request costs only its new tokens.

A recurrent state cannot be cut back, so an entry serves only the prompts that contain all of it. That leaves a
system prompt that many conversations share, which gets an entry of its own when two are seen to part after it.
"""

from nextstate.kernels.segments import Indices
from nextstate.model.forest import common_prefix
from nextstate.model.state import State

_MAX_ENTRIES = 512  # a search reads them all


class PrefixCache:
    def __init__(self, max_bytes: int):
        self.max_bytes, self.bytes = max_bytes, 0
        self._sizes: dict[State, int] = {}  # the least recently used first

    def find(self, tokens: Indices) -> tuple[State | None, int]:
        """The longest state that `tokens` begin with, and the most tokens that they share with any state."""
        shared = {state: common_prefix(state.tokens, tokens) for state in self._sizes}
        whole = [state for state, length in shared.items() if length == state.length]
        if best := max(whole, key=shared.__getitem__, default=None):
            self._sizes[best] = self._sizes.pop(best)
        return best, max(shared.values(), default=0)

    def add(self, state: State) -> None:
        known, size = self.find(state.tokens)[0], _bytes(state)
        if size > self.max_bytes or (known and known.length == state.length):
            return
        self._sizes[state] = size
        self.bytes += size
        while self.bytes > self.max_bytes or len(self._sizes) > _MAX_ENTRIES:
            self.bytes -= self._sizes.pop(next(iter(self._sizes)))


def _bytes(state: State) -> int:
    """Of all the memory that it keeps alive: a view counts as the whole of its storage."""
    pairs = [*state.recurrent.values(), *state.attended.values()]
    storages = [tensor.untyped_storage() for tensor in (state.logits, *(each for pair in pairs for each in pair))]
    return state.tokens.nbytes + sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
