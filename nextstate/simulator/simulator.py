"""A world model as a source of episodes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from nextstate.data.messages import Template
from nextstate.data.prompting import Start
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.real import SimulationFailed
from nextstate.errors import UserError
from nextstate.grounding.opening import LogPaths, is_no_model, open_grounding
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, WorldModel
from nextstate.progress import notice, printable
from nextstate.simulator.control import Control, named_control
from nextstate.simulator.episode import Behaviour, Episode, PredictedTurn


class Simulator:
    def __init__(
        self,
        model: str | Path | WorldModel | None = None,
        *,
        model_name: str | None = None,
        template: Template | None = None,
        max_new_tokens: int | None = None,
        context: int | None = None,
        retries: int = 2,
        logs: LogPaths | None = None,
        handlers: Mapping[str, Callable[..., Any]] | str | Path | None = None,
        errors: Mapping[str, str] | None = None,
        log_tokens: int | None = None,
        min_confidence: float = 0.0,
    ):
        """`model` is a run folder, a model folder, a hub id, or a URL with `model_name` and perhaps `template`.

        `logs` ground it, or answer alone if there is no model. By default they are those that its run carries.
        `handlers` are functions by tool, or a Python file that defines them, and `errors` are texts that the logs lack.
        """
        self._retries, self.min_confidence = retries, _probability(min_confidence)
        grounding = open_grounding(model, logs, handlers, errors)
        if is_no_model(model):
            if model_name or template:
                raise UserError("--model-name and --template go with a URL, not with the logs alone")
            model = None
        elif isinstance(model, str | Path):
            limits = {"max_new_tokens": max_new_tokens, "context": context}
            model = _open(model, model_name, template, log_tokens, limits)
        self.counts: Counter[str] = Counter()
        """Turns `predicted`, `failed` and `unsure`, answers `retried` or `replaced`, and times one `forgot` turns."""
        self._model, self.logs = model, grounding.logs if grounding else None
        if grounding:
            from nextstate.grounding.grounded_model import GroundedModel

            self._ask_for_confidence()
            model = GroundedModel(grounding, model)
            self.counts = model.counts
        assert model
        self.predictor = model
        self._warned: set[str] = set()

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
        min_confidence: float | None = None,
    ) -> Episode:
        """What is left as None is taken from the model's training episodes.

        The agent may be shown `initial_state`, but never `instruction` or `hidden_state`.
        """
        starts = self.predictor.starts
        domain = domain or next(iter(starts), "terminal")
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
        least = self.min_confidence if min_confidence is None else _probability(min_confidence)
        if least:
            self._ask_for_confidence()
        behaviour = Behaviour(
            self.predictor, self.counts, self._retries, temperature, rules, usual.keystroke_seconds, least
        )
        for warning in {*self._mismatches(start, bool(rules))} - self._warned:
            self._warned.add(warning)
            notice(f"warning: {warning}")
        return Episode(behaviour, start, seed)

    def episode_like(self, trajectory: Trajectory, **options: Any) -> Episode:
        """An episode that starts as a recorded one did. `options` are those of `episode`."""
        keys = ("initial_state", "instruction", "action_space", "tools", "demonstrations")
        return self.episode(trajectory.domain, **{key: getattr(trajectory, key) for key in keys} | options)

    def _ask_for_confidence(self) -> None:
        if isinstance(self._model, PromptedModel):
            self._model.generator.scored = True

    def _mismatches(self, start: Trajectory, controlled: bool) -> Iterator[str]:
        """Where this episode's prompt differs from those that the model was trained on."""
        if not self._model:
            if start.instruction or controlled:
                yield "the logs alone cannot follow instructions, hidden state or controls. Give a model for those"
            return
        name, starts = self._model.name, self._model.starts
        if self.logs and start.instruction and not self._model.leads_in(start.domain):
            yield f"the logs answer before {name}, and ignore hidden state and instructions. Try --no-logs"
        if starts and start.domain not in starts:
            yield f"{name} was trained on {', '.join(starts)}, not on {start.domain}"
        elif starts and start.tools and start.tools != starts[start.domain].tools:
            yield f"most of {name}'s training episodes had other tools in their prompt, or none, so it may do worse"
        if starts and start.demonstrations:
            yield f"{name} may do worse with example turns, unless it was trained with them. Try --examples 0"

    def close(self) -> None:
        self.predictor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(
    source: str | Path,
    model_name: str | None,
    template: Template | None,
    log_tokens: int | None,
    limits: dict[str, Any],
) -> WorldModel:
    return PromptedModel(open_generator(source, model_name, template, live=True, **limits), log_tokens=log_tokens)


def _probability(min_confidence: float) -> float:
    if not 0 <= min_confidence <= 1:
        raise UserError(f"the minimum confidence is a probability from 0 to 1, such as 0.9, not {min_confidence}")
    return min_confidence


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
                if isinstance(turn := episode.turns[-1], PredictedTurn) and turn.confidence is not None:
                    notice(f"({turn.source}, {turn.confidence:.0%} sure)")
