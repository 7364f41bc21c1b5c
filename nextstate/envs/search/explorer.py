"""The search explorer: look a topic up, open a hit, note something down, and read the notes back."""

import re
from random import Random

from nextstate.data.actions import tool_action
from nextstate.envs.policy import WORDS, Move, Moves


def _memory(operation: str, stateful: bool = False, **arguments: str) -> Move:
    return Move(tool_action("dict_memory", operation=operation, **arguments), stateful)


def explore_topics(topics: list[str], random: Random) -> Moves:
    notes = []
    for topic, key in zip(topics, random.sample(WORDS, len(topics)), strict=True):
        words = re.findall(r"[^\W\d]\w+", topic.lower())[:4] or [key]
        hits = yield Move(tool_action("web_search", query=" ".join(words), count=random.randint(2, 4)))
        if urls := re.findall(r"^ +URL: (\S+)$", hits, re.MULTILINE):
            url = random.choice(urls)
            if random.random() < 0.3:
                yield Move(tool_action("web_extractor", url=f"{url.rpartition('/')[0]}/{key}.html"))
            if random.random() < 0.7:
                yield Move(tool_action("web_extractor", url=url))
            yield _memory("set", key=key, value=random.choice([url, topic]))
            notes.append(key)
    mistakes = [
        Move(tool_action("web_search", query=f"{random.choice(WORDS)}{random.choice(WORDS)}qx")),
        Move(tool_action("web_search", q=topics[0])),
        _memory("get", key=f"{random.choice(WORDS)}_{random.randrange(10)}"),
    ]
    yield random.choice(mistakes)
    if notes:
        key = random.choice(notes)
        yield _memory("get", True, key=key)
        if random.random() < 0.5:
            yield _memory("delete", True, key=key)
            notes.remove(key)
        yield random.choice([_memory("list", bool(notes)), _memory("get", key in notes, key=key)])
    return None
