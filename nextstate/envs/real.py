"""The base class of real environments: options, an explorer and faults, on top of `reset` and `step`."""

from abc import abstractmethod
from collections.abc import Mapping
from random import Random
from types import MappingProxyType
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from nextstate.envs.environment import Environment, Opening
from nextstate.envs.policy import Moves
from nextstate.errors import UserError, describe_invalid
from nextstate.settings import Settings

MAX_OBSERVATION = 16_000


class EnvironmentFailed(Exception):
    """The environment hung, crashed or broke a limit. The episode is lost, and `reset` starts afresh."""


class SimulationFailed(EnvironmentFailed, UserError):
    """A simulator gave no usable observation. The episode is as it was before the action."""


class EnvironmentOptions(Settings):
    faults: float = Field(0.1, ge=0, le=1)
    """Of the explorer's actions that a fault can break, the share that are first run under a real one."""
    replays: int | None = Field(None, ge=0)
    """How often each episode is run again to see what varies. Default: once, or never if the environment is live."""


class RealEnvironment(Environment):
    """An environment with an explorer. The constructor checks the set-up but starts nothing: `reset` does."""

    Options: ClassVar[type[EnvironmentOptions]] = EnvironmentOptions
    faults: Mapping[str, str] = MappingProxyType({})
    """The faults that `set_fault` can cause, each with the simulation instruction that describes it."""
    live = ""
    """Names the user's own server, site or device, if actions change one. `reset` cannot undo those changes."""
    failed = False
    """Whether the last action failed. `step` sets it."""

    def __init__(self, **options: Any) -> None:
        try:
            self.options: Any = self.Options(**options)
        except ValidationError as error:
            keys = ", ".join(self.Options.model_fields)
            raise UserError(f"{describe_invalid(error)}. The options of {self.domain} are: {keys}") from None

    @abstractmethod
    def explore(self, opening: Opening, random: Random) -> Moves:
        """Yield the seeded explorer's moves. It runs in another process than `step`, so it sees only observations."""

    def set_fault(self, fault: str, active: bool) -> None:
        """Cause one of `faults` for real, or repair it."""
        raise NotImplementedError(f"{self.domain} cannot cause {fault}")

    def output(self, observation: str) -> str:
        """Strip what every observation has, such as a terminal's echo and prompt."""
        return observation


def clip(text: str, limit: int = MAX_OBSERVATION) -> str:
    """Keep the start and the end of a long text, and say how much is missing."""
    if len(text) <= limit:
        return text
    half = limit // 2 - 30
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters cut ...]\n{text[-half:]}"


def allowed(environment: RealEnvironment, allow_changes: bool) -> RealEnvironment:
    """Refuse an environment that would change something of the user's, unless they allowed it."""
    if environment.live and not allow_changes:
        raise UserError(f"this would act on {environment.live} and change it for real. To go on, pass --allow-changes")
    return environment
