"""Both reports in Chromium, at the widths of a laptop and a phone."""

import json
import random
import shutil

import pytest

from nextstate.evaluation.settings import EvalSettings
from nextstate.inference.world_model import Answer, WorldModel
from nextstate.runs.report import evaluate_run
from tests.command_line import run

OUT_OF_VIEW = """elements => elements.filter(element => {
    const box = element.getBoundingClientRect();
    return !box.width || box.left < 0 || box.right > innerWidth || element.scrollWidth > element.clientWidth + 1;
}).map(element => element.textContent)"""


class Unsteady(WorldModel):
    name = "unsteady"

    def predict(self, queries, temperature=0.0, max_new_tokens=None):
        for index, query in enumerate(queries):
            draws, truth = random.Random(query.seed), query.trajectory.turns[query.turn].observation
            right = draws.random() < (confidence := draws.random() ** 0.3)
            yield index, Answer(truth if right else truth.partition("\n")[0] + "\nwrong\n~$", confidence=confidence)


@pytest.fixture(scope="module")
def reports(prepared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    shutil.copytree(prepared_data, folder / "run" / "data")
    for stage in ("cpt", "sft", "gspo"):
        (folder / "run" / stage / "model").mkdir(parents=True)
        (folder / "run" / stage / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "loss": 1}')
    settings = EvalSettings(trajectories=10, sampled_trajectories=4, log_turns=300)
    evaluate_run(folder / "run", settings, 0, lambda _: Unsteady())
    logs = next((folder / "run" / "evaluation").glob("logs-*"))
    run("eval", "none", folder / "run", "--logs", logs, "--limit", 10, "--rollout", "--out", folder / "eval")
    return {"run": folder / "run" / "report.json", "eval": folder / "eval" / "scores.json"}


@pytest.fixture(scope="module")
def browser(need_program):
    need_program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.mark.parametrize("width", [1280, 910, 390])
@pytest.mark.parametrize("kind", ["run", "eval"])
def test_a_report_opens_with_its_verdict_and_hides_nothing(reports, browser, kind, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(reports[kind].with_name("report.html").as_uri())
    verdict = page.locator("h1 + p")
    assert verdict.inner_text() == json.loads(reports[kind].read_text())["verdict"]
    assert verdict.bounding_box()["y"] < 200

    links = page.locator("nav a").evaluate_all("links => links.map(link => link.hash)")
    assert links == page.locator("h2").evaluate_all("titles => titles.map(title => '#' + title.id)")
    text = page.locator("main").inner_text().lower()
    for term in ("nearest training turn", "stateful", "silent", "trivial"):
        definition = page.locator("dt", has_text=term).inner_text().lower()
        assert text.index(term) == text.index(definition) + definition.index(term)

    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".sheet, tbody td, tbody th, .tile, figure").evaluate_all(OUT_OF_VIEW) == []
    label = page.locator("tbody td").first.evaluate("cell => getComputedStyle(cell, '::before').content")
    assert (label == '"exact match"') != page.locator("thead").first.is_visible()

    marks = [page.locator(selector).first for selector in (".sides ins", ".sides del", ".verdict.right")]
    assert len({mark.evaluate("mark => getComputedStyle(mark).backgroundColor") for mark in marks}) == 3
    page.close()
