"""Several rollout servers as one generator, and as one receiver of new weights.

A server that fails is left out, and its requests move to the others. It is asked again before each set of new weights,
and gets requests once it has loaded them. When none is left, every call raises `EndpointDown`.
"""

import asyncio
import resource
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit
from uuid import uuid4

import torch
from torch import Tensor

from nextstate.endpoint.client import CHECK_THE_SERVER
from nextstate.endpoint.reply import EndpointDown, RequestFailed
from nextstate.inference.generator import Generation, GenerationRequest, Generator, OnDelta
from nextstate.inference.rollout_protocols import PROTOCOLS, TokenServer
from nextstate.inference.weight_groups import WeightGroup, address_towards
from nextstate.progress import notice

_PROBE_SECONDS, _WATCH_SECONDS, _MISSES = 5, 30, 3


class BrokenBroadcast(Exception):
    """A server failed, and others are left. Send the weights again, from `begin_broadcast`."""


@dataclass(eq=False)
class _Member:
    server: TokenServer
    state: Literal["serving", "joining", "out"] = "joining"
    running: set[Future[Generation]] = field(default_factory=set)
    asked: int = 0
    answered: int = 0
    reason: str = ""
    """Why it is out."""
    announced: bool = False
    """Whether the user was told so."""
    failed_returns: int = 0
    return_at: int = 0
    """The first update for which it is asked again."""


class RolloutServers(Generator):
    """A generator for prompts of tokens. Requests with the same prompt go to the same server, to share its prefix."""

    name = "the rollout servers"

    def __init__(self, kind: str, urls: Sequence[str], stop_tokens: Collection[int], concurrency: int, timeout: float):
        """`concurrency` bounds each server's requests. None gets one before it has been sent weights."""
        _allow_open_files(len(urls) * concurrency)
        self._protocol, self._concurrency = PROTOCOLS[kind], concurrency
        self._members = [_Member(self._protocol(url, stop_tokens, concurrency, timeout)) for url in urls]
        self.scales_logprobs = self._protocol.scales_logprobs
        self._lock, self._closed, self._updates = threading.RLock(), False, 0
        self._last: tuple[Sequence[int], _Member | None] = (), None
        self._group: WeightGroup | None = None
        self._in_group, self._version = list[_Member](), ""
        self._broke = False
        for member in self._members:
            member.server.run(self._watch(member))

    @property
    def serving(self) -> int:
        return len(self._those("serving"))

    def has_room(self, requests: int) -> bool:
        """Whether some server could start this many more at once, or has nothing to do."""
        loads = [len(member.running) for member in self._those("serving")]
        return min(loads, default=0) <= max(0, self._concurrency - requests)

    def submit(self, request: GenerationRequest, on_delta: OnDelta | None = None) -> Future[Generation]:
        self._dispatch(request, result := Future[Generation]())
        return result

    def close(self) -> None:
        self._closed = True
        for member in self._members:
            member.server.close()
        self._disband()

    def invite(self, everyone: bool = False) -> None:
        """Before new weights: take back the servers that answer again or, with `everyone`, all of them."""
        self._updates, self._broke = self._updates + 1, False
        due = [member for member in self._those("out") if everyone or member.return_at <= self._updates]
        for member in due if everyone else self._answering(due):
            member.state, member.failed_returns = "joining", 0 if everyone else member.failed_returns

    def load(self, folder: Path, pause: bool) -> None:
        """Have the servers load a Hugging Face folder. `pause` them if requests may be running."""

        async def load(server: TokenServer) -> None:
            if pause:
                await server.pause()
            await server.load(folder.resolve())

        self._each(load, f"load {folder}", "It must see that path, and have been started on a model of the same shape")
        self._resume()

    def load_adapter(self, folder: Path, in_use: Collection[str]) -> None:
        advice = "It must see that path, and have been started on the base model, with LoRA enabled"
        self._each(lambda server: server.load_adapter(folder.resolve(), in_use), f"load {folder}", advice)
        self._resume()

    def begin_broadcast(self, device: torch.device) -> None:
        """Form a group if the servers have changed, and pause them."""
        versions = self._each(lambda server: server.version(), "name its weights")
        if self._in_group != list(versions) or set(versions.values()) != {self._version}:
            self._form_group(device)
        self._version = uuid4().hex
        self._together(lambda member: member.server.begin_update(), "begin an update")

    def broadcast(self, tensors: list[tuple[str, Tensor]]) -> None:
        names, values = [name for name, _ in tensors], [tensor for _, tensor in tensors]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in values]
        listing = names, dtypes, [list(tensor.shape) for tensor in values]
        assert self._group
        sending = partial(self._group.broadcast, values)
        self._together(lambda member: member.server.receive(listing, self._version), "take the weights", sending)

    def finish_broadcast(self) -> None:
        self._each(lambda server: server.finish_update(self._version), "finish an update")
        self._resume()

    def _form_group(self, device: torch.device) -> None:
        self._disband()
        workers = self._each(lambda server: server.workers(device), "join a group")
        *starts, size = accumulate(workers.values(), initial=1)
        self._in_group, first_ranks = list(workers), dict(zip(workers, starts, strict=True))
        address = address_towards(urlsplit(self._in_group[0].server.url).hostname or "")
        invitation, join = self._protocol.invitation(address, size, device)
        self._group = self._together(lambda each: each.server.join(invitation, first_ranks[each]), "join a group", join)

    def _disband(self) -> None:
        group, self._group, self._in_group = self._group, None, []
        if group:
            group.close()

    def _each(
        self, work: Callable[[TokenServer], Coroutine[Any, Any, Any]], what: str, advice: str = ""
    ) -> dict[_Member, Any]:
        """The results of the servers for which `work` succeeds. The others are left out."""
        results = {}
        for member, call in [(each, each.server.run(work(each.server))) for each in self._those("serving", "joining")]:
            try:
                results[member] = call.result()
            except (RequestFailed, EndpointDown) as error:
                self._leave_out(member, _explain(member, what, error, advice))
        if not results:
            raise self._none_left()
        return results

    def _together(
        self, work: Callable[[_Member], Coroutine[Any, Any, Any]], what: str, own: Callable[[], Any] = lambda: None
    ) -> Any:
        """Run a collective: `work` on the group's servers and `own` here, whose result is returned.

        One member's failure blocks or fails the others. So the servers that no longer answer are blamed. If all
        answer, the update gets one more try. After that those that failed first are blamed, or all if none did.
        """
        calls, ours = {member: member.server.run(work(member)) for member in self._in_group}, _in_background(own)
        wait([*calls.values(), ours], return_when=FIRST_EXCEPTION)
        if ours.done() and ours.exception():  # the server's own account of it may be on its way
            wait(calls.values(), _PROBE_SECONDS, FIRST_EXCEPTION)
        faults = {member: error for member, call in calls.items() if call.done() and (error := call.exception())}
        fault = next(iter(faults.values()), None) or ours.exception()
        if not fault:
            return ours.result()
        alive = self._answering(self._in_group)
        blamed = [each for each in calls if each not in alive] or list(faults or calls) * self._broke
        self._broke = True
        for member in blamed:
            self._leave_out(member, _explain(member, what, faults.get(member, fault)))
        for call in calls.values():
            call.cancel()
        self._disband()
        raise BrokenBroadcast if self._those("serving", "joining") else self._none_left()

    def _resume(self) -> None:
        for member in self._each(lambda server: server.resume(), "resume"):
            if member.state == "joining":
                if member.announced:
                    notice(f"the rollout server at {member.server.url} is back")
                member.state, member.announced, member.failed_returns = "serving", False, 0
        self._announce()

    def _those(self, *states: str) -> list[_Member]:
        return [member for member in self._members if member.state in states]

    def _answering(self, members: Sequence[_Member]) -> list[_Member]:
        probes = [member.server.run(member.server.healthy(_PROBE_SECONDS)) for member in members]
        return [member for member, probe in zip(members, probes, strict=True) if probe.result()]

    def _dispatch(self, request: GenerationRequest, result: Future[Generation], suspect: bool = False) -> None:
        """A `suspect` request has already made one server fail."""
        with self._lock:
            serving, (prompt, member) = self._those("serving"), self._last
            if self._closed or not serving:
                with suppress(InvalidStateError):
                    result.set_exception(self._none_left())
                return
            if member is None or member not in serving or request.tokens != prompt:
                member = min(serving, key=lambda each: (len(each.running), each.asked))
            self._last, member.asked = (request.tokens, member), member.asked + 1
            member.running.add(call := member.server.sample(request))
        result.add_done_callback(lambda _: call.cancel())
        call.add_done_callback(partial(self._settle, member, request, result, suspect))

    def _settle(
        self,
        member: _Member,
        request: GenerationRequest,
        result: Future[Generation],
        suspect: bool,
        call: Future[Generation],
    ) -> None:
        def move() -> None:
            if error:
                self._leave_out(member, str(error))
                self._announce()
            if not result.done():
                self._dispatch(request, result, suspect or bool(error))

        async def blame() -> None:
            """A request that fails on every server must not take them all out."""
            if not await member.server.healthy(_PROBE_SECONDS):
                return move()
            with suppress(InvalidStateError):
                result.set_exception(RequestFailed(f"it failed on two servers: {error}"))

        with self._lock:
            member.running.discard(call)
        error = None if call.cancelled() else call.exception()
        if isinstance(error, EndpointDown) and suspect and not self._closed:
            member.server.run(blame())
            return
        if call.cancelled() or isinstance(error, EndpointDown):
            return move()
        member.answered += 1
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            result.set_exception(error) if error else result.set_result(call.result())

    async def _watch(self, member: _Member) -> None:
        """A machine that is lost closes no connection, so its requests would wait for their whole timeout."""
        misses = 0
        while True:
            answered = member.answered
            await asyncio.sleep(_WATCH_SECONDS)
            silent = member.running and member.answered == answered and not member.server.paused
            misses = misses + 1 if silent and not await member.server.healthy(_WATCH_SECONDS) else 0
            if misses >= _MISSES:
                self._leave_out(member, f"the rollout server at {member.server.url} failed {misses} health checks")
                self._announce()

    def _leave_out(self, member: _Member, reason: str) -> None:
        with self._lock:
            if member.state == "out":
                return
            # One that answers and still cannot return is asked ever more rarely, since each try may break a group.
            member.failed_returns += member.state == "joining" and member.announced
            member.state, member.reason = "out", reason
            member.return_at, moving = self._updates + 2**member.failed_returns, list(member.running)
        for call in moving:
            call.cancel()

    def _announce(self) -> None:
        with self._lock:
            for member in self._those("out") if self.serving else ():
                if not member.announced:
                    reason = member.reason.removesuffix(f". {CHECK_THE_SERVER}")
                    notice(f"warning: going on with {self.serving} of {len(self._members)} servers: {reason}")
                member.announced = True

    def _none_left(self) -> EndpointDown:
        first, others = self._members[0].reason or "the rollout servers have no weights yet", len(self._members) - 1
        return EndpointDown(first + (f". The other {others} failed too" if others else ""))


def _explain(member: _Member, what: str, error: BaseException, advice: str = "") -> str:
    if isinstance(error, EndpointDown):
        return str(error)
    return f"the rollout server at {member.server.url} did not {what} ({error}). {advice}".removesuffix(". ")


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """On a daemon thread, which can be left behind in a collective that will never finish."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="weight broadcast", daemon=True).start()
    return future


def _allow_open_files(connections: int) -> None:
    """Every request holds a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * connections + 1024
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
            )
