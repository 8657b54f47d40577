"""A burst's doorbell: repeating its last execution with no system call, for as long as both ends are polling.

It is 128 bytes of a client's ashmem pool, with a native uint64 on each of two cache lines.

    RING    written by the client: it adds 1 to ask for the last execution again.
    STATE   written by the worker: RING + 1 when it has run that ring with the same reply as before, and is still
            watching. 0 when it has stopped watching, or the reply is different.

A client that has rung and finds 0, or tires of polling, sends `collect` with its count. The worker runs that ring
unless it already has, and always replies by packet. So neither end has to know whether the other saw its word in time.
"""

import platform

SIZE = 128
RING = 0
STATE = 8

USABLE = platform.machine() == "x86_64"
"""On other machines a word may be seen before the tensors stored ahead of it, and Python has no memory fence."""

COLLECT_TAG = 5 << 3  # the first byte of an Execution that has only `collect`


def words(memory: memoryview) -> memoryview:
    return memory[:SIZE].cast("Q")
