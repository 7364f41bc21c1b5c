"""`nextstate critic`: find the steps of real episodes that a model did not expect, in a log or as they are typed."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nextstate.atomic import atomic_path, check_not_an_input
from nextstate.data.actions import plain
from nextstate.data.gathering import gather_trajectories
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.isolated import Isolated
from nextstate.envs.real import EnvironmentFailed, RealEnvironment, SimulationFailed, allowed
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.printing import say
from nextstate.progress import notice, progress
from nextstate.simulator.critic import ActionRefused, Critic, Review
from nextstate.simulator.simulator import Simulator

AT_ONCE = 32
SHOWN = 10
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class ReviewOptions:
    """The command's flags. `nextstate critic --help` describes them."""

    data: list[str] | None
    out: Path | None
    threshold: float | None
    normal: list[str] | None
    false_alarms: float
    live: str
    settings: dict[str, Any]
    guard: bool
    allow_changes: bool


def review_steps(open_simulator: Callable[[], Simulator], options: ReviewOptions) -> None:
    data, out, threshold, normal = options.data, options.out, options.threshold, options.normal
    live, guard = options.live, options.guard
    if bool(data) == bool(live) or (not live and (guard or options.settings)):
        raise UserError("name DATA to review, or pass --live DOMAIN; --guard and --set go with --live")
    if threshold is not None and (normal or not math.isfinite(threshold)):
        raise UserError("give --threshold a number, or have --normal set it, but not both")
    if out:
        check_not_an_input(out, (data or []) + (normal or []))
    real = allowed(make_environment(live, **options.settings), options.allow_changes) if live else None
    episodes, ordinary = (
        gather_trajectories(each, 0, None, out or Path("-")) if each else [] for each in (data, normal)
    )
    if any(turn.state for episode in episodes for turn in episode.turns):
        notice("warning: some turns have a `state`, which the critic does not show to the model")
    with ExitStack() as stack:
        # Opened first, so that a path that cannot be written costs no work.
        file = out and stack.enter_context(stack.enter_context(atomic_path(out)).open("w", encoding="utf-8"))
        reviewer = Critic(stack.enter_context(open_simulator()), threshold)
        if ordinary:
            found = reviewer.calibrate(
                (review for _, review in _review(reviewer, ordinary, "calibrate")), options.false_alarms
            )
            notice(f"--threshold {found:.6g} flags about {options.false_alarms:.1%} of ordinary steps")
        steps, failure = list[tuple[str, Review]](), None
        try:
            steps += (
                ((live, each) for each in follow(reviewer, real, guard))
                if real
                else _review(reviewer, episodes, "review")
            )
        except UserError as error:  # a server went down, say
            if not (steps and file):
                raise
            failure = error
        if file:
            file.writelines(json.dumps({"version": 1, "id": id, **asdict(review)}) + "\n" for id, review in steps)
    if failure:
        raise UserError(f"{failure}. {out} has the first {len(steps):,} reviews")
    _summarise(steps, SHOWN if data else 0)


def _review(reviewer: Critic, episodes: Sequence[Trajectory], label: str) -> Iterator[tuple[str, Review]]:
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        with progress(label, len(episodes)) as advance:
            for episode, reviews in zip(episodes, threads.map(reviewer.review, episodes), strict=True):
                yield from ((episode.id, review) for review in reviews)
                advance()
    finally:  # after Ctrl-C, closing the simulator ends the reviews under way
        threads.shutdown(wait=False, cancel_futures=True)


def _summarise(steps: list[tuple[str, Review]], shown: int) -> None:
    flagged = sorted((step for step in steps if step[1].flagged), key=lambda step: -(step[1].score or 0))
    for id, review in flagged[:shown]:
        say(f"{id}, turn {review.turn}: {figures(review)}")
        for name, text in {
            "action": plain(review.action),
            "real": review.observation,
            "model": review.predicted,
        }.items():
            say(f"  {name:<7}{text and text[:_SHOWN_CHARACTERS]!r}")
    say(f"{len(flagged):,} of {len(steps):,} steps flagged")
    if failed := [review for _, review in steps if review.predicted is None]:
        unjudged = sum(review.score is None for review in failed)
        say(f"{len(failed):,} had no prediction, of which {unjudged:,} could not be judged. First: {failed[0].error}")
        if unjudged == len(steps):
            raise UserError("no step could be judged; check the model")
    if steps and all(review.surprise is None for _, review in steps):
        notice("This model gives no surprise, as a server scores no text but its own. Flags rest on divergence.")


def figures(review: Review) -> str:
    found = {"surprise": review.surprise, "divergence": review.divergence}
    return ", ".join(f"{name} {value:.2f}" for name, value in found.items() if value is not None) or "not judged"


def _read(prompt: str) -> str:
    return input(prompt if sys.stdin.isatty() else "")


def _confirm(predicted: Turn) -> bool:
    say(f"(the model expects)\n{predicted.observation}")
    return _read("Run it? [y/N] ").strip().lower() in ("y", "yes")


def follow(critic: Critic, real: RealEnvironment, guard: bool) -> list[Review]:
    """Until the input ends."""
    with critic.watch(Isolated(real), _confirm if guard else None) as both, suppress(EOFError, KeyboardInterrupt):
        try:
            say(both.reset().initial_state)
        except EnvironmentFailed as error:
            raise UserError(f"the {real.domain} environment did not start: {error}") from None
        notice(f"Each line really runs in the {real.domain} environment. Ctrl-D quits.")
        while True:
            if not (line := _read("> ")).strip():
                continue
            try:
                say(both.step(line))
            except (ActionRefused, SimulationFailed) as error:
                say(f"(not run: {error})")
                continue
            except EnvironmentFailed as error:
                say(f"(the environment ended: {error})")
                break
            except UserError as error:  # the model's server went down: keep the reviews so far
                say(f"(stopped: {error})")
                break
            review = both.reviews[-1]
            say(f"({figures(review)}{f'; FLAGGED, expected {review.predicted!r}' if review.flagged else ''})")
    return both.reviews
