"""`nextstate plan`."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from nextstate.cli.options import Recipes, Set
from nextstate.runs.recipe import load_recipe


def plan(
    recipes: Recipes, settings: Set = None, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Count a recipe's parameters, estimate its memory per GPU, and say whether it fits. Loads no weights."""
    recipe = load_recipe(recipes, settings or [])
    from nextstate.runs.plan import plan

    result = plan(recipe)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    table = Table("", "", box=None, show_header=False)
    table.columns[1].justify = "right"
    for key in ("parameters", "active_parameters", "trained_parameters"):
        table.add_row(key.replace("_", " "), f"{result[key]:,}")
    if result["memory_gib"] is None:
        verdict = "Memory is estimated for Qwen3.5 models only."
    else:
        table.add_row(f"\nGiB on each of {result['ranks']} x {result['device']}, in {result['stage']}")
        for part, size in (result["memory_gib"] | {"total": result["total_gib"]}).items():
            table.add_row(f"  {part}", f"{size:.1f}")
        verdict = f"It fits in {result['available_gib']:g} GiB, by this estimate."
        if not result["fits"]:
            verdict = (
                f"It does not fit in {result['available_gib']:g} GiB. Raise plan.ranks or parallel.context, "
                "set parallel.recompute or parallel.offload, or lower data.max_tokens."
            )
    Console(markup=False, highlight=False).print(table, verdict)
