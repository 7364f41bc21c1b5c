"""Agent tasks: their JSON Lines format, and the built-in terminal tasks.

A task has set-up actions, a goal, and check actions with their expected output. It never inspects state directly, so it
works the same in a simulator.
"""

from hashlib import blake2b
from pathlib import Path
from random import Random
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from nextstate.data.loss_mask import content
from nextstate.data.trajectory import Turn
from nextstate.envs.policy import WORDS
from nextstate.errors import UserError, describe_invalid
from nextstate.settings import Settings

Split = Literal["train", "test"]
DONE = "done"
"""The action with which an agent ends its episode."""
_ONE_IN = 5


class Check(Settings):
    action: str
    output: str | None = None
    """The whole output, without a terminal's echo and prompt, and without outer white space."""
    contains: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if (self.output is None) == (self.contains is None):
            raise ValueError("give either output or contains")
        return self

    def passes(self, turn: Turn) -> bool:
        output = content(turn)[1]
        return self.contains in output if self.contains else output.strip() == str(self.output).strip()


class Task(Settings):
    version: Literal[1] = 1
    goal: str = Field(min_length=1)
    domain: str = "terminal"
    setup: list[str] = Field(default_factory=list)
    """Actions taken before the agent's first. It sees none of them."""
    checks: list[Check] = Field(min_length=1)
    """Taken after the agent's last action. The task is solved if all pass."""
    turns: int = Field(4, ge=1, le=200)
    """The most actions that the agent may take."""
    seed: int = Field(0, ge=0)
    """Resets the environment."""
    initial_state: str | None = None
    """Tells a simulator what that reset leaves. Default: what its training episodes began with."""
    solution: list[str] | None = None
    """Actions that solve it. They are never trained on, and show whether a simulator would reward success."""
    split: Split | None = None

    @property
    def id(self) -> str:
        """Equal for tasks that pose the same problem."""
        problem = self.model_dump_json(include={"goal", "domain", "setup", "seed"})
        return blake2b(problem.encode(), digest_size=8).hexdigest()

    @property
    def held_out(self) -> bool:
        """Whether this is a test task. Without a `split`, its id decides, so the answer never changes."""
        return self.split == "test" if self.split else int(self.id, 16) % _ONE_IN == 0


def read_tasks(path: str | Path) -> list[Task]:
    tasks: list[Task] = []
    lines: dict[str, int] = {}
    for number, line in enumerate(Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1):
        if not line.strip():
            continue
        try:
            task = Task.model_validate_json(line)
        except ValidationError as error:
            raise UserError(f"{path}:{number}: not a task: {describe_invalid(error)}. See docs/agents.md") from None
        if "version" not in task.model_fields_set:
            raise UserError(f'{path}:{number}: add "version": 1')
        if lines.setdefault(task.id, number) != number:
            raise UserError(f"{path}:{number}: the goal and set-up are those of line {lines[task.id]}; remove one")
        if tasks and task.domain != tasks[0].domain:
            raise UserError(f"{path}:{number}: {task.domain} after {tasks[0].domain}; give each domain its own file")
        tasks.append(task)
    if not tasks:
        raise UserError(f"{path} has no tasks; write one JSON object a line")
    return tasks


MAX_TASKS = 100_000


def terminal_tasks(count: int, split: Split = "train", seed: int = 0) -> list[Task]:
    """Distinct built-in tasks, cycling through five kinds. Test and training tasks never overlap, whatever the seeds.

    Each goal omits a name or a value, so the agent must look before it acts. They use only the default explorer's
    commands and words, which are all that the model of `terminal-basic` knows.
    """
    if split not in ("train", "test") or count > MAX_TASKS:
        raise ValueError(f'ask for at most {MAX_TASKS:,} tasks, of the split "train" or "test"')
    random = Random(f"{split} {seed}")
    tasks: dict[str, Task] = {}
    while len(tasks) < count:
        task = _draw(random, len(tasks))
        if task.held_out == (split == "test"):
            tasks[task.id] = task
    return list(tasks.values())


def _draw(random: Random, number: int) -> Task:
    from nextstate.envs.terminal.explorer import EXTENSIONS  # here, so that reading tasks needs only pydantic

    text, line, variable, *stems = random.sample(WORDS, 5)
    old, new = (f"{stem}.{random.choice(EXTENSIONS)}" for stem in stems)
    write, gone = f"echo {text} > {old}", f"cat: {old}: No such file or directory"
    kinds = [
        ("Delete the only file", write, f"rm {old}", {old: gone}),
        (f"Rename the only file to {new}", write, f"mv {old} {new}", {new: text, old: gone}),
        (f"Copy the only file to {new}", write, f"cp {old} {new}", {new: text, old: text}),
        (f'Add the line "{line}" to the only file', write, f"echo {line} >> {old}", {old: f"{text}\n{line}"}),
        (f"Write the value of ${variable} to {new}", f"{variable}={text}", f"echo {text} > {new}", {new: text}),
    ]
    goal, setup, change, shown = kinds[number % len(kinds)]
    checks = [Check(action=f"cat {name}", output=output) for name, output in shown.items()]
    look = "ls" if setup == write else f"echo ${variable}"
    return Task(goal=goal, setup=[setup], checks=checks, solution=[look, change])
