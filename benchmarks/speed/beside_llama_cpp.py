"""Greedy decoding beside llama.cpp's server, which runs a GGUF export of the same weights on as many threads."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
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
from nextstate.model.config import ModelConfig
from nextstate.model.forest import common_prefix
from nextstate.model.fused import decoding_batch
from nextstate.model.loading import locate, materialize
from nextstate.model.sampler import Request
from nextstate.model.state import extend
from nextstate.model.weights import Initial, Shapes, Weights
from nextstate.runs.gguf_export import export_gguf

_FLASH = ("on", "off")  # which is faster depends on the case, so the peer gets the better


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
        seconds, difference = _race(bench, ours, file, prompts, 128, cached=False)
        work = decoding_work(bench.shape, bench.shapes, rows, 128, 4)
        yield Result(f"decoding: {rows} x 128", "llama.cpp", seconds, difference, *work)


def wide_decoding(bench: Bench, shape: ModelConfig = SHAPES["cuda"]) -> Iterator[Result]:
    """Four of the 35B's layers and its head, in bf16. Each side holds 9 GB. Only decoding is timed, not the prompt."""
    weights, file, steps = _Tiled(shape), bench.folder / "wide.gguf", 64
    model = materialize(weights, bench.device, torch.bfloat16)
    _write(file, weights, shape, model.shapes, "bf16")
    prompt = np.random.default_rng(0).integers(shape.vocab_size, size=32).tolist()
    (state,) = extend(model, [None], [prompt])
    # The prompt's own pass gives the first token.
    ours = partial(_continue, model, state, steps + 1)
    seconds, difference = _race(bench, ours, file, [prompt], steps + 1, cached=True)
    file.unlink()
    work = decoding_work(shape, model.shapes, 1, steps, 2)
    yield Result(f"decoding in bf16, 4 layers of the 35B: 1 x {steps}", "llama.cpp", seconds, difference, *work)


def simulator_step(bench: Bench) -> Iterator[Result]:
    """Both sides get the messages of one real turn after another, and keep their own caches. Neither may stop early."""
    folder, steps = locate(SMOLLM2), 64
    export_gguf(str(folder), file := bench.folder / "smollm2.gguf")
    generator: Any = open_generator(folder, live=True, max_new_tokens=steps)
    generator.renderer = generator.renderer.using("compact")
    generator.renderer.stop_tokens = frozenset()
    start = len(terminal_log(generator.renderer, 4096)[1].turns) - 1
    trajectory = terminal_log(generator.renderer, 6000)[1]
    chats = [generator.renderer.messages.prompt(trajectory, start + turn) for turn in range(bench.repeats + 3)]

    def ours(chats: Iterator[Any]) -> Any:
        return generator.submit(GenerationRequest(next(chats))).result()

    def theirs(server: LlamaServer, chats: Iterator[Any]) -> Any:
        options = {"max_tokens": steps, "ignore_eos": True, "verbose": True, "return_tokens": True, **_GREEDY}
        return server.post("/v1/chat/completions", messages=next(chats), **options)

    with generator, without_drafts(), ExitStack() as stack:
        mine = partial(ours, iter(chats))
        peers = [partial(theirs, _serve(stack, file, flash, 1, 8192), iter(chats)) for flash in _FLASH]
        for side in (mine, *peers):
            side()  # reads the history
        answer, replies = mine(), [peer() for peer in peers]
        for usage in (answer.usage, *(reply["usage"] for reply in replies)):
            assert usage["prompt_tokens"] == answer.usage["prompt_tokens"] and usage["completion_tokens"] == steps
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 4000
        difference = _agreement([answer.tokens], [replies[0]["__verbose"]["tokens"]])
        own, *others = bench.in_turn(mine, *peers)
    config, shapes = generator.model.config, generator.model.shapes
    flops, traffic = decoding_work(config, shapes, 1, steps, 2)
    traffic += steps * 4096 * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    yield Result("SmolLM2, a simulator step: 64 after 4K", "llama.cpp", (own, min(others)), difference, flops, traffic)


_GREEDY = {"temperature": 0, "samplers": ["temperature"]}


def _write(file: Path, weights: Weights, shape: ModelConfig, shapes: Shapes, kind: gguf_weights.GgufType) -> None:
    """With plain words for tokens: a random model would write invalid UTF-8, which the server refuses to return."""
    with closing(GGUFWriter(file, gguf_weights.architecture(shape))) as writer:
        gguf_weights.describe(writer, shape, kind)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([f"w{number}" for number in range(shape.vocab_size)])
        writer.add_token_merges(["w 0"])
        gguf_weights.write_weights(writer, weights, shape, shapes, kind)


def _serve(stack: ExitStack, file: Path, flash: str, rows: int, context: int) -> LlamaServer:
    options = f"--threads {torch.get_num_threads()} --parallel {rows} --ctx-size {context} --flash-attn {flash}"
    # It would otherwise spend time on keeping states for prompts that never come.
    return stack.enter_context(llama_server(file, *options.split(), "--cache-ram", "0", "--ctx-checkpoints", "0"))


def _race(
    bench: Bench, ours: Callable[[], list[list[int]]], file: Path, prompts: list[list[int]], steps: int, cached: bool
) -> tuple[tuple[float, float], str]:
    """With `cached`, ours has read the prompt already, and the peer's time is its own figure for decoding alone."""
    options = {"prompt": prompts, "n_predict": steps, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}

    def theirs(server: LlamaServer, times: list[float]) -> list[list[int]]:
        replies = server.post("/completion", **options, **_GREEDY)
        replies = replies if len(prompts) > 1 else [replies]
        times.append(replies[0]["timings"]["predicted_ms"] / 1000)
        return [reply["tokens"] for reply in replies]

    with without_drafts(), ExitStack() as stack:
        reported: list[list[float]] = [[] for _ in _FLASH]
        servers = [_serve(stack, file, flash, len(prompts), 256 * len(prompts)) for flash in _FLASH]
        peers = list(map(partial(partial, theirs), servers, reported))
        difference = _agreement(ours(), [peer() for peer in peers][-1])
        own, *others = bench.in_turn(ours, *peers)
    return (own, min([float(np.median(times[1:])) for times in reported] if cached else others)), difference


def _agreement(ours: list[list[int]], theirs: list[list[int]]) -> str:
    """llama.cpp rounds keys and values to F16, which can tip a near-tie, and the texts then part for good."""
    shared = [common_prefix(np.array(a), np.array(b)) for a, b in zip(ours, theirs, strict=True)]
    assert list(map(len, ours)) == list(map(len, theirs)) and max(shared) > 0, f"the texts part after {shared} tokens"
    return "same tokens" if ours == theirs else f"same for {np.mean(shared):.0f} tokens"


def _continue(model: Any, state: Any, steps: int) -> list[list[int]]:
    batch, tokens = decoding_batch(model), [int(state.logits.argmax())]
    batch.join([state])
    while len(tokens) < steps:
        batch.step(torch.tensor(tokens[-1:]))
        tokens.append(int(batch.logits.numpy().argmax()))
    return [tokens]


class _Tiled(Initial):
    """Large tensors repeat one random run of prime length, since drawing 4 billion numbers takes a minute."""

    def __init__(self, config: ModelConfig):
        super().__init__(config, seed=0)

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        size, run = int(np.prod(shape)), 2_000_003
        if size <= run:
            return super().read(name, shape, rows)
        return super().read(name, (run,)).bfloat16().repeat(-(-size // run))[:size].view(shape)[rows]
