import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from nextstate.data.prompting import Start
from nextstate.endpoint.reply import ContextFull
from nextstate.envs.real import SimulationFailed
from nextstate.errors import UserError
from nextstate.inference.stored import CacheMiss, CommittedAnswers
from nextstate.inference.world_model import Answer
from nextstate.simulator.simulator import Simulator
from tests.chat_server import ChatServer
from tests.scripted import Scripted
from tests.serving.servers import example

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["nextstate"]
NOTHING_HEAVY = """
import sys
def pytest_sessionstart():
    assert [name for name in sys.modules if name.startswith(("nextstate.", "pydantic"))] == ["nextstate.pytest_plugin"]
def pytest_sessionfinish():
    print("loaded:", sorted({"openai", "torch"} & set(sys.modules)))
"""


def test_the_manuals_test_fills_a_cache_and_then_needs_no_model(tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-p", PLUGIN, *flags]
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout

    (tmp_path / "conftest.py").write_text(NOTHING_HEAVY)
    (tmp_path / "test_agent.py").write_text(example("def test_"))
    assert "set nextstate_model in pytest's configuration" in run()
    with ChatServer(lambda _: "<predicted_observation>steel ginger</predicted_observation>") as server:
        settings = example("[pytest]").replace("runs/quickstart", f"{server.url}\nnextstate_model_name = m")
        (tmp_path / "pytest.ini").write_text(settings)
        for words in (["0 predictions from the cache, 2 new", "['openai']"], ["2 predictions from", "loaded: []"]):
            said = run()
            assert all(each in said for each in [*words, "1 passed"]), said
        (tmp_path / "test_agent.py").write_text(example("def test_").replace("cat orbit", "cat other"))
        assert "Run once without --nextstate-frozen" in run("--nextstate-frozen")
        assert len(server.requests) == 2


class Moody(Scripted):
    """Every answer is new, the second is unusable, and three turns are too many."""

    def __init__(self):
        super().__init__(self.count, {"shop": Start(initial_state="open")})

    def count(self, trajectory):
        if len(trajectory.turns) > 2:
            raise ContextFull("too long")
        return None if len(self.questions) == 2 else Answer(f"answer {len(self.questions)}", "because")

    def logprobs(self, question, reasoning):
        return [-0.5]


def test_a_cache_replays_starts_retries_forgetting_and_seeds(tmp_path):
    def play(load, seed=1, **options):
        episode = Simulator(CommittedAnswers(tmp_path, "m", load)).episode(seed=seed, temperature=0.5, **options)
        for action in "abc":
            episode.step(action)
        return episode.trajectory, episode.forgotten, episode.logprobs(episode.turns[0])

    first = play(Moody)
    assert [turn.observation for turn in first[0].turns] == ["answer 1", "answer 3", "answer 5"]
    assert (first[0].initial_state, *first[1:]) == ("open", 1, [-0.5])
    assert play(None) == first
    for change in ({"seed": 2}, {"hidden_state": "x"}, {"controls": ["pagination"]}, {"tools": [{"name": "t"}]}):
        with pytest.raises(CacheMiss, match="turn 1, 'a'"):
            play(None, **change)
    with pytest.raises(CacheMiss):
        CommittedAnswers(tmp_path, "another model", None)


def test_an_outage_is_not_cached_and_a_later_format_is_refused(tmp_path):
    answers = iter([Answer(None, error="HTTP 500"), "fine"])
    episode = Simulator(CommittedAnswers(tmp_path, "m", lambda: Scripted(lambda _: next(answers)))).episode("shop")
    with pytest.raises(SimulationFailed, match="HTTP 500"):
        episode.step("a")
    assert episode.predict("a").observation == episode.predict("a").observation == "fine"
    for path in tmp_path.iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match=r"\.json: version.*Upgrade"):
        episode.step("a")
