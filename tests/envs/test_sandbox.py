import socket
import time

import pytest

from nextstate.envs import sandbox
from nextstate.envs.real import EnvironmentFailed
from nextstate.envs.registry import make_environment
from nextstate.envs.sandbox import require
from nextstate.errors import UserError
from tests.envs.processes import assert_all_end, descendants, eventually


@pytest.fixture
def shell(need_program):
    need_program("bwrap")
    started = []

    def shell(script, **options):
        started.append(sandbox.Sandbox(["bash", "-c", f"exec 2>&1; {script}"], **options))
        return started[-1]

    yield shell
    for box in started:
        box.close()


def first_line(box):
    return box.read_line(time.monotonic() + 60).decode()


def test_a_server_of_ours_is_out_of_reach(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        box = shell(f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}; echo sent")
        assert "refused" in first_line(box)


def test_our_files_and_variables_are_not_there(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTSTATE_TEST_MARK", "private-value")
    (tmp_path / "private").write_text("text")
    assert "No such file" in first_line(shell(f"cat {tmp_path}/private"))
    assert first_line(shell("cat /proc/*/environ 2>/dev/null | grep -ac private-value")) == "0"
    assert first_line(shell("ls -A ~ | wc -l")) == "0"


def test_only_home_and_tmp_can_be_written(shell, tmp_path):
    script = f"for folder in / /usr /etc /dev {tmp_path} ~ /tmp; do [ -w $folder ] && echo -n $folder,; done; echo"
    assert first_line(shell(script, mounts=[tmp_path])) == "/home/user,/tmp,"


def test_the_disk_is_limited(shell, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_DISK", 1 << 20)
    assert "No space left" in first_line(shell("for n in 1 2 3; do head -c 600K /dev/zero > $n; done; echo fits"))


def test_too_many_processes_end_it(shell, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_PROCESSES", 10)
    with pytest.raises(EnvironmentFailed, match="more than 10 processes"):
        first_line(shell("for n in {1..14}; do sleep 100 & done; wait"))


def test_too_much_memory_in_all_ends_it(shell, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_MEMORY", 100 << 20)
    hog = "python3 -c 'import time; kept = b\"x\" * (50 << 20); time.sleep(100)'"
    with pytest.raises(EnvironmentFailed, match="100 MiB of memory"):
        first_line(shell(f"for n in 1 2 3; do {hog} & done; wait"))


def test_closing_ends_daemons_too(shell):
    before = descendants()
    box = shell("(setsid sleep 100 &); echo started; sleep 100")
    first_line(box)
    eventually(lambda: len(descendants() - before) >= 4)
    started = descendants() - before
    box.close()
    assert_all_end(started)


@pytest.mark.parametrize("domain", ["terminal", "swe", "mcp", "os"])
def test_without_a_sandbox_nothing_runs(domain, monkeypatch, need_program):
    need_program("bwrap")
    # Not `sandboxed`: a domain that is first imported here would keep the stand-in for every later test.
    attempt = sandbox._try
    monkeypatch.setattr(sandbox, "_try", lambda _: attempt(["sh", "-c", "echo no namespaces >&2; exit 1"]))
    sandbox.check_sandbox.cache_clear()
    with pytest.raises(UserError, match="never run without one: no namespaces"):
        make_environment(domain)


def test_a_missing_program_gets_its_install_command():
    with pytest.raises(UserError, match=r"cannot find absent-program\..*apt-get install its-package$"):
        require({"sh": "dash", "absent-program": "its-package"})
