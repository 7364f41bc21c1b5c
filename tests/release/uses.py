"""What users do with a release's files. Each use runs in a fresh copy of them, and returns JSON.

pin.py stores what the release itself returned, and test_release.py requires the same of today's code. Only the public
surface may appear here: commands, `nextstate.__all__`, the manual's imports and HTTP.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import nextstate
from tests.release.harness import chat_server, command, keys_of, read_json, read_lines, sets

USES = {}
COMMANDS = ["echo red > apple.txt", "cat apple.txt", "ls"]
MARKS = ["format", "factuality", "consistency", "realism", "quality"]
EVAL = ["eval", "run", "run", "--limit=3", "--max-new-tokens=48"]
AGENT = ["train-agent", "run", "--agent=run", "--tasks=tasks.jsonl", "--out=agent"]
AGENT += sets("steps=1", "prompts=1", "group=2", "max_action_tokens=4", "max_new_tokens=24", "seed=1", "kl=0")
AGENT += sets("learning_rate=1e-3", "drill_steps=0", "faults=0", "test_faults=0", "test_tasks=2", "checkpoint_every=5")


def use(function):
    USES[function.__name__] = function
    return function


def _flat(table, prefix=""):
    flat = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value}
    return flat


def _fields(rows, *keys):
    return [{key: row[key] for key in keys} for row in rows]


# Recipes


@use
def recipe_defaults():
    """A run folder's recipe.toml has every key that has a value. Values are compared as text, so exactly."""
    Path("empty.toml").touch()
    command("prepare", "empty.toml", "--out=new", *sets("data.sources=terminal.jsonl"))
    return {key: repr(value) for key, value in _flat(tomllib.loads(Path("new/recipe.toml").read_text())).items()}


@use
def recipe_with_every_key():
    """The stored recipe.toml names every key but those without a default, which are given here."""
    teacher = "sft.teacher={model='t', url='http://127.0.0.1:8000/v1', template='template.jinja', trajectories=3}"
    Path("mine.toml").write_text('extends = "run/recipe.toml"\n')
    return {
        "plan": keys_of(json.loads(command("plan", "mine.toml", "--json", *sets(teacher))[0])),
        "parameters": json.loads(command("plan", "run/recipe.toml", "--json")[0])["parameters"],
    }


@use
def shipped_recipes():
    """A recipe is found if the command gets as far as refusing an unknown key."""
    names = read_json("shipped-recipes.json")
    return {name: "no_such_key" in "".join(command("plan", name, "--set=no_such_key=1", status=1)) for name in names}


# Training


def figures(run, stage):
    gspo = ["reward", "length", "entropy"] if stage == "gspo" else ["loss"]
    lines = read_lines(f"{run}/{stage}/metrics.jsonl")
    return {"steps": _fields(lines, "step", "tokens", "grad_norm", "learning_rate", *gspo), "keys": keys_of(lines)}


def _resume(run, stage, *settings):
    """Finish a stopped stage. The steps before the stop must be kept, not made again."""
    before = read_lines(f"{run}/{stage}/metrics.jsonl")
    command("train", f"{run}/recipe.toml", f"--stage={stage}", f"--out={run}", *sets(*settings))
    after = read_lines(f"{run}/{stage}/metrics.jsonl")
    assert 0 < len(before) < len(after) - 1 and after[: len(before)] == before
    return figures(run, stage)


@use
def resume_cpt():
    return _resume("stopped-cpt", "cpt")


@use
def resume_sft_with_muon():
    return _resume("stopped-sft", "sft")


@use
def resume_gspo():
    return _resume("stopped-gspo", "gspo")


@use
def resume_lora_from_a_teachers_answers():
    with chat_server(lambda _: 400) as teacher:
        steps = _resume("stopped-lora", "sft", f"sft.teacher.url={teacher.url}")
    assert not teacher.requests
    return steps | {"retention": read_json("stopped-lora/sft/teacher/retention.json")["overall"]}


@use
def prepared_data():
    from nextstate.data.prepared import Prepared

    data = Prepared("run/data")
    documents = [data.documents(seed=0)[index] for index in (0, 1, 10**9)]
    command("inspect", "run", "--episode=3")
    return {
        "fingerprint": data.fingerprint,
        "pools": {pool: [each.id for each in data.pool(pool)] for pool in ("cpt", "sft", "rl", "test")},
        "first": data.pool("test")[0].model_dump(),
        "documents": [[str(tokens.tolist()), str(mask.astype(int).tolist())] for tokens, mask in documents],
    }


# Models


def _logprobs(model):
    return [each.tolist() for each in nextstate.load_model(model).logprobs([[5, 6, 7], [5, 6, 9, 2, 300, 41]])]


def _predictions(model):
    with nextstate.Simulator(model, max_new_tokens=64) as simulator, simulator.episode("terminal") as episode:
        turns = []
        for action in COMMANDS:
            turn = episode.predict(action)
            turns.append({"action": turn.action, "observation": turn.observation, "logprobs": episode.logprobs(turn)})
            assert episode.step(action) == turn.observation
    return {"turns": turns, "logprobs": _logprobs(model)}


@use
def finished_model():
    return _predictions("run")


@use
def lora_adapter():
    command("convert", "adapter", "merged")
    return {"adapter": _predictions("adapter"), "merged": _logprobs("merged")}


@use
def checkpoint_conversion():
    (checkpoint,) = Path("stopped-cpt/cpt/checkpoints").glob("step-*")
    command("convert", checkpoint, "converted")
    return _logprobs("converted")


# Results


@use
def run_report():
    """A finished run trains nothing again, and writes a report with the keys of the stored one."""
    stored, weights = read_json("run/report.json"), Path("run/gspo/model/model.safetensors").read_bytes()
    command("run", "run/recipe.toml", "--out=run")
    assert Path("run/gspo/model/model.safetensors").read_bytes() == weights
    report = read_json("run/report.json")
    exact = {stage: report["stages"][stage]["exact"] for stage in stored["stages"]}
    return {"keys": keys_of(report), "final": report["final"], "exact": exact}


@use
def evaluation():
    command(*EVAL, "--rollout", "--out=new")
    rows = read_lines("new/predictions.jsonl")
    return {
        "rows": _fields(rows, "id", "turn", "action", "truth", "prediction", "gen", "exact", "passed"),
        "row_keys": keys_of(rows),
        "score_keys": keys_of(read_json("new/scores.json")),
    }


@use
def offline_rubric():
    """The only use that depends on the offline rubric's marks. Later releases keep them as its version 1."""
    first = ["--rubric=1"] if "--rubric" in command("eval", "--help")[0] else []
    command(*EVAL, "--against=evaluated", "--out=newest")
    command(*EVAL, *first, "--against=evaluated", "--out=new")
    scores = read_json("new/scores.json")
    marks = _fields(read_lines("new/predictions.jsonl"), *MARKS)
    return {"marks": marks, "overall": scores["overall"], "comparison": keys_of(scores["comparison"])}


@use
def benchmark_rows():
    """Stored rows are evaluated with an LLM judge, and new ones are the same."""
    verdict = f"<final_evaluation>{json.dumps({'scores': dict.fromkeys(MARKS, 4)})}</final_evaluation>"
    with chat_server(lambda _: "<predicted_observation>x</predicted_observation>") as model:
        served = [model.url, "--model-name=m", "--template=template.jinja"]
        with chat_server(lambda _: verdict) as judge:
            judged = [f"--judge={judge.url}", "--judge-model=j"]
            command("eval", *served[:2], "benchmark/terminal_test.jsonl", *judged, "--out=new")
        command("eval", *served, "run", "--limit=1", "--out=own-template")
    command("benchmark", "run", "--limit=1", "--out=rows")
    return {
        "overall": read_json("new/scores.json")["overall"],
        "judged": keys_of(read_lines("new/judged.jsonl")),
        "own_template": model.requests[-1]["messages"][0]["content"],
        "rows": read_lines("rows/terminal_test.jsonl"),
    }


@use
def ablations():
    brief = sets("model.init=run", "cpt.steps=1", "sft.steps=1", "gspo.steps=0", "eval.trajectories=1")
    command("ablate", "tiny.toml", "--ablation=no-cpt", "--seeds=1", *brief, "--out=new")
    return keys_of(read_json("new/ablations.json"))


@use
def template_rounds():
    with chat_server(lambda _: "<description>Predict what it prints.</description>") as writer:
        with chat_server(lambda _: "<predicted_observation>~$</predicted_observation>") as model:
            servers = [model.url, "--model-name=m", f"--writer={writer.url}", "--writer-model=w"]
            command("improve-template", *servers, "terminal.jsonl", "--rounds=1", "--limit=12", "--out=new")
        return keys_of(read_json("new/rounds.json"))


@use
def reviews():
    command("critic", "run", "one.jsonl", "--out=new.jsonl")
    rows = read_lines("new.jsonl")
    return {"rows": _fields(rows, "turn", "predicted", "surprise", "flagged"), "keys": keys_of(rows)}


@use
def agent_folder():
    """Run again on a finished folder, `train-agent` reads its settings and episodes, and reports as before."""
    Path("agent/report.json").unlink()
    command(*AGENT)
    return {"report": read_json("agent/report.json"), "logprobs": _logprobs("agent/model")}


# What users write


@use
def trajectories():
    command("import", "every-field.jsonl.gz", "one.jsonl", "starts.jsonl", "--out=new.jsonl")
    command("export", "one.jsonl", "--as-tool", "--out=new-chat.jsonl")
    command("import", "chat.jsonl", "--out=from-chat.jsonl")
    calls = [[json.loads(turn["action"]), turn["observation"]] for turn in read_lines("from-chat.jsonl")[0]["turns"]]
    return {"imported": read_lines("new.jsonl"), "exported": keys_of(read_lines("new-chat.jsonl")), "calls": calls}


@use
def verifiers():
    with chat_server(lambda _: "<predicted_observation>It is 23:59:01</predicted_observation>") as model:
        command("eval", model.url, "--model-name=m", "every-field.jsonl.gz", "--out=new")
    return _fields(read_lines("new/predictions.jsonl"), "truth", "passed")


@use
def tasks():
    stored = nextstate.read_tasks("tasks.jsonl")
    made = nextstate.Task(goal="List", checks=[nextstate.Check(action="ls", contains="a")])
    return [[task.model_dump(), task.id, task.held_out] for task in [*stored, made, *nextstate.terminal_tasks(3)]]


@use
def world():
    world = nextstate.World("world.sqlite")
    question = world.questions[0]
    with world.episode() as search:
        pages = [search.step(turn["action"]) for turn in read_lines("found.jsonl")[0]["turns"]]
    score = world.score(question, "| name | discoverer |\n|---|---|\n| Halley | Halley |")
    return {
        "questions": [each.text for each in world.questions],
        "pages": pages,
        "score": [score.item, score.row],
        "scores": json.loads(command("world", "world.sqlite", "--score=found.jsonl")[0]),
    }


def record_with_the_plugin(episodes):
    """A distribution on the path declares sql_world.py under the entry point group of environments."""
    declared = Path("sql_world-1.0.dist-info")
    declared.mkdir(exist_ok=True)
    (declared / "METADATA").write_text("Metadata-Version: 2.1\nName: sql-world\nVersion: 1.0\n")
    (declared / "entry_points.txt").write_text("[nextstate.environments]\nsql = sql_world:Sql\n")
    line = ["-m", "nextstate", "record", "sql", f"--episodes={episodes}", "--workers=1", "--out=sql.jsonl"]
    subprocess.run([sys.executable, *line], env=_environment(), check=True)


def _environment():
    """For a process that must import this checkout's nextstate, and the modules of the current folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(nextstate.__file__).parents[1]), str(Path.cwd())])}


@use
def plugin_and_its_recording():
    stored = read_lines("sql.jsonl")
    record_with_the_plugin(len(stored) + 1)
    episodes = read_lines("sql.jsonl")
    assert episodes[:-1] == stored
    return [episodes[-1]["id"], _fields(episodes[-1]["turns"][:3], "action", "observation", "tags", "verifier")]


def run_the_agents_tests(*options):
    keys = ["model = run", "model_name =", "template =", "cache = nextstate-cache"]
    Path("pytest.ini").write_text("[pytest]\n" + "".join(f"nextstate_{key}\n" for key in keys))
    line = ["-m", "pytest", "-q", "--strict-config", "-p", "no:cacheprovider", "agent_checks.py", *options]
    subprocess.run([sys.executable, *line], env=_environment(), check=True)
    return read_json("seen.json")


@use
def pytest_fixture_and_its_cache():
    shutil.rmtree("run")
    return run_the_agents_tests("--nextstate-frozen")


# The manual's Python


@use
def episodes_in_python():
    def control(turns, action, random):
        return f"Turn {len(turns)}." if random.random() < 1 else ""

    with nextstate.Simulator("run", max_new_tokens=64) as simulator:
        episode = simulator.episode("terminal", hidden_state="A secret.", controls=["errors=0", control], seed=1)
        episode.observe("ls", "ls\n~$", instruction="This read times out.")
        episode = simulator.episode_like(episode.trajectory, instruction="")
        first = episode.step("ls")
        other = episode.fork()
        second = asyncio.run(other.astep("pwd"))
        other.rewind()
        assert other.turns == episode.turns and episode.trajectory.simulated
        seen = {"steps": [first, second], "reasoning": episode.predict("pwd").reasoning, "forgotten": episode.forgotten}
        steered = simulator.episode("terminal", controls=[control], initial_state=episode.reset(0).initial_state)
        return seen | {"instruction": steered.predict("ls").instruction, "predicted": simulator.counts["predicted"]}


@use
def critic_and_gymnasium_in_the_real_terminal():
    with nextstate.Simulator("run", max_new_tokens=64) as simulator:
        critic, seen = nextstate.Critic(simulator), {}
        with critic.watch(nextstate.make_environment("terminal"), lambda turn: "cat" not in turn.action) as terminal:
            terminal.reset()
            seen["real"] = terminal.step(COMMANDS[0])
            review = terminal.reviews[-1]
            seen["review"] = [review.surprise, review.flagged, review.predicted, terminal.predict("ls").observation]
            try:
                terminal.step(COMMANDS[1])
            except nextstate.ActionRefused as refusal:
                seen["refused"] = refusal.predicted.observation
        with nextstate.TaskEnv(simulator, nextstate.read_tasks("tasks.jsonl")[1:2]) as env:
            seen["gymnasium"] = [env.reset(seed=0)[0], *(list(env.step(action)[:4]) for action in ("ls", "done"))]
    return seen


@use
def endpoint_in_python():
    from nextstate.endpoint.client import Endpoint

    def say(text):
        return [{"role": "user", "content": text}]

    def failure(endpoint, text):
        return [kind.__name__ for kind in type(endpoint.submit(say(text)).exception()).__mro__]

    def answer(request):
        return {"too long": 400, "no key": 401}.get(text := request["messages"][0]["content"], text.upper())

    with chat_server(answer) as server, Endpoint(server.url, "m", concurrency=8, cache=Path("replies")) as endpoint:
        replies = [
            endpoint.ask(say("a"), temperature=0),
            endpoint.submit(say("a"), temperature=0).result(),
            asyncio.run(endpoint.chat(say("b"), seed=1)),
        ]
        return {
            "contents": [reply.content for reply in replies],
            "requests": [len(server.requests), endpoint.usage.answered],
            "errors": ["RequestFailed" in failure(endpoint, "too long"), "EndpointDown" in failure(endpoint, "no key")],
        }


@use
def kernel_names():
    import torch

    from nextstate.kernels.paths import kernel_paths

    return {name: isinstance(path, str) for name, path in kernel_paths(torch.device("cpu"), torch.float32).items()}


# HTTP


@contextmanager
def _served(*words):
    line = [sys.executable, "-m", "nextstate", "serve", *words, "--port=0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=_environment()) as job:
        try:
            printed = ""
            while not (found := re.search(r"http://127\.0\.0\.1:\d+", printed)):
                printed += (more := job.stdout.readline())
                assert more, printed
            yield found[0]
        finally:
            job.kill()


@use
def http_routes():
    """Every route is sent every field that it reads. Kept are its status, its reply's keys and the predictions."""
    import httpx2
    from mcp import Client

    async def tool_names(url):
        async with Client(url) as client:
            return [tool.name for tool in (await client.list_tools()).tools]

    seen, usual = {}, read_json("run/gspo/model/nextstate.json")["starts"]["terminal"]
    start = {"domain": "terminal", "tools": [], **{key: usual[key] for key in ("initial_state", "action_space")}}
    rest = {"instruction": "", "hidden_state": "", "demonstrations": [], "controls": [], "temperature": 0, "seed": 7}
    with _served("run", "--tools=tools.json") as url, httpx2.Client(base_url=url, timeout=120, trust_env=False) as http:

        def ask(route, body=None, name="", label=""):
            method, path = route.split()
            reply = http.request(method, path.replace("ID", name), json=body)
            content = reply.json() if reply.content and "json" in reply.headers.get("content-type", "") else None
            seen[route + label] = {"status": reply.status_code, "keys": keys_of(content)}
            return content

        name = ask("POST /v1/episodes", start | rest)["id"]
        step = ask("POST /v1/episodes/ID/step", {"action": COMMANDS[0], "instruction": ""}, name)
        branch = ask("POST /v1/episodes/ID/fork", name=name)["id"]
        seen["turns"] = [step["turns"], ask("POST /v1/episodes/ID/rewind", {"steps": 1}, branch)["turns"]]
        seen["seed"] = ask("POST /v1/episodes/ID/reset", {"seed": 3}, branch)["seed"]
        seen["observations"] = [step["observation"], ask("GET /v1/episodes/ID", name=name)["turns"][0]["observation"]]
        ask("DELETE /v1/episodes/ID", name=branch)
        ask("GET /v1/episodes/ID", name=branch, label=", deleted")
        for route in ("GET /", "GET /health", "GET /v1/status"):
            ask(route)
        ask("GET /v1/models/ID", name=ask("GET /v1/models")["data"][0]["id"])

        system = f"Simulate: terminal\nActions: {usual['action_space']}\nState: {usual['initial_state']}"
        action = json.dumps([{"keystrokes": "ls\n", "duration": usual["keystroke_seconds"]}])
        messages = [{"role": "system", "content": system}, {"role": "user", "content": action}]
        chat = {"model": "any", "messages": messages, "temperature": 0, "top_p": 1, "seed": 1, "stop": ["never"]}
        seen["chat"] = ask("POST /v1/chat/completions", chat | {"max_tokens": 48})["choices"]
        ask("POST /v1/chat/completions", {"model": "any"}, label=", without messages")
        stream = chat | {"max_completion_tokens": 48, "stream": True, "stream_options": {"include_usage": True}}
        *events, last = re.findall(r"^data: (.*)$", http.post("/v1/chat/completions", json=stream).text, re.MULTILINE)
        chunks = [json.loads(event) for event in events]
        text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
        seen["stream"] = {"text": text, "first": keys_of(chunks[0]), "usage": keys_of(chunks[-1]), "last": last}

        with_tools = http.post("/v1/episodes", json={}).json()["id"]
        seen["mcp"] = [asyncio.run(tool_names(url + path)) for path in ("/mcp", f"/mcp/{with_tools}")]
    return seen
