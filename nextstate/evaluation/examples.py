"""The example predictions of a report: sample them, mark where they differ from the truth, and print them."""

import random
import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import chain, takewhile, zip_longest

from rich import box
from rich.text import Text

from nextstate.data.actions import kind_of, plain
from nextstate.evaluation.results import TurnResult
from nextstate.evaluation.summary import Figures, grouped
from nextstate.printing import literal, print_table, titled_table

_MISSES = 8
_HISTORY_SHOWN = 12
_ACTION_CHARACTERS, _OUTPUT_CHARACTERS = 1600, 400
Marked = list[tuple[str, bool]]
"""Pieces of a text, each with whether it differs from the other text."""

SHOWN_CHARACTERS = 2500
_CONTEXT = 400
_TOKEN = re.compile(r"\w+|.", re.DOTALL)


def draw(results: Sequence[TurnResult], count: int) -> list[Figures]:
    """Take a random turn of each domain and tag in rotation, stateful ones first, without repeating a command."""
    shuffled = random.Random(0).sample(results, len(results))
    groups = grouped(shuffled, lambda result: [(result.domain, min(result.tags, default=""))])
    order = sorted(groups, key=lambda name: (name[1] != "stateful", name[1] == "silent", name[1]))
    # Stateful turns are the ones that show whether a model follows the episode, so they get two places a round.
    columns = [rows for name in order for rows in _columns(groups[name], 2 if name[1] == "stateful" else 1)]
    taken = [result for result in chain(*zip_longest(*columns)) if result is not None]
    return [_example(result) for result in taken[:count]]


def misses(results: Sequence[TurnResult]) -> list[Figures]:
    return draw([result for result in results if not result.passed], _MISSES)


def _columns(results: list[TurnResult], count: int) -> list[list[TurnResult]]:
    firsts: dict[str, TurnResult] = {}
    for result in results:
        firsts.setdefault(kind_of(result.turn.action), result)
    chosen = set(map(id, firsts.values()))
    varied = [*firsts.values(), *(result for result in results if id(result) not in chosen)]
    return [varied[start::count] for start in range(count)]


def _example(result: TurnResult) -> Figures:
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


def mark(truth: str, prediction: str) -> tuple[Marked, Marked]:
    """Long texts are cut to a window that opens shortly before their first difference."""
    start = 0
    if max(len(truth), len(prediction)) > SHOWN_CHARACTERS and truth != prediction:
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(truth, prediction, strict=False)))
        start = max(0, same - _CONTEXT)
    end = start + SHOWN_CHARACTERS
    real, guess = _TOKEN.findall(truth[start:end]), _TOKEN.findall(prediction[start:end])
    left: Marked = []
    right: Marked = []
    for operation, real_start, real_end, guess_start, guess_end in SequenceMatcher(None, real, guess).get_opcodes():
        left.append(("".join(real[real_start:real_end]), operation != "equal"))
        right.append(("".join(guess[guess_start:guess_end]), operation != "equal"))
    for pieces, text in ((left, truth), (right, prediction)):
        if start:
            pieces.insert(0, (f"[{start:,} equal characters] …", False))
        if len(text) > end:
            pieces.append((f"… [{len(text) - end:,} more characters]", False))
    return [piece for piece in left if piece[0]], [piece for piece in right if piece[0]]


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + " …"
