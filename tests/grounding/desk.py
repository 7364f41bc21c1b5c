"""A help desk with tickets and notes, as a real service to log and to compare with."""

import json
from copy import deepcopy
from random import Random

from nextstate.data.actions import tool_action
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.policy import WORDS, phrase

_random = Random(0)
CUSTOMERS = {
    f"cus_{100 + n}": {"name": name.title(), "city": _random.choice(WORDS).title(), "credit": _random.randrange(500)}
    for n, name in enumerate(_random.sample(WORDS, 12))
}
TICKETS = {
    n: {"id": n, "title": phrase(_random), "status": "open", "priority": 1 + n % 3, "comments": []} for n in (1, 2, 3)
}


def _schema(name, optional=(), **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    required = [key for key in types if key not in optional]
    return {"name": name, "parameters": {"type": "object", "properties": properties, "required": required}}


TOOLS = [
    _schema("customer", customer_id="string"),
    _schema("grant", customer_id="string", amount="integer"),
    _schema("open_ticket", title="string", priority="integer"),
    _schema("ticket", ticket_id="integer"),
    _schema("comment", ticket_id="integer", text="string", author="string"),
    _schema("resolve", ticket_id="integer"),
    _schema("purge", ticket_id="integer"),
    _schema("tickets", ["status"], status="string"),
    _schema("remember", topic="string", text="string"),
    _schema("recall", topic="string"),
]


class Desk:
    def __init__(self):
        self.customers, self.tickets, self.notes, self.last_id = deepcopy(CUSTOMERS), deepcopy(TICKETS), {}, 3

    def step(self, action):
        call = json.loads(action)
        schema = next(tool["parameters"] for tool in TOOLS if tool["name"] == call["name"])
        if missing := [name for name in schema["required"] if name not in call["arguments"]]:
            return f"Error: {call['name']} needs {missing[0]}"
        reply = self._run(call["name"], **call["arguments"])
        return reply if isinstance(reply, str) else json.dumps(reply, separators=(",", ":"))

    def _run(self, tool, customer_id=None, ticket_id=None, **given):
        if customer_id and customer_id not in self.customers:
            return {"error": f"no customer {customer_id}"}
        if ticket_id and ticket_id not in self.tickets:
            return {"error": f"ticket #{ticket_id} is unknown"}
        ticket = self.tickets.get(ticket_id)
        match tool:
            case "customer":
                return {"data": self.customers[customer_id]}
            case "grant":
                self.customers[customer_id]["credit"] += given["amount"]
            case "open_ticket":
                self.last_id += 1
                made = {"id": self.last_id, "title": given["title"], "status": "open", "priority": given["priority"]}
                return self.tickets.setdefault(self.last_id, made | {"comments": []})
            case "ticket":
                return ticket
            case "comment":
                ticket["comments"].append({"by": given["author"], "body": given["text"]})
            case "resolve":
                ticket["status"] = "resolved"
            case "purge":
                del self.tickets[ticket_id]
                return {"purged": ticket_id}
            case "tickets":
                found = [
                    each for each in self.tickets.values() if each["status"] == given.get("status", each["status"])
                ]
                return {
                    "total": len(found),
                    "items": [{key: each[key] for key in ("id", "title", "status")} for each in found],
                }
            case "remember":
                self.notes[given["topic"]] = given["text"]
            case "recall":
                topic = given["topic"]
                return f"On {topic}: {self.notes[topic]}" if topic in self.notes else f"Error: nothing on {topic}"
        return "OK"


def wander(random):
    customers = [*random.sample(sorted(CUSTOMERS), 2), f"cus_{random.randrange(900, 999)}"]
    topics, one = random.sample(WORDS, 2), random.choice
    moves = [
        lambda: tool_action("customer", customer_id=one(customers)),
        lambda: tool_action("customer", customer_id=customers[0]),
        lambda: tool_action("grant", customer_id=customers[0], amount=random.randrange(10, 90)),
        lambda: tool_action("open_ticket", title=phrase(random), priority=random.randint(1, 3)),
        *[lambda: tool_action("ticket", ticket_id=random.randint(1, 5))] * 2,
        lambda: tool_action("comment", ticket_id=random.randint(1, 4), text=phrase(random), author=one(WORDS)),
        lambda: tool_action(one(["resolve", "purge"]), ticket_id=random.randint(1, 4)),
        lambda: tool_action("tickets", **one([{}, {"status": "open"}, {"status": "resolved"}])),
        lambda: tool_action("remember", topic=one(topics), text=phrase(random)),
        lambda: tool_action("recall", topic=one(topics)),
    ]
    return [tool_action("remember", topic="x") if random.random() < 0.02 else one(moves)() for _ in range(14)]


def episode(actions, name="fresh"):
    desk = Desk()
    turns = [Turn(action=action, observation=desk.step(action)) for action in actions]
    return Trajectory(id=name, domain="mcp", task=f"task {name}", tools=TOOLS, turns=turns)


def episodes(count, seed):
    return [episode(wander(Random(f"{seed} {n}")), f"{seed}-{n}") for n in range(count)]


def play(grounding, actions, **start):
    """The answers of a simulated episode, each of which becomes the history of the next."""
    trajectory, answers = Trajectory(id="simulated", domain="mcp", turns=[], **start), []
    for number, action in enumerate(actions):
        trajectory.turns.append(Turn(action=action, observation=""))
        answers.append(grounding.answer(trajectory, number))
        trajectory.turns[-1].observation = answers[-1].observation
    return answers
