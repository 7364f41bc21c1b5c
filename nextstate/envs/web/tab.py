"""One browser tab: its actions, and its accessibility tree as text. It never navigates away from its site."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin, urlsplit

from playwright.sync_api import Browser, Dialog, Error, Locator, Request, Route

from nextstate.data.actions import ActionError
from nextstate.envs.calls import call_function
from nextstate.envs.real import EnvironmentFailed

ACTION_MILLISECONDS = 20_000
SETTLE_SECONDS = 10
_MARK = "data-nextstate-target"
ACTIONABLE = {"link", "button", "textbox", "searchbox", "combobox", "listbox", "checkbox", "radio", "switch"}
ACTIONABLE |= {"spinbutton", "slider", "tab", "menuitem", "treeitem", "DisclosureTriangle"}
_LAYOUT = {"generic", "none", "paragraph", "LabelText", "MenuListPopup", "form", "list", "listitem", "navigation"}
_NOISE = {"InlineTextBox", "LineBreak", "ListMarker"}
_STATES = ["checked", "selected", "expanded", "disabled", "required"]


class Tab:
    def __init__(self, browser: Browser, url: str) -> None:
        self._home, self._url = url, url
        self._tree = Tree()
        self._context = browser.new_context(
            viewport={"width": 800, "height": 600},
            locale="en-US",
            timezone_id="UTC",
            accept_downloads=False,
            service_workers="block",
            reduced_motion="reduce",
        )
        self._context.set_default_timeout(ACTION_MILLISECONDS)
        self._page = self._context.new_page()
        self._session = self._context.new_cdp_session(self._page)
        self._loading: set[Request] = set()
        self.error = ""
        """What went wrong with the last action, in the browser or on the server."""
        self._dialog = ""
        self._context.route(lambda url: not self._on_site(url), self._keep_to_site)
        self._context.on("page", lambda popup: popup.close())
        self._page.on("dialog", self._accept)
        self._page.on("request", lambda request: self._loading.add(request))
        self._page.on("requestfinished", self._finished)
        self._page.on("requestfailed", self._finished)
        self._page.on("response", lambda response: self._answered(response.request, response.status))
        self.actions: dict[str, Callable[..., None]] = {
            action.__name__: action
            for action in (self.click, self.fill, self.select_option, self.press, self.goto, self.go_back)
        }

    def click(self, bid: str) -> None:
        self._element(bid).click()

    def fill(self, bid: str, value: str) -> None:
        self._element(bid).fill(value)

    def select_option(self, bid: str, option: str) -> None:
        element = self._element(bid)
        # Playwright would wait out its whole time limit for the option to appear.
        if option not in element.evaluate("element => [...element.options ?? []].map(option => option.label)"):
            raise ActionError(f"element {bid} has no option {option}")
        element.select_option(label=option)

    def press(self, bid: str, key: str) -> None:
        self._element(bid).press(key)

    def goto(self, url: str) -> None:
        try:
            url = urljoin(self._url, url)
        except ValueError:
            raise ActionError(f"{url} is not a URL") from None
        if not self._on_site(url):
            raise ActionError(f"{url} is outside this site")
        self._page.goto(url)

    def go_back(self) -> None:
        history = self._session.send("Page.getNavigationHistory")
        if not any(self._on_site(entry["url"]) for entry in history["entries"][: history["currentIndex"]]):
            raise ActionError("there is no earlier page")
        self._page.go_back()

    def act(self, action: str) -> None:
        self.error = self._dialog = ""
        try:
            call_function(action, self.actions)
        except ActionError as error:
            self.error = str(error)
        except Error as error:
            if self._page.is_closed() or "crashed" in error.message:
                raise EnvironmentFailed(f"the browser crashed: {error.message}") from None
            self.error = self.error or error.message.split("\n")[0].partition(": ")[2].removeprefix("Error: ")
        self._settle()

    def text(self) -> str:
        if self._on_site(self._page.url):
            self._url = self._page.url
            tree = self._tree.render(self._session.send("Accessibility.getFullAXTree")["nodes"])
        else:
            # Chromium's own error page, or wherever a redirect has led: nothing there can be read or acted on.
            self._tree.elements, tree = {}, "(no page)"
        notes = [f"{label}: {text}" for label, text in [("Error", self.error), ("Dialog", self._dialog)] if text]
        return "\n".join([*notes, f"URL: {self._url}", tree])

    def _element(self, bid: str) -> Locator:
        if bid not in self._tree.elements:
            raise ActionError(f"no element has the id {bid}")
        # Playwright cannot address Chromium's nodes, so the element is marked for it.
        node = self._session.send("DOM.resolveNode", {"backendNodeId": self._tree.elements[bid]})["object"]
        mark = str(time.monotonic_ns())
        function = f"function() {{ this.setAttribute('{_MARK}', '{mark}'); return this.matches(':disabled') }}"
        call = {"objectId": node["objectId"], "functionDeclaration": function}
        if self._session.send("Runtime.callFunctionOn", call)["result"].get("value"):
            raise ActionError(f"element {bid} is disabled")
        return self._page.locator(f"[{_MARK}='{mark}']")

    def _settle(self) -> None:
        """Wait until the requests, navigation and rendering that the action started have finished."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < deadline:
            # A navigation that starts meanwhile ends the evaluation with an error.
            with suppress(Error):
                self._page.wait_for_load_state()
                self._page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 20)))")
                failing = self.error.startswith("net::") and self._on_site(self._page.url) and "ABORT" not in self.error
                if not self._loading and not failing:
                    return
        # Stop waiting for requests that stay open, such as event streams, or they would delay every later action.
        self._loading.clear()

    def _on_site(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._home)[:2]

    def _is_page(self, request: Request) -> bool:
        with suppress(Error):
            return request.is_navigation_request() and request.frame == self._page.main_frame
        return False

    def _keep_to_site(self, route: Route) -> None:
        if route.request.is_navigation_request():
            if self._is_page(route.request):
                self.error = f"{route.request.url} is outside this site"
            route.abort("aborted")
        else:
            route.continue_()

    def _answered(self, request: Request, status: int) -> None:
        if status >= 400 and self._is_page(request):
            self.error = f"HTTP {status}"

    def _finished(self, request: Request) -> None:
        self._loading.discard(request)
        if request.failure and self._is_page(request):
            self.error = self.error or request.failure

    def _accept(self, dialog: Dialog) -> None:
        self._dialog = dialog.message
        dialog.accept()

    def close(self) -> None:
        self._context.close()


class Tree:
    """Renders the tree as text. Ids follow an element's role, name and rank, since Chromium's change on each load."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, str, int], str] = {}
        self.elements: dict[str, int] = {}
        """Chromium's node for each id of the last rendering."""

    def render(self, nodes: list[dict[str, Any]]) -> str:
        self.elements = {}
        self._nodes = {node["nodeId"]: node for node in nodes}
        self._ranks: Counter[tuple[str, str]] = Counter()
        return "\n".join(self._lines(nodes[0], 0, ()))

    def _lines(self, node: dict[str, Any], depth: int, said: tuple[str, ...]) -> Iterator[str]:
        role, name, value = (str(node.get(key, {}).get("value", "")) for key in ("role", "name", "value"))
        name = " ".join(name.split())
        if role in _NOISE or (role == "StaticText" and any(name in text for text in ("", *said))):
            return
        if not node.get("ignored") and (name or role not in _LAYOUT):
            properties = {each["name"]: each["value"].get("value") for each in node.get("properties", [])}
            parts = [self._id(role, name, node)] if role in ACTIONABLE and "backendDOMNodeId" in node else []
            parts += ["text" if role == "StaticText" else role, *([_quote(name)] if name else [])]
            parts += [f"value={_quote(value)}"] if value else []
            parts += [state for state in _STATES if properties.get(state) not in (None, False, "false")]
            yield "  " * depth + " ".join(parts)
            # A link's or a field's text has just been given as its name or its value.
            depth, said = depth + 1, () if role == "RootWebArea" else (name, " ".join(value.split()))
        for child in node.get("childIds", []):
            if child in self._nodes:
                yield from self._lines(self._nodes[child], depth, said)

    def _id(self, role: str, name: str, node: dict[str, Any]) -> str:
        self._ranks[role, name] += 1
        id = self._ids.setdefault((role, name, self._ranks[role, name]), str(len(self._ids) + 1))
        self.elements[id] = node["backendDOMNodeId"]
        return f"[{id}]"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
