"""Validation during a stage: the loss of held-out observations and, if asked for, scores of generated ones.

Every stage measures the same turns, with the loss on the tagged observation alone, and each model is prompted as it
would be in use. So a stage's figures at step 0 are those of the model that the stage before it handed on.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from statistics import fmean

from nextstate.data.prompting import Prompting
from nextstate.data.reasoning import Rule
from nextstate.data.rendering import Renderer
from nextstate.data.trajectory import Trajectory
from nextstate.engine.engine import Engine
from nextstate.engine.reading import own_trees
from nextstate.inference.generator import GenerationRequest, Generator
from nextstate.model.forest import Sample
from nextstate.scoring.judge import Case, OfflineJudge
from nextstate.scoring.reward import RewardFunction
from nextstate.scoring.rubric import overall
from nextstate.stages.retrieval import Retrieval
from nextstate.stages.sampling import EngineGenerator
from nextstate.stages.sft.stage import observation_samples

_TRAJECTORIES_AT_ONCE = 16
Turns = list[tuple[Trajectory, int]]


@dataclass(frozen=True)
class Generating:
    """How validation generates and scores answers."""

    turns: Turns
    batch_turns: int
    max_new_tokens: int
    reward: RewardFunction | None = None
    servers: Callable[[Engine], Generator | None] | None = None
    """Sends the engine's weights to rollout servers, and gives those to the first rank. Else the engine samples."""


@dataclass(frozen=True)
class _Asking:
    """How one model is prompted."""

    renderer: Renderer
    reasoning: bool
    retrieval: Retrieval | None
    rule: Rule

    def samples(self, trajectory: Trajectory) -> list[Sample]:
        logged = [self._logged(trajectory, turn) for turn in range(len(trajectory.turns))]
        return observation_samples(trajectory, self.renderer, self.reasoning, logged, self.rule)

    def prompts(self, turns: Turns) -> Iterable[list[int]]:
        previous = None
        for trajectory, turn in turns:
            if trajectory is not previous:
                previous, history = trajectory, self.renderer.history(trajectory)
            yield self.renderer.prompt(history, turn, self.reasoning, self._logged(trajectory, turn))

    def _logged(self, trajectory: Trajectory, turn: int) -> str:
        return self.retrieval.shown(trajectory, turn, self.renderer) if self.retrieval else ""


@dataclass(frozen=True)
class Validation:
    trajectories: Sequence[Trajectory]
    renderer: Renderer
    start: Prompting
    """How the model that the stage starts from is prompted."""
    trained: Prompting
    generating: Generating | None = None
    retrieval: Retrieval | None = None
    rule: Rule = "quotes"
    """Writes the reasoning that the loss is measured after."""

    def __call__(self, engine: Engine, step: int) -> dict[str, float]:
        prompting = self.trained if step else self.start
        renderer = self.renderer.using(prompting.template, prompting.empty_think)
        asking = _Asking(renderer, prompting.reasoning, self.retrieval if prompting.log_tokens else None, self.rule)
        figures = self._loss(engine, asking)
        return figures | _scores(self.generating, engine, asking) if self.generating else figures

    def _loss(self, engine: Engine, asking: _Asking) -> dict[str, float]:
        nats, tokens = defaultdict[str, float](float), defaultdict[str, int](int)
        size, context = max(_TRAJECTORIES_AT_ONCE, engine.world.size), engine.parallel.context
        for start in range(0, len(self.trajectories), size):
            batch = self.trajectories[start : start + size]
            own = engine.own_places(
                [sum(len(turn.action) + len(turn.observation) for turn in each.turns) for each in batch]
            )
            trees = own_trees(engine, [asking.samples(batch[place]) for place in own])
            sums = [
                (place, math.fsum(turn.sum().item() for turn in turns), sum(map(len, turns)))
                for place, turns in zip(own, engine.logprobs(trees, 1.0), strict=True)
            ]
            for place, logprob, count in sorted(chain(*engine.world.gather(sums)[::context])):
                nats[batch[place].domain] -= logprob
                tokens[batch[place].domain] += count
        return _by_domain("validation_loss", {domain: nats[domain] / tokens[domain] for domain in nats})


def choose_turns(
    trajectories: Sequence[Trajectory], count: int, seed: int, fitting: Callable[[Trajectory], int]
) -> Turns:
    """Up to `count` random turns, equally many of each domain, from each trajectory's first `fitting` turns.

    They are returned in order, so that turns with a common history are neighbours.
    """
    domains, chance = defaultdict[str, list[tuple[int, int]]](list), random.Random(seed)
    for place, trajectory in enumerate(trajectories):
        domains[trajectory.domain] += [(place, turn) for turn in range(fitting(trajectory))]
    shuffled = (chance.sample(turns, len(turns)) for turns in domains.values())
    chosen = [each for each in chain(*zip_longest(*shuffled)) if each][:count]
    return [(trajectories[place], turn) for place, turn in sorted(chosen)]


def _scores(how: Generating, engine: Engine, asking: _Asking) -> dict[str, float]:
    """Decode greedily, with each rank taking a run of the turns. The first rank alone asks servers."""
    world = engine.world
    generator = how.servers(engine) if how.servers else EngineGenerator(engine, asking.renderer, asking.reasoning)
    rows: list[dict[str, float]] = []
    for start in range(0, len(how.turns), how.batch_turns * world.size):
        batch = how.turns[start : start + how.batch_turns * world.size]
        own = batch[len(batch) * world.rank // world.size : len(batch) * (world.rank + 1) // world.size]
        own = batch if how.servers else own
        rows += chain(*world.together(partial(_mark, how, generator, asking, own)))
    figures: dict[str, float] = {}
    for name in ("score", "exact", *(["reward"] if how.reward else [])):
        domains = defaultdict[str, list[float]](list)
        for (trajectory, _), row in zip(how.turns, rows, strict=True):
            domains[trajectory.domain].append(row[name])
        figures |= _by_domain(f"validation_{name}", {domain: fmean(values) for domain, values in domains.items()})
    return figures | {f"validation_{name}": fmean(row[name] for row in rows) for name in ("untagged", "failures")}


def _mark(how: Generating, generator: Generator | None, asking: _Asking, turns: Turns) -> list[dict[str, float]]:
    """A missing answer, a refused request and a failed judgement all score 0."""
    if generator is None:
        return []
    judge, rows = OfflineJudge(), {}
    requests = (GenerationRequest((), how.max_new_tokens, tokens=prompt) for prompt in asking.prompts(turns))
    for index, answer in list(
        generator.generate(requests)
    ):  # all first: a reward that raises must not strand other ranks
        case = Case(*turns[index], asking.renderer.read(answer.tokens, asking.reasoning).observation)
        marks = judge.submit(case).result()
        reward = how.reward(case) if how.reward and case.prediction is not None else 0.0
        rows[index] = {
            "score": overall(marks) if marks else 0.0,
            "exact": float(case.prediction == case.truth),
            "reward": reward or 0.0,
            "untagged": float(case.prediction is None),
            "failures": float(bool(answer.error) or reward is None),
        }
    return [rows[index] for index in range(len(turns))]


def _by_domain(name: str, values: dict[str, float]) -> dict[str, float]:
    """The overall figure is the mean of the domains', as in evaluation."""
    return {name: fmean(values.values())} | {f"{name}/{domain}": values[domain] for domain in sorted(values)}
