"""Where a step's groups come from: the trainer's own sampler, or servers that sample ahead while it trains.

A version of the weights is the number of steps that made them. Step s starts from version s - 1, so a group that began
with version v lags by s - 1 - v, and the last step that may use it is v + 1 + staleness.

A step takes groups until `prompts` of them have unequal rewards, or until it has taken `most_groups` in all.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from nextstate.endpoint.reply import RequestFailed
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.inference.generator import Generation, Generator
from nextstate.scoring.reward import PendingReward, Rewarded, Rewards
from nextstate.stages.gspo.prompts import Place, Prompt, PromptStream
from nextstate.stages.gspo.references import References

if TYPE_CHECKING:
    from nextstate.inference.rollout_servers import RolloutServers

_POLL_SECONDS = 0.5
GIVEN_UP = "the rollouts were still running"


@dataclass(frozen=True)
class Judged:
    sampled: Generation
    tagged: bool
    reward: Rewarded


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    members: list[Judged]
    version: int
    """Of the weights that its first tokens were sampled with."""

    @property
    def answered(self) -> list[Judged]:
        return [each for each in self.members if not each.sampled.error]

    @cached_property
    def teaches(self) -> bool:
        """Equal rewards give no gradient."""
        return len({each.reward.value for each in self.answered}) > 1


@dataclass(frozen=True)
class StepGroups:
    groups: list[Group]
    position: int
    backlog: dict[str, Any] | None
    """With `position`, where the prompts go on after this step."""
    restarted: int = 0


@dataclass(frozen=True)
class RolloutInputs:
    """What both ways of sampling work with."""

    stream: PromptStream
    rewards: Rewards
    references: References | None
    overdue: Callable[[], bool]
    """Whether the run must stop now, without finishing the step."""

    def references_for(self, prompts: Sequence[Prompt]) -> list[str | None]:
        return self.references.of(prompts) if self.references else [None] * len(prompts)

    def judge(self, prompt: Prompt, reference: str | None, sampled: Generation) -> tuple[bool, PendingReward]:
        """Whether the answer is tagged, and its reward."""
        case = self.stream.prompts.case(prompt, sampled.tokens)
        return case.prediction is not None, self.rewards.start(case, reference)


def sample_in_trainer(inputs: RolloutInputs, policy: Generator, step: int, world: Ranks) -> StepGroups:
    """Every rank samples a share of the prompts, and gets all the groups."""
    stream, settings, groups = inputs.stream, inputs.stream.prompts.settings, list[Group]()

    def roll_out(work: list[tuple[Prompt, str | None]]) -> list[list[Judged]]:
        size, pending = settings.group_size, {}
        requests = [stream.prompts.request(prompt, member) for prompt, _ in work for member in range(size)]
        for index, sampled in policy.generate(requests):
            pending[index] = sampled, *inputs.judge(*work[index // size], sampled)
        while not inputs.overdue() and wait([each.signal for *_, each in pending.values()], _POLL_SECONDS).not_done:
            pass
        if inputs.overdue() or len(pending) < len(requests):
            raise UserError(GIVEN_UP)
        judged = [Judged(sampled, tagged, reward()) for _, (sampled, tagged, reward) in sorted(pending.items())]
        return [judged[start : start + size] for start in range(0, len(judged), size)]

    while missing := min(settings.prompts - sum(each.teaches for each in groups), settings.most_groups - len(groups)):
        prompts = [stream.take() for _ in range(missing)]
        work = list(zip(prompts, world.once(partial(inputs.references_for, prompts)), strict=True))
        groups += map(partial(Group, version=step - 1), (each.tokens for each in prompts), world.share(work, roll_out))
        stream.finish(prompts)
    return StepGroups(groups, stream.position, stream.backlog(step))


@dataclass(eq=False)
class _UnderWay:
    prompt: Prompt
    reference: str | None
    version: int
    futures: list[Future[Any]] = field(default_factory=list)
    judged: dict[int, Judged] = field(default_factory=dict)
    group: Group | None = None
    """Once every member is judged."""


class RolloutQueue:
    """Keeps the servers and the judge busy on a thread of its own, as far ahead as `staleness` allows.

    Only the first rank has one, so the limits on requests are never divided between the ranks.
    """

    def __init__(self, inputs: RolloutInputs, servers: "RolloutServers"):
        self._inputs, self._servers, self._stream = inputs, servers, inputs.stream
        self._settings = inputs.stream.prompts.settings
        self._under_way: dict[Place, _UnderWay] = {}
        self._late: list[Prompt] = []  # stragglers, which start again with the next weights
        self._restarts: Counter[Place] = Counter()
        self._version = self._taken = 0
        self._error: Exception | None = None
        self._changed, self._thread = threading.Condition(), ThreadPoolExecutor(1, "rollouts")

    def take(self, step: int) -> StepGroups:
        """Wait for a step's groups. The servers must have the weights that the step starts from."""
        with self._changed:
            self._version = self._taken = step - 1
            self._stream.put_back(self._late)
            self._late = []
            self._post(lambda: None)
            while (chosen := self._choose(step)) is None:
                if self._error:
                    raise self._error
                if self._inputs.overdue():
                    raise UserError(GIVEN_UP)
                self._changed.wait(_POLL_SECONDS)
            self._stream.finish([self._under_way.pop(each.prompt.place).prompt for each in chosen])
            self._taken, self._late = step, [self._cancel(each) for each in self._due(step)]
            self._post(lambda: None)
            groups = [each.group for each in chosen if each.group]
            return StepGroups(groups, self._stream.position, self._stream.backlog(step), len(self._late))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _choose(self, step: int) -> list[_UnderWay] | None:
        """The oldest finished groups, once they fill the step.

        Groups that no later step may use are waited for, except for the last tenth of a batch: those are stragglers.
        """
        settings, chosen, teaching = self._settings, list[_UnderWay](), 0
        if sum(not each.group for each in self._due(step)) > max(1, settings.prompts // 10):
            return None
        for each in sorted(self._under_way.values(), key=lambda each: (each.version, each.prompt.place)):
            if each.group:
                chosen.append(each)
                teaching += each.group.teaches
                if teaching == settings.prompts or len(chosen) == settings.most_groups:
                    return chosen
        return None

    def _due(self, step: int) -> list[_UnderWay]:
        """The groups that may have a gradient, and would be too old after this step."""
        return [each for each in self._promising() if each.version + self._settings.staleness < step]

    def _promising(self) -> list[_UnderWay]:
        return [each for each in self._under_way.values() if not each.group or each.group.teaches]

    def _cancel(self, straggler: _UnderWay) -> Prompt:
        del self._under_way[straggler.prompt.place]
        self._restarts[straggler.prompt.place] += 1
        for future in straggler.futures:
            future.cancel()
        return straggler.prompt

    def _post(self, event: Callable[..., None], *arguments: Any) -> None:
        """Handle an event on the queue's thread, and then start whatever it made room for."""

        def handle() -> None:
            with self._changed:
                try:
                    if not self._error:
                        event(*arguments)
                        self._fill()
                except Exception as error:
                    self._error = error
                    self._changed.notify()

        with suppress(RuntimeError):  # the queue is closed
            self._thread.submit(handle)

    def _fill(self) -> None:
        """Start groups for the steps that these weights may serve, and never more than the stage has left to take."""
        settings, late = self._settings, len(self._late)
        served, left = self._version + 1 + settings.staleness - self._taken, settings.steps - self._taken
        wanted = min(
            min(served * settings.prompts, left * settings.prompts - late) - len(self._promising()),
            min(served * settings.most_groups, left * settings.most_groups - late) - len(self._under_way),
        )
        for _ in range(wanted):
            # A group that had to wait for a server would age before its first token.
            if not self._servers.has_room(settings.group_size):
                return
            prompt = self._stream.take()
            (reference,) = self._inputs.references_for([prompt])
            started = self._under_way[prompt.place] = _UnderWay(prompt, reference, self._version)
            first_seed = self._restarts[prompt.place] * settings.group_size  # or it would straggle in the same way
            for member in range(settings.group_size):
                started.futures.append(
                    call := self._servers.submit(self._stream.prompts.request(prompt, first_seed + member))
                )
                call.add_done_callback(partial(self._post, self._sampled, started, member))

    def _sampled(self, started: _UnderWay, member: int, call: Future[Generation]) -> None:
        if self._under_way.get(started.prompt.place) is started:
            try:
                sampled = call.result()
            except RequestFailed as error:
                sampled = Generation(error=str(error))
            tagged, reward = self._inputs.judge(started.prompt, started.reference, sampled)
            started.futures.append(reward.signal)
            reward.signal.add_done_callback(
                lambda _: self._post(self._judged, started, member, sampled, tagged, reward)
            )

    def _judged(
        self, started: _UnderWay, member: int, sampled: Generation, tagged: bool, reward: PendingReward
    ) -> None:
        if self._under_way.get(started.prompt.place) is started:
            started.judged[member] = Judged(sampled, tagged, reward())
            if len(started.judged) == self._settings.group_size:
                members = [judged for _, judged in sorted(started.judged.items())]
                started.group, started.futures = Group(started.prompt.tokens, members, started.version), []
                self._changed.notify()
