"""CPT's tokens a second at the size of `terminal-basic`: beside another checkout, and beside busy processes.

    git worktree add ../release a48cd6d
    python benchmarks/training_pace.py ../release

Every row is the command `nextstate train` on the same data, with the other checkout's quickstart recipe. Ours also
runs with the precision of today's quickstart. The pace is that of all steps after the first five.
"""

import argparse
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

HERE = Path(__file__).parents[1]


def pace(checkout: Path, recipe: Path, folder: Path, precision: str, threads: str, busy: int, steps: int) -> float:
    run = folder / "run"
    shutil.rmtree(run, ignore_errors=True)
    settings = [f"data.sources={folder / 'episodes.jsonl'}", f"cpt.steps={steps}", f"parallel.precision={precision}"]
    command = [sys.executable, "-m", "nextstate", "train", recipe, "--stage=cpt", f"--out={run}"]
    command += [f"--set={each}" for each in settings]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"PYTHONPATH": str(checkout)} | ({"OMP_NUM_THREADS": "1"} if threads == "one" else {})
    others = []
    with subprocess.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True) as training:
        said = []
        try:
            for line in training.stderr:
                said.append(line)
                if "steps from scratch" in line:  # the start is not timed, so it need not be slow
                    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        finally:
            for other in others:
                other.kill()
                other.wait()
    assert not training.returncode and len(others) == busy, "".join(said)
    rows = [json.loads(line) for line in (run / "cpt" / "metrics.jsonl").read_text().splitlines()][5:]
    return sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a checkout to compare with")
    other = parser.parse_args().other.resolve()
    cases = [(other, "fp32", "default", 0, 30), (HERE, "fp32", "default", 0, 40), (HERE, "mixed", "default", 0, 40)]
    cases += [(HERE, "mixed", "one", 0, 20)]
    cases += [(HERE, "mixed", threads, busy, 20) for busy in (1, 3) for threads in ("default", "one")]
    print("| checkout | precision | threads | busy processes | tokens a second |")
    with tempfile.TemporaryDirectory() as folder:
        with lzma.open(HERE / "nextstate/data/corpora/terminal.jsonl.xz") as corpus:
            Path(folder, "episodes.jsonl").write_bytes(b"".join(islice(corpus, 600)))
        for checkout, *how in cases:
            rate = pace(checkout, other / "configs" / "quickstart.toml", Path(folder), *how)
            name = "this" if checkout == HERE else checkout.name
            print(f"| {name} | {' | '.join(map(str, how[:3]))} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
