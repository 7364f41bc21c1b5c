"""The tokenizer for short shell sessions."""

import json
from importlib.resources import files
from itertools import islice

import pytest

from nextstate.data.actions import command_action, tool_action
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer, train_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    sample = list(islice(read_trajectories(files("nextstate.data") / "corpora" / "terminal-open.jsonl.xz"), 300))
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(sample, 2048, "compact", word_pieces=96).save_pretrained(folder)
    return Renderer(load_tokenizer(folder), "compact")


def holds(tokens, part):
    return any(tokens[start : start + len(part)] == part for start in range(len(tokens)))


@pytest.mark.parametrize("name", ["notes.txt", "Quarterly_2031.csv", "nothing", "x1"])
def test_a_name_is_the_same_tokens_wherever_it_stands(renderer, name):
    commands = [f"cat {name}", f'echo "{name}" >> a', f"printf 'a\\n{name}\\n' > b"]
    actions = [command_action(command, duration) for command in commands for duration in (5, 0.37)]
    outputs = [f"ls\na  {name}\n~$", f"cat: {name}: No such file or directory\n~$", f"cd\n~/{name}$"]
    for text in [*commands, *actions, *outputs]:
        assert holds(renderer.encode(text), renderer.encode(name)), text


def test_boilerplate_takes_few_tokens_and_any_text_comes_back(renderer):
    assert len(renderer.tokenizer) < 600
    assert len(renderer.encode(command_action("cat a.txt"))) == 4
    assert len(renderer.encode("2031")) == 4
    text = command_action('echo "naïve 日本\t\\n" >> \\"') + "\n~$"
    assert renderer.decode(renderer.encode(text)) == text


def test_in_tool_calls_a_value_is_the_same_tokens_wherever_it_stands():
    def episode(number):
        reply = json.dumps({"owner": "Aarav", "city": "Oslo", "seats": 2})  # the same in every task
        turns = [Turn(action=tool_action("get_trip", owner="Aarav"), observation=reply)] * 2
        return Trajectory(id=str(number), domain="mcp", turns=turns)

    tokenizer = train_tokenizer([episode(number) for number in range(10)], 500, "compact", word_pieces=20)
    action, reply = (
        [tokenizer.decode([token]) for token in tokenizer.encode(text)]
        for text in (tool_action("get_trip", owner="Aarav"), episode(0).turns[0].observation)
    )
    assert action == ['{"name": "get_trip", "arguments": {"owner": "', "Aarav", '"}}']
    assert reply == ['{"owner": "', "Aarav", '", "city": "', "Oslo", '", "seats": ', "2", "}"]
