"""Memory, and how time and memory grow with the work."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.speed.bench import Bench, table
from benchmarks.speed.training import every_turn, groups, our_pass
from nextstate.engine.metrics import training_flops
from nextstate.kernels.cross_entropy import linear_logprobs
from nextstate.model.forest import shared_size


def loss_memory(bench: Bench) -> None:
    """Ours runs forward and backward. The peer only holds its logits once, the least that any full-logit loss needs."""
    options = {"device": bench.device, "dtype": bench.dtype, "requires_grad": True}
    hidden = torch.randn(8192, bench.shape.hidden_size, **options)
    head = torch.empty(248_320, bench.shape.hidden_size, **options)
    torch.nn.init.normal_(head, std=0.02)
    labels, found = torch.randint(len(head), (len(hidden),), device=bench.device), []

    def ours() -> None:
        found.append(linear_logprobs(hidden, head, labels)[0])
        found[-1].sum().backward()

    @torch.no_grad()
    def full() -> None:
        parts = zip((hidden @ head.T).split(16), labels.split(16), strict=True)
        found.append(torch.cat([logits.float().log_softmax(1).gather(1, at[:, None])[:, 0] for logits, at in parts]))

    mine, theirs = bench.peak_memory(ours), bench.peak_memory(full)
    difference = bench.agree("the loss", torch.sub(*found).abs().mean().item())
    table(
        ["loss at 8,192 x 248,320: nextstate, GB", "full logits, GB", "share", "difference"],
        [[f"{mine / 1e9:.2f}", f"{theirs / 1e9:.2f}", f"1/{theirs / mine:.1f}", difference]],
    )


def growth(bench: Bench) -> None:
    table(["ten times the", "tokens", "arithmetic", "time", "memory"], _growth(bench))


def _growth(bench: Bench) -> Iterator[list[str]]:
    model = bench.ours()
    cases = {
        "tokens of a document (2,048)": lambda scale: groups(bench, 1, 1, 1, 2048 * scale - 1),
        "turns (12)": lambda scale: every_turn(bench, 12 * scale),
        "group (2,048 + 8 x 128)": lambda scale: groups(bench, 1, 2048, 8 * scale, 128),
    }
    for name, make in cases.items():
        sizes = [make(1), make(10)]
        passes = [partial(our_pass, model, samples) for samples in sizes]
        memory = list(map(bench.peak_memory, passes))  # also the warm-up
        figures = [
            list(map(shared_size, sizes)),
            [training_flops(bench.shape, bench.shapes, [samples]) for samples in sizes],
            bench.in_turn(*passes),
            memory,
        ]
        yield [name, *(f"{large / small:.1f}x" for small, large in figures)]
