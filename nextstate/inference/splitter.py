"""Splits a streamed reply into reasoning and content. The result does not depend on where the pieces are cut."""

from collections.abc import Sequence

from nextstate.data.markup import END_THINK, THINK
from nextstate.inference.generator import Delta


class Splitter:
    def __init__(self, thinking: bool, stops: Sequence[str] = ()):
        """`thinking` says that the prompt has opened `<think>`. `stops` end the content, never the reasoning."""
        self._thinking, self._stops = thinking, stops
        self._held = ""
        self._opening = True  # the text may yet turn out to begin with `<think>`
        self._after_tag = False  # so white space is dropped
        self.stopped = False

    def add(self, text: str, last: bool = False) -> Delta:
        self._held += text
        if self._opening:
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._held, self._thinking = start.removeprefix(THINK), True
            elif THINK.startswith(start) and not last:
                return Delta()
            self._opening, self._after_tag = False, self._thinking
        reasoning = self._reasoning(last) if self._thinking else ""
        return Delta(reasoning, "" if self._thinking or self.stopped else self._content(last))

    def _reasoning(self, last: bool) -> str:
        self._skip_space()
        reasoning, closed, rest = self._held.partition(END_THINK)
        if closed:
            self._held, self._thinking, self._after_tag = rest, False, True
            return reasoning.rstrip()
        return self._take(len(self._held[: self._settled([END_THINK], last)].rstrip()))

    def _content(self, last: bool) -> str:
        self._skip_space()
        if found := [(self._held.index(stop), stop) for stop in self._stops if stop in self._held]:
            self.stopped = True
            return self._take(min(found, key=lambda each: (each[0] + len(each[1]), each[0]))[0])
        return self._take(self._settled(self._stops, last))

    def _skip_space(self) -> None:
        if self._after_tag:
            self._held = self._held.lstrip()
            self._after_tag = not self._held

    def _settled(self, words: Sequence[str], last: bool) -> int:
        """How much of the held text cannot be the beginning of one of `words`."""
        held = self._held
        starts = range(max(0, len(held) - max(map(len, words), default=0)), 0 if last else len(held))
        return next((start for start in starts if any(word.startswith(held[start:]) for word in words)), len(held))

    def _take(self, size: int) -> str:
        taken, self._held = self._held[:size], self._held[size:]
        return taken
