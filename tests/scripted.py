"""A world model whose every answer a test decides, for `Simulator(Scripted(...))`."""

from nextstate.inference.futures import resolved
from nextstate.inference.world_model import Answer, WorldModel


class Scripted(WorldModel):
    """`answer(trajectory)` gives the observation of its last turn, None for an untagged answer, or an `Answer`."""

    name = "scripted"

    def __init__(self, answer, starts=None):
        self.answer, self.starts, self.questions, self.temperatures = answer, starts or {}, [], []

    def submit(self, query, temperature=0.0, max_new_tokens=None):
        self.questions.append(query)
        self.temperatures.append(temperature)
        answer = self.answer(query.trajectory)
        return resolved(answer if isinstance(answer, Answer) else Answer(answer, raw=answer or "?"))
