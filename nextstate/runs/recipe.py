"""Recipes: TOML files that overlay each other, checked as a whole. Loading one needs no torch."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from pydantic import NonNegativeInt, ValidationError

from nextstate.checksums import Damaged
from nextstate.data.settings import DataSettings
from nextstate.engine.settings import LoggingSettings, ParallelSettings, StageSettings
from nextstate.errors import UserError, describe_invalid
from nextstate.evaluation.settings import EvalSettings
from nextstate.hashing import hex_digest
from nextstate.model.config import ModelSettings
from nextstate.scoring.settings import JudgeSettings
from nextstate.settings import STAGES, Settings, StageName
from nextstate.stages.settings import (
    CptSettings,
    GroundingSettings,
    GspoSettings,
    PlanSettings,
    SftSettings,
    SizingSettings,
    ValidationSettings,
)

# A wheel carries the checkout's configs/ inside the package.
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ABLATIONS = "ablations/"
_FREE = re.compile(
    r"^(cpt|sft|gspo)\.(checkpoint_every$|keep_checkpoints$|server\.|teacher\.(url|concurrency|timeout)$)"
    r"|^validation\.batch_turns$"
)
_VALIDATION_KEYS = ("validate_every", "validate_scores", "best_by", "keep_best", "patience")
_UNUSED: dict[str, object] = {"epochs": None, "max_steps": None, "validation": None, "learn_rule_reasoning": True}
_UNUSED |= {"staleness": 0, "importance_cap": 2.0, "refill": None}
_UNUSED |= {
    "copying": False,
    "force_echo": False,
    "learn_prompts": False,
    "word_pieces": None,
    "reasoning_rule": "quotes",
    "min_turns": None,
}
"""Keys that release 0.1.0 lacked. At these values they are left out of fingerprints, which so stay as they were."""
_FIRST_LINE, _LAST_LINE = "# The resolved recipe of a run. Its last line marks the end.", "# end"
_LISTS = ("data.sources", "data.benchmarks", "gspo.domains", "gspo.server.urls", "eval.urls")


class Recipe(Settings):
    version: Literal[1] = 1
    """The version of the recipe format, and of the run folder that holds the recipe."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of the data and every sample."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    parallel: ParallelSettings = ParallelSettings()
    cpt: CptSettings = CptSettings()
    sft: SftSettings = SftSettings()
    gspo: GspoSettings = GspoSettings()
    validation: ValidationSettings = ValidationSettings()
    grounding: GroundingSettings = GroundingSettings()
    sizing: SizingSettings = SizingSettings()
    judge: JudgeSettings = JudgeSettings()
    eval: EvalSettings = EvalSettings()
    logging: LoggingSettings = LoggingSettings()
    plan: PlanSettings = PlanSettings()

    @property
    def stages(self) -> list[StageName]:
        """The stages that are not left out."""
        return [name for name in STAGES if self.stage(name).steps]

    @property
    def validation_answer_tokens(self) -> int:
        """The longest answer that validation generates."""
        return self.eval.max_new_tokens or min(max(4096, self.trained_answer_tokens), self.data.max_tokens)

    @property
    def trained_answer_tokens(self) -> int:
        """The longest answer that GSPO rewards, or 0 without that stage."""
        return self.gspo.max_new_tokens if self.gspo.steps else 0

    def stage(self, name: StageName) -> StageSettings:
        return getattr(self, name)

    def is_judged(self, name: StageName) -> bool:
        return name == "gspo" or (name == "sft" and bool(self.sft.teacher.model))

    def without_validation(self) -> Self:
        off = {"validate_every": 0, "keep_best": False, "patience": 0}
        changed: dict[str, Settings] = {name: self.stage(name).model_copy(update=off) for name in STAGES}
        return self.model_copy(update=changed | {"data": self.data.model_copy(update={"validation": None})})

    def to_toml(self) -> str:
        values = self.model_dump(mode="json", exclude_none=True)
        if "shape" in self.model.model_fields_set and not self.model.shape.states_context:
            del values["model"]["shape"]["max_position_embeddings"]
        return f"{_FIRST_LINE}\n{tomli_w.dumps(values)}{_LAST_LINE}\n"

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        return dict(_flatten(self.model_dump(mode="json")))

    def binding(self, stages: Iterable[StageName]) -> dict[str, Any]:
        """The values that the results of these stages rest on. The others may change when a run resumes."""
        names = list(stages)
        selecting = [name for name in names if self.stage(name).selects]
        sections = {"seed", "data", "model", *names, *(["validation"] if selecting else [])}
        if {"sft", "gspo"} & sections:
            sections |= {
                name for name, used in (("grounding", self.grounding.enabled), ("sizing", self.sizing.tokens)) if used
            }
        watched = {f"{name}.{key}" for name in names if name not in selecting for key in _VALIDATION_KEYS}
        bound = {
            key: value
            for key, value in self.flat().items()
            if key.split(".")[0] in sections
            and not (_FREE.search(key) or key in watched or _UNUSED.get(key.partition(".")[2], ...) == value)
        }
        if "gspo" in sections:
            bound["judge.model"] = self.judge.model
            if self.judge.rubric > 1 and not self.judge.model:  # so that release 0.1.0's fingerprints stay as they were
                bound["judge.rubric"] = self.judge.rubric
        return bound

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
        for stage in STAGES:  # of `steps` and `epochs`, the one that was set last decides
            if isinstance(old := merged.get(stage), dict) and isinstance(new := layer.get(stage), dict):
                if new.get("steps") and "epochs" not in new:
                    old.pop("epochs", None)
                elif "epochs" in new:
                    old.pop("steps", None)
        merged = _overlay(merged, layer)
    try:
        recipe = Recipe.model_validate(merged)
    except ValidationError as error:
        raise UserError(
            f"recipe {' '.join(map(str, filter(None, [*names, last])))}: {describe_invalid(error)}"
        ) from None
    if recipe.data.validation is None and any(recipe.stage(name).validate_every for name in STAGES):
        return recipe.model_copy(update={"data": recipe.data.model_copy(update={"validation": 0.5})})
    return recipe


def _layers(name: str, beside: Path, chain: tuple[Path, ...] = ()) -> Iterator[dict[str, Any]]:
    """A file's own values, after those of the recipes that it `extends`."""
    path = SHIPPED / f"{name}.toml" if name in shipped_names() else beside / Path(name).expanduser()
    if not path.is_file():
        alike = [each for each in shipped_names() if ("/" in each) == name.startswith(ABLATIONS)]
        raise UserError(f"{name} is neither a file nor a shipped recipe ({', '.join(alike)})")
    if path.resolve() in chain:
        raise UserError(f"{path} extends itself")
    try:
        layer = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not UTF-8 TOML: {error}") from None
    if text.startswith(_FIRST_LINE) and _LAST_LINE not in text.splitlines():
        raise Damaged(f"{path} is cut short. Delete it, and give the recipes that the run was started with")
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
