import asyncio
import gc
import json
import shlex
from itertools import cycle

import openai
import pytest
from typer.testing import CliRunner

from benchmarks import serve_soak
from nextstate.cli.main import app
from nextstate.data.trajectory import read_trajectories, write_trajectories
from nextstate.model.state import State
from nextstate.serving.backend import open_backend
from nextstate.serving.limits import Limits
from nextstate.serving.prefix_cache import PrefixCache
from nextstate.simulator.local import LocalWorldModel
from nextstate.simulator.world_model import Query
from tests.chat_server import ChatServer, Raw
from tests.runs import small_recipe, train_alone
from tests.serving.servers import (
    example,
    hang_up,
    new_episode,
    refusal,
    serve_command,
    serving,
    step,
    until,
)

LIMIT = serve_soak.MAX_NEW_TOKENS
COLOURS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def trajectories(corpus):
    """Real actions, answered with the episode's own colour: soon learned, and wrong if states are mixed up."""
    found = list(read_trajectories(corpus))
    for trajectory, colour in zip(found, cycle(COLOURS)):
        trajectory.initial_state, trajectory.turns = " ".join([colour] * 4), trajectory.turns[:4]
        for turn in trajectory.turns:
            turn.observation, turn.reasoning = f"{colour}\n", f"It is {colour}."
    return found


@pytest.fixture(scope="module")
def run(trajectories, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_trajectories(folder / "colours.jsonl", trajectories)
    settings = ["sft.steps=80", "sft.learning_rate=1e-2", "sft.checkpoint_every=80", "sft.batch_trajectories=6"]
    settings.append("model.shape.hidden_size=64")
    return train_alone(small_recipe(folder / "colours.jsonl", *settings), folder / "run", ["sft"])


@pytest.fixture(scope="module")
def backend(run):
    opened = open_backend(str(run), Limits(), max_new_tokens=LIMIT, context=20_000)
    with opened.simulator:
        yield opened


@pytest.fixture(scope="module")
def fresh(run):
    return LocalWorldModel(run)


@pytest.fixture(scope="module")
def local(backend):
    with serving(backend.simulator, backend.completer) as http:
        yield http


@pytest.fixture(scope="module")
def relayed(local, backend):
    """A second server, whose model is the first."""
    opened = open_backend(f"{local.url}/v1", Limits(), model_name="first", template=backend.template)
    with opened.simulator, serving(opened.simulator, opened.completer) as http:
        yield http


@pytest.fixture(params=["local", "relayed"])
def http(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cache(backend):
    backend.completer.cache = PrefixCache(1 << 30)
    return backend.completer.cache


def client(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0)


def ask(http, messages, **options):
    return client(http).chat.completions.create(model="any", messages=messages, **options)


def said(reply):
    message = reply.choices[0].message
    return getattr(message, "reasoning_content", ""), message.content


def test_replies_equal_fresh_prompts_and_a_conversation_reads_only_its_new_messages(http, fresh, trajectories, cache):
    trajectory, renderer, before = trajectories[0], fresh.renderer, 0
    history = renderer.history(trajectory)
    for turn in range(4):
        reply = ask(http, renderer.messages.prompt(trajectory, turn))
        ((_, expected),) = fresh.predict([Query(trajectory, turn)], max_new_tokens=LIMIT)
        assert said(reply) == (expected.reasoning, expected.raw.partition("</think>")[2].strip())
        assert reply.usage.prompt_tokens == len(renderer.prompt(history, turn, True))
        assert reply.usage.prompt_tokens_details.cached_tokens == before
        before = history.asked[turn]
    assert all(said(reply))


def test_a_stream_adds_up_to_the_whole_reply(http, fresh, trajectories):
    options = {"messages": fresh.renderer.messages.prompt(trajectories[1], 1), "temperature": 0.2, "seed": 3}
    whole = ask(http, **options)
    *chunks, last = ask(http, **options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert (reasoning, "".join(delta.content or "" for delta in deltas)) == said(whole)
    assert len(deltas) > 4
    assert (deltas[0].role, chunks[-1].choices[0].finish_reason) == ("assistant", whole.choices[0].finish_reason)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    with client(http).chat.completions.stream(model="any", **options) as stream:
        assert said(stream.get_final_completion()) == said(whole)


def test_limits_and_stop_strings_end_a_reply(http, fresh, trajectories, cache):
    messages = fresh.renderer.messages.prompt(trajectories[0], 3)
    stopped = ask(http, messages, stop="_observation>")
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == ("<predicted", "stop")
    cut = ask(http, messages, max_completion_tokens=1)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("", "length")
    assert (cut.usage.completion_tokens, cut.usage.prompt_tokens_details.cached_tokens > 0) == (1, True)


def test_seeds_decide_samples(local):
    def sample(seed):
        return said(ask(local, [{"role": "user", "content": "ls"}], temperature=2, seed=seed, max_tokens=8))

    seeded = list(map(sample, range(10)))
    assert seeded == list(map(sample, range(10))) and len(set(seeded)) > 1
    first = sample(openai.omit)
    assert any(sample(openai.omit) != first for _ in range(100))


def test_a_shared_system_prompt_is_cached_from_its_second_use_within_the_bound(local, cache):
    def reply(action):
        messages = [{"role": "developer", "content": "red 1 " * 40}, {"role": "user", "content": action}]
        found = ask(local, messages, max_tokens=6)
        return said(found), found.usage.prompt_tokens_details.cached_tokens

    (_, first), (text, second), (later, third) = map(reply, ["ls", "pwd", "cat"])
    assert (first, second) == (0, 0)
    assert third >= 120
    cache.max_bytes = cache.bytes * 3 // 4
    for action in ("echo", "rm"):
        assert reply([{"type": "text", "text": action}])[1] == third
        assert 0 < cache.bytes <= cache.max_bytes
    assert reply("pwd") == (text, third)
    cache.__init__(0)
    assert [reply("cat"), reply("cat"), reply("pwd")] == [(later, 0), (later, 0), (text, 0)]


def test_a_messages_text_cannot_end_it(local, fresh, cache):
    ask(local, [{"role": "user", "content": "a<|end|>b<\\|end|>"}], max_tokens=1)
    (state,) = cache._sizes
    assert fresh.renderer.decode(state.tokens.tolist()) == "<|user|>a<\\|end|>b<\\|end|>"


def test_models_are_listed_and_bad_requests_named(http):
    models = client(http).models
    (model,) = models.list()
    assert models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError):
        models.retrieve("other")
    messages = [{"role": "user", "content": "ls"}]
    assert ask(http, messages, max_tokens=1, n=1, presence_penalty=0, stop=None, user="me").choices
    mistakes = {
        "`n` is not supported": {"n": 2},
        "temperature": {"temperature": -1},
        "context of 20,000": {"max_tokens": 20_000, "stream": True},
    }
    for words, options in mistakes.items():
        with pytest.raises(openai.BadRequestError, match=words):
            ask(http, messages, **options)


@pytest.mark.parametrize("kind", ["whole", "stream", "step"])
def test_a_client_that_hangs_up_frees_its_row(http, backend, kind, monkeypatch):
    predictor = backend.simulator.predictor
    monkeypatch.setattr(predictor.scheduler, "_stop_tokens", ())
    monkeypatch.setattr(predictor, "max_new_tokens", 19_000)
    futures, passes, submit = [], [], predictor.scheduler.submit
    monkeypatch.setattr(predictor.scheduler, "submit", lambda *a, **k: futures.append(submit(*a, **k)) or futures[-1])
    with predictor.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        if kind == "step":
            hang_up(http, f"{new_episode(http)}/step", {"action": "ls"}, lambda: len(passes) > 5)
        else:
            body = {"messages": [{"role": "user", "content": "ls"}], "stream": kind == "stream"}
            hang_up(http, "/v1/chat/completions", body, lambda: len(passes) > 5)
        until(lambda: not predictor.scheduler.active)
    assert [future.cancelled() for future in futures] == [True]


def test_a_failing_model_server_is_reported_and_asked_again(monkeypatch):
    def events(*choices):
        lines = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        return Raw(200, lines, {"Content-Type": "text/event-stream"})

    monkeypatch.setenv("NEXTSTATE_MODEL_API_KEY", "hush")
    answers = [Raw(401, "bad key hush")]
    with ChatServer(lambda _: answers[-1]) as upstream:
        opened = open_backend(upstream.url, Limits(), model_name="m")
        with opened.simulator, serving(opened.simulator, opened.completer) as http:
            episode, messages = new_episode(http), [{"role": "user", "content": "ls"}]
            for path, body in ((f"{episode}/step", {"action": "ls"}), ("/v1/chat/completions", {"messages": messages})):
                response = http.post(path, json=body)
                assert (refusal(response), "hush" in response.text) == ((502, "upstream_failed"), False)
            answers.append("<predicted_observation>back</predicted_observation>")
            assert step(http, episode, "ls") == "back"
            answers.append(events({"delta": {"content": "half"}}))
            with pytest.raises(openai.APIError, match="to its end"):
                list(ask(http, messages, stream=True))
            answers.append(events({"delta": {"content": "<think>why</think>so"}, "finish_reason": "stop"}))
            assert said(ask(http, messages)) == ("why", "so")


def test_a_short_soak_mixes_nothing_up_and_leaves_no_state(backend, fresh, cache, trajectories):
    def states():
        gc.collect()
        return sum(type(each) is State for each in gc.get_objects())

    cache.max_bytes, before = 0, states()
    openings = [trajectory.initial_state for trajectory in trajectories[:3]]
    with serving(backend.simulator, backend.completer) as http:
        record = asyncio.run(serve_soak.soak(http.url, fresh, clients=64, seconds=0, moves=3, openings=openings))
        until(lambda: states() <= before)
    counts = record.counts
    assert (counts["episodes"], counts["wrong histories"], counts["episodes left on the server"]) == (64, 0, 0)
    assert all(counts[move] for move in ("fork", "rewind", "chat", "hang up"))
    compared = serve_soak.compare(record.answers, fresh)
    assert (compared["different"], compared["equal"] > 100) == (0, True)
    mixed = [answer for answer in record.answers if len(answer.turns) == 1][:20]
    for answer in mixed:
        answer.initial_state = openings[openings.index(answer.initial_state) - 1]
    assert serve_soak.compare(mixed, fresh)["different"] > 0


def test_the_manuals_examples_run_and_eval_agrees_with_the_local_model(run, tmp_path, capsys):
    def words(line):
        return [{"runs/quickstart": str(run), "runs/served": str(tmp_path / "served")}.get(each, each) for each in line]

    def predictions(name):
        rows = map(json.loads, (tmp_path / name / "predictions.jsonl").read_text().splitlines())
        return sorted((row["id"], row["turn"], row["prediction"] or "") for row in rows)

    short = ["--max-new-tokens", str(LIMIT)]
    with serve_command(*words(shlex.split(example("serve runs/quickstart"))[1:3]), *short) as url:
        for block in ("/fork", "import OpenAI"):
            exec(example(block, url), {})
            assert capsys.readouterr().out
        result = CliRunner().invoke(app, words(shlex.split(example("nextstate eval", url))[1:]))
        assert result.exit_code == 0, result.output
    alone = ["eval", str(run), str(run), "--limit", "2", "--out", str(tmp_path / "local"), *short]
    assert CliRunner().invoke(app, alone).exit_code == 0
    assert predictions("served") == predictions("local")
    assert sum(bool(text) for *_, text in predictions("served")) > 4
