"""A generator in this process. Requests from any thread join one running batch, and share one cache of states."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
from tokenizers.decoders import DecodeStream

from nextstate.data.actions import canonical
from nextstate.data.markup import THINK
from nextstate.data.messages import Message
from nextstate.data.prepared import find_prepared
from nextstate.data.prompting import Prompting
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.endpoint.reply import ContextFull, RequestRejected
from nextstate.errors import UserError
from nextstate.hashing import folder_stamp
from nextstate.inference.calibration import Calibration
from nextstate.inference.generator import Generation, GenerationRequest, Generator, OnDelta
from nextstate.inference.splitter import Splitter
from nextstate.machine import give_way
from nextstate.model.cache_size import MAX_PREFILL
from nextstate.model.completion import Completion, Request
from nextstate.model.forest import common_prefix
from nextstate.model.guide import FORCING, Guide
from nextstate.model.hybrid import HybridModel
from nextstate.model.language_model import LanguageModel
from nextstate.model.loading import load_for_sampling, locate, read_config
from nextstate.model.prefix_cache import PrefixCache
from nextstate.model.sampler import Batcher, sampler_for
from nextstate.model.state import extend, logprobs_after

DEFAULT_MAX_NEW_TOKENS, DEFAULT_CONTEXT = 4096, 262_144
_TOKENS_AHEAD = 8_000_000  # bounds the prompts that `generate` holds
_LONG_PROMPT, _LONG_PIECE = 8192, 2048  # new tokens; and how many of them are read between checks for cancellation
_CHARACTERS_A_TOKEN, _COUNTED_PIECE = 4, 1 << 15  # in ordinary text; and how many characters are counted at a time
_WORTH_CACHING = 1024  # in a batch job, a shorter prompt is cheaper to read again than to keep


def default_answer_tokens(context: int, trained: int) -> int:
    """The limit of an answer when none is given. `trained` is that of GSPO, which half the context must hold."""
    return max(min(DEFAULT_MAX_NEW_TOKENS, context // 4), min(trained, context // 2))


class LocalGenerator(Generator):
    def __init__(
        self,
        name: str,
        load: Callable[[], LanguageModel],
        renderer: Renderer,
        prompting: Prompting,
        max_new_tokens: int | None = None,
        context: int = DEFAULT_CONTEXT,
        cache_bytes: int = 0,
    ):
        """`load` is called when the model is first needed."""
        self.name, self.renderer, self.prompting, self.markup = name, renderer, prompting, renderer.markup
        self.context, self.max_new_tokens = (
            context,
            max_new_tokens or default_answer_tokens(context, prompting.answer_tokens),
        )
        self.cache, self._load = PrefixCache(cache_bytes), load
        # Long prompts are read on a thread of their own, so that they do not hold up everyone else's steps.
        self._short, self._long = _Lane(self._sampler), _Lane(partial(self._sampler, _LONG_PIECE), give_way)

    @cached_property
    def model(self) -> LanguageModel:
        gc.collect()  # an earlier model refers to itself, and holds its memory until it is collected
        return self._load()

    @property
    def active(self) -> int:
        """The submitted requests that are waiting or being worked on."""
        return self._short.active + self._long.active

    def submit(self, request: GenerationRequest, on_delta: OnDelta | None = None) -> Future[Generation]:
        self._check_size(request.messages)
        job = PromptJob(self, request, on_delta, served=True)
        self.check_fit(job)
        unread = len(job.request.prompt)
        if unread > _LONG_PROMPT and (state := self.cache.find(np.array(job.request.prompt))[0]):
            unread -= state.length
        (self._long if unread > _LONG_PROMPT else self._short).add(job)
        return job.future

    def generate(self, requests: Iterable[GenerationRequest]) -> Iterator[tuple[int, Generation]]:
        return self._generate(requests, bool)

    def _generate(
        self, requests: Iterable[GenerationRequest], anyone: Callable[[bool], bool]
    ) -> Iterator[tuple[int, Generation]]:
        """Sample on the caller's thread, so that the batches are the same in every run.

        Every pass through a sharded model is a collective, so `anyone` is the logical or over all ranks.
        """
        sampler = self._sampler()
        waiting, jobs, held = enumerate(requests), {}, 0
        while True:
            while held < _TOKENS_AHEAD and (numbered := next(waiting, None)):
                index, request = numbered
                try:
                    job = PromptJob(self, request, keep_from=_WORTH_CACHING)
                    if request.must_fit:
                        self.check_fit(job)
                except RequestRejected as error:
                    yield index, Generation(error=str(error), context_full=isinstance(error, ContextFull))
                    continue
                jobs[index] = job
                sampler.add(job.request, index)
                held += len(job.request.prompt)
            if not anyone(sampler.busy):
                return
            for completion in sampler.tick():
                job = jobs.pop(completion.index)
                held -= len(job.request.prompt)
                yield completion.index, job.result(completion)

    def logprobs(self, messages: Sequence[Message], observation: str, reasoning: str) -> list[float]:
        job = PromptJob(self, GenerationRequest(messages))
        self.check_fit(job)
        thought = reasoning if self.prompting.reasoning else None
        tokens = self.renderer.completion(observation, thought)
        before = common_prefix(np.array(tokens), np.array(self.renderer.completion("\0", thought)))
        before = 1 if thought is None else before
        prompt, tokens = [*job.request.prompt, *tokens[:before]], tokens[before:]
        if not isinstance(self.model, HybridModel):
            with torch.no_grad():
                return self.model.logprobs([prompt + tokens])[0][-len(tokens) :].tolist()
        state, _ = self.cache.find(np.array(prompt[:-1]))
        for start in range(state.length if state else 0, len(prompt), MAX_PREFILL):
            (state,) = extend(self.model, [state], [prompt[start : start + MAX_PREFILL]])
        assert state is not None
        return logprobs_after(self.model, state, tokens).tolist()

    def count_tokens(self, text: str) -> int:
        return len(self.renderer.encode(text))

    def pause(self) -> None:
        """Stop sampling, and forget every state, so that the weights can change. Submitted requests wait."""
        self._short.pause()
        self._long.pause()
        self.cache = PrefixCache(self.cache.max_bytes)

    def resume(self) -> None:
        """The requests that were running read their tokens again, and go on."""
        self._short.resume()
        self._long.resume()

    def replace_model(self, load: Callable[[], LanguageModel]) -> None:
        """While paused. The old model is freed first."""
        del self.model
        self._load = load
        _ = self.model

    def close(self) -> None:
        self._short.close()
        self._long.close()
        self.cache = PrefixCache(0)

    def _sampler(self, max_prefill: int = MAX_PREFILL) -> Batcher:
        return sampler_for(self.model, self.renderer.stop_tokens, self.cache, max_prefill)

    def _check_size(self, messages: Sequence[Message]) -> None:
        """Refuse a text far past the context without tokenising it all, which takes seconds and 100 times its size."""
        if sum(len(message["content"]) for message in messages) <= _CHARACTERS_A_TOKEN * self.context:
            return
        text, least = "".join(message["content"] for message in messages), 0
        for start in range(0, len(text), _COUNTED_PIECE):
            # The token that a cut falls in may become several.
            least += self.count_tokens(text[start : start + _COUNTED_PIECE]) - self.renderer.longest_token
            if least > self.context:
                raise ContextFull(f"{len(text):,} characters exceed the model's context of {self.context:,} tokens")

    def check_fit(self, job: "PromptJob") -> None:
        length, limit = len(job.request.prompt), job.request.max_new_tokens
        if length + limit > self.context:
            raise ContextFull(
                f"{length:,} tokens and {limit:,} for the answer exceed the model's context of {self.context:,}"
            )


class _Lane:
    """A sampler on a thread. Jobs from any thread join its running batch."""

    def __init__(self, new_sampler: Callable[[], Batcher], on_start: Callable[[], None] | None = None):
        self._new_sampler, self._thread, self._closed = new_sampler, ThreadPoolExecutor(1, "sampler", on_start), False
        self._arrivals: SimpleQueue[PromptJob] = SimpleQueue()
        self._running: dict[Completion, PromptJob] = {}
        self._paused = False

    @property
    def active(self) -> int:
        return len(self._running) + self._arrivals.qsize()

    def add(self, job: "PromptJob") -> None:
        self._arrivals.put(job)
        self._thread.submit(self._work)

    def pause(self) -> None:
        """Return once the pass under way has ended."""
        self._paused = True
        self._thread.submit(bool).result()

    def resume(self) -> None:
        self._paused = False
        self._thread.submit(self._work)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown()

    def _work(self) -> None:
        """Run until nothing is left, so that an idle lane holds no batch."""
        sampler = None
        while self.active and not self._paused:
            arrivals = [self._arrivals.get() for _ in range(self._arrivals.qsize())]
            try:
                if sampler is None:
                    sampler = self._new_sampler()
                    self._running = {sampler.go_on(job.request, paused): job for paused, job in self._running.items()}
                self._running |= {sampler.add(job.request): job for job in arrivals}
                sampler.tick()
                self._report()
            except Exception as error:  # such as out of memory: tell the callers, and start later requests afresh
                for job in (*arrivals, *self._running.values()):
                    with suppress(InvalidStateError):
                        job.future.set_exception(error)
                self._running, sampler = {}, None

    def _report(self) -> None:
        for completion, job in list(self._running.items()):
            if self._closed:
                job.future.cancel()
            if job.future.cancelled():
                completion.finished = True
                del self._running[completion]
            elif job.stream(completion) or completion.finished:
                completion.finished, result = True, job.result(completion)
                del self._running[completion]
                with suppress(InvalidStateError):  # it was cancelled meanwhile
                    job.future.set_result(result)


class PromptJob:
    """One request: its prompt as tokens, and its completion as text."""

    def __init__(
        self,
        generator: LocalGenerator,
        asked: GenerationRequest,
        on_delta: OnDelta | None = None,
        keep_from: int = 0,
        served: bool = False,
    ):
        """The state after a prompt of messages is cached if it has `keep_from` tokens or more.

        A `served` prompt of tokens gets log-probs. It is cached too, since the rest of its group may arrive later.
        """
        self._renderer, self._on_delta, self._as_text = generator.renderer, on_delta, not asked.tokens
        prompt, cue, scored = asked.tokens, 1 if served else None, served or self._as_text
        if self._as_text:
            try:
                prompt, cue = self._renderer.chat(asked.messages, generator.prompting.reasoning)
            except UserError as error:
                raise RequestRejected(str(error)) from None
        limit, cue = asked.max_new_tokens or generator.max_new_tokens, cue if len(prompt) >= keep_from else None
        guide = asked.guide and Guide(self._renderer.completion(asked.guide[0], None), asked.guide[1])
        if asked.first_line and not guide:
            guide = Guide(self._renderer.completion_start(asked.first_line), FORCING, self._renderer.line_ends)
        self.request = Request(
            prompt, limit, asked.temperature, asked.top_p, asked.seed, None, cue, scored, asked.stop_loops, guide
        )
        self.future: Future[Generation] = Future()
        self._thinking = self._as_text and self._renderer.decode(prompt[-4:]).rstrip().endswith(THINK)
        self._splitter, self._decoder = Splitter(self._thinking, asked.stop), DecodeStream(skip_special_tokens=False)
        self._tokens_sent = self._characters_sent = 0

    def stream(self, completion: Completion) -> bool:
        """Pass on the new tokens, and return whether a stop string has ended the reply."""
        while self._on_delta and self._tokens_sent < len(completion.tokens) and not self._splitter.stopped:
            token, self._tokens_sent = completion.tokens[self._tokens_sent], self._tokens_sent + 1
            if token not in self._renderer.stop_tokens:
                text = self._decoder.step(self._renderer.tokenizer.backend_tokenizer, token) or ""
                self._characters_sent += len(text)
                self._on_delta(self._splitter.add(text))
        return self._splitter.stopped

    def result(self, completion: Completion) -> Generation:
        tokens = completion.tokens[: self._tokens_sent] if self._splitter.stopped else completion.tokens
        ended = bool(tokens) and tokens[-1] in self._renderer.stop_tokens
        text = self._renderer.decode(tokens[: len(tokens) - ended]) if self._as_text else ""
        if self._on_delta:  # the end of the text, with any character that was cut in two
            self._on_delta(self._splitter.add(text[self._characters_sent :], last=True))
        read, answer_start = len(self.request.prompt), self._renderer.answer_start(tokens) if self._as_text else 0
        usage = {"prompt_tokens": read, "completion_tokens": len(tokens), "total_tokens": read + len(tokens)}
        return Generation(
            text,
            thinking=self._thinking,
            tokens=tokens,
            logprobs=completion.logprobs[answer_start : len(tokens)] if self.request.scored else None,
            finish_reason="stop" if ended or self._splitter.stopped else "length",
            usage=usage | {"prompt_tokens_details": {"cached_tokens": completion.cached}},
            state=completion.snapshot,
        )


def load_generator(
    source: str | Path, max_new_tokens: int | None, context: int | None, cache_bytes: int, at_once: bool
) -> LocalGenerator:
    folder = locate(source)
    prompting, config = Prompting.read(folder), read_config(folder)
    stated = config.get("text_config", config).get("max_position_embeddings", DEFAULT_CONTEXT)
    context = context or max(stated, 2 * (max_new_tokens or 0))  # a long answer limit must leave room for a prompt
    renderer = Renderer(load_tokenizer(folder), prompting.template, prompting.empty_think)
    generator = LocalGenerator(
        str(source), lambda: load_for_sampling(folder), renderer, prompting, max_new_tokens, context, cache_bytes
    )
    generator.stamp, generator.calibration = folder_stamp(folder), Calibration.read(folder)
    generator.canonical_actions = _trained_on_canonical_actions(folder)
    if at_once:
        _ = generator.model
    return generator


def _trained_on_canonical_actions(folder: Path) -> bool:
    """Release 0.1.0 trained on actions as the logs spelled them. If most of those differ, none is respelled."""
    with suppress(UserError, OSError, ValueError):  # the model is usable without its run's data
        if prepared := find_prepared(folder):
            actions = [turn.action for trajectory in prepared.sample(5) for turn in trajectory.turns]
            return 2 * sum(canonical(action) != action for action in actions) <= len(actions)
    return True
