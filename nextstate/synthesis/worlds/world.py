"""A fictional world. Its facts are invented, so an agent cannot recall them and scores only by searching."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from nextstate.data.actions import TOOL_ACTION_SPACE, tool_action
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.envs.calls import tool_schemas
from nextstate.envs.search.tools import TOOLS
from nextstate.errors import UserError
from nextstate.hashing import hex_digest
from nextstate.progress import notice
from nextstate.scoring.intervals import estimate
from nextstate.simulator.control import Control
from nextstate.simulator.episode import Episode
from nextstate.simulator.simulator import Simulator
from nextstate.synthesis.worlds import invention
from nextstate.synthesis.worlds.database import new_database, open_database, read_entries, shipped_designs
from nextstate.synthesis.worlds.questions import F1, WorldQuestion, add_questions, mark, read_questions
from nextstate.synthesis.worlds.web import ByRule, Web
from nextstate.synthesis.writer import open_writer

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


def create_world(file: Path, seed: int, rows: int, questions: int, writer: str, writer_model: str, topic: str) -> None:
    """`nextstate world`: make a world in a new file, with the LLM at the URL `writer` if there is one."""
    if file.exists():
        raise UserError(f"{file} exists, and episodes may have been recorded in it. Remove it, or name another file")
    if topic and not writer:
        raise UserError("--topic needs an LLM: pass --writer URL and --writer-model NAME")
    with open_writer(writer, writer_model) as endpoint:
        made = make_world(file, seed, rows, questions, endpoint, topic)
    short = "" if len(made.questions) == questions else f" (there are too few rows for {questions:,})"
    notice(f"{file}: {rows:,} rows on {made.topic!r}, and {len(made.questions):,} questions{short}")


def score_episodes(world: World, path: Path) -> dict[str, Any]:
    questions = {question.id: question for question in world.questions}
    marks, asked, pages, unanswered, others = [], [], [], 0, 0
    for episode in read_trajectories(path):
        if episode.meta.get("world") != world.id or episode.meta.get("question") not in questions:
            others += 1
            continue
        f1 = world.score(questions[episode.meta["question"]], str(episode.meta.get("answer", "")))
        marks.append([f1.item, f1.row])
        asked.append(episode.meta["question"])
        unanswered += "answer" not in episode.meta
        pages += [faithful for faithful in map(world.web.is_faithful, episode.turns) if faithful is not None]
    if not marks:
        raise UserError(f"{path} has no episode of this world as it is now. Record some with `record search --world`")
    (item, item_interval), (row, row_interval) = estimate(marks, asked)
    return {
        "version": 1,
        "item_f1": item,
        "row_f1": row,
        "intervals": {"item_f1": item_interval, "row_f1": row_interval},
        "episodes": len(marks),
        "unanswered": unanswered,
        "questions_without_an_episode": len(questions.keys() - set(asked)),
        "episodes_of_other_worlds": others,
        "faithful_pages": sum(pages) / len(pages) if pages else None,
    }
