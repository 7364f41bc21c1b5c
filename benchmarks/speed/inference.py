"""Greedy decoding. A random model soon repeats itself, so drafting is off in all but the case that measures it."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.speed.bench import CORPUS, Bench, Result
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import train_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories
from nextstate.engine.settings import StageSettings
from nextstate.engine.stage import NextToken, run_update
from nextstate.envs.policy import WORDS
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.model.checkpoint import Progress
from nextstate.model.completion import Request
from nextstate.model.config import ModelConfig
from nextstate.model.forest import Sample, common_prefix
from nextstate.model.sampler import sampler_for
from nextstate.model.state import extend
from nextstate.model.weights import Shapes

without_drafts = partial(mock.patch, "nextstate.model.drafting.LONGEST", 0)


def decoding(bench: Bench) -> Iterator[Result]:
    model = bench.ours()
    for rows in (1, 8):
        prompts = np.random.default_rng(0).integers(bench.shape.vocab_size, size=(rows, 32)).tolist()
        ours, peer = (
            partial(sample_all, model, [Request(prompt, 128) for prompt in prompts]),
            _peer(bench, prompts, 128),
        )
        with without_drafts():
            difference = _compare(bench, ours(), peer())
            seconds = bench.in_turn(ours, peer)
        yield Result(
            f"decoding: {rows} x 128",
            "generate",
            seconds,
            difference,
            *decoding_work(bench.shape, bench.shapes, rows, 128, bench.dtype.itemsize),
        )


def simulator_step(bench: Bench) -> Iterator[Result]:
    """Ours starts from the trajectory and renders it, as an episode does. The peer is handed the tokens."""
    _, trajectory = terminal_log(Renderer(bench.tokenizer, "compact"), 8192)
    with mock.patch("nextstate.model.loading.default_device", lambda: bench.device):
        # The cache keeps nothing itself, so each timed step starts from the state of the turn before, which is held.
        generator: Any = open_generator(bench.folder, live=True, max_new_tokens=64, cache_bytes=0)
    model, last, renderer = PromptedModel(generator), len(trajectory.turns) - 1, generator.renderer
    held = model.submit(Query(trajectory, last - 1)).result()
    peer = _peer(bench, [renderer.prompt(renderer.history(trajectory), -1, True)], 64)

    def ours() -> str:
        return model.submit(Query(trajectory, last)).result().raw

    with without_drafts():
        # The tokenizer knows few of the model's tokens, so they are compared as ids.
        generation = generator.submit(GenerationRequest(model.messages.prompt(trajectory, last))).result()
        difference = _compare(bench, [generation.tokens], peer())
        assert generation.usage["prompt_tokens_details"]["cached_tokens"] == held.state.length
        del generation
        seconds = bench.in_turn(ours, peer)
    model.close()
    yield Result(
        "simulator step: 64 after 8K",
        "generate",
        seconds,
        difference,
        *decoding_work(bench.shape, bench.shapes, 1, 64, bench.dtype.itemsize),
    )


def copying(bench: Bench) -> Iterator[Result]:
    """The model first learns one page by heart: a list of 60 rows, of which 3 differ from the page in its prompt."""
    bench, chance = bench.for_training(), random.Random(0)

    def row(number: int) -> str:
        role = chance.choice(["link", "button", "checkbox", "StaticText"])
        return f"\t[{number}] {role} '{' '.join(chance.sample(WORDS, chance.randint(1, 3)))}'\n"

    before = list(map(row, range(60)))
    changed = chance.sample(range(60), 3)
    after = [row(number) if number in changed else line for number, line in enumerate(before)]
    turns = [Turn(action="click(7)", observation="".join(page)) for page in (before, after)]
    trajectory = Trajectory(id="page", domain="web", turns=turns)
    renderer = Renderer(train_tokenizer([trajectory], 8192, "compact"), "compact")
    history = renderer.history(trajectory)
    prompt, page = history.tokens[: history.answers[1][0]], history.tokens[history.answers[1][0] :]

    engine, progress = bench.engine(StageSettings()), Progress()
    for _ in range(300):
        if run_update(engine, NextToken([[Sample.completing(prompt, page)]]), progress, 1e-3, 0.01)["loss"] < 0.02:
            break
    with engine.sampling():
        (state,) = extend(engine.model, [None], [prompt[:-1]])  # an episode has read its history already
        drafted = partial(sample_all, engine.model, [Request(prompt[-1:], len(page), state=state)])

        def plain() -> list[list[int]]:
            with without_drafts():
                return drafted()

        assert drafted() == plain() == [page]
        seconds = bench.in_turn(drafted, plain)
    flops, _ = decoding_work(bench.shape, bench.shapes, 1, len(page), bench.dtype.itemsize)
    yield Result(f"a page of {len(page)}, 5% of its rows new", "no drafts", seconds, "same tokens", flops)


def terminal_log(renderer: Renderer, tokens: int) -> tuple[str, Trajectory]:
    """Real turns, end to end, until they have this many tokens: as text, and as a trajectory."""
    trajectory = Trajectory(id="log", domain="terminal", turns=[])
    for turn in chain.from_iterable(each.turns for each in read_trajectories(CORPUS)):
        trajectory.turns.append(turn)
        if (history := renderer.history(trajectory)).asked[-1] >= tokens:
            break
    return renderer.decode(history.tokens), trajectory


def sample_all(model: Any, requests: list[Request]) -> list[list[int]]:
    return [each.tokens for each in sorted(sampler_for(model, ()).generate(requests), key=lambda each: each.index)]


def _peer(bench: Bench, prompts: list[list[int]], new_tokens: int) -> Callable[[], list[list[int]]]:
    """`generate`, with whichever of its ways to run experts is fastest here."""
    tokens = torch.tensor(prompts, device=bench.device)

    def run(peer: Any) -> list[list[int]]:
        return peer.generate(tokens, max_new_tokens=new_tokens, do_sample=False)[:, -new_tokens:].tolist()

    # batched_mm copies an expert's weights for every token, which a long prompt has no memory for.
    ways = ["grouped_mm", "eager", *(["batched_mm"] if tokens.numel() <= 256 else [])]
    return bench.fastest(partial(run, bench.peer(way)) for way in ways)


def _compare(bench: Bench, ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]]) -> str:
    """In bf16, rounding soon tips one of a random model's near-ties, and the texts then part for good."""
    shared = [common_prefix(np.array(a), np.array(b)) for a, b in zip(ours, theirs, strict=True)]
    assert ours == theirs or (bench.on_gpu and max(shared) > 0), f"the texts part after {shared} tokens"
    return "same tokens" if ours == theirs else f"same for {np.mean(shared):.0f} tokens"


def decoding_work(shape: ModelConfig, shapes: Shapes, rows: int, steps: int, itemsize: int) -> tuple[float, float]:
    """The arithmetic, and the bytes of weights that are read if rows choose their experts independently."""
    experts = sum(np.prod(size) for name, size in shapes.items() if ".experts." in name)
    looked_up = shape.vocab_size * shape.hidden_size * (not shape.tie_word_embeddings)
    dense, share = (
        sum(map(np.prod, shapes.values())) - experts - looked_up,
        shape.num_experts_per_tok / (shape.num_experts or 1),
    )
    used = 1 - (1 - share) ** rows
    return 2 * (dense + experts * share) * rows * steps, (dense + used * experts) * itemsize * steps
