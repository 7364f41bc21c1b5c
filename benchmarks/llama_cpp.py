"""llama.cpp's server as a peer, and a check of a GGUF export against it.

    python -m benchmarks.llama_cpp RUN [--turns 100] [--type f32]

This converts the run's model, and asks both it and llama.cpp's chat route for greedy answers to turns of the test pool.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from nextstate.data.messages import Message
from nextstate.data.prepared import Prepared
from nextstate.inference.generator import GenerationRequest
from nextstate.inference.opening import open_generator
from nextstate.runs.gguf_export import export_gguf

# By default it keeps keys and values in F16, and its flash attention rounds them to that.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
_VECTORS = ("AVX512_BF16", "AVX512", "AVX2", "AVX", "SSE3")


@dataclass(frozen=True)
class LlamaServer:
    url: str
    build: str
    """Its name, with the widest x86 vectors that it was built for. Its speed depends on them several times over."""

    def post(self, route: str, **body: Any) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def chat_tokens(self, messages: Sequence[Message]) -> list[int]:
        text = self.post("/apply-template", messages=messages)["prompt"]
        return self.post("/tokenize", content=text, add_special=True)["tokens"]


@contextmanager
def llama_server(model: Path, *options: str) -> Iterator[LlamaServer]:
    with tempfile.NamedTemporaryFile("w+", errors="replace") as log:
        command = ["llama-server", "-m", str(model), "--host", "127.0.0.1", "--port", "0", *options]
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (
                found := re.search(
                    r"server is listening on (http://\S+)", said := Path(log.name).read_text(errors="replace")
                )
            ):
                assert server.poll() is None, said
                time.sleep(0.02)
            vectors = next((name for name in _VECTORS if f" {name} = 1" in said), None)
            yield LlamaServer(found[1], f"llama.cpp ({vectors})" if vectors else "llama.cpp")
        finally:
            server.kill()
            server.wait()


def compare_answers(model: Path, server: LlamaServer, chats: Sequence[Sequence[Message]], limit: int) -> Counter[str]:
    """How many of the chats have the same tokens on both sides, and how many the same greedy answer."""
    counts = Counter(chats=len(chats))
    with open_generator(model) as ours:
        for index, answer in ours.generate(GenerationRequest(chat, max_new_tokens=limit) for chat in chats):
            tokens = ours.renderer.chat(chats[index], ours.prompting.reasoning)[0]
            counts["same tokens"] += server.chat_tokens(chats[index]) == tokens
            try:
                reply = server.post("/v1/chat/completions", messages=chats[index], temperature=0, max_tokens=limit)
            except HTTPError:  # as it answers if the text is not valid UTF-8
                counts["failed"] += 1
                continue
            counts["same answer"] += reply["choices"][0]["message"]["content"] == answer.text
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--type", choices=["f32", "bf16", "q8_0"], default="f32")
    options = parser.parse_args()
    with open_generator(options.run) as ours:
        prompt, pool = ours.renderer.messages.prompt, Prepared(options.run / "data").pool("test")[: options.turns]
    chats = [prompt(trajectory, index % len(trajectory.turns)) for index, trajectory in enumerate(pool)]
    with tempfile.TemporaryDirectory() as folder:
        export_gguf(str(options.run), file := Path(folder, "model.gguf"), options.type)
        for name, flags in (("its defaults", ()), ("keys and values in F32", EXACT)):
            with llama_server(file, *flags) as server:
                print(f"llama.cpp with {name}: {dict(compare_answers(options.run, server, chats, 128))}")


if __name__ == "__main__":
    main()
