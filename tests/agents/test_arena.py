import nextstate
from nextstate.agents.arena import Arena
from tests.scripted import Scripted


def test_a_model_without_tools_of_its_own_is_given_the_real_environments(need_program):
    need_program("bwrap", "git")
    model = Scripted(lambda _: "ok")
    task = nextstate.Task(goal="Look", domain="swe", checks=[nextstate.Check(action="ls", contains="ok")])
    assert Arena(nextstate.Simulator(model)).accepts([task]) == [True]
    assert "grep" in str(model.questions[0].trajectory.tools)
