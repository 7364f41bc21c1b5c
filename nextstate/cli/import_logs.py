"""`nextstate import` and `nextstate proxy`: trajectories from other tools' logs, or from live MCP traffic."""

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
    path: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=JMESPATH", help="Where JSON of your own has its steps, action, observation and so on."
        ),
    ] = None,
    scan_secrets: Annotated[
        bool, typer.Option("--scan-secrets", help="Also replace what Kingfisher's rules find. Needs the secrets extra.")
    ] = False,
) -> None:
    """Turn agent logs into trajectories."""
    from nextstate.data.importers.sources import ImportOptions, import_sources, resolve

    options = ImportOptions(format, domain, _pairs(column), redact, skip_bad, _pairs(path), scan_secrets)
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file, such as {out / 'trajectories.jsonl'}")
    sources = {source.path.resolve(): source for name in paths for source in resolve(name)}
    if (earlier := sources.pop(out.resolve(), None)) and not (earlier.in_folder and _holds_trajectories(out)):
        raise UserError(f"--out {out} is also an input. Write to another file")
    tally = import_sources(list(sources.values()), options, out)
    tally.show()
    notice(f"Wrote {tally.total_episodes:,} episodes with {tally.total_turns:,} turns to {out}")


def proxy(
    out: Annotated[Path, typer.Option(help="The folder that gets one trajectory file for each session.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The command that starts a stdio server.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="A streamable HTTP server, in place of a command.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="A header for --url. $VARIABLES are expanded.")
    ] = None,
    task: Annotated[str, typer.Option(help="The agent's goal, which decides the session's pool.")] = "",
    redact: Annotated[bool, typer.Option(help="Replace secrets and e-mail addresses in what is saved.")] = True,
) -> None:
    """Stand in front of a real MCP server, pass everything through, and save the tool calls as trajectories."""
    from nextstate.envs.mcp.proxy import run_proxy

    run_proxy(out.expanduser(), command or [], url, header or [], task, redact)


def _pairs(given: list[str] | None) -> dict[str, str]:
    return {key.strip().lower(): value for key, _, value in (pair.partition("=") for pair in given or [])}


def _holds_trajectories(path: Path) -> bool:
    """An earlier run's output inside the input folder may be replaced. A log may not."""
    from nextstate.data.trajectory import read_trajectories

    try:
        next(read_trajectories(path), None)
    except UserError:
        return False
    return True
