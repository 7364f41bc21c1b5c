"""For the reference reward: what the first checkpoint predicts for every prompt that the stage will use.

The prompts are known in advance, so they are all answered before the first update. No second model is ever held.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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

    def of(self, step: int) -> list[str | None]:
        return self._read(step)["predictions"]

    def complete(self, world: Ranks, policy: Callable[[], Generator]) -> None:
        """Answer what is not yet on disk. `policy` gives a generator with the weights that the stage starts from."""
        steps = self._prompts.settings.steps
        done = world.once(self._stored)
        if done >= steps:
            return
        position = world.once(lambda: self._read(done)["position"] if done else 0)
        generator = policy()
        work = "gspo: the first checkpoint's answers"
        with world.progress(work, steps, done) as advance, resumable(world, work) as stop_if_warned:
            for step in range(done + 1, steps + 1):
                prompts, position = self._prompts.draw(step, position)
                answers = world.share(prompts, partial(self._answer, generator))
                stored = {"version": VERSION, "position": position, "predictions": answers}
                world.once(partial(write_json, self._file(step), stored))
                advance()
                stop_if_warned()

    def _answer(self, generator: Generator, prompts: list[Prompt]) -> list[str | None]:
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
