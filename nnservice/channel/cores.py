"""Moving a thread off a core that it shares with a busy one. The kernel is slow to do that between short runs."""

import contextlib
import ctypes
import os


def change_core() -> None:
    """Move the calling thread to any other core. The scheduler remains free to move it again."""
    allowed = os.sched_getaffinity(os.getpid())
    with contextlib.suppress(OSError):  # there may be no other
        os.sched_setaffinity(0, allowed - {ctypes.CDLL(None).sched_getcpu()})
        os.sched_setaffinity(0, allowed)
