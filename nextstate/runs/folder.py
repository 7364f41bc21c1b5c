"""A run folder: the recipe and data that it was started with, and which stages have started or finished."""

import os
import re
import shutil
from pathlib import Path

from nextstate.atomic import write_text
from nextstate.checksums import Damaged
from nextstate.data.prepared import MANIFEST
from nextstate.engine.saving import checkpoints
from nextstate.errors import UserError
from nextstate.progress import notice
from nextstate.runs.recipe import Recipe, load_recipe
from nextstate.settings import STAGES, StageName


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.data, self.recorded = path / "data", path / "recorded"
        self.recipe, self._fingerprint = path / "recipe.toml", path / "data.fingerprint"

    def model(self, stage: StageName) -> Path:
        return self.path / stage / "model"

    def recordings(self, recipe: Recipe) -> dict[str, Path]:
        """The trajectory file of each domain in `data.record`."""
        return {domain: self.recorded / f"{domain}.jsonl" for domain, count in recipe.data.record.items() if count}

    def finished(self, stage: StageName) -> bool:
        return self.model(stage).is_dir()

    def started(self, stage: StageName) -> bool:
        return self.finished(stage) or bool(checkpoints(self.path / stage))

    def _logged(self, stage: StageName) -> bool:
        """Whether the stage has logged a step. It may still have died before its first checkpoint."""
        return (self.path / stage / "metrics.jsonl").exists()

    def check(self, recipe: Recipe) -> Recipe:
        """Raise if `recipe` differs from the stored one in something that trained work depends on.

        Returns the recipe to go on with. Data that was split without a validation pool cannot gain one.
        """
        started = [stage for stage in STAGES if self.started(stage)]
        if not (started and self.recipe.exists()):
            return recipe
        try:
            stored = load_recipe([self.recipe])
        except UserError as error:
            raise Damaged(
                f"{self.recipe} is damaged ({error}). Restore it, or delete it to accept this recipe"
            ) from None
        if stored.data.validation is None and recipe.data.validation:
            notice(f"warning: {self.path} was started without a validation pool, so it goes on without validation")
            recipe = recipe.without_validation()
        stored, recipe = self.with_own_rubric(stored), self.with_own_rubric(recipe)
        old, new = stored.binding(started), recipe.binding(started)
        changes = [
            f"{key} was {old.get(key)!r:.200} and is now {new.get(key)!r:.200}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]
        if changes:
            raise UserError(
                f"{self.path} was started with another recipe: {'; '.join(changes[:5])}. "
                f"To resume it, give {self.recipe} as the recipe. To start anew, give another --out"
            )
        return recipe

    def adopt(self, recipe: Recipe) -> Recipe:
        """Check the recipe and store it, without the URLs of servers that last only as long as this Slurm job."""
        stored = recipe = self.check(recipe)
        passing = os.environ.get("NEXTSTATE_JOB_URLS", "").split()
        if any(url.removesuffix("/v1") in passing for url in recipe.gspo.server.urls):
            server = recipe.gspo.server.model_copy(update={"urls": []})
            stored = stored.model_copy(update={"gspo": recipe.gspo.model_copy(update={"server": server})})
        if recipe.judge.url.removesuffix("/v1") in passing:
            stored = stored.model_copy(update={"judge": recipe.judge.model_copy(update={"url": ""})})
        write_text(self.recipe, stored.to_toml())
        return recipe

    def data_fingerprint(self) -> str:
        """The fingerprint of the data that training began on, or "" if it has not begun."""
        if not (any(map(self.started, STAGES)) and self._fingerprint.exists()):
            return ""
        if not re.fullmatch(rb"[0-9a-f]{24}", stored := self._fingerprint.read_bytes()):
            raise Damaged(f"{self._fingerprint} is damaged. Delete it, if the data is still what the run began with")
        return stored.decode()

    def with_own_rubric(self, recipe: Recipe) -> Recipe:
        """The recipe with the rubric that this run began with, unless it names one. Release 0.1.0's is version 1."""
        if "rubric" in recipe.judge.model_fields_set or not (self.recipe.exists() and any(map(self.started, STAGES))):
            return recipe
        stored = load_recipe([self.recipe]).judge
        rubric = stored.rubric if "rubric" in stored.model_fields_set else 1
        return recipe.model_copy(update={"judge": recipe.judge.model_copy(update={"rubric": rubric})})

    def adopt_data(self, fingerprint: str) -> None:
        """Refuse other data once training has begun, since checkpoints hold token ids and positions in it."""
        if self.data_fingerprint() not in ("", fingerprint):
            raise UserError(
                f"the data has changed since {self.path} was started. Restore the sources, or give another --out"
            )
        write_text(self._fingerprint, fingerprint)

    def remove_leftovers(self) -> None:
        """Delete what a killed run was writing. The caller holds the folder's lock.

        Unfinished data is skipped, because the tasks of `prepare --shard` write there without that lock.
        """
        shared = () if (self.data / MANIFEST).exists() else (self.data, self.recorded)
        patterns = (f"{depth}.{kind}-*" for depth in ("", "*/", "*/*/") for kind in ("partial", "replaced"))
        for path in [path for pattern in patterns for path in self.path.glob(pattern)]:
            if not any(map(path.is_relative_to, shared)):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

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
