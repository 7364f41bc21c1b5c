"""The `eval` section of a recipe."""

from pydantic import Field

from nextstate.endpoint.settings import Url
from nextstate.settings import Settings


class EvalSettings(Settings):
    trajectories: int = Field(200, ge=1)
    """Each stage predicts every turn of this many test trajectories, greedily."""
    sampled_trajectories: int = Field(100, ge=0)
    """GSPO and the stage before it are also sampled on this many, to compare their reward. 0 leaves that out."""
    samples: int = Field(2, ge=1)
    """Samples for each turn in that comparison."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The longest answer, reasoning included. Default: 4,096 or `gspo.max_new_tokens`, whichever is more."""
    log_turns: int = Field(20_000, ge=0)
    """A run without logs of its own is also shown grounded in this many training turns. 0 leaves that out."""
    urls: list[Url] = Field(default_factory=list)
    """Servers like GSPO's, which load each stage's model in turn and answer for it. Default: the ranks answer."""
