import pytest

from nextstate.data.actions import tool_action
from nextstate.grounding.logs import Logs
from tests.grounding.desk import CUSTOMERS, episode, episodes


@pytest.fixture(scope="session")
def desk_logs():
    """Shared, so no test adds to it."""
    everyone = episode([tool_action("customer", customer_id=name) for name in CUSTOMERS], "everyone")
    return Logs.build([*episodes(40, seed=0), everyone])
