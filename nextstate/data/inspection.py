"""What `nextstate inspect` shows: a corpus's domains, lengths and loss-mask categories, and one episode in colour."""

from array import array
from collections import Counter, defaultdict
from itertools import groupby
from operator import itemgetter

import numpy as np
from rich.table import Table
from rich.text import Text

from nextstate.data.filters import clean
from nextstate.data.loss_mask import KEPT, Statistics, content, loss_mask, statistics
from nextstate.data.messages import Messages
from nextstate.data.prepared import Prepared
from nextstate.data.trajectory import Trajectory
from nextstate.progress import printable

_STYLES = {True: "green", False: "dim"}
_SEED = 0


def _table(label: str, *columns: str) -> Table:
    table = Table(label, box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right")
    return table


class Survey:
    """Statistics of a corpus, gathered one trajectory at a time."""

    def __init__(self) -> None:
        self.turns: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self.characters: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self.dropped_trajectories, self.dropped_turns = Counter[str](), Counter[str]()
        self.categories, self.targets = Counter[str](), Counter[str]()
        self.sums = {category: np.zeros(len(Statistics._fields)) for category in KEPT}

    def add(self, trajectory: Trajectory) -> str | None:
        """Count a trajectory, and filter it in place. Returns why `prepare` would drop it, if it would."""
        texts = [text for turn in trajectory.turns for text in (turn.state, turn.action, turn.observation)]
        self.turns[trajectory.domain].append(len(trajectory.turns))
        self.characters[trajectory.domain].append(len(trajectory.initial_state) + sum(map(len, texts)))
        if reason := clean(trajectory, self.dropped_turns):
            self.dropped_trajectories[reason] += 1
            self.dropped_turns[reason] += len(trajectory.turns)
            return reason
        for turn, (category, target) in zip(trajectory.turns, loss_mask(trajectory, _SEED), strict=True):
            self.categories[category] += 1
            self.targets[category] += target
            self.sums[category] += statistics(*content(turn)[:2])
        return None

    def tables(self) -> list[Table]:
        spread = "median / 95% / most"
        lengths = _table("domain", "trajectories", "turns", f"turns each\n{spread}", f"characters each\n{spread}")
        for domain, turns in sorted(self.turns.items()):
            spreads = (np.percentile(values, [50, 95, 100]) for values in (turns, self.characters[domain]))
            cells = (" / ".join(f"{value:,.0f}" for value in values) for values in spreads)
            lengths.add_row(printable(domain), f"{len(turns):,}", f"{sum(turns):,}", *cells)
        dropped = _table("the filters drop", "trajectories", "turns")
        for reason, count in sorted(self.dropped_turns.items()):
            dropped.add_row(reason, f"{self.dropped_trajectories[reason]:,}", f"{count:,}")
        mask = _table("loss mask", "turns", "share", "targets", *Statistics._fields)
        for category in KEPT:
            if count := self.categories[category]:
                means = (f"{value / count:,.2f}" for value in self.sums[category])
                share = f"{count / self.categories.total():.1%}"
                mask.add_row(category, f"{count:,}", share, f"{self.targets[category]:,}", *means)
        return [table for table in (lengths, dropped, mask) if table.rows]


def episode_text(trajectory: Trajectory) -> Text:
    """Render the messages that a model gets, with the loss mask both in colour and in the labels."""
    messages, text = Messages(), Text()

    def add(label: str, body: str, style: str = "") -> None:
        text.append(f"── {label}\n", "bold").append(printable(body) + "\n", style)

    add("system", messages.system(trajectory), _STYLES[False])
    for turn, (category, target) in zip(trajectory.turns, loss_mask(trajectory, _SEED), strict=True):
        add("user", messages.user(turn))
        add(f"assistant: {category}, {'a target' if target else 'masked'}", messages.assistant(turn), _STYLES[target])
    return text


def document_text(prepared: Prepared, index: int) -> Text:
    """A CPT document, decoded from the very tokens and mask that training reads."""
    from nextstate.data.tokenizer import load_tokenizer

    decoder, text = load_tokenizer(prepared.tokenizer_path).backend_tokenizer, Text()
    tokens, supervised = prepared.documents(_SEED)[index]
    for target, run in groupby(zip(supervised.tolist(), tokens.tolist(), strict=True), itemgetter(0)):
        piece = printable(decoder.decode([token for _, token in run], skip_special_tokens=False))
        text.append(f"⟦{piece}⟧" if target else piece, _STYLES[target])
    return text
