"""The recipe's `[data]` section."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from nextstate.data.system_prompt import Template, resolve
from nextstate.settings import Settings

Pool = Literal["test", "validation", "rl", "sft", "cpt"]
POOLS: tuple[Pool, ...] = ("test", "rl", "sft", "cpt")
"""Those with a share of their own. `validation` takes part of the share of `test`."""
ALL_POOLS: tuple[Pool, ...] = get_args(Pool)
StoredTemplate = Annotated[Template, AfterValidator(resolve)]
"""A template whose file is read when the recipe loads, so that the run folder stores its text."""


class PoolShares(Settings):
    """Each pool's share of the tasks. They are divided by their sum."""

    cpt: NonNegativeFloat = 0.6
    """Continued pre-training."""
    sft: NonNegativeFloat = 0.2
    """Supervised fine-tuning."""
    rl: NonNegativeFloat = 0.1
    """Prompts for GSPO."""
    test: NonNegativeFloat = 0.1
    """Held out from every stage and from the tokenizer."""

    @model_validator(mode="after")
    def _not_all_zero(self) -> Self:
        if not self.cpt + self.sft + self.rl + self.test:
            raise ValueError("every share is 0; give at least one pool a share")
        return self


class DataSettings(Settings):
    sources: list[str] = Field(["builtin:terminal"])
    """Trajectories or other tools' logs: files, folders, globs, `hf://datasets/OWNER/NAME` or `builtin:NAME`."""
    record: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Episodes of real environments, by domain, to record with their defaults and add to the sources."""
    documents: dict[str, str] = Field(default_factory=dict)
    """Knowledge corpora for CPT, by name: text files, JSON Lines or Parquet with `text`, or a Megatron `.idx` file."""
    weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How many times an epoch of CPT passes over a domain or a knowledge corpus. One not named here has 1."""
    benchmarks: list[str] = Field(default_factory=list)
    """Evaluation data, named like `sources`. A trajectory that overlaps it is dropped."""
    pools: PoolShares = PoolShares()
    """How tasks are shared between the stages and the test."""
    validation: float | None = Field(None, ge=0, lt=1)
    """The part of `pools.test` that forms the validation pool instead. Default: half, if any stage validates."""
    template: StoredTemplate = "full"
    """The system prompt: `full` for a pretrained model, `compact` for a small one, or a `.jinja` file."""
    vocab_size: int = Field(8192, ge=300)
    """The most tokens in the tokenizer that is trained for a model that starts from scratch."""
    word_pieces: NonNegativeInt | None = None
    """Train a tokenizer made for copying, with this many pieces of words. 0 turns that off."""
    max_tokens: int = Field(32768, ge=16)
    """A longer trajectory keeps its opening turns that fit. A longer knowledge document is split."""
    min_turns: Literal[1, 2] | None = None
    """A trajectory with fewer turns after the filters is dropped. Default: 2."""
    loss_mask: bool = True
    """Leave most echo and boilerplate observations out of the CPT loss. They stay as context."""
    simulated: bool = False
    """Train on trajectories that a simulator wrote, too. They never enter the test pool."""

    @model_validator(mode="after")
    def _something(self) -> Self:
        if not self.sources and not any(self.record.values()):
            raise ValueError("there is nothing to train on; set data.sources or data.record")
        return self

    @property
    def fewest_turns(self) -> int:
        return self.min_turns or 2
