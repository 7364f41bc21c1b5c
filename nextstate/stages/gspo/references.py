"""For the reference reward: what the first checkpoint predicts for every prompt that the stage will use.

The prompts are known in advance, so they are all answered before the first update. No second model is ever held.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from nextstate.atomic import write_json
from nextstate.engine.loop import resumable
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.inference.generator import Generator
from nextstate.stages.gspo.prompts import Prompt, Prompts

VERSION = 1


class References:
    def __init__(self, folder: Path, prompts: Prompts):
        self._folder, self._prompts = folder, prompts
        self._predictions = lru_cache(4)(lambda draw: self._read(draw)["predictions"])

    def of(self, prompts: Sequence[Prompt]) -> list[str | None]:
        return [self._predictions(prompt.place.draw)[prompt.place.number] for prompt in prompts]

    def complete(self, world: Ranks, policy: Callable[[], Generator | None], served: bool) -> None:
        """Answer what is not yet on disk, in one file for each draw that the stage could make.

        `policy` gives a generator with the weights that the stage starts from: if `served`, on the first rank alone.
        """
        settings = self._prompts.settings
        steps = -(-settings.steps * settings.most_groups // settings.prompts)
        done = world.once(self._stored)
        if done >= steps:
            return
        position = world.once(lambda: self._read(done)["position"] if done else 0)
        generator = policy()
        work = "gspo: the first checkpoint's answers"
        with world.progress(work, steps, done) as advance, resumable(world, work) as stop_if_warned:
            for step in range(done + 1, steps + 1):
                prompts, position = self._prompts.draw(step, position)
                answer = partial(self._answer, generator)
                answers = world.once(partial(answer, prompts)) if served else world.share(prompts, answer)
                stored = {"version": VERSION, "position": position, "predictions": answers}
                world.once(partial(write_json, self._file(step), stored))
                advance()
                stop_if_warned()

    def _answer(self, generator: Generator | None, prompts: list[Prompt]) -> list[str | None]:
        assert generator
        answers: list[str | None] = [None] * len(prompts)
        for index, sampled in generator.generate(self._prompts.request(prompt, -1) for prompt in prompts):
            if sampled.error:
                raise UserError(
                    f"the rollout server refused a reference answer ({sampled.error}). "
                    "Raise its context length, or lower gspo.max_prompt_tokens"
                )
            answers[index] = self._prompts.case(prompts[index], sampled.tokens).prediction
        return answers

    def _stored(self) -> int:
        """How many steps, from the first, have a readable file. The rest are answered again."""
        steps = 0
        with suppress(OSError, ValueError):
            while self._read(steps + 1):
                steps += 1
        return steps

    def _file(self, step: int) -> Path:
        return self._folder / f"step-{step:08}.json"

    def _read(self, step: int) -> dict[str, Any]:
        return json.loads(self._file(step).read_bytes())
