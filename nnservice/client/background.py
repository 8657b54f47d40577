"""The client's one thread in a process: an event loop that talks to daemons, and the ways to hand it work.

All that a client does but executions is a coroutine on this loop. A blocking caller waits for it by `run`, and
an asyncio caller by `wait`, so it is written once and holds no thread while it waits.
"""

import asyncio
import contextlib
import os
import selectors
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, Generic, TypeAlias, TypeVar

from nnservice.client.misuse import FOREIGN, as_our_error
from nnservice.errors import Cancelled, MissedDeadline, Unavailable

T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]

sockets = weakref.WeakSet[socket.socket]()
"""A forked child closes its copies of these, so that a parent's lease and channels end when the parent does."""

_starting = threading.RLock()
_loop: asyncio.AbstractEventLoop | None = None
_tasks: set[asyncio.Task[None]] = set()


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None:
        with _starting:
            if _loop is None:
                # With epoll, a forked child could change what its parent's loop is watching.
                new = asyncio.SelectorEventLoop(selectors.PollSelector())
                threading.Thread(target=_serve, args=[new], name="nnservice", daemon=True).start()
                _loop = new
    return _loop


def is_current() -> bool:
    return threading.current_thread().name == "nnservice"


class Operation(Generic[T]):
    """Work that has been handed to the loop, from any thread. `on_end` is called on the loop."""

    _value: T
    _error: BaseException | None = None

    def __init__(self, work: Work[T], on_end: Callable[["Operation[T]"], object] = lambda _: None) -> None:
        self._loop = loop()
        self._loop.call_soon_threadsafe(self._begin, work, on_end)

    def cancel(self) -> None:
        # In two steps, because a task that is cancelled before its first one never runs, and would not report.
        self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self._task.cancel())

    def result(self) -> T:
        error, self._error = self._error, None
        if error:
            try:
                raise error
            finally:
                del error  # its traceback has this frame, and the cycle would keep the caller's handles alive
        return self._value

    def _begin(self, work: Work[T], on_end: Callable[["Operation[T]"], object]) -> None:
        self._task = self._loop.create_task(self._perform(work, on_end))
        _tasks.add(self._task)

    async def _perform(self, work: Work[T], on_end: Callable[["Operation[T]"], object]) -> None:
        try:
            self._value = await work
        except asyncio.CancelledError:
            self._error = Cancelled("the execution was cancelled")
        except FOREIGN as error:
            self._error = as_our_error(getattr(work, "__name__", "the client"), error)
        except Exception as error:
            self._error = error
        _tasks.discard(self._task)
        on_end(self)


class Pending(asyncio.Future[None]):
    """Cancelling a task that awaits this calls `stop`, and takes effect only once the future is done.

    So a cancelled caller never goes on while something can still write its outputs.
    """

    stop: Callable[[], object] | None = None

    def cancel(self, msg: object = None) -> bool:
        if self.stop and not self.done():
            self.stop()
        return False

    def finish_from_thread(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.get_loop().call_soon_threadsafe(self.set_result, None)


def run(work: Work[T]) -> T:
    """Block until it is done."""
    if sys.is_finalizing():  # the loop's thread no longer runs
        work.close()
        raise Unavailable("the program is exiting")
    ended = threading.Lock()  # unlike an Event, it is left in order by a KeyboardInterrupt at any moment
    ended.acquire()
    operation = Operation(work, lambda _: ended.release())
    try:
        ended.acquire()
    except BaseException:
        operation.cancel()
        raise
    return operation.result()


async def wait(work: Work[T]) -> T:
    """Await it from any event loop."""
    if asyncio.get_running_loop() is _loop:
        return await work
    ended = Pending()
    operation = Operation(work, ended.finish_from_thread)
    ended.stop = operation.cancel
    try:
        await ended
    finally:
        ended.stop = None
    return operation.result()


def finish(work: Work[None]) -> None:
    """`run`, for closing something. That may happen on the loop itself, when it collects an object with a `__del__`."""
    if sys.is_finalizing():  # the daemon releases everything when the process ends
        work.close()
    elif is_current():
        Operation(work)
    else:
        run(work)


async def finish_async(work: Work[None]) -> None:
    """`wait`, for closing something, which a cancelled task must not leave half done."""
    Operation(work, (ended := Pending()).finish_from_thread)
    await ended


async def in_thread(function: Callable[[], T], stop: Callable[[], object] | None = None) -> T:
    """For disks and large copies. asyncio's own executor refuses work once the program's main thread has returned."""
    ended, values, errors = Pending(), list[T](), list[Exception]()
    ended.stop = stop

    def call() -> None:
        try:
            values.append(function())
        except Exception as error:
            errors.append(error)
        ended.finish_from_thread()

    threading.Thread(target=call, name="nnservice-helper", daemon=True).start()
    await ended
    if errors:
        raise errors.pop()
    return values.pop()


async def within(deadline: float | None, work: Awaitable[T]) -> T:
    if deadline is None:
        return await work
    try:
        async with asyncio.timeout(deadline - monotonic()):
            return await work
    except TimeoutError:
        raise MissedDeadline("the deadline passed before the request was served") from None


async def readable(fd: int) -> None:
    """Only one task of a loop may wait for a descriptor."""
    running, ready = asyncio.get_running_loop(), asyncio.Event()
    running.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        running.remove_reader(fd)


def _serve(own: asyncio.AbstractEventLoop) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # a C program that embeds us does not ignore it
    own.run_forever()


def _forget_parent() -> None:
    global _loop, _starting
    for inherited in list(sockets):
        inherited.close()
    _loop, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
