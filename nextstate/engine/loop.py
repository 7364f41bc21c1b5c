"""The training loop of every stage: schedule, metrics, checkpoints, resuming and stopping."""

import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean

from nextstate.engine.engine import Engine
from nextstate.engine.metrics import MetricsLog, utilisation
from nextstate.engine.saving import checkpoints, save_checkpoint
from nextstate.engine.settings import LoggingSettings, StageSettings
from nextstate.engine.stage import Stage, Stalled, run_update
from nextstate.engine.world import Ranks
from nextstate.errors import Interrupted, UserError
from nextstate.model.checkpoint import Checkpoint, Progress
from nextstate.progress import notice
from nextstate.progress import progress as progress_bar

MOST_SKIPPED_IN_A_ROW = 10


def train(
    stage: Stage, engine: Engine, folder: Path, logging: LoggingSettings, describe: Callable[[Path], None] | None = None
) -> Path:
    """Train to the last step, from the newest checkpoint in `folder` if there is one. Returns the final checkpoint."""
    world, settings, progress = engine.world, engine.settings, Progress()
    stage.begin(engine)
    if saved := checkpoints(folder):
        checkpoint = Checkpoint(saved[-1])
        engine.restore(checkpoint)
        progress, stage.position = checkpoint.progress, checkpoint.progress.position
        if world.first:
            notice(f"{folder.name}: resuming after step {progress.step}")

    last_saved = progress.step
    with ExitStack() as stack:
        signals = stack.enter_context(_stop_signals(signal.SIGINT, signal.SIGTERM, signal.SIGUSR1))
        if world.first:
            for abandoned in folder.glob("checkpoints/.partial-*"):  # left by a run that was killed while saving
                shutil.rmtree(abandoned)
            log = stack.enter_context(closing(MetricsLog(folder, progress.step, logging)))
            advance = stack.enter_context(progress_bar(folder.name, settings.steps, progress.step))
        while progress.step < settings.steps:
            try:
                metrics = _step(stage, engine, settings, progress)
            except Stalled as error:
                if progress.step > last_saved:
                    if world.first:
                        log.sync()
                    _save(engine, progress, folder, describe)
                kept = f"step {progress.step} is saved" if progress.step else "no step was made"
                raise UserError(f"{folder.name} has stopped, and {kept}: {error}") from error
            if world.first:
                log.write(progress.step, metrics)
                advance(status=_status(metrics))
            if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                raise UserError(
                    f"{folder.name}: {progress.skipped_in_a_row} updates in a row had a non-finite gradient. "
                    f"Start a new run with a lower {folder.name}.learning_rate, or with parallel.precision=fp32"
                )
            stopping = world.anyone(bool(signals))
            if stopping or progress.step % settings.checkpoint_every == 0 or progress.step == settings.steps:
                if world.first:
                    log.sync()
                _save(engine, progress, folder, describe)
                last_saved = progress.step
                world.once(stage.saved)
                stopping = world.anyone(bool(signals))  # one may have come during the save
            if stopping:
                raise Interrupted(f"{folder.name}: saved step {progress.step}. Run the same command to go on")
    if not progress.updates and world.first:
        notice(f"warning: {folder.name} made no update, so its model is the one that it started from")
    if progress.skipped and world.first:
        notice(f"{folder.name}: skipped {progress.skipped} updates with a non-finite gradient")
    return checkpoints(folder)[-1]


def _step(stage: Stage, engine: Engine, settings: StageSettings, progress: Progress) -> dict[str, float]:
    started, step = time.perf_counter(), progress.step + 1
    rate = settings.rate(step)
    metrics: dict[str, float] = {"loss": 0.0}  # stays 0 in a step with nothing to learn from
    updates = [
        run_update(engine, update, progress, rate, settings.balance_weight)
        for update in stage.updates(step, engine, metrics)
    ]
    progress.step, progress.position = step, stage.position
    for key in dict.fromkeys(key for figures in updates for key in figures):
        metrics[key] = fmean(figures[key] for figures in updates if key in figures)
    seconds, tokens = time.perf_counter() - started, sum(figures["tokens"] for figures in updates)
    metrics.pop("flops", None)
    return (
        metrics
        | utilisation(engine, sum(figures["flops"] for figures in updates), seconds)
        | {
            "learning_rate": rate,
            "skipped": progress.skipped,
            "tokens": tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
        }
    )


def _save(engine: Engine, progress: Progress, folder: Path, describe: Callable[[Path], None] | None) -> None:
    def drop_older() -> None:
        for older in checkpoints(folder)[:-1]:
            shutil.rmtree(older)

    target = folder / "checkpoints" / f"step-{progress.step:08}"
    save_checkpoint(target, engine.pieces(), engine.source, engine.shapes, progress, engine.world, describe)
    engine.world.once(drop_older)


def _status(metrics: dict[str, float]) -> str:
    headline = f"reward {metrics['reward']:.2f}" if "reward" in metrics else f"loss {metrics['loss']:.3f}"
    return f"{headline}  {metrics['tokens_per_second']:,.0f} tokens/s"


@contextmanager
def resumable(world: Ranks, work: str) -> Iterator[Callable[[], None]]:
    """Make long work before a stage's first step interruptible by Slurm's SIGUSR1.

    Call the yielded function whenever the work so far is on disk. It raises `Interrupted` if the signal has come, so
    that the job is requeued. Other signals act at once.
    """
    with _stop_signals(signal.SIGUSR1) as signals:

        def stop_if_warned() -> None:
            if world.anyone(bool(signals)):
                raise Interrupted(f"{work} are saved so far. Run the same command to go on")

        yield stop_if_warned


@contextmanager
def _stop_signals(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Record these signals instead of exiting, so that the step can finish and save. A second Ctrl-C exits."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
