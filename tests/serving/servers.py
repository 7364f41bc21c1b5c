"""Servers on loopback for one test, the manual's examples, and a model that answers only when told to."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx2

from nextstate.serving.app import create_app, server_for
from nextstate.serving.episodes import EpisodeOptions, Episodes
from nextstate.serving.listener import Limits, listen, url_of
from nextstate.simulator.simulator import Simulator
from tests.scripted import Scripted

MANUAL = (Path(__file__).parents[2] / "docs/serving.md").read_text()
NOTES = [
    {"name": "add_note", "description": "Keep a note.", "parameters": {"type": "object", "required": ["text"]}},
    {"name": "list_notes"},
]


def example(words, url=None):
    """The manual's one block of code with these words, pointed at `url`."""
    (block,) = [block for block in re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL) if words in block]
    assert url or "localhost" not in block
    return block.replace("http://localhost:8000", url or "")


def history(trajectory):
    """An observation that shows whose history it came from."""
    return "|".join(turn.action for turn in trajectory.turns)


class Stalling(Scripted):
    """Never answers an action that holds `stall`."""

    def __init__(self, answer=history):
        super().__init__(answer)
        self.stalled = []

    def submit(self, question, *sampling):
        if "stall" not in question.trajectory.turns[-1].action:
            return super().submit(question, *sampling)
        self.stalled.append(Future())
        return self.stalled[-1]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, generator=None, *, defaults=None, key="", mcp=False, examples=None, **limits):
    """Yields a client of the server, with its address as `url`."""
    simulator = model if isinstance(model, Simulator) else Simulator(model)
    episodes = Episodes(simulator, defaults or EpisodeOptions(), Limits(**limits))
    server = server_for(create_app(episodes, generator, key=key, mcp=mcp, examples=examples))
    with listen("127.0.0.1", 0) as listener, httpx2.Client(base_url=url_of(listener), timeout=60) as http:
        http.url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield http
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_command(*arguments, **options):
    """Yields the address of `nextstate serve`, and stops it as Ctrl-C does."""
    command = [sys.executable, "-m", "nextstate", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            said = ""
            while not (found := re.search(r"Serving .* at (http://[\d.:]+\d)", said)):
                line = server.stderr.readline()
                assert line, said
                said += line
            yield found[1]
        finally:
            server.send_signal(signal.SIGINT)
            said = server.communicate(timeout=60)[1]
    assert (server.returncode, "Traceback" in said) == (0, False), said


def hang_up(http, path, body, started):
    """Send a request, and close its connection once `started()`."""
    connection = HTTPConnection(http.base_url.host, http.base_url.port)
    connection.request("POST", path, json.dumps(body))
    until(started)
    connection.close()


def new_episode(http, **options):
    return f"/v1/episodes/{http.post('/v1/episodes', json=options).raise_for_status().json()['id']}"


def step(http, episode, action):
    return http.post(f"{episode}/step", json={"action": action}).raise_for_status().json()["observation"]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]
