"""Many clients use one `nextstate serve` at once. Is any state mixed up, and does its memory stay level?

Each client steps, forks, rewinds, chats and hangs up, and keeps its own record of its episodes. The server's history
must equal that record, and afterwards every answer must equal the greedy answer to a fresh prompt with no kept state.
Run it from the checkout: python -m benchmarks.serve_soak runs/quickstart

With --large, one more client keeps sending the largest requests that are permitted, and every other client's step must
still take under a second.
"""

import argparse
import asyncio
import gc
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import httpx2
import psutil

from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.policy import WORDS
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.serving.listener import MOST_TURNS, Limits

MAX_NEW_TOKENS = 96
LEVEL = 0.05  # the most that memory may grow from the second quarter of the run to the last
LARGE_CONTEXT = 262_144  # with --large, as the released model has
PROMPT_SECONDS = 1.0
PATIENCE = 4  # the seconds after which the client of a large request hangs up


@dataclass
class Record:
    answers: list[Trajectory] = field(default_factory=list)
    """Each ends with a turn that the server predicted, after the history that the client believes in."""
    counts: Counter[str] = field(default_factory=Counter)
    waits: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The seconds that each step took, by the large request that was sent last."""
    large: str = "no large request"


@dataclass
class Client:
    http: httpx2.AsyncClient
    model: PromptedModel
    """Only for how it is prompted."""
    opening: str | None
    draws: Random
    record: Record

    async def post(self, path: str, **body: Any) -> Any:
        return (await self.http.post(path, json=body)).raise_for_status().json()

    async def play(self, moves: int) -> None:
        """One episode, whose files and words are its own."""
        path = f"/v1/episodes/{(await self.post('/v1/episodes', initial_state=self.opening))['id']}"
        seconds = self.model.starts["terminal"].keystroke_seconds
        own = Trajectory.model_validate_json((await self.http.get(path)).content)
        files = [f"{word}.txt" for word in self.draws.sample(WORDS, 2)]
        for number in range(moves):
            file, words = self.draws.choice(files), " ".join(self.draws.sample(WORDS, 2))
            command = self.draws.choice([f"echo {words} >> {file}", f"cat {file}", f"echo {words}", "ls"])
            typed = f"echo {words} > {files[number]}" if number < 2 else command
            action = json.dumps([{"keystrokes": typed + "\n", "duration": seconds}])
            move = self.draws.choices(["step", "fork", "rewind", "chat", "hang up"], [6, 1, 1, 1, 1])[0]
            self.record.counts[move] += 1
            if move == "chat":
                await self.chat(own, action)
                continue
            if move == "fork":
                parent, path = path, f"/v1/episodes/{(await self.post(f'{path}/fork'))['id']}"
                await self.step(parent, own.model_copy(deep=True), action.replace(words, "other"))
                (await self.http.delete(parent)).raise_for_status()
            elif move == "rewind" and own.turns:
                await self.post(f"{path}/rewind")
                own.turns.pop()
            elif move == "hang up":
                spare = f"/v1/episodes/{(await self.post(f'{path}/fork'))['id']}"
                with suppress(httpx2.TimeoutException):
                    await self.http.post(
                        f"{spare}/step", json={"action": action}, timeout=httpx2.Timeout(60, read=0.02)
                    )
                (await self.http.delete(spare)).raise_for_status()
            await self.step(path, own, action)
        held = Trajectory.model_validate_json((await self.http.get(path)).content)
        self.record.counts.update({"episodes": 1, "wrong histories": held.turns != own.turns})
        (await self.http.delete(path)).raise_for_status()

    async def step(self, path: str, own: Trajectory, action: str) -> None:
        start = time.monotonic()
        response = await self.http.post(f"{path}/step", json={"action": action})
        self.record.waits[self.record.large].append(time.monotonic() - start)
        if response.status_code == 422:
            self.record.counts["steps with no observation"] += 1
            return
        turn = response.raise_for_status().json()
        own.turns.append(Turn(action=action, observation=turn["observation"], reasoning=turn["reasoning"]))
        self.record.answers.append(own.model_copy(deep=True))

    async def chat(self, own: Trajectory, action: str) -> None:
        asked = own.model_copy(update={"turns": [*own.turns, Turn(action=action, observation="")]}, deep=True)
        messages = self.model.messages
        reply = await self.post("/v1/chat/completions", messages=messages.prompt(asked, len(own.turns)))
        message = reply["choices"][0]["message"]
        asked.turns[-1].observation = messages.markup.extract(message["content"]).observation or ""
        asked.turns[-1].reasoning = message.get("reasoning", "")
        self.record.answers.append(asked)


def large_requests(model: PromptedModel) -> dict[str, tuple[str, bytes]]:
    """By name, a route and its body. Each is as large as the server or the model's context permits."""
    size, draws = Limits().request_bytes - 1000, Random(0)
    text = " ".join(draws.choices(WORDS, k=size // 3))[:size]
    fitting = int(0.95 * model.generator.context * 50_000 / model.generator.count_tokens(text[:50_000]))
    length = size // MOST_TURNS - 40
    pieces = [text[start : start + length].strip() for start in range(0, length * MOST_TURNS, length)]
    messages = [{"role": ("user", "assistant")[place % 2], "content": piece} for place, piece in enumerate(pieces)]
    bodies = {
        "an action at the size limit": ("{episode}/step", {"action": text}),
        "an action that fills the context": ("{episode}/step", {"action": text[:fitting]}),
        "a history at the size limit": ("/v1/episodes", {"turns": [{"action": x, "observation": ""} for x in pieces]}),
        "a chat at the size limit": ("/v1/chat/completions", {"messages": messages}),
    }
    return {name: (route, json.dumps(body).encode()) for name, (route, body) in bodies.items()}


async def send_large(http: httpx2.AsyncClient, requests: dict[str, tuple[str, bytes]], record: Record) -> None:
    """Send each after six ordinary steps. A history that is accepted is then stepped in."""
    for name, (route, body) in requests.items():
        paths = [f"/v1/episodes/{(await http.post('/v1/episodes')).json()['id']}"]
        for word in WORDS[:6]:
            await http.post(f"{paths[0]}/step", json={"action": f"echo {word}"})
        record.large, outcome = name, "hung up"
        with suppress(httpx2.TimeoutException):
            response = await http.post(route.format(episode=paths[0]), content=body, timeout=PATIENCE)
            if response.status_code == 201:
                paths.append(f"/v1/episodes/{response.json()['id']}")
                response = await http.post(f"{paths[1]}/step", json={"action": "ls"}, timeout=PATIENCE)
            outcome = response.json()["error"]["code"] if response.is_error else "answered"
        record.counts[f"{name}: {outcome}"] += 1
        for path in paths:
            (await http.delete(path)).raise_for_status()


async def soak(
    url: str,
    model: PromptedModel,
    clients: int,
    seconds: float,
    large: bool = False,
    moves: int = 10,
    openings: Sequence[str] = (),
) -> Record:
    """The clients share out `openings` as their initial states. By default all take the model's usual one."""
    requests = large_requests(model) if large else {}
    record, end = Record(), time.monotonic() + seconds

    async def keep_sending() -> None:
        await asyncio.sleep(seconds / 5 if large else 0)  # the steps until then are the baseline
        while large and time.monotonic() < end:
            await send_large(http, requests, record)

    async def keep_playing(seed: int) -> None:
        client = Client(http, model, openings[seed % len(openings)] if openings else None, Random(seed), record)
        await client.play(moves)
        while time.monotonic() < end:
            await client.play(moves)

    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=clients)
    async with httpx2.AsyncClient(base_url=url, timeout=300, limits=limits, trust_env=False) as http:
        await asyncio.gather(keep_sending(), *map(keep_playing, range(clients)))
        record.counts["episodes left on the server"] = (await http.get("/v1/status")).json()["episodes"]
    return record


def compare(answers: list[Trajectory], fresh: PromptedModel) -> Counter[str]:
    """Where the greedy answer is unusable, the server's is a sampled retry, which cannot be compared."""
    counts = Counter({"equal": 0, "different": 0, "retried": 0})
    queries = [Query(answer, len(answer.turns) - 1) for answer in answers]
    for index, expected in fresh.predict(queries, max_new_tokens=MAX_NEW_TOKENS):
        turn = answers[index].turns[-1]
        same = (turn.observation, turn.reasoning) == (expected.observation, expected.reasoning)
        counts["retried" if expected.observation is None else "equal" if same else "different"] += 1
    return counts


@contextmanager
def served(model: str, context: int) -> Iterator[tuple[str, psutil.Process]]:
    options = ["--port", "0", "--cache-mb", "32", "--max-new-tokens", str(MAX_NEW_TOKENS), "--context", str(context)]
    command = [sys.executable, "-m", "nextstate", "serve", model, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                if found := re.search(r"^Serving .* at (http://[\d.:]+\d)", line):
                    yield found[1], psutil.Process(server.pid)
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            server.terminate()


async def watched(url: str, server: psutil.Process, *arguments: Any) -> tuple[Record, list[float]]:
    """Also the server's resident megabytes, twice a second."""
    soaking, memory = asyncio.create_task(soak(url, *arguments)), []
    while not (await asyncio.wait([soaking], timeout=0.5))[0]:
        memory.append(server.memory_info().rss / 2**20)
    return soaking.result(), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A run folder that was trained on terminal episodes.")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--large", action="store_true")
    options = parser.parse_args()

    fresh = PromptedModel(open_generator(options.model, context=LARGE_CONTEXT if options.large else None))
    with served(options.model, fresh.generator.context) as (url, server):
        gc.freeze()  # as the server does, so that the clients' own pauses do not count as its
        print(f"{options.episodes} clients for {options.seconds:g} seconds", file=sys.stderr)
        record, memory = asyncio.run(watched(url, server, fresh, options.episodes, options.seconds, options.large))
    print(f"Asking again for {len(record.answers):,} answers, with fresh prompts", file=sys.stderr)
    compared = compare(record.answers, fresh)
    quarters = [statistics.median(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]) for n in range(4)]
    result = {"moves": record.counts, "answers": compared, "median MB by quarter": [round(each) for each in quarters]}
    result["seconds a step, beside"] = {
        name: f"median {statistics.median(waits):.2f}, longest {max(waits):.2f}, of {len(waits)}"
        for name, waits in record.waits.items()
    }
    print(json.dumps(result, indent=2))
    if compared["different"] or record.counts["wrong histories"] or record.counts["episodes left on the server"]:
        sys.exit("state was mixed up or left behind")
    if options.large:
        if max(map(max, record.waits.values())) >= PROMPT_SECONDS:
            sys.exit("a step took a second or more")
    elif quarters[3] > quarters[1] * (1 + LEVEL):
        sys.exit("memory grew")


if __name__ == "__main__":
    main()
