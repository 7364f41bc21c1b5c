"""Greedy decoding beside llama.cpp's server, which runs a GGUF export of the same weights on as many threads."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFWriter
from torch import Tensor

from benchmarks.llama_cpp import LlamaServer, llama_server
from benchmarks.speed.bench import SHAPES, SMOLLM2, Bench, Result
from benchmarks.speed.inference import decoding_work, sample_all, terminal_log, without_drafts
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.opening import open_generator
from nextstate.model import gguf_weights
from nextstate.model.completion import Request
from nextstate.model.config import ModelConfig
from nextstate.model.forest import common_prefix
from nextstate.model.fused import decoding_batch
from nextstate.model.loading import locate, materialize, skeleton
from nextstate.model.state import extend
from nextstate.model.weights import Initial, Shapes, Weights
from nextstate.runs.gguf_export import export_gguf

_GREEDY = {"temperature": 0, "samplers": ["temperature"], "ignore_eos": True, "return_tokens": True}


def obstacle(bench: Bench) -> str:
    """Why these cases cannot run, or an empty string."""
    if bench.on_gpu:
        return "they compare CPUs"
    return "" if shutil.which("llama-server") else "llama-server is not on PATH"


def decoding(bench: Bench) -> Iterator[Result]:
    _write(file := bench.folder / "model.gguf", bench.weights, bench.shape, bench.shapes, "f32")
    model = bench.ours()
    for rows in (1, 8):
        prompts = np.random.default_rng(0).integers(bench.shape.vocab_size, size=(rows, 32)).tolist()
        ours = partial(sample_all, model, [Request(prompt, 128) for prompt in prompts])
        with without_drafts(), _servers(file, rows, 256) as servers:
            peers = [partial(_complete, server, prompts, 128) for server in servers]
            difference = _agreement(ours(), [reply["tokens"] for reply in [peer() for peer in peers][-1]])
            own, *others = bench.in_turn(ours, *peers)
        work = decoding_work(bench.shape, bench.shapes, rows, 128, 4)
        yield Result(f"decoding: {rows} x 128", servers[0].build, (own, min(others)), difference, *work)


def wide_decoding(bench: Bench, shape: ModelConfig = SHAPES["cuda"]) -> Iterator[Result]:
    """Four of the 35B's layers and its head, in bf16. Each side holds 9 GB.

    Only the steps after the prompt are timed, the peer's by its own clock. Rounding soon tips a random model's choice,
    so ours reads the peer's tokens, and its own choices are compared with them.
    """
    weights, file, steps = _Tiled(shape), bench.folder / "wide.gguf", 16
    _write(file, weights, shape, skeleton(weights.config).shapes, "bf16")
    model = materialize(weights, bench.device, torch.bfloat16)
    prompt = np.random.default_rng(0).integers(shape.vocab_size, size=8).tolist()
    (state,) = extend(model, [None], [prompt])

    def ours(tokens: list[int]) -> list[int]:
        batch, choices = decoding_batch(model), []
        batch.join([state])
        for token in tokens:
            batch.step(torch.tensor([token]))
            choices.append(int(batch.logits.numpy().argmax()))
        return choices

    with _servers(file, 1, 256) as servers:
        peers = [partial(_complete, server, [prompt], steps + 1) for server in servers]
        tokens = [peer() for peer in peers][-1][0]["tokens"]
        same = np.equal(ours(tokens[:-1]), tokens[1:]).sum()
        assert 2 * same > steps, f"the two sides choose the same token in only {same} of {steps} steps"
        rounds = [
            (
                bench.rested(partial(ours, tokens[:-1])),
                *(peer()[0]["timings"]["predicted_ms"] / 1000 for peer in peers),
            )
            for _ in range(bench.repeats)
        ]
    file.unlink()
    own, *others = np.median(rounds, axis=0).tolist()
    case, work = f"decoding in bf16, 4 layers of the 35B: 1 x {steps}", decoding_work(shape, model.shapes, 1, steps, 2)
    yield Result(case, servers[0].build, (own, min(others)), f"same choice in {same} of {steps}", *work)


def simulator_step(bench: Bench) -> Iterator[Result]:
    """Both sides get the messages of one real turn after another, and keep their own caches. Neither may stop early."""
    folder, steps = locate(SMOLLM2), 64
    export_gguf(str(folder), file := bench.folder / "smollm2.gguf")
    generator: Any = open_generator(folder, live=True, max_new_tokens=steps)
    generator.renderer = generator.renderer.using("compact")
    generator.renderer.stop_tokens = frozenset()
    start = len(terminal_log(generator.renderer, 4096)[1].turns) - 1
    trajectory = terminal_log(generator.renderer, 6000)[1]
    chats = [generator.renderer.messages.prompt(trajectory, start + turn) for turn in range(bench.repeats + 2)]

    def ours(chats: Iterator[Any]) -> Any:
        return generator.submit(GenerationRequest(next(chats))).result()

    def theirs(server: LlamaServer, chats: Iterator[Any]) -> Any:
        return server.post("/v1/chat/completions", messages=next(chats), max_tokens=steps, **_GREEDY)

    with generator, without_drafts(), _servers(file, 1, 8192) as servers:
        mine = partial(ours, iter(chats))
        peers = [partial(theirs, server, iter(chats)) for server in servers]
        for side in (mine, *peers):
            side()  # reads the history
        answer, replies = mine(), [peer() for peer in peers]
        for usage in (answer.usage, *(reply["usage"] for reply in replies)):
            assert usage["prompt_tokens"] == answer.usage["prompt_tokens"] and usage["completion_tokens"] == steps
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 4000
        # They part at the end of the answer, if not before: the peer goes on by banning the stop token.
        same = len(commonprefix([answer.text, replies[0]["choices"][0]["message"]["content"]]))  # noqa: RUF071
        assert same, "the texts part at once"
        own, *others = bench.in_turn(mine, *peers)
    config, shapes = generator.model.config, generator.model.shapes
    flops, traffic = decoding_work(config, shapes, 1, steps, 2)
    traffic += steps * 4096 * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    case = f"SmolLM2, a simulator step: {steps} after 4K"
    yield Result(case, servers[0].build, (own, min(others)), f"same for {same} characters", flops, traffic)


def _write(file: Path, weights: Weights, shape: ModelConfig, shapes: Shapes, kind: gguf_weights.GgufType) -> None:
    """With plain words for tokens: a random model would write invalid UTF-8, which the server refuses to return."""
    with closing(GGUFWriter(file, gguf_weights.architecture(shape))) as writer:
        gguf_weights.describe(writer, shape, kind)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([f"w{number}" for number in range(shape.vocab_size)])
        writer.add_token_merges(["w 0"])
        gguf_weights.write_weights(writer, weights, shape, shapes, kind)


@contextmanager
def _servers(file: Path, rows: int, context: int) -> Iterator[list[LlamaServer]]:
    """One with flash attention and one without. Which is faster depends on the case, and the faster counts."""
    options = f"--threads {torch.get_num_threads()} --parallel {rows} --ctx-size {rows * context}"
    options += " --cache-ram 0 --ctx-checkpoints 0"  # or it spends time on keeping states for prompts that never come
    with (
        llama_server(file, *options.split(), "--flash-attn", "on") as flash,
        llama_server(file, *options.split(), "--flash-attn", "off") as plain,
    ):
        yield [flash, plain]


def _complete(server: LlamaServer, prompts: list[list[int]], steps: int) -> list[Any]:
    replies = server.post("/completion", prompt=prompts, n_predict=steps, cache_prompt=False, **_GREEDY)
    return replies if len(prompts) > 1 else [replies]


def _agreement(ours: list[list[int]], theirs: list[list[int]]) -> str:
    """llama.cpp rounds keys and values to F16, which can tip a near-tie, and the texts then part for good."""
    shared = [common_prefix(np.array(a), np.array(b)) for a, b in zip(ours, theirs, strict=True)]
    assert list(map(len, ours)) == list(map(len, theirs)) and max(shared) > 0, f"the texts part after {shared} tokens"
    return "same tokens" if ours == theirs else f"same for {np.mean(shared):.0f} tokens"


class _Tiled(Initial):
    """Large tensors repeat one random run of prime length, since drawing 4 billion numbers takes a minute."""

    def __init__(self, config: ModelConfig):
        super().__init__(config, seed=0)

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        size, run = int(np.prod(shape)), 2_000_003
        if size <= run:
            return super().read(name, shape, rows)
        return super().read(name, (run,)).bfloat16().repeat(-(-size // run))[:size].view(shape)[rows]
