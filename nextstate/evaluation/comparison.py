"""A paired comparison with an earlier evaluation of another model, read from its output folder."""

import json
from collections.abc import Sequence
from pathlib import Path

from nextstate.errors import UserError
from nextstate.evaluation.results import Result, key_of
from nextstate.evaluation.summary import Figures, grouped, paired
from nextstate.inference.world_model import Query

_MEASURES = ("score", "exact")


class Earlier:
    def __init__(self, folder: Path, queries: Sequence[Query], judge: str):
        """Refuses at once, before any prediction is paid for, if the two would not compare."""
        try:
            scores = json.loads((folder / "scores.json").read_bytes())
            self._model, their_judge = scores["model"], scores["judge"]
            with (folder / "predictions.jsonl").open("rb") as lines:
                outcomes = (row.get("nextstate", row) for row in map(json.loads, lines))
                self._rows = {row["key"]: {name: float(row[name]) for name in _MEASURES} for row in outcomes}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"--against {folder}: name the --out folder of a finished `nextstate eval`") from None
        if their_judge != judge:
            raise UserError(f"{folder} was judged by {their_judge}, not {judge}. Use the same judge for both")
        if missing := sum(key_of(query) not in self._rows for query in queries):
            raise UserError(
                f"{folder} lacks {missing:,} of these {len(queries):,} turns. Use the same DATA, --limit and --seed"
            )

    def compare(self, results: Sequence[Result]) -> Figures:
        domains = grouped(results, lambda result: [result.domain])
        by_domain = {name: self._paired(rows) for name, rows in domains.items()}
        return {"against": self._model, **self._paired(results), "domains": by_domain}

    def _paired(self, results: Sequence[Result]) -> Figures:
        rows = [self._rows[key_of(result.query)] for result in results]
        return paired(results, {name: [row[name] for row in rows] for name in _MEASURES}, by_domain=True)
