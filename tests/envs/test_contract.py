"""What every built-in environment promises."""

import pytest

from nextstate.data.trajectory import Trajectory
from nextstate.envs.episode import record_episode
from nextstate.envs.registry import ENVIRONMENTS
from tests.envs.audit import audit
from tests.envs.processes import assert_all_end, descendants

SEED = 2


@pytest.mark.parametrize("domain", ENVIRONMENTS)
def test_contract(domain, start, fake_adb, documents):
    before = descendants()
    environment = start(domain, SEED, **({"documents": documents} if domain == "search" else {}))
    opening = environment.opening
    assert environment.domain == domain
    assert opening.initial_state and opening.action_space
    assert opening.meta["versions"] and "unknown" not in opening.meta["versions"].values()

    for nonsense in ["?!", '{"name": "teleport"}[', "teleport(1)"]:
        assert environment.step(nonsense).strip()
        assert environment.failed

    trajectory = record_episode(environment, environment.explore, "one", SEED)
    assert trajectory.initial_state == opening.initial_state
    assert Trajectory.model_validate_json(trajectory.to_line()) == trajectory
    assert len(trajectory.turns) >= 5
    assert any("stateful" in turn.tags for turn in trajectory.turns)
    assert any("error" in turn.tags for turn in trajectory.turns)
    assert any("error" not in turn.tags for turn in trajectory.turns)

    counts = audit(environment, [trajectory])
    # A screen is read once it has been still for a moment, and on a busy machine one may be caught too early.
    assert counts["turns"] - counts["accepted"] <= (domain in ("os", "web"))
    assert counts["rejected"] == counts["changed"] > 0

    started = descendants() - before
    environment.close()
    environment.close()
    assert_all_end(started)
