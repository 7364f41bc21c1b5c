"""Forward and backward, beside transformers with `grouped_mm` experts, no padding, and logits for the targets alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

import nextstate
from benchmarks.speed.bench import SMOLLM2, Bench, Result
from nextstate.engine.metrics import training_flops
from nextstate.model.forest import Sample
from nextstate.model.language_model import LanguageModel


def documents(bench: Bench) -> Iterator[Result]:
    for count, length in [(1, 8192), (1, 32_768)] if bench.on_gpu else [(2, 2048)]:
        yield from _compare(bench, f"{count} documents of {length:,}", groups(bench, count, 1, 1, length - 1))


def group(bench: Bench) -> Iterator[Result]:
    prompt, completion = group_shape(bench)
    samples = groups(bench, 1, prompt, 8, completion)
    yield from _compare(bench, f"group: {prompt:,} + 8 x {completion:,}", samples, public=True)


def short_prompt(bench: Bench) -> Iterator[Result]:
    prompt, completion = (256, 2048) if bench.on_gpu else (64, 512)
    yield from _compare(bench, f"group: {prompt:,} + 8 x {completion:,}", groups(bench, 1, prompt, 8, completion))


def smollm2_group(bench: Bench) -> Iterator[Result]:
    """The group at a quarter of its lengths, since one pass of the peer over the whole takes minutes on a CPU."""
    prompt, completion = (length // 4 for length in group_shape(bench))
    samples, model = groups(bench, 1, prompt, 8, completion), nextstate.load_model(SMOLLM2, bench.device, bench.dtype)
    peer = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=bench.dtype).to(bench.device)
    ours, theirs = partial(our_pass, model, samples), partial(_peer_pass, peer, samples, 2)
    case = f"SmolLM2, group: {prompt:,} + 8 x {completion:,}"
    difference = bench.agree(case, (ours() - theirs()).abs().mean().item())
    flops = training_flops(model.config, model.shapes, [samples])
    yield Result(case, "transformers", bench.in_turn(ours, theirs), difference, flops)


def group_shape(bench: Bench) -> tuple[int, int]:
    return (16_384, 1024) if bench.on_gpu else (2048, 128)


def groups(bench: Bench, prompts: int, prompt: int, completions: int, completion: int) -> list[Sample]:
    draw = partial(np.random.default_rng(0).integers, bench.shape.vocab_size)
    return [
        Sample.completing(start, rest)
        for start in draw(size=(prompts, prompt))
        for rest in draw(size=(completions, completion))
    ]


def every_turn(bench: Bench, turns: int) -> list[Sample]:
    """A system prompt of 512 tokens, then turns: an action of 32, reasoning of 64 and an observation of 96."""
    draw = partial(np.random.default_rng(0).integers, bench.shape.vocab_size)
    history, samples = draw(size=512), []
    for _ in range(turns):
        history, observation = np.append(history, draw(size=32)), draw(size=96)
        samples.append(Sample.completing(history, np.append(draw(size=64), observation)))
        history = np.append(history, observation)
    return samples


def our_pass(model: LanguageModel, samples: list[Sample]) -> Tensor:
    logprobs = model.score(samples).logprobs
    logprobs.sum().backward()
    model.zero_grad()
    return logprobs.detach()


def _peer_pass(peer: torch.nn.Module, samples: list[Sample], at_once: int) -> Tensor:
    batch, targets = (
        torch.as_tensor(np.stack([each.tokens for each in samples]), device=peer.device),
        samples[0].targets,
    )
    parts = []
    for tokens in batch.split(at_once):
        logits = peer(tokens[:, :-1], use_cache=False, logits_to_keep=targets).logits.flatten(0, 1)
        parts.append(-F.cross_entropy(logits, tokens[:, -targets:].flatten(), reduction="none"))
        del logits
        parts[-1].sum().backward()
    peer.zero_grad()
    return torch.cat(parts).detach()


def _public_pass(model: LanguageModel, samples: list[Sample]) -> Tensor:
    """`model.logprobs` also scores the prompt, which the peer is spared."""
    every = model.logprobs([sample.tokens for sample in samples])
    logprobs = torch.cat([own[-sample.targets :] for own, sample in zip(every, samples, strict=True)])
    logprobs.sum().backward()
    model.zero_grad()
    return logprobs.detach()


def _compare(bench: Bench, case: str, samples: list[Sample], public: bool = False) -> Iterator[Result]:
    """The peer is timed at several micro-batch sizes, and its best counts."""
    model, peer = bench.ours(), bench.peer()
    ours = {case: partial(our_pass, model, samples)}
    if public:
        ours[f"{case}, by model.logprobs"] = partial(_public_pass, model, samples)
    sizes = [size for size in (1, 2, 8) if size == 1 or size * len(samples[0].tokens) <= 36_000]
    peers = [partial(_peer_pass, peer, samples, size) for size in sizes if size <= len(samples)]
    expected = peers[0]()
    differences = [bench.agree(name, (side() - expected).abs().mean().item()) for name, side in ours.items()]
    *seconds, theirs = bench.in_turn(*ours.values(), bench.fastest(peers))
    flops = training_flops(bench.shape, bench.shapes, [samples])
    for name, own, difference in zip(ours, seconds, differences, strict=True):
        yield Result(name, "transformers", (own, theirs), difference, flops)
