"""A judge for a job to start: `python judge.py`, with the job's HOST, PORT and key."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zlib import crc32

DIMENSIONS = ("format", "factuality", "consistency", "realism", "quality")


class Judge(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {})

    def do_POST(self):
        mark = 1 + crc32(self.rfile.read(int(self.headers["Content-Length"]))) % 5
        verdict = f"<final_evaluation>{json.dumps({'scores': dict.fromkeys(DIMENSIONS, mark)})}</final_evaluation>"
        allowed = self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        self.reply(
            200 if allowed else 401, {"choices": [{"message": {"content": verdict}}], "usage": {"prompt_tokens": 1}}
        )

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Judge).serve_forever()
