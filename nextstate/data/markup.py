"""The tags around reasoning and observations, and the escaping that keeps users' text from being read as markup.

Chat templates trim messages and split them at `</think>`, and tokenizers turn `<|im_end|>` into a control token.
So every observation stands in tags, and a reserved string in users' text gains a backslash after its first
character: `<think>` becomes `<\\think>`, and `<\\think>` becomes `<\\\\think>`. Reading a prediction undoes it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
OBSERVATION, END_OBSERVATION = "<predicted_observation>", "</predicted_observation>"

# Reserved for every model, because the tokenizer behind a remote server is unknown.
_ALWAYS_RESERVED = r"(?<=<)\\*(?:/?(?:think|predicted_observation|tool_call|tool_response)|\|\w{1,40}\|)>"


@dataclass(frozen=True)
class Prediction:
    """What a model wrote for one turn."""

    observation: str | None
    """None unless the answer held exactly one tagged block, outside its reasoning."""
    reasoning: str = ""
    raw: str = ""


class Markup:
    def __init__(self, reserved: Iterable[str] = ()):
        """`reserved` adds a tokenizer's own control strings."""
        always = re.compile(_ALWAYS_RESERVED)
        others = sorted(word for word in set(reserved) if len(word) > 1 and not always.fullmatch(word, 1))
        patterns = [_ALWAYS_RESERVED, *(rf"(?<={re.escape(word[0])})\\*{re.escape(word[1:])}" for word in others)]
        # Each match is a reserved string's first character alone, so that reserved strings may overlap.
        first = re.escape("".join({"<", *(word[0] for word in others)}))
        self._plain = re.compile(rf"[{first}](?={'|'.join(patterns)})")
        self._escaped = re.compile(rf"({self._plain.pattern})\\")

    def escape(self, text: str) -> str:
        return self._plain.sub(r"\g<0>\\", text) if self._plain.search(text) else text  # `sub` is slow to start

    def unescape(self, text: str) -> str:
        return self._escaped.sub(r"\1", text)

    def wrap(self, observation: str) -> str:
        return OBSERVATION + self.escape(observation) + END_OBSERVATION

    def extract(self, raw: str, thinking: bool = False) -> Prediction:
        """Read a model's output strictly. `thinking` says that the prompt had already opened `<think>`."""
        reasoning, closed, answer = raw.partition(END_THINK)
        if not closed and not thinking and THINK not in raw:
            reasoning, answer = "", raw
        reasoning = self.unescape(reasoning.strip().removeprefix(THINK).strip())
        _, _, rest = answer.partition(OBSERVATION)
        inside, ended, _ = rest.partition(END_OBSERVATION)
        single = answer.count(OBSERVATION) == answer.count(END_OBSERVATION) == 1 and END_THINK not in answer
        return Prediction(self.unescape(inside) if ended and single else None, reasoning, raw)
