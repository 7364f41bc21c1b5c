"""The wide terminal explorer: short scenes of pipelines, git, Python, interactive programs, control keys and waits."""

from collections.abc import Callable, Iterator
from random import Random

from nextstate.data.actions import command_action, keys_action
from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move, Moves, phrase, scripted

WIDE_PROGRAMS = {"git": "git", "python3": "python3", "less": "less", "nano": "nano"}


def _run(command: str, prone_to: str = "") -> Move:
    return Move(command_action(command), prone_to=prone_to)


def _recall(command: str, prone_to: str = "") -> Move:
    return Move(command_action(command), stateful=True, prone_to=prone_to)


def _keys(*keystrokes: str, stateful: bool = True) -> Move:
    """Send keys after which bash shows no prompt, so the step waits for the whole duration."""
    return Move(keys_action(*keystrokes, duration=0.3), stateful)


def _pipelines(random: Random, name: str) -> Iterator[Move]:
    keys = random.sample(WORDS, 3)
    rows = "".join(f"{random.choice(keys)},{random.randrange(100)}\\n" for _ in range(random.randint(3, 6)))
    file = f"{name}.csv"
    yield _run(f"printf '{rows}' > {file}", "read_only")
    queries = [
        f"sort {file} | head -n 2",
        f"sort -t, -k2 -n {file} | tail -n 1",
        f"cut -d, -f1 {file} | sort | uniq -c",
        f"awk -F, '{{sum += $2}} END {{print sum}}' {file}",
        f"sed 's/{keys[0]}/{random.choice(WORDS)}/' {file}",
        f"cat {file} | tr a-z A-Z",
        f"grep -c {keys[1]} {file}",
        f"ls -l {file}",
    ]
    for query in random.sample(queries, 3):
        yield _recall(query)
    yield _run(random.choice([f"cut -f {file}", f"sort --{keys[2]} {file}", f"seq {random.randint(2, 9)} | tac"]))


def _git(random: Random, name: str) -> Iterator[Move]:
    file, branch = f"{random.choice(WORDS)}.md", random.choice(WORDS)
    if random.random() < 0.3:
        yield _run("git status")
    yield _run(f"git init {name} && cd {name}")
    yield _run(f"echo {phrase(random)} > {file}", "read_only")
    yield _recall(random.choice(["git status", "git status --short", "git log"]))
    yield _recall(f"git add {file} && git commit -m 'Add {phrase(random, 2)}'")
    yield _run(f"echo {phrase(random)} >> {file}", "read_only")
    queries = ["git diff", "git log --oneline", "git log", f"git checkout -b {branch}", f"git merge {branch}x"]
    for query in random.sample([*queries, "git branch", "git push", f"git show HEAD:{file}"], 3):
        yield _recall(query)
    yield _run("cd ..")


def _script(random: Random, name: str) -> Iterator[Move]:
    factor, file = random.randint(2, 99), f"{name}_tool.py"
    expression = random.choice([f"n * {factor}", f"{factor} // n", f"'{random.choice(WORDS)}'[n]", f"n + {factor}"])
    yield _run(f"cat > {file} <<'END'\nimport sys\nn = int(sys.argv[1])\nprint({expression})\nEND")
    for argument in random.sample(["0", "2", str(random.randint(3, 20)), random.choice(WORDS), ""], 2):
        yield _recall(f"python3 {file} {argument}".strip(), "unreadable")


def _interpreter(random: Random, name: str) -> Iterator[Move]:
    yield _keys("python3 -q\n", stateful=False)
    yield _keys(f"{name} = {[random.randrange(50) for _ in range(random.randint(2, 4))]}\n")
    for query in random.sample([f"sum({name})", f"sorted({name})", f"{name}[{random.randrange(6)}]", f"{name}s"], 2):
        yield _keys(query + "\n")
    yield _keys(random.choice(["C-d", "exit()\n"]))


def _editor(random: Random, name: str) -> Iterator[Move]:
    yield _keys(f"nano {name}.txt\n", stateful=False)
    yield _keys(phrase(random))
    yield _keys("C-x")
    yield _keys("y", "Enter") if random.random() < 0.7 else _keys("n")
    yield Move(command_action(f"cat {name}.txt"), stateful=None)


def _pager(random: Random, name: str) -> Iterator[Move]:
    yield _run(f"seq {random.randint(1, 50)} {random.randint(130, 200)} > {name}.log", "read_only")
    yield _keys(f"less {name}.log\n")
    yield _keys(random.choice(["Space", "G", "Down", f"/{random.randint(90, 130)}\n"]))
    yield _keys("q")


def _question(random: Random, name: str) -> Iterator[Move]:
    yield _keys(f"read -p 'Enter {name}: ' {name}\n", stateful=False)
    yield _keys(phrase(random) + "\n")
    yield _recall(f'echo "{random.choice(WORDS)} ${name}"')
    yield _keys("Up", "Enter")


def _interrupt(random: Random, name: str) -> Iterator[Move]:
    yield _keys(f"sleep {random.randint(100, 900)}\n")
    if random.random() < 0.5:
        yield _keys("C-c")
        yield _recall("echo $?")
    else:
        yield _keys("C-z")
        yield _recall("jobs")
        yield _keys("fg\n", "C-c")


def _wait(random: Random, name: str) -> Iterator[Move]:
    yield Move(keys_action(f"sleep 2; echo {name} {random.choice(WORDS)}\n", duration=0.1))
    yield Move(keys_action("", duration=5), stateful=True)
    yield _run(random.choice(["date", "date +%F", "whoami", f"echo $(({random.randrange(99)} * 7))"]))


SCENES: list[Callable[[Random, str], Iterator[Move]]] = [
    _pipelines,
    _git,
    _script,
    _interpreter,
    _editor,
    _pager,
    _question,
    _interrupt,
    _wait,
]


def explore_widely(opening: Opening, random: Random) -> Moves:
    scenes = zip(random.sample(SCENES, 3), random.sample(WORDS, 3), strict=True)
    return scripted(move for scene, name in scenes for move in scene(random, name))
