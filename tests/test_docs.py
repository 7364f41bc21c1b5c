"""The manual against the code: its flags, commands, recipes, links and paths."""

import re
import shlex
from pathlib import Path
from urllib.parse import unquote

import pytest
from typer.main import get_command

from nextstate.cli.main import app
from nextstate.runs.recipe import Recipe, load_recipe

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = get_command(app).commands
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"--[a-z][a-z-]*")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text()) if language in languages]


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def reference():
    """The sections of the reference by heading. The first is that of the shared flags."""
    _, *parts = re.split(r"^## (.*)\n", prose(DOCS / "commands.md"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def flag_rows(section):
    """The flags in each row of a table, with the cell beside them."""
    return [(FLAG.findall(flags), cell.strip()) for flags, cell in re.findall(r"^\| (`--.*?) \|(.*?)\|", section, re.M)]


def test_the_reference_has_every_command():
    assert sorted(list(reference())[1:]) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_a_commands_flags_and_defaults(name):
    sections = reference()
    options = {flag: each for each in COMMANDS[name].params for flag in each.opts + each.secondary_opts}
    options = {flag: each for flag, each in options.items() if flag.startswith("--")}
    usage = FLAG.findall(re.search(rf"`nextstate {name}\b.*?`", sections[name])[0])
    shared = FLAG.findall("".join(re.findall(r"^Shared:.*", sections[name], re.MULTILINE)))
    rows = flag_rows(sections[name])

    assert set(usage) == {flag for flag, each in options.items() if each.required}
    assert sorted(usage + shared + [flag for flags, _ in rows for flag in flags]) == sorted(options)
    assert set(shared) <= {flag for flags, _ in flag_rows(next(iter(sections.values()))) for flag in flags}
    for flags, written in rows:
        default = options[flags[0]].default
        if len(flags) == 1 and not isinstance(default, bool) and default not in (None, ""):
            assert written.strip("`") == str(default).removesuffix(".0"), flags


@every_page
def test_commands_parse_and_their_recipes_load(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    for code in (code for each in PAGES for code in blocks(each, "toml")):
        if named := re.match(r"# (\S+\.toml)\n", code):
            Path(named[1]).write_text(code)
    shell = "".join(blocks(page, "", "sh", "bash", "console")).replace("\\\n", " ")
    for line in re.findall(r"\bnextstate +([a-z].*)", shell):
        name, *words = shlex.split(line, comments=True)
        command = COMMANDS[name]
        given, left_over, _ = command.make_parser(command.context_class(command)).parse_args(words)
        assert not left_over, line
        assert [each.name for each in command.params if each.required and not given.get(each.name)] == [], line
        if "recipes" in given:
            load_recipe([each for each in given["recipes"] if not each.startswith("runs/")], given.get("settings", []))


@every_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r'(?:\]\(|\bsrc=")([^\s)"]+)', re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            name, _, anchor = link.partition("#")
            target = page.parent / unquote(name) if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert broken == []


@pytest.mark.parametrize("name", ["docs/report-map.md", "docs/architecture.md", "CONTRIBUTING.md"])
def test_named_paths_exist(name):
    paths = re.findall(r"`([\w.-]+/[\w./-]*)`", prose(ROOT / name))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "nextstate" / path).exists()] == []


def recipe_keys(settings=Recipe, prefix=""):
    """Those of `model.shape` are Qwen's own, and those of `data.pools` stand in its default."""
    for name, field in settings.model_fields.items():
        if hasattr(field.annotation, "model_fields") and prefix + name not in ("model.shape", "data.pools"):
            yield from recipe_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def test_every_recipe_key_is_documented():
    """In full, or by its last part in a table whose heading or header names its section."""
    documented = set()
    for page in DOCS.glob("*.md"):
        documented.update(re.findall(r"`([\w.]+)`", prose(page)))
        for part in re.split(r"^(?=#|\| `\[)", prose(page), flags=re.MULTILINE):
            sections = re.findall(r"`\[([\w.]+)\]`", part.partition("\n")[0])
            names = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*?\|", part, re.MULTILINE)))
            documented.update(f"{section}.{name}" for section in sections for name in names)
    assert [key for key in recipe_keys() if key not in documented] == []
