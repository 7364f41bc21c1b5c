"""A group's episodes share their set-up and often their first actions, so the same question is answered once."""

import threading
from concurrent.futures import Future

from nextstate.simulator.predictor import Answered, Predictor, Question


class SharedAnswers:
    def __init__(self, predictor: Predictor):
        self._predictor, self.name, self.starts = predictor, predictor.name, predictor.starts
        self._answers: dict[tuple[str, float, int], Future[Answered]] = {}
        self._lock = threading.Lock()

    def submit(self, question: Question) -> Future[Answered]:
        key = question.trajectory.model_dump_json(), question.temperature, question.seed
        with self._lock:
            if key not in self._answers:
                self._answers[key] = self._predictor.submit(question)
            return self._answers[key]

    def forget(self) -> None:
        """Answers hold the model's state, so they are kept for one batch of episodes only."""
        with self._lock:
            for future in self._answers.values():
                future.cancel()
            self._answers = {}

    def logprobs(self, question: Question, reasoning: str) -> list[float] | None:
        return self._predictor.logprobs(question, reasoning)

    def close(self) -> None:
        self._predictor.close()
