"""A trajectory as chat messages: a system prompt, then actions as the user and observations as the assistant."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nextstate.data import system_prompt
from nextstate.data.actions import canonical
from nextstate.data.markup import Markup
from nextstate.data.system_prompt import Template
from nextstate.data.trajectory import Trajectory, Turn

Message = dict[str, str]
LOGGED = "\n<|logged|>"
"""Opens the logged turns that follow an action. Like every `<|...|>`, it is escaped in users' text."""


@dataclass(frozen=True)
class Evidence:
    """A turn of the logs that an answer rests on, or that a model is shown."""

    episode: str
    turn: int
    """Counted from 0."""
    action: str
    observation: str


@dataclass(frozen=True)
class Shown:
    """What a model is shown of the logs, after an action."""

    draft: str
    """What the logs alone would answer."""
    turns: Sequence[Evidence] = ()
    """The nearest logged turns, the nearest first."""


class Messages:
    """Needs no tokenizer, so it serves remote models too."""

    def __init__(self, template: Template = "full", markup: Markup | None = None, respell: bool = False):
        """`respell` puts actions in their canonical form, which those of prepared data already have."""
        self.template = system_prompt.resolve(template)
        self.markup = markup or Markup()
        self._spelled = canonical if respell else str
        self._last_system: tuple[list[str], str] = [], ""

    def system(self, trajectory: Trajectory) -> str:
        """Task description, action space, initial state, demonstrations and simulation instruction."""
        one = trajectory
        parts = [one.domain, one.action_space, one.initial_state, one.instruction]
        parts += [repr(one.tools), *map(repr, one.demonstrations)]  # a copy, in which 1 is not True and order counts
        if (last := self._last_system)[0] != parts:  # neighbouring trajectories mostly start alike
            last = self._last_system = parts, self._system(trajectory)
        return last[1]

    def _system(self, trajectory: Trajectory) -> str:
        escape = self.markup.escape
        return system_prompt.render(
            self.template,
            domain=escape(trajectory.domain),
            action_space=escape(trajectory.action_space),
            tools=[escape(json.dumps(tool, ensure_ascii=False)) for tool in trajectory.tools],
            tool_names=[escape(str(tool.get("name", ""))) for tool in trajectory.tools],
            initial_state=escape(trajectory.initial_state),
            demonstrations=[(self.user(turn), self.assistant(turn)) for turn in trajectory.demonstrations],
            instruction=escape(trajectory.instruction),
        )

    def user(self, turn: Turn) -> str:
        """The bare action, unless there is more to say or a chat template would trim it."""
        text = self._spelled(turn.action)
        if turn.state or turn.instruction or text != text.strip():
            parts = {"state": turn.state, "instruction": turn.instruction, "action": text}
            text = "\n".join(f"<{name}>{part}</{name}>" for name, part in parts.items() if part or name == "action")
        return self.markup.escape(text)

    def assistant(self, turn: Turn) -> str:
        return self.markup.wrap(turn.observation)

    def logged(self, shown: Shown | None, budget: int, count_tokens: Callable[[str], int]) -> str:
        """The text that follows an action: the nearest logged turns and the draft, as far as `budget` tokens allow.

        The farthest turns are left out first. If the draft alone is too long, its start is shown.
        """

        def text(turns: list[tuple[str, str]], draft: str) -> str:
            return LOGGED + system_prompt.logged_turns(turns, draft, brief=self.template == "compact")

        if not (shown and budget):
            return ""
        escape, most = self.markup.escape, 20 * budget  # no tokenizer need read more characters than could fit
        pairs = [(escape(self._spelled(turn.action)), escape(turn.observation[:most])) for turn in shown.turns]
        draft = escape(shown.draft[:most])
        for count in range(len(pairs), -1, -1):
            if (tokens := count_tokens(whole := text(pairs[:count], draft))) <= budget:
                return whole
        while draft := draft[: int(len(draft) * 0.9 * budget / tokens)]:
            if (tokens := count_tokens(whole := text([], draft))) <= budget:
                return whole
        return ""

    def prompt(self, trajectory: Trajectory, turn: int) -> list[Message]:
        """The messages that ask for the observation of `turn`, counted from 0."""
        messages = [{"role": "system", "content": self.system(trajectory)}]
        for earlier in trajectory.turns[:turn]:
            messages.append({"role": "user", "content": self.user(earlier)})
            messages.append({"role": "assistant", "content": self.assistant(earlier)})
        return [*messages, {"role": "user", "content": self.user(trajectory.turns[turn])}]
