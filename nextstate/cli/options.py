"""Arguments and options that several commands share, and what reads them."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from nextstate.data.system_prompt import Template
from nextstate.errors import UserError

Recipes = Annotated[
    list[str], typer.Argument(metavar="RECIPE...", help="Shipped names or TOML files. Later ones overlay earlier ones.")
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overlay one key, such as cpt.steps=100.")
]
Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run folder, a model folder, a hub id, an OpenAI-compatible URL, or none."),
]
ModelName = Annotated[str | None, typer.Option(help="The model's name, if MODEL is a URL.")]
ModelTemplate = Annotated[
    Template | None, typer.Option(help="The system prompt for a URL's model: full (default), compact or FILE.jinja.")
]
_GROUNDING = "Grounding"
LogNames = Annotated[
    list[str] | None,
    typer.Option(
        "--logs", metavar="PATH", help="Answer from these logs too. Default: the run's own.", rich_help_panel=_GROUNDING
    ),
]
NoLogs = Annotated[bool, typer.Option("--no-logs", help="Use the model alone.", rich_help_panel=_GROUNDING)]
Handlers = Annotated[
    Path | None,
    typer.Option(metavar="FILE.py", help="Run this file, for its HANDLERS and ERRORS.", rich_help_panel=_GROUNDING),
]
LogTokens = Annotated[
    int | None,
    typer.Option(
        min=0, help="For logged turns in a prompt. Default: as in training, or 2,000.", rich_help_panel=_GROUNDING
    ),
]
MinConfidence = Annotated[
    float,
    typer.Option(min=0, max=1, help="Refuse an answer that is less likely to be right.", rich_help_panel=_GROUNDING),
]
Controls = Annotated[
    list[str] | None,
    typer.Option("--control", metavar="NAME[=SHARE]", help="Disturb turns: errors, pagination, partial or batches."),
]
Data = Annotated[
    list[str],
    typer.Argument(metavar="DATA...", help="Trajectories, logs, benchmark rows, or a run folder for its test pool."),
]
Writer = Annotated[str, typer.Option(metavar="URL", help="Let an LLM on this OpenAI-compatible server write them.")]
WriterModel = Annotated[str, typer.Option(metavar="NAME", help="The writer's model on that server.")]


def chosen_logs(logs: list[str] | None, no_logs: bool) -> list[str] | None:
    """None stands for the logs that the model's run carries."""
    if logs and no_logs:
        raise UserError("give --logs or --no-logs, not both")
    return [] if no_logs else logs or None


def parse_options(assignments: list[str] | None) -> dict[str, Any]:
    options = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment}: expected key=value")
        try:
            # Anything but a list stays text, which the option's own type then reads.
            options[key] = json.loads(value) if value.startswith("[") else value
        except ValueError:
            raise UserError(f'--set {key}: write a list as JSON, like ["a", "b"]') from None
    return options
