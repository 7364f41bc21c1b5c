"""The `nextstate_simulator` fixture: a simulator whose predictions are cached on disk.

pytest imports this module wherever nextstate is installed, so the rest of the package is imported only on use.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nextstate.inference.world_model import WorldModel
    from nextstate.simulator.simulator import Simulator

_COUNTS = pytest.StashKey[Counter[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("nextstate_model", "A run folder, a model folder, a hub id or an OpenAI-compatible URL.")
    parser.addini("nextstate_model_name", "The model's name, if nextstate_model is a URL.")
    parser.addini("nextstate_template", "The system prompt for a URL's model: full, compact or FILE.jinja.")
    parser.addini("nextstate_cache", "The folder of cached predictions.", default="nextstate-cache")
    parser.getgroup("nextstate").addoption(
        "--nextstate-frozen", action="store_true", help="Fail on a prediction that is not cached, and load no model."
    )


@pytest.fixture(scope="session")
def nextstate_simulator(pytestconfig: pytest.Config) -> Iterator["Simulator"]:
    """A `nextstate.Simulator` of the model in `nextstate_model`, which is loaded only for what the cache lacks."""
    from nextstate.data import system_prompt
    from nextstate.errors import UserError
    from nextstate.inference.opening import is_url
    from nextstate.inference.stored import CommittedAnswers
    from nextstate.simulator.simulator import Simulator

    model, name, template, cache = (
        pytestconfig.getini(f"nextstate_{key}") for key in ("model", "model_name", "template", "cache")
    )
    if not model or is_url(model) != bool(name):
        advice = "with a URL, and only then, nextstate_model_name and perhaps nextstate_template"
        pytest.fail(f"set nextstate_model in pytest's configuration; {advice}", pytrace=False)

    def load() -> "WorldModel":
        beside = pytestconfig.rootpath / model
        source = beside if beside.exists() else model
        return Simulator(source, model_name=name or None, template=template or None).predictor

    frozen = pytestconfig.getoption("nextstate_frozen")
    try:
        if system_prompt.is_file(template):
            template = system_prompt.resolve(str(pytestconfig.rootpath / template))
        # A server's address is left out, so that the cache holds on another machine.
        predictor = CommittedAnswers(pytestconfig.rootpath / cache, name or model, None if frozen else load, template)
    except UserError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    pytestconfig.stash[_COUNTS] = predictor.counts
    with Simulator(predictor) as simulator:
        yield simulator


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if counts := config.stash.get(_COUNTS, None):
        terminalreporter.write_line(
            f"nextstate: {counts['cached']:,} predictions from the cache, {counts['new']:,} new"
        )
