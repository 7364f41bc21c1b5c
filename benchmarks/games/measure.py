"""`own-logs` on two public text games: single steps beside the baselines, and whole plans.

    pip install ./benchmarks/games
    python benchmarks/games/measure.py textworld scienceworld --out FOLDER

Games are held out whole. For each held-out game the plans are its solution, and that solution with one of its first
seven steps left out. A plan succeeds in the simulator if, reading only its own answers, the simulator says that the
task is completed. Run again, it resumes.
"""

import argparse
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from nextstate_games import EPISODES_EACH, WON

import nextstate
from nextstate.data.prepared import Prepared
from nextstate.data.trajectory import Trajectory
from nextstate.envs.registry import make_environment
from nextstate.evaluation.baselines import read_training_turns, score_baselines
from nextstate.evaluation.results import every_turn, predict_and_judge
from nextstate.evaluation.summary import figures
from nextstate.evaluation.tables import cell
from nextstate.grounding.answers import Grounding
from nextstate.grounding.grounded_model import GroundedModel
from nextstate.grounding.logs import Logs
from nextstate.grounding.opening import TRAINING_LOGS
from nextstate.runs.report import load_local
from nextstate.scoring.judge import OfflineJudge

GAMES, MOST_PLANS = 60, 8


def trained(domain: str, out: Path) -> Path:
    logs, run = out / f"{domain}.jsonl", out / domain
    for command in (
        ["record", domain, f"--episodes={GAMES * EPISODES_EACH}", "--set=replays=0", "--workers=1", f"--out={logs}"],
        ["run", "own-logs", f"--set=data.sources={logs}", f"--out={run}"],
    ):
        if not (run / "report.json").exists():
            subprocess.run([sys.executable, "-m", "nextstate", *command], check=True, stdout=sys.stderr)
    return run


def steps(run: Path) -> None:
    """Games word failures in their own way, so an answer is one if it opens as a logged failure does."""
    data, logs = Prepared(run / "data"), Grounding(Logs.load(run / TRAINING_LOGS))
    queries, judge = every_turn(data.pool("test"), 0), OfflineJudge()
    turns = [turn for episode in data.pool("sft") for turn in episode.turns]
    failures = {opening(turn.observation) for turn in turns if "error" in turn.tags}
    failures -= {opening(turn.observation) for turn in turns if "error" not in turn.tags}
    systems = score_baselines(queries, read_training_turns(data), run / "evaluation", judge)
    with closing(load_local(run)) as model:
        ours = {"logs alone": GroundedModel(logs), "model alone": model, "both": GroundedModel(logs, model)}
        systems |= {name: predict_and_judge(each, queries, judge, 0.0, 512) for name, each in ours.items()}
    print(f"| {run.name}, {len(queries)} turns | exact, % | score | false successes | failures with no answer |")
    for name, results in systems.items():
        found = figures(results)
        cells = [cell(found, measure) for measure in ("exact", "score")]
        failed = [each for each in results if "error" in each.turn.tags]
        wrong = [each.answer.observation for each in failed if not each.exact]
        false = sum(answer is not None and opening(answer) not in failures for answer in wrong)
        shown = " | ".join(f"{each.text} ({each.interval})" for each in cells)
        print(f"| {name} | {shown} | {false} of {len(failed)} | {wrong.count(None)} |")


def opening(observation: str) -> str:
    return " ".join(observation.split()[:3])


def wins(observations: Iterable[str]) -> bool:
    return any(WON in observation for observation in observations)


def try_plans(run: Path, games: Iterable[Trajectory]) -> Counter[tuple[bool, bool]]:
    """How many plans succeed or not in the simulator, and for real."""
    outcomes = Counter[tuple[bool, bool]]()
    with nextstate.Simulator(run, logs=[run / TRAINING_LOGS]) as simulator, make_environment(run.name) as real:
        for game in games:
            solution = game.meta["solution"]
            shortened = [solution[:place] + solution[place + 1 :] for place in range(len(solution))]
            for plan in [solution, *shortened][:MOST_PLANS]:
                real.reset(game.meta["seed"])
                outcomes[wins(map(simulator.episode_like(game).step, plan)), wins(map(real.step, plan))] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("domains", nargs="+", choices=["textworld", "scienceworld"])
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    for domain in options.domains:
        run = trained(domain, options.out)
        steps(run)
        games = {each.task: each for each in Prepared(run / "data").pool("test")}
        found = try_plans(run, games.values())
        print(
            f"Of {found.total()} plans in {len(games)} games, {found[True, True] + found[True, False]} succeed in the "
            f"simulator, and {found[True, True]} of those for real. {found[False, True]} succeed only for real.",
            flush=True,
        )


if __name__ == "__main__":
    main()
