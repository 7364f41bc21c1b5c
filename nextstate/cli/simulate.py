"""The commands that use a model as a simulator: `simulate`, `serve` and `train-agent`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from nextstate.agents.settings import FRESH, parse_settings
from nextstate.cli.options import (
    Controls,
    Handlers,
    LogNames,
    LogTokens,
    MinConfidence,
    Model,
    ModelName,
    ModelTemplate,
    NoLogs,
    chosen_logs,
)
from nextstate.serving.listener import Limits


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
    logs: LogNames = None,
    no_logs: NoLogs = False,
    handlers: Handlers = None,
    log_tokens: LogTokens = None,
    min_confidence: MinConfidence = 0,
) -> None:
    """Type actions and see what the model predicts. Nothing that you type is executed."""
    from nextstate.simulator.simulator import Simulator, type_at

    with Simulator(
        model,
        model_name=model_name,
        template=template,
        logs=chosen_logs(logs, no_logs),
        handlers=handlers,
        log_tokens=log_tokens,
        min_confidence=min_confidence,
    ) as simulator:
        episode = simulator.episode(
            domain, initial_state=initial_state, instruction=instruction, controls=controls or ()
        )
        type_at(episode, reasoning)


def _option(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **more)


_MCP, _START, _LIMITS = "A simulated MCP server", "How episodes start", "Limits"


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in NEXTSTATE_SERVE_API_KEY.")] = "127.0.0.1",
    model_name: ModelName = None,
    template: ModelTemplate = None,
    rollouts: Annotated[bool, typer.Option("--rollouts", help="Also sample for GSPO, and take its weights.")] = False,
    tools: Annotated[str, _option(_MCP, "Offer these tools: a file of schemas, or logs.", metavar="PATH")] = "",
    examples: Annotated[int, _option(_MCP, "Logged calls of each tool to show the model.", min=0)] = 1,
    stdio: Annotated[bool, typer.Option("--stdio", help="Speak MCP on stdio, not HTTP.", rich_help_panel=_MCP)] = False,
    domain: Annotated[str | None, _option(_START, "Default: that of --tools, or the model's first.")] = None,
    initial_state: Annotated[str | None, _option(_START, "Default: that of --tools, or the model's usual.")] = None,
    instruction: Annotated[str, _option(_START, "A simulation instruction for every turn.")] = "",
    hidden_state: Annotated[str, _option(_START, "Facts that only actions uncover.")] = "",
    controls: Controls = None,
    temperature: Annotated[float, _option(_START, "0 is greedy.", min=0, max=2)] = 0.0,
    seed: Annotated[int, _option(_START, "Decides samples and controls.")] = 0,
    max_episodes: Annotated[int, _option(_LIMITS, "Held at once, MCP sessions included.", min=1)] = Limits.episodes,
    idle_seconds: Annotated[int, _option(_LIMITS, "Until an unused episode goes.", min=1)] = int(Limits.idle_seconds),
    max_request_mb: Annotated[int, _option(_LIMITS, "Of a request's body.", min=1)] = Limits.request_bytes >> 20,
    cache_mb: Annotated[int, _option(_LIMITS, "For the states of earlier prompts.", min=0)] = Limits.cache_bytes >> 20,
    max_new_tokens: Annotated[int | None, _option(_LIMITS, "For an answer. Default: 4,096, or GSPO's.", min=1)] = None,
    context: Annotated[int | None, _option(_LIMITS, "In tokens. Default: the model's own.", min=8)] = None,
    logs: LogNames = None,
    no_logs: NoLogs = False,
    handlers: Handlers = None,
    log_tokens: LogTokens = None,
    min_confidence: MinConfidence = 0,
) -> None:
    """Serve a model, logs or both: episodes, a page to try them, an MCP server and OpenAI's chat route."""
    from nextstate.serving import launch

    given = {"domain": domain, "initial_state": initial_state, "controls": controls, "temperature": temperature}
    given |= {"instruction": instruction, "hidden_state": hidden_state, "seed": seed}
    given |= {"min_confidence": min_confidence}
    opening = launch.ServedModel(
        model, model_name, template, chosen_logs(logs, no_logs), handlers, log_tokens, rollouts
    )
    limits = Limits(max_episodes, idle_seconds, max_request_mb << 20, cache_mb << 20, max_new_tokens, context)
    if rollouts:  # the trainer bounds its own requests, and its calls to pause or resume must get through
        limits = replace(limits, requests=1 << 20)
    launch.serve(opening, given, tools, examples, None if stdio else (host, port), limits)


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
    logs: LogNames = None,
    no_logs: NoLogs = False,
    handlers: Handlers = None,
    min_confidence: MinConfidence = 0,
) -> None:
    """Train an agent with GRPO in a simulator, and test it in the real environment. Run again, it resumes."""
    settings = parse_settings(assignments or [])
    from nextstate.agents.transfer import run_transfer

    options = {"model_name": model_name, "template": template, "logs": chosen_logs(logs, no_logs)}
    run_transfer(model, options | {"handlers": handlers, "min_confidence": min_confidence}, agent, tasks, settings, out)
