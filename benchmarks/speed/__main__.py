"""nextstate beside its peers, with the same weights, dtype and threads.

    python -m benchmarks.speed [CASE...] [--device cuda]

The two sides take turns, and each case first checks that their outputs agree. docs/speed.md has the method.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.speed import beside_llama_cpp, growth, inference, kernels, trainers, training
from benchmarks.speed.bench import SHAPES, Bench, table
from nextstate.kernels.paths import kernel_paths
from nextstate.progress import notice, progress

LLAMA_CPP = {
    "llama-decoding": beside_llama_cpp.decoding,
    "llama-35b": beside_llama_cpp.wide_decoding,
    "smollm2-simulator": beside_llama_cpp.simulator_step,
}
COMPARISONS = {
    "documents": training.documents,
    "group": training.group,
    "short-prompt": training.short_prompt,
    "gspo": trainers.gspo,
    "sft": trainers.sft,
    "decoding": inference.decoding,
    "simulator": inference.simulator_step,
    "copying": inference.copying,
    "smollm2-group": training.smollm2_group,
    **LLAMA_CPP,
}
TABLES = {"memory": growth.loss_memory, "growth": growth.growth, "kernels": kernels.kernels}


def main() -> None:
    known = [*COMPARISONS, *TABLES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(known)}")
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}. Choose from {', '.join(known)}")
    chosen = options.cases or known
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.device, options.repeats)
        print(f"{bench.device}, {bench.dtype}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        print(kernel_paths(bench.device, bench.dtype))
        if (left_out := [name for name in chosen if name in LLAMA_CPP]) and (why := beside_llama_cpp.obstacle(bench)):
            print(f"left out, since {why}: {', '.join(left_out)}")
            chosen = [name for name in chosen if name not in left_out]
        results = []
        with progress("timing", len(chosen)) as advance:
            for name in chosen:
                for result in COMPARISONS[name](bench) if name in COMPARISONS else []:
                    results.append(result)  # and say it now, in case a later case fails
                    notice(f"{result.case}: {result.seconds[0]:.3g} s, against {result.seconds[1]:.3g}")
                bench.measure_peaks()
                advance(status=name)
        print(f"measured peaks: {bench.peak_flops / 1e9:,.0f} GFLOP/s, {bench.peak_bytes / 1e9:,.0f} GB/s")
        if results:
            table(
                ["case", "peer", "nextstate, s", "peer, s", "speed-up", "share of peak", "difference"],
                (result.row(bench) for result in results),
            )
        for name in chosen:
            if name in TABLES:
                TABLES[name](bench)


if __name__ == "__main__":
    main()
