"""Where the server listens, the key that it asks for, and the limits on its clients."""

import os
import socket
from dataclasses import dataclass
from ipaddress import ip_address

from nextstate.errors import UserError

KEY_VARIABLE = "NEXTSTATE_SERVE_API_KEY"
MOST_TURNS = 10_000
"""In one request. Each turn costs Python's time, during which no other client is served."""


def is_loopback(host: str) -> bool:
    """Names are not looked up: another's name can be made to resolve to this machine."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def key_for(host: str) -> str:
    """Empty if none is asked for."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and not is_loopback(host):
        raise UserError(f"other machines could reach --host {host}, so first put an API key in {KEY_VARIABLE}")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that clients cannot send; use printable ASCII")
    return key


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UserError(f"cannot listen on {host}:{port} ({reason}); choose another --port or --host") from None
    # Connections inherit it. Without it, a response's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@dataclass(frozen=True)
class Limits:
    episodes: int = 256
    idle_seconds: float = 1800
    request_bytes: int = 4 << 20  # a few times a prompt of 256K tokens
    cache_bytes: int = 1 << 30
    max_new_tokens: int | None = None
    context: int | None = None
    requests: int = 1024
    """Under way at once."""
    upload_seconds: float = 60
