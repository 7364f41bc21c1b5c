"""The built-in tasks. Each goal leaves out a name or a value, so the agent must look before it acts.

They keep to the default explorer's commands and words, which are all that the quickstart's model knows.
"""

from random import Random

from nextstate.agents.tasks import Check, Split, Task
from nextstate.envs.policy import WORDS
from nextstate.envs.terminal.explorer import EXTENSIONS

MAX_TASKS = 100_000


def terminal_tasks(count: int, split: Split = "train", seed: int = 0) -> list[Task]:
    """Distinct tasks, of five kinds in turn. No seed gives a test task that another gives for training."""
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
