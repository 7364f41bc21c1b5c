"""The search domain: search, page extraction and memory tools over a folder of documents, not over the web."""

import re
from pathlib import Path
from random import Random
from typing import Any

from pydantic import DirectoryPath

from nextstate.data.actions import TOOL_ACTION_SPACE, tool_action
from nextstate.envs.calls import tool_schemas
from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move, Moves
from nextstate.envs.real import EnvironmentOptions, RealEnvironment
from nextstate.envs.search.tools import TOOLS, SearchTools
from nextstate.errors import UserError, import_extra

PYTHON_DOCS = Path("/usr/share/doc/python3/html")


class SearchOptions(EnvironmentOptions):
    documents: DirectoryPath | None = None
    """A folder of HTML, Markdown and text files. Default: Python's documentation."""


class Search(RealEnvironment):
    domain = "search"
    Options = SearchOptions
    options: SearchOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not self.options.documents and not PYTHON_DOCS.is_dir():
            raise UserError(
                "Python's documentation is not installed. Pass --set documents=FOLDER, "
                "or on Debian or Ubuntu run: sudo apt-get install python3-doc"
            )
        folder = (self.options.documents or PYTHON_DOCS).resolve()
        # Index here rather than in `reset`, so that the first indexing shows progress and cannot time an episode out.
        self._index = import_extra("nextstate.envs.search.index", "search").Index(folder)
        self._subject = folder.name if self.options.documents else "Python's documentation"
        self._tools = SearchTools(self._index)

    def reset(self, seed: int = 0) -> Opening:
        self._tools = SearchTools(self._index)
        state = f"The index holds {self._index.pages} pages of {self._subject}. The memory is empty."
        versions = {"tantivy": self._index.version, "documents": self._index.digest}
        return Opening(state, TOOL_ACTION_SPACE, tools=tool_schemas(TOOLS), meta={"versions": versions})

    def step(self, action: str) -> str:
        observation = self._tools.step(action)
        self.failed = self._tools.failed
        return observation

    def explore(self, opening: Opening, random: Random) -> Moves:
        return explore_topics([self._index.random_title(random) for _ in range(random.randint(2, 3))], random)

    def close(self) -> None:
        """Nothing to release: the index has no process, and its files stay in the cache."""


def _memory(operation: str, stateful: bool = False, **arguments: str) -> Move:
    return Move(tool_action("dict_memory", operation=operation, **arguments), stateful)


def explore_topics(topics: list[str], random: Random) -> Moves:
    """For each topic, search, open a hit and store a note. Then make a mistake, and read the notes back."""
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
