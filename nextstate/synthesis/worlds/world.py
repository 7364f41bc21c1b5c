"""A fictional world. Its facts are invented, so an agent cannot recall them and scores only by searching."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from nextstate.data.actions import TOOL_ACTION_SPACE, tool_action
from nextstate.data.trajectory import Trajectory
from nextstate.envs.calls import tool_schemas
from nextstate.envs.search.tools import TOOLS
from nextstate.errors import UserError
from nextstate.hashing import hex_digest
from nextstate.simulator.control import Control
from nextstate.simulator.episode import Episode
from nextstate.simulator.simulator import Simulator
from nextstate.synthesis.worlds import invention
from nextstate.synthesis.worlds.database import new_database, open_database, read_entries, shipped_designs
from nextstate.synthesis.worlds.questions import F1, WorldQuestion, add_questions, mark, read_questions
from nextstate.synthesis.worlds.web import ByRule, Web

if TYPE_CHECKING:
    from nextstate.endpoint.client import Endpoint


class World:
    def __init__(self, path: str | Path):
        """Open a file that `nextstate world` wrote."""
        with open_database(Path(path)) as database:
            design, entries = read_entries(database)
            self.questions = read_questions(database)
            self.id = hex_digest(list(database.iterdump()), 8)
        self.topic, self.web = design.topic, Web(entries)
        self._names = {entry.url: entry.name for entry in entries}
        self._start = Trajectory(
            id=self.id,
            domain="search",
            simulated=True,
            action_space=TOOL_ACTION_SPACE,
            initial_state=f"The index holds {len(entries)} pages of {design.topic}. The memory is empty.",
            tools=tool_schemas(TOOLS),
            turns=[],
        )

    def episode(
        self, simulator: Simulator | None = None, *, controls: Sequence[str | Control] = (), **options: Any
    ) -> Episode:
        """Start a search episode. `simulator` writes the observations, with these options; without one, a rule does."""
        if simulator:
            return simulator.episode_like(self._start, controls=[self.web.ground, *controls], **options)
        if controls or options.get("instruction"):
            raise UserError("controls and instructions need a model to obey them")
        return Simulator(ByRule(self.web)).episode_like(self._start, **options)

    def score(self, question: WorldQuestion, answer: str) -> F1:
        """The `item` and `row` F1 of the Markdown table in `answer`."""
        return mark(question, answer)

    def starts(self) -> list[Trajectory]:
        """Return a start for each question. Its plan opens the pages that are needed, but gives no answer."""
        starts = []
        for question in self.questions:
            plan = [
                tool_action("web_search", query=self._names[url]) for url in question.pages[:1] if url in self._names
            ]
            plan += [tool_action("web_extractor", url=url) for url in question.pages]
            meta = {"world": self.id, "question": question.id, "plan": plan}
            starts.append(self._start.model_copy(update={"task": question.text, "meta": meta}))
        return starts


def make_world(
    path: Path, seed: int, rows: int, questions: int, writer: "Endpoint | None" = None, topic: str = ""
) -> World:
    random = Random(seed)
    design = shipped_designs()[seed % len(shipped_designs())]
    if writer:
        design = invention.written_design(writer, topic, random) if topic else design
        tables = invention.written_rows(writer, design, rows, random)
    else:
        tables = invention.seeded_rows(design, rows, random)
    with new_database(path, design, tables, random) as database:
        add_questions(database, questions, random)
    return World(path)
