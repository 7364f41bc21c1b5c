"""`run`, `train` and `prepare`: the commands that take recipes and fill a run folder."""

from pathlib import Path
from typing import Annotated

import typer

from nextstate.cli.options import Recipes, Set
from nextstate.errors import UserError
from nextstate.runs.recipe import load_recipe
from nextstate.settings import STAGES, StageName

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
    from nextstate.data.prepared import Prepared
    from nextstate.engine.world import join_world
    from nextstate.runs.pipeline import open_run, train_stage
    from nextstate.runs.report import evaluate_run

    with join_world() as world, open_run(recipe, out, world, STAGES) as folder:
        Prepared(folder.data).pool("test")  # if it is empty, say so before training
        for stage in STAGES:
            train_stage(recipe, stage, folder, world)
        world.once(lambda: evaluate_run(out, recipe.eval, recipe.seed))


def train(
    recipes: Recipes,
    stage: Annotated[StageName, typer.Option(help="The stage to train.")],
    out: Out,
    settings: Set = None,
) -> None:
    """Train one stage, from the last one finished in the run folder. Also runs as `torchrun -m nextstate train`."""
    recipe = load_recipe(recipes, settings or [])
    from nextstate.engine.world import join_world
    from nextstate.runs.pipeline import open_run, train_stage

    with join_world() as world, open_run(recipe, out, world, [stage]) as folder:
        train_stage(recipe, stage, folder, world)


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
    from nextstate.data.preparation.run import prepare_shard
    from nextstate.engine.world import Ranks
    from nextstate.runs.folder import RunFolder
    from nextstate.runs.pipeline import open_run, teach_ahead, tokenizer_source

    if shard is None:
        with open_run(recipe, out, Ranks()) as folder:
            return teach_ahead(recipe, folder) if teach else None
    if teach:
        raise UserError("--teach needs all the data, so give it to the run that merges, without --shard")
    if any(recipe.data.record.values()):
        raise UserError("--shard cannot record. Run `nextstate record` first, and put data.sources for data.record")
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise UserError(f"--shard {shard}: write it as I/N, such as 0/8")
    prepare_shard(recipe.data, tokenizer_source(recipe), RunFolder(out).data, recipe.seed, int(index), int(count))
