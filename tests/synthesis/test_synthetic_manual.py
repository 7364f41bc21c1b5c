"""Every example of the two pages, in order, with a scripted shell as the quickstart's model."""

import json
import re
import shlex
from itertools import islice
from pathlib import Path

import pytest

from nextstate.data.trajectory import read_trajectories, write_trajectories
from nextstate.simulator import simulator as simulator_module
from tests.chat_server import ChatServer
from tests.command_line import run
from tests.scripted import Scripted
from tests.simulator.commands import little_shell, page_reader


@pytest.fixture
def follow(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(simulator_module, "_open", lambda *_: Scripted(little_shell))
    write_trajectories(Path("real.jsonl"), islice(read_trajectories(corpus), 5))
    write_trajectories(Path("today.jsonl"), islice(read_trajectories(corpus), 5, 7))

    def follow(page, agent=""):
        """What each command or program printed."""
        text, printed = (Path(__file__).parents[2] / "docs" / page).read_text(), []
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(code, {})
                printed.append(capsys.readouterr().out)
                continue
            for line in code.replace("$AGENT", agent).splitlines():
                piped, _, arguments = line.partition("nextstate ")
                typed = piped and shlex.split(piped)[1].replace("\\n", "\n")
                printed.append(run(*shlex.split(arguments), input=typed).stdout)
        return printed

    return follow


def test_the_critics_page(follow, need_program):
    need_program("bwrap", "tmux")
    log, live, program = follow("critic.md")
    steps = sum(len(each.turns) for each in read_trajectories(Path("today.jsonl")))
    assert f"of {steps} steps flagged" in log and len(Path("reviews.jsonl").read_text().splitlines()) == steps
    assert "(divergence 0.00)" in live and "not run" in live and "0 of 1 steps" in live
    assert program.count("False") == 2 and "not run: cta apple.txt\nbash: cta: command not found" in program


def test_the_synthetic_data_page(follow):
    with ChatServer(page_reader) as agent:
        *_, scores, program = follow("synthetic.md", agent.url)
    for name in ("simulated", "chat", "starts", "scaled", "found"):
        assert len(Path(f"{name}.jsonl").read_text().splitlines()) == 20
    assert json.loads(scores)["item_f1"] > 0
    assert "URL: https://world.test/comet/" in program and program.endswith("0.0\n")
