"""Hashes that are the same in every process. Ids, seeds and caches rest on them: never change one."""

import json
from hashlib import blake2b, sha256
from pathlib import Path


def digest(*parts: object) -> int:
    """63 bits, to draw a seed or an order from."""
    return int.from_bytes(blake2b(json.dumps(parts).encode(), digest_size=8).digest()) >> 1


def text_digest(text: str) -> int:
    """64 bits, of a text as it is."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def hex_digest(value: object, length: int = 64) -> str:
    """To name a file or an id by. The order of keys makes no difference."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def folder_stamp(folder: Path) -> str:
    """Changes when a model's files do, and costs no reading."""
    files = sorted((file.name, file.stat()) for file in folder.iterdir() if file.is_file())
    return str(digest([(name, status.st_size, status.st_mtime_ns) for name, status in files]))
