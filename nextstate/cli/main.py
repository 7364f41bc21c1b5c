"""The `nextstate` program: the table of commands, and the one place where a user's mistake becomes an exit code."""

import atexit
import os
import sys

import typer

from nextstate.cli.evaluate import benchmark, critic, evaluate, improve_template
from nextstate.cli.import_logs import import_logs, proxy
from nextstate.cli.inspect import inspect
from nextstate.cli.record import export, record, scale, world
from nextstate.cli.simulate import serve, simulate, train_agent
from nextstate.cli.training import ablate, convert, doctor, job, plan, prepare, run, train
from nextstate.errors import Interrupted, UserError
from nextstate.machine import set_thread_waiting
from nextstate.progress import notice

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(run)
app.command()(train)
app.command()(prepare)
app.command()(record)
app.command()(proxy)
app.command("import")(import_logs)
app.command()(inspect)
app.command("eval")(evaluate)
app.command()(benchmark)
app.command()(ablate)
app.command()(improve_template)
app.command()(simulate)
app.command()(serve)
app.command()(critic)
app.command()(scale)
app.command()(world)
app.command()(export)
app.command()(train_agent)
app.command(context_settings={"allow_extra_args": True})(convert)
app.command()(plan)
app.command()(job)
app.command()(doctor)


@app.callback()
def _root() -> None:
    """Train a language world model from agent logs, measure it, and use it as a simulator."""


def main() -> None:
    set_thread_waiting(training=sys.argv[1:2] in (["run"], ["train"]))
    status = 1
    if "RANK" in os.environ:
        atexit.register(lambda: _leave(status))  # the first to be registered, so the last to run
    try:
        app(prog_name="nextstate")
    except SystemExit as end:
        status = int(end.code or 0)
    except (UserError, OSError) as error:
        notice(f"error: {error}")
    except Interrupted as stop:
        notice(str(stop))
        status = Interrupted.EXIT_CODE
    sys.exit(status)


def _leave(status: int) -> None:
    """End a rank before Python takes itself apart.

    A device mesh keeps gloo's threads alive after their group is destroyed. One that frees a tensor while Python is
    finalising aborts the process, and a scheduler would take a finished or saved stage for a failed one.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
