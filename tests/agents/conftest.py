import pytest

from nextstate.envs.registry import make_environment


@pytest.fixture
def terminal(need_program):
    need_program("bwrap", "tmux")
    with make_environment("terminal") as environment:
        yield environment
