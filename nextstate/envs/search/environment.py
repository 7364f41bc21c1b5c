"""The search domain: search, page extraction and memory tools over a folder of documents, not over the web."""

from pathlib import Path
from random import Random
from typing import Any

from pydantic import DirectoryPath

from nextstate.data.actions import TOOL_ACTION_SPACE
from nextstate.envs.calls import tool_schemas
from nextstate.envs.environment import Opening
from nextstate.envs.policy import Moves
from nextstate.envs.real import EnvironmentOptions, RealEnvironment
from nextstate.envs.search.explorer import explore_topics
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
        # Here and not in `reset`: the first indexing shows its progress, and counts against no episode's time.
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
        """The index holds no process, and its files stay in the cache."""
