"""Speculative decoding by prompt lookup, which pays because an observation often repeats most of an earlier one.

The sampler reads a draft in one pass, draws at each position as it would have anyway, and keeps the draft for as long
as it agrees with the draws. So a draft changes the time that a sample takes, and never the sample.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from nextstate.kernels.segments import Indices

LONGEST = 64
"""Tokens in a draft. Past this, a pass costs nearly in proportion to its tokens, and a miss wastes more."""
MOST_ROWS = 16
"""A larger batch already shares the cost of a pass between many tokens."""
_SHORTEST_MATCH = 4
_WIDTH = array("q").itemsize


class Drafter:
    def __init__(self, before: Indices):
        """`before` is all that precedes the completion."""
        self._text = bytearray(before.astype(np.int64).tobytes())
        self._start, self._copying_until = len(self._text), 0

    def draft(self, completion: Sequence[int]) -> list[int]:
        """What followed the longest earlier occurrence of the last tokens. A longer match earns a longer draft."""
        text = self._text
        text += array("q", completion[(len(text) - self._start) // _WIDTH :]).tobytes()
        size = _SHORTEST_MATCH // 2 if len(completion) < self._copying_until else _SHORTEST_MATCH
        end, matched, follows = len(text) - _WIDTH, 0, 0
        while size <= LONGEST and (found := text.rfind(text[-size * _WIDTH :], 0, end)) >= 0 and found % _WIDTH == 0:
            matched, follows = size, found + size * _WIDTH
            size, end = 2 * size, follows
        if 2 * matched >= LONGEST:  # a miss will probably be a small edit, so less evidence will do to go on after it
            self._copying_until = len(completion) + 2 * LONGEST
        return array("q", text[follows : follows + min(2 * matched, LONGEST) * _WIDTH]).tolist()


def common_length(drafts: Sequence[Sequence[int]]) -> int:
    """The draft length for a pass, in which all rows read equally many tokens: the median of their drafts' lengths."""
    return sorted(map(len, drafts))[(len(drafts) - 1) // 2]
