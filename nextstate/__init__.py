"""Train language world models: predict what an environment returns for an agent's action."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nextstate.agents.task_env import TaskEnv
    from nextstate.agents.tasks import Check, Task, read_tasks, terminal_tasks
    from nextstate.envs.real import SimulationFailed
    from nextstate.envs.registry import make_environment
    from nextstate.model.loading import load_model
    from nextstate.simulator.critic import ActionRefused, Critic
    from nextstate.simulator.episode import Episode, Unsure
    from nextstate.simulator.simulator import Simulator
    from nextstate.synthesis.worlds.world import World

__all__ = [
    "ActionRefused",
    "Check",
    "Critic",
    "Episode",
    "SimulationFailed",
    "Simulator",
    "Task",
    "TaskEnv",
    "Unsure",
    "World",
    "load_model",
    "make_environment",
    "read_tasks",
    "terminal_tasks",
]
_HOMES = {
    "ActionRefused": "nextstate.simulator.critic",
    "Check": "nextstate.agents.tasks",
    "Critic": "nextstate.simulator.critic",
    "Episode": "nextstate.simulator.episode",
    "SimulationFailed": "nextstate.envs.real",
    "Simulator": "nextstate.simulator.simulator",
    "Task": "nextstate.agents.tasks",
    "TaskEnv": "nextstate.agents.task_env",
    "Unsure": "nextstate.simulator.episode",
    "World": "nextstate.synthesis.worlds.world",
    "load_model": "nextstate.model.loading",
    "make_environment": "nextstate.envs.registry",
    "read_tasks": "nextstate.agents.tasks",
    "terminal_tasks": "nextstate.agents.tasks",
}


def __getattr__(name: str) -> Any:
    """Public names load on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'nextstate' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
