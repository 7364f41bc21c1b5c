"""The tasks, the rule and the sampler of the benchmark on search in fictional worlds."""

from itertools import islice
from random import Random

import pytest
import torch

from benchmarks import search_transfer as benchmark
from nextstate.agents.drills import fresh_policy
from nextstate.agents.tasks import terminal_tasks
from nextstate.data.actions import tool_action


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return list(islice(benchmark.draw([benchmark.world(0, tmp_path_factory.mktemp("worlds"))], Random(0)), 20))


def test_any_hit_may_be_asked_for_and_only_its_page_has_the_answer(tasks):
    assert {task.rank for task in tasks} == {0, 1, 2}
    for task in tasks:
        listing, page = (benchmark.observe(task.pages, action) for action in task.script(task.rank)[:2])
        *_, title, _, cue, _ = task.goal.split('"')
        assert f"{task.rank + 1}. {title}\n" in listing and f"{cue} {task.answer} " in " ".join(page.split())
        assert task.answer not in task.goal + listing


def test_solving_needs_the_right_page_and_the_one_word(tasks):
    task = tasks[0]
    search, opening, answer = task.script(task.rank)
    for replies, marks in [
        ([search, opening, f'"{answer.upper()}".'], [1, 1, 1, 1, 0]),
        ([search, opening, f"{answer} or another"], [1, 1, 1, 0, 0]),
        ([search, opening, None], [1, 1, 1, 0, 1]),
        (task.script(task.rank - 1), [1, 1, 0, 0, 0]),
        ([search, tool_action("web_extractor", url="https://world.test/none"), answer], [1, 0, 0, 0, 0]),
        ([search, search, answer], [0, 0, 0, 0, 0]),
        ([None, opening, answer], [0, 0, 0, 0, 1]),
    ]:
        assert benchmark.mark(task, replies) == marks


@pytest.mark.parametrize("with_example", [False, True])
def test_a_cached_batch_writes_what_each_whole_history_would(tasks, monkeypatch, with_example):
    monkeypatch.setattr(benchmark, "REPLY_TOKENS", (3, 3, 3))
    policy = fresh_policy(terminal_tasks(20), 0)
    model, renderer = policy.model.double(), policy.renderer
    for weight in model.parameters():
        weight.data *= 8 if weight.ndim == 2 else 1  # so that a reply depends on more than the last token
    model.generation_config.do_sample = False
    renderer.action = str
    example = benchmark.demonstration(policy, tasks[-1]).tokens if with_example else []
    monkeypatch.setattr(benchmark, "observe", lambda pages, action: "seen " * (sum(map(ord, action)) % 7))
    with torch.no_grad():
        for task, replies in zip(tasks[:3], benchmark.play(policy, tasks[:3], example), strict=True):
            tokens = example + (
                renderer.observation(task.goal) if example else renderer.opening(benchmark.SYSTEM, task.goal)
            )
            for reply in replies:
                [written] = policy.reply([tokens], 3)
                assert str(written) == reply
                tokens += written + renderer.observation(benchmark.observe(task.pages, reply))
