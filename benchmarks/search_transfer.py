"""Does an agent that learned to search in fictional worlds search the real index, Python's documentation?

    python benchmarks/search_transfer.py --out runs/search-transfer [--seed 0] [--episodes 80] [--test-tasks 40]

A task: search for some words, open the hit with a given title, and report a word that only its page shows. Training is
supervised, with LoRA, on a scripted solver's episodes. Needs the dev extra. Finished arms are kept in --out.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from random import Random

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils.logging import disable_progress_bar

from nextstate.agents.policy import Policy, Transcript
from nextstate.atomic import write_json
from nextstate.data.actions import ActionError, tool_action
from nextstate.data.tokenizer import load_tokenizer
from nextstate.envs.calls import parse_tool
from nextstate.envs.search.environment import PYTHON_DOCS
from nextstate.envs.search.index import Index
from nextstate.envs.search.tools import TOOLS, Pages, SearchTools, WebExtractor, WebSearch
from nextstate.model.loading import locate
from nextstate.progress import progress
from nextstate.scoring.intervals import estimate
from nextstate.synthesis.worlds.database import open_database, read_entries
from nextstate.synthesis.worlds.world import make_world

AGENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Call web_search, then web_extractor, then answer in one word."
BRIEFING = f"""{SYSTEM}
First reply with only: {tool_action("web_search", query="the words to search for")}
Then reply with only: {tool_action("web_extractor", url="the URL under the hit that was asked for")}
Then read the page, and reply with only the word that was asked for."""
"""For the untrained agent, which also gets a worked example."""
HITS, SNIPPET, PAGE = 3, 40, 200
REPLY_TOKENS = (48, 80, 16)
LEARNING_RATE, TEST_BATCH = 1e-3, 20
MARKS = ("well-formed calls", "opened a hit", "right page", "solved", "cut off")
Site = tuple[Pages, Callable[[Random], str]]
"""Pages, and a way to draw the title of one."""
Replies = list[str | None]
"""Two calls and an answer. None for a reply that was cut off."""


@dataclass(frozen=True)
class Task:
    pages: Pages
    query: str
    urls: list[str]
    rank: int
    goal: str
    answer: str

    def script(self, rank: int) -> list[str]:
        calls = [tool_action("web_search", query=self.query), tool_action("web_extractor", url=self.urls[rank])]
        return [*calls, self.answer]


def observe(pages: Pages, action: str) -> str:
    """The tools' own output, cut short, as tokens are the cost."""
    text = SearchTools(pages).step(action)
    hits = re.findall(rf"^\d+\. .*\n   URL: .*\n   .{{0,{SNIPPET}}}", text, re.MULTILINE)
    return "\n".join(hits[:HITS]) or text[:PAGE]


def draw(sites: list[Site], random: Random) -> Iterator[Task]:
    """One rule for worlds and the real index. Only a task that is ambiguous, or needs no page, is drawn again."""
    while True:
        pages, title = random.choice(sites)
        query, rank = " ".join(re.findall(r"[^\W\d]\w+", title(random))[:4]), random.randrange(HITS)
        hits = pages.search(query, HITS) if query else []
        if len({hit.title for hit in hits}) < HITS:
            continue
        listing = observe(pages, tool_action("web_search", query=query))
        words = observe(pages, tool_action("web_extractor", url=hits[rank].url)).split()[:-1]  # the last may be cut
        cues = [f"{one} {two}" for one, two in pairwise(words[:-1])]
        choices = []
        for cue, word in zip(cues, words[2:], strict=True):
            goal = f'Search for "{query}". Open the hit "{hits[rank].title}". Which word follows "{cue}" there?'
            if word.isalnum() and cues.count(cue) == 1 and word.lower() not in f"{SYSTEM} {goal} {listing}".lower():
                choices.append((goal, word))
        if choices:
            yield Task(pages, query, [hit.url for hit in hits], rank, *random.choice(choices))


def mark(task: Task, replies: Replies) -> list[bool]:
    """The MARKS. An answer counts only after the right page, whatever query led there."""
    search, opening, answer = (reply or "" for reply in replies)
    try:
        first, second = parse_tool(search, TOOLS), parse_tool(opening, TOOLS)
    except ActionError:
        first = second = None
    if not (isinstance(first, WebSearch) and isinstance(second, WebExtractor)):
        return [False, False, False, False, None in replies]
    listed = second.url in re.findall(r"URL: (\S+)", observe(task.pages, search))
    right = observe(task.pages, opening) == observe(task.pages, task.script(task.rank)[1])
    return [True, listed, right, right and re.findall(r"\w+", answer.lower()) == [task.answer.lower()], None in replies]


def world(seed: int, out: Path) -> Site:
    path = out / f"world-{seed}.sqlite"
    web = make_world(path, seed, rows=400, questions=0).web
    with open_database(path) as database:
        titles = [f"{entry.name} ({entry.table.label})" for entry in read_entries(database)[1]]
    return web, lambda random: random.choice(titles)


def load(source: str | Path) -> Policy:
    folder = locate(source)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_safetensors=True)
    return Policy(model, load_tokenizer(folder))


def demonstration(policy: Policy, task: Task, system: str = SYSTEM) -> Transcript:
    renderer, transcript, script = policy.renderer, Transcript(), task.script(task.rank)
    screens = [renderer.observation(observe(task.pages, action)) for action in script[:2]]
    for screen, reply in zip([renderer.opening(system, task.goal), *screens], script, strict=True):
        transcript.add(screen)
        transcript.add(renderer.reply(reply), own=True)
    return transcript


def train(tasks: list[Task], seed: int, folder: Path) -> None:
    torch.manual_seed(seed)
    policy = load(AGENT)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*layers\.[12]\d\.self_attn\.._proj")  # the last 20 of 30
    model = get_peft_model(policy.model, lora)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1 - step / len(tasks)))
    with progress(f"train {folder.name}", len(tasks)) as advance:
        for task in tasks:
            shown = demonstration(policy, task)
            tokens, own = (torch.tensor(each, device=model.device) for each in (shown.tokens, shown.own))
            places = own.nonzero()[:, 0]
            logits = model(tokens[None], logits_to_keep=places - 1, use_cache=False).logits[0]
            (loss := torch.nn.functional.cross_entropy(logits.float(), tokens[places])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            advance(status=f"loss {loss.item():.3f}")
    Policy(model.merge_and_unload(), policy.renderer.tokenizer).save(folder)


@torch.no_grad()
def play(policy: Policy, tasks: list[Task], example: list[int]) -> list[Replies]:
    """Greedy. `Policy.reply` reads the history again at every turn; here one cache lasts the episode."""
    model, renderer, cache = policy.model, policy.renderer, DynamicCache()
    mask = torch.ones(len(tasks), len(example), dtype=torch.long, device=model.device)
    if example:
        model(torch.tensor([example], device=model.device), None, None, cache, logits_to_keep=1)
        cache.batch_repeat_interleave(len(tasks))
    unread = [renderer.observation(task.goal) if example else renderer.opening(SYSTEM, task.goal) for task in tasks]
    episodes: list[Replies] = [[] for _ in tasks]
    for limit in REPLY_TOKENS:
        written: list[list[int]] = [[] for _ in tasks]
        while any(live := [len(row) < limit and renderer.stop_tokens.isdisjoint(row) for row in written]):
            width = max(map(len, unread))
            tokens = torch.tensor([[-1] * (width - len(row)) + row for row in unread], device=model.device)
            mask = torch.cat([mask, tokens >= 0], 1)
            places = (mask.cumsum(1) - 1)[:, -width:]
            best = model(tokens.clamp(0), mask, places, cache, logits_to_keep=1).logits[:, -1].argmax(1).tolist()
            unread = [[token] if going else [] for token, going in zip(best, live, strict=True)]
            written = [row + new for row, new in zip(written, unread, strict=True)]
        for task, replies, row, rest in zip(tasks, episodes, written, unread, strict=True):
            replies.append(action := renderer.action(row))
            rest += renderer.reply("") if action is None else []
            rest += renderer.observation(observe(task.pages, action or ""))
    return episodes


def examine(agent: str | Path, tasks: list[Task], example: Task | None, path: Path) -> list[Replies]:
    if not path.exists():
        policy, episodes = load(agent), []
        prefix = demonstration(policy, example, BRIEFING).tokens if example else []
        with progress(f"test {path.stem}", len(tasks)) as advance:
            for start in range(0, len(tasks), TEST_BATCH):
                episodes += play(policy, batch := tasks[start : start + TEST_BATCH], prefix)
                advance(len(batch))
        rows = [{"goal": task.goal, "replies": replies} for task, replies in zip(tasks, episodes, strict=True)]
        write_json(path, rows)
    return [row["replies"] for row in json.loads(path.read_text(encoding="utf-8"))]


def show(title: str, columns: tuple[str, ...], rows: dict[str, np.ndarray]) -> dict[str, dict[str, object]]:
    """Each row is [tasks, columns]."""
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    figures = {name: estimate(values, range(len(values))) for name, values in rows.items()}
    for name, row in figures.items():
        cells = ["{:.0f} ({:.0f} to {:.0f})".format(*np.multiply(100, [mean, *bounds])) for mean, bounds in row]
        print(f"| {name} | {' | '.join(cells)} |")
    return {name: dict(zip(columns, row, strict=True)) for name, row in figures.items()}


def run(out: Path, seed: int, episodes: int, test_tasks: int) -> None:
    index = Index(PYTHON_DOCS.resolve())
    real, kept = [(index, index.random_title)], out / f"{index.digest}-{seed}-{episodes}-{test_tasks}"
    # A world's seed picks one of four designs. Training sees three, twice each.
    worlds = [world(8 * seed + number, kept) for number in range(7)]
    unseen = list(islice(draw([worlds.pop(3)], Random(f"unseen {seed}")), test_tasks))
    tests = list(islice(draw(real, Random(f"test {seed}")), test_tasks))
    held = {task.urls[task.rank].partition("#")[0] for task in tests}
    others = (
        task for task in draw(real, Random(f"real {seed}")) if all(u.partition("#")[0] not in held for u in task.urls)
    )
    example = next(task for task in others if task.rank)
    for name, lessons in {"fictional": draw(worlds, Random(f"fictional {seed}")), "real": others}.items():
        if not (kept / name).exists():
            train(list(islice(lessons, episodes)), seed, kept / name)
    arms = {
        "untrained": (tests, examine(AGENT, tests, example, kept / "untrained.json")),
        "first hit": (tests, [task.script(0) for task in tests]),  # credited with reading the page perfectly
        "fictional": (tests, examine(kept / "fictional", tests, None, kept / "fictional.json")),
        "real": (tests, examine(kept / "real", tests, None, kept / "real.json")),
        "fictional, in an unseen world": (unseen, examine(kept / "fictional", unseen, None, kept / "unseen.json")),
    }
    marks = {name: np.array(list(map(mark, *arm)), float) for name, arm in arms.items()}
    pairs = [("fictional", "untrained"), ("real", "untrained"), ("fictional", "first hit"), ("real", "fictional")]
    gains = {f"{one} over {other}": (marks[one] - marks[other])[:, :-1] for one, other in pairs}
    print(f"Seed {seed}, {episodes} training episodes an arm, {test_tasks} test tasks")
    figures = {"shares": show("agent, %", MARKS, marks), "gains": show("paired gain, points", MARKS[:-1], gains)}
    settings = {"agent": AGENT, "index": index.digest, "seed": seed, "episodes": episodes, "test_tasks": test_tasks}
    write_json(out / "results.json", {"version": 1, **settings, **figures})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0, help="decides the worlds, all tasks and the adapters' start")
    parser.add_argument("--episodes", type=int, default=80, help="to train each arm on, one a step")
    parser.add_argument("--test-tasks", type=int, default=40)
    options = parser.parse_args()
    if options.episodes < 1 or not 2 <= options.test_tasks <= 500:
        parser.error("give 1 or more --episodes, and 2 to 500 --test-tasks, which leaves real pages to train on")
    if not PYTHON_DOCS.is_dir():
        parser.error("Python's documentation is not installed. On Debian or Ubuntu: sudo apt-get install python3-doc")
    disable_progress_bar()
    run(**vars(options))


if __name__ == "__main__":
    main()
