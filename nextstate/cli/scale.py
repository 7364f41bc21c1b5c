"""`nextstate scale`: a few real trajectories into many starts for `record --model`."""

from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import typer

from nextstate.cli.options import Writer, WriterModel, check_not_an_input, open_writer
from nextstate.errors import UserError
from nextstate.progress import notice


def scale(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Trajectories or logs of one domain.")],
    out: Annotated[Path, typer.Option(help="The file of starts. Those already in it are kept.", dir_okay=False)],
    count: Annotated[int, typer.Option(min=1, max=100_000, help="How many starts.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Different seeds give different starts.")] = 0,
    writer: Writer = "",
    writer_model: WriterModel = "",
) -> None:
    """Turn a few real trajectories into many initial states and tasks. Run again, it resumes."""
    from nextstate.envs.recorder import produce
    from nextstate.evaluation.inputs import gather_trajectories
    from nextstate.synthesis import scaling

    check_not_an_input(out, data)
    with open_writer(writer, writer_model) as endpoint:
        # Earlier starts may lie in a folder of DATA, and an id must not depend on them.
        sources = [each for each in gather_trajectories(data, seed, None, out) if each.source != "scaled"]
        if len(domains := sorted({source.domain for source in sources})) != 1:
            raise UserError(f"scale the episodes of one domain at a time; these hold: {', '.join(domains) or 'starts'}")
        settings = sha256(b"".join([writer_model.encode(), *(source.to_line() for source in sources)]))
        prefix = f"{domains[0]}-start-{settings.hexdigest()[:8]}"
        if endpoint:
            jobs = scaling.examples(sources, count, seed, prefix)
            summary = produce("scale", [partial(scaling.written_start, endpoint)] * endpoint.concurrency, jobs, out)
        else:
            jobs = scaling.varied_starts(sources, count, seed, prefix)
            summary = produce("scale", [lambda start: start], jobs, out)
    notice(
        f"{out}: {summary.recorded:,} starts written from {min(len(sources), len(jobs)):,} trajectories, "
        f"{summary.kept:,} already there, {summary.lost:,} lost"
    )
    if len(jobs) < count:
        notice(f"warning: renaming and cutting give only {len(jobs):,} different starts. For more, pass --writer")
