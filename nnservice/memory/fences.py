"""Fences: pollable descriptors. One that is readable has been signalled; one that only hangs up has failed.

Nobody reads a fence, so any number of parties can wait for the same one.
"""

import contextlib
import os
import select
import sys
from collections.abc import Sequence

from nnservice.errors import Error


def wait_for(fences: Sequence[int], interrupt: int | None = None, timeout: float | None = None) -> bool:
    """Whether all were signalled before `interrupt` became readable, or `timeout` passed with no news."""
    poller, pending = select.poll(), set(fences)
    for fd in pending if interrupt is None else (*pending, interrupt):
        poller.register(fd, select.POLLIN)
    while pending:
        if not (ready := poller.poll(timeout and 1000 * timeout)):
            return False
        for fd, events in ready:
            if fd == interrupt:
                return False
            if not events & select.POLLIN:
                raise Error(f"fence {fences.index(fd)} failed: it was closed without being signalled")
            poller.unregister(fd)
            pending.remove(fd)
    return True


def has_ended(fence: int, timeout: float | None) -> bool:
    """Whether it was signalled or failed within the time."""
    try:
        return wait_for([fence], timeout=timeout)
    except Error:
        return True


def signal(fence: int) -> None:
    """Eight bytes suit both a pipe and an eventfd. A client that cannot take them loses only its own signal."""
    with contextlib.suppress(OSError):
        os.set_blocking(fence, False)
        os.write(fence, (1).to_bytes(8, sys.byteorder))
