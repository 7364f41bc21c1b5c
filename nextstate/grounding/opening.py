"""From MODEL and `--logs` to the logs that ground a simulator."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nextstate.errors import UserError
from nextstate.settings import STAGES

if TYPE_CHECKING:
    from nextstate.grounding.answers import Grounding

NO_MODEL = "none"
RUN_LOGS, TRAINING_LOGS = "grounding/logs", "grounding/training"
"""Where a run keeps the index of all its logs, and that of its training tasks alone."""
LogPaths = Sequence[str | Path] | str | Path


def is_no_model(model: object) -> bool:
    """A model folder that happens to be named `none` still means that model."""
    return model is None or (model == NO_MODEL and not Path(NO_MODEL).is_dir())


def run_logs(model: Path) -> list[Path]:
    """The logs of the run that a run folder, a stage's folder or its `model/` belongs to, if it carries any."""
    stage = model.parent if model.name == "model" else model
    run = stage.parent if stage.name in STAGES else model
    return [run / RUN_LOGS] if (run / "recipe.toml").is_file() and (run / RUN_LOGS).is_dir() else []


def logs_for(model: object, logs: LogPaths | None) -> list[str | Path]:
    """The logs that were named. If `logs` is None, those that the model's run carries; if it is empty, none."""
    if is_no_model(model) and not logs:
        raise UserError("with no model, name the logs to answer from: --logs PATH, or logs=[...] in Python")
    if logs is None:
        return [*run_logs(Path(model).expanduser())] if isinstance(model, str | Path) else []
    return [logs] if isinstance(logs, str | Path) else list(logs)


def open_grounding(
    model: object,
    logs: LogPaths | None,
    handlers: Mapping[str, Callable[..., Any]] | str | Path | None = None,
    errors: Mapping[str, str] | None = None,
) -> "Grounding | None":
    if not (paths := logs_for(model, logs)):
        if handlers or errors:
            raise UserError("handlers and errors add to logs, so name those too: --logs PATH, or logs=[...] in Python")
        return None
    from nextstate.grounding.answers import Grounding  # its libraries are slow to import
    from nextstate.grounding.handlers import read_handlers
    from nextstate.grounding.logs import Logs

    if isinstance(handlers, str | Path):
        handlers, written = read_handlers(Path(handlers))
        errors = {**written, **(errors or {})}
    return Grounding(Logs.open(paths), handlers, errors)
