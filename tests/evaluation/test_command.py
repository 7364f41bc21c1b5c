"""`nextstate eval` and `nextstate benchmark`, as a user runs them, against servers whose answers are known."""

import json
import shutil
import subprocess
import sys
import threading
from collections import Counter

import pytest

from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.errors import UserError
from nextstate.evaluation.benchmark import extract
from tests.chat_server import DROP, HANG, ChatServer, Raw, completion, tagged, verdict
from tests.command_line import run


def asked(request):
    return request["messages"][-1]["content"]


def shouting(request):
    """A perfect model of the environment in `data`, which answers in capitals."""
    return tagged(asked(request).upper())


def flags(server, judge=None):
    return [server.url, "--model-name", "m", *(["--judge", judge.url, "--judge-model", "j"] if judge else [])]


def evaluate(server, data, out, *more, judge=None):
    run("eval", *flags(server, judge), data, "--out", out, *more)
    return json.loads((out / "scores.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def data(tmp_path):
    """Six trajectories of one domain and two of another, with five turns each."""
    trajectories = []
    for number in range(8):
        actions = [f"{verb} item{number}" for verb in ("add", "get", "drop", "list", "stop")]
        turns = [Turn(action=action, observation=action.upper()) for action in actions]
        turns[1].tags, turns[2].tags = ["stateful"], ["error"]
        trajectories.append(Trajectory(id=f"t{number}", domain="shop" if number < 6 else "bank", turns=turns))
    write_trajectories(tmp_path / "data.jsonl", trajectories)
    return tmp_path / "data.jsonl"


def test_scores_by_domain_tag_and_axis(data, tmp_path):
    def model(request):
        if asked(request)[-1] in "67":
            return completion(shouting(request), "length")
        return "no tags" if asked(request).startswith("get") else shouting(request)

    with ChatServer(model) as server:
        scores = evaluate(server, data, tmp_path / "out")
    assert {request["temperature"] for request in server.requests} == {0}
    assert (scores["overall"], scores["overall_by_row"], scores["exact"]) == (40, 60, 0.6)
    assert (scores["failed"], scores["untagged"], scores["truncated"], scores["judge"]) == (0, 16, 10, "offline rubric")
    assert {name: domain["realism"] for name, domain in scores["domains"].items()} == {"bank": 0, "shop": 80}
    assert scores["axes"] == {"control": None, "error": 0.75, "stateful": 0}
    assert [(worst["domain"], worst["action"]) for worst in scores["worst_actions"]] == [("shop", "get")]
    assert scores["baselines"]["nearest training turn"] is None
    assert "training data is not known" in (tmp_path / "out" / "report.html").read_text()
    rows = lines(tmp_path / "out" / "predictions.jsonl")
    assert [(row["id"], row["turn"]) for row in rows] == [(f"t{n}", turn) for n in range(8) for turn in range(1, 6)]


def test_a_faulty_server_loses_no_row_and_counts_none_twice(data, tmp_path):
    def faulty(answer, lost):
        faults, seen = [Raw(429), Raw(500), DROP, completion(""), Raw(200, '{"choi'), HANG], Counter()

        def serve(request):
            seen[asked(request)] += 1
            if lost and lost[0] in asked(request):
                return Raw(500)
            if seen[asked(request)] == 1 and faults:
                return faults.pop()
            return completion(answer(request), reasoning_content=tagged("a draft") + verdict(1))

        return serve

    lost = [["stop item0"], ["STOP ITEM1"]]
    with ChatServer(faulty(shouting, lost[0])) as server, ChatServer(faulty(lambda _: verdict(5), lost[1])) as judge:
        scores = evaluate(server, data, tmp_path / "out", "--timeout", 3, judge=judge)
        assert (scores["rows"], scores["failed"], scores["overall_by_row"]) == (40, 2, 95)
        assert scores["without_failed"]["overall"] == 100
        assert [(used["answered"], used["failed"]) for used in scores["servers"].values()] == [(38, 1), (39, 1)]

        for each in (*lost, server.requests, judge.requests):
            each.clear()
        scores = evaluate(server, data, tmp_path / "out", judge=judge)
    assert (scores["failed"], scores["overall"], len(server.requests), len(judge.requests)) == (0, 100, 1, 2)


def test_a_killed_evaluation_resumes_without_repeating_a_call(data, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-never-stored")
    answered, hung, resumed = [], threading.Semaphore(0), threading.Event()

    def until(count, answer):
        tickets = iter(range(count))

        def serve(request):
            if next(tickets, None) is None and not resumed.is_set():
                hung.release()
                return HANG
            answered.append(asked(request))
            return answer(request)

        return serve

    with ChatServer(until(25, shouting)) as server, ChatServer(until(10, lambda _: verdict())) as judge:
        command = ["eval", *flags(server, judge), data, "--out", tmp_path / "out", "--concurrency", "2"]
        with subprocess.Popen([sys.executable, "-m", "nextstate", *command]) as process:
            stuck = all(hung.acquire(timeout=120) for _ in range(4))
            process.kill()
        assert stuck
        assert not (tmp_path / "out" / "scores.json").exists()
        resumed.set()
        scores = evaluate(server, data, tmp_path / "out", judge=judge)
    assert len(answered) == len(set(answered)) == 80
    assert (scores["overall"], scores["judge"], scores["offline"]["overall"]) == (75, "j", 100)
    assert not any(b"sk-never" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


def test_an_early_mistake_shows_only_when_the_model_is_fed_its_own_predictions(data, tmp_path):
    def model(request):
        misled = any("oops" in message["content"] for message in request["messages"])
        return tagged("oops") if misled or asked(request).startswith("get") else shouting(request)

    with ChatServer(model) as server:
        depths = evaluate(server, data, tmp_path / "out", "--rollout")["rollout"]["by_depth"]
    assert [depth["real"]["exact"] for depth in depths] == [1, 0, 1, 1, 1]
    assert [depth["own"]["exact"] for depth in depths] == [1, 0, 0, 0, 0]


def test_a_paired_comparison(data, tmp_path):
    with ChatServer(lambda request: "?" if "get" in asked(request) else shouting(request)) as server:
        evaluate(server, data, tmp_path / "old", "--limit", 6)
    with ChatServer(shouting) as server:
        for more, message in (([], "lacks 10 of these 40"), (["--judge", server.url, "--judge-model", "j"], "judged")):
            with pytest.raises(UserError, match=message):
                evaluate(server, data, tmp_path / "new", "--against", tmp_path / "old", *more)
        assert not server.requests
        scores = evaluate(server, data, tmp_path / "new", "--limit", 6, "--against", tmp_path / "old")
    assert scores["comparison"]["score"]["intervals"]["gain"] == pytest.approx([20, 20])


def test_a_comparison_marks_an_older_rubrics_predictions_again(data, tmp_path):
    with ChatServer(lambda request: tagged(f"Error: {asked(request).upper()}")) as server:
        old = evaluate(server, data, tmp_path / "old", "--rubric", 1)
        assert old.pop("rubric") == 1
        (tmp_path / "old" / "scores.json").write_text(json.dumps(old))  # as release 0.1.0 wrote it
        new = evaluate(server, data, tmp_path / "new", "--against", tmp_path / "old")
    assert old["overall"] > 10
    assert (new["rubric"], new["overall"], new["comparison"]["marked_again"]) == (2, 0, True)
    assert new["comparison"]["score"]["gain"] == 0


def test_benchmark_rows_are_asked_in_their_own_words(tmp_path):
    prompts = [f"### Turn {number}\n**Action:**\n```json\nact {number}\n```" for number in (1, 2, 3)]
    responses = [f"**Environment Observation:**\nsaw\u2028{number}" for number in (1, 2, 3)]
    shared = {"task": "x/mcp", "id": 7, "prompt": prompts, "response": responses, "total_turns": 3}
    rows = [{**shared, "system_str": name, "turn_idx": 2, "current_prompt": prompts[1]} for name in ("a", "b", "c")]
    (tmp_path / "mcp_test.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    (tmp_path / "README.md").write_text("# The benchmark")
    answers = {"a": f"hm</think>{responses[1]}", "b": tagged("x") + tagged("y"), "c": completion("", "length")}

    with ChatServer(lambda r: answers[r["messages"][0]["content"]]) as server, ChatServer(lambda _: verdict()) as judge:
        scores = evaluate(server, tmp_path, tmp_path / "out", judge=judge)
        judged = lines(tmp_path / "out" / "judged.jsonl")
        offline = run("eval", *flags(server), tmp_path, "--out", tmp_path / "out").output
    request = server.requests[0]
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "user"]
    assert [message["content"] for message in request["messages"][1:]] == [prompts[0], responses[0], prompts[1]]
    assert (request["temperature"], request["max_tokens"], len(server.requests)) == (0.6, 32768, 3)
    assert (scores["overall"], scores["failed"], scores["truncated"], list(scores["domains"])) == (50, 1, 1, ["mcp"])
    assert scores["without_failed"]["overall_by_row"] == 75
    assert [(row["total_score"], row["failed"], row.get("format")) for row in judged] == [(4, 0, 4)] * 2 + [
        (0, 1, None)
    ]

    predictions = lines(tmp_path / "out" / "predictions.jsonl")
    assert [row.pop("nextstate")["exact"] for row in predictions] == [True, False, False]
    assert predictions == [{**row, "gen": gen} for row, gen in zip(rows, (answers["a"], answers["b"], ""), strict=True)]
    assert "not an AgentWorldBench score" in offline
    assert not (tmp_path / "out" / "judged.jsonl").exists()


def test_the_benchmarks_lenient_extraction():
    assert extract(f"<think>{tagged('draft')}</think>{tagged('a')} {tagged(' b ')}") == "b"
    assert extract("plain text") == "plain text"
    assert extract(f"<think>cut off at {tagged('draft')}") == ""


def test_a_benchmark_made_from_trajectories_can_be_evaluated(episodes, tmp_path):
    write_trajectories(tmp_path / "held-out.jsonl", episodes[:4])
    run("benchmark", tmp_path / "held-out.jsonl", "--out", tmp_path / "bench")
    rows = lines(tmp_path / "bench" / "terminal_test.jsonl")
    turns = [row["turn_idx"] for row in rows if row["id"] == episodes[0].id]
    assert (len(rows), len(set(turns)), turns[0], turns[-1]) == (20, 5, 1, len(episodes[0].turns))
    truths = {(row["prompt"][0], row["current_prompt"]): row["response"][-1] for row in rows}
    with ChatServer(lambda request: truths[request["messages"][1]["content"], asked(request)]) as server:
        scores = evaluate(server, tmp_path / "bench", tmp_path / "out")
    assert (scores["exact"], scores["axes"]["stateful"], scores["framing"]) == (1, 1, "agentworldbench")


def test_mistakes_are_named_before_any_request(data, tmp_path):
    row = {"task": "mcp", "system_str": "", "prompt": ["a"], "response": ["b"], "turn_idx": 1}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (tmp_path / "mcp_test.jsonl").write_text(json.dumps(row) + "\n" + json.dumps(row | {"turn_idx": 2}))
    with ChatServer(shouting) as server:
        for arguments, message in (
            ([server.url, data], "--model-name"),
            ([tmp_path, data, "--model-name", "m"], "go with a URL"),
            ([*flags(server), data, "--judge", server.url], "--judge-model"),
            ([*flags(server, server), data, "--judge-prompts", tmp_path], "judge_system_prompt.txt"),
            ([*flags(server), tmp_path / "missing.jsonl"], "no such file"),
            ([*flags(server), tmp_path / "mcp_test.jsonl"], r"mcp_test.jsonl:2: .*turn_idx is 2"),
            ([*flags(server), tmp_path / "rows.jsonl", data], "Evaluate the two apart"),
            ([*flags(server), tmp_path / "rows.jsonl", "--rollout"], "whole trajectories"),
        ):
            with pytest.raises(UserError, match=message):
                run("eval", *arguments, "--out", tmp_path / "out")
    assert not server.requests


def test_an_evaluation_in_which_every_row_fails_is_an_error(data, tmp_path):
    with ChatServer(lambda _: Raw(400, "too long")) as server, pytest.raises(UserError, match="every row failed"):
        evaluate(server, data, tmp_path / "out")


def test_a_local_run_on_its_test_pool_and_on_benchmark_rows(prepared_data, tmp_path):
    from nextstate.data.tokenizer import load_tokenizer
    from tests import tiny

    shutil.copytree(prepared_data, tmp_path / "run" / "data")
    tokenizer, folder = load_tokenizer(prepared_data / "tokenizer"), tmp_path / "run" / "sft" / "model"
    tokenizer.save_pretrained(folder)
    tiny.save(tiny.tiny_model(tiny.DENSE.model_copy(update={"vocab_size": len(tokenizer)})), folder)
    run("benchmark", tmp_path / "run", "--out", tmp_path / "bench", "--limit", 1)
    found = []
    for name in ("run", "bench"):
        run("eval", tmp_path / "run", tmp_path / name, "--out", tmp_path / "out", "--limit", 1, "--max-new-tokens", 2)
        found.append(json.loads((tmp_path / "out" / "scores.json").read_text()))
    assert (found[0]["untagged"], found[0]["trained_on"]) == (found[0]["rows"], 0)
    assert found[0]["baselines"]["nearest training turn"]["overall"] > 0
    assert found[1]["truncated"] == found[1]["rows"] == 5


def test_users_text_stays_text_in_a_browser_and_a_terminal(tmp_path, need_program):
    need_program("chromium")
    from playwright.sync_api import sync_playwright

    markup = "</pre><img src=x><script>document.title='taken'</script>[/bold]\x1b[2J"
    turns = [Turn(action=markup, observation=markup + " real", tags=[markup])] * 3
    write_trajectories(tmp_path / "data.jsonl", [Trajectory(id=markup, domain=markup, turns=turns)])
    with ChatServer(lambda _: completion(tagged(markup + " fake"), reasoning_content=markup)) as server:
        printed = run("eval", *flags(server), tmp_path / "data.jsonl", "--out", tmp_path / "out").output
    assert "\x1b[2J" not in printed
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((tmp_path / "out" / "report.html").as_uri())
        assert (page.locator("img, script").count(), len(fetched)) == (0, 1)
        assert page.locator(".sides pre").first.text_content() == markup + " real"
        marked = [page.locator(f".sides {tag}").first.text_content() for tag in ("ins", "del")]
        assert marked == ["real", "fake"]
