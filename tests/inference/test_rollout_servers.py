"""Sharing requests between rollout servers that are busy or lost."""

import json
import threading

from nextstate.inference import rollout_servers
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.rollout_servers import RolloutServers
from tests.chat_server import HANG, ChatServer, Raw
from tests.serving.servers import until

REPLY = Raw(
    200, json.dumps({"choices": [{"finish_reason": "stop", "token_ids": [3], "logprobs": {"token_logprobs": [-1]}}]})
)


def asked(token):
    return GenerationRequest((), 4, tokens=[token])


def test_a_server_whose_every_slot_is_taken_can_still_be_paused_and_resumed(tmp_path):
    resumed, waiting = threading.Event(), []

    def route(path, _):
        if path == "/resume":
            resumed.set()
        elif path == "/v1/completions":
            waiting.append(path)
            resumed.wait(60)
        return REPLY

    with ChatServer(None) as server, RolloutServers("vllm", [server.url], (), 40, 60) as servers:
        server.route = route
        servers.load(tmp_path, pause=False)
        resumed.clear()  # the first weights also lift any old pause
        calls = [servers.submit(asked(token)) for token in range(44)]
        until(lambda: len(waiting) >= 40)
        assert (len(waiting), servers.has_room(1)) == (40, False)
        servers.load(tmp_path, pause=True)
        assert [call.result().tokens for call in calls] == [[3]] * 44


def test_a_silent_server_is_noticed_and_a_failed_ones_requests_move(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rollout_servers, "_WATCH_SECONDS", 0.05)
    with ChatServer(None) as lost, ChatServer(None) as sound:
        lost.route = sound.route = lambda *_: REPLY
        with RolloutServers("vllm", [lost.url], (), 8, 3600) as servers:
            servers.load(tmp_path, pause=False)
            lost.route = lambda *_: HANG
            assert "failed 3 health checks" in str(servers.submit(asked(1)).exception())
        monkeypatch.setattr(rollout_servers, "_WATCH_SECONDS", 3600)
        lost.route = sound.route
        with RolloutServers("vllm", [lost.url, sound.url], (), 8, 3600) as servers:
            servers.load(tmp_path, pause=False)
            lost.route = lambda _, body: HANG if body["seed"] else Raw(404)
            hanging = servers.submit(GenerationRequest((), 4, seed=1, tokens=[1]))
            assert servers.submit(asked(1)).result().tokens == hanging.result().tokens == [3]
    assert "going on with 1 of 2 servers" in capsys.readouterr().err


def test_a_request_that_fails_everywhere_costs_one_server_and_an_old_pause_is_lifted(tmp_path):
    resumed = []

    def route(path, body):
        resumed.extend([path] * (path == "/resume"))
        return Raw(200, "{}") if path == "/v1/completions" and body["prompt"] == [13] else REPLY

    with ChatServer(None) as a, ChatServer(None) as b, ChatServer(None) as c:
        a.route = b.route = c.route = route
        with RolloutServers("vllm", [a.url, b.url, c.url], (), 8, 60) as servers:
            servers.load(tmp_path, pause=False)
            assert "failed on two servers" in str(servers.submit(asked(13)).exception())
            assert (servers.serving, servers.submit(asked(1)).result().tokens, len(resumed)) == (2, [3], 3)
