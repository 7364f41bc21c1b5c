"""OpenEnv and verifiers, each in an environment that could not hold the server."""

import json
import shlex
import subprocess
from pathlib import Path

from nextstate.serving.episodes import EpisodeOptions
from tests.chat_server import ChatServer, Raw
from tests.frameworks.airline import CANCEL, CANCELLED, READ, example, held
from tests.scripted import Scripted
from tests.serving.servers import history, serving, until


def run(command, variables):
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def streamed(finish_reason, **delta):
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish_reason}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "my-agent", "choices": [choice]}
    return Raw(200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", {"Content-Type": "text/event-stream"})


def test_openenvs_clients_play_the_airline_and_a_simulator_of_text(airline, framework, workspace):
    (folder, variables), before = framework("openenv"), held(airline)
    manual = example("openenv_app", airline), example("GenericEnvClient")
    with serving(Scripted(history), defaults=EpisodeOptions(domain="notes")) as http:
        run([folder / "python", Path(__file__).with_name("openenv_user.py"), *manual, http.url], variables)
    until(lambda: held(airline) == before)


def test_verifiers_plays_the_airline_and_keeps_its_episode_when_it_reconnects(airline, framework, workspace):
    """The first rollout cancels, meets a failure of the simulator, and reads. The second only reads."""
    # verifiers installs its agent's program with uv, so the first run needs the package index.
    plans = iter([[CANCEL, ("calculate", {"expression": "1 + 1"}), READ], [READ]])
    plan, results = [], []

    def agent(request):
        if not (seen := [each["content"] for each in request["messages"] if each["role"] == "tool"]):
            plan[:] = next(plans)
        if len(seen) == len(plan):
            results.append(seen)
            return streamed("stop", content="Done.")
        name, arguments = plan[len(seen)]
        call = {"index": 0, "id": f"call-{len(seen)}", "type": "function"}
        call["function"] = {"name": name, "arguments": json.dumps(arguments)}
        return streamed("tool_calls", tool_calls=[call])

    (folder, variables), before = framework("vf-eval"), held(airline)
    with ChatServer(agent) as model:
        line = example("vf-eval", airline).replace("http://localhost:8002/v1", model.url).replace("\\\n", " ")
        words = shlex.split(line)
        assert "--no-push" in words and model.url in words
        run([folder / "vf-eval", *words[2:], "-r", "2", "-c", "1", "--no-rich"], variables)
    (traces,) = workspace.glob("outputs/*/traces.jsonl")
    played = [trace for line in traces.read_text().splitlines() for trace in json.loads(line)["traces"]]
    assert [trace["rewards"]["solved"]["score"] for trace in played] == [1, 0], played
    assert [[CANCELLED in text for text in seen] for seen in results] == [[True, False, True], [False]]
    assert (results[0][1], held(airline)) == ("2", before)
