"""Recipes: TOML files that overlay each other, checked as a whole. Loading one needs no torch."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import NonNegativeInt, ValidationError

from nextstate.data.settings import DataSettings
from nextstate.engine.settings import LoggingSettings, ParallelSettings
from nextstate.errors import UserError, describe_invalid
from nextstate.evaluation.settings import EvalSettings
from nextstate.hashing import hex_digest
from nextstate.model.config import ModelSettings
from nextstate.scoring.settings import JudgeSettings
from nextstate.settings import STAGES, Settings, StageName
from nextstate.stages.settings import CptSettings, GspoSettings, PlanSettings, SftSettings

# A wheel carries the checkout's configs/ inside the package.
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ABLATIONS = "ablations/"
_FREE = re.compile(r"^(cpt|sft|gspo)\.(checkpoint_every$|server\.|teacher\.(url|concurrency|timeout)$)")
_LISTS = ("data.sources", "data.benchmarks", "gspo.domains", "gspo.server.urls")


class Recipe(Settings):
    version: Literal[1] = 1
    """Of the recipe format, and of the run folder that holds it."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of the data and every sample."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    parallel: ParallelSettings = ParallelSettings()
    cpt: CptSettings = CptSettings()
    sft: SftSettings = SftSettings()
    gspo: GspoSettings = GspoSettings()
    judge: JudgeSettings = JudgeSettings()
    eval: EvalSettings = EvalSettings()
    logging: LoggingSettings = LoggingSettings()
    plan: PlanSettings = PlanSettings()

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        return dict(_flatten(self.model_dump(mode="json")))

    def binding(self, stages: Iterable[StageName]) -> dict[str, Any]:
        """The values that the results of these stages rest on. The others may change when a run resumes."""
        sections = {"seed", "data", "model", *stages}
        flat = {key: value for key, value in self.flat().items() if key.split(".")[0] in sections}
        bound = {key: value for key, value in flat.items() if not _FREE.search(key)}
        return bound | ({"judge.model": self.judge.model} if "gspo" in sections else {})

    def fingerprint(self, stage: StageName) -> str:
        """Equal for two recipes that, given the same data, train the same model up to and including `stage`."""
        stages = STAGES[: STAGES.index(stage) + 1]
        selector = self.judge.model if "sft" in stages and self.sft.teacher.model else ""
        return hex_digest([self.binding(stages), selector], 16)


def shipped_names() -> list[str]:
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.toml"))


def load_recipe(names: Sequence[str | Path], settings: Sequence[str] = (), last: str | None = None) -> Recipe:
    """Each of `names`, shipped or a path, overlays those before it. Then come `settings` (`key=value`) and `last`."""
    merged: dict[str, Any] = {}
    named = (layer for name in names for layer in _layers(str(name), Path()))
    for layer in [*named, *map(_setting, settings), *(_layers(last, Path()) if last else ())]:
        merged = _overlay(merged, layer)
    try:
        return Recipe.model_validate(merged)
    except ValidationError as error:
        raise UserError(
            f"recipe {' '.join(map(str, filter(None, [*names, last])))}: {describe_invalid(error)}"
        ) from None


def _layers(name: str, beside: Path, chain: tuple[Path, ...] = ()) -> Iterator[dict[str, Any]]:
    """A file's own values, after those of the recipes that it `extends`."""
    path = SHIPPED / f"{name}.toml" if name in shipped_names() else beside / Path(name).expanduser()
    if not path.is_file():
        alike = [each for each in shipped_names() if ("/" in each) == name.startswith(ABLATIONS)]
        raise UserError(f"{name} is neither a file nor a shipped recipe ({', '.join(alike)})")
    if path.resolve() in chain:
        raise UserError(f"{path} extends itself")
    try:
        layer = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not UTF-8 TOML: {error}") from None
    bases = layer.pop("extends", [])
    for base in bases if isinstance(bases, list) else [bases]:
        yield from _layers(str(base), path.parent, (*chain, path.resolve()))
    yield layer


def _setting(text: str) -> dict[str, Any]:
    key, equals, written = text.partition("=")
    if not equals:
        raise UserError(f"--set {text}: write it as key=value, such as cpt.steps=100")
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = written  # a bare word or path, whose quotes the shell has eaten
        if written.startswith("[") and written.endswith("]"):
            value = [item.strip() for item in written[1:-1].split(",")]
    if key.strip() in _LISTS and isinstance(value, str):
        value = [value]
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return value


def _overlay(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key in layer if isinstance(layer[key], dict) and isinstance(base.get(key), dict)}
    return base | layer | {key: _overlay(base[key], layer[key]) for key in nested}


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
