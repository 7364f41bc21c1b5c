"""The commands that measure a model: `eval`, `benchmark`, `improve-template` and `critic`."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from nextstate.cli.options import (
    Data,
    LogNames,
    LogTokens,
    Model,
    ModelName,
    ModelTemplate,
    NoLogs,
    chosen_logs,
    parse_options,
)
from nextstate.errors import UserError
from nextstate.progress import notice

_SERVERS, _JUDGE = "Servers", "LLM judge"
Limit = Annotated[int | None, typer.Option(min=1, help="Use this many trajectories, chosen by the seed.")]


def evaluate(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for predictions, scores and the report.", file_okay=False)],
    logs: LogNames = None,
    no_logs: NoLogs = False,
    log_tokens: LogTokens = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="FILE.py:NAME", help="Also report your reward function. Repeatable.")
    ] = None,
    limit: Limit = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: greedy; 0.6 for benchmark rows.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: the model's own limit; 32,768 for benchmark rows.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the samples and --limit.")] = 0,
    rollout: Annotated[
        bool, typer.Option("--rollout", help="Also feed the model its own predictions, and score by depth.")
    ] = False,
    against: Annotated[Path | None, typer.Option(help="An earlier --out folder, for a paired comparison.")] = None,
    rubric: Annotated[int, typer.Option(min=1, max=2, help="The offline rubric's version. Release 0.1.0 had 1.")] = 2,
    judge: Annotated[
        str | None, typer.Option(metavar="URL", help="Default: the offline rubric.", rich_help_panel=_JUDGE)
    ] = None,
    judge_model: Annotated[str | None, typer.Option(help="The judge's name there.", rich_help_panel=_JUDGE)] = None,
    judge_prompts: Annotated[
        Path | None, typer.Option(help="A folder of DOMAIN/judge_system_prompt.txt.", rich_help_panel=_JUDGE)
    ] = None,
    model_name: Annotated[str | None, typer.Option(help="MODEL's name at its URL.", rich_help_panel=_SERVERS)] = None,
    template: ModelTemplate = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=1000, help="Requests at a time, to each server.", rich_help_panel=_SERVERS)
    ] = 32,
    timeout: Annotated[
        float, typer.Option(min=0.01, help="Seconds to wait for one answer.", rich_help_panel=_SERVERS)
    ] = 600,
) -> None:
    """Measure how well a model predicts observations. Run again, it resumes."""
    from nextstate.evaluation import evaluate as evaluation

    if not math.isfinite(timeout + (temperature or 0)):
        raise UserError("--timeout and --temperature take finite numbers")
    evaluation.evaluate(
        evaluation.EvalOptions(
            model,
            data,
            out,
            model_name=model_name,
            template=template,
            judge=judge,
            judge_model=judge_model,
            judge_prompts=judge_prompts,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            limit=limit,
            seed=seed,
            rollout=rollout,
            against=against,
            rubric=rubric,
            logs=chosen_logs(logs, no_logs),
            log_tokens=log_tokens,
            metrics=metric or (),
            concurrency=concurrency,
            timeout=timeout,
        )
    )


def benchmark(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for the DOMAIN_test.jsonl files.", file_okay=False)],
    limit: Limit = None,
    seed: Annotated[int, typer.Option(help="Decides the middle turns and --limit.")] = 0,
) -> None:
    """Write held-out trajectories as a benchmark in AgentWorldBench's format."""
    from nextstate.data.gathering import gather_trajectories
    from nextstate.evaluation.benchmark import write_benchmark

    counts = write_benchmark(gather_trajectories(data, seed, limit, out), out, seed)
    domains = ", ".join(f"{domain} {count:,}" for domain, count in sorted(counts.items()))
    notice(f"Wrote {counts.total():,} rows to {out}: {domains}")


def improve_template(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for template.jinja and rounds.json.", file_okay=False)],
    writer: Annotated[str, typer.Option(metavar="URL", help="The server whose model proposes new wordings.")],
    writer_model: Annotated[str, typer.Option(help="Its name there.")],
    template: Annotated[
        str, typer.Option(help="What to start from: full, or a FILE.jinja with a task block.")
    ] = "full",
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Proposals to try.")] = 10,
    limit: Annotated[int, typer.Option(min=3, help="Use this many trajectories, chosen by the seed.")] = 60,
    model_name: ModelName = None,
    judge: Annotated[str | None, typer.Option(metavar="URL", help="Default: the offline rubric.")] = None,
    judge_model: Annotated[str | None, typer.Option(help="The judge's name there.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Of MODEL's answers.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Requests at a time, to each server.")] = 32,
    seed: Annotated[int, typer.Option(help="Decides the trajectories and the proposals.")] = 0,
) -> None:
    """Improve a system prompt: propose, score on held-out turns, revise. Run it again to resume."""
    from nextstate.evaluation.improvement import ImprovementOptions, improve

    improve(
        ImprovementOptions(
            model=model,
            model_name=model_name,
            data=data,
            out=out,
            writer=writer,
            writer_model=writer_model,
            judge=judge,
            judge_model=judge_model,
            template=template,
            rounds=rounds,
            limit=limit,
            max_new_tokens=max_new_tokens,
            concurrency=concurrency,
            seed=seed,
        )
    )


def critic(
    model: Model,
    data: Annotated[
        list[str] | None, typer.Argument(metavar="[DATA]...", help="Trajectories or logs to review.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON Lines file for every step's review.", dir_okay=False)] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, help="Flag above this. Default: surprise 6.9, or a server's divergence 0.5.")
    ] = None,
    normal: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help="Set the threshold from these ordinary episodes.")
    ] = None,
    false_alarms: Annotated[
        float, typer.Option(min=1e-6, max=0.5, help="The share of steps like --normal's to flag.")
    ] = 0.02,
    live: Annotated[
        str, typer.Option(metavar="DOMAIN", help="In place of DATA, run each line of standard input for real.")
    ] = "",
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the live environment.")
    ] = None,
    guard: Annotated[
        bool, typer.Option("--guard", help="Show each live action's prediction, and run it only after a y.")
    ] = False,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Act on your own MCP server, site or device, changing it for real.")
    ] = False,
    model_name: ModelName = None,
    template: ModelTemplate = None,
    logs: LogNames = None,
    no_logs: NoLogs = False,
) -> None:
    """Compare what an environment did with what the model expected, and flag the outliers."""
    from nextstate.evaluation.reviewing import ReviewOptions, review_steps
    from nextstate.simulator.simulator import Simulator

    options = ReviewOptions(
        data, out, threshold, normal, false_alarms, live, parse_options(assignments), guard, allow_changes
    )
    review_steps(
        partial(Simulator, model, model_name=model_name, template=template, logs=chosen_logs(logs, no_logs)), options
    )
