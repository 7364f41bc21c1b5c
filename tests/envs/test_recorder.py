import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from nextstate.data.trajectory import Trajectory, Turn, read_trajectories
from nextstate.envs import recorder
from nextstate.envs.environment import Environment, Opening
from nextstate.envs.isolated import Isolated
from nextstate.envs.jobs import explorer_jobs
from nextstate.envs.policy import Move, scripted
from nextstate.envs.real import EnvironmentFailed
from nextstate.envs.recorder import Journal
from nextstate.errors import UserError
from tests.envs.processes import assert_all_end, descendants, eventually
from tests.envs.unreliable import Unreliable


def ids(trajectories):
    return [trajectory.id for trajectory in trajectories]


def test_a_hang_a_crash_and_a_bug_each_cost_one_episode_and_leave_no_process(tmp_path):
    original = Unreliable(pids=tmp_path / "pids", trouble={1: "hang", 3: "crash", 4: "bug"})
    environment = Isolated(original)
    environment.reset(0)

    def impatient(opening, random):
        # Only steps get the short limit: starting a worker may be slow on a loaded machine.
        environment.seconds = 3
        try:
            return (yield from original.explore(opening, random))
        finally:
            environment.seconds = 120

    jobs = [recorder.EpisodeJob(f"e{seed}", seed, impatient) for seed in range(6)]
    summary = recorder.record([environment], jobs, tmp_path / "out.jsonl", replays=0)
    assert (summary.recorded, summary.lost) == (3, 3)
    assert ids(read_trajectories(tmp_path / "out.jsonl")) == ["e0", "e2", "e5"]
    daemons = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(daemons) == 7 and not any(map(psutil.pid_exists, daemons))


def test_an_environment_that_always_fails_stops_the_run(tmp_path):
    environment = Unreliable(pids=tmp_path / "pids", trouble={0: "bug", 1: "bug"})
    with pytest.raises(UserError, match=r"2 episodes in a row.*oops"):
        recorder.record_real(environment, explorer_jobs(environment, 2, 0), tmp_path / "out.jsonl")
    assert not list(tmp_path.glob("out*"))


def test_any_environment_can_be_recorded(tmp_path):
    class Parrot(Environment):
        domain = "parrot"
        reset = lambda self, seed=0: Opening("a perch")  # noqa: E731
        step = lambda self, action: action.upper()  # noqa: E731
        close = lambda self: None  # noqa: E731

    job = recorder.EpisodeJob("p", 0, lambda *_: scripted([Move("hello")], task="greet"))
    recorder.record([Parrot()], [job], tmp_path / "out.jsonl.gz", replays=0)
    [trajectory] = read_trajectories(tmp_path / "out.jsonl.gz")
    assert (trajectory.task, trajectory.turns[0].observation, trajectory.turns[0].verifier) == ("greet", "HELLO", None)


def test_resumed_and_parallel_equal_unbroken_and_serial(record, tmp_path):
    whole = record("terminal", "--episodes", 12, "--workers", 1, out=tmp_path / "whole.jsonl")
    marked = whole[0].model_copy(update={"task": "not recorded again"})
    (tmp_path / "out.jsonl").write_bytes(marked.to_line())
    (tmp_path / "out.jsonl.part").write_bytes(marked.to_line() + whole[5].to_line() + whole[6].to_line()[:50])
    assert record("terminal", "--episodes", 12, "--workers", 3) == [marked, *whole[1:]]
    assert not (tmp_path / "out.jsonl.part").exists()


def test_other_seeds_and_options_add_to_the_file(record):
    record("terminal", "--episodes", 1)
    record("terminal", "--episodes", 1, "--seed", 1)
    trajectories = record("terminal", "--episodes", 1, "--set", "faults=1")
    assert len(set(ids(trajectories))) == 3
    assert trajectories[0].turns[0].action != trajectories[1].turns[0].action


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_recorder(how, tmp_path, need_program):
    need_program("bwrap", "tmux")
    out, journal = tmp_path / "out.jsonl", tmp_path / "out.jsonl.part"
    line = [
        sys.executable,
        "-m",
        "nextstate",
        "record",
        "terminal",
        "--episodes",
        "9999",
        "--workers",
        "2",
        "--out",
        out,
    ]
    # A test runner in the background has Ctrl-C ignored, which its children would inherit.
    with subprocess.Popen(
        line, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            eventually(lambda: journal.exists() and journal.stat().st_size > 10_000)
            started = descendants(process.pid)
        finally:
            process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode and len(started) >= 4
    assert_all_end(started)
    assert journal.exists() if how == signal.SIGKILL else list(read_trajectories(out))


def test_listed_actions_are_replayed_and_their_statefulness_measured(record, tmp_path):
    episode = ["mkdir d; cd d; echo hi > a", "cat a", "echo hi", [{"keystrokes": "cat b\n", "duration": 5}], "date"]
    (tmp_path / "actions").write_text(json.dumps(episode) + "\n")
    [trajectory] = record("terminal", "--actions", tmp_path / "actions")
    assert [turn.tags for turn in trajectory.turns] == [["silent"], ["stateful"], [], ["error"], []]
    assert [turn.verifier["kind"] for turn in trajectory.turns] == ["exact"] * 4 + ["fields"]


def test_trajectories_are_replayed_with_their_faults(record, tmp_path):
    first = record("terminal", "--episodes", 2, "--seed", 4, "--set", "faults=0.5", out=tmp_path / "first.jsonl.xz")
    again = record("terminal", "--actions", tmp_path / "first.jsonl.xz")
    assert first[0].meta["faults"]
    assert [(each.meta, each.turns) for each in again] == [(each.meta, each.turns) for each in first]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["moon"], "choose from: .*terminal, swe"),  # installed plug-ins come first
        (["terminal", "--set", "explorr=wide"], "explorr: unknown key. The options of terminal are: faults"),
        (["terminal", "--set", "faults"], "expected key=value"),
        (["swe", "--set", "repo=/no/such/folder"], "repo: Path does not point to a directory"),
        (["terminal", "--agent", "http://127.0.0.1:1"], "--agent-model"),
        (["terminal", "--actions", __file__], "test_recorder.py:1: not a trajectory"),
    ],
)
def test_mistakes_are_explained(record, arguments, message):
    with pytest.raises(UserError, match=message):
        record(*arguments)


def test_other_files_and_other_recorders_are_left_alone(record, tmp_path):
    (tmp_path / "notes").write_text("precious\n")
    with pytest.raises(UserError, match="notes:1: not a trajectory"):
        record("terminal", out=tmp_path / "notes")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious\n"]
    with Journal(tmp_path / "out.jsonl"), pytest.raises(UserError, match="another recorder"):
        record("terminal")


def test_recording_does_not_import_torch(tmp_path, need_program):
    need_program("bwrap", "tmux")
    line = ["-X", "importtime", "-m", "nextstate", "record", "terminal", "--episodes", "1", "--out", tmp_path / "out"]
    imports = subprocess.run([sys.executable, *line], capture_output=True, text=True, check=True).stderr
    assert "nextstate.envs.recorder" in imports and " torch" not in imports


def test_episodes_that_always_fail_do_not_stop_a_resumed_run(tmp_path):
    def play(job):
        if int(job.id) % 2:
            raise EnvironmentFailed("as before")
        return Trajectory(id=job.id, domain="mine", turns=[Turn(action="a", observation="b")])

    jobs = [SimpleNamespace(id=str(number)) for number in range(40)]
    for count in (30, 40):
        summary = recorder.produce("record", [play], jobs[:count], tmp_path / "out.jsonl")
    assert (summary.lost, len(list(read_trajectories(tmp_path / "out.jsonl")))) == (20, 20)


def test_there_is_a_worker_for_each_core_that_the_process_may_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    monkeypatch.setattr(recorder, "record", lambda environments, *_: len(environments))
    environment = Unreliable(pids=tmp_path / "pids", trouble={})
    assert recorder.record_real(environment, explorer_jobs(environment, 9, 0), tmp_path / "out.jsonl") == 3
