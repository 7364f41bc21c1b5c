"""Three probes of logs alone, on tau-bench's airline logs: replays, cancellations and unknown users.

python benchmarks/grounding_airline.py LOGS
"""

import json
import sys

from nextstate.data.actions import tool_action
from nextstate.data.importers import sources
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.grounding.answers import Grounding
from nextstate.grounding.logs import Logs

LOOK_UPS = (
    "get_user_details",
    "get_reservation_details",
    "search_direct_flight",
    "search_onestop_flight",
    "list_all_airports",
)


def last_answer(grounding: Grounding, *actions: str) -> str:
    """In a fresh episode."""
    episode = Trajectory(id="probe", domain="mcp", turns=[Turn(action=action, observation="") for action in actions])
    for number, turn in enumerate(episode.turns):
        turn.observation = grounding.answer(episode, number).observation
    return episode.turns[-1].observation


def probe(episodes: list[Trajectory]) -> dict[str, list[bool]]:
    grounding = Grounding(Logs.build(episodes))
    calls = [(json.loads(turn.action), turn.observation) for episode in episodes for turn in episode.turns]
    replies: dict[str, set[str]] = {}
    for call, reply in calls:
        if call["name"] in LOOK_UPS:
            # Spelled otherwise than in the logs.
            replies.setdefault(json.dumps(call, sort_keys=True, separators=(",", ":")), set()).add(reply)
    results = {"a logged look-up replays": [last_answer(grounding, action) in replies[action] for action in replies]}

    def reservations(tool: str) -> dict[str, str]:
        return {call["arguments"]["reservation_id"]: reply for call, reply in reversed(calls) if call["name"] == tool}

    cancelled = reservations("cancel_reservation")
    for key, reply in reservations("get_reservation_details").items():
        # As the real tool does it: each payment is refunded, and the status is set.
        expected = json.loads(reply) | {"status": "cancelled"}
        expected["payment_history"] += [paid | {"amount": -paid["amount"]} for paid in expected["payment_history"]]
        actions = [tool_action(tool, reservation_id=key) for tool in ("cancel_reservation", "get_reservation_details")]
        name = f"a cancellation shows exactly, where {'a' if key in cancelled else 'no'} log cancels the reservation"
        results.setdefault(name, []).append(last_answer(grounding, *actions) == json.dumps(expected))
    strangers = [tool_action("get_user_details", user_id=f"mia_li_{number}") for number in range(20)]
    results["an unknown user is an error"] = [
        last_answer(grounding, action).startswith("Error") for action in strangers
    ]
    return results


if __name__ == "__main__":
    files = sources.resolve(sys.argv[1])
    logged = [episode for file in files for episode in sources.read(file, sources.ImportOptions(), sources.Tally())]
    for name, passed in probe(logged).items():
        print(f"{name}: {sum(passed)} of {len(passed)}")
