"""What one server lets its clients use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    episodes: int = 256
    idle_seconds: float = 1800
    request_bytes: int = 4 << 20  # a few times a prompt of 256K tokens
    cache_bytes: int = 1 << 30
    requests: int = 1024
    """Under way at once."""
    upload_seconds: float = 60
