"""A teacher's best answers on disk, and how many of them are kept.

part-N.jsonl      a line for each trajectory, with the best answer to each chosen turn, kept or not
retention.json    for each domain, what became of its turns. It is written last, with `.checksums`
cache/            the teacher's replies
verdicts/         the judge's replies
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from nextstate import printing
from nextstate.atomic import write_json, write_text
from nextstate.checksums import CHECKSUMS, Checksum, Damaged, read_checksums, verify_folder, write_checksums
from nextstate.endpoint.reply import Usage
from nextstate.errors import UserError
from nextstate.printing import Cell, Row, Table
from nextstate.progress import notice
from nextstate.stages.settings import TeacherSettings

VERSION = 1
TEACHER_FAILED, JUDGE_FAILED = "the teacher failed", "the judge failed"


class Best(BaseModel):
    turn: int
    """Counted from 0."""
    reasoning: str = ""
    observation: str = ""
    score: float = 0.0
    """The judge's, from 0 to 100."""
    fault: str = ""
    """Why it has no score."""
    error: str = ""
    """What a failing teacher said."""

    @property
    def failed(self) -> bool:
        return self.fault in (TEACHER_FAILED, JUDGE_FAILED)

    def rank(self) -> tuple[bool, float, bool]:
        """Where no answer has a score, a failure is the one to record: it is worth asking again."""
        return not self.fault, self.score, self.failed

    def fate(self, threshold: float) -> str:
        return self.fault or ("kept" if self.score >= threshold else "below the threshold")


class Lesson(BaseModel):
    version: Literal[1] = 1
    place: int
    """Of the trajectory, in the sft pool."""
    id: str
    domain: str
    turns: list[Best]


class LessonFiles:
    def __init__(self, folder: Path):
        self.folder, self.cache, self.retention = folder, folder / "cache", folder / "retention.json"
        self.verdicts = folder / "verdicts"

    def adopt(self, identity: str) -> None:
        """Drop the answers to other settings. Replies stay in the cache, so what is asked again is not paid again."""
        with suppress(Damaged):  # without the list, a part that does not parse is still noticed
            for path, expected in read_checksums(self.folder).items():
                if path.exists() and Checksum.of(path) != expected:
                    notice(f"warning: {path} is damaged, so it is made again")
                    path.unlink()
        (self.folder / CHECKSUMS).unlink(missing_ok=True)
        self.retention.unlink(missing_ok=True)
        file = self.folder / "fingerprint"
        if not file.exists() or file.read_bytes() != identity.encode():
            for part in self._parts():
                part.unlink()
            write_text(file, identity)

    def finished(self, part: int) -> dict[int, Lesson]:
        """The part's lessons in which nothing failed, by place."""
        lessons = [lesson for _, lesson in _read(self._part(part))] if self._part(part).exists() else []
        return {lesson.place: lesson for lesson in lessons if not any(best.failed for best in lesson.turns)}

    def drop_from(self, part: int) -> None:
        for file in self._parts()[part:]:
            file.unlink()

    def write(self, part: int, lessons: list[Lesson]) -> None:
        write_text(self._part(part), "".join(lesson.model_dump_json() + "\n" for lesson in lessons))

    def conclude(self, settings: TeacherSettings, judge: str, usage: dict[str, Usage], unjudged: Counter[str]) -> None:
        """Write and print the retention. `usage` and `unjudged`, the judge's failures by reason, are this start's."""
        if unjudged:  # or the next start would read the same unusable verdicts again
            shutil.rmtree(self.verdicts, ignore_errors=True)
        fates, errors = defaultdict[str, Counter[str]](Counter), Counter[str]()
        for lesson in (lesson for part in self._parts() for _, lesson in _read(part)):
            fates[lesson.domain].update(best.fate(settings.threshold) for best in lesson.turns)
            errors.update(best.error for best in lesson.turns if best.error)
        figures: dict[str, Any] = {
            "version": VERSION,
            "teacher": settings.model,
            "judge": judge,
            "rollouts": settings.rollouts,
            "threshold": settings.threshold,
            "domains": {name: _retained(counts) for name, counts in sorted(fates.items())},
            "overall": _retained(sum(fates.values(), Counter())),
            "errors": dict(errors.most_common(5)),
            "servers": {role: used.model_dump() for role, used in usage.items() if used != Usage()},
        }
        printing.show(_retention_table(figures))
        for line in (
            *(f"The teacher failed {count:,} times: {message}" for message, count in errors.most_common(5)),
            *(f"The judge failed {count:,} times: {message}" for message, count in unjudged.most_common(5)),
            *(Usage.model_validate(used).describe(role) for role, used in figures["servers"].items()),
        ):
            printing.say(line)
        if not any(counts["kept"] for counts in fates.values()):
            raise UserError(
                "no answer of the teacher was kept, for the reasons above. Mend what failed, give a stronger "
                "teacher, or change sft.teacher.threshold, sft.teacher.max_new_tokens or sft.reasoning"
            )
        write_json(self.retention, figures)
        write_checksums(self.folder)

    def verify(self) -> None:
        try:
            verify_folder(self.folder)
        except Damaged as fault:
            raise Damaged(f"{fault}. Restore it, or delete {self.retention} to ask the teacher again") from None

    def kept(self, threshold: float) -> "Kept":
        return Kept(self._parts(), threshold)

    def _part(self, number: int) -> Path:
        return self.folder / f"part-{number:06}.jsonl"

    def _parts(self) -> list[Path]:
        return sorted(self.folder.glob("part-*.jsonl"))


class Kept:
    """The lessons with a turn that is kept, and of each those turns alone. They stay on disk."""

    def __init__(self, parts: list[Path], threshold: float):
        self._threshold = threshold
        kept = [(part, offset, lesson.place) for part in parts for offset, lesson in _read(part) if self._turns(lesson)]
        self._index, self.pool_places = [each[:2] for each in kept], [each[2] for each in kept]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Lesson:
        part, offset = self._index[index]
        with part.open("rb") as file:
            file.seek(offset)
            lesson = Lesson.model_validate_json(file.readline())
        return lesson.model_copy(update={"turns": self._turns(lesson)})

    def _turns(self, lesson: Lesson) -> list[Best]:
        return [best for best in lesson.turns if best.fate(self._threshold) == "kept"]


def _read(part: Path) -> Iterator[tuple[int, Lesson]]:
    offset = 0
    with part.open("rb") as lines:
        for line in lines:
            try:
                yield offset, Lesson.model_validate_json(line)
            except ValidationError:
                raise UserError(f"{part} is damaged or from another release. Delete it and retention.json") from None
            offset += len(line)


def _retained(fates: Counter[str]) -> dict[str, Any]:
    dropped = {fate: count for fate, count in fates.most_common() if fate != "kept"}
    return {"turns": fates.total(), "kept": fates["kept"], "dropped": dropped}


def _retention_table(figures: dict[str, Any]) -> Table:
    """What rejection sampling kept of a teacher's answers."""
    rows = []
    for name, group in [*figures["domains"].items(), ("all", figures["overall"])]:
        dropped = ", ".join(f"{count:,} {fate}" for fate, count in group["dropped"].items())
        share = group["kept"] / group["turns"]
        rows.append(
            Row(name, [Cell(f"{group['turns']:,}"), Cell(f"{group['kept']:,}", f"{share:.0%}", share), Cell(dropped)])
        )
    title = (
        f"Best of {figures['rollouts']} answers from {figures['teacher']}, "
        f"kept if {figures['judge']} gave it {figures['threshold']:g} or more"
    )
    return Table(title, ["turns", "kept", "dropped"], rows)
