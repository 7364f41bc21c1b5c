"""Import speed on one core, beside bare `json.loads` of the same OpenAI-chat JSON Lines.

    python benchmarks/import_speed.py 100000 1000000    # generated logs of these many trajectories
    python benchmarks/import_speed.py logs.jsonl        # your own

Each measurement is a fresh process. Time is its CPU time, so other jobs on the machine matter little.
"""

import argparse
import json
import multiprocessing
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from nextstate.data.importers.sources import ImportOptions, import_sources, resolve


def generate(path: Path, count: int) -> None:
    """Short episodes, where the cost of each turn weighs most: 2 to 8 calls, and an address in every tenth."""
    rng, source = random.Random(0), Path(argparse.__file__).read_text()
    templates = []
    for number in range(1000):
        messages: list[dict] = [{"role": "user", "content": "Task NUMBER" + " for ann@corp.io" * (number % 10 == 0)}]
        for turn in range(rng.randint(2, 8)):
            start, length = rng.randrange(len(source) - 600), rng.randrange(600)
            function = {
                "name": "bash",
                "arguments": json.dumps({"command": f"tail -c +{start} a.py | head -c {length}"}),
            }
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "I will read the next part.", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": source[start : start + length]})
        templates.append(json.dumps({"messages": messages}) + "\n")
    with path.open("w") as file:
        file.writelines(templates[number % 1000].replace("NUMBER", str(number), 1) for number in range(count))


def measure(job: str, path: Path, out: Path) -> tuple[int, float, float]:
    """Records, CPU seconds, and peak memory in MB."""
    start = time.process_time()
    if job == "json.loads":
        with path.open("rb") as lines:
            records = sum(json.loads(line) is not None for line in lines)
    else:
        records = import_sources(resolve(str(path)), ImportOptions(), out, workers=1).records
        out.unlink()
    return records, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("inputs", nargs="*", default=["100000"], help="numbers of trajectories, or uncompressed files")
    inputs = parser.parse_args().inputs
    print("| trajectories | MB | job | CPU s | MB/s | peak MB |\n|---:|---:|---|---:|---:|---:|")
    for given in inputs:
        with TemporaryDirectory() as folder:
            path = Path(given)
            if given.isdigit():
                generate(path := Path(folder, "logs.jsonl"), int(given))
            size = path.stat().st_size / 1e6
            for job in ("json.loads", "import"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    records, seconds, peak = process.submit(measure, job, path, Path(folder, "out.jsonl")).result()
                print(
                    f"| {records:,} | {size:,.0f} | {job} | {seconds:.1f} | {size / seconds:.0f} | {peak:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
