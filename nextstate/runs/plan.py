"""What a recipe needs of its hardware, worked out without loading any weights."""

import json
import math
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from nextstate.engine.engine import compute_dtype
from nextstate.engine.memory import Workload, estimate
from nextstate.engine.settings import check_layout
from nextstate.errors import UserError
from nextstate.model.loading import hybrid_config, read_config, skeleton, with_adapters
from nextstate.model.sampler import MAX_ROWS, MAX_TOKENS
from nextstate.runs.recipe import Recipe
from nextstate.settings import STAGES, StageName

GIB = 2**30


def plan(recipe: Recipe) -> dict[str, Any]:
    """Memory is that of the stage that needs most, on its longest input. A model of another architecture gets none."""
    hardware, model_settings = recipe.plan, recipe.model
    if model_settings.init:
        described = read_config(model_settings.init)
    else:
        described = model_settings.shape.for_tokens(recipe.data.vocab_size).to_hugging_face()
    config, model = hybrid_config(described), skeleton(described)
    dtype = compute_dtype(recipe.parallel.precision, torch.device("cpu"))
    if hardware.device == "cuda" and recipe.parallel.precision == "auto":
        dtype = torch.bfloat16
    parameters = sum(map(math.prod, model.shapes.values()))
    result: dict[str, Any] = {
        "parameters": parameters,
        "active_parameters": config.active(model.shapes) if config else parameters,
    }
    if model_settings.lora_rank:
        with_adapters(model, model_settings.lora_rank, 1.0, dtype)
    result["trained_parameters"] = sum(each.numel() for each in model.parameters() if each.requires_grad)
    stages = [name for name in STAGES if getattr(recipe, name).steps]
    if not stages:
        raise UserError("every stage has steps = 0, so there is nothing to plan")
    for name in stages:
        check_layout(recipe.parallel, getattr(recipe, name), config, hardware.ranks)
    result |= {"ranks": hardware.ranks, "device": hardware.device, "available_gib": hardware.memory_gib}
    if config is None:
        return result | {"stage": None, "memory_gib": None, "total_gib": None, "fits": None}
    by_stage = {name: estimate(model, config, recipe.parallel, _workload(recipe, name, dtype)) for name in stages}
    stage = max(by_stage, key=lambda name: sum(by_stage[name].values()))
    total = sum(by_stage[stage].values()) / GIB
    parts = {part: size / GIB for part, size in by_stage[stage].items()}
    return result | {"stage": stage, "memory_gib": parts, "total_gib": total, "fits": total <= hardware.memory_gib}


def _workload(recipe: Recipe, name: StageName, dtype: torch.dtype) -> Workload:
    """A tree is never split, so the largest micro-batch may be one tree of more than `micro_batch_tokens`."""
    ranks, gspo, tree, sampled = recipe.plan.ranks, recipe.gspo, recipe.data.max_tokens, 0
    if name == "sft":  # each observation stands in the trunk and in its branch
        teacher = recipe.sft.teacher
        tree += max(tree, teacher.turns * teacher.max_new_tokens if teacher.model else 0)
    elif name == "gspo":
        prompts = -(-gspo.prompts // ranks)
        tree = min(tree, gspo.max_prompt_tokens)
        sampled = (
            min(prompts * tree, max(tree, MAX_TOKENS)) + min(prompts * gspo.group_size, MAX_ROWS) * gspo.max_new_tokens
        )
        sampled *= not gspo.server.urls
        tree += gspo.group_size * gspo.max_new_tokens
    tokens = max(tree, recipe.parallel.micro_batch_tokens)
    return Workload(ranks, recipe.plan.device, dtype, getattr(recipe, name).optimizer, tokens, sampled)


def show_plan(recipe: Recipe, as_json: bool) -> None:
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
