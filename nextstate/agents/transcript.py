"""An episode as the agent's chat: the goal and observations are the user's messages, and actions are its replies.

Tokens are only ever appended, so those that are trained on are exactly those that were sampled.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import jinja2

from nextstate.data.rendering import Renderer
from nextstate.envs.real import clip

MAX_OBSERVATION = 2000
_PROMPTS = jinja2.Environment(loader=jinja2.PackageLoader("nextstate.agents", "prompts"), trim_blocks=True)
_FENCED = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)


def system_prompt(domain: str, **opening: Any) -> str:
    return _PROMPTS.get_template("system.jinja").render(domain=domain, **opening).strip()


@dataclass
class Transcript:
    tokens: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)
    """1 for each token that the agent wrote. Only those are trained on."""

    def add(self, tokens: list[int], own: bool = False) -> None:
        self.tokens += tokens
        self.own += [int(own)] * len(tokens)


class AgentRenderer(Renderer):
    """Replies are opened as a template writes them in history, so the agent acts without reasoning."""

    def opening(self, system: str, goal: str) -> list[int]:
        escape = self.markup.escape
        return self.encode(self._before_system + escape(system) + self._before_first + escape(goal)) + self.cues[False]

    def observation(self, text: str) -> list[int]:
        return self.encode(self._before_next + self.markup.escape(clip(text, MAX_OBSERVATION))) + self.cues[False]

    def reply(self, action: str) -> list[int]:
        return self.encode(self.markup.escape(action) + self._end)

    def action(self, reply: list[int]) -> str | None:
        """None for a reply that was cut off. Chat models fence their commands whatever they are told."""
        if not reply or reply[-1] not in self.stop_tokens:
            return None
        text = self.markup.unescape(self.decode(reply[:-1]))
        return (fenced[1] if (fenced := _FENCED.search(text)) else text).strip()
