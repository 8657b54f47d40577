"""The main thread's event loop, and what lets other threads wake an epoll."""

import ctypes
import os
import select
import time
import weakref
from collections import deque
from collections.abc import Callable

EDGE = select.EPOLLIN | select.EPOLLET

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME
_TimerSpec = ctypes.c_long * 4  # an interval and an expiry, each in seconds and nanoseconds
_libc = ctypes.CDLL(None, use_errno=True)


class Timer:
    """A timerfd, which Python lacks before version 3.13. Watch it edge-triggered; it then needs no reading."""

    def __init__(self) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.fd)

    def set(self, when: int) -> None:
        """Expire at this time of `monotonic_ns`, instead of any that was set before. 0 is never."""
        _libc.timerfd_settime(self.fd, _ABSOLUTE, _TimerSpec(0, 0, *divmod(when, 1_000_000_000)), None)


class Mailbox:
    """Calls that any thread leaves for the one that watches `fd`, edge-triggered."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd)
        self.calls = deque[Callable[[], None]]()

    def wake(self) -> None:
        os.eventfd_write(self.fd, 1)

    def post(self, call: Callable[[], None]) -> None:
        self.calls.append(call)
        self.wake()

    def deliver(self) -> None:
        while self.calls:
            try:
                call = self.calls.popleft()
            except IndexError:  # another thread took it
                return
            call()


class Loop:
    """Only `call_soon` is for other threads."""

    def __init__(self) -> None:
        self._epoll, self._mailbox = select.epoll(), Mailbox()
        self._handlers: dict[int, Callable[[], None]] = {}
        self.call_soon = self._mailbox.post
        self.watch(self._mailbox.fd, EDGE, self._mailbox.deliver)

    def watch(self, fd: int, events: int, handler: Callable[[], None]) -> None:
        self._epoll.register(fd, events)
        self._handlers[fd] = handler

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def run_once(self) -> None:
        """One event at a time, since a handler may close a descriptor whose number is then used again."""
        for fd, _ in self._epoll.poll(None, 1):
            self._handlers[fd]()
