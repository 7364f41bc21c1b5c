"""A very small recipe, for tests that train. The fixtures `corpus` and `base_run` are in conftest.py."""

import json

from nextstate.engine.world import Ranks
from nextstate.runs.pipeline import open_run, train_stage
from nextstate.runs.recipe import load_recipe
from nextstate.settings import STAGES

_SMALL = [
    "data.vocab_size=1000",
    "data.pools={cpt=3, sft=3, rl=2, test=1}",
    "data.max_tokens=100",
    "model.shape.num_experts=16",
    "model.shape.num_experts_per_tok=2",
    "model.shape.num_hidden_layers=2",
    "model.shape.full_attention_interval=2",
    "model.shape.max_position_embeddings=262144",  # episodes in tests run past data.max_tokens
    "cpt.batch_tokens=250",
    "gspo.prompts=5",
    "gspo.minibatches=2",
    "gspo.max_new_tokens=24",
    *(f"{stage}.{key}" for stage in STAGES for key in ("steps=4", "checkpoint_every=2", "learning_rate=1e-3")),
    *(f"{stage}.{key}" for stage in STAGES for key in ("validate_every=0", "keep_best=false", "patience=0")),
]


def small_settings(corpus, *more):
    """What to overlay on `smoke`."""
    return [*_SMALL, f"data.sources=['{corpus}']", *more]


def small_recipe(corpus, *more):
    return load_recipe(["smoke"], small_settings(corpus, *more))


def train_stages(world, recipe, out, stages=STAGES):
    with open_run(recipe, out, world, stages) as run:
        for stage in stages:
            train_stage(recipe, stage, run, world)
    return out


def train_alone(recipe, out, stages=STAGES):
    return train_stages(Ranks(), recipe, out, stages)


def metrics(out, stage, start=1):
    """The logged lines from step `start` on. That of step 0 has validation's figures alone."""
    lines = map(json.loads, (out / stage / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["step"] >= start]
