from nextstate.data.actions import tool_action
from nextstate.envs.api.design import ApiDesign
from nextstate.envs.episode import record_episode
from nextstate.envs.registry import make_environment


def test_a_few_episodes_share_an_api_and_no_others_have_its_tools():
    apis = make_environment("api")
    names = [frozenset(tool["name"] for tool in apis.reset(seed).tools) for seed in range(400)]
    assert len(set(names[:4])) == 1
    assert len(frozenset().union(*names)) == sum(map(len, names[::4]))


def test_every_design_can_be_explored_and_keeps_what_is_written():
    apis = make_environment("api", episodes_each=1)
    for seed in range(300):
        record_episode(apis, apis.explore, "one", seed, replays=0)
        design = ApiDesign(seed)
        tool = {operation: name for name, operation in design.tools.items()}
        read = tool_action(tool["get"], **{design.key: "KEY-1"})
        apis.reset(seed)
        assert apis.step(read) and apis.failed
        apis.step(tool_action(tool["create"], **dict.fromkeys(design.fields, "VALUE-1"), **{design.key: "KEY-1"}))
        assert "KEY-1" in apis.step(read) and not apis.failed
        assert apis.step(read).count("VALUE-1") == len(design.fields)


def test_apis_are_named_with_words_though_the_terminal_explorer_may_use_letters():
    designs = [ApiDesign(number) for number in range(200)]
    lettered = [design for design in designs if max(map(len, [design.noun, design.notes[:-1], *design.fields])) <= 2]
    assert len(lettered) <= 2
