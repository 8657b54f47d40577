"""One execution, from its arrival to its answer."""

import threading
from collections.abc import Sequence
from typing import Protocol

from nnservice.engines import Run
from nnservice.errors import Error
from nnservice.v1 import execution_pb2 as pb
from nnservice.worker.binding import Binding


class Origin(Protocol):
    """The channel that a job came from."""

    id: int
    lease: int
    nice: int
    relayed: bool

    def answer(self, job: "Job", reply: bytes) -> None:
        """Called once for each job, when nothing can write its outputs any more."""


class Job:
    """Times are nanoseconds of the monotonic clock, and 0 stands for none."""

    __slots__ = (
        *("channel", "id", "key", "nice", "arrived", "ready", "control", "deadline", "alone", "fences", "rung"),
        *("binding", "interruption", "parked", "unbatched", "rank", "waiter", "thread", "run", "done"),
        *("queue_ns", "engine_ns", "batch_rows", "took_every_core"),
    )
    binding: Binding  # from the time that the request has been checked
    rank: int  # its place in the queue; lower runs first

    def __init__(self, channel: Origin, id_: int, message: bytes, now: int, rung: bool = False) -> None:
        """`message` is a serialised Execution with no control but the loop timeout."""
        self.channel = channel
        self.id = id_
        self.key = (channel.lease, message)
        self.nice = channel.nice
        self.arrived = self.ready = now  # it is ready once its fences have been signalled
        self.control: pb.Control | None = None  # unless it asks for nothing but a deadline
        self.fences: Sequence[int] = ()  # the descriptor to signal, then those to wait for
        self.interruption: Error | None = None
        self.run: Run | None = None  # its own, or its batch's
        self.waiter: tuple[int, threading.Lock] | None = None  # the thread that waits to run it, and what wakes that
        self.thread = -1  # the number of the thread that is running it
        self.deadline = self.queue_ns = self.engine_ns = 0
        self.batch_rows = 1
        self.alone = self.done = self.took_every_core = False
        self.rung = rung  # asked for by the doorbell
        self.parked = False  # it waits for a pool or a fence
        self.unbatched = False  # its batch failed, so it runs by itself

    def apply(self, control: pb.Control) -> None:
        if timeout := control.timeout_ns:
            self.deadline = self.arrived + min(timeout, 1 << 60)
        if control.ByteSize() > (timeout and 1 + (timeout.bit_length() + 6) // 7):  # the timeout's tag and varint
            self.control, self.alone = control, control.alone
            if loop_timeout := control.loop_timeout_ns:
                part = pb.Execution(control=pb.Control(loop_timeout_ns=loop_timeout)).SerializeToString()
                self.key = (self.key[0], self.key[1] + part)
