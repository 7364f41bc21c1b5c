"""Sampling with continuous batching. Prompts are read as a forest, so a group's prompt is read once and forked."""

import math
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nextstate.model import drafting
from nextstate.model.cache_size import CPU_TOKENS, MAX_PREFILL, MAX_ROWS, CacheCosts, Room, free_bytes, usable
from nextstate.model.decoding import closing_gaps
from nextstate.model.forest import common_prefix
from nextstate.model.fused import decoding_batch
from nextstate.model.guide import Follower, Guide
from nextstate.model.hybrid import HybridModel
from nextstate.model.language_model import LanguageModel
from nextstate.model.prefix_cache import PrefixCache
from nextstate.model.state import State, extend

LOOP_TOKENS = 256
_PADDED_ROWS, _PADDED_TOKENS = 64, 32_768
_SHARED_PREFIX = 64  # a prefix that two prompts share is cached by itself if it saves this many tokens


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


class Batcher(ABC):
    """Takes requests at any time, and works on them a forward pass at a time."""

    def __init__(self) -> None:
        self._rows: list[Completion] = []
        self._waiting: deque[Completion] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._waiting)

    def add(self, request: Request, index: int = 0) -> Completion:
        """Queue a request. Its tokens arrive in the result as `tick` is called."""
        self._waiting.append(Completion(index, request))
        return self._waiting[-1]

    def go_on(self, request: Request, begun: Completion) -> Completion:
        """Queue a request that another sampler had begun. It keeps its tokens, and draws the same random numbers."""
        row = self.add(replace(request, prompt=[*request.prompt, *begun.tokens], cue=None) if begun.tokens else request)
        row.tokens, row.logprobs = begun.tokens, begun.logprobs
        return row

    def generate(self, requests: Iterable[Request], anyone: Callable[[bool], bool] = bool) -> Iterator[Completion]:
        """Yield completions as they finish.

        Every pass through a sharded model is a collective. Give it `anyone`, the logical or over all ranks.
        """
        for index, request in enumerate(requests):
            self.add(request, index)
        while anyone(self.busy):
            yield from self.tick()

    def _draw(self, logits: Tensor, stop_tokens: Collection[int]) -> tuple[Tensor, list[Completion]]:
        """Give every row its next token. Return the tokens, and the rows that they finished."""
        drawn = draw(logits, self._rows)
        each = zip(self._rows, drawn.tolist(), logprobs_of(logits, drawn, self._rows), strict=True)
        return drawn, [row for row, token, logprob in each if row.take(token, logprob, stop_tokens)]

    @abstractmethod
    def tick(self) -> list[Completion]:
        """Work for one forward pass, and return the completions that finished. A sharded model never skips it."""


class Sampler(Batcher):
    def __init__(
        self,
        model: HybridModel,
        stop_tokens: Collection[int],
        max_rows: int = MAX_ROWS,
        max_tokens: int | None = None,
        max_prefill: int = MAX_PREFILL,
        cache: PrefixCache | None = None,
        max_bytes: int | None = None,
    ):
        """Requests run together as far as `max_bytes` allows, which by default follows the device's free memory.

        Each is counted at its longest answer, so none can run out of memory later. One that does not fit runs alone.
        `max_tokens` also bounds the prompts held at once, with padding. `max_prefill` bounds the tokens read in one
        pass; a longer prompt takes several.
        """
        super().__init__()
        self.model, self.stop_tokens = model, stop_tokens
        on_cpu = model.device.type == "cpu"
        self.max_rows, self.max_tokens = max_rows, max_tokens or (CPU_TOKENS if on_cpu else math.inf)
        self.max_prefill, self.max_bytes = max_prefill, max_bytes
        self.reserves_answers = not on_cpu
        """Allocate each row's longest answer at once. On a CPU that would touch pages that most rows never use."""
        self._batch, self._cache = decoding_batch(model), cache or PrefixCache(0)
        self._costs = CacheCosts.of(model.config, model.compute_dtype)
        self._budget, self._prefill_tokens = 0, max_prefill
        self._blocked = False  # the first waiting request did not fit, and no row has left since
        self._gathered = not model.sharded
        self._latest: State | None = None  # held for the next turn, even if it is too large for the prefix cache

    def tick(self) -> list[Completion]:
        if not self._gathered:  # free memory is known only once a pass has gathered the weights
            extend(self.model, [None], [[0]])
            self._gathered = True
            return []
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if fitting := self._make_room():
            self._read_ahead() if self._is_long(self._waiting[0]) else self._prefill(self._admit(fitting))
            return []
        drawn, finished = self._draw(self._batch.logits, self.stop_tokens) if self._rows else (torch.empty(0), [])
        tokens = drawn.tolist()
        live = [place for place, row in enumerate(self._rows) if not row.finished]
        if len(live) < len(self._rows):
            self._batch.keep(live := closing_gaps(live))
            self._blocked = False
            self._rows, tokens = [self._rows[place] for place in live], [tokens[place] for place in live]
        if not self._rows:
            if self.model.sharded:
                extend(self.model, [None], [[0]])  # keeps step with the other ranks
        elif drafts := self._drafts():
            finished += self._verify(tokens, drafts)
        else:
            self._batch.step(torch.tensor(tokens, device=drawn.device))
        return finished

    def _drafts(self) -> list[list[int]]:
        """One for each row, cut to a common length, or none."""
        if len(self._rows) > drafting.MOST_ROWS:
            return []
        drafts = [row.draft() for row in self._rows]
        if (length := drafting.common_length(drafts)) > 0:
            room = self._batch.room
            spare = self._budget - self._costs.peak(room, 0) - len(drafts) * self._costs.state
            length = min(length, min(self.max_rows, spare // self._costs.query(room)) // len(drafts) - 1)
        return [draft[:length] for draft in drafts] if length > 0 else []

    def _verify(self, tokens: list[int], drafts: list[list[int]]) -> list[Completion]:
        """Read each row's token and its draft, and keep what it would have drawn. The next tick draws the miss."""
        length = max(map(len, drafts))
        read = [[token, *draft, *[0] * (length - len(draft))] for token, draft in zip(tokens, drafts, strict=True)]
        logits = self._batch.trial(torch.tensor(read, device=self.model.device))
        draws = draw(flat := logits[:, :-1].flatten(0, 1), self._rows)
        logprobs = np.reshape(logprobs_of(flat, draws, self._rows), (len(read), -1)).tolist()
        finished, counts = [], []
        for row, draft, drawn, own in zip(
            self._rows, drafts, draws.view(len(read), -1).tolist(), logprobs, strict=True
        ):
            agreed = draft[: common_prefix(np.array(draft), np.array(drawn))]
            counts.append(1 + len(agreed))
            finished += [row for pair in zip(agreed, own, strict=False) if row.take(*pair, self.stop_tokens)]
        self._batch.accept(counts)
        return finished

    def _is_long(self, row: Completion) -> bool:
        """Whether it takes several passes. A cue is read whole, since the state before it is to be kept."""
        request = self._resumed(row) if len(row.request.prompt) > self._prefill_tokens else row.request
        return len(request.prompt) > max(self._prefill_tokens, request.cue or 0)

    def _resumed(self, row: Completion) -> Request:
        """Move a waiting request on to the longest cached state that its prompt continues."""
        request = row.request
        if request.cue is not None:
            read = request.state.tokens if request.state else np.empty(0, np.int64)
            state, row.shared = self._cache.find(np.append(read, request.prompt[: -max(1, request.cue)]))
            if state and (saved := state.length - len(read)) > 0:
                row.request, row.cached = (
                    replace(request, state=state, prompt=request.prompt[saved:]),
                    row.cached + saved,
                )
        return row.request

    def _prefill(self, rows: list[Completion]) -> None:
        """Read the prompts in one pass, which also gives the states that the cache is to keep."""
        reads = [(row.request.state, row.request.prompt) for row in rows]
        snapshots = {}
        for row in rows:
            request, row.snapshot = row.request, row.request.state
            if request.cue is not None and (lasting := len(request.prompt) - request.cue) > 0:
                if _SHARED_PREFIX <= (shared := row.shared - (request.state.length if request.state else 0)) < lasting:
                    reads.append((request.state, request.prompt[:shared]))  # such as a system prompt
                snapshots[len(reads)] = row
                reads.append((request.state, request.prompt[:lasting]))
        states = extend(self.model, *zip(*reads, strict=True))
        for place in range(len(rows), len(reads)):
            kept = self._cache.add(states[place])
            if place in snapshots:
                snapshots[place].snapshot = self._latest = kept
        self._batch.join(states[: len(rows)])
        self._rows += rows

    def _read_ahead(self) -> None:
        """Read the next piece of the first waiting prompt, for every request that begins with that piece."""
        first = self._waiting[0].request
        size, self._latest = min(self._prefill_tokens, len(first.prompt) - (first.cue or 0)), None
        (state,) = extend(self.model, [first.state], [first.prompt[:size]])
        for row in self._waiting:
            request = row.request
            if (
                request.state is first.state
                and len(request.prompt) > size <= len(request.prompt) - (request.cue or 0)
                and request.prompt[:size] == first.prompt[:size]
            ):
                row.request = replace(request, state=state, prompt=request.prompt[size:])

    def _make_room(self) -> int:
        """Return how many waiting requests fit beside the running ones, and size the cache for all of them.

        Small passes are slow, so prompts wait until half of the batch is free.
        """
        if not self._waiting or self._blocked or 2 * len(self._rows) > self.max_rows:
            return 0
        room = self._batch.used
        if self._rows and 2 * room.prompts * room.longest > self.max_tokens:
            return 0
        self._measure()
        room = room.widened(Room(added=max((_added(row.request) for row in self._rows), default=0)))
        fitting, held, previous = 0, 0, None
        for row in islice(self._waiting, self.max_rows - len(self._rows)):
            request, grown = row.request, room._replace(rows=room.rows + 1)
            if not (previous and _same_prompt(previous, request)):
                grown = grown._replace(prompts=room.prompts + 1)
            length = len(request.prompt) + (request.state.length if request.state else 0)
            grown = grown.widened(Room(added=_added(request), longest=length))
            if room.rows and not self._fits(grown):
                # Memory is full. Laying the cache out anew must then gain a third more rows.
                if 4 * (len(self._rows) + held) >= 3 * room.rows:
                    self._blocked = not held
                    return held
                break
            room, fitting, previous = grown, fitting + 1, request
            held += self._batch.room.holds(room if self.reserves_answers else room._replace(added=0))
        self._blocked = not fitting
        if fitting:
            self._reserve(room)
        return fitting

    def _measure(self) -> None:
        free = free_bytes(self.model.device) + self._costs.cache(self._batch.room)
        self._budget = self.max_bytes or usable(free, self.model.device.type, self._cache.max_bytes - self._cache.bytes)
        self._prefill_tokens = min(self.max_prefill, self._costs.prefill(self._budget))

    def _fits(self, room: Room) -> bool:
        padded = room.prompts == 1 or room.prompts * room.longest <= self.max_tokens
        return padded and self._costs.peak(room, self._prefill_tokens) <= self._budget

    def _reserve(self, needed: Room) -> None:
        """Keep the cache if it is large enough. If not, leave space for later arrivals where memory allows."""
        present, added = self._batch.room, needed.added
        if not self.reserves_answers:
            needed = needed._replace(added=present.added if self._rows else 0)
        if present.holds(needed):
            return
        roomy = needed
        if self._rows or len(self._waiting) > needed.rows:
            twice = (min(self.max_rows, 2 * count) for count in (needed.rows, needed.prompts))
            roomy = Room(next(twice), needed.added, next(twice), needed.longest * 5 // 4)
        sizes = (roomy.widened(present), needed.widened(present))
        self._batch.reserve(next((size for size in sizes if self._fits(size.widened(Room(added=added)))), needed))

    def _admit(self, fitting: int) -> list[Completion]:
        """Take as many of the first `fitting` requests as one pass can read."""
        admitted: list[Completion] = []
        unread = 0
        while len(admitted) < fitting:
            request = self._resumed(self._waiting[0])
            previous = admitted[-1].request if admitted else None
            if not (previous and _same_prompt(previous, request)):
                unread += len(request.prompt)
                if previous is not None and previous.state is request.state:
                    unread -= common_prefix(np.asarray(previous.prompt), np.asarray(request.prompt))
                if admitted and unread > self._prefill_tokens:
                    break
            admitted.append(self._waiting.popleft())
        return admitted


def _same_prompt(one: Request, other: Request) -> bool:
    return (one.state, one.prompt) == (other.state, other.prompt)


def _added(request: Request) -> int:
    """The most tokens that a row can write to the cache: its answer, and a draft that runs past the end."""
    return request.max_new_tokens + drafting.LONGEST


class PaddedSampler(Batcher):
    """For a model of another architecture: one padded batch at a time, with no state kept between requests."""

    def __init__(self, model: LanguageModel, stop_tokens: Collection[int]):
        super().__init__()
        self.model, self.stop_tokens = model, stop_tokens
        self._passes: Any = None
        self._drawn: Tensor | None = None

    def tick(self) -> list[Completion]:
        if not self._rows:
            self._rows = self._admit()
            # With no rows, a pass still keeps step with the other ranks.
            self._passes, self._drawn = self.model.decode([row.request.prompt for row in self._rows] or [[0]]), None  # type: ignore[operator]
        logits, finished = self._passes.send(self._drawn), list[Completion]()
        if self._rows:
            self._drawn, finished = self._draw(logits, self.stop_tokens)
        if all(row.finished for row in self._rows):
            self._rows, self._passes = [], None
        return finished

    def _admit(self) -> list[Completion]:
        """Prompts of like length go together, since all are padded to the longest."""
        self._waiting = waiting = deque(sorted(self._waiting, key=lambda row: len(row.request.prompt)))
        batch: list[Completion] = []
        while waiting and len(batch) < _PADDED_ROWS:
            if batch and (len(batch) + 1) * len(waiting[0].request.prompt) > _PADDED_TOKENS:
                break
            batch.append(waiting.popleft())
        return batch


def sampler_for(
    model: LanguageModel, stop_tokens: Collection[int], cache: PrefixCache | None = None, max_prefill: int = MAX_PREFILL
) -> Batcher:
    if isinstance(model, HybridModel):
        return Sampler(model, stop_tokens, max_prefill=max_prefill, cache=cache)
    return PaddedSampler(model, stop_tokens)
