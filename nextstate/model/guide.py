"""Decoding that edits a given answer: the guide's next token gets a bonus, so the model leaves it only when it is sure.

Greedy text from a small model wanders and loops wherever the truth cannot be known. Kept to the answer that the logs
suggest, it changes what it knows better, such as an id from the action, and then takes the guide up again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

FORCING = 1000.0
"""A bonus that no model overrules."""
_REJOIN = 2
"""How many tokens in a row must match the guide before a completion is on it again."""


@dataclass(frozen=True)
class Guide:
    tokens: Sequence[int]
    """A whole completion with its stop token, or the start of one."""
    bonus: float
    """Added to the logit of the next of them."""
    then: Sequence[int] = ()
    """The tokens that may follow such a start. All of them get the bonus there."""


class Follower:
    """Where one completion is in its guide. It never goes back, so it cannot follow the guide in a loop."""

    def __init__(self, guide: Guide):
        self._guide, self._then, self._read = list(guide.tokens), list(guide.then), 0
        self._place, self._is_on = 0, True

    def ahead(self, completion: Sequence[int], count: int) -> list[int]:
        """Up to `count` tokens that the guide goes on with, or none while the completion is away from it."""
        for end in range(self._read + 1, len(completion) + 1):
            if self._is_on and self._guide[self._place : self._place + 1] == [completion[end - 1]]:
                self._place += 1
            else:
                self._rejoin(list(completion[max(0, end - _REJOIN) : end]))
        self._read = len(completion)
        return self._guide[self._place : self._place + count] if self._is_on else []

    def favoured(self, completion: Sequence[int], count: int) -> list[list[int]]:
        """For up to `count` places ahead, the tokens that get the bonus if the guide is followed that far."""
        tokens = [[token] for token in self.ahead(completion, count)]
        return [*tokens, self._then][:count] if self._is_on else []

    def has_ended(self, completion: Sequence[int]) -> bool:
        return not self.ahead(completion, 1) and self._place == len(self._guide)

    def _rejoin(self, last: list[int]) -> None:
        ends = range(max(self._place + 1, _REJOIN), len(self._guide) + 1)
        found = next((end for end in ends if self._guide[end - _REJOIN : end] == last), None)
        self._place, self._is_on = found or self._place, found is not None
