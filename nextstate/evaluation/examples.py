"""Which predictions a report shows. They are drawn at random, never picked for being right."""

import random
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest

from rich import box
from rich.text import Text

from nextstate.data.actions import kind_of, plain
from nextstate.evaluation.differences import Marked, mark, shorten
from nextstate.evaluation.results import Result
from nextstate.evaluation.summary import Figures, grouped
from nextstate.printing import literal, print_table, titled_table

_MISSES = 8
_HISTORY_SHOWN = 12
_ACTION_CHARACTERS, _OUTPUT_CHARACTERS = 1600, 400


def draw(results: Sequence[Result], count: int) -> list[Figures]:
    """One of each domain and tag in turn, stateful turns first, and no command twice while others are left."""
    shuffled = random.Random(0).sample(results, len(results))
    groups = grouped(shuffled, lambda result: [(result.domain, min(result.turn.tags, default=""))])
    order = sorted(groups, key=lambda name: (name[1] != "stateful", name[1] == "silent", name[1]))
    # Stateful turns are the ones that show whether a model follows the episode, so they get two places a round.
    columns = [rows for name in order for rows in _columns(groups[name], 2 if name[1] == "stateful" else 1)]
    taken = [result for result in chain(*zip_longest(*columns)) if result is not None]
    return [_example(result) for result in taken[:count]]


def misses(results: Sequence[Result]) -> list[Figures]:
    return draw([result for result in results if not result.passed], _MISSES)


def _columns(results: list[Result], count: int) -> list[list[Result]]:
    firsts: dict[str, Result] = {}
    for result in results:
        firsts.setdefault(kind_of(result.turn.action), result)
    chosen = set(map(id, firsts.values()))
    varied = [*firsts.values(), *(result for result in results if id(result) not in chosen)]
    return [varied[start::count] for start in range(count)]


def _example(result: Result) -> Figures:
    earlier = result.query.trajectory.turns[: result.query.turn][-_HISTORY_SHOWN:]
    history = [
        {
            "action": shorten(turn.action, _ACTION_CHARACTERS),
            "observation": shorten(turn.observation, _OUTPUT_CHARACTERS),
        }
        for turn in earlier
    ]
    return result.row() | {"history": history}


_EXAMPLE_CHARACTERS = 300
_RELATED_SHOWN = 3


def show_examples(title: str, examples: Iterable[Figures]) -> None:
    shown = titled_table(title, show_lines=True, box=box.HORIZONTALS)
    for column in ("action, after related ones", "truth", "prediction"):
        shown.add_column(column, overflow="fold", max_width=44)
    shown.add_column()
    for example in examples:
        prediction = example["prediction"]
        real, guess = mark(_cut(example["truth"]), _cut(prediction or ""))
        predicted = literal("no tagged observation", "italic red") if prediction is None else _marked(guess, "bold red")
        verdict = literal("exact", "green") if example["exact"] else literal("differs", "red")
        shown.add_row(_action(example), _marked(real, "bold green"), predicted, verdict)
    print_table(shown)


def _action(example: Figures) -> Text:
    """The action, below the last earlier ones that share an argument with it and so explain its outcome."""
    action = plain(example["action"])
    arguments = {word for word in action.split()[1:] if len(word) > 3 and '"' not in word}
    earlier = [plain(turn["action"]) for turn in example["history"]]
    related = [literal(_cut(text) + "\n", "dim") for text in earlier if arguments.intersection(text.split())]
    return Text().join([*related[-_RELATED_SHOWN:], literal(_cut(action), "bold")])


def _cut(text: str) -> str:
    return shorten(text, _EXAMPLE_CHARACTERS)


def _marked(pieces: Marked, style: str) -> Text:
    return Text().join(literal(piece, style if differs else "") for piece, differs in pieces)
