import os
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from nextstate import Simulator
from nextstate.data.messages import Evidence
from nextstate.data.prompting import Start
from nextstate.data.trajectory import read_trajectories
from nextstate.endpoint.reply import ContextFull
from nextstate.inference.world_model import Answer
from nextstate.serving.episodes import EpisodeOptions
from tests.chat_server import ChatServer, Raw, completion, tagged
from tests.scripted import Scripted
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


class User:
    def __init__(self, page):
        self.page, self.agrees, self.asked = page, True, []
        self.field, self.alert = page.get_by_label("Action", exact=True), page.get_by_role("alert")
        page.on("dialog", lambda box: (self.asked.append(box.message), box.accept() if self.agrees else box.dismiss()))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def act(self, action, *observations):
        self.field.fill(action)
        self.press("Act")
        self.sees(*observations)

    def sees(self, *observations):
        expect(self.page.locator(".observation")).to_have_text(list(observations))

    def settings(self):
        expect(self.page.locator("#setup")).to_be_visible()
        if not self.page.locator("#settings").is_visible():
            self.page.get_by_text("Settings", exact=True).click()


@pytest.fixture(params=[(1280, 800), (390, 700)], ids=["laptop", "phone"])
def user(browser, request):
    with browser.new_context(viewport=dict(zip(("width", "height"), request.param, strict=True))) as context:
        page, requested, errors = context.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield User(page)
        assert (errors, [url for url in requested if not url.startswith("http://127.0.0.1:")]) == ([], [])


def test_a_user_unlocks_acts_forks_and_stops_and_markup_stays_text(user):
    page, model = user.page, Stalling(answer)
    with serving(model, key="secret") as http:
        page.goto(http.url)
        for key, words in {"wrong": "not the server's API key", "\u201csecret\u201d": "curly quotes"}.items():
            page.get_by_label("API key").fill(key)
            user.press("Unlock")
            expect(user.alert).to_contain_text(words)
        page.get_by_label("API key").fill("secret")
        user.press("Unlock")
        expect(page.locator("#domain")).to_have_text("Simulating terminal")
        for name in ("Act", "Undo", "Fork", "Close"):
            expect(user.button(name)).to_be_in_viewport(ratio=1)

        user.settings()
        page.get_by_label("Domain").fill("<i>shop</i>")
        page.get_by_label("Initial state").fill(MARKUP)
        page.get_by_label("Hidden state").fill("the till is empty")
        page.get_by_label("pagination").check()
        user.press("New episode")
        expect(page.locator("#initial-state")).to_have_text(MARKUP)
        user.act(MARKUP, MARKUP)
        expect(page.locator(".reasoning")).to_have_text(f"Thinking of {MARKUP}")
        expect(page.locator(".instruction")).to_contain_text("If the result is a list")
        assert "the till is empty" in model.questions[-1].trajectory.instruction
        user.act("fail", MARKUP)
        expect(user.alert).to_contain_text("no usable answer")
        assert "<b>" not in user.alert.inner_text() and "<b>bold</b>" in user.alert.text_content()
        expect(user.field).to_have_value("fail")
        assert (page.locator("body :is(img, b, i, script)").count(), page.title()) == (0, "nextstate simulator")
        page.get_by_label("Reasoning").uncheck()
        expect(page.locator(".reasoning")).to_be_hidden()

        user.agrees = False
        user.press("Reset")
        user.sees(MARKUP)
        user.agrees = True
        user.press("Reset")
        user.act("a", "a")
        user.press("Fork")
        user.act("b", "a", "a|b")
        user.press("Undo")
        user.act("stall", "a", "")
        until(lambda: model.stalled)
        user.field.fill("meanwhile")
        user.press("Stop")
        until(model.stalled[0].cancelled)
        user.field.press("ArrowUp")
        expect(user.field).to_have_value("stall")
        user.act("c", "a", "a|c")
        user.button("Close").dblclick()
        expect(page.get_by_role("navigation").get_by_role("button")).to_have_count(2)
        user.press("Episode 1")
        expect(page.get_by_label("Hidden state")).to_have_value("")
        user.press("Episode 2")
        expect(page.get_by_label("Hidden state")).to_have_value("the till is empty")

        page.evaluate("sessionStorage.apiKey = 'since changed'")
        user.act("d", "a")
        page.get_by_label("API key").fill("secret")
        user.press("Unlock")
        expect(page.get_by_label("API key")).to_be_hidden()
        user.field.press("Enter")
        user.sees("a", "a|d")


def test_episodes_survive_a_reload_the_servers_forgetting_a_lost_reply_and_a_download(user, tmp_path):
    page, model = user.page, Stalling(answer)
    with serving(model, defaults=EpisodeOptions(domain="notes")) as http:
        page.goto(http.url)
        user.act("a", "a")
        page.reload()
        user.sees("a")
        (name,) = page.evaluate("Object.values(localStorage).flatMap(JSON.parse).map((each) => each.id)")
        http.delete(f"/v1/episodes/{name}").raise_for_status()
        user.act("b", "a", "a|b")

        page.route("**/step", lambda route: (route.fetch(), route.abort()), times=1)
        user.act("c", "a", "a|b")
        expect(user.alert).to_contain_text("does not answer")
        asked = len(model.questions)
        user.press("Act")
        user.sees("a", "a|b", "a|b|c")
        assert len(model.questions) == asked
        page.route("**/step", lambda route: (route.fetch(), route.abort()), times=1)
        user.act("lost", "a", "a|b", "a|b|c")
        expect(user.alert).to_be_visible()
        user.press("Undo")
        user.act("d", "a", "a|b", "a|b|d")

        with page.expect_download() as download:
            user.press("Download")
        download.value.save_as(file := tmp_path / "episode.jsonl")
        assert [history(each) for each in read_trajectories(file)] == ["a|b|d"]
        user.press("Close")
        user.sees()
        user.settings()
        page.get_by_label("Open a downloaded episode").set_input_files(file)
        user.sees("a", "a|b", "a|b|d")
        user.act("e", "a", "a|b", "a|b|d", "a|b|d|e")


def test_the_page_suggests_actions_and_shows_how_far_to_trust_an_answer(user):
    def rated(trajectory):
        if len(trajectory.turns) > 2:
            raise ContextFull("too long")
        action = trajectory.turns[-1].action
        if "find" in action:
            return Answer(action, source="recorded", confidence=0.97, evidence=(Evidence("day-1", 0, "find", MARKUP),))
        return Answer("nonsense", confidence=0.04)

    properties = {"text": {"type": "string"}, "limit": {"type": "integer"}, "order": {"enum": ["new", "old"]}}
    tools = [{"name": "find", "parameters": {"properties": properties, "required": ["text"]}}]
    page, model = user.page, Scripted(rated, {"notes": Start(tools=tools)})
    with serving(model, examples={"notes": ["list all"]}) as http:
        page.goto(http.url)
        user.press("list all")
        user.press("Act")
        expect(page.locator(".guess .provenance")).to_have_text(
            "A guess, and probably wrong. Written by the model, 4% sure"
        )
        page.get_by_text("Call a tool").click()
        page.get_by_label("text", exact=True).fill("12")
        page.get_by_label("limit").fill("three")
        user.press("Call")
        expect(user.alert).to_contain_text("Write limit as JSON")
        page.get_by_label("limit").fill("3")
        user.press("Call")
        user.sees("nonsense", '{"name":"find","arguments":{"text":"12","limit":3}}')
        expect(page.locator(".provenance").last).to_have_text("Recorded in the logs, 97% sure")
        expect(user.field).not_to_be_focused()
        page.get_by_text("1 logged turn behind it").click()
        expect(page.locator(".evidence pre")).to_have_text(f"find\n{MARKUP}")
        user.press("Call")
        expect(page.locator(".forgotten")).to_have_count(1)
        assert page.locator("select[name=domain] option").all_text_contents() == ["notes"]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_model_at_a_url_that_refuses_fails_or_hangs_loses_nothing(user):
    replies, release = [completion(tagged("fine"), reasoning_content="Why not")], threading.Event()

    def reply(request):
        return release.wait(60) and tagged("late") if replies[-1] == "hang" else replies[-1]

    with (
        ChatServer(reply) as upstream,
        Simulator(upstream.url, model_name="m") as simulator,
        serving(simulator) as http,
    ):
        user.page.goto(http.url)
        user.act("a", "fine")
        expect(user.page.locator(".provenance")).to_contain_text("confidence unknown")
        expect(user.page.locator(".reasoning")).to_have_text("Why not")
        for status, words in {401: "valid key", 500: "does not answer", 400: "no usable answer"}.items():
            replies.append(Raw(status))
            user.act("b", "fine")
            expect(user.alert).to_contain_text(words)
        replies.append("hang")
        user.act("b", "fine", "")
        user.press("Stop")
        replies.append(tagged("back"))
        user.act("b", "fine", "back")
        release.set()  # only now: a reply that beat the Stop to the server would rightly count
