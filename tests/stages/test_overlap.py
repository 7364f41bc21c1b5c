"""GSPO with `nextstate serve --rollouts`: weights by broadcast, overlap, stragglers, refills and servers that fail."""

import os
import signal
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
import torch

from nextstate.errors import Interrupted, UserError
from nextstate.inference.local import LocalGenerator
from nextstate.inference.updatable import UpdatableModel, checksum
from nextstate.model.loading import open_weights, skeleton
from nextstate.model.sampler import Sampler
from nextstate.stages.gspo import sending
from nextstate.stages.gspo import stage as gspo
from nextstate.stages.gspo.prompts import PromptStream
from tests.ranks import on_ranks
from tests.rollout_server import OwnServer
from tests.runs import metrics, small_recipe, train_alone, train_stages

PROMPTS = 4


@pytest.fixture
def start(base_run):
    with ExitStack() as stack:
        yield lambda port=0: stack.enter_context(OwnServer(base_run / "sft/model", port))


@pytest.fixture
def recipe(corpus, base_run):
    def served_by(servers, *more):
        server = f"gspo.server={{transfer='direct', urls={[each.url for each in servers]}}}"
        fast = [f"gspo.prompts={PROMPTS}", "gspo.max_new_tokens=16", "gspo.refill=0"]
        return small_recipe(corpus, f"model.init={base_run}", server, *fast, *more)

    return served_by


@pytest.fixture
def after_sending(monkeypatch):
    """Functions that are called with the engine and the number of sends so far."""
    calls, sends, real = [], [], sending.WeightSender.send

    def send(sender, engine):
        real(sender, engine)
        sends.append(engine)
        for call in calls:
            call(engine, len(sends))

    monkeypatch.setattr(sending.WeightSender, "send", send)
    return calls


@pytest.fixture
def trained(monkeypatch):
    """For each step that got its groups, their places in the stream."""
    steps, real = [], PromptStream.finish
    monkeypatch.setattr(
        PromptStream,
        "finish",
        lambda stream, prompts: (
            steps.append([(p.place.draw, p.place.number) for p in prompts]),
            real(stream, prompts),
        ),
    )
    return steps


def each_once(steps):
    return [(draw, number) for draw in range(1, steps + 1) for number in range(PROMPTS)]


def assert_has_weights(server, engine):
    assert server.checksums() == {name: checksum(each) for name, each in engine.model.named_parameters()}


def column(run, key):
    return [line.get(key) for line in metrics(run, "gspo")]


def stop_in_step(after_sending, step):
    after_sending.append(lambda _, sends: sends == step and os.kill(os.getpid(), signal.SIGUSR1))


def test_a_broadcast_trains_as_the_disk_does_and_resumes_exactly(start, recipe, after_sending, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "BUCKET_BYTES", 50_000)
    server, settings = start(), ["gspo.steps=3", "gspo.refill=1.5", "gspo.group_size=2"]
    after_sending.append(lambda engine, _: assert_has_weights(server, engine))
    stop_in_step(after_sending, 2)
    with pytest.raises(Interrupted, match="saved step 2"):
        train_alone(recipe([server], *settings), tmp_path / "sent", ["gspo"])
    sent = train_alone(recipe([server], *settings), tmp_path / "sent", ["gspo"])
    written = train_alone(recipe([server], *settings, "gspo.server.transfer=disk"), tmp_path / "written", ["gspo"])
    for key in ("reward", "loss", "grad_norm", "groups_refilled"):
        assert column(sent, key) == column(written, key)
    assert any(column(sent, "groups_refilled")[:2])
    assert column(sent, "staleness") == [0, 0, 0]
    assert max(column(sent, "logprob_gap_max")) < 1e-3


def test_the_trainers_own_sampler_refills_too(corpus, base_run, tmp_path, trained, capsys):
    settings = ["gspo.steps=2", "gspo.group_size=2", "gspo.refill=9", "gspo.staleness=1", "gspo.max_new_tokens=16"]
    lines = metrics(train_alone(small_recipe(corpus, f"model.init={base_run}", *settings), tmp_path, ["gspo"]), "gspo")
    assert all((line["groups_refilled"], line["staleness"]) == (line["groups_skipped"], 0) for line in lines)
    places = [place for step in trained for place in step]
    assert len(places) == len(set(places)) == 10 + sum(line["groups_refilled"] for line in lines) > 10
    assert "the trainer samples its own rollouts" in capsys.readouterr().err


def test_overlap_loses_no_prompt_and_repeats_none_over_a_restart(start, recipe, after_sending, trained, tmp_path):
    server = start()
    settings = recipe([server], "gspo.steps=6", "gspo.staleness=2", "gspo.minibatches=1", "gspo.importance_cap=1.05")
    after_sending.append(lambda engine, _: assert_has_weights(server, engine))
    stop_in_step(after_sending, 3)
    with pytest.raises(Interrupted, match="saved step 3"):
        train_alone(settings, tmp_path, ["gspo"])
    lines = [line for line in metrics(train_alone(settings, tmp_path, ["gspo"]), "gspo") if "ratio" in line]
    assert sorted(place for step in trained for place in step) == each_once(6)
    assert 0 < max(column(tmp_path, "staleness")) <= 2
    assert [(line["ratio"], line["clip_fraction"]) for line in lines] == [(pytest.approx(1), 0)] * len(lines)
    assert lines[0]["importance_truncated"] == 0 < max(line["importance_truncated"] for line in lines)


def test_a_straggler_holds_up_no_step_and_is_sampled_again(start, recipe, trained, tmp_path, monkeypatch):
    hung, real = [], LocalGenerator.submit
    monkeypatch.setattr(
        LocalGenerator, "submit", lambda *call: real(*call) if hung else hung.append(Future()) or hung[0]
    )
    train_alone(recipe([start()], "gspo.staleness=1"), tmp_path, ["gspo"])
    assert sorted(place for step in trained for place in step) == each_once(4)
    assert column(tmp_path, "groups_restarted")[:2] == [0, 1]
    assert max(column(tmp_path, "staleness")) == 1
    assert hung[0].cancelled()


def test_a_dead_server_is_left_out_and_rejoins(start, recipe, after_sending, trained, tmp_path, capsys):
    servers = [start(), start()]

    def fail(engine, sends):
        if sends == 1:
            servers[0].stop()
        elif sends == 2:
            servers[0] = start(servers[0].port)
        elif sends == 3:  # it restarts between two updates, so no request fails
            servers[1].stop()
            servers[1] = start(servers[1].port)
        else:
            for server in servers:
                assert_has_weights(server, engine)

    after_sending.append(fail)
    train_alone(recipe(servers), tmp_path, ["gspo"])
    assert column(tmp_path, "rollout_servers") == [1, 1, 2, 2]
    assert column(tmp_path, "rollout_failures") == [0] * 4
    assert sorted(place for step in trained for place in step) == each_once(4)
    said = capsys.readouterr().err
    assert (said.count("going on with 1 of 2 servers"), said.count("is back")) == (1, 1)


def test_a_server_that_breaks_a_broadcast_is_left_out(start, recipe, after_sending, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "BUCKET_BYTES", 50_000)
    servers, real, buckets = [start(), start()], UpdatableModel.receive, []

    def receive(model, *listing):
        if model.generator is servers[0].generator and (buckets.append(listing) or len(buckets) in (2, 4)):
            model._group.close()
            raise OSError("out of memory")
        real(model, *listing)

    monkeypatch.setattr(UpdatableModel, "receive", receive)
    after_sending.append(lambda engine, sends: [assert_has_weights(each, engine) for each in servers[sends == 1 :]])
    train_alone(recipe(servers, "gspo.steps=2"), tmp_path, ["gspo"])
    assert column(tmp_path, "rollout_servers") == [1, 2]


def test_the_last_server_to_die_stops_the_run_at_a_checkpoint(start, recipe, after_sending, tmp_path):
    server = start()
    after_sending.append(lambda _, sends: sends == 2 and server.stop())
    with pytest.raises(UserError, match=r"step 1 is saved: the rollout server at .* does not answer"):
        train_alone(recipe([server]), tmp_path, ["gspo"])


def test_lora_sends_the_adapter_alone(start, recipe, after_sending, tmp_path):
    server, files = start(), set()
    after_sending.append(lambda engine, _: assert_has_weights(server, engine))
    after_sending.append(lambda *_: files.update(file.name for file in tmp_path.glob("gspo/served/*/*")))
    train_alone(recipe([server], "model.lora_rank=2", "gspo.steps=3", "gspo.learning_rate=1e-2"), tmp_path, ["gspo"])
    assert files == {"adapter_config.json", "adapter_model.safetensors"}
    assert max(column(tmp_path, "logprob_gap_max")) < 1e-3


def test_two_ranks_broadcast_their_shards_and_the_first_makes_every_request(start, recipe, tmp_path):
    validation = ["gspo.validate_every=2", "validation.turns=3", "eval.max_new_tokens=8", "gspo.reward=reference"]
    settings = recipe([server := start()], "gspo.steps=2", "gspo.staleness=1", "parallel.expert=2", *validation)
    on_ranks(2, train_stages, settings, tmp_path, ["gspo"])
    assert column(tmp_path, "validation_failures") == [None, 0]
    assert any(column(tmp_path, "grad_norm"))
    final = open_weights(tmp_path / "gspo/model")  # the last validation sent these
    assert server.checksums() == {
        name: checksum(final.read(name, shape)) for name, shape in skeleton(final.config).shapes.items()
    }


@pytest.mark.parametrize("served", [True, False])
def test_a_signal_gives_up_long_rollouts_and_saves(start, recipe, tmp_path, monkeypatch, served):
    monkeypatch.setattr(gspo, "GRACE_SECONDS", 0.0)
    settings, real = recipe([start()] if served else [], "gspo.steps=2", "gspo.checkpoint_every=9"), Sampler.tick
    signalled = []

    def endless(sampler):
        if not metrics(tmp_path, "gspo"):
            return real(sampler)
        if not signalled:
            signalled.append(os.kill(os.getpid(), signal.SIGUSR1))
        return []

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="gave up step 2 and saved step 1"):
        patch.setattr(Sampler, "tick", endless)
        train_alone(settings, tmp_path, ["gspo"])
    assert column(train_alone(settings, tmp_path, ["gspo"]), "step") == [1, 2]


def test_a_bucket_holds_each_parameter_in_the_dtype_that_it_is_sent_in(corpus, base_run, monkeypatch):
    from nextstate.engine.world import Ranks
    from nextstate.runs.pipeline import make_engine

    monkeypatch.setattr(sending, "BUCKET_BYTES", 20_000)
    recipe = small_recipe(corpus, "parallel.precision=bf16")
    engine = make_engine(open_weights(base_run / "sft/model"), recipe.gspo, recipe.parallel, Ranks())
    engine.source.layout.dtypes = dict.fromkeys(engine.shapes, "bfloat16")
    buckets = list(sending.gather_buckets(engine, {name: sending._sent_dtype(engine, name) for name in engine.shapes}))
    assert all(len(bucket) == 1 or sum(each.nbytes for each in bucket.values()) <= 20_000 for bucket in buckets)
    sent = {name: tensor for bucket in buckets for name, tensor in bucket.items()}
    for name, parameter in engine.model.named_parameters():
        kept = name.endswith(("A_log", "dt_bias", "linear_attn.norm.weight"))
        torch.testing.assert_close(sent[name], parameter if kept else parameter.bfloat16(), atol=0, rtol=0)
