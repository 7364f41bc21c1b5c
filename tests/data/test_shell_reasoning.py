import re
from importlib.resources import files
from itertools import islice

import pytest

from nextstate.data.actions import command_action, plain
from nextstate.data.loss_mask import content
from nextstate.data.shell_reasoning import facts_by_turn, shell_written
from nextstate.data.shell_state import FollowedShell
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories


def session(*commands):
    """A command may be followed by ` => ` and its output."""
    pairs = (each.partition(" => ")[::2] for each in commands)
    turns = [Turn(action=command_action(line), observation=f"{line}\n{output}\n~$") for line, output in pairs]
    return Trajectory(id="one", domain="terminal", turns=turns)


@pytest.mark.parametrize(
    ("commands", "reasoning", "turns"),
    [
        (["echo 'a b' > f", "mv f g", 'echo "c" >> g', "wc -l g"], "g < f\n1 a b\n2 c", {0, 1, 2}),
        (["echo a > f", "cp f g", "echo b > f", "cat g"], "g < f\n1 a", {0, 1}),
        (["mkdir d", "printf 'x\\ny\\n' > d/f", "cd d", "sed -i 's/x/z/' f", "cat f | sort"], "f\n1 z\n2 y", {1, 3}),
        (["touch b a c", "rm a", "mkdir -p d/e", "ls"], ".: b c d", {0, 1, 2}),
        (["echo a > f", "mv f d/ => mv: cannot move 'f' to 'd/': Not a directory", "cat f"], "f\n1 a", {0}),
        (["X=1", 'echo "$X" > f', "echo $X"], "X=1", {0}),
        (["seq 2 > f", "head f"], "f\n?", {0}),
        (["seq 2 > f", "cat f => 1\n2", "head f"], "f\n1 1\n2 2", {0}),
        (["echo a > f", "echo b > f && cat f"], "", set()),
        (["echo $(date) > f", "echo $HOME > g", "printf '%s' a > h", "cat f g h"], "f\n?\ng\n?\nh\n?", {0, 1, 2}),
        (["cat > f <<'EOF'\nrm f\nEOF\necho b >> f", "cat f"], "f\n1 rm f\n2 b", {0}),
        (["echo b >&2", "mkdir -m 755 d", "ls"], ".: d", {1}),
        (["echo 'open", "echo a >", "cp", "| ; > >>", "cat nothing"], "", set()),
    ],
)
def test_the_reasoning_gives_the_state_of_what_a_command_reads(commands, reasoning, turns):
    assert shell_written(session(*commands))[-1] == reasoning
    assert {turn for fact in facts_by_turn(session(*commands))[-1] for turn in fact.turns} == turns


def test_the_reasoning_never_reads_the_answer():
    assert shell_written(session("seq 2 > f", "cat f => secret")) == ["", "f\n?"]


def test_the_followed_state_agrees_with_the_real_shell():
    agreed = []
    for episode in islice(read_trajectories(files("nextstate.data") / "corpora/terminal-open.jsonl.xz"), 400):
        state = FollowedShell()
        for turn in episode.turns:
            shown = re.fullmatch(r"cat (\S+)", plain(turn.action))
            entry = shown and "error" not in turn.tags and state.entries.get(state.path(shown[1]))
            if entry and entry.lines is not None:
                agreed.append(entry.lines == tuple(content(turn)[1].splitlines()))
            state.add(turn)
    assert len(agreed) > 300 and sum(agreed) > 0.98 * len(agreed)
