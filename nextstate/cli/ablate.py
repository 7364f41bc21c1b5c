"""`nextstate ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from nextstate.cli.options import Recipes, Set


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
    from nextstate.engine.world import join_world
    from nextstate.runs import ablation

    variants = ablation.variants(recipes, settings or [], ablations or [])
    with join_world() as world:
        ablation.ablate(variants, seeds, out, world)
