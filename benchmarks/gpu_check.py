"""Train, sample and evaluate the 35B's layer shapes on one GPU, and compare peak memory with `nextstate plan`'s.

    python -m benchmarks.gpu_check          a layer of each kind, and the vocabulary: needs 80 GB, and 11 GB of disk
    python -m benchmarks.gpu_check --tiny   the same code at a small shape, on a CPU if there is no GPU

Weights and tokens are random, and every input is as long as the recipe allows, which is the case that `plan` estimates.
Each part runs in a process of its own. It exits with 1 if a peak is outside `BOUNDS`.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import nextstate
from nextstate.data.prompting import Prompting
from nextstate.data.tokenizer import load_tokenizer, train_tokenizer
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.engine.engine import Engine, Tree
from nextstate.engine.stage import NextToken, run_update
from nextstate.engine.world import Ranks
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.model.checkpoint import Progress
from nextstate.model.completion import Request
from nextstate.model.config import ModelConfig
from nextstate.model.forest import Sample
from nextstate.model.loading import default_device, open_weights, skeleton
from nextstate.model.sampler import sampler_for
from nextstate.model.weights import Initial
from nextstate.runs.pipeline import make_engine
from nextstate.runs.plan import plan
from nextstate.runs.recipe import Recipe, load_recipe
from nextstate.runs.report import load_local
from nextstate.scoring.judge import OfflineJudge

BOUNDS = (0.6, 1.2)
"""A peak as a share of the plan's. An estimate that is too low loses a job, and one that is too high wastes GPUs."""
LAYERS = ModelConfig(num_hidden_layers=2, full_attention_interval=2)
_TINY_SIZES = {"vocab_size": 2048, "hidden_size": 128, "num_experts": 32, "head_dim": 64, "num_attention_heads": 4}
_TINY_SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "moe_intermediate_size": 64}
TINY = LAYERS.model_copy(update=_TINY_SIZES | {"linear_key_head_dim": 32, "linear_value_head_dim": 32})
_SHIPPED = Path(nextstate.__file__).parent / "data/corpora/terminal.jsonl.xz"


def write_model(config: ModelConfig, folder: Path) -> None:
    tokenizer = train_tokenizer(list(islice(read_trajectories(_SHIPPED), 50)), 600, "compact")
    weights = Initial(config, 0, tokenizer.eos_token_id)
    weights.write(folder, skeleton(weights.config).shapes, quiet=True)
    tokenizer.save_pretrained(folder)
    Prompting(template="compact", reasoning=False).write(folder)


def recipe_for(folder: Path, tiny: bool) -> Recipe:
    tokens, answer, prompts, turns = (2048, 16, 2, 32) if tiny else (16_384, 512, 16, 256)
    gpu = torch.cuda.is_available()
    memory = torch.cuda.get_device_properties(0).total_memory / 2**30 if gpu else 16
    settings = [
        f"model.init={folder}",
        f"data.max_tokens={tokens}",
        f"parallel={{micro_batch_tokens={tokens}, precision='{'bf16' if gpu else 'fp32'}'}}",
        "sft.steps=0",
        f"gspo={{prompts={prompts}, max_new_tokens={answer}}}",
        f"eval={{trajectories={turns}, max_new_tokens={answer}}}",
        f"plan={{ranks=1, device='{'cuda' if gpu else 'cpu'}', memory_gib={memory}}}",
    ]
    return load_recipe([], [*settings, "parallel.recompute=selective"])


def _learn(engine: Engine, trees: list[Tree]) -> int:
    figures = run_update(engine, NextToken(trees), Progress(), 1e-5, 0.0)
    assert math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"]), figures
    return int(figures["tokens"])


def _start(recipe: Recipe, count: int) -> tuple[Engine, np.ndarray]:
    """An engine, and `count` random sequences of the longest length."""
    weights = open_weights(Path(recipe.model.init))
    sequences = np.random.default_rng(0).integers(weights.config["vocab_size"], size=(count, recipe.data.max_tokens))
    return make_engine(weights, recipe.cpt, recipe.parallel, Ranks(device=default_device())), sequences


def train(recipe: Recipe) -> str:
    engine, sequences = _start(recipe, 2)
    trees: list[Tree] = [[Sample(tokens, np.ones(len(tokens), dtype=bool))] for tokens in sequences]
    return f"{sum(_learn(engine, trees) for _ in range(2)):,} tokens in 2 updates"


def sample(recipe: Recipe) -> str:
    """Rollouts beside the trainer's weights and optimiser, then an update on two of their groups."""
    gspo = recipe.gspo
    engine, prompts = _start(recipe, gspo.prompts)
    requests = [
        Request(prompt, gspo.max_new_tokens, 1.0, seed=seed)
        for prompt in prompts.tolist()
        for seed in range(gspo.group_size)
    ]
    with engine.sampling():
        answers = {each.index: each.tokens for each in sampler_for(engine.model, ()).generate(requests)}
    assert [len(answers[index]) for index in range(len(requests))] == [gspo.max_new_tokens] * len(requests)
    samples = [Sample.completing(request.prompt, answers[index]) for index, request in enumerate(requests)]
    _learn(engine, [samples[start : start + gspo.group_size] for start in (0, gspo.group_size)])
    return f"{len(answers):,} rollouts of {gspo.max_new_tokens:,} tokens, and an update"


def evaluate(recipe: Recipe) -> str:
    tokenizer, turn = load_tokenizer(recipe.model.init), next(read_trajectories(_SHIPPED)).turns[0]
    words = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).strip().isalpha()]
    random, length = np.random.default_rng(0), recipe.data.max_tokens - 200

    def text() -> str:
        return tokenizer.decode(tokenizer.encode(tokenizer.decode(random.choice(words, 2 * length)))[:length])

    held_out = [
        Trajectory(id=str(number), domain="terminal", initial_state=text(), turns=[turn])
        for number in range(recipe.eval.trajectories)
    ]
    model, limit = load_local(Path(recipe.model.init)), recipe.eval.max_new_tokens
    results = predict_and_judge(model, every_turn(held_out, 0), OfflineJudge(), 0.0, limit)
    assert not any(result.failed for result in results)
    return f"{len(results):,} turns judged"


def measured(part: Callable[[Recipe], str], recipe: Recipe) -> tuple[str, float, float]:
    """What the part did, its seconds, and the process's peak in GiB: on a GPU, its tensors and the CUDA context."""
    started, done = time.perf_counter(), part(recipe)
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return done, time.perf_counter() - started, peak / 2**30


def check(folder: Path, tiny: bool) -> dict[str, float]:
    """Print a line for each part, and return its peak as a share of the plan's."""
    write_model(TINY if tiny else LAYERS, folder)
    planned, shares = plan(recipe := recipe_for(folder, tiny)), {}
    estimates = [planned["stages"]["cpt"], planned["stages"]["gspo"], planned["evaluation"]]
    for part, estimate in zip((train, sample, evaluate), (each["memory_gib"] for each in estimates), strict=True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            done, seconds, peak = process.submit(measured, part, recipe).result()
        shares[part.__name__] = share = peak / estimate
        print(f"{part.__name__:9}{peak:6.2f} GiB, {share:.0%} of the plan's {estimate:.2f}: {done}, in {seconds:.0f} s")
    return shares


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    small = parser.parse_args().tiny
    if not (small or torch.cuda.is_available()):
        sys.exit("There is no GPU. Give --tiny to run on a CPU.")
    with TemporaryDirectory() as scratch:
        if wrong := [
            name for name, share in check(Path(scratch), small).items() if not BOUNDS[0] <= share <= BOUNDS[1]
        ]:
            sys.exit(f"The plan's memory is wrong for: {', '.join(wrong)}")
