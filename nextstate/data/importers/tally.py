"""Counts of what an import read, kept and dropped, by reason."""

from collections import Counter

from pydantic import BaseModel, Field
from rich.table import Table

from nextstate.progress import console, notice, printable

MAX_LISTED = 1000
MAX_SHOWN = 20
MAX_KINDS = 200


class Tally(BaseModel):
    """Workers fill one each and `add` merges them. It pickles, and round-trips through JSON."""

    episodes: dict[str, Counter[str]] = {}
    """Format, then domain, to the number kept."""
    turns: dict[str, Counter[str]] = {}
    dropped: Counter[str] = Field(default_factory=Counter)
    """Reason to count. Each reason names its unit."""
    ignored: Counter[str] = Field(default_factory=Counter)
    """Records, messages and parts that hold no call and no result, by kind."""
    redacted: Counter[str] = Field(default_factory=Counter)
    inferred: Counter[str] = Field(default_factory=Counter)
    """Episodes by the domain that was chosen for them."""
    records: int = 0
    bad_count: int = 0
    bad: list[str] = []
    passed_over_count: int = 0
    passed_over: list[str] = []

    def keep(self, format: str, domain: str, turns: int) -> None:
        if format not in self.episodes:
            self.episodes[format], self.turns[format] = Counter(), Counter()
        self.episodes[format][domain] += 1
        self.turns[format][domain] += turns

    def ignore(self, kind: str, unit: str) -> None:
        """Count something that is no turn, under the kind that the log gives it."""
        self._count(self.ignored, f"`{kind[:60]}` {unit}", f"other {unit}")

    def drop_unknown(self, kind: str, unit: str) -> None:
        """Count something that could not be interpreted, and so may have held turns."""
        self._count(self.dropped, f"{unit} of the unknown kind `{kind[:60]}`", f"{unit} of other unknown kinds")

    @staticmethod
    def _count(counts: Counter[str], reason: str, overflow: str) -> None:
        if reason not in counts:
            reason = printable(reason) if len(counts) < MAX_KINDS else overflow
        counts[reason] += 1

    def skip(self, message: str) -> None:
        self.bad_count += 1
        if len(self.bad) < MAX_LISTED:
            self.bad.append(message)

    def pass_over(self, message: str) -> None:
        self.passed_over_count += 1
        if len(self.passed_over) < MAX_LISTED:
            self.passed_over.append(message)

    def add(self, other: "Tally") -> None:
        for mine, theirs in ((self.episodes, other.episodes), (self.turns, other.turns)):
            for format, counts in theirs.items():
                mine.setdefault(format, Counter()).update(counts)
        self.dropped.update(other.dropped)
        self.ignored.update(other.ignored)
        self.redacted.update(other.redacted)
        self.inferred.update(other.inferred)
        self.records += other.records
        self.bad_count += other.bad_count
        self.bad += other.bad[: MAX_LISTED - len(self.bad)]
        self.passed_over_count += other.passed_over_count
        self.passed_over += other.passed_over[: MAX_LISTED - len(self.passed_over)]

    @property
    def total_episodes(self) -> int:
        return sum(counts.total() for counts in self.episodes.values())

    @property
    def total_turns(self) -> int:
        return sum(counts.total() for counts in self.turns.values())

    def show(self) -> None:
        """Print the closing table, the inferred domains, and everything that was left out."""
        table = Table("", "what", box=None, pad_edge=False)
        table.add_column("count", justify="right")
        table.add_column("turns", justify="right")
        table.add_row("read", "records", f"{self.records:,}")
        for format, counts in sorted(self.episodes.items()):
            for domain, count in sorted(counts.items()):
                what = printable(f"episodes: {format}, {domain}")
                table.add_row("kept", what, f"{count:,}", f"{self.turns[format][domain]:,}")
        for verb, counts in (("dropped", self.dropped), ("no turn", self.ignored), ("replaced", self.redacted)):
            for what, count in sorted(counts.items()):
                table.add_row(verb, what, f"{count:,}")
        if self.bad_count:
            table.add_row("skipped", "bad records", f"{self.bad_count:,}")
        console.print(table)
        if self.inferred:
            chosen = ", ".join(f"{domain} ({count:,})" for domain, count in sorted(self.inferred.items()))
            notice(f"Domains inferred, with their episodes: {chosen}. `nextstate import --domain` sets another.")
        _list("Passed over", self.passed_over[:MAX_SHOWN], self.passed_over_count)
        _list("Skipped", self.bad, self.bad_count)


def _list(verb: str, messages: list[str], count: int) -> None:
    for message in messages:
        notice(f"{verb} {message}")
    if count > len(messages):
        notice(f"{verb} {count - len(messages):,} more.")
