"""The commands that train a model, and that plan, compare, convert and check its training."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from nextstate.cli.options import Recipes, Set
from nextstate.runs.recipe import load_recipe
from nextstate.settings import StageName

Out = Annotated[Path, typer.Option(help="The run folder.")]


def run(
    out: Out,
    recipes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE]...", help="Shipped names or TOML files. Default: quickstart."),
    ] = None,
    settings: Set = None,
) -> None:
    """Prepare data, train CPT, SFT and GSPO, evaluate and report. Run it again to resume."""
    recipe = load_recipe(recipes or ["quickstart"], settings or [])
    from nextstate.runs.pipeline import run_recipe

    run_recipe(recipe, out)


def train(
    recipes: Recipes,
    stage: Annotated[StageName, typer.Option(help="The stage to train.")],
    out: Out,
    settings: Set = None,
) -> None:
    """Train one stage, from the last one finished in the run folder. Also runs as `torchrun -m nextstate train`."""
    recipe = load_recipe(recipes, settings or [])
    from nextstate.runs.pipeline import train_one_stage

    train_one_stage(recipe, stage, out)


def prepare(
    recipes: Recipes,
    out: Out,
    settings: Set = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Do only share I (from 0) of N, as in a job array. A run without it merges."),
    ] = None,
    teach: Annotated[
        bool, typer.Option("--teach", help="Also ask SFT's teacher now, so that no GPU waits for it later.")
    ] = False,
) -> None:
    """Filter, split, mask and tokenise the recipe's data into a run folder."""
    recipe = load_recipe(recipes, settings or [])
    from nextstate.runs.pipeline import prepare_run

    prepare_run(recipe, out, shard, teach)


def plan(
    recipes: Recipes,
    settings: Set = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="The run folder, whose data and metrics are used if it has any.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 on a problem, or if it does not fit.")] = False,
) -> None:
    """Check a recipe before a run, and estimate its epochs, hours, disk and memory. Loads no weights."""
    recipe = load_recipe(recipes, settings or [])
    from nextstate.runs.plan import show_plan

    show_plan(recipe, out, as_json, check)


def job(
    recipes: Recipes,
    stage: Annotated[StageName, typer.Option(help="The stage that the job trains.")],
    out: Out,
    settings: Set = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="Default: up to 8.")] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="The nodes that a running job has.")] = None,
    training_nodes: Annotated[int | None, typer.Option(min=1, help="Default: enough for plan.ranks.")] = None,
) -> None:
    """Print a Slurm job's nodes, trainers and servers as bash variables, for the scripts in slurm/."""
    from nextstate.runs.job import show_job

    show_job(load_recipe(recipes, settings or []), stage, out, gpus_per_node, nodes, training_nodes)


def ablate(
    recipes: Recipes,
    out: Annotated[Path, typer.Option(help="The folder for the runs and ablations.json.", file_okay=False)],
    ablations: Annotated[
        list[str] | None,
        typer.Option(
            "--ablation", metavar="OVERLAY", help="A shipped one, such as no-cpt, or a TOML file. Default: all shipped."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Runs of each variant, from the recipe's seed up.")] = 3,
    settings: Set = None,
) -> None:
    """Train a recipe with and without each of its parts, over seeds, and compare. Run it again to resume."""
    from nextstate.runs.ablation import run_study

    run_study(recipes, settings or [], ablations or [], seeds, out)


def convert(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A checkpoint, a LoRA adapter, or a Hugging Face model.")
    ],
    target: Annotated[Path, typer.Argument(metavar="DST", help="The folder to write, or a file named *.gguf.")],
    kind: Annotated[
        Literal["f32", "bf16", "q8_0"] | None,
        typer.Option(
            "--type", case_sensitive=False, help="A GGUF file's weights. Default: bf16 if SRC's are, else f32."
        ),
    ] = None,
) -> None:
    """Turn a checkpoint into a Hugging Face folder or back, or either into a GGUF file. A LoRA adapter is merged."""
    from nextstate.runs.convert import convert, newest_of

    words = [source, str(target), *context.args]  # a shell expands checkpoints/step-* to several
    convert(newest_of(words[:-1]), Path(words[-1]), kind)


def doctor(
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: cuda if there is one.")] = None,
) -> None:
    """Check each kernel's outputs and gradients against its reference, on this device."""
    from nextstate.kernels import doctor

    doctor.doctor(device)
