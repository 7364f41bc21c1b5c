"""The interface that real environments and the simulator share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Opening:
    """What is known when an episode starts. The fields carry over to its trajectory."""

    initial_state: str = ""
    action_space: str = ""
    instruction: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)


class Environment(ABC):
    """Takes actions as text and returns observations as text. Use it in a `with` block."""

    domain: str

    @abstractmethod
    def reset(self, seed: int = 0) -> Opening:
        """Start a new episode. The same seed gives the same initial state."""

    @abstractmethod
    def step(self, action: str) -> str:
        """Act, and return the observation. An action that fails returns its error as the observation."""

    @abstractmethod
    def close(self) -> None:
        """Release every process and file. Closing twice is harmless."""

    def expand(self, text: str) -> str:
        """Expand a short form, such as a bare command in a terminal, to the full action."""
        return text

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
