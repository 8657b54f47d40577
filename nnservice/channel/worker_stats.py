"""What a worker publishes without being asked, since the daemon does not see the messages of a burst.

It is a memfd of native int64 words. Only the worker writes them, each with one store, and the daemon reads them at
any time, even after the worker's death. Times are CLOCK_MONOTONIC nanoseconds.
"""

import mmap

HEARTBEAT = 0  # pings answered
RUNNING = 1  # engine runs in progress
QUEUED = 2
LAST_USED = 3
ALONE = 4  # the burst of the execution that is running with no other, or 0
FENCED = 5  # executions that wait for fences
ALONE_ID = 6  # on a pipelined channel, that execution's id
BUSY = 7  # the time of all engine runs but the shortest, in sum

MAX_BURSTS = 1024
MAX_THREADS = 1024
ID_MASK = (1 << 63) - 1  # a word holds only these bits of an execution's id

DUE_IDS = 8  # a word for each thread: the id of the execution that its pair at BURSTS describes

# Two blocks of counters: for clients' own bursts, then for those that relay the daemon's calls.
# A histogram is the sum of its values, then a count for each bit length of a value.
COUNTERS = DUE_IDS + MAX_THREADS
HISTOGRAM = 1 + 64
QUEUE_TIME = 0  # of each success
ENGINE_TIME = QUEUE_TIME + HISTOGRAM  # of each success; all members of a batch count its whole time
BATCH_SIZE = ENGINE_TIME + HISTOGRAM  # rows of each engine run that succeeded; 1 if the model does not batch
LATENCY_SUM = BATCH_SIZE + HISTOGRAM
ERRORS = LATENCY_SUM + 1  # one word for each Error.Kind
BUCKETS = ERRORS + 16  # successes, by the bit length of their latency
BLOCK = BUCKETS + 64

# A pair of words for each thread: the burst that it is running, and when it should have stopped (0 for no limit).
BURSTS = COUNTERS + 2 * BLOCK

SIZE = 8 * (BURSTS + 2 * MAX_THREADS)


def map_words(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0)).cast("q")
