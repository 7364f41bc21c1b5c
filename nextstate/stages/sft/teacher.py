"""Rejection sampling: a teacher answers each chosen turn several times, and the judge picks the best answer.

The teacher gets what the student will get: the turns before, and the action. Only the judge sees the truth.
"""

import gc
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from nextstate.data.markup import END_THINK, OBSERVATION
from nextstate.data.prepared import Prepared
from nextstate.data.rendering import Renderer
from nextstate.data.system_prompt import TEACHER
from nextstate.data.trajectory import Trajectory
from nextstate.endpoint.reply import Usage
from nextstate.engine.engine import Engine
from nextstate.engine.loop import resumable
from nextstate.engine.world import Ranks
from nextstate.hashing import digest
from nextstate.inference.generator import Generator
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import Answer, PromptedModel, Query
from nextstate.progress import Advance
from nextstate.scoring.judge import Case, Judge
from nextstate.scoring.rubric import Marks, overall
from nextstate.scoring.settings import JudgeSettings
from nextstate.stages.order import places
from nextstate.stages.sampling import EngineGenerator
from nextstate.stages.settings import SftSettings
from nextstate.stages.sft.lessons import JUDGE_FAILED, TEACHER_FAILED, Best, Lesson, LessonFiles

_TRAJECTORIES_A_PART = 128
_Ask = Callable[[Sequence[Query]], Iterator[tuple[int, Answer]]]


class Teaching:
    def __init__(
        self, sft: SftSettings, judge: JudgeSettings, seed: int, student: str, data: Prepared, stage_folder: Path
    ):
        """`student` is the fingerprint of the model that SFT starts from."""
        self.sft, self.judge, self.seed, self._student = sft, judge, seed, student
        self.settings, self.pool = sft.teacher, data.pool("sft")
        self.files, self._data = LessonFiles(stage_folder / "teacher"), data.fingerprint
        # More trajectories than SFT has steps for would be paid for and never seen.
        self.count = min(len(self.pool), self.settings.trajectories or self.sft.steps * self.sft.batch_trajectories)

    def run(self, world: Ranks, student: tuple[Engine, Renderer] | None = None) -> None:
        """Ask whatever is not on disk yet, and report what is kept. `student` is needed if it is its own teacher."""
        settings, files, usage = self.settings, self.files, dict[str, Usage]()
        world.once(lambda: files.adopt(self._identity()))
        # A server's limits are best kept by one rank. Models in this process share the turns.
        ranks = 1 if settings.url else world.size
        with ExitStack() as stack:
            judge = stack.enter_context(self.judge.open(files.verdicts, ranks))
            ask = self._teacher(stack, usage, student)
            usage["judge"] = judge.usage
            advance = stack.enter_context(world.progress("sft: asking the teacher", self.count))
            stop_if_warned = stack.enter_context(resumable(world, "sft: the teacher's answers"))
            for part, start in enumerate(range(0, self.count, _TRAJECTORIES_A_PART)):
                chosen = places(len(self.pool), self.seed, start, min(_TRAJECTORIES_A_PART, self.count - start))
                known = world.once(partial(files.finished, part))
                if missing := [place for place in chosen if place not in known]:
                    work = partial(self._lessons, ask, judge, advance)
                    lessons = world.once(partial(work, missing)) if settings.url else world.share(missing, work)
                    known |= zip(missing, lessons, strict=True)
                if missing or len(known) > len(chosen):
                    world.once(partial(files.write, part, [known[place] for place in chosen]))
                advance(len(chosen))
                stop_if_warned()
        del ask
        gc.collect()  # a local teacher's weights make room for the student's
        totals = {role: Usage.total(world.gather(used)) for role, used in usage.items()}
        unjudged = sum(world.gather(judge.failures), Counter[str]())
        world.once(lambda: files.drop_from(math.ceil(self.count / _TRAJECTORIES_A_PART)))
        world.once(lambda: files.conclude(settings, judge.name, totals, unjudged))

    def _identity(self) -> str:
        """Of all that the stored answers depend on. The threshold is applied as they are read."""
        asked = self.settings.model_dump(exclude={"url", "concurrency", "timeout", "threshold", "trajectories"})
        student = self._student if self.settings.is_student else self.seed
        return str(digest(self._data, student, asked, self.sft.reasoning, self.judge.model))

    def _teacher(self, stack: ExitStack, usage: dict[str, Usage], student: tuple[Engine, Renderer] | None) -> _Ask:
        settings, reasoning = self.settings, self.sft.reasoning
        if student:
            generator: Generator = EngineGenerator(*student, reasoning)
        else:
            template = settings.template or (TEACHER if reasoning else "full")
            source = (settings.url, settings.model, template) if settings.url else (settings.model,)
            connection = {"role": "teacher", "cache": self.files.cache, "may_move": True, **settings.limits()}
            generator = stack.enter_context(open_generator(*source, **connection))
        if generator.usage:
            usage["teacher"] = generator.usage
        model = PromptedModel(generator)
        return lambda queries: model.predict(queries, settings.temperature, settings.max_new_tokens)

    def _lessons(self, ask: _Ask, judge: Judge, advance: Advance, chosen: list[int]) -> list[Lesson]:
        """One for each of these places in the pool. An answer goes to the judge while later ones are being written."""
        trajectories, rollouts = [self.pool[place] for place in chosen], self.settings.rollouts
        turns = [self._turns(trajectory) for trajectory in trajectories]
        queries = [
            Query(trajectory, turn, digest(self.seed, trajectory.id, turn, rollout))
            for trajectory, asked in zip(trajectories, turns, strict=True)
            for turn in asked
            for rollout in range(rollouts)
        ]
        pending = {}
        for index, answer in ask(queries):
            query = queries[index]
            candidate = self._candidate(query.turn, answer)
            case = Case(query.trajectory, query.turn, candidate.observation)
            pending[index] = candidate, None if candidate.fault else judge.submit(case)
            advance(0, f"{len(pending):,} of the next {len(queries):,} answers")
        marked = [
            _marked(each, verdict.result()) if verdict else each for _, (each, verdict) in sorted(pending.items())
        ]
        best = (max(marked[start : start + rollouts], key=Best.rank) for start in range(0, len(marked), rollouts))
        return [
            Lesson(place=place, id=trajectory.id, domain=trajectory.domain, turns=[next(best) for _ in asked])
            for place, trajectory, asked in zip(chosen, trajectories, turns, strict=True)
        ]

    def _turns(self, trajectory: Trajectory) -> list[int]:
        count, chance = len(trajectory.turns), random.Random(digest(self.seed, trajectory.id))
        return sorted(chance.sample(range(count), min(count, self.settings.turns or count)))

    def _candidate(self, turn: int, answer: Answer) -> Best:
        if answer.error:
            return Best(turn=turn, fault=TEACHER_FAILED, error=answer.error)
        if answer.observation is None:
            return Best(turn=turn, fault="cut off" if answer.truncated else "no tagged observation")
        if not self.sft.reasoning:
            return Best(turn=turn, observation=answer.observation)
        # A model with no reasoning mode, or one that hides it, reasons in the text before the tags.
        reasoning = answer.reasoning.strip() or answer.raw.partition(OBSERVATION)[0].rpartition(END_THINK)[2].strip()
        return Best(
            turn=turn, observation=answer.observation, reasoning=reasoning, fault="" if reasoning else "no reasoning"
        )


def _marked(candidate: Best, marks: Marks | None) -> Best:
    return candidate.model_copy(update={"score": overall(marks)} if marks else {"fault": JUDGE_FAILED})
