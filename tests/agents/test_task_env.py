import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

from nextstate import SimulationFailed
from nextstate.agents.task_env import TaskEnv
from nextstate.agents.tasks import terminal_tasks
from nextstate.envs.sandbox import FILE_FAULTS
from nextstate.errors import UserError
from tests.agents.shell import answer, shell_simulator

TASKS = terminal_tasks(10)
COPY = TASKS[2]


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker_passes(terminal):
    for environment in (terminal, shell_simulator(), shell_simulator().episode("terminal")):
        check_env(TaskEnv(environment, TASKS, faults=0.5), skip_render_check=True)


def test_the_last_turn_ends_the_episode():
    environment = TaskEnv(shell_simulator(), [COPY.model_copy(update={"turns": 2})])
    assert environment.reset()[0] == COPY.goal
    assert [environment.step(action)[1:4] for action in COPY.solution] == [(0, False, False), (1, True, False)]
    with pytest.raises(ResetNeeded):
        environment.step("ls")


def test_a_failed_simulation_is_raised_and_never_observed():
    simulator = shell_simulator(lambda history: None if "boom" in history.turns[-1].action else answer(history))
    environment = TaskEnv(simulator, [COPY])
    environment.reset()
    with pytest.raises(SimulationFailed):
        environment.step("boom")
    assert [turn.tags for turn in environment.trajectory.turns] == [["setup"]]
    with pytest.raises(ResetNeeded):
        environment.step("done")


def test_faults_are_real_and_pass_and_a_simulator_is_told_of_the_same(terminal):
    real, simulated = TaskEnv(terminal, [COPY], 0.5), TaskEnv(shell_simulator(), [COPY], 0.5)
    seen = set()
    for seed in range(4):
        for environment in (real, simulated):
            environment.reset(seed=seed)
            steps = [environment.step(COPY.solution[1]) for _ in range(COPY.turns)]
            assert steps[-1][1] == any(not step[4]["fault"] for step in steps)
        first = real.trajectory.turns[1]
        assert ("Permission denied" in first.observation) == bool(first.instruction)
        told = [[turn.instruction for turn in each.trajectory.turns] for each in (real, simulated)]
        assert told[0] == told[1]
        assert not any(turn.instruction for turn in real.trajectory.turns if turn.tags != ["agent"])
        seen.update(told[0])
    assert seen == {"", *FILE_FAULTS.values()}


def test_a_broken_set_up_is_reported(terminal):
    with pytest.raises(UserError, match=r"set-up.*No such file"):
        TaskEnv(terminal, [COPY.model_copy(update={"setup": ["cat nothing"]})]).reset()
