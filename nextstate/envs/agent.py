"""An LLM as the policy, and its prompts, which never include a simulation instruction or hidden state.

The LLM replies in plain text with a fenced action, so the server needs no tool calling.
"""

import re
import threading
from random import Random
from typing import TYPE_CHECKING

import jinja2

from nextstate.data.markup import END_THINK
from nextstate.data.trajectory import Trajectory
from nextstate.endpoint.reply import RequestFailed
from nextstate.endpoint.settings import SEEDS
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.policy import Move, Moves, Outcome, phrase
from nextstate.envs.real import EnvironmentFailed
from nextstate.progress import notice

if TYPE_CHECKING:  # the SDK is slow to import, and exporting needs only the prompts
    from nextstate.endpoint.client import Endpoint

GIVEN = "given"
"""The tag of a turn that had happened before the agent began."""
NO_OUTPUT = "(no output)"
_PROMPTS = jinja2.Environment(
    loader=jinja2.PackageLoader("nextstate.envs", "prompts"), undefined=jinja2.StrictUndefined, trim_blocks=True
)
MAX_REMINDERS = 2
_FENCED = re.compile(r"^ *(`{3,})[^\n`]*\n(.*?)\n? *\1 *$", re.DOTALL | re.MULTILINE)
_DONE = re.compile(r"\**DONE\b[*.:!]*")


def prompt(name: str, **values: object) -> str:
    return _PROMPTS.get_template(f"{name}.jinja").render(values).strip()


def opening_for_agent(trajectory: Trajectory) -> Opening:
    """Return the opening that an agent sees. Turns tagged `given` become part of its initial state."""
    given = [turn for turn in trajectory.turns if GIVEN in turn.tags]
    state = prompt("given", state=trajectory.initial_state, turns=given) if given else trajectory.initial_state
    return Opening(state, trajectory.action_space, tools=trajectory.tools, meta=trajectory.meta)


class Agent:
    def __init__(self, endpoint: "Endpoint", environment: Environment, turns: int) -> None:
        self._endpoint, self._environment, self._turns = endpoint, environment, turns
        self._lock = threading.Lock()
        self.unusable = 0
        """The number of replies with neither an action nor DONE."""

    def act(self, task: str, opening: Opening, random: Random) -> Moves:
        """Pursue `task`, or one that the model invents if it is empty."""
        system = {"role": "system", "content": prompt("environment", domain=self._environment.domain, opening=opening)}
        moves, reminders, report = 0, 0, ""
        try:
            if not task:
                theme = phrase(random)
                task = self._ask([system, {"role": "user", "content": prompt("invent", theme=theme)}], random)
            messages = [system, {"role": "user", "content": prompt("act", task=task)}]
            while moves < self._turns and reminders <= MAX_REMINDERS:
                reply = self._ask(messages, random)
                action = next((block[2].strip() for block in _FENCED.finditer(reply)), "")
                if action and not (moves and _DONE.match(reply)):  # a closing answer may be fenced too
                    answer = (yield Move(self._environment.expand(action), stateful=None)) or NO_OUTPUT
                    moves, reminders = moves + 1, 0
                elif moves and "DONE" in reply:
                    report = _DONE.sub("", reply, count=1).strip()
                    break
                else:
                    with self._lock:
                        self.unusable += 1
                    answer, reminders = prompt("remind"), reminders + 1
                messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]
        except RequestFailed as error:
            if not moves:
                raise EnvironmentFailed(f"the agent's request failed: {error}") from None
            # Usually the context is full. The turns so far are worth keeping.
            notice(f"an episode ends after {moves} turns, as the agent's request failed: {error}")
        return Outcome(task, report)

    def _ask(self, messages: list[dict[str, str]], random: Random) -> str:
        reply = self._endpoint.ask(messages, seed=random.randrange(SEEDS))
        return reply.content.rpartition(END_THINK)[2].strip()
