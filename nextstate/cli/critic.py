"""`nextstate critic`: find the steps of real episodes that a model did not expect."""

import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nextstate.atomic import atomic_path
from nextstate.cli.options import Model, ModelName, ModelTemplate, allowed, check_not_an_input, parse_options
from nextstate.errors import UserError
from nextstate.progress import notice, progress

if TYPE_CHECKING:
    from nextstate.data.trajectory import Trajectory
    from nextstate.simulator.critic import Critic, Review

AT_ONCE = 32
SHOWN = 10
_SHOWN_CHARACTERS = 200


def critic(
    model: Model,
    data: Annotated[
        list[str] | None, typer.Argument(metavar="[DATA]...", help="Trajectories or logs to review.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON Lines file for every step's review.", dir_okay=False)] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, help="Flag above this. Default: surprise 6.9, or a server's divergence 0.5.")
    ] = None,
    normal: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help="Set the threshold from these ordinary episodes.")
    ] = None,
    false_alarms: Annotated[
        float, typer.Option(min=1e-6, max=0.5, help="The share of steps like --normal's to flag.")
    ] = 0.02,
    live: Annotated[
        str, typer.Option(metavar="DOMAIN", help="In place of DATA, run each line of standard input for real.")
    ] = "",
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the live environment.")
    ] = None,
    guard: Annotated[
        bool, typer.Option("--guard", help="Show each live action's prediction, and run it only after a y.")
    ] = False,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Act on your own MCP server, site or device, changing it for real.")
    ] = False,
    model_name: ModelName = None,
    template: ModelTemplate = None,
) -> None:
    """Compare what an environment did with what the model expected, and flag the outliers."""
    from nextstate.cli.critic_prompt import follow
    from nextstate.envs.registry import make_environment
    from nextstate.evaluation.inputs import gather_trajectories
    from nextstate.simulator.critic import Critic
    from nextstate.simulator.simulator import Simulator

    if bool(data) == bool(live) or (not live and (guard or assignments)):
        raise UserError("name DATA to review, or pass --live DOMAIN; --guard and --set go with --live")
    if threshold is not None and (normal or not math.isfinite(threshold)):
        raise UserError("give --threshold a number, or have --normal set it, but not both")
    if out:
        check_not_an_input(out, (data or []) + (normal or []))
    real = allowed(make_environment(live, **parse_options(assignments)), allow_changes) if live else None
    episodes, ordinary = (
        gather_trajectories(each, 0, None, out or Path("-")) if each else [] for each in (data, normal)
    )
    if any(turn.state for episode in episodes for turn in episode.turns):
        notice("warning: some turns have a `state`, which the critic does not show to the model")
    with ExitStack() as stack:
        # Opened first, so that a path that cannot be written costs no work.
        file = out and stack.enter_context(stack.enter_context(atomic_path(out)).open("w", encoding="utf-8"))
        reviewer = Critic(stack.enter_context(Simulator(model, model_name=model_name, template=template)), threshold)
        if ordinary:
            found = reviewer.calibrate((review for _, review in _review(reviewer, ordinary, "calibrate")), false_alarms)
            notice(f"--threshold {found:.6g} flags about {false_alarms:.1%} of ordinary steps")
        steps, failure = list[tuple[str, "Review"]](), None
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


def _review(reviewer: "Critic", episodes: Sequence["Trajectory"], label: str) -> Iterator[tuple[str, "Review"]]:
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        with progress(label, len(episodes)) as advance:
            for episode, reviews in zip(episodes, threads.map(reviewer.review, episodes), strict=True):
                yield from ((episode.id, review) for review in reviews)
                advance()
    finally:  # after Ctrl-C, closing the simulator ends the reviews under way
        threads.shutdown(wait=False, cancel_futures=True)


def _summarise(steps: list[tuple[str, "Review"]], shown: int) -> None:
    from nextstate.cli.critic_prompt import figures
    from nextstate.data.actions import plain
    from nextstate.printing import say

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
