"""One request to a sampler, its completion so far, and how its next tokens are drawn from the logits."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nextstate.model import drafting
from nextstate.model.guide import Follower, Guide
from nextstate.model.state import State

LOOP_TOKENS = 256


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0
    """Each request draws its own random numbers, so its result does not depend on the batch."""
    state: State | None = None
    """What came before `prompt`."""
    cue: int | None = None
    """How many of the prompt's last tokens a later prompt will not repeat. Given, the request uses the cache."""
    scored: bool = False
    """Keep the log-prob of each drawn token."""
    stop_loops: bool = False
    """Give up once the completion only repeats itself, as greedy text can until the token limit."""
    guide: Guide | None = None


@dataclass(eq=False)
class Completion:
    index: int
    request: Request
    tokens: list[int] = field(default_factory=list)
    """They end with a stop token, unless the limit came first."""
    logprobs: list[float] = field(default_factory=list)
    """Of the tokens, at temperature 1, if the request is `scored`."""
    finished: bool = False
    """Set it to give up on the request."""
    snapshot: State | None = None
    """The state before the request's cue."""
    cached: int = 0
    """The prompt's tokens that the cache saved reading."""
    shared: int = 0
    """The prompt's tokens that it shares with another cached prompt."""

    def __post_init__(self) -> None:
        self._random, self._chances = random.Random(self.request.seed), list[float]()
        self._follower = self.request.guide and Follower(self.request.guide)

    def chance(self, ahead: int) -> float:
        """The random number of the next token, or of one further ahead. Asking again gives the same."""
        while len(self._chances) <= len(self.tokens) + ahead:
            self._chances.append(self._random.random())
        return self._chances[len(self.tokens) + ahead]

    def favoured(self, count: int) -> list[list[int]]:
        """For each of the next places, the tokens that get the guide's bonus."""
        return self._follower.favoured(self.tokens, count) if self._follower else []

    def draft(self) -> list[int]:
        """Tokens that it will probably draw next. With a guide they are the guide's, where `draw` adds the bonus."""
        if self._follower and not self._follower.has_ended(self.tokens):
            tokens = self._follower.ahead(self.tokens, drafting.LONGEST)
        else:
            tokens = self._drafter.draft(self.tokens)
        return tokens[: self.request.max_new_tokens - len(self.tokens)]

    @cached_property
    def _drafter(self) -> drafting.Drafter:
        state, prompt = self.request.state, np.asarray(self.request.prompt)
        return drafting.Drafter(np.append(state.tokens, prompt) if state else prompt)

    def take(self, token: int, logprob: float, stop_tokens: Collection[int]) -> bool:
        """Add a token, unless already finished. Returns whether this one finished it."""
        if self.finished:
            return False
        self.tokens.append(token)
        if self.request.scored:
            self.logprobs.append(logprob)
        self.finished = token in stop_tokens or len(self.tokens) >= self.request.max_new_tokens or self._loops()
        return self.finished

    def _loops(self) -> bool:
        """Whether the last `LOOP_TOKENS` are one stretch repeated four times or more, and no copy of the prompt."""
        if not self.request.stop_loops or len(self.tokens) < LOOP_TOKENS or len(self.tokens) % 32:
            return False
        tail = self.tokens[-LOOP_TOKENS:]
        if not any(tail[period:] == tail[:-period] for period in range(1, LOOP_TOKENS // 4 + 1)):
            return False
        state, prompt = self.request.state, np.asarray(self.request.prompt)
        return np.array(tail).tobytes() not in np.append(state.tokens if state else prompt[:0], prompt).tobytes()


def draw(logits: Tensor, rows: Sequence[Completion]) -> Tensor:
    """[B n, V] -> [B n], each row's next n tokens, by inverting cumulative distributions at its own random numbers."""
    if any(row.request.guide for row in rows):
        logits = _with_bonuses(logits, rows)
    # numpy's argmax is vectorised, and torch's is not.
    best = torch.from_numpy(logits.detach().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    if not any(row.request.temperature for row in rows):
        return best
    ahead = range(len(logits) // len(rows))
    settings = [(row.request.temperature, row.request.top_p, 1 - row.chance(each)) for row in rows for each in ahead]
    temperature, top_p, chance = torch.tensor(settings, device=logits.device).split(1, dim=1)
    probabilities = (logits / temperature.clamp(min=1e-6)).softmax(-1)
    if any(row.request.top_p < 1 for row in rows):
        ranked, order = probabilities.sort(descending=True)
        outside = (ranked.cumsum(-1) - ranked >= top_p) & (top_p < 1)
        probabilities = probabilities.scatter(1, order, ranked.masked_fill(outside, 0))
    cumulative = probabilities.cumsum(-1)
    drawn = torch.searchsorted(cumulative, chance * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
    return torch.where(temperature[:, 0] > 0, drawn[:, 0], best)


def _with_bonuses(logits: Tensor, rows: Sequence[Completion]) -> Tensor:
    count, logits = len(logits) // len(rows), logits.clone()
    for place, row in enumerate(rows):
        if guide := row.request.guide:
            favoured = [(at, token) for at, tokens in enumerate(row.favoured(count), place * count) for token in tokens]
            logits[[at for at, _ in favoured], [token for _, token in favoured]] += guide.bonus
    return logits


def logprobs_of(logits: Tensor, tokens: Tensor, rows: Sequence[Completion]) -> list[float]:
    """[N, V], [N] -> the tokens' log-probs. Zeros if no row keeps them, since they cost a pass over the logits."""
    if not any(row.request.scored for row in rows):
        return [0.0] * len(tokens)
    return (-cross_entropy(logits.float(), tokens, reduction="none")).tolist()
