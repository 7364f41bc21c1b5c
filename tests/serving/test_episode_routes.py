import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from nextstate.cli.simulate import serve
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from nextstate.inference.world_model import Answer
from nextstate.serving.episodes import EpisodeOptions
from nextstate.serving.listener import KEY_VARIABLE, key_for, listen
from tests.scripted import Scripted
from tests.serving.servers import Stalling, hang_up, history, new_episode, refusal, serving, step, until


@pytest.fixture(scope="module")
def model():
    return Stalling(lambda trajectory: None if "fail" in history(trajectory) else history(trajectory))


@pytest.fixture(scope="module")
def http(model):
    defaults = EpisodeOptions(domain="shop", hidden_state="the till is empty", seed=5)
    with serving(model, defaults=defaults, request_bytes=10_000) as client:
        yield client


def test_an_episode_steps_forks_rewinds_resets_and_goes(http):
    opened = http.post("/v1/episodes", json={"initial_state": "open"}).json()
    episode = f"/v1/episodes/{opened.pop('id')}"
    assert opened == {"domain": "shop", "initial_state": "open", "action_space": "", "tools": [], "seed": 5, "turns": 0}
    assert [step(http, episode, action) for action in "ab"] == ["a", "a|b"]
    fork = f"/v1/episodes/{http.post(f'{episode}/fork').json()['id']}"
    assert http.post(f"{episode}/rewind").json()["turns"] == 1
    assert (step(http, episode, "c"), step(http, fork, "d")) == ("a|c", "a|b|d")
    saved = Trajectory.model_validate_json(http.get(fork).content)
    assert (saved.simulated, len(saved.turns), "the till is empty" in saved.instruction) == (True, 3, True)
    assert http.post(f"{fork}/reset", json={"seed": 0}).json()["seed"] == 0
    assert step(http, fork, "e") == "e"
    assert http.delete(fork).status_code == 204
    assert refusal(http.post(f"{fork}/step", json={"action": "f"})) == (404, "episode_not_found")
    assert step(http, episode, "g") == "a|c|g"


def test_controls_and_a_turns_instruction_reach_the_model(http, model):
    episode = new_episode(http, controls=["errors=1"])
    turn = http.post(f"{episode}/step", json={"action": "a", "instruction": "Be brief."}).json()
    assert turn["instruction"].startswith("Be brief. This action")
    assert model.questions[-1].trajectory.turns[-1].instruction == turn["instruction"]


def test_an_unusable_answer_is_an_error_and_leaves_no_turn(http):
    episode = new_episode(http)
    assert refusal(http.post(f"{episode}/step", json={"action": "fail"})) == (422, "simulation_failed")
    assert step(http, episode, "a") == "a"
    assert http.get("/v1/status").json()["counts"]["failed"] == 1


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("", '{"hiden_state": "x"}', "hiden_state: unknown key"),
        ("", '{"controls": ["eror"]}', "choose from: errors"),
        ("", '{"temperature": NaN}', "temperature"),
        ("", '{"tools": [{"description": "x"}]}', "a tool has a `name`"),
        ("", '{"domain": "a\\u001b[2J"}', "domain"),
        ("/step", "", "action: Field required"),
        ("/step", '{"action": "\\ud800"}', "Invalid JSON"),
        ("/step", "[" * 5000, "Invalid JSON"),
        ("/rewind", '{"steps": 3}', "cannot rewind 3 steps of 0"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_body_is_named(http, route, body, said):
    response = http.post(new_episode(http) + route if route else "/v1/episodes", content=body)
    assert response.status_code == 400
    assert said in response.json()["error"]["message"]


def test_a_history_of_very_many_turns_is_refused():
    with serving(Stalling()) as http:
        response = http.post("/v1/episodes", json={"turns": [{"action": "", "observation": ""}] * 10_001})
    assert (refusal(response), "at most 10000" in response.text) == ((400, "invalid_request"), True)


def test_a_large_body_is_refused_whether_or_not_it_declares_its_size(http):
    for content in (b" " * 10_001, iter([b" " * 6000] * 2)):
        assert refusal(http.post("/v1/episodes", content=content)) == (413, "request_too_large")
    assert http.post("/v1/episodes", content=b"{}".ljust(10_000)).status_code == 201


def test_a_client_that_hangs_up_frees_its_step_and_leaves_no_turn(http, model):
    episode = new_episode(http)
    model.stalled.clear()
    hang_up(http, f"{episode}/step", {"action": "stall"}, lambda: model.stalled)
    until(model.stalled[0].cancelled)
    assert step(http, episode, "a") == "a"


def test_steps_of_one_episode_take_turns_while_others_go_on(http, model):
    episode = new_episode(http)
    model.stalled.clear()
    with ThreadPoolExecutor() as threads:
        threads.submit(step, http, episode, "stall")
        until(lambda: model.stalled)
        second = threads.submit(step, http, episode, "b")
        assert step(http, new_episode(http), "other") == "other"
        model.stalled[0].set_result(Answer("done"))
        assert second.result() == "stall|b"


def test_episodes_are_limited_and_expire_unless_in_use():
    model = Stalling()
    with serving(model, episodes=2, idle_seconds=2) as http, ThreadPoolExecutor() as threads:
        busy, idle = new_episode(http, domain="shop"), new_episode(http)
        assert refusal(http.post("/v1/episodes")) == refusal(http.post(f"{idle}/fork")) == (429, "too_many_episodes")
        stepping = threads.submit(step, http, busy, "stall")
        until(lambda: model.stalled)
        time.sleep(2.2)
        assert refusal(http.get(idle)) == (404, "episode_not_found")
        model.stalled[0].set_result(Answer("done"))
        assert (stepping.result(), step(http, busy, "b")) == ("done", "stall|b")
        until(lambda: http.get("/v1/status").json()["episodes"] == 0)
        new_episode(http)


def test_requests_under_way_and_slow_bodies_are_limited():
    def slowly():
        yield b"{"
        time.sleep(0.5)
        yield b"}"

    model = Stalling()
    with serving(model, requests=1, upload_seconds=0.1) as http, ThreadPoolExecutor() as threads:
        threads.submit(step, http, new_episode(http), "stall")
        until(lambda: model.stalled)
        assert refusal(http.get("/v1/status")) == (429, "too_many_requests")
        model.stalled[0].set_result(Answer("done"))
        until(lambda: http.get("/v1/status").is_success)
        assert refusal(http.post("/v1/episodes", content=slowly())) == (408, "slow_request")


def test_without_a_key_only_this_machines_own_names_and_pages_are_served(http):
    for host in ("localhost:1", "[::1]:1", "127.0.0.1"):
        assert http.get("/v1/status", headers={"Host": host, "Origin": f"http://{host}"}).is_success
    for host in ("site.test", "localhost.site.test:1", "127.0.0.1.site.test"):
        assert refusal(http.get("/", headers={"Host": host})) == (403, "forbidden_host")
    for origin in ("http://site.test", "null", "http://127.0.0.1:1"):
        assert refusal(http.post("/v1/episodes", headers={"Origin": origin})) == (403, "forbidden_origin")


def test_a_key_guards_all_but_the_page_and_health():
    with serving(Scripted(history), key="secret", mcp=True) as http:
        for path in ("/v1/episodes", "/v1/status", "/mcp", "/other"):
            for given in (b"", b"Bearer wrong", b"secret", "Bearer sécret".encode()):
                assert refusal(http.post(path, headers={"Authorization": given})) == (401, "invalid_api_key")
        assert http.post("/v1/episodes", headers={"Authorization": "Bearer secret", "Host": "site.test"}).is_success
        assert http.get("/").is_success
        assert http.get("/health").json() == {"status": "ok"}


def test_the_command_finds_mistakes_before_it_loads_a_model(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with pytest.raises(UserError, match=KEY_VARIABLE):
        key_for("0.0.0.0")
    with listen("127.0.0.1", 0) as taken:
        mistakes = {
            "another --port": {},
            "--tools": {"stdio": True},
            "choose from": {"controls": ["eror"]},
            "no such file": {"tools": "missing.json"},
        }
        for said, options in mistakes.items():
            with pytest.raises(UserError, match=said):
                serve("no-model", port=taken.getsockname()[1], **options)
    monkeypatch.setenv(KEY_VARIABLE, " secret\n")
    assert key_for("0.0.0.0") == key_for("localhost") == "secret"


def test_a_numbered_step_is_safe_to_send_again():
    model = Stalling()
    with serving(model) as http:
        episode = new_episode(http, domain="notes", turns=[{"action": "a", "observation": "given"}])
        first, again = (http.post(f"{episode}/step", json={"action": "b", "turn": 1}).json() for _ in range(2))
        assert (first, first["observation"], len(model.questions)) == (again, "a|b", 1)
        for body in ({"action": "c", "turn": 1}, {"action": "b", "turn": 0}, {"action": "b", "turn": 3}):
            assert refusal(http.post(f"{episode}/step", json=body)) == (409, "out_of_step")
        http.post(f"{episode}/reset")
        assert refusal(http.post(f"{episode}/step", json={"action": "b", "turn": 1})) == (409, "out_of_step")


def test_a_key_does_not_let_other_sites_pages_in():
    with serving(Stalling(), key="secret") as http:
        key, proxied = (
            {"Authorization": "Bearer secret"},
            {"X-Forwarded-Host": "sim.test", "Origin": "https://sim.test"},
        )
        assert http.get("/v1/status", headers=key | proxied).is_success
        assert refusal(http.get("/v1/status", headers=key | {"Origin": "https://site.test"})) == (
            403,
            "forbidden_origin",
        )


def test_a_step_that_outlasts_the_server_gets_an_error_in_the_usual_form():
    model = Stalling()
    with ThreadPoolExecutor(1) as thread:
        with serving(model) as http:
            slow = thread.submit(
                httpx2.post, f"{http.url}{new_episode(http)}/step", json={"action": "stall"}, timeout=60
            )
            until(lambda: model.stalled)
        assert refusal(slow.result()) == (503, "shutting_down")
