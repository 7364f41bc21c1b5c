"""The training loop of every stage: schedule, metrics, validation, checkpoints, resuming and stopping."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

from nextstate.checksums import Damaged
from nextstate.endpoint.reply import EndpointDown
from nextstate.engine.background import open_saver
from nextstate.engine.engine import Engine
from nextstate.engine.metrics import MetricsLog, profiled, utilisation
from nextstate.engine.saving import Describe, drop_older, newest_sound, step_folder
from nextstate.engine.settings import LoggingSettings, StageSettings
from nextstate.engine.stage import Stage, Stalled, run_update
from nextstate.engine.threads import sharing_cores
from nextstate.engine.world import Ranks
from nextstate.errors import Interrupted, UserError
from nextstate.model.checkpoint import Progress, Selection
from nextstate.model.loading import open_weights
from nextstate.model.tensor_files import reading_in_order
from nextstate.model.weights import Weights
from nextstate.progress import notice

MOST_SKIPPED_IN_A_ROW = 10


Validate = Callable[[Engine, int], dict[str, float]]
"""The `validation_*` figures of the engine's weights after a step. Every rank calls it and gets the same result."""


def train(
    stage: Stage,
    engine: Engine,
    folder: Path,
    logging: LoggingSettings,
    describe: Describe | None = None,
    validate: Validate | None = None,
) -> Weights:
    """Train to the end, from the newest sound checkpoint in `folder` if there is one.

    Returns the last weights or, with `keep_best`, the best ones. Those are `engine.source` if no step beat the start.
    """
    world, settings, progress = engine.world, engine.settings, Progress()
    checkpoint = newest_sound(folder, world)
    stage.begin(engine)
    if checkpoint:
        with reading_in_order():
            engine.restore(checkpoint)
        progress = checkpoint.progress
        stage.position, stage.backlog = progress.position, progress.backlog
        if world.first:
            notice(f"{folder.name}: resuming after step {progress.step}")
    last_saved = progress.step

    def pruning() -> Callable[[], None]:
        return partial(drop_older, folder, settings.keep_checkpoints, progress.step)

    def save(wait: bool, whole_step: bool = True) -> None:
        nonlocal last_saved
        if world.first:
            log.sync()
        prune, forget = pruning(), stage.saving() if whole_step and world.first else None

        def saved() -> None:
            prune()
            if forget:
                forget()

        last_saved = progress.step
        saver.save(step_folder(folder, "checkpoints", progress.step), engine.pieces(), progress, saved, wait)

    def validated() -> dict[str, float]:
        if not (validate and settings.validates(progress.step)):
            return {}
        started = time.perf_counter()
        figures = validate(engine, progress.step)
        progress.best = best = _select(progress.best, progress.step, figures, settings)
        if settings.keep_best:
            figures["best_step"] = best.step
            if 0 < best.step == progress.step and not _finished(progress, settings):
                weights = (piece for piece in engine.pieces() if ":" not in piece[0])  # no optimiser state
                target, best.stored = step_folder(folder, "best", best.step), True
                saver.save(target, weights, progress, pruning())
        if world.first:
            score = f", score {figures['validation_score']:.1f}" if "validation_score" in figures else ""
            notice(f"{folder.name}: step {progress.step:,}, validation loss {figures['validation_loss']:.4f}{score}")
        return figures | {"validation_seconds": time.perf_counter() - started}

    world.once(pruning())  # a killed run may have stored best weights after its last checkpoint
    with engine.rounding(), ExitStack() as stack:
        signals = stack.enter_context(_stop_signals(signal.SIGINT, signal.SIGTERM, signal.SIGUSR1))
        stage.signalled = lambda: bool(signals)
        if world.first:
            log = stack.enter_context(closing(MetricsLog(folder, progress.step, logging)))
        adapt_threads = stack.enter_context(sharing_cores(world.device))
        saver = stack.enter_context(open_saver(engine, describe))
        advance = stack.enter_context(world.progress(folder.name, settings.steps, progress.step))
        if not progress.step and (metrics := validated()) and world.first:
            log.write(0, metrics)
        while not _finished(progress, settings):
            try:
                with profiled(folder, progress.step + 1, logging, world):
                    metrics = _step(stage, engine, settings, progress)
            except (Stalled, Damaged) as error:
                if progress.step > last_saved:
                    save(wait=True, whole_step=False)
                saver.wait()
                if isinstance(error, Stalled) and world.anyone(bool(signals)):
                    given_up = f"gave up step {progress.step + 1}"
                    if progress.step:
                        given_up += f" and saved step {progress.step}"
                    raise Interrupted(f"{folder.name}: {given_up} ({error}). Run the same command to go on") from None
                kept = f"step {progress.step} is saved" if progress.step else "no step was made"
                raise UserError(f"{folder.name} has stopped, and {kept}: {error}") from error
            try:
                metrics |= validated()
            except EndpointDown:
                if not _finished(progress, settings):  # a saved last step would never be validated
                    if world.first:
                        log.write(progress.step, metrics)
                    save(wait=True)
                raise
            if world.first:
                log.write(progress.step, metrics)
                advance(status=_status(metrics))
            if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                raise UserError(
                    f"{folder.name}: {progress.skipped_in_a_row} updates in a row had a non-finite gradient. "
                    f"Start a new run with a lower {folder.name}.learning_rate, or with parallel.precision=fp32"
                )
            saver.check()
            adapt_threads()
            stopping = world.anyone(bool(signals))
            if stopping or progress.step % settings.checkpoint_every == 0 or _finished(progress, settings):
                save(wait=stopping or _finished(progress, settings))
                stopping = world.anyone(bool(signals))  # one may have come during the save
            if stopping:
                saver.wait()
                raise Interrupted(f"{folder.name}: saved step {progress.step}. Run the same command to go on")
    chosen = progress.best.step if progress.best and settings.keep_best else progress.step
    if world.first:
        _conclude(folder.name, progress, settings, chosen)
    if not chosen:
        return engine.source
    return open_weights(step_folder(folder, "checkpoints" if chosen == progress.step else "best", chosen))


def _select(best: Selection | None, step: int, figures: dict[str, float], settings: StageSettings) -> Selection:
    """Take one more validation into account. Between equal scores the loss decides, and then the earlier step."""
    loss, score = figures["validation_loss"], figures.get("validation_reward", figures.get("validation_score"))
    merit: tuple[float, ...] = (-loss if math.isfinite(loss) else -sys.float_info.max,)
    if settings.best_by == "score" and score is not None:
        merit = (score, *merit)
    if best is None:
        return Selection(step=step, merit=merit, floor=score)
    best.peak, best.stale = (merit, 0) if merit > best.peak else (best.peak, best.stale + 1)
    if merit > best.merit and (score is None or best.floor is None or score >= best.floor):
        best.step, best.merit, best.stored = step, merit, False
    return best


def _finished(progress: Progress, settings: StageSettings) -> bool:
    return progress.step >= settings.steps or bool(progress.best and 0 < settings.patience <= progress.best.stale)


def _conclude(name: str, progress: Progress, settings: StageSettings, chosen: int) -> None:
    if progress.step < settings.steps:
        notice(
            f"{name}: stopped at step {progress.step:,} of {settings.steps:,}, after {settings.patience} "
            f"validations without a better {settings.best_by}"
        )
    if not progress.updates:
        notice(f"warning: {name} made no update, so its model is the one that it started from")
    elif not chosen:
        scored = settings.best_by == "loss" and settings.scores
        how = f"validation {settings.best_by}{' without scoring lower' if scored else ''}"
        notice(f"warning: no step of {name} beat its start on {how}, so its model is the one that it started from")
    elif chosen < progress.step:
        notice(f"{name}: its model is that of step {chosen:,}, the best on validation")
    if progress.skipped:
        notice(f"{name}: skipped {progress.skipped} updates with a non-finite gradient")


def _step(stage: Stage, engine: Engine, settings: StageSettings, progress: Progress) -> dict[str, float]:
    started, step = time.perf_counter(), progress.step + 1
    rate = settings.rate(step)
    metrics: dict[str, float] = {"loss": 0.0}  # stays 0 in a step with nothing to learn from
    updates = [
        run_update(engine, update, progress, rate, settings.balance_weight)
        for update in stage.updates(step, engine, metrics)
    ]
    progress.step, progress.position, progress.backlog = step, stage.position, stage.backlog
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
            "ranks": engine.world.size,
            "tokens": tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
        }
    )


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
