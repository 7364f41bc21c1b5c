import json
from itertools import islice

import pytest

from nextstate.data.importers import sources
from nextstate.data.outcomes import ReportedStatus, is_failure, outcome_of


def printed(text, flag=False):
    return f"meta=None content=[TextContent(type='text', text={text!r}, annotations=None)] isError={flag}"


def result(text, flag=False):
    return json.dumps({"content": [{"type": "text", "text": text}], "isError": flag})


TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 3'
FAILURES = [
    "<returncode>1</returncode>\n<output>\n</output>",
    "<exception>timed out</exception>\n<returncode>-1</returncode>\n<output>\n</output>",
    '{"returncode": 2, "output": ""}',
    "3 tests ran\n[exit code 1]",
    "done\n[Command finished with exit code 127]",
    "Exit code 1\nnothing",
    "Error: no seats left",
    "error",
    "MCP error -32602: Invalid arguments",
    "<tool_use_error>File has not been read yet.</tool_use_error>",
    "Failed to fetch the page",
    "Tool call timed out.",
    "User not found",
    "404 Not Found",
    "ENOENT: no such file or directory, open '/home/user/a.txt'",
    '{"error": "no such user"}',
    '{"jsonrpc": "2.0", "id": 1, "error": {"code": -32601}}',
    '{"errors": [{"message": "bad field"}]}',
    '{"success": false}',
    '{"status": "error", "message": "满了"}',
    '{"status": 404, "title": "Gone"}',
    '{"detail": "Not Found"}',
    result("the disk is full", True),
    result("Error: the flag is off"),
    printed("the disk is full", True),
    printed(result('{"error": "it\'s gone"}')),
    "step 1\n" * 900 + TRACEBACK,
    "cat a\ncat: a: No such file or directory\n~$",
    "lss\nbash: lss: command not found\n~$",
    "12\nfind: missing argument to `-exec'\n",
    "fatal: not a git repository",
    "main.c:3:5: error: expected ';'",
]
SUCCESSES = [
    "",
    f"<returncode>0</returncode>\n<output>\n{TRACEBACK}\n</output>",
    "error.log\nnotes.txt",
    "# Error handling\nRetry twice.",
    "Script completed, no errors.",
    "app.py:12:    raise ValueError('invalid id')",
    "tar: Removing leading `/' from member names",
    '{"error": null, "value": 3}',
    '{"errors": [], "ok": true}',
    '{"id": 7, "status": "failed", "error": "out of memory"}',
    '[{"job": 1, "error": "crashed"}]',
    '{"code": 450, "city": "Laval"}',
    "A search for 'permission denied' found 2 results:\n1. Fixing errors",
    result("Saved"),
    printed(result("3 files")),
    "[" * 100_000,
    "a: " * 100_000,
]


@pytest.mark.parametrize("observation", FAILURES, ids=lambda text: text[:40])
def test_failures(observation):
    assert is_failure(observation)


@pytest.mark.parametrize("observation", SUCCESSES, ids=lambda text: text[:40])
def test_successes(observation):
    assert not is_failure(observation)


def test_a_flag_is_reported_apart_from_the_wording():
    assert outcome_of(result("Error: full", True)) == ReportedStatus(failed=True, flagged=True)
    assert outcome_of(result("Error: full")) == ReportedStatus(failed=True, flagged=False)
    assert outcome_of("Error: full") == ReportedStatus(failed=True, flagged=None)


def turns(source, count=None):
    trajectories = sources.read(sources.resolve(str(source))[0], sources.ImportOptions(), sources.Tally())
    return [turn for trajectory in islice(trajectories, count) for turn in trajectory.turns]


def test_it_agrees_with_a_real_shells_exit_status():
    assert all(is_failure(turn.observation) == ("error" in turn.tags) for turn in turns("builtin:terminal", 200))


def test_the_wording_alone_mostly_agrees_with_exit_codes(shared_data):
    """Not always: a pipeline hides a failure's code, and a script may exit 1 without a word."""
    agreed = {True: [], False: []}
    for turn in turns(shared_data / "corpora" / "swe-mini-swe-agent.jsonl.gz", 30):
        if output := turn.observation.partition("<output>\n")[2].removesuffix("</output>").strip():
            failed = not turn.observation.startswith("<returncode>0<")
            agreed[failed].append(is_failure(output) == failed)
    assert all(sum(each) > 0.9 * len(each) for each in agreed.values())


@pytest.mark.parametrize("name", ["search-webdancer", "android-autodroid"])
def test_pages_that_mention_errors_are_no_failures(shared_data, name):
    assert not any(is_failure(turn.observation) for turn in turns(shared_data / "corpora" / f"{name}.jsonl.gz"))
