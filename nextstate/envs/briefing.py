"""The prompts that an agent is given. They never include a simulation instruction or hidden state."""

import jinja2

from nextstate.data.trajectory import Trajectory
from nextstate.envs.environment import Opening

GIVEN = "given"
"""The tag of a turn that had happened before the agent began."""
NO_OUTPUT = "(no output)"
_PROMPTS = jinja2.Environment(
    loader=jinja2.PackageLoader("nextstate.envs", "prompts"), undefined=jinja2.StrictUndefined, trim_blocks=True
)


def prompt(name: str, **values: object) -> str:
    return _PROMPTS.get_template(f"{name}.jinja").render(values).strip()


def opening_for_agent(trajectory: Trajectory) -> Opening:
    """Return the opening that an agent sees. Turns tagged `given` become part of its initial state."""
    given = [turn for turn in trajectory.turns if GIVEN in turn.tags]
    state = prompt("given", state=trajectory.initial_state, turns=given) if given else trajectory.initial_state
    return Opening(state, trajectory.action_space, tools=trajectory.tools, meta=trajectory.meta)
