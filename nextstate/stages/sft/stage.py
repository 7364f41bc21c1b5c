"""SFT: reasoning, then the tagged observation, for all turns of a trajectory in one pass.

History keeps no reasoning, so each turn is a sample of its own. The forest makes the history their common trunk.
"""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nextstate.data.reasoning import rule_written
from nextstate.data.rendering import Renderer
from nextstate.data.system_prompt import for_sft
from nextstate.data.trajectory import Trajectory
from nextstate.engine.engine import Engine
from nextstate.engine.saving import checkpoints
from nextstate.engine.stage import NextToken, Stage, Update
from nextstate.engine.world import Ranks
from nextstate.model.forest import Sample, common_prefix
from nextstate.stages.order import draw_rates, places, take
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
) -> list[Sample]:
    """One sample for each turn, with rule-written reasoning. If some turns have their own, only those are used.

    Unless `learn_rule`, rule-written reasoning is context and not a target. `logged` is the text after each action.
    """
    given = {index: turn.reasoning for index, turn in enumerate(trajectory.turns) if turn.reasoning}
    if not given and not learn_rule:
        return observation_samples(trajectory, renderer, reasoning, logged)
    return _branches(
        trajectory,
        renderer,
        _targets(trajectory, given.items() or enumerate(rule_written(trajectory)), reasoning),
        logged,
    )


def observation_samples(
    trajectory: Trajectory, renderer: Renderer, reasoning: bool, logged: Sequence[str] = ()
) -> list[Sample]:
    """One sample for each turn, whose targets are the tagged observation alone. Any reasoning is rule-written."""
    samples = _branches(
        trajectory, renderer, _targets(trajectory, enumerate(rule_written(trajectory)), reasoning), logged
    )
    for sample, turn in zip(samples, trajectory.turns, strict=True):
        sample.supervised[: -len(renderer.completion(turn.observation, None))] = False
    return samples


def supervise_prompts(samples: Sequence[Sample], trajectory: Trajectory, renderer: Renderer, reasoning: bool) -> None:
    """Make targets of what each sample's prompt adds to the history before it: its action and its logged turns."""
    history = renderer.history(trajectory)
    trunk, ends = np.array(history.tokens), [0, *(end for _, end in history.answers)]
    for sample in samples:
        stop = sample.supervised.argmax() - len(renderer.cues[reasoning])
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


class Sft(Stage):
    def __init__(
        self,
        pool: Sequence[Trajectory],
        renderer: Renderer,
        settings: SftSettings,
        seed: int,
        retrieval: Retrieval | None = None,
    ):
        self.retrieval = retrieval
        self.pool, self.renderer, self.settings, self.seed = pool, renderer, settings, seed
        self._wordings = [renderer.using(template) for template in for_sft(renderer.messages.template)]

    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        chance = random.Random(f"{self.seed} {step}")
        trees = self._trees(chance.choices(self._wordings, k=self.settings.batch_trajectories), chance)
        yield NextToken(trees, self.settings.length_discount)

    def _trees(self, renderers: list[Renderer], chance: random.Random) -> list[list[Sample]]:
        """The next trajectories' samples, one trajectory for each renderer. Advances the position."""
        settings = self.settings
        taken, self.position = take(self.pool, self.seed, self.position, len(renderers), draw_rates(settings.weights))
        trees = []
        for trajectory, renderer in zip(taken, renderers, strict=True):
            logged: list[str] = []
            if self.retrieval:
                trajectory, logged = self.retrieval.draw(trajectory, renderer, chance)
            trees.append(turn_samples(trajectory, renderer, settings.reasoning, settings.learn_rule_reasoning, logged))
            if settings.learn_prompts:
                supervise_prompts(trees[-1], trajectory, renderer, settings.reasoning)
        return trees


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

    def _trees(self, renderers: list[Renderer], chance: random.Random) -> list[list[Sample]]:
        trees, reasoning = [], self.settings.reasoning
        chosen = places(len(self._kept), self.seed, self.position, len(renderers))
        self.position += len(chosen)
        for lesson, renderer in zip(map(self._kept.__getitem__, chosen), renderers, strict=True):
            targets = [(best.turn, best.reasoning if reasoning else None, best.observation) for best in lesson.turns]
            trajectory, turns = self.pool[lesson.place], {best.turn for best in lesson.turns}
            logged = self.retrieval.for_turns(trajectory, turns, renderer, chance) if self.retrieval else []
            trees.append(_branches(trajectory, renderer, targets, logged))
            if self.settings.learn_prompts:
                supervise_prompts(trees[-1], trajectory, renderer, reasoning)
        return trees
