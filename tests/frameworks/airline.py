"""The manual's examples, and the calls that scripted agents make in the airline."""

import re
from pathlib import Path

import httpx2

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/frameworks.md").read_text()
READ = ("get_reservation_details", {"reservation_id": "M20IZO"})
CANCEL = ("cancel_reservation", {"reservation_id": "M20IZO"})
UNLOGGED = ("search_direct_flight", {"origin": "SEA", "destination": "MIA", "date": "2031-01-01"})
CANCELLED = '"status": "cancelled"'


def example(words, url="http://localhost:8000"):
    (block,) = [block for block in re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL) if words in block]
    return block.replace("http://localhost:8000", url)


def held(url):
    return httpx2.get(f"{url}/v1/status", trust_env=False).json()["episodes"]


TASKS = example('"checks"')
