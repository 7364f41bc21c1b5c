import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nextstate.data.trajectory import read_trajectories
from nextstate.inference.world_model import Answer
from tests.serving.servers import Stalling, history, serving, until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; <script>document.title=1</script>'


def answer(trajectory):
    action = trajectory.turns[-1].action
    return Answer(None, raw=MARKUP) if action == "fail" else Answer(history(trajectory), f"Thinking of {action}")


@pytest.fixture(scope="module")
def browser(need_program):
    need_program("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        launched = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=os.geteuid() != 0
        )
        expect.set_options(timeout=30_000)
        yield launched
        launched.close()


def test_a_user_unlocks_acts_forks_stops_and_saves_and_markup_stays_text(browser, tmp_path):
    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    def act(action, *observations):
        page.get_by_label("Action", exact=True).fill(action)
        press("Act")
        expect(page.locator(".observation")).to_have_text(list(observations))

    model, requested, errors = Stalling(answer), [], []
    with serving(model, key="secret") as http:
        page = browser.new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(http.url)
        page.get_by_label("API key").fill("wrong")
        press("Unlock")
        expect(page.get_by_role("alert")).to_contain_text("not the server's API key")
        page.get_by_label("API key").fill("secret")
        press("Unlock")
        expect(page.locator("#domain")).to_have_text("Simulating terminal")

        page.get_by_label("Domain").fill("<i>shop</i>")
        page.get_by_label("Initial state").fill(MARKUP)
        page.get_by_label("Hidden state").fill("the till is empty")
        page.get_by_label("pagination").check()
        press("New episode")
        expect(page.locator("#initial-state")).to_have_text(MARKUP)
        act(MARKUP, MARKUP)
        expect(page.locator(".reasoning")).to_have_text(f"Thinking of {MARKUP}")
        expect(page.locator(".instruction")).to_contain_text("If the result is a list")
        assert "the till is empty" in model.questions[-1].trajectory.instruction
        act("fail", MARKUP)
        expect(page.get_by_role("alert")).to_contain_text("<b>bold</b>")
        expect(page.get_by_label("Action", exact=True)).to_have_value("fail")
        assert (page.locator("body :is(img, b, i, script)").count(), page.title()) == (0, "nextstate simulator")
        page.get_by_label("Reasoning").uncheck()
        expect(page.locator(".reasoning")).to_be_hidden()

        press("Reset")
        act("a", "a")
        press("Fork")
        act("b", "a", "a|b")
        press("Undo")
        act("stall", "a", "")
        until(lambda: model.stalled)
        press("Stop")
        until(model.stalled[0].cancelled)
        act("c", "a", "a|c")
        with page.expect_download() as download:
            press("Download")
        download.value.save_as(tmp_path / "episode.jsonl")
        assert [history(each) for each in read_trajectories(tmp_path / "episode.jsonl")] == ["a|c"]
        press("Close")
        expect(page.get_by_role("navigation").get_by_role("button")).to_have_count(2)
        page.get_by_label("Action", exact=True).fill("d")
        page.keyboard.press("Enter")
        expect(page.locator(".observation")).to_have_text(["a", "a|d"])

        page.reload()
        until(lambda: not http.get("/v1/status", headers={"Authorization": "Bearer secret"}).json()["episodes"])
        assert (errors, [url for url in requested if not url.startswith(http.url)]) == ([], [])
        page.close()
