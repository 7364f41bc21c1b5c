"""Does the simulator keep state? Logs alone against the real MCP memory and filesystem servers.

    python benchmarks/grounding_state.py FOLDER

Two agents are recorded into FOLDER, once: the explorer of `nextstate record mcp`, which writes and reads in short
chains, and the wanderer below, which mixes 24 calls of 16 tools at random. Each gives 200 episodes of logs and 60
fresh ones. A fresh turn is right if its verifier accepts the answer. A wanderer's turn is stateful if the same call
gets another result as the first of an episode.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

from nextstate.data.actions import tool_action
from nextstate.data.trajectory import read_trajectories
from nextstate.data.verifiers import verify
from nextstate.envs.mcp.explorer import WORK
from nextstate.envs.policy import WORDS, phrase
from nextstate.grounding.answers import Grounding
from nextstate.grounding.calls import read_call
from nextstate.grounding.logs import Logs

LOGGED, FRESH, CALLS = 200, 60, 24
AGENTS = ("explorer", "wanderer")
OTHER_SERVERS = ("git_", "get_current_time", "convert_time")


def wander(random: Random) -> list[str]:
    """Calls about a few names, with no regard to whether they exist yet, or still."""
    people = [word.capitalize() for word in random.sample(WORDS, 4)]
    facts = [phrase(random) for _ in range(5)]
    folder = f"{WORK}/{random.choice(WORDS)}"
    files = [
        f"{random.choice([WORK, WORK, folder])}/{word}.{random.choice(['txt', 'md'])}"
        for word in random.sample(WORDS, 3)
    ]
    links = [dict(zip(("from", "to"), random.sample(people, 2), strict=True), relationType="knows") for _ in range(3)]
    one = random.choice

    def some(values: list) -> list:
        return random.sample(values, random.randint(1, 2))

    def entities() -> str:
        kinds = ["person", "team", "robot"]
        made = [{"name": name, "entityType": one(kinds), "observations": some(facts)} for name in some(people)]
        return tool_action("create_entities", entities=made)

    def write() -> str:
        return tool_action("write_file", path=one(files), content="\n".join(random.sample(facts, 3)) + "\n")

    moves = [
        *[entities, write] * 2,
        lambda: tool_action("create_relations", relations=some(links)),
        lambda: tool_action("add_observations", observations=[{"entityName": one(people), "contents": some(facts)}]),
        lambda: tool_action(
            "delete_observations", deletions=[{"entityName": one(people), "observations": some(facts)}]
        ),
        lambda: tool_action("delete_entities", entityNames=[one(people)]),
        lambda: tool_action("delete_relations", relations=[one(links)]),
        lambda: tool_action("read_graph"),
        lambda: tool_action("open_nodes", names=some(people)),
        lambda: tool_action("search_nodes", query=one([*people, *facts]).split()[0].lower()),
        lambda: tool_action("create_directory", path=folder),
        lambda: tool_action("edit_file", path=one(files), edits=[{"oldText": one(facts), "newText": phrase(random)}]),
        lambda: tool_action("move_file", **dict(zip(("source", "destination"), random.sample(files, 2), strict=True))),
        lambda: tool_action("read_text_file", path=one(files)),
        lambda: tool_action("read_text_file", path=one(files), **one([{}, {"head": 2}, {"tail": 2}])),
        lambda: tool_action("list_directory", path=one([WORK, WORK, folder])),
        lambda: tool_action("search_files", path=WORK, pattern=one(["*.txt", "*.md"])),
    ]
    return [entities(), write(), *(one(moves)() for _ in range(CALLS - 2))]


def record(folder: Path, agent: str, episodes: int, seed: int) -> Path:
    out = folder / f"{agent}-{seed}.jsonl"
    if not out.exists():
        command = [sys.executable, "-m", "nextstate", "record", "mcp", "--out", str(out), "--workers", "1"]
        command += ["--episodes", str(episodes), "--seed", str(seed)]
        if agent == "wanderer":
            actions = folder / f"actions-{seed}.jsonl"
            actions.write_text("".join(json.dumps(wander(Random(f"{seed} {n}"))) + "\n" for n in range(episodes)))
            command += ["--actions", str(actions)]
        subprocess.run(command, check=True)
    return out


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paths = {agent: (record(folder, agent, LOGGED, 0), record(folder, agent, FRESH, 1)) for agent in AGENTS}
    print("| logs of the | fresh calls of the | stateful turns | right | all turns right | right if sure |")
    for logger, (logged, _) in paths.items():
        grounding = Grounding(Logs.build(read_trajectories(logged)))
        for caller, (_, fresh) in paths.items():
            tally = Counter[str]()
            for episode in read_trajectories(fresh):
                for number, turn in enumerate(episode.turns):
                    if read_call(turn.action).tool.startswith(OTHER_SERVERS):
                        continue
                    answer = grounding.answer(episode, number)
                    right = verify(turn.verifier or {"kind": "exact"}, turn.observation, answer.observation)
                    for group, holds in (
                        ("all", True),
                        ("stateful", "stateful" in turn.tags),
                        ("sure", answer.confidence >= 0.9),
                    ):
                        tally[group] += holds
                        tally[f"{group} right"] += holds and right
            shares = [f"{tally[f'{group} right'] / max(1, tally[group]):.1%}" for group in ("stateful", "all", "sure")]
            print(f"| {logger} | {caller} | {tally['stateful']} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
