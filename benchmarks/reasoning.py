"""Does reasoning help where a terminal's answer depends on several earlier turns?

    python benchmarks/reasoning.py runs/quickstart --out FOLDER [--seeds 3] [--tokens 800000]

For each seed, SFT starts twice from the run's CPT model: with the reasoning of `sft.reasoning_rule = "shell"`, and
with none for as many tokens. Both answer the run's held-out turns whose files were shaped by two or more earlier turns.
Run again, it resumes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from nextstate.data.pools import held_out_sample
from nextstate.data.prepared import Prepared
from nextstate.data.shell_reasoning import facts_by_turn
from nextstate.data.trajectory import write_trajectories
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.evaluation.summary import figures
from nextstate.evaluation.tables import cell
from nextstate.inference.opening import open_generator
from nextstate.inference.stored import journaled
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.scoring.judge import OfflineJudge

TRAINING_EPISODES, EPISODES, ANSWER_TOKENS = 3000, 300, 384
RECIPE = Path(__file__).with_suffix(".toml")


def trained(run: Path, settings: dict[str, object]) -> int:
    """Returns the tokens that SFT took."""
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "nextstate", "train", str(RECIPE), "--stage=sft", *flags, f"--out={run}"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return sum(json.loads(line)["tokens"] for line in (run / "sft/metrics.jsonl").read_text().splitlines())


def dependent_turns(run: Path) -> list[Query]:
    episodes = held_out_sample(Prepared(run / "data").pool("test"), EPISODES, 0)
    facts = {episode.id: facts_by_turn(episode) for episode in episodes}
    return [
        query
        for query in every_turn(episodes, 0)
        if len({turn for fact in facts[query.trajectory.id][query.turn] for turn in fact.turns}) >= 2
    ]


def show(name: str, model: Path, tokens: int, queries: list[Query], out: Path) -> None:
    with open_generator(model) as generator:
        answering = journaled(PromptedModel(generator), out / f"{name}.jsonl")
        results = predict_and_judge(answering, queries, OfflineJudge(), 0.0, ANSWER_TOKENS)
    exact, unusable = cell(figures(results), "exact"), sum(each.answer.observation is None for each in results)
    print(f"| {name} | {tokens:,} | {exact.text} ({exact.interval}) | {unusable} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=800_000, help="before the reasoning is added")
    options = parser.parse_args()
    out, start, queries = options.out, options.run / "cpt/model", dependent_turns(options.run)
    episodes = held_out_sample(Prepared(options.run / "data").pool("cpt"), TRAINING_EPISODES, 0)
    write_trajectories(source := out / "episodes.jsonl", episodes)
    print(f"| model | SFT's tokens | exact, % of {len(queries)} turns | unusable answers |")
    show("cpt", start, 0, queries, out)
    for seed in range(options.seeds):
        tokens, settings = options.tokens, {"seed": seed, "model.init": start, "data.sources": source}
        for name, reasons in ((f"reasoning-{seed}", "true"), (f"none-{seed}", "false")):
            tokens = trained(out / name, settings | {"sft.reasoning": reasons, "sizing.tokens": tokens})
            show(name, out / name, tokens, queries, out)


if __name__ == "__main__":
    main()
