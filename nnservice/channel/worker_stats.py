"""What a worker publishes without being asked, since the daemon does not see the messages of a burst.

A page is native int64 words. Only the worker writes them, each with one store, and the daemon reads them at any
time, even after the worker's death. Times are CLOCK_MONOTONIC nanoseconds.
"""

import mmap

HEARTBEAT = 0  # pings answered
RUNNING = 1
QUEUED = 2
LAST_USED = 3
ALONE = 4  # the burst that is running with no other, or 0
FENCED = 5  # executions that wait for fences

# Two blocks of counters: for clients' own bursts, then for those that relay gRPC calls.
COUNTERS = 8
LATENCY_SUM = 0
ERRORS = 1  # one word for each Error.Kind
BUCKETS = ERRORS + 16  # successes, by the bit length of their latency
BLOCK = BUCKETS + 64

# A pair of words for each open burst: its id, and when its execution should have stopped (0 for no limit).
BURSTS = COUNTERS + 2 * BLOCK
MAX_BURSTS = 1024

SIZE = 8 * (BURSTS + 2 * MAX_BURSTS)

MAX_WORKERS = 256
"""The thread budget is one more page, shared by all workers: a word each, for the threads that it is using."""


def map_words(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0)).cast("q")
