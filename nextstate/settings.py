"""What all sections of a recipe share: their base class, and the names of the stages."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

StageName = Literal["cpt", "sft", "gspo"]
STAGES: tuple[StageName, ...] = get_args(StageName)


class Settings(BaseModel):
    """Unknown keys are refused, so a typing mistake cannot pass as a default. A key's docstring is its manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
