"""`nextstate inspect`: a corpus's statistics, and one episode as the model will see it."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from nextstate.errors import UserError
from nextstate.progress import printable, progress


def inspect(
    file: Annotated[
        str, typer.Argument(help="Trajectories or logs, named as in data.sources, or a run's folder of prepared data.")
    ],
    episode: Annotated[str, typer.Option(help="The episode to show: its id, or its number from 1.")] = "1",
) -> None:
    """Show domains, lengths and loss-mask categories, and one episode with its loss mask in colour."""
    from nextstate.data.prepared import MANIFEST

    output = Console(markup=False, highlight=False, emoji=False)
    folders = (folder for folder in (Path(file), Path(file, "data")) if (folder / "shards").is_dir())
    if prepared := next((folder for folder in folders if (folder / MANIFEST).is_file()), None):
        _inspect_prepared(prepared, episode, output)
    else:
        _inspect_logs(file, episode, output)


def _inspect_logs(name: str, episode: str, output: Console) -> None:
    from nextstate.data.importers.sources import ImportOptions, Tally, read, resolve
    from nextstate.data.inspection import Survey, episode_text

    survey, tally, shown, number = Survey(), Tally(), None, 0
    with progress("inspect") as advance:
        for trajectory in (one for source in resolve(name) for one in read(source, ImportOptions(), tally)):
            number += 1
            reason = survey.add(trajectory)
            if trajectory.id == episode or (shown is None and str(number) == episode):
                shown = number, trajectory, reason
            advance()
    if tally.dropped or tally.ignored or tally.inferred or tally.passed_over_count:
        tally.show()
    if shown is None:
        advice = f"Give an id, or a number from 1 to {number:,}" if number else "It holds no action with an observation"
        raise UserError(f"{name} has no episode {episode}. {advice}")
    for table in survey.tables():
        output.print(table)
        output.print()
    number, trajectory, reason = shown
    fate = f"prepare drops it: {reason}" if reason else "targets of CPT are green"
    output.print(f"Episode {number:,}, {printable(trajectory.id)}, after the filters; {fate}", soft_wrap=True)
    output.print(episode_text(trajectory), soft_wrap=True, end="")


def _inspect_prepared(folder: Path, episode: str, output: Console) -> None:
    from nextstate.data.inspection import document_text
    from nextstate.data.prepared import Prepared

    if not episode.isdecimal() or not int(episode):
        raise UserError("in prepared data, --episode is the number of a CPT document, from 1")
    prepared = Prepared(folder)
    output.print(prepared.manifest.account.table())
    output.print(f"\nCPT document {episode}; targets are green, ⟦in brackets⟧")
    output.print(document_text(prepared, int(episode) - 1), soft_wrap=True)
