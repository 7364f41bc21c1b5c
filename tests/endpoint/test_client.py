import asyncio
import threading
import time

import pytest

from nextstate.endpoint.client import Endpoint
from nextstate.endpoint.reply import EndpointDown, RequestFailed, Usage
from nextstate.errors import UserError
from nextstate.inference.rollout_servers import RolloutServers
from tests.chat_server import DROP, HANG, ChatServer, Raw, completion


def say(text):
    return [{"role": "user", "content": text}]


def heard(request):
    return request["messages"][-1]["content"]


def in_turn(*answers):
    remaining = list(answers)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


@pytest.mark.parametrize(
    "fault",
    [
        Raw(429),
        Raw(500),
        HANG,
        DROP,
        completion(""),
        completion(None, reasoning_content="all of it went here"),
        Raw(200, '{"choices": [{"mess'),
        Raw(200, '{"choices": []}'),
        Raw(200, "<html>a proxy's page</html>"),
    ],
)
def test_a_passing_fault_is_retried_and_counted_once(fault):
    timeout = 1 if fault is HANG else 60
    with ChatServer(in_turn(fault, "fine")) as server, Endpoint(server.url, "m", timeout=timeout) as endpoint:
        assert endpoint.ask(say("hi")).content == "fine"
        assert (endpoint.usage.answered, endpoint.usage.failed) == (1, 0)


def test_retry_after_is_honoured():
    times, answer = [], in_turn(Raw(429, headers={"Retry-After": "1"}), "fine")
    with ChatServer(lambda r: times.append(time.monotonic()) or answer(r)) as server, Endpoint(server.url, "m") as end:
        end.ask(say("hi"))
    assert times[1] - times[0] >= 0.95  # the first back-off alone is at most half a second


def test_reasoning_tool_calls_and_a_spent_limit_come_through():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    answers = in_turn(completion(None, "length", reasoning_content="hm"), completion(None, tool_calls=[call]))
    with ChatServer(answers) as server, Endpoint(server.url, "m") as endpoint:
        spent = endpoint.ask(say("hi"))
        assert (spent.content, spent.reasoning, spent.truncated) == ("", "hm", True)
        assert asyncio.run(endpoint.chat(say("hi"))).tool_calls == [call]


def test_concurrency_is_reached_and_never_passed():
    barrier, inside, counts = threading.Barrier(4, timeout=60), [], []

    def answer(request):
        inside.append(1)
        barrier.wait()
        counts.append(len(inside))
        inside.pop()
        return heard(request)

    with ChatServer(answer) as server, Endpoint(server.url, "m", concurrency=4) as endpoint:
        futures = [endpoint.submit(say(str(number))) for number in range(24)]
        assert [future.result().content for future in futures] == [str(number) for number in range(24)]
    assert max(counts) == 4


def test_a_repeatable_request_is_paid_for_once(tmp_path):
    with ChatServer(heard) as server:
        with Endpoint(server.url, "m", cache=tmp_path) as endpoint:
            for future in [endpoint.submit(say("a"), temperature=0) for _ in range(5)]:
                future.result()
            assert endpoint.usage == Usage(answered=1, cached=4, prompt_tokens=10, completion_tokens=3)
        with Endpoint(server.url, "m", cache=tmp_path) as endpoint:
            assert endpoint.ask(say("a"), temperature=0).content == "a"
            assert len(server.requests) == 1
            for parameters in ({"seed": 1}, {"seed": 1}, {"seed": 2}, {}, {}):
                endpoint.ask(say("a"), temperature=1, **parameters)
            assert len(server.requests) == 5
        with Endpoint(server.url, "another", cache=tmp_path) as endpoint:
            endpoint.ask(say("a"), temperature=0)
            assert len(server.requests) == 6


@pytest.mark.parametrize("fault", [Raw(500), Raw(400, "too long"), completion(""), Raw(200, "{")])
def test_a_request_that_always_fails_does_not_condemn_the_server(tmp_path, fault):
    with (
        ChatServer(lambda request: fault if heard(request) == "bad" else "fine") as server,
        Endpoint(server.url, "m", cache=tmp_path) as endpoint,
    ):
        with pytest.raises(RequestFailed):
            endpoint.ask(say("bad"), temperature=0)
        assert not list(tmp_path.rglob("*.json"))
        assert endpoint.ask(say("good")).content == "fine"
        assert (endpoint.usage.answered, endpoint.usage.failed) == (1, 1)


@pytest.mark.parametrize(("fault", "advice"), [(Raw(503), "Check the server"), (Raw(404), "model's name")])
def test_a_dead_server_stops_every_request(fault, advice):
    with ChatServer(lambda _: fault) as server, Endpoint(server.url, "m", "judge", concurrency=2) as endpoint:
        for future in [endpoint.submit(say(str(number))) for number in range(100)]:
            with pytest.raises(EndpointDown, match=f"the judge at .*{advice}"):
                future.result()
    assert len(server.requests) < 30


def test_the_key_reaches_its_server_and_no_message(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "general")
    monkeypatch.setenv("NEXTSTATE_JUDGE_API_KEY", "sk-secret")
    with (
        ChatServer(lambda _: Raw(401, "wrong key: sk-secret")) as server,
        Endpoint(server.url, "m", "judge") as endpoint,
        pytest.raises(EndpointDown, match="NEXTSTATE_JUDGE_API_KEY") as refused,
    ):
        endpoint.ask(say("hi"))
    assert server.keys == {"Bearer sk-secret"}
    assert "sk-secret" not in str(refused.value)


@pytest.mark.parametrize("url", ["localhost:1", "http://me:secret@127.0.0.1:1/v1", "http://127.0.0.1:1/?key=secret"])
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(UserError, match="URL") as refused:
        Endpoint(url, "m")
    assert "secret" not in str(refused.value)


def test_the_limit_takes_its_newer_name_where_the_older_is_refused():
    refusal = Raw(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    with ChatServer(lambda r: refusal if "max_tokens" in r else "fine") as server, Endpoint(server.url, "m") as end:
        assert end.ask(say("hi"), max_tokens=7).content == "fine"
    assert server.requests[-1]["max_completion_tokens"] == 7


def test_closing_gives_up_on_a_hung_request():
    with ChatServer(lambda _: HANG) as server, Endpoint(server.url, "m") as endpoint:
        future = endpoint.submit(say("hi"), temperature=0)
    assert future.cancelled()


@pytest.mark.parametrize(
    ("parameter", "refusal"),
    [("temperature", "Unsupported value: 'temperature' does not support 0 with this model"), ("top_k", "Bad request")],
)
def test_a_refused_parameter_is_left_out_from_then_on_with_one_warning(parameter, refusal, capsys):
    server = ChatServer(lambda request: Raw(400, refusal) if parameter in request else "fine")
    with server, Endpoint(server.url, "m", "judge") as endpoint:
        replies = [endpoint.ask([{"role": "user", "content": text}], **{parameter: 0}) for text in "ab"]
    assert [reply.content for reply in replies] == ["fine"] * 2
    assert [parameter in request for request in server.requests] == [True, False, False]
    assert capsys.readouterr().err.count(f"the judge refuses {parameter}") == 1


@pytest.mark.parametrize("reason", ["abort", "content_filter"])
def test_a_reply_that_was_broken_off_is_neither_returned_nor_cached(reason, tmp_path):
    replies = [completion("hal", reason)]
    with ChatServer(lambda _: replies[-1]) as server, Endpoint(server.url, "m", cache=tmp_path) as endpoint:
        with pytest.raises(RequestFailed, match=reason):
            endpoint.ask([{"role": "user", "content": "a"}], temperature=0)
        replies.append("half and half")
        assert endpoint.ask([{"role": "user", "content": "a"}], temperature=0).content == "half and half"


def test_new_weights_are_not_used_until_the_server_has_really_reset_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("nextstate.inference.rollout_protocols._WAITS", (0, 0, 0))
    refused, routes = '{"success": false}', []
    answers = iter(["", refused, refused, '{"success": true}', "", "", refused, refused, refused])

    with ChatServer(None) as server, RolloutServers("vllm", [server.url], (), 1, 60) as servers:
        server.route = lambda route, _: (routes.append(route), Raw(200, next(answers)))[1]
        servers.load(tmp_path, pause=False)
        assert routes == ["/collective_rpc", *["/reset_prefix_cache"] * 3, "/resume"]
        with pytest.raises(EndpointDown, match="reset_prefix_cache answered"):
            servers.load(tmp_path, pause=False)
