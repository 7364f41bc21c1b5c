"""The commands that make data: `record`, `scale`, `world` and `export`."""

import json
import signal
from pathlib import Path
from typing import Annotated

import typer

from nextstate.cli.options import Controls, ModelName, ModelTemplate, Writer, WriterModel, parse_options
from nextstate.errors import UserError
from nextstate.progress import notice

_SIMULATED = "Simulated episodes"


def record(
    domain: Annotated[str, typer.Argument(help="terminal, swe, mcp, search, web, os, android, or a plug-in's.")],
    out: Annotated[Path, typer.Option(help="The trajectory file. Episodes already in it are kept.", dir_okay=False)],
    episodes: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Default: 100, or all of --actions, --tasks or --starts.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Different seeds give different episodes.")] = 0,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the environment.")
    ] = None,
    actions: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Replay these: trajectories, or a JSON list of actions a line."),
    ] = None,
    agent: Annotated[str, typer.Option(metavar="URL", help="Let an LLM on this OpenAI-compatible server act.")] = "",
    agent_model: Annotated[str, typer.Option(metavar="NAME", help="The agent's model on that server.")] = "",
    agent_turns: Annotated[int, typer.Option(min=1, help="The most actions that the agent takes an episode.")] = 20,
    tasks: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The agent's tasks, one a line. Default: it invents them."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Episodes at a time. Default: one a core; 32 if simulated.")
    ] = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Act on your own MCP server, site or device, changing it for real.")
    ] = False,
    model: Annotated[
        str,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="Simulate with this run, model folder, hub id or URL.",
            rich_help_panel=_SIMULATED,
        ),
    ] = "",
    model_name: ModelName = None,
    template: ModelTemplate = None,
    starts: Annotated[
        Path | None,
        typer.Option(help="Initial states and tasks, from `nextstate scale`.", rich_help_panel=_SIMULATED),
    ] = None,
    world: Annotated[
        Path | None,
        typer.Option(help="Search in this `nextstate world`; by rule without --model.", rich_help_panel=_SIMULATED),
    ] = None,
    instruction: Annotated[
        str, typer.Option(help="A simulation instruction for every episode.", rich_help_panel=_SIMULATED)
    ] = "",
    controls: Controls = None,
    temperature: Annotated[
        float, typer.Option(min=0, max=10, help="Of the model's observations.", rich_help_panel=_SIMULATED)
    ] = 0,
) -> None:
    """Record episodes of a real environment, or with --model of a simulated one. Run again, it resumes."""
    from nextstate.envs.acting import Acting, record_episodes

    acting = Acting(episodes, actions, agent, agent_model, agent_turns, tasks)
    if not model and (model_name or template or starts or instruction or controls or temperature):
        raise UserError("--model-name, --template, --starts, --instruction, --control and --temperature need --model")
    options = parse_options(assignments)
    # A `kill` then ends the run as Ctrl-C does, with the finished episodes in the file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if model or world:
        from nextstate.synthesis.simulation import Simulation

        simulation = Simulation(
            domain, model, model_name, template, starts, world, instruction, controls or [], temperature, options
        )
        notice(f"{out}: {simulation.record(acting, seed, out, workers, allow_changes)}, all marked as simulated")
        return
    record_episodes(domain, options, acting, seed, out, workers, allow_changes)


def scale(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Trajectories or logs of one domain.")],
    out: Annotated[Path, typer.Option(help="The file of starts. Those already in it are kept.", dir_okay=False)],
    count: Annotated[int, typer.Option(min=1, max=100_000, help="How many starts.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Different seeds give different starts.")] = 0,
    writer: Writer = "",
    writer_model: WriterModel = "",
) -> None:
    """Turn a few real trajectories into many initial states and tasks. Run again, it resumes."""
    from nextstate.synthesis import scaling

    scaling.scale(data, out, count, seed, writer, writer_model)


def world(
    file: Annotated[Path, typer.Argument(help="The world's SQLite file.", dir_okay=False)],
    seed: Annotated[int, typer.Option(min=0, help="Different seeds give different worlds.")] = 0,
    rows: Annotated[int, typer.Option(min=21, max=20_000, help="In all tables together.")] = 400,
    questions: Annotated[int, typer.Option(min=1, max=20_000)] = 100,
    writer: Writer = "",
    writer_model: WriterModel = "",
    topic: Annotated[str, typer.Option(help="Have the writer design the tables too, on this subject.")] = "",
    score: Annotated[
        Path | None,
        typer.Option(metavar="EPISODES", help="Make nothing: print the F1 of episodes from `record --world FILE`."),
    ] = None,
) -> None:
    """Make a database of invented facts, with questions for a search agent; or score its answers."""
    from nextstate.synthesis.worlds.world import World, create_world, score_episodes

    if score:
        print(json.dumps(score_episodes(World(file), score), indent=2))
    else:
        create_world(file, seed, rows, questions, writer, writer_model, topic)


def export(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Trajectory files, real or simulated.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.", dir_okay=False)],
    as_tool: Annotated[
        bool, typer.Option("--as-tool", help="Write a domain that has no tools as calls of one tool, act.")
    ] = False,
) -> None:
    """Write trajectories as OpenAI chat messages, to train an agent on."""
    from nextstate.synthesis.export import export_chats

    export_chats(files, out, as_tool)
