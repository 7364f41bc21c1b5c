"""The open explorer, the corpus that it recorded, and the everyday commands that it must not have written."""

import re
import string
from collections import Counter
from importlib.resources import files
from itertools import islice

import pytest

from benchmarks.everyday.__main__ import applies, read_set
from nextstate.data.actions import command_action, typed_text
from nextstate.data.prompting import common_starts
from nextstate.data.trajectory import read_trajectories

CORPUS = files("nextstate.data") / "corpora" / "terminal-open.jsonl.xz"
MORE = files("nextstate.data") / "corpora" / "terminal-open-more.jsonl.xz"
DEPENDS_ON_THE_MACHINE = re.compile(r"ls -l|find |grep -r|which |file |tmp")


@pytest.fixture(scope="module")
def corpus():
    return list(islice(read_trajectories(CORPUS), 3000))


def commands(trajectory):
    return [typed_text(turn.action).removesuffix("\n") for turn in trajectory.turns]


def test_the_vocabulary_is_open(corpus):
    assert CORPUS.stat().st_size + MORE.stat().st_size < 5_000_000
    earlier, later = (
        " ".join(line for each in part for line in commands(each)) for part in (corpus[:-50], corpus[-50:])
    )
    known, words = set(re.findall(r"\w+", earlier)), set(re.findall(r"\w+", later))
    assert len(words - known) > 0.2 * len(words)
    assert set(earlier) >= set(string.ascii_letters + string.digits + string.punctuation)
    programs = Counter(line.split()[0] for each in corpus for line in commands(each))
    assert sum(count >= 10 for count in programs.values()) >= 40


def test_durations_vary_but_a_simulator_still_finds_its_default(corpus):
    assert (
        len({turn.action.rpartition(":")[2] for each in corpus for turn in each.turns if "duration" in turn.action})
        > 50
    )
    assert common_starts(corpus)["terminal"].keystroke_seconds == 5


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(cp|mv): '.*' are the same file",
        r"^(cp|mv): cannot stat .*\n~\$\ncat \S+\n",  # a look at a file after a copy that failed
        r"^cat: (\S+): No such.*\n~\$\necho .* >> \1\n",  # an append that makes the file
        r"^ls\n.*'\w+ \w+\.\w+'",
        r"^cat \S+\n.*[à-ÿ]",
        r"^cat \S+\n.*[一-龠]",
    ],
)
def test_the_corpus_has_mistakes_and_unusual_names(corpus, pattern):
    screens = ("\n".join(turn.observation for turn in each.turns) for each in corpus)
    assert any(re.search(pattern, screen, re.MULTILINE) for screen in screens)


@pytest.mark.parametrize(("seed", "file"), [(0, CORPUS), (1, MORE)], ids=["first", "more"])
def test_a_new_sandbox_for_each_episode_records_it_again(record, seed, file):
    recorded = record("terminal", "--episodes", 12, "--seed", seed, "--set", "explorer=open", "--set", "replays=0")
    recorded.sort(key=lambda each: each.meta["seed"])
    for ours, shipped in zip(recorded, islice(read_trajectories(file), 12), strict=True):
        for turn, expected in zip(ours.turns, shipped.turns, strict=True):
            assert turn.action == expected.action
            assert turn == expected or DEPENDS_ON_THE_MACHINE.search(turn.action)


def test_a_kept_sandbox_forgets_the_last_episode(start):
    terminal = start("terminal", keep_sandbox=True)
    terminal.step(command_action("mkdir -p a/b /tmp/c; touch .d; export E=1; chmod 0 a; cd /tmp/c"))
    terminal.reset()
    question = "ls -A; ls -d /tmp/c 2>/dev/null; echo [$E]"
    assert terminal.step(command_action(question)) == f"{question}\n[]\n~$"


def test_the_everyday_sets_are_not_the_explorers(corpus):
    """Short commands such as `cd ..` and `ls` must recur. A long one, or a long run of three, would be a copy."""
    episodes = [*read_set("everyday"), *read_set("wider")]
    assert sum(map(len, read_set("everyday"))) >= 300

    def passages(lines):
        runs = ("\n".join(lines[start : start + 3]) for start in range(len(lines)))
        return {text for text in [*lines, *runs] if len(text) > 32}

    ours = {passage for each in corpus for passage in passages(commands(each))}
    assert [passage for lines in episodes for passage in passages(lines) if passage in ours] == []


def test_only_intercode_commands_that_need_nothing_of_its_machine_apply():
    assert applies('find . -name "*.php" | xargs cat | wc -l')
    for command in ("ls /etc", "find testbed -type f", "ls | md5sum", "echo $(date)", "ls; curl x", ""):
        assert not applies(command), command
