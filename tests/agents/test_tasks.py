import json

import pytest

from nextstate.agents.task_env import TaskEnv
from nextstate.agents.tasks import read_tasks, terminal_tasks
from nextstate.errors import UserError
from tests.agents.shell import shell_simulator

TASK = {"version": 1, "goal": "Make é", "checks": [{"action": "ls", "contains": "é"}]}


def play(environment, task, actions):
    environment.reset(options={"task": task})
    return [environment.step(action)[:3] for action in [*actions, "done"]]


def test_no_seed_trains_on_a_test_task():
    training, testing = (
        {task.id for seed in range(3) for task in terminal_tasks(500, split, seed)} for split in ("train", "test")
    )
    assert min(len(training), len(testing)) > 1400
    assert not training & testing
    assert terminal_tasks(9, seed=1) == terminal_tasks(9, seed=1) != terminal_tasks(9, seed=2)


def test_each_kind_is_checked_alike_in_reality_and_in_a_faithful_simulator(terminal):
    tasks = terminal_tasks(5, "test")
    real, simulated = TaskEnv(terminal, tasks), TaskEnv(shell_simulator(), tasks)
    for task in tasks:
        steps = play(real, task, task.solution)
        assert steps == play(simulated, task, task.solution)
        assert [step[1:] for step in steps] == [(0, False), (0, False), (1, True)]
        seen = steps[0][0].split("\n")[1]
        assert seen in task.solution[1]
        assert seen not in task.goal
        assert play(real, task, task.solution[:1])[-1][1:] == (0, True)
    copy = tasks[2]
    assert play(real, copy, [copy.solution[1].replace("cp", "mv", 1)])[-1][1] == 0


def test_a_check_is_not_passed_by_its_own_echo(terminal):
    task = terminal_tasks(1)[0].model_validate(TASK | {"checks": [{"action": "ls -I sky", "contains": "sky"}]})
    assert play(TaskEnv(terminal, [task]), task, [])[-1][1] == 0


def test_a_file_as_windows_saves_it(tmp_path):
    lines = [json.dumps(TASK | {"seed": seed}, ensure_ascii=False) for seed in range(2)]
    (tmp_path / "tasks.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig", newline="")
    assert [(task.goal, task.seed) for task in read_tasks(tmp_path / "tasks.jsonl")] == [("Make é", 0), ("Make é", 1)]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (TASK | {"split": "test"}, "those of line 1"),
        (TASK | {"version": 2}, "version"),
        ({"goal": "a", "checks": TASK["checks"]}, 'add "version"'),
        (TASK | {"checks": []}, "checks"),
        (TASK | {"checks": [{"action": "ls"}]}, "either output or contains"),
        (TASK | {"goals": "a"}, "goals: unknown key"),
        (TASK | {"domain": "swe"}, "its own file"),
    ],
)
def test_a_bad_line_is_named(tmp_path, second, message):
    (tmp_path / "tasks.jsonl").write_text(f"{json.dumps(TASK)}\n{json.dumps(second)}\n")
    with pytest.raises(UserError, match=f"tasks.jsonl:2: .*{message}"):
        read_tasks(tmp_path / "tasks.jsonl")
