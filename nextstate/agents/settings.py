"""The settings of `nextstate train-agent`. Importing them needs no torch."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from nextstate.errors import UserError, describe_invalid
from nextstate.settings import Settings

FRESH = "fresh"
REAL = "real"


class AgentSettings(Settings):
    version: Literal[1] = 1
    """The format version of the output folder."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """Decides the first weights, the built-in training tasks, the faults and every sample."""
    steps: PositiveInt = 50
    """GRPO updates."""
    prompts: PositiveInt = 4
    """Tasks in an update."""
    group: int = Field(8, ge=2)
    """Episodes of each task."""
    learning_rate: PositiveFloat | None = None
    """Default: 1e-3 for an agent of up to 20M parameters. For a larger one 2e-6, or 2e-5 with LoRA."""
    lora_rank: NonNegativeInt = 0
    """Train adapters of this rank on every linear layer but the head. 0 trains all the weights."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the starting agent."""
    max_action_tokens: PositiveInt = 64
    max_new_tokens: PositiveInt | None = None
    """For each of the world model's answers. Default: a run folder's `eval.max_new_tokens`, or else the simulator's."""
    drill_steps: NonNegativeInt | None = None
    """Default: 1500 for a fresh agent, and 0 for any other."""
    faults: float = Field(0, ge=0, le=1)
    """The share of the agent's actions under a fault, in training."""
    test_faults: float = Field(0, ge=0, le=1)
    """The same in the test, where the faults are real."""
    test_tasks: int = Field(200, ge=2, le=100_000)
    """The most held-out tasks to test on."""
    checkpoint_every: PositiveInt = 10


def parse_settings(assignments: list[str]) -> AgentSettings:
    if bare := [each for each in assignments if "=" not in each]:
        raise UserError(f"--set {bare[0]}: write it as key=value, such as steps=100")
    try:
        return AgentSettings.model_validate(dict(each.split("=", 1) for each in assignments))
    except ValidationError as error:
        keys = ", ".join(key for key in AgentSettings.model_fields if key != "version")
        raise UserError(f"--set {describe_invalid(error)}. The keys are: {keys}") from None
