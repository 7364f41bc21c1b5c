"""The default web sites and their loopback server: three small applications with seeded contents and forms."""

import re
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

from jinja2 import Environment, PackageLoader

from nextstate.envs.policy import WORDS, phrase

_TEMPLATES = Environment(loader=PackageLoader("nextstate.envs.web"), autoescape=True)


class Refused(Exception):
    """A form is invalid. It is shown again with this message."""


class Site(ABC):
    name: ClassVar[str]
    paths: ClassVar[tuple[str, ...]]

    @abstractmethod
    def __init__(self, random: Random) -> None: ...

    @abstractmethod
    def submit(self, path: str, form: dict[str, str]) -> tuple[str, str]:
        """Take a form, and return the path to go to and the notice to show there."""


def _required(form: dict[str, str], field: str) -> str:
    if not (value := form.get(field, "").strip()):
        raise Refused(f"The {field} is required.")
    return value


class Shop(Site):
    name, paths = "shop", ("/", "/cart", "/orders")

    def __init__(self, random: Random) -> None:
        self.prices = {word: random.randint(2, 30) for word in random.sample(WORDS, 3)}
        self.stock = {word: random.randint(3, 12) for word in self.prices}
        self.cart: dict[str, int] = {}
        self.orders: list[str] = []

    def total(self) -> int:
        return sum(self.prices[product] * count for product, count in self.cart.items())

    def submit(self, path: str, form: dict[str, str]) -> tuple[str, str]:
        if path == "/cart":
            if not self.cart:
                raise Refused("The cart is empty.")
            delivery = "express" if "express" in form else "standard"
            self.orders.append(f"${self.total()} for {_required(form, 'name')}, {delivery}")
            self.cart = {}
            return "/orders", "Thank you for your order."
        product, quantity = _required(form, "product"), _required(form, "quantity")
        if not re.fullmatch(r"[1-9][0-9]{0,5}", quantity):
            raise Refused(f"{quantity} is not a quantity.")
        if int(quantity) > self.stock.get(product, 0):
            raise Refused(f"Not enough {product} in stock.")
        self.stock[product] -= int(quantity)
        self.cart[product] = self.cart.get(product, 0) + int(quantity)
        return "/cart", f"Added {quantity} x {product}."


class Tasks(Site):
    name, paths = "tasks", ("/", "/done")

    def __init__(self, random: Random) -> None:
        self.open = {phrase(random, 2): random.choice(["normal", "high"]) for _ in range(2)}
        self.done: dict[str, str] = {}

    def submit(self, path: str, form: dict[str, str]) -> tuple[str, str]:
        if title := form.get("move"):
            source, target = (self.open, self.done) if path == "/" else (self.done, self.open)
            if title not in source:
                raise Refused(f"{title} is not in this list.")
            target[title] = source.pop(title)
            return path, f"Moved {title}."
        if (title := _required(form, "title")) in self.open | self.done:
            raise Refused(f"{title} already exists.")
        self.open[title] = _required(form, "priority")
        return "/", f"Added {title}."


class Contacts(Site):
    name, paths = "contacts", ("/", "/new")

    def __init__(self, random: Random) -> None:
        self.emails = {word: f"{random.choice(WORDS)}@example.com" for word in random.sample(WORDS, 2)}

    def submit(self, path: str, form: dict[str, str]) -> tuple[str, str]:
        name, email = _required(form, "name"), _required(form, "email")
        if not re.fullmatch(r"[^@\s]+@[^@\s]+", email):
            raise Refused(f"{email} is not an email address.")
        self.emails[name] = email
        return "/", f"Saved {name}."


SITES: list[type[Site]] = [Shop, Tasks, Contacts]


class SiteServer(ThreadingHTTPServer):
    site: Site
    notice = ""
    dead = False
    """Connections are dropped unanswered. Closing the port instead would let another program take it."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: SiteServer

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        site, path = self.server.site, urlsplit(self.path).path
        form = dict(parse_qsl(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()))
        if self.server.dead:
            self.close_connection = True
        elif path not in site.paths:
            self._page(404, "missing", error=f"There is no page at {path}.")
        elif self.command == "GET":
            notice, self.server.notice = self.server.notice, ""
            self._page(200, site.name, site=site, path=path, notice=notice)
        else:
            try:
                target, self.server.notice = site.submit(path, form)
            except Refused as refusal:
                self._page(422, site.name, site=site, path=path, error=str(refusal))
            else:
                self.send_response(303)
                self.send_header("Location", target)
                self.end_headers()

    do_POST = do_GET

    def _page(self, status: int, template: str, **values: Any) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(_TEMPLATES.get_template(f"{template}.html").render(values).encode())

    def log_message(self, format: str, *arguments: Any) -> None:
        """Do not log requests."""
