"""`nextstate train-agent`: RL for an agent in the simulator, and its test in the real environment."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.table import Table

from nextstate.agents.settings import FRESH, REAL, AgentSettings
from nextstate.cli.options import ModelName, ModelTemplate
from nextstate.errors import UserError, describe_invalid
from nextstate.progress import notice

_ROWS = {
    "before": "real, before training",
    "after": "real, after training",
    "gain": "real gain, paired by task",
    "after_simulated": "simulated, after training",
}


def train_agent(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The world model to train in, or `real` for the real environment.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the agent and its report.", file_okay=False)],
    agent: Annotated[
        str, typer.Option(help="A causal language model's folder or hub id, a run folder, or `fresh` for a tiny one.")
    ] = FRESH,
    tasks: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A task file. Default: built-in terminal tasks.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as steps, seed, faults or test_faults: docs/agents.md."),
    ] = None,
    model_name: ModelName = None,
    template: ModelTemplate = None,
) -> None:
    """Train an agent with GRPO in a simulator, and test it in the real environment. Run again, it resumes."""
    settings = _settings(assignments or [])
    if model == REAL and (model_name or template):
        raise UserError("--model-name and --template go with a URL, not with the real environment")
    from transformers.utils.logging import disable_progress_bar

    from nextstate.agents import transfer

    disable_progress_bar()
    with ExitStack() as stack:
        simulator = None
        if model != REAL:
            simulator = transfer.open_simulator(model, settings, model_name=model_name, template=template)
            stack.enter_context(simulator)
        report = transfer.train_agent(simulator, agent, tasks, settings, out)
    _show(report)
    notice(f"the agent is in {out / 'model'}, and these figures in {out / 'report.json'}")


def _settings(assignments: list[str]) -> AgentSettings:
    if bare := [each for each in assignments if "=" not in each]:
        raise UserError(f"--set {bare[0]}: write it as key=value, such as steps=100")
    try:
        return AgentSettings.model_validate(dict(each.split("=", 1) for each in assignments))
    except ValidationError as error:
        keys = ", ".join(key for key in AgentSettings.model_fields if key != "version")
        raise UserError(f"--set {describe_invalid(error)}. The keys are: {keys}") from None


def _show(report: dict[str, Any]) -> None:
    table = Table(
        f"{report['after']['episodes']} held-out tasks", "solved", "95% interval", "failed", "cut off", box=None
    )
    for key, label in _ROWS.items():
        if row := report.get(key):
            interval = "{:.1%} to {:.1%}".format(*row["interval"]) if row["interval"] else ""
            table.add_row(
                label, f"{row['success']:.1%}", interval, str(row.get("failed", "")), str(row.get("cut_off", ""))
            )
    Console().print(table)
    print(
        "training: {episodes:,} episodes, {solved:,} solved, {failed:,} failed, {cut_off:,} cut off".format(
            **report["training"]
        )
    )
