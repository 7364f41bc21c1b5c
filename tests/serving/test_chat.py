import asyncio
import gc
import json
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import cycle
from types import SimpleNamespace

import openai
import pytest
from typer.testing import CliRunner

from benchmarks import serve_soak
from nextstate import SimulationFailed
from nextstate.cli.main import app
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import Prompting
from nextstate.data.trajectory import read_trajectories, write_trajectories
from nextstate.engine.world import Ranks
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.model.prefix_cache import PrefixCache
from nextstate.model.sampler import Sampler
from nextstate.model.state import State
from nextstate.simulator.simulator import Simulator
from nextstate.stages.sampling import EngineGenerator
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


def open_backend(*model, **options):
    generator = open_generator(*model, live=True, **options)
    return SimpleNamespace(generator=generator, simulator=Simulator(PromptedModel(generator)))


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
    opened = open_backend(str(run), max_new_tokens=LIMIT, context=20_000)
    with opened.simulator:
        yield opened


@pytest.fixture(scope="module")
def fresh(run):
    return PromptedModel(open_generator(run))


@pytest.fixture(scope="module")
def local(backend):
    with serving(backend.simulator, backend.generator) as http:
        yield http


@pytest.fixture(scope="module")
def relayed(local, backend):
    """A second server, whose model is the first."""
    opened = open_backend(f"{local.url}/v1", model_name="first", template=backend.generator.prompting.template)
    with opened.simulator, serving(opened.simulator, opened.generator) as http:
        yield http


@pytest.fixture(params=["local", "relayed"])
def http(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cache(backend):
    backend.generator.cache = PrefixCache(1 << 30)
    return backend.generator.cache


def client(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0)


def ask(http, messages, **options):
    return client(http).chat.completions.create(model="any", messages=messages, **options)


def said(reply):
    message = reply.choices[0].message
    return getattr(message, "reasoning_content", ""), message.content


def test_replies_equal_fresh_prompts_and_a_conversation_reads_only_its_new_messages(http, fresh, trajectories, cache):
    trajectory, renderer, before = trajectories[0], fresh.generator.renderer, 0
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
    options = {"messages": fresh.generator.renderer.messages.prompt(trajectories[1], 1), "temperature": 0.2, "seed": 3}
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
    messages = fresh.generator.renderer.messages.prompt(trajectories[0], 3)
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
    (state,) = cache._kept
    assert fresh.generator.renderer.decode(state.tokens.tolist()) == "<|user|>a<\\|end|>b<\\|end|>"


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
    predictor = backend.generator
    monkeypatch.setattr(predictor.renderer, "stop_tokens", ())
    monkeypatch.setattr(predictor, "max_new_tokens", 19_000)
    futures, passes, submit = [], [], predictor.submit
    monkeypatch.setattr(predictor, "submit", lambda *a, **k: futures.append(submit(*a, **k)) or futures[-1])
    with predictor.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        if kind == "step":
            hang_up(http, f"{new_episode(http)}/step", {"action": "ls"}, lambda: len(passes) > 5)
        else:
            body = {"messages": [{"role": "user", "content": "ls"}], "stream": kind == "stream"}
            hang_up(http, "/v1/chat/completions", body, lambda: len(passes) > 5)
        until(lambda: not predictor.active)
    assert [future.cancelled() for future in futures] == [True]


def test_a_failing_model_server_is_reported_and_asked_again(monkeypatch):
    def events(*choices):
        lines = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        return Raw(200, lines, {"Content-Type": "text/event-stream"})

    monkeypatch.setenv("NEXTSTATE_MODEL_API_KEY", "hush")
    answers = [Raw(401, "bad key hush")]
    with ChatServer(lambda _: answers[-1]) as upstream:
        opened = open_backend(upstream.url, model_name="m")
        with opened.simulator, serving(opened.simulator, opened.generator) as http:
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
    with serving(backend.simulator, backend.generator) as http:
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


@pytest.mark.parametrize("reasoning", [True, False])
def test_one_model_gives_the_same_answer_by_every_way_in(run, trajectories, tmp_path, reasoning):
    shutil.copytree(run / "sft/model", folder := tmp_path / "model")
    Prompting.read(folder).model_copy(update={"reasoning": reasoning}).write(folder)
    opened, trajectory = open_backend(folder, max_new_tokens=LIMIT), trajectories[1]
    model, renderer, query = opened.simulator.predictor, opened.generator.renderer, Query(trajectory, 2)
    prompt = renderer.prompt(renderer.history(trajectory), 2, reasoning)  # as in training
    engine = SimpleNamespace(model=opened.generator.model, sampling=nullcontext, world=Ranks())
    training = EngineGenerator(engine, renderer, reasoning)
    ((_, rollout),) = training.generate([GenerationRequest((), LIMIT, tokens=prompt)])
    expected = renderer.read(rollout.tokens, reasoning).observation
    assert expected == "green\n" or not reasoning

    def evaluated(model):
        return next(model.predict([query], max_new_tokens=LIMIT))[1].observation

    def stepped(model, spell=str):
        episode = Simulator(model, retries=0).episode_like(trajectory)
        for turn in trajectory.turns[:2]:
            episode.observe(spell(turn.action), turn.observation)
        with suppress(SimulationFailed):
            return episode.step(spell(trajectory.turns[2].action))

    read, submit = [], opened.generator.renderer.chat
    opened.generator.renderer.chat = lambda *asked: read.append(submit(*asked)) or read[-1]
    with opened.simulator, serving(opened.simulator, opened.generator) as http:
        with open_generator(f"{http.url}/v1", "any", "compact") as server:
            remote = PromptedModel(server)
            answers = {
                "evaluation": evaluated(model),
                "teacher": evaluated(PromptedModel(training)),
                "episode": stepped(model),
                "compact JSON": stepped(model, lambda action: json.dumps(json.loads(action), separators=(",", ":"))),
                "Python values": stepped(model, json.loads),
                "evaluation at a URL": evaluated(remote),
                "episode at a URL": stepped(remote),
            }
        reply = ask(http, model.messages.prompt(trajectory, 2))
        answers["chat route"] = renderer.markup.extract(reply.choices[0].message.content).observation
    assert answers == dict.fromkeys(answers, expected)
    assert [tokens for tokens, _ in read] == [prompt] * len(answers)


def test_a_long_episode_is_evaluated_without_reading_its_history_again(run, trajectories, monkeypatch):
    turns = [turn for trajectory in trajectories[:60:3] for turn in trajectory.turns]
    queries = [Query(trajectories[0].model_copy(update={"turns": turns}), 0)]
    queries = [Query(queries[0].trajectory, turn) for turn in range(len(turns))]
    monkeypatch.setattr("nextstate.inference.local._WORTH_CACHING", 0)
    monkeypatch.setattr("nextstate.inference.local.sampler_for", lambda *given: Sampler(*given[:2], 8, cache=given[2]))

    def evaluate(cache_bytes):
        model, read = PromptedModel(open_generator(run, cache_bytes=cache_bytes)), []
        with model.generator.model.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0]))):
            return {index: answer.raw for index, answer in model.predict(queries, max_new_tokens=4)}, sum(read)

    (cached, few), (uncached, many) = evaluate(1 << 30), evaluate(0)
    assert cached == uncached
    assert few < 1.5 * len(open_generator(run).renderer.history(queries[0].trajectory).tokens) and few <= many


def test_a_run_trained_on_another_spelling_of_actions_keeps_getting_it(trajectories, tmp_path, monkeypatch):
    compact = [each.model_copy(deep=True) for each in trajectories[:40]]
    for turn in (turn for each in compact for turn in each.turns):
        turn.action = json.dumps(json.loads(turn.action), separators=(",", ":"))
    write_trajectories(tmp_path / "compact.jsonl", compact)

    def asked(name):
        run = train_alone(small_recipe(tmp_path / "compact.jsonl", "sft.steps=1"), tmp_path / name, ["sft"])
        model = PromptedModel(open_generator(run))
        assert model.messages.user(Prepared(run / "data").pool("sft")[0].turns[0]).count('": ') == (name == "new") * 2
        return model.messages.user(compact[0].turns[0])

    assert asked("new") == trajectories[0].turns[0].action
    monkeypatch.setattr("nextstate.data.filters.canonical", str)  # as release 0.1.0 prepared data
    assert asked("old") == compact[0].turns[0].action


def test_a_text_far_past_the_context_is_refused_without_being_tokenised_whole(backend, local, monkeypatch):
    renderer, read = backend.generator.renderer, []
    encode_all = renderer.encode_all
    monkeypatch.setattr(renderer, "encode_all", lambda texts: read.extend(map(len, texts)) or encode_all(texts))
    with pytest.raises(openai.BadRequestError, match="exceed the model's context"):
        ask(local, [{"role": "user", "content": "red 2 " * 600_000}])
    assert 0 < sum(read) < 200_000


def test_a_long_prompt_holds_up_no_other_step(backend, local, monkeypatch):
    monkeypatch.setattr("nextstate.inference.local._LONG_PROMPT", 500)
    reading, release = threading.Event(), threading.Event()

    def hold_long_passes(_, inputs):
        if len(inputs[0]) > 500:
            reading.set()
            assert release.wait(60)

    with backend.generator.model.register_forward_pre_hook(hold_long_passes), ThreadPoolExecutor(1) as thread:
        long = thread.submit(ask, local, [{"role": "user", "content": "red 2 " * 600}], max_tokens=1)
        assert reading.wait(60)
        assert ask(local, [{"role": "user", "content": "ls"}], max_tokens=1).choices and not long.done()
        release.set()
        assert long.result().usage.prompt_tokens > 600
