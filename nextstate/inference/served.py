"""A model folder as a generator on rollout servers, which load its weights.

Prompts are tokenised here and answers decoded here, so the result is the local generator's, at the servers' speed.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from nextstate.endpoint.reply import RequestRejected
from nextstate.inference.futures import then
from nextstate.inference.generator import Generation, GenerationRequest, Generator, OnDelta
from nextstate.inference.local import LocalGenerator, PromptJob, load_generator
from nextstate.inference.rollout_servers import RolloutServers
from nextstate.model import lora
from nextstate.model.completion import Completion
from nextstate.model.loading import build, open_weights
from nextstate.progress import notice


class ServedFolder(Generator):
    def __init__(self, folder: Path, kind: str, urls: list[str], concurrency: int, timeout: float):
        """`concurrency` bounds each server's requests."""
        self._local: LocalGenerator = load_generator(folder, None, None, 0, at_once=False)
        for name in ("name", "prompting", "markup", "canonical_actions", "stamp", "calibration"):
            setattr(self, name, getattr(self._local, name))
        if self.calibration and self.calibration.draft_bonus:
            notice(f"warning: {folder} was calibrated to keep to the logs' draft, which servers cannot make it do")
            self.calibration = self.calibration.model_copy(update={"draft_bonus": 0.0, "leads": False})
        if self.prompting.echoing:
            notice(f"warning: servers cannot force the echo of a command, so {folder} predicts it there")
        self._ahead, self._warned = 2 * concurrency * len(urls), False
        with ExitStack() as stack:
            servers = RolloutServers(kind, urls, self._local.renderer.stop_tokens, concurrency, timeout)
            self._servers = stack.enter_context(servers)
            if (folder / lora.CONFIG).exists():  # SGLang knows an adapter by its folder's name, which must be new
                room = Path(stack.enter_context(TemporaryDirectory(prefix=".partial-adapter-", dir=folder.parent)))
                adapted, copy = open_weights(folder), room / room.name
                assert isinstance(adapted, lora.Adapted)
                shapes = {name: shape for name, shape in build(adapted).shapes.items() if lora.is_adapter(name)}
                lora.write_for_servers(copy, adapted, {name: adapted.read(name, shapes[name]) for name in shapes})
                servers.load_adapter(copy, [copy.name])
            else:
                servers.load(folder, pause=False)
            self._open = stack.pop_all()

    def submit(self, request: GenerationRequest, on_delta: OnDelta | None = None) -> Future[Generation]:
        try:
            job = PromptJob(self._local, request)
            if request.must_fit:
                self._local.check_fit(job)
        except RequestRejected as error:
            refused = Future[Generation]()
            refused.set_exception(error)
            return refused

        def decoded(done: Future[Generation]) -> Generation:
            return job.result(Completion(0, job.request, done.result().tokens, done.result().logprobs or []))

        tokens = replace(request, messages=(), tokens=job.request.prompt, max_new_tokens=job.request.max_new_tokens)
        return then(self._servers.submit(tokens), decoded)

    def generate(self, requests: Iterable[GenerationRequest]) -> Iterator[tuple[int, Generation]]:
        for index, generation in super().generate(requests):
            if generation.error and not (generation.context_full or self._warned):
                self._warned = True
                notice(f"warning: a server refused a turn ({generation.error}). It scores 0, and counts as failed")
            yield index, generation

    def count_tokens(self, text: str) -> int:
        return self._local.count_tokens(text)

    def close(self) -> None:
        self._open.close()
        self._local.close()
