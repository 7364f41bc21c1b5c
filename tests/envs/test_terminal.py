from itertools import pairwise
from random import Random

import pytest

from nextstate.data.actions import command_action, keys_action
from nextstate.envs.episode import record_episode
from nextstate.envs.policy import scripted
from nextstate.envs.real import MAX_OBSERVATION
from nextstate.envs.terminal.wide_explorer import SCENES


@pytest.fixture
def terminal(start):
    return start("terminal")


def run(terminal, command):
    return terminal.step(command_action(command))


@pytest.mark.parametrize("text", ["a;", "é ☃ 日本", "%end 1 1 1", "#{pane_id} ~ \\ $x", "C-c", "x" * 700])
def test_text_arrives_as_typed(terminal, text):
    assert run(terminal, f"echo '{text}'") == f"echo '{text}'\n{text}\n~$"


def test_output_longer_than_the_screen_is_whole_and_shown_once(terminal):
    assert run(terminal, "seq 300").split("\n") == ["seq 300", *map(str, range(1, 301)), "~$"]
    assert run(terminal, "pwd") == "pwd\n/home/user\n~$"
    assert run(terminal, "clear") == "~$"


def test_endless_output_is_cut_and_can_be_interrupted(terminal):
    observation = terminal.step(keys_action("yes 0123456789abcdef\n", duration=0.3))
    assert len(observation) <= MAX_OBSERVATION and "characters cut" in observation
    assert terminal.step(keys_action("C-c", duration=20)).endswith("~$")


def test_a_wait_collects_late_output(terminal):
    assert terminal.step(keys_action("sleep 2; echo late\n", duration=0.1)) == "sleep 2; echo late"
    assert terminal.step(keys_action("", duration=30)) == "\nlate\n~$"


def test_several_lines_are_echoed_in_order(terminal):
    assert run(terminal, "echo a\ncat <<E\nb\nE") == "echo a\na\n~$ cat <<E\n> b\n> E\nb\n~$"


def test_a_full_screen_program_gives_the_screen(terminal):
    run(terminal, "seq 100 > n")
    assert terminal.step(keys_action("less n\n", duration=0.3)).split("\n") == [*map(str, range(1, 40)), "n"]
    assert terminal.step(keys_action("q", duration=20)) == "\n~$"


def test_the_episode_outlives_exit(terminal):
    run(terminal, "echo kept > a")
    run(terminal, "exit")
    assert run(terminal, "cat a") == "cat a\nkept\n~$"


def test_failure_is_an_exit_status_with_a_message(terminal):
    for command, failed in [("cat nothing", True), ("echo a | grep b", False), ("echo error", False)]:
        run(terminal, command)
        assert terminal.failed == failed


def test_faults_are_real_and_repaired(record):
    trajectories = record("terminal", "--episodes", 3, "--set", "faults=1")
    faulted = [
        (a, b) for each in trajectories for a, b in zip(each.turns, each.turns[1:], strict=False) if a.instruction
    ]
    assert len({turn.instruction for turn, _ in faulted}) == 2
    for turn, retry in faulted:
        assert "Permission denied" in turn.observation and "control" in turn.tags
        assert retry.action == turn.action and "error" not in retry.tags


@pytest.mark.parametrize("scene", SCENES, ids=lambda scene: scene.__name__)
def test_each_wide_scene_returns_to_the_prompt(terminal, scene):
    trajectory = record_episode(terminal, lambda *_: scripted(scene(Random(1), "maple")), "one", 0, replays=0)
    assert trajectory.turns[-1].observation.endswith("~$")
    assert any("stateful" in turn.tags for turn in trajectory.turns) or scene.__name__ == "_editor"
    assert not any("command not found" in turn.observation for turn in trajectory.turns)


def test_the_careless_explorer_reads_what_is_gone_repeats_itself_and_moves_on_after_a_fault(record):
    options = ["--set", "explorer=careless", "--set", "faults=0.2", "--set", "replays=0"]
    trajectories = record("terminal", "--episodes", 30, *options)
    pairs = [pair for trajectory in trajectories for pair in pairwise(trajectory.turns)]
    assert any(
        a.observation.startswith("rm ") and "No such file" in b.observation for a, b in pairs if not a.instruction
    )
    assert any("Permission denied" in a.observation and a.action != b.action for a, b in pairs if "control" in a.tags)
    assert any(a.instruction and "error" not in a.tags for a, _ in pairs)
    assert any(">>" in a.action and a.action == b.action for a, b in pairs if not a.instruction)
