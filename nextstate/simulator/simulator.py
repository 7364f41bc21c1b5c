"""A world model as a source of episodes."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from nextstate.data.messages import Template
from nextstate.data.prompting import Start
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.real import SimulationFailed
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, WorldModel
from nextstate.progress import notice, printable
from nextstate.simulator.control import Control, named_control
from nextstate.simulator.episode import Behaviour, Episode


class Simulator:
    def __init__(
        self,
        model: str | Path | WorldModel,
        *,
        model_name: str | None = None,
        template: Template | None = None,
        max_new_tokens: int | None = None,
        context: int | None = None,
        retries: int = 2,
    ):
        """`model` is a run folder, a model folder, a hub id, or a URL with `model_name` and perhaps `template`."""
        if isinstance(model, str | Path):
            model = _open(model, model_name, template, {"max_new_tokens": max_new_tokens, "context": context})
        self.predictor, self._retries = model, retries
        self.counts: Counter[str] = Counter()
        """Over all episodes: turns `predicted` and `failed`, answers `retried`, and times that one `forgot` turns."""
        self._domains = set(self.predictor.starts)

    def episode(
        self,
        domain: str | None = None,
        *,
        initial_state: str | None = None,
        instruction: str = "",
        hidden_state: str = "",
        action_space: str | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        demonstrations: Sequence[Turn] = (),
        controls: Sequence[str | Control] = (),
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Episode:
        """What is left as None is taken from the model's training episodes.

        The agent may be shown `initial_state`, but never `instruction` or `hidden_state`.
        """
        starts = self.predictor.starts
        domain = domain or next(iter(starts), "terminal")
        if starts and domain not in self._domains:
            self._domains.add(domain)
            notice(f"warning: {self.predictor.name} was trained on {', '.join(starts)}, not on {domain}")
        usual = starts.get(domain, Start(keystroke_seconds=1.0 if domain == "terminal" else None))
        hidden = f"Hidden state, to be revealed only as actions uncover it:\n{hidden_state}" if hidden_state else ""
        start = Trajectory(
            id=f"{domain}-simulated-{seed}",
            domain=domain,
            source="simulated",
            simulated=True,
            action_space=usual.action_space if action_space is None else action_space,
            initial_state=usual.initial_state if initial_state is None else initial_state,
            instruction="\n\n".join(filter(None, [instruction, hidden])),
            tools=list(usual.tools if tools is None else tools),
            demonstrations=list(demonstrations),
            meta={"model": self.predictor.name},
            turns=[],
        )
        given = [controls] if isinstance(controls, str) else controls
        rules = [named_control(each) if isinstance(each, str) else each for each in given]
        behaviour = Behaviour(self.predictor, self.counts, self._retries, temperature, rules, usual.keystroke_seconds)
        return Episode(behaviour, start, seed)

    def episode_like(self, trajectory: Trajectory, **options: Any) -> Episode:
        """An episode that starts as a recorded one did. `options` are those of `episode`."""
        keys = ("initial_state", "instruction", "action_space", "tools", "demonstrations")
        return self.episode(trajectory.domain, **{key: getattr(trajectory, key) for key in keys} | options)

    def close(self) -> None:
        self.predictor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(source: str | Path, model_name: str | None, template: Template | None, limits: dict[str, Any]) -> WorldModel:
    return PromptedModel(open_generator(source, model_name, template, live=True, **limits))


def type_at(episode: Episode, reasoning: bool) -> None:
    """Take each line of standard input as an action, and print the prediction."""
    with suppress(EOFError, KeyboardInterrupt):
        notice(f"Simulating {episode.domain}. {episode.reset().initial_state}")
        notice("/undo takes back an action, /reset starts again, and Ctrl-D quits.")
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line == "/reset":
                episode.reset()
            elif line == "/undo":
                episode.rewind(min(1, len(episode.turns)))
            elif line.strip():
                try:
                    observation = episode.step(line)
                except SimulationFailed as error:
                    notice(printable(f"({error}. This action is left out of the history)"))
                    continue
                if reasoning and episode.turns[-1].reasoning:
                    notice(printable(f"(reasoning: {episode.turns[-1].reasoning})"))
                print(printable(observation), flush=True)
