"""The generator: a prompt and sampling settings in, a completion out, from a local model or from a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from typing import Any, Self

from nextstate.data.markup import Markup
from nextstate.data.messages import Message
from nextstate.data.prompting import Prompting
from nextstate.endpoint.reply import ContextFull, RequestFailed, Usage
from nextstate.inference.calibration import Calibration


@dataclass(frozen=True)
class GenerationRequest:
    messages: Sequence[Message] = ()
    max_new_tokens: int | None = None
    """None is the generator's own limit."""
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0
    """Decides the sample, whatever else is in the batch."""
    stop: Sequence[str] = ()
    """Strings that end the content of a streamed reply."""
    stop_loops: bool = False
    """End a reply that only repeats itself, as if it were cut off. Servers cannot do this."""
    must_fit: bool = False
    """A local generator's `generate` then refuses a prompt beyond the context, as `submit` and servers always do."""
    guide: tuple[str, float] | None = None
    """An observation for the reply to keep to, and the bonus of its tokens. Only a local model can be guided."""
    first_line: str = ""
    """Without a `guide`, a local model opens its observation with this line."""
    tokens: Sequence[int] = ()
    """A prompt of token ids, in place of `messages`. The completion then has tokens, and no text."""


@dataclass(frozen=True)
class Generation:
    text: str = ""
    """What the model wrote, with any reasoning that a server did not take out."""
    reasoning: str = ""
    """The reasoning that a server took out of the text."""
    thinking: bool = False
    """The prompt had opened `<think>`, so the text starts as reasoning."""
    tokens: list[int] = field(default_factory=list)
    """With the stop token. Chat servers give none."""
    logprobs: list[float] | None = None
    """From a rollout server, of all the tokens. For messages, of those after the reasoning, if the model tells."""
    finish_reason: str = "stop"
    usage: dict[str, Any] | None = None
    """Token counts, under OpenAI's names."""
    error: str = ""
    """Why the request was refused or failed."""
    context_full: bool = False
    state: object = None
    """The model's state after the prompt. While you hold it, a prompt that continues this one reuses it."""

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


@dataclass(frozen=True)
class Delta:
    """A piece of a streamed reply."""

    reasoning: str = ""
    content: str = ""


OnDelta = Callable[[Delta], None]


class Generator(ABC):
    name: str
    prompting = Prompting()
    """How the model was trained to be prompted."""
    markup = Markup()
    """Escapes the strings that its tokenizer would read as control tokens."""
    canonical_actions = True
    """False for a model that was trained on actions in another spelling."""
    scored = False
    """Ask a server for log-probs, from which an answer gets its confidence. A local model always gives them."""
    stamp = ""
    """Changes when the weights do. Empty if we cannot tell, as with a server."""
    usage: Usage | None = None
    """The requests so far, if a server charges for them."""
    calibration: Calibration | None = None
    """Turns its log-probs into a confidence, if it was fitted."""
    _ahead: int | None = None
    """How many requests `generate` submits ahead of their results."""

    @abstractmethod
    def submit(self, request: GenerationRequest, on_delta: OnDelta | None = None) -> Future[Generation]:
        """Start a request, from any thread. Cancel the future to free its work.

        `on_delta` gets the reply as it is written, on another thread. This call or the future raises `RequestFailed`
        if this request fails, and `EndpointDown` if every request would.
        """

    def generate(self, requests: Iterable[GenerationRequest]) -> Iterator[tuple[int, Generation]]:
        """Yield each request's index with its result, as they finish. A failed request has an `error`.

        Keep requests that share a prefix next to each other. Closing the iterator cancels the rest.
        """
        waiting, finished = enumerate(requests), SimpleQueue[Future[Generation]]()
        running: dict[Future[Generation], int] = {}
        try:
            while True:
                for index, request in islice(waiting, self._ahead and self._ahead - len(running)):
                    running[future := self.submit(request)] = index
                    future.add_done_callback(finished.put)
                if not running:
                    return
                index = running.pop(future := finished.get())
                try:
                    yield index, future.result()
                except RequestFailed as error:
                    yield index, Generation(error=str(error), context_full=isinstance(error, ContextFull))
        finally:
            for abandoned in running:
                abandoned.cancel()

    def count_tokens(self, text: str) -> int:
        """An estimate, where the tokenizer is not known. JSON and code take about 3 characters a token."""
        return -(-len(text) // 3)

    def logprobs(self, messages: Sequence[Message], observation: str, reasoning: str) -> list[float] | None:
        """Of each token of `observation` as the reply to `messages`, after `reasoning`. Servers give None."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Cancel what is under way, and release the model or the connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
