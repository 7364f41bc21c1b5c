"""`nextstate convert`."""

from pathlib import Path
from typing import Annotated

import typer


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A checkpoint, a LoRA adapter, or a Hugging Face model.")
    ],
    target: Annotated[Path, typer.Argument(metavar="DST", help="The folder to write.")],
) -> None:
    """Turn a training checkpoint into a Hugging Face folder, or the other way. A LoRA adapter is merged."""
    from nextstate.runs.convert import convert

    convert(source, target)
