"""What every case shares: the model's shape and weights, the clock, and the machine's peaks."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import nextstate
from nextstate.data.prompting import Prompting
from nextstate.data.tokenizer import train_tokenizer
from nextstate.data.trajectory import read_trajectories
from nextstate.engine.engine import keep_freed_memory
from nextstate.engine.settings import ParallelSettings, StageSettings
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks
from nextstate.model.config import ModelConfig
from nextstate.model.loading import build
from nextstate.model.weights import Initial

CORPUS = Path(nextstate.__file__).parent / "data" / "corpora" / "terminal.jsonl.xz"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "cpu": ModelConfig(
        vocab_size=8192,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    ),
    "cuda": ModelConfig(num_hidden_layers=4),
}


class Bench:
    def __init__(self, folder: Path, device: str, repeats: int, shape: ModelConfig | None = None):
        self.folder, self.device, self.repeats = folder, torch.device(device), repeats
        self.on_gpu, self.shape = device == "cuda", shape or SHAPES[device]
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32
        keep_freed_memory()  # as our engine does. It holds for the whole process, so the peers gain from it too
        self.peak_flops = self.peak_bytes = 0.0
        self.weights = Initial(self.shape, seed=0)
        self.shapes = build(self.weights).shapes
        self.weights.write(folder, self.shapes)
        self.tokenizer = train_tokenizer(list(islice(read_trajectories(CORPUS), 300)), 8192, "compact")
        self.tokenizer.save_pretrained(folder)
        Prompting(template="compact").write(folder)

    def ours(self) -> Any:
        return nextstate.load_model(self.folder, self.device, self.dtype)

    def engine(self, settings: StageSettings) -> TorchEngine:
        parallel = ParallelSettings(precision="bf16" if self.on_gpu else "fp32")
        return TorchEngine(self.weights, settings, parallel, Ranks(device=self.device))

    def peer(self, experts: str = "grouped_mm", dtype: torch.dtype | None = None) -> Any:
        options = {"dtype": dtype or self.dtype, "experts_implementation": experts}
        return AutoModelForCausalLM.from_pretrained(self.folder, **options).to(self.device)

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, work: Callable[[], Any]) -> float:
        started = self.now()
        work()
        return self.now() - started

    def rested(self, work: Callable[[], Any]) -> float:
        """Its seconds after a pause: the idle OpenMP threads of another process may spin for 0.2 s, and hold a core."""
        time.sleep(0.3)
        return self.seconds(work)

    def in_turn(self, *sides: Callable[[], Any]) -> list[float]:
        """The median seconds of each side. Call each once beforehand, to warm it up."""
        rounds = [[self.rested(side) for side in sides] for _ in range(self.repeats)]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    def fastest(self, ways: Iterable[Callable[[], Any]]) -> Callable[[], Any]:
        """By the better of two runs, as the first may pay for starting up."""
        return min(ways, key=lambda way: min(self.seconds(way), self.seconds(way)))

    def for_training(self) -> "Bench":
        """On a GPU, two models with their optimisers fit only with fewer experts."""
        if not self.on_gpu:
            return self
        return Bench(self.folder / "fewer", "cuda", self.repeats, self.shape.model_copy(update={"num_experts": 32}))

    def agree(self, case: str, difference: float) -> str:
        assert difference < (0.05 if self.on_gpu else 1e-4), f"{case}: the two sides differ by {difference}"
        return f"{difference:.0e}"

    def peak_memory(self, work: Callable[[], Any]) -> int:
        """The most bytes of tensors that `work` holds at once."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            work()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        events = sorted((each.start_ns(), each.nbytes()) for each in profile.kineto_results.events() if each.nbytes())
        return int(torch.tensor(events)[:, 1].cumsum(0).max())

    def measure_peaks(self) -> None:
        """A shared machine's pace varies, so this is called often, and the best ever seen counts."""
        self.peak_flops = max(self.peak_flops, self._product_rate())
        self.peak_bytes = max(self.peak_bytes, self._reading_rate())

    def _product_rate(self) -> float:
        """Of a large matrix product, on a CPU by the faster of torch's two libraries."""
        size = 8192 if self.on_gpu else 2048
        x = torch.randn(size, size, device=self.device, dtype=self.dtype)
        sides = [x] if self.on_gpu or not torch.backends.mkldnn.is_available() else [x, x.to_mkldnn()]
        return 2 * size**3 / min(self.seconds(partial(torch.nn.functional.linear, x, x)) for x in sides * 5)

    def _reading_rate(self) -> float:
        """Of a tensor far larger than the caches."""
        x = torch.ones(2**28, device=self.device)
        return x.nbytes / min(self.seconds(x.sum) for _ in range(5))

    def share_of_peak(self, seconds: float, flops: float, traffic: float = 0.0) -> str:
        """The time that arithmetic or memory traffic alone would take, whichever is longer, over the time taken."""
        floor, limit = max((flops / self.peak_flops, "arithmetic"), (traffic / self.peak_bytes, "memory"))
        return f"{floor / seconds:.0%} of {limit}"


@dataclass(frozen=True)
class Result:
    case: str
    peer: str
    seconds: Sequence[float]
    """Ours, then the peer's."""
    difference: str
    flops: float
    traffic: float = 0.0

    def row(self, bench: Bench) -> list[str]:
        ours, theirs = self.seconds
        share = bench.share_of_peak(ours, self.flops, self.traffic)
        return [self.case, self.peer, f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}x", share, self.difference]


def table(header: list[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
