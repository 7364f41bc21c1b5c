"""`nextstate world`: make a fictional world, or score the answers that an agent found in one."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nextstate.cli.options import Writer, WriterModel, open_writer
from nextstate.errors import UserError
from nextstate.progress import notice

if TYPE_CHECKING:
    from nextstate.synthesis.worlds.world import World


def world(
    file: Annotated[Path, typer.Argument(help="The world's SQLite file.", dir_okay=False)],
    seed: Annotated[int, typer.Option(min=0, help="Different seeds give different worlds.")] = 0,
    rows: Annotated[int, typer.Option(min=21, max=20_000, help="In all tables together.")] = 400,
    questions: Annotated[int, typer.Option(min=1, max=20_000)] = 100,
    writer: Writer = "",
    writer_model: WriterModel = "",
    topic: Annotated[str, typer.Option(help="Have the writer design the tables too, on this subject.")] = "",
    score: Annotated[
        Path | None,
        typer.Option(metavar="EPISODES", help="Make nothing: print the F1 of episodes from `record --world FILE`."),
    ] = None,
) -> None:
    """Make a database of invented facts, with questions for a search agent; or score its answers."""
    from nextstate.synthesis.worlds.world import World, make_world

    if score:
        print(json.dumps(_scores(World(file), score), indent=2))
        return
    if file.exists():
        raise UserError(f"{file} exists, and episodes may have been recorded in it. Remove it, or name another file")
    if topic and not writer:
        raise UserError("--topic needs an LLM: pass --writer URL and --writer-model NAME")
    with open_writer(writer, writer_model) as endpoint:
        made = make_world(file, seed, rows, questions, endpoint, topic)
    short = "" if len(made.questions) == questions else f" (there are too few rows for {questions:,})"
    notice(f"{file}: {rows:,} rows on {made.topic!r}, and {len(made.questions):,} questions{short}")


def _scores(world: "World", path: Path) -> dict[str, Any]:
    from nextstate.data.trajectory import read_trajectories
    from nextstate.scoring.intervals import estimate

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
