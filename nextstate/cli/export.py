"""`nextstate export`: trajectories as chat data for training an agent."""

from pathlib import Path
from typing import Annotated

import typer

from nextstate.cli.options import check_not_an_input
from nextstate.progress import notice


def export(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Trajectory files, real or simulated.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.", dir_okay=False)],
    as_tool: Annotated[
        bool, typer.Option("--as-tool", help="Write a domain that has no tools as calls of one tool, act.")
    ] = False,
) -> None:
    """Write trajectories as OpenAI chat messages, to train an agent on."""
    from nextstate.data.trajectory import read_trajectories
    from nextstate.synthesis.export import write_chats

    check_not_an_input(out, files)
    counts = write_chats((trajectory for file in files for trajectory in read_trajectories(file)), out, as_tool)
    notice(f"{out}: " + ", ".join(f"{count:,} {what}" for what, count in counts.items()))
