"""A server's URL and limits in a recipe. They can be validated without importing the client."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat

from nextstate.settings import Settings

SEEDS = 2**31
"""Every server accepts a seed below this."""


def base_url(url: str, key_place: str = "the environment") -> str:
    """Validate and normalise a server's URL. The ValueError does not quote it, in case it holds a secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("URL must look like http://localhost:8000/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError(f"URL has a password or a query. Put the key in {key_place}")
    return url.rstrip("/").removesuffix("/chat/completions") + ("" if parts.path.strip("/") else "/v1")


Url = Annotated[str, AfterValidator(lambda url: url and base_url(url))]
"""Checked with the recipe, so that no key is ever stored in a run folder."""


class Connection(Settings):
    concurrency: int = Field(32, ge=1, le=100_000)
    """Requests at a time, shared between the ranks."""
    timeout: PositiveFloat = 600
    """Seconds to wait for one answer."""

    def share(self, ranks: int) -> int:
        """One rank's requests at a time."""
        return max(1, self.concurrency // ranks)

    def limits(self, ranks: int = 1) -> dict[str, Any]:
        """Return the keyword arguments for one rank's `Endpoint`."""
        return {"concurrency": self.share(ranks), "timeout": self.timeout}
