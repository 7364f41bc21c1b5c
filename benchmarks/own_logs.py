"""The recipe `own-logs` on each corpus, trained with and without the nearest logged turns in its prompts.

    python benchmarks/own_logs.py LOGS... --out FOLDER [--set KEY=VALUE]...

Both models train on the same number of tokens, and are scored on the same held-out tasks. Run again, it resumes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ARMS = {"with": [], "without": ["grounding.log_tokens=0"]}


def report(logs: Path, arm: str, out: Path, settings: list[str]) -> dict:
    run = out / f"{logs.name.partition('.')[0]}-{arm}"
    if not (run / "report.json").exists():
        flags = [f"--set={each}" for each in (f"data.sources={logs}", *settings, *ARMS[arm])]
        command = [sys.executable, "-m", "nextstate", "run", "own-logs", *flags, f"--out={run}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return json.loads((run / "report.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    print("| logs | turns | trained without logged turns | trained with them | logs alone | model and logs |")
    for logs in arguments.logs:
        ours, plain = (report(logs, arm, arguments.out, arguments.set)["grounding"] for arm in ARMS)
        systems = (plain["model_alone"], ours["model_alone"], ours["logs_alone"], ours["both"])
        print(f"| {logs.name} | {ours['both']['rows']} | {' | '.join(map(score, systems))} |", flush=True)


def score(figures: dict) -> str:
    return "{mean:.1f} ({low:.1f}-{high:.1f})".format(**figures["score"])


if __name__ == "__main__":
    main()
