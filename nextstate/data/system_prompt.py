"""Templates of the system prompt: the shipped ones, the variants that each stage trains on, and users' own.

A template is known by a shipped name or by its Jinja source. A user's file is read at once, and from then on its source
travels with the recipe and the model. So a model from elsewhere can bring one, and all are run in Jinja's sandbox.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nextstate.errors import UserError

Template = str
"""`full`, `compact`, a file that ends in `.jinja`, or the source of one."""

CPT = "variants/cpt"
SFT = tuple(f"variants/sft-{number}" for number in range(10))
TEACHER = "variants/teacher"
MOST_CHARACTERS = 100_000
SHIPPED = ("full", "compact", CPT, *SFT, TEACHER)
_PROBE: dict[str, Any] = {
    "action_space": "\0action_space",
    "tools": ["\0tools"],
    "tool_names": ["\0tools"],
    "initial_state": "\0initial_state",
    "demonstrations": [("", "\0demonstrations")],
    "instruction": "\0instruction",
}


def for_cpt(template: Template) -> Template:
    """The template for CPT. `full` has other wordings in each stage, so that a model does not depend on one."""
    return CPT if template == "full" else template


def for_sft(template: Template) -> tuple[Template, ...]:
    return SFT if template == "full" else (template,)


def is_file(template: Template) -> bool:
    return template.lower().endswith(".jinja") and not _is_source(template)


def resolve(template: Template) -> Template:
    """Return a shipped template's name, or the checked source of any other, reading it if it is a file."""
    origin = "the template"
    if is_file(template):
        origin, template = template, _read(Path(template).expanduser())
    elif template in SHIPPED:
        return template
    elif not _is_source(template):
        raise UserError(f"there is no template {template!r:.80}; give full, compact or a file that ends in .jinja")
    _check(template, origin)
    return template


def source(template: Template) -> str:
    return _read(Path(__file__).parent / "templates" / f"{template}.jinja") if template in SHIPPED else template


def render(template: Template, domain: str, **parts: Any) -> str:
    """Fill in a resolved template. The caller escapes `parts`."""
    try:
        return _render(template, domain, parts)
    except Exception as error:  # a user's template may do anything
        raise UserError(f"the template fails on a trajectory of {domain}: {error}") from error


def _is_source(template: Template) -> bool:
    return "{{" in template or "{%" in template


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path} as UTF-8 text: {getattr(error, 'strerror', None) or error}") from None


@lru_cache(maxsize=32)
def _check(template: str, origin: str) -> None:
    """Raise if a template is too long, fails to render, or omits a part, which the model would then never see."""
    if len(template) > MOST_CHARACTERS:
        raise UserError(f"{origin} is longer than {MOST_CHARACTERS:,} characters; shorten it")
    try:
        shown = _render(template, "terminal", _PROBE)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{origin}, line {error.lineno}: {error.message}") from None
    except Exception as error:
        raise UserError(
            f"{origin} cannot be filled in: {error}. It is given domain, guide, {', '.join(_PROBE)}"
        ) from None
    if missing := [name for name in _PROBE if name != "tool_names" and f"\0{name}" not in shown]:
        raise UserError(f"{origin} never shows {', '.join(missing)}; add that, or start from a copy of full.jinja")


def _render(template: Template, domain: str, parts: dict[str, Any]) -> str:
    return _compiled(template).render(domain=domain, **_guide(domain), **parts).strip()


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("nextstate.data")
    return ImmutableSandboxedEnvironment(
        loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined, auto_reload=False
    )


@lru_cache(maxsize=32)
def _compiled(template: Template) -> jinja2.Template:
    if template in SHIPPED:
        return _environment().get_template(f"{template}.jinja")
    return _environment().from_string(template)


@lru_cache(maxsize=256)
def _guide(domain: str) -> dict[str, str]:
    """How a domain behaves, and its action space where a trajectory gives none."""
    known = f"domains/{domain}.jinja" in _environment().list_templates()
    module = _environment().get_template(f"domains/{domain if known else 'generic'}.jinja").module
    return {name: getattr(module, name) for name in ("guide", "usual_actions")}


def logged_turns(turns: list[tuple[str, str]], draft: str, brief: bool) -> str:
    """Actions with their observations, then the draft. Unless `brief`, a pretrained model is told what they are for."""
    return _environment().get_template("logged.jinja").render(turns=turns, draft=draft, brief=brief).rstrip()
