"""Run a real environment in its own process, so that a hang or a crash loses only one episode.

`Isolated` starts this module as a keeper process, which forks the worker that runs the environment. The keeper adopts
every orphan below it. When the worker or the recorder ends, for any reason, it kills them all and removes their
temporary files.
"""

import ctypes
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from random import Random
from typing import Any

import psutil

from nextstate.envs.environment import Opening
from nextstate.envs.policy import Moves
from nextstate.envs.real import EnvironmentFailed, RealEnvironment
from nextstate.errors import UserError

CALL_SECONDS = 180
PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 3


class Isolated(RealEnvironment):
    """Runs a copy of `original`, which is never started itself. Any thread may call `close`, and that is final."""

    def __init__(self, original: RealEnvironment, seconds: float = CALL_SECONDS) -> None:
        self.domain, self.options, self.live = original.domain, original.options, original.live
        self.faults = original.faults
        self._original, self.seconds = original, seconds
        self._lock = threading.Lock()
        self._closed = False
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    def reset(self, seed: int = 0) -> Opening:
        with self._lock:
            if not self._worker and not self._closed:
                self._start()
        return self._call("reset", seed)

    def step(self, action: str) -> str:
        return self._call("step", action)

    def set_fault(self, fault: str, active: bool) -> None:
        self._call("set_fault", fault, active)

    def explore(self, opening: Opening, random: Random) -> Moves:
        return self._original.explore(opening, random)

    def expand(self, text: str) -> str:
        return self._original.expand(text)

    def output(self, observation: str) -> str:
        return self._original.output(observation)

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            # A new session keeps Ctrl-C from the keeper, so that the recorder can shut it down cleanly.
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "nextstate.envs.isolated", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._worker = keeper, ours
        ours.send(sys.path)
        ours.send((type(self._original), self.options.model_dump()))

    def _call(self, method: str, *arguments: Any) -> Any:
        if not (worker := self._worker):
            raise EnvironmentFailed("the environment is not running")
        connection = worker[1]
        try:
            connection.send((method, arguments))
            answered = connection.poll(self.seconds)
            reply = connection.recv() if answered else EnvironmentFailed(f"no answer within {self.seconds:g} s")
        except (EOFError, OSError):
            reply = EnvironmentFailed("the environment's process ended")
        if isinstance(reply, Exception):
            self._stop()
            raise reply
        result, self.failed = reply
        return result

    def _stop(self) -> None:
        with self._lock:
            if self._worker:
                keeper, connection = self._worker
                connection.close()
                keeper.communicate()
                self._worker = None

    def close(self) -> None:
        self._closed = True
        self._stop()


def _serve(connection: Connection) -> None:
    """In the worker: call the environment's methods as the recorder asks, and send back the results."""
    sys.path[:] = connection.recv()
    kind, options = connection.recv()
    environment = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                environment = environment or kind(**options)
                reply = (getattr(environment, method)(*arguments), environment.failed)
            except (UserError, EnvironmentFailed) as error:
                connection.send(type(error)(str(error)))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                connection.send(EnvironmentFailed(f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"))
            else:
                connection.send(reply)
    if environment:
        environment.close()


def _keep(worker: int) -> None:
    """Return when the worker has ended, or shortly after the recorder has closed our standard input."""
    deadline = float("inf")
    while time.monotonic() < deadline:
        # Adopted orphans are collected here too, or each episode would leave a zombie.
        while ended := os.waitpid(-1, os.WNOHANG)[0]:
            if ended == worker:
                return
        if deadline < float("inf"):
            time.sleep(0.02)
        elif select.select([sys.stdin], [], [], 0.2)[0]:
            deadline = time.monotonic() + GRACE_SECONDS


def _main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    scratch = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="nextstate-")
    if not (worker := os.fork()):
        _serve(connection)
        return
    connection.close()
    _keep(worker)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main()
