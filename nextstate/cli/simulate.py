"""`nextstate simulate`: type actions at a model."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from nextstate.cli.options import Controls, Model, ModelName, ModelTemplate
from nextstate.progress import notice, printable


def simulate(
    model: Model,
    domain: Annotated[str | None, typer.Option(help="Default: the first that the model was trained on.")] = None,
    initial_state: Annotated[
        str | None, typer.Option(help="Default: the one that its training episodes shared.")
    ] = None,
    instruction: Annotated[str, typer.Option(help="A simulation instruction for every turn.")] = "",
    controls: Controls = None,
    reasoning: Annotated[bool, typer.Option("--reasoning", help="Show the model's reasoning too.")] = False,
    model_name: ModelName = None,
    template: ModelTemplate = None,
) -> None:
    """Type actions and see what the model predicts. Nothing that you type is executed."""
    from nextstate.envs.real import SimulationFailed
    from nextstate.simulator.simulator import Simulator

    with Simulator(model, model_name=model_name, template=template) as simulator, suppress(EOFError, KeyboardInterrupt):
        episode = simulator.episode(
            domain, initial_state=initial_state, instruction=instruction, controls=controls or ()
        )
        notice(f"Simulating {episode.domain}. {episode.reset().initial_state}")
        notice("/undo takes back an action, /reset starts again, and Ctrl-D quits.")
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line == "/reset":
                episode.reset()
            elif line == "/undo":
                episode.rewind(min(1, len(episode.turns)))
            elif line.strip():
                try:
                    observation = episode.step(line)
                except SimulationFailed as error:
                    notice(printable(f"({error}. This action is left out of the history)"))
                    continue
                if reasoning and episode.turns[-1].reasoning:
                    notice(printable(f"(reasoning: {episode.turns[-1].reasoning})"))
                print(printable(observation), flush=True)
