"""The report as one HTML file, with no scripts and nothing to fetch."""

from pathlib import Path
from typing import Any

import jinja2

from nextstate.atomic import write_text
from nextstate.data.actions import plain
from nextstate.evaluation import curves, tables
from nextstate.evaluation.differences import mark


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nextstate.evaluation"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(tables=tables, mark=mark, plain=plain, plot=(curves.WIDTH, curves.HEIGHT))
    write_text(path, environment.get_template(template).render(values))
