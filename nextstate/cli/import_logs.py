"""`nextstate import`: other tools' logs to a trajectory file."""

from pathlib import Path
from typing import Annotated

import typer

from nextstate.errors import UserError
from nextstate.progress import notice


def import_logs(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files, folders, globs or hf://datasets/OWNER/NAME.")
    ],
    out: Annotated[Path, typer.Option(help="The trajectory file to write: .jsonl, .jsonl.gz or .jsonl.xz.")],
    format: Annotated[str | None, typer.Option(help="Read only this format. Default: recognised from content.")] = None,
    domain: Annotated[str | None, typer.Option(help="The domain of every episode. Default: inferred.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=NAME", help="A table's name for action, observation, episode, task or state."),
    ] = None,
    redact: Annotated[bool, typer.Option(help="Replace secrets and e-mail addresses.")] = True,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="List broken records and go on.")] = False,
) -> None:
    """Turn agent logs into trajectories."""
    from nextstate.data.importers.sources import ImportOptions, import_sources, resolve

    columns = {key.strip().lower(): name for key, _, name in (pair.partition("=") for pair in column or [])}
    options = ImportOptions(format, domain, columns, redact, skip_bad)
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file, such as {out / 'trajectories.jsonl'}")
    sources = {source.path.resolve(): source for path in paths for source in resolve(path)}
    if (earlier := sources.pop(out.resolve(), None)) and not (earlier.in_folder and _holds_trajectories(out)):
        raise UserError(f"--out {out} is also an input. Write to another file")
    tally = import_sources(list(sources.values()), options, out)
    tally.show()
    notice(f"Wrote {tally.total_episodes:,} episodes with {tally.total_turns:,} turns to {out}")


def _holds_trajectories(path: Path) -> bool:
    """An earlier run's output inside the input folder may be replaced. A log may not."""
    from nextstate.data.trajectory import read_trajectories

    try:
        next(read_trajectories(path), None)
    except UserError:
        return False
    return True
