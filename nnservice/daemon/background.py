"""Work beside the event loop: in a thread if it can block, or in a task that nobody awaits."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_tasks: set[asyncio.Task[Any]] = set()  # the loop itself refers to a task only weakly
_threads = ThreadPoolExecutor(32, "blocking")


async def in_thread(function: Callable[..., T], *args: Any, threads: ThreadPoolExecutor = _threads) -> T:
    """A cancelled caller still waits for the thread, and so can safely close what the thread was using."""
    future = asyncio.get_running_loop().run_in_executor(threads, function, *args)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # or asyncio would log it as never retrieved
        raise


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    _tasks.add(task := asyncio.create_task(coroutine))
    task.add_done_callback(_tasks.discard)
    return task


def shared_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task for callers that await it through `asyncio.shield`, all of whom may have left when it fails."""
    task = spawn(coroutine)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def run_later(work: Callable[[], object]) -> None:
    """In a thread. Any thread may call it."""
    _threads.submit(work)


def close_later(fd: int) -> None:
    """Closing the last descriptor of a large memfd frees its pages, and closing a file may flush it."""
    _threads.submit(os.close, fd)
