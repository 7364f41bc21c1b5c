"""An OpenAI-compatible server on loopback whose every answer, good or broken, a test decides."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from nextstate.scoring.rubric import DIMENSIONS

HANG, DROP = object(), object()
RETRY_AT_ONCE = {"Retry-After": "0.001"}


@dataclass
class Raw:
    status: int
    body: str = "{}"
    headers: dict = field(default_factory=lambda: RETRY_AT_ONCE)


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return Raw(200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}))


def tagged(text):
    return f"<predicted_observation>{text}</predicted_observation>"


def verdict(mark=4, **marks):
    scores = json.dumps({"scores": dict.fromkeys(DIMENSIONS, mark) | marks})
    return f"Close enough.\n<final_evaluation>\n```json\n{scores}\n```\n</final_evaluation>"


def quotation(request, name):
    """A text that a judge's prompt quotes."""
    return re.search(rf"BEGIN {name} (\w+)\n(.*)\nEND {name} \1", request["messages"][-1]["content"], re.DOTALL)[2]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self._answer(request)

    def _answer(self, request):
        self.server.keys.add(self.headers["Authorization"])
        answer = self.server.route(self.path, request)
        if answer is HANG:
            self.server.closing.wait()
        if answer is HANG or answer is DROP:
            self.close_connection = True
            return
        answer = answer if isinstance(answer, Raw) else completion(answer)
        self.send_response(answer.status)
        body = answer.body.encode()
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # the client gave up or was killed
            super().handle()

    def log_message(self, *_):
        pass


class ChatServer(ThreadingHTTPServer):
    """`answer(request)` gives the content, a `Raw` response, `HANG` or `DROP`."""

    request_queue_size = 256

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests, self.keys, self.closing = answer, [], set(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def route(self, path, request):
        return self.answer(request) if path == "/v1/chat/completions" else Raw(404)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
