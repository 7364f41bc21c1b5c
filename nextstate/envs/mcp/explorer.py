"""The explorer of the reference servers: chains that write and then read, in files, memory and git."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from nextstate.data.actions import tool_action
from nextstate.envs.policy import WORDS, Move, phrase
from nextstate.envs.sandbox import HOME

WORK = f"{HOME}/work"
ZONES = ["Asia/Tokyo", "Asia/Kolkata", "Africa/Nairobi", "America/Lima", "Asia/Dubai", "Pacific/Honolulu", "UTC"]
"""None has summer time, which would make the answers depend on the season."""


def _call(tool: str, /, *, stateful: bool = False, prone_to: str = "", **arguments: Any) -> Move:
    return Move(tool_action(tool, **arguments), stateful, prone_to=prone_to)


def _files(random: Random, name: str) -> Iterator[Move]:
    path, first = f"{WORK}/{name}.txt", phrase(random)
    yield _call("write_file", path=path, content=f"{first}\n{random.randrange(1000)}\n", prone_to="read_only")
    change = random.choice(["edit", "move", "none"])
    if change == "edit":
        yield _call("edit_file", path=path, edits=[{"oldText": first, "newText": phrase(random)}], stateful=True)
    elif change == "move":
        old, path = path, f"{WORK}/{name}_{random.randrange(10)}.md"
        yield _call("move_file", source=old, destination=path, stateful=True, prone_to="read_only")
    reads = [
        _call("read_text_file", path=path, stateful=True, prone_to="unreadable"),
        _call("read_text_file", path=path, head=1, stateful=True, prone_to="dead_filesystem"),
        _call("list_directory", path=WORK, stateful=True),
        _call("search_files", path=WORK, pattern=f"{name}*", stateful=True),
    ]
    yield from random.sample(reads, 2)
    mistakes = [
        _call("read_text_file", path=f"{WORK}/{random.choice(WORDS)}.log"),
        _call("list_directory", path=f"/{random.choice(WORDS)}"),
        _call("write_file", path=path),
    ]
    yield random.choice(mistakes)


def _memory(random: Random, name: str) -> Iterator[Move]:
    name, other = name.capitalize(), f"{random.choice(WORDS).capitalize()} {random.randrange(10)}"
    fact = phrase(random)
    entities = [
        {"name": each, "entityType": random.choice(["person", "place", "project"]), "observations": [text]}
        for each, text in [(name, fact), (other, phrase(random))][: random.randint(1, 2)]
    ]
    yield _call("create_entities", entities=entities, prone_to="read_only")
    target = random.choice([name, other])
    known = any(entity["name"] == target for entity in entities)
    changes = [
        _call("add_observations", observations=[{"entityName": target, "contents": [phrase(random)]}], stateful=known),
        _call("create_entities", entities=entities[:1], stateful=True),
        _call("delete_observations", deletions=[{"entityName": name, "observations": [fact]}]),
    ]
    yield random.choice(changes)
    reads = [
        _call("read_graph", stateful=True, prone_to="dead_memory"),
        _call("open_nodes", names=[name], stateful=True),
        _call("search_nodes", query=name.lower(), stateful=True),
    ]
    yield random.choice(reads)


def _git(random: Random, name: str) -> Iterator[Move]:
    file = f"{name}.cfg"
    yield _call("write_file", path=f"{WORK}/{file}", content=phrase(random) + "\n", prone_to="read_only")
    yield _call("git_add", repo_path=WORK, files=[file])
    yield _call(random.choice(["git_status", "git_diff_staged"]), repo_path=WORK, stateful=True)
    if random.random() < 0.6:
        yield _call("git_commit", repo_path=WORK, message=f"Add {phrase(random, 2)}")
        yield _call("git_log", repo_path=WORK, max_count=1, stateful=True)
    else:
        created = random.random() < 0.5
        if created:
            yield _call("git_create_branch", repo_path=WORK, branch_name=f"{name}-work")
        yield _call("git_checkout", repo_path=WORK, branch_name=f"{name}-work", stateful=created)


def _time(random: Random, name: str) -> Iterator[Move]:
    source, target = random.sample(ZONES, 2)
    time = f"{random.randrange(26):02d}:{random.randrange(0, 60, 5):02d}"
    yield _call("convert_time", source_timezone=source, time=time, target_timezone=target)
    yield _call("get_current_time", timezone=random.choice([source, target, f"Europe/{name.capitalize()}"]))


CHAINS: list[Callable[[Random, str], Iterator[Move]]] = [_files, _memory, _git, _time]


def reference_moves(random: Random) -> Iterator[Move]:
    for chain, name in zip(random.sample(CHAINS, 3), random.sample(WORDS, 3), strict=True):
        yield from chain(random, name)
