"""Futures that pass on their cancellation, so that a caller who gives up frees the model's work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

Value = TypeVar("Value")
Mapped = TypeVar("Mapped")


def resolved(value: Value) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_result(value)
    return future


def then(first: Future[Value], finish: Callable[[Future[Value]], Mapped]) -> Future[Mapped]:
    """A future of `finish(first)`, which is called once `first` is done. Cancelling either future cancels both."""
    second: Future[Mapped] = Future()

    def settle(done: Future[Value]) -> None:
        with suppress(InvalidStateError):  # `second` was cancelled
            if done.cancelled():
                second.cancel()
                return
            try:
                second.set_result(finish(done))
            except Exception as error:
                second.set_exception(error)

    # The list is emptied after use. Otherwise the futures would form a cycle, and keep a model's state alive.
    cancel = [first.cancel]
    second.add_done_callback(lambda _: cancel.pop()())
    first.add_done_callback(settle)
    return second


async def awaited(submit: Callable[[], Future[Value]]) -> Value:
    """Call `submit` on another thread, since it may tokenise a long prompt, and await its future."""

    def cancel(submitted: "asyncio.Future[Future[Value]]") -> None:
        if not submitted.cancelled() and not submitted.exception():
            submitted.result().cancel()

    submitting = asyncio.get_running_loop().run_in_executor(None, submit)
    try:
        future = await asyncio.shield(submitting)
    except asyncio.CancelledError:
        submitting.add_done_callback(cancel)
        raise
    return await asyncio.wrap_future(future)
