"""GSPO with rollouts from a server that can take new weights only from the disk."""

from pathlib import Path

import pytest

from nextstate.errors import UserError
from tests.ranks import on_ranks
from tests.rollout_server import RolloutServer
from tests.runs import metrics, small_recipe, train_alone, train_stages


@pytest.fixture
def serving(corpus, base_run):
    def recipe(servers, kind, *more):
        server = f"gspo.server={{kind='{kind}', urls={[each.url for each in servers]}}}"
        fast = ["gspo.steps=2", "gspo.prompts=4", "gspo.temperature=1.1", "gspo.learning_rate=1e-2"]
        return small_recipe(corpus, f"model.init={base_run}", server, *fast, *more)

    return recipe


def gaps(run):
    return [line["logprob_gap_max"] for line in metrics(run, "gspo")]


@pytest.mark.parametrize(("kind", "more"), [("vllm", []), ("sglang", ["model.lora_rank=2"])])
def test_the_servers_follow_the_trainer(serving, base_run, tmp_path, kind, more, capsys):
    start = base_run / "sft/model"
    with RolloutServer(kind, start) as one, RolloutServer(kind, start) as other:
        run = train_alone(serving([one, other], kind, *more), tmp_path, ["gspo"])
    assert "grad_norm" in metrics(run, "gspo")[0]
    assert max(gaps(run)) < 1e-3
    assert one.loads == other.loads
    assert len(set(one.loads)) == 2
    assert len(one.prompts) + len(other.prompts) == 32 > len(one.prompts) > 0
    assert capsys.readouterr().err.count("every step will write the whole model") == 1
    assert all(one.prompts.count(prompt) % 4 == 0 for prompt in one.prompts)  # a group has one server
    assert not Path(one.loads[-1]).parent.exists()


def test_validation_generates_on_the_servers_with_each_steps_weights(serving, base_run, tmp_path):
    with RolloutServer("vllm", base_run / "sft/model") as server:
        recipe = serving(
            [server], "vllm", "gspo={steps=1, validate_every=1}", "validation.turns=3", "eval.max_new_tokens=8"
        )
        lines = metrics(train_alone(recipe, tmp_path, ["gspo"]), "gspo", 0)
    assert [line["validation_failures"] for line in lines] == [0, 0]
    assert (len(server.loads), len(server.prompts)) == (2, 3 + 16 + 3)


def test_the_gap_shows_a_server_that_keeps_its_old_weights(serving, base_run, tmp_path, capsys):
    with RolloutServer("sglang", base_run / "sft/model", deaf=True) as server:
        first, second = gaps(train_alone(serving([server], "sglang"), tmp_path, ["gspo"]))
    assert first < 1e-3 < 0.1 < second
    assert "may not be loading the new weights" in capsys.readouterr().err


def test_two_ranks_send_their_shards_to_the_server(serving, base_run, tmp_path):
    with RolloutServer("vllm", base_run / "sft/model") as server:
        on_ranks(2, train_stages, serving([server], "vllm", "parallel.expert=2"), tmp_path, ["gspo"])
    assert max(gaps(tmp_path)) < 1e-3
    assert (len(server.loads), len(server.prompts)) == (2, 32)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_refused_rollouts_are_counted_and_a_step_with_no_others_stops_the_run(serving, base_run, tmp_path, kind):
    seen = []

    def refuses(prompt):
        seen.append(prompt)
        return len(seen) % 4 == 0 or len(seen) > 16

    server = RolloutServer(kind, base_run / "sft/model", refuses=refuses)
    with server, pytest.raises(UserError, match=r"step 1 is saved.*refused every request of step 2"):
        train_alone(serving([server], kind), tmp_path, ["gspo"])
    assert [line["rollout_failures"] for line in metrics(tmp_path, "gspo")] == [4]


def test_the_wrong_kind_of_server_is_named(serving, base_run, tmp_path):
    server = RolloutServer("sglang", base_run / "sft/model")
    with server, pytest.raises(UserError, match=r"no step was made.*VLLM_SERVER_DEV_MODE=1, or set gspo\.server\.kind"):
        train_alone(serving([server], "vllm"), tmp_path, ["gspo"])
