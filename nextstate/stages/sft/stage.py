"""SFT: reasoning, then the tagged observation, for all turns of a trajectory in one pass.

History keeps no reasoning, so each turn is a sample of its own. The forest makes the history their common trunk.
"""

import random
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

from nextstate.data.prepared import StoredPool
from nextstate.data.reasoning import Rule, rule_written
from nextstate.data.rendering import Renderer
from nextstate.data.system_prompt import for_sft
from nextstate.data.trajectory import Trajectory
from nextstate.engine.engine import Engine, Tree
from nextstate.engine.reading import NextTokenStage
from nextstate.engine.saving import checkpoints
from nextstate.engine.world import Ranks
from nextstate.model.forest import Sample, common_prefix
from nextstate.stages.order import places, take_places
from nextstate.stages.retrieval import Retrieval
from nextstate.stages.settings import SftSettings
from nextstate.stages.sft.teacher import Teaching

Target = tuple[int, str | None, str]
"""A turn's index, the reasoning if there is to be any, and the observation."""


def turn_samples(
    trajectory: Trajectory,
    renderer: Renderer,
    reasoning: bool = True,
    learn_rule: bool = True,
    logged: Sequence[str] = (),
    rule: Rule = "quotes",
) -> list[Sample]:
    """One sample for each turn, with rule-written reasoning. If some turns have their own, only those are used.

    Unless `learn_rule`, rule-written reasoning is context and not a target. `logged` is the text after each action.
    """
    given = {index: turn.reasoning for index, turn in enumerate(trajectory.turns) if turn.reasoning}
    if not given and not learn_rule:
        return observation_samples(trajectory, renderer, reasoning, logged, rule)
    return _branches(
        trajectory,
        renderer,
        _targets(trajectory, given.items() or enumerate(rule_written(trajectory, rule)), reasoning),
        logged,
    )


def observation_samples(
    trajectory: Trajectory, renderer: Renderer, reasoning: bool, logged: Sequence[str] = (), rule: Rule = "quotes"
) -> list[Sample]:
    """One sample for each turn, whose targets are the tagged observation alone. Any reasoning is rule-written."""
    samples = _branches(
        trajectory, renderer, _targets(trajectory, enumerate(rule_written(trajectory, rule)), reasoning), logged
    )
    for sample, turn in zip(samples, trajectory.turns, strict=True):
        sample.supervised[: -len(renderer.completion(turn.observation, None))] = False
    return samples


def supervise_prompts(samples: Sequence[Sample], trajectory: Trajectory, renderer: Renderer, reasoning: bool) -> None:
    """Make targets of what each sample's prompt adds to the history before it: its action and its logged turns."""
    history = renderer.history(trajectory)
    trunk, ends = np.array(history.tokens), [0, *(end for _, end in history.answers)]
    for sample in samples:
        stop = sample.supervised.argmax() - len(renderer.cue(reasoning))
        shared = common_prefix(sample.tokens[:stop], trunk)
        sample.supervised[ends[bisect_right(ends, shared) - 1] : stop] = True


def _targets(trajectory: Trajectory, thoughts: Iterable[tuple[int, str]], reasoning: bool) -> list[Target]:
    return [(index, text if reasoning else None, trajectory.turns[index].observation) for index, text in thoughts]


def _branches(
    trajectory: Trajectory, renderer: Renderer, targets: Sequence[Target], logged: Sequence[str]
) -> list[Sample]:
    history = renderer.history(trajectory)
    trunk = np.array(history.tokens)  # once, as every prompt is a slice of it
    return [
        Sample.completing(
            np.append(
                trunk[: history.asked[index]], renderer.cue(reasoning is not None, logged[index] if logged else "")
            ),
            renderer.completion(observation, reasoning),
        )
        for index, reasoning, observation in targets
    ]


class Sft(NextTokenStage):
    def __init__(
        self,
        pool: StoredPool,
        renderer: Renderer,
        settings: SftSettings,
        seed: int,
        retrieval: Retrieval | None = None,
    ):
        super().__init__(settings.steps, settings.length_discount)
        self.retrieval = retrieval
        self.pool, self.renderer, self.settings, self.seed = pool, renderer, settings, seed
        self._wordings = [renderer.using(template) for template in for_sft(renderer.messages.template)]

    def read(self, step: int, position: int, engine: Engine) -> tuple[list[Tree], int]:
        renderers = random.Random(f"{self.seed} {step}").choices(self._wordings, k=self.settings.batch_trajectories)
        chosen, position = self._choose(position, len(renderers))
        trees: list[Tree] = [
            # Each has its own random numbers, so that it is the same whichever rank reads it.
            self._tree(chosen[index], renderers[index], random.Random(f"{self.seed} {step} {index}"))
            for index in engine.own_places(list(map(self._size, chosen)))
        ]
        return trees, position

    def _choose(self, position: int, count: int) -> tuple[list[int], int]:
        """The next records' places, and the position after them."""
        return take_places(self.pool, self.seed, position, count, self.settings.weights)

    def _size(self, place: int) -> int:
        return self.pool.record_bytes(place)

    def _tree(self, place: int, renderer: Renderer, chance: random.Random) -> list[Sample]:
        trajectory, logged, settings = self.pool[place], list[str](), self.settings
        if self.retrieval:
            trajectory, logged = self.retrieval.draw(trajectory, renderer, chance)
        samples = turn_samples(
            trajectory, renderer, settings.reasoning, settings.learn_rule_reasoning, logged, settings.reasoning_rule
        )
        if settings.learn_prompts:
            supervise_prompts(samples, trajectory, renderer, settings.reasoning)
        return samples


class TaughtSft(Sft):
    """The targets are a teacher's kept answers, whole: its reasoning led to its observation. History stays real."""

    def __init__(self, teaching: Teaching, renderer: Renderer, world: Ranks, retrieval: Retrieval | None = None):
        super().__init__(teaching.pool, renderer, teaching.sft, teaching.seed, retrieval)
        self._teaching, files = teaching, teaching.files
        # A checkpoint's position counts the answers that were kept then, so they must not change after it.
        self._settled = world.once(lambda: files.retention.exists() and bool(checkpoints(files.folder.parent)))
        if self._settled:
            world.once(files.verify)
        elif not self.settings.teacher.is_student:
            teaching.run(world)

    def begin(self, engine: Engine) -> None:
        if not self._settled and self.settings.teacher.is_student:
            self._teaching.run(engine.world, (engine, self.renderer))
        self._kept = engine.world.once(lambda: self._teaching.files.kept(self.settings.teacher.threshold))

    def _choose(self, position: int, count: int) -> tuple[list[int], int]:
        return places(len(self._kept), self.seed, position, count), position + count

    def _size(self, place: int) -> int:
        return self.pool.record_bytes(self._kept.pool_places[place])

    def _tree(self, place: int, renderer: Renderer, chance: random.Random) -> list[Sample]:
        lesson, reasoning = self._kept[place], self.settings.reasoning
        targets = [(best.turn, best.reasoning if reasoning else None, best.observation) for best in lesson.turns]
        trajectory, turns = self.pool[lesson.place], {best.turn for best in lesson.turns}
        logged = self.retrieval.for_turns(trajectory, turns, renderer, chance) if self.retrieval else []
        samples = _branches(trajectory, renderer, targets, logged)
        if self.settings.learn_prompts:
            supervise_prompts(samples, trajectory, renderer, reasoning)
        return samples
