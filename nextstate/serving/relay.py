"""From work on another thread to the server's event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

Post = Callable[[Any], None]


def on_this_loop(function: Post) -> Post:
    """`function`, for any thread to call."""
    loop = asyncio.get_running_loop()

    def call(value: Any) -> None:
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(function, value)

    return call


async def relay(start: Callable[[Post], Future[Any]]) -> AsyncGenerator[Any, None]:
    """Yield what the work posts, and raise what it raises. Closing the generator cancels the work."""
    arrivals = asyncio.Queue[Any]()
    post = on_this_loop(arrivals.put_nowait)
    future = start(post)
    future.add_done_callback(lambda _: post(None))
    try:
        while (value := await arrivals.get()) is not None:
            yield value
        future.result()
    finally:
        future.cancel()
