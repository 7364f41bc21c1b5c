"""The web domain: actions are browser calls, and the observation is the page's accessibility tree."""

import json
import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import Field

from nextstate.envs.calls import describe_functions, function_action
from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move, Moves, phrase
from nextstate.envs.real import EnvironmentFailed, EnvironmentOptions, RealEnvironment, clip
from nextstate.envs.web.sites import SITES, SiteServer
from nextstate.errors import UserError, import_extra

if TYPE_CHECKING:
    from nextstate.envs.web.tab import Tab

BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
"""The headless shell gives the same pages for about a third of the processor time."""
FIELDS = {"textbox", "searchbox", "spinbutton", "combobox", "checkbox"}
_ELEMENT = re.compile(r'^ *\[(\d+)\] (\w+)(?: ("(?:[^"\\]|\\.)*"))?.*((?:\n *option ".*)*)', re.MULTILINE)


class BrowserOptions(EnvironmentOptions):
    url: str = Field("", pattern=r"^(https?://[^/\s@]+(/\S*)?)?$")
    """The page of your site that episodes start on. Default: three small local sites."""
    faults: float = Field(0.3, ge=0, le=1)


class Browser(RealEnvironment):
    """Chromium as an environment. It is reused between episodes, and each episode has a fresh profile."""

    domain = "web"
    Options = BrowserOptions
    options: BrowserOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._playwright = import_extra("playwright.sync_api", "web")
        self._program = next(filter(None, map(shutil.which, BROWSERS)), None)
        if not self._program:
            raise UserError("cannot find Chromium. On Debian, run: sudo apt-get install chromium-headless-shell")
        self.live = self.options.url
        if not self.live:
            self.faults = {"dead_server": "The site's server is down: it closes each connection without an answer."}
        self._stack = ExitStack()
        self._tab: Tab | None = None

    def _start(self) -> None:
        # An error page that reloads by itself would race with the next action.
        flags = ["--disable-gpu", "--disable-auto-reload"]
        if not self.live:
            self._server = SiteServer()
            self._stack.callback(self._server.close)
            # URLs hold no port, so they are the same in every run, and no other host resolves.
            rules = f"MAP *.test 127.0.0.1:{self._server.server_port}, MAP * ~NOTFOUND"
            flags += [f"--host-resolver-rules={rules}", "--no-proxy-server"]
        playwright = self._stack.enter_context(self._playwright.sync_playwright())
        # Chromium's own sandbox refuses to run as root.
        self._browser = playwright.chromium.launch(
            executable_path=self._program, args=flags, chromium_sandbox=os.geteuid() != 0
        )
        self._stack.callback(self._browser.close)

    def reset(self, seed: int = 0) -> Opening:
        from nextstate.envs.web.tab import Tab

        if self._tab:
            self._tab.close()
        else:
            self._start()
        url = self.options.url
        if not self.live:
            site = SITES[seed % len(SITES)](Random(f"site {seed}"))
            self._server.site, self._server.notice, self._server.dead = site, "", False
            url = f"http://{site.name}.test/"
        self._tab = Tab(self._browser, url)
        self._tab.act(function_action("goto", url))
        page = self._tab.text()
        if self._tab.error or page.endswith("(no page)"):
            reason = self._tab.error or "it redirects to another site, so give that one's address"
            raise (UserError if self.live else EnvironmentFailed)(f"cannot open {url}: {reason}")
        action_space = f"One call, with an element's id as bid: {describe_functions(self._tab.actions)}."
        return Opening(clip(page), action_space, meta={"versions": {"chromium": self._browser.version}})

    def step(self, action: str) -> str:
        assert self._tab, "call reset first"
        self._tab.act(action)
        self.failed = bool(self._tab.error)
        return clip(self._tab.text())

    def set_fault(self, fault: str, active: bool) -> None:
        self._server.dead = active

    def explore(self, opening: Opening, random: Random) -> Moves:
        return explore_site(opening.initial_state, random)

    def close(self) -> None:
        self._tab = None
        self._stack.close()


@dataclass(frozen=True)
class Element:
    id: str
    role: str
    name: str
    options: list[str]


def _elements(page: str) -> list[Element]:
    return [
        Element(id, role, json.loads(name or '""').lower(), re.findall(r'option "([^"\\]*)"', options))
        for id, role, name, options in _ELEMENT.findall(page)
    ]


def _value(field: Element, random: Random) -> str:
    if random.random() > 0.15:
        if field.role == "spinbutton" or re.search("quantity|number|amount|age\\b", field.name):
            return str(random.randint(1, 6))
        if "mail" in field.name:
            return f"{random.choice(WORDS)}@example.com"
    return phrase(random, 2)


def _form(elements: list[Element], random: Random, typed: list[str]) -> list[str]:
    """Return actions that fill in consecutive fields, and then click the button after them."""
    actions: list[str] = []
    for element in elements[next((at for at, each in enumerate(elements) if each.role in FIELDS), len(elements)) :][:6]:
        if element.role == "button":
            return [*actions, function_action("click", element.id)]
        if element.role not in FIELDS or random.random() < 0.1:
            continue
        if element.options:
            actions.append(function_action("select_option", element.id, random.choice(element.options)))
        elif element.role == "checkbox":
            actions.append(function_action("click", element.id))
        else:
            typed.append(_value(element, random))
            actions.append(function_action("fill", element.id, typed[-1]))
    return actions


def _mistake(elements: list[Element], random: Random) -> str:
    word = random.choice(WORDS)
    links = [function_action("fill", each.id, word) for each in elements if each.role == "link"]
    return random.choice(
        [function_action("click", str(random.randint(9000, 9999))), function_action("goto", f"/{word}"), *links[:1]]
    )


def explore_site(page: str, random: Random) -> Moves:
    """Explore any site: fill in its forms, follow links, and make some mistakes."""
    home = urlsplit(page.partition("URL: ")[2].split("\n")[0]).path or "/"
    typed: list[str] = []
    planned: list[str] = []
    for _ in range(random.randint(9, 12)):
        elements, fault, submitting = _elements(page), "", len(planned) == 1 and planned[0].startswith("click")
        if not planned:
            targets = [each for each in elements if each.role in ("link", "button")]
            choice = random.random()
            if choice < 0.12:
                planned = [_mistake(elements, random)]
            elif choice < 0.6:
                planned = _form(elements, random, typed)
            if not planned and (choice > 0.92 or not targets):
                # Only `goto` can be repeated after a fault, which leaves no page to click on.
                planned, fault = [function_action("goto", home)], "dead_server"
            planned = planned or [function_action("click", random.choice(targets).id)]
        action = planned.pop(0)
        # A short value could appear on the page by chance, so it does not mark a turn as stateful.
        recalls = tuple(text for text in typed if len(text) > 3 and text not in "".join([action, *planned]))
        page = yield Move(action, submitting, recalls=recalls, prone_to=fault)
    return None
