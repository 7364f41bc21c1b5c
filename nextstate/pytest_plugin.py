"""The `nextstate_simulator` fixture: a simulator whose predictions are cached on disk.

pytest imports this module wherever nextstate is installed, so the rest of the package is imported only on use.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nextstate.envs.environment import Environment
    from nextstate.inference.world_model import WorldModel
    from nextstate.simulator.simulator import Simulator

_COUNTS = pytest.StashKey[Counter[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("nextstate_model", "A run folder, a model folder, a hub id or an OpenAI-compatible URL.")
    parser.addini("nextstate_model_name", "The model's name, if nextstate_model is a URL.")
    parser.addini("nextstate_template", "The system prompt for a URL's model: full, compact or FILE.jinja.")
    parser.addini("nextstate_cache", "The folder of cached predictions.", default="nextstate-cache")
    parser.addini("nextstate_logs", "Logs that ground the model, or that answer alone.", type="paths")
    parser.addini("nextstate_handlers", "A Python file that defines HANDLERS or ERRORS.")
    parser.addini("nextstate_min_confidence", "A step below this confidence raises nextstate.Unsure.", default="0")
    parser.addini(
        "nextstate_recordings", "The file of real answers to unsure steps.", default="nextstate-recordings.jsonl"
    )
    parser.getgroup("nextstate").addoption(
        "--nextstate-frozen",
        action="store_true",
        help="Fail on what is not cached or recorded: load no model, and act on nothing real.",
    )


@pytest.fixture(scope="session")
def nextstate_simulator(pytestconfig: pytest.Config) -> Iterator["Simulator"]:
    """A `nextstate.Simulator` of the model in `nextstate_model`, which is loaded only for what the cache lacks."""
    from nextstate.data import system_prompt
    from nextstate.errors import UserError
    from nextstate.grounding.opening import is_no_model, run_logs
    from nextstate.inference.opening import is_url, open_generator
    from nextstate.inference.stored import CommittedAnswers
    from nextstate.inference.world_model import PromptedModel
    from nextstate.simulator.simulator import Simulator

    model, name, template, cache = (
        pytestconfig.getini(f"nextstate_{key}") for key in ("model", "model_name", "template", "cache")
    )
    root, logs = pytestconfig.rootpath, pytestconfig.getini("nextstate_logs")
    if not (model or logs) or is_url(model) != bool(name):
        advice = "with a URL, and only then, nextstate_model_name and perhaps nextstate_template"
        pytest.fail(f"set nextstate_model in pytest's configuration, or nextstate_logs; {advice}", pytrace=False)

    def load() -> "WorldModel":
        beside = pytestconfig.rootpath / model
        source = beside if beside.exists() else model
        generator = open_generator(source, name or None, template or None, live=True, scored=bool(logs or least))
        return PromptedModel(generator)

    frozen = pytestconfig.getoption("nextstate_frozen")
    try:
        if system_prompt.is_file(template):
            template = system_prompt.resolve(str(pytestconfig.rootpath / template))
        # A server's address is left out, so that the cache holds on another machine.
        least, handlers = (
            float(pytestconfig.getini("nextstate_min_confidence")),
            pytestconfig.getini("nextstate_handlers"),
        )
        predictor = None
        if model and not is_no_model(model):
            predictor = CommittedAnswers(root / cache, name or model, None if frozen else load, template)
            pytestconfig.stash[_COUNTS] = predictor.counts
        logs = logs or run_logs(root / model)
        simulator = Simulator(
            predictor, logs=logs, handlers=root / handlers if handlers else None, min_confidence=least
        )
    except (UserError, ValueError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with simulator:
        yield simulator


@pytest.fixture
def nextstate_record(
    nextstate_simulator: "Simulator", pytestconfig: pytest.Config, request: pytest.FixtureRequest
) -> Callable[["Environment"], "Environment"]:
    """Wraps a real environment so that only unsure steps reach it, and their answers are kept for the next run."""
    from nextstate.simulator.critic import Critic

    file, frozen = (
        pytestconfig.rootpath / pytestconfig.getini("nextstate_recordings"),
        pytestconfig.getoption("nextstate_frozen"),
    )
    numbers = count(1)

    def wrap(real: "Environment") -> "Environment":
        name = f"{request.node.nodeid} {next(numbers)}"
        cassette = Critic(nextstate_simulator).watch(real, lambda _: not frozen, record=file, name=name)
        cassette.may_reset = not frozen
        return cassette

    return wrap


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if counts := config.stash.get(_COUNTS, None):
        terminalreporter.write_line(
            f"nextstate: {counts['cached']:,} predictions from the cache, {counts['new']:,} new"
        )
