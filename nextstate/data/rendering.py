"""Messages as tokens, for training and sampling alike.

Applying a chat template to every prefix of a trajectory takes time quadratic in its turns. So the template is
applied once, to placeholders, which shows what it puts between messages; a trajectory is then tokenised piece by
piece. A check at start-up holds the pieces to the template's own result.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import jinja2

from nextstate.data.markup import END_THINK, OBSERVATION, THINK, Markup, Prediction
from nextstate.data.messages import LOGGED, Message, Messages, Template
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.errors import UserError
from nextstate.progress import notice

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_PLACEHOLDER = "NEXTSTATEPLACEHOLDER"
_REMEMBERED_CHARACTERS = 4_000_000
_NO_THINKING = (
    "{% set plain_reply = add_generation_prompt and not enable_thinking %}"
    "{% set add_generation_prompt = add_generation_prompt and not plain_reply %}"
)
_PLAIN_REPLY = "{% if plain_reply %}"
_PROBE = Trajectory(
    id="probe", domain="terminal", turns=[Turn(action=action, observation=" a\n") for action in ("ls", "[{", "1", "é")]
)


@dataclass(frozen=True, slots=True)
class History:
    """A whole trajectory without reasoning: a CPT document, and the trunk of every prompt."""

    tokens: list[int]
    asked: list[int]
    """For each turn, where its action ends."""
    answers: list[tuple[int, int]]
    """For each turn, the span of its tagged observation and the token that ends the message."""


class Renderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast", template: Template = "full", empty_think: bool = False):
        """`empty_think` opens a reply without reasoning as the chat template does with `enable_thinking=False`."""
        self.tokenizer, self.empty_think = tokenizer, empty_think
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self.markup = Markup(word for word, special in added.items() if special or re.fullmatch(r"<\S+>", word))
        self.messages = Messages(template, self.markup)
        self._control = re.compile("|".join(re.escape(word) for word, special in added.items() if special) or "(?!)")
        self._pieces: dict[tuple[str, ...], list[int]] = {}
        self._remembered = 0

        roles = ("system", "user", "assistant", "user")
        glue = self._apply([{"role": role, "content": _PLACEHOLDER} for role in roles]).split(_PLACEHOLDER)
        if len(glue) != len(roles) + 1:
            raise UserError("the chat template drops or repeats messages; give the tokenizer another template")
        self._before_system, self._before_first, before_answer, after_answer, before_reply = glue
        # A tokenizer first cuts its text at control tokens, so cutting at one of those changes no token.
        firm = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special and not (token.lstrip or token.single_word or token.normalized)
        ]
        self._boundary = max((word for word in firm if word in self._before_first), key=len, default="")
        ends = [word for word in added if after_answer.lstrip().startswith(word)]
        if not ends:
            raise UserError("the chat template ends a reply with no special token, so sampling could not stop")
        end = max(ends, key=len)
        gap, _, self._before_next = after_answer.partition(end)
        self._end = gap + end
        self.stop_tokens = frozenset(
            self.encode(word)[0] for word in (end, tokenizer.eos_token, "<|endoftext|>") if word in added
        )

        opened = re.search(rf"{THINK}(\s*)$", before_reply)
        self._opens_think = opened is not None
        self._space = opened[1] if opened else "\n"
        self.cues = {False: self.encode(before_answer), True: self.encode(before_reply)}
        """How a reply opens in history, and in a prompt that asks for reasoning."""
        self._check()

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def line_ends(self) -> list[int]:
        """The tokens that start with a line break."""
        texts = self.tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(self.tokenizer))])
        return [token for token, text in enumerate(texts) if text.startswith("\n")]

    @cached_property
    def closed_think(self) -> list[int] | None:
        """The cue of `enable_thinking=False`, if it is an empty `<think></think>` block, as in Qwen's templates."""
        messages = [{"role": "user", "content": _PLACEHOLDER}]
        cue = self._apply(messages, enable_thinking=False, chat_template=self._own_template).partition(_PLACEHOLDER)[2]
        return self.encode(cue) if END_THINK in cue and END_THINK not in self.decode(self.cues[True]) else None

    @property
    def _own_template(self) -> str:
        """The tokenizer's chat template, without what `exported_template` may have added."""
        template = self.tokenizer.get_chat_template()
        patched = template.startswith(_NO_THINKING)
        return template.removeprefix(_NO_THINKING).rpartition(_PLAIN_REPLY)[0] if patched else template

    def using(self, template: Template, empty_think: bool | None = None) -> Self:
        """The same, under another system prompt, and perhaps with the other cue for a reply without reasoning."""
        other = copy(self)
        other.messages = Messages(template, self.markup)
        other.empty_think = self.empty_think if empty_think is None else empty_think
        return other

    def exported_template(self, reasoning: bool) -> str:
        """The chat template for a model folder, with which any server opens a reply as the model was trained to.

        Without `reasoning` it leaves no `<think>` open, unless the caller passes `enable_thinking=True`.
        """
        template, cue = self._own_template, self.cue(reasoning)
        if cue == self.cues[True]:
            return template
        after_action = self._apply([{"role": "user", "content": _PLACEHOLDER}], reply=False).partition(_PLACEHOLDER)[2]
        opening = json.dumps(self.decode(cue).removeprefix(after_action))
        return _NO_THINKING + template.removesuffix("\n") + _PLAIN_REPLY + "{{ " + opening + " }}{% endif %}"

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)

    def history(self, trajectory: Trajectory) -> History:
        return self.histories([trajectory])[0]

    def texts(self, trajectory: Trajectory) -> list[str]:
        """The texts to tokenise: for each turn, all up to the end of its action, and its answer."""
        texts, before = [], self._before_system + self.messages.system(trajectory) + self._before_first
        for turn in trajectory.turns:
            texts += [before + self.messages.user(turn), self.messages.assistant(turn) + self._end]
            before = self._before_next
        return texts

    def histories(self, trajectories: Sequence[Trajectory]) -> list[History]:
        """Many trajectories in one call to the tokenizer. A text that repeats, as a system prompt does, goes once."""
        split = []
        for trajectory in trajectories:
            first, *rest = self.texts(trajectory) or [""]
            cut = max(0, first.rfind(self._boundary)) if self._boundary else 0
            split.append([first[:cut], first[cut:], *rest])
        distinct = list(dict.fromkeys(chain.from_iterable(split)))
        pieces, cue = dict(zip(distinct, self.encode_all(distinct), strict=True)), self.cues[False]
        histories = []
        for texts in split:
            tokens, asked, answers = [*pieces[texts[0]]], [], []
            for place in range(2, len(texts), 2):
                tokens += pieces[texts[place - 1]]
                asked.append(end := len(tokens))
                tokens += cue
                tokens += pieces[texts[place]]
                answers.append((end + len(cue), len(tokens)))
            histories.append(History(tokens, asked, answers))
        return histories

    def prompt(self, history: History, turn: int, reasoning: bool, logged: str = "") -> list[int]:
        """The tokens that ask for the observation of `turn`."""
        return history.tokens[: history.asked[turn]] + self.cue(reasoning, logged)

    def cue(self, reasoning: bool, logged: str = "") -> list[int]:
        """What follows an action in its own prompt but not in history: any `logged` turns, and the reply's opening."""
        opening = (self.empty_think and not reasoning and self.closed_think) or self.cues[reasoning]
        return (self.encode(self._inert(logged)) if logged else []) + opening

    def chat(self, messages: Sequence[Message], reasoning: bool) -> tuple[list[int], int]:
        """The tokens that ask for the next reply, and how many at their end are the cue that history will not repeat.

        A world model's conversation is tokenised turn by turn, as in training, and only its new turns cost any time.
        Any other goes through the chat template whole.
        """
        cue, texts = self.cue(reasoning), [message["content"] for message in messages]
        texts[-1], marker, logged = texts[-1].partition(LOGGED)
        roles = ["system", *["user", "assistant"] * (len(messages) // 2)][:-1]
        # Templates trim messages, and take the reasoning out of earlier replies.
        if [message["role"] for message in messages] == roles and all(
            text == text.strip() and END_THINK not in text for text in texts
        ):
            tokens = [*self._piece(self._before_system, texts[0], self._before_first, texts[1])]
            for reply, action in zip(texts[2::2], texts[3::2], strict=True):
                tokens += self.cues[False] + self._piece("", reply, self._end) + self._piece(self._before_next, action)
            cue = self.cue(reasoning, marker + logged)
            return tokens + cue, len(cue)
        text = self._apply([message | {"content": self._inert(message["content"])} for message in messages])
        if text.endswith(usual := self.decode(self.cues[True])):
            return self.encode(text.removesuffix(usual)) + cue, len(cue)
        return self.encode(text), 1

    def completion(self, observation: str, reasoning: str | None) -> list[int]:
        """What should follow a prompt with reasoning or, given None, one without."""
        if reasoning is None:
            return self.encode(self.markup.wrap(observation) + self._end)
        opening = "" if self._opens_think else THINK + self._space
        thought = opening + self.markup.escape(reasoning.strip()) + self._space + END_THINK + 2 * self._space
        return self.encode(thought + self.markup.wrap(observation) + self._end)

    def completion_start(self, text: str) -> list[int]:
        """The start of a completion without reasoning, whose observation starts with `text`."""
        return self.encode(OBSERVATION + self.markup.escape(text))

    def answer_start(self, completion: Sequence[int]) -> int:
        """The index of the first token after the reasoning, or 0 if there is none."""
        ends = range(len(completion) + 1)
        if END_THINK not in self.decode(completion):
            return 0
        return bisect_left(ends, True, key=lambda end: END_THINK in self.decode(completion[:end]))

    def read(self, completion: Sequence[int], reasoning: bool) -> Prediction:
        """The prediction in sampled tokens. One that was cut off before its stop token has no observation."""
        if not completion or completion[-1] not in self.stop_tokens:
            return Prediction(None, raw=self.decode(completion))
        return self.markup.extract(self.decode(completion[:-1]), thinking=reasoning and self._opens_think)

    def _inert(self, text: str) -> str:
        """Escape control tokens, so that text cannot end its own message. What is already escaped stays as it is."""
        return self._control.sub(lambda found: self.markup.escape(found[0]), text)

    def _piece(self, *parts: str) -> list[int]:
        """The tokens of the template's own text and of messages, which alternate. Recent pieces are remembered."""
        if (tokens := self._pieces.get(parts)) is None:
            text = "".join(self._inert(part) if place % 2 else part for place, part in enumerate(parts))
            self._remembered += len(text)
            if self._remembered > _REMEMBERED_CHARACTERS:
                self._pieces, self._remembered = {}, len(text)
            self._pieces[parts] = tokens = self.encode(text)
        return tokens

    def _apply(self, messages: list[dict[str, str]], reply: bool = True, **more: Any) -> str:
        try:
            options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": reply, "enable_thinking": True}
            return str(self.tokenizer.apply_chat_template(messages, **options | more))
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses these messages ({error})") from error

    def _check(self) -> None:
        last = len(_PROBE.turns) - 1
        whole = self.encode(self._apply(self.messages.prompt(_PROBE, last)))
        if self.prompt(self.history(_PROBE), last, reasoning=True) != whole:
            notice(
                "warning: this chat template cannot be tokenised turn by turn. Training and sampling in nextstate "
                "agree with each other, but a server that applies the template will see slightly different tokens."
            )
