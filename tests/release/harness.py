"""Run nextstate as a user does, and compare what it gives with what a release gave."""

import io
import json
import math
import sys
import tarfile
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

from nextstate.cli.main import main

RELEASES = Path(__file__).parent / "releases"
# Stands for the folder that holds the files, in those that name another by its absolute path.
FOLDER = b"@FOLDER@"
# Relative, or absolute below 1. It allows for other CPUs' rounding, but not for a lost optimiser state.
TOLERANCE = 1e-4


def command(*words, status=0):
    """Run a command in this process, check its exit status, and return its standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with patch.object(sys, "argv", ["nextstate", *map(str, words)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as end:
            assert (end.code or 0) == status, f"nextstate {words} exited with {end.code}:\n{err.getvalue()}"
    return out.getvalue(), err.getvalue()


def sets(*settings):
    return [f"--set={setting}" for setting in settings]


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def unpack(archive, folder):
    with tarfile.open(archive) as files:
        for member in files:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.extractfile(member).read().replace(FOLDER, bytes(folder)))


def keys_of(value):
    """The keys of a JSON value, nested as they are, without the values. A list has the keys of all its items."""
    if isinstance(value, list):
        merged = {key: part for item in value if isinstance(item, dict) for key, part in item.items()}
        return {"[]": keys_of(merged)} if merged else {}
    return {key: keys_of(part) for key, part in value.items()} if isinstance(value, dict) else {}


def differences(old, new, path=""):
    """List where `new` departs from `old`. Added keys are allowed, and numbers may differ by rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        return gone + [line for key in old if key in new for line in differences(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for at, each in enumerate(old) for line in differences(each, new[at], f"{path}/{at}")]
    if isinstance(old, float) and isinstance(new, int | float):
        same = math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    else:
        same = old == new
    return [] if same else [f"{path} was {old!r:.300} and is now {new!r:.300}"]


@contextmanager
def chat_server(answer):
    """Serve OpenAI's chat route on loopback. `answer(request)` gives the content, or an HTTP status to fail with."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            content = answer(request)
            choice = {"message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
            body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}).encode()
            self.send_response(content if isinstance(content, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
