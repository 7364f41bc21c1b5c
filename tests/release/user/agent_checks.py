"""An agent's test, which takes its predictions from the committed `nextstate-cache/`."""

import json
from pathlib import Path


def test_predictions(nextstate_simulator):
    greedy = nextstate_simulator.episode("terminal", seed=1)
    seen = [greedy.step(command) for command in ["echo red > apple.txt", "cat apple.txt"]]
    greedy.observe("echo café", "echo café\ncafé\n~$")
    seen.append(greedy.step("ls", instruction="The disk is full."))
    sampled = nextstate_simulator.episode("terminal", temperature=0.3, seed=2)
    seen += [sampled.step("ls"), sampled.logprobs(sampled.predict("pwd"))]
    Path("seen.json").write_text(json.dumps(seen))
