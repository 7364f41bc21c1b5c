"""Time `prepare` beside its tokenizer alone, and measure its memory.

    python benchmarks/prepare_speed.py LOGS...                  # real logs
    python benchmarks/prepare_speed.py --synthetic 1000000      # that many short trajectories

Times are CPU seconds, workers included, so other work on the machine hardly changes them. Imports are left out.
The peer gets all the rendered text, already in memory, in the same batches, and returns token ids. `prepare` tokenises
a text that repeats within a batch, such as a system prompt, only once.
"""

import argparse
import json
import random
import resource
import threading
import time
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from nextstate.data.importers.sources import ImportOptions, Tally, read, resolve
from nextstate.data.preparation.encode import BATCH_BYTES
from nextstate.data.preparation.jobs import rare_collections
from nextstate.data.preparation.run import prepare
from nextstate.data.rendering import Renderer
from nextstate.data.settings import POOLS, DataSettings
from nextstate.data.tokenizer import load_tokenizer, train_tokenizer

PEER_TRAJECTORIES = 20_000
"""The peer's time is measured on at most this many, and scaled by tokens."""


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def write_synthetic(path: Path, count: int) -> None:
    """Two turns each, all different, so that the cost for each trajectory is what shows."""
    draw = random.Random(0).getrandbits
    with path.open("w") as file:
        for index in range(count):
            text = f"{draw(40):x}"
            turns = [{"action": f"echo {text} > a", "observation": ""}, {"action": "cat a", "observation": text}]
            print(json.dumps({"version": 1, "id": str(index), "domain": "terminal", "turns": turns}), file=file)


@rare_collections()  # as in `prepare`
def tokenizer_alone(tokenizer_path: Path, pools: list) -> float:
    """CPU seconds for each token."""
    renderer, batches, size, tokens = Renderer(load_tokenizer(tokenizer_path), "compact"), [[]], 0, 0
    for trajectory in islice(chain(*pools), PEER_TRAJECTORIES):
        batches[-1] += renderer.texts(trajectory)
        tokens += len(renderer.cues[False]) * len(trajectory.turns)  # those between messages need no tokenising
        if (size := size + len(trajectory.to_line())) > BATCH_BYTES:
            batches.append([])
            size = 0
    start = cpu_seconds()
    tokens += sum(len(ids) for texts in batches for ids in renderer.encode_all(texts))
    return (cpu_seconds() - start) / tokens


class PeakMemory(threading.Thread):
    """The resident memory of this process and its workers together."""

    peak = 0
    seconds = 0.0
    """The CPU time that watching has taken."""

    def run(self) -> None:
        while True:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            try:
                self.peak = max(self.peak, sum(process.memory_info().rss for process in processes))
            except psutil.NoSuchProcess:
                continue
            self.seconds = time.thread_time()
            time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="*", default=["builtin:terminal"])
    parser.add_argument("--synthetic", type=int, metavar="N")
    parser.add_argument("--tokenizer", help="A folder or hub id. Default: one of 8,192 tokens, trained beforehand.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder, sources = Path(scratch), arguments.sources
        if arguments.synthetic:
            write_synthetic(folder / "synthetic.jsonl", arguments.synthetic)
            sources = [str(folder / "synthetic.jsonl")]
        if not (tokenizer := arguments.tokenizer):
            files = [source for name in sources for source in resolve(name)]
            sample = [one for source in files for one in islice(read(source, ImportOptions(), Tally()), 10)]
            train_tokenizer(sample, 8192, "compact").save_pretrained(tokenizer := str(folder / "tokenizer"))
        load_tokenizer(tokenizer)
        memory = PeakMemory(daemon=True)
        memory.start()
        start = cpu_seconds()
        settings = DataSettings(sources=sources, template="compact", max_tokens=2**30)
        prepared = prepare(settings, tokenizer, folder / "out", seed=0)
        seconds, account = cpu_seconds() - start - memory.seconds, prepared.manifest.account
        peak = max(memory.peak, psutil.Process().memory_info().rss)
        pools = [prepared.pool(pool) for pool in POOLS if prepared.size(pool)]
        tokens, count = account.tokens.total(), account.imported.total_episodes
        alone = tokenizer_alone(prepared.tokenizer_path, pools) * tokens
    print(f"{count:,} trajectories, {tokens:,} tokens, peak memory {peak / 1e9:.2f} GB")
    print(f"prepare         {seconds:7.1f} s  {1e6 * seconds / count:,.0f} µs each, {tokens / seconds:,.0f} tokens/s")
    print(f"tokenizer alone {alone:7.1f} s  prepare takes {seconds / alone:.2f} times as long")


if __name__ == "__main__":
    main()
