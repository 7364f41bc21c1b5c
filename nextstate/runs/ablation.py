"""`nextstate ablate`: a recipe and its variants, trained over seeds. What two runs have in common is done once.

OUT/VARIANT/seed-N/    a run folder. A stage that an earlier run has trained is a link to that one
OUT/ablations.json
"""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nextstate.atomic import atomic_path
from nextstate.data.prepared import MANIFEST, Prepared
from nextstate.engine.world import Ranks, join_world
from nextstate.errors import UserError
from nextstate.progress import notice
from nextstate.runs.ablation_report import compare_runs
from nextstate.runs.folder import RunFolder
from nextstate.runs.pipeline import check_recipe, open_run, train_stage
from nextstate.runs.recipe import ABLATIONS, Recipe, load_recipe, shipped_names
from nextstate.settings import STAGES

BASELINE = "baseline"


def run_study(recipes: Sequence[str], settings: Sequence[str], overlays: Sequence[str], seeds: int, out: Path) -> None:
    found = variants(recipes, settings, overlays)
    with join_world() as world:
        ablate(found, seeds, out, world)


def variants(recipes: Sequence[str], settings: Sequence[str], overlays: Sequence[str]) -> dict[str, Recipe]:
    """The baseline, and it under each overlay; without `overlays`, under every shipped one that changes it.

    An overlay comes after `settings`, or `--set gspo.steps=9` would undo `no-gspo`.
    """
    shipped = [name for name in shipped_names() if name.startswith(ABLATIONS)]
    found = {BASELINE: load_recipe(recipes, settings)}
    for given in dict.fromkeys(overlays or shipped):
        overlay = given if given in shipped or Path(given).expanduser().is_file() else ABLATIONS + given
        name, recipe = Path(overlay).name.removesuffix(".toml"), load_recipe(recipes, settings, overlay)
        if name in found or name.startswith("."):
            raise UserError(f"--ablation {given}: the name {name!r} is taken or cannot name a folder. Rename the file")
        if not (fault := _fault(found[BASELINE], recipe)):
            found[name] = recipe
        elif overlays:
            raise UserError(f"--ablation {given} {fault}; leave it out")
        else:
            notice(f"{name} is left out: it {fault}")
    if not found[BASELINE].stages:
        raise UserError("every stage has steps = 0, so there is nothing to compare")
    return found


def _fault(baseline: Recipe, recipe: Recipe) -> str:
    def effective(recipe: Recipe) -> object:
        bound = recipe.binding(recipe.stages)
        return {key: value for key, value in bound.items() if not (recipe.model.init and "model.shape" in key)}

    if not recipe.stages:
        return "leaves no stage to train"
    if (recipe.seed, recipe.eval) != (baseline.seed, baseline.eval):
        return "changes the seed or [eval], which all variants must share"
    return "changes nothing that this recipe trains" if effective(recipe) == effective(baseline) else ""


def ablate(recipes: dict[str, Recipe], seeds: int, out: Path, world: Ranks) -> None:
    """Seed by seed, so that an interrupted study has whole rounds to show for itself."""
    if (out / "recipe.toml").exists():
        raise UserError(f"--out {out} is a run folder. Give a new folder, which will hold a run for each variant")
    for recipe in recipes.values():
        check_recipe(recipe, world, recipe.stages)
    first, shared = recipes[BASELINE].seed, _Shared()
    begun = RunFolder(out / BASELINE / f"seed-{first}")
    recipes = world.once(lambda: {name: begun.with_own_rubric(recipe) for name, recipe in recipes.items()})
    runs: dict[str, list[Path]] = {name: [] for name in recipes}
    for seed in range(first, first + seeds):
        for name, recipe in recipes.items():
            runs[name].append(out / name / f"seed-{seed}")
            if world.first:
                notice(f"\n{name}, seed {seed} (run {sum(map(len, runs.values()))} of {seeds * len(recipes)})")
            _train(recipe.model_copy(update={"seed": seed}), runs[name][-1], shared, world)
    world.once(partial(compare_runs, recipes, runs, out))


def _train(recipe: Recipe, path: Path, shared: "_Shared", world: Ranks) -> None:
    world.once(partial(shared.lend_data, recipe, RunFolder(path)))
    with open_run(recipe, path, world, STAGES) as run:
        Prepared(run.data).pool("test")  # if it is empty, say so before training
        world.once(partial(shared.link_stages, recipe, run))
        for stage in STAGES:
            train_stage(recipe, stage, run, world)


class _Shared:
    """The first rank's record of the runs so far."""

    def __init__(self) -> None:
        self._data: dict[object, Path] = {}
        self._contents: dict[object, str] = {}
        self._stages: dict[object, Path] = {}

    def lend_data(self, recipe: Recipe, run: RunFolder) -> None:
        """Start from the likest prepared folder. Preparing then redoes only what differs, and never writes in place."""
        likeness = [(recipe.data.model_dump_json(), recipe.seed), recipe.data.model_dump_json(), None]
        likest = next((self._data[key] for key in likeness if key in self._data), None)
        if likest and (recorded := RunFolder(likest.parent).recorded).is_dir() and not run.recorded.exists():
            with atomic_path(run.recorded) as scratch:
                shutil.copytree(recorded, scratch, copy_function=_link_or_copy)
        if likest and not run.data.exists():
            with atomic_path(run.data) as scratch:
                shutil.copytree(likest, scratch, copy_function=_link_or_copy)
                if likeness[0] not in self._data:
                    (scratch / MANIFEST).unlink()  # it is unfinished, not changed
        for key in likeness:
            self._data.setdefault(key, run.data)

    def link_stages(self, recipe: Recipe, run: RunFolder) -> None:
        data = Prepared(run.data).fingerprint
        if self._contents.setdefault((recipe.data.model_dump_json(), recipe.seed, recipe.model.init), data) != data:
            raise UserError(
                f"the sources have changed since the runs before {run.path}. Restore them, or give another --out"
            )
        for stage in recipe.stages:
            own = run.path / stage
            trained = self._stages.setdefault((data, stage, recipe.fingerprint(stage)), own)
            if trained != own and not os.path.lexists(own):
                own.symlink_to(os.path.relpath(trained, run.path), target_is_directory=True)
                notice(f"{stage}: the same as {trained}")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, target)
