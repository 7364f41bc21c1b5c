"""`nextstate critic --live`: type actions at a real environment, with the model beside it."""

import sys
from contextlib import suppress

from nextstate.data.trajectory import Turn
from nextstate.envs.isolated import Isolated
from nextstate.envs.real import EnvironmentFailed, RealEnvironment, SimulationFailed
from nextstate.errors import UserError
from nextstate.printing import say
from nextstate.progress import notice
from nextstate.simulator.critic import ActionRefused, Critic, Review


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
