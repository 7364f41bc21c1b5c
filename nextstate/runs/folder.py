"""A run folder: who may write to it, the recipe that it was started with, and how far it has come."""

from pathlib import Path

from nextstate.atomic import write_text
from nextstate.engine.saving import checkpoints
from nextstate.errors import UserError
from nextstate.runs.recipe import Recipe, load_recipe
from nextstate.settings import STAGES, StageName


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.data, self.recorded = path / "data", path / "recorded"

    def model(self, stage: StageName) -> Path:
        return self.path / stage / "model"

    def finished(self, stage: StageName) -> bool:
        return self.model(stage).is_dir()

    def started(self, stage: StageName) -> bool:
        return self.finished(stage) or bool(checkpoints(self.path / stage))

    def _logged(self, stage: StageName) -> bool:
        """It may have died before its first checkpoint."""
        return (self.path / stage / "metrics.jsonl").exists()

    def adopt(self, recipe: Recipe) -> None:
        """Store the recipe, unless it differs from the stored one in something that trained work depends on."""
        file = self.path / "recipe.toml"
        started = [stage for stage in STAGES if self.started(stage)]
        if started and file.exists():
            old, new = load_recipe([file]).binding(started), recipe.binding(started)
            changes = [
                f"{key} was {old.get(key)!r:.200} and is now {new.get(key)!r:.200}"
                for key in old | new
                if old.get(key) != new.get(key)
            ]
            if changes:
                raise UserError(
                    f"{self.path} was started with another recipe: {'; '.join(changes[:5])}. "
                    f"To resume it, give {file} as the recipe. To start anew, give another --out"
                )
        write_text(file, recipe.to_toml())

    def adopt_data(self, fingerprint: str) -> None:
        """Positions in the data and token ids mean nothing once the prepared data has changed."""
        file = self.path / "data.fingerprint"
        if any(map(self.started, STAGES)) and file.exists() and file.read_text() != fingerprint:
            raise UserError(
                f"the data has changed since {self.path} was started. Restore the sources, or give another --out"
            )
        write_text(file, fingerprint)

    def predecessor(self, stage: StageName) -> StageName | None:
        """The stage whose model this one starts from."""
        place = STAGES.index(stage)
        if not self.started(stage) and (later := [each for each in STAGES[place + 1 :] if self.started(each)]):
            raise UserError(f"{self.path} already has {later[0]}, trained without {stage}; give another --out")
        earlier = [each for each in STAGES[:place] if self.started(each) or self._logged(each)]
        if earlier and not self.finished(earlier[-1]):
            raise UserError(
                f"{earlier[-1]} has not finished in {self.path}; finish it, or delete its folder, before {stage}"
            )
        return earlier[-1] if earlier else None
