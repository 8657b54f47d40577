"""One execution, from its arrival to its answer."""

from collections.abc import Sequence
from typing import Protocol

from nnservice.engines import Run, Session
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
    """Most jobs keep the defaults below, so that making one is cheap. Times are monotonic nanoseconds."""

    binding: Binding  # from the time that the request has been checked

    deadline = 0
    alone = measure = bind_only = deliver = fenced = False
    fences: Sequence[int] = ()  # the descriptor to signal, then those to wait for
    rung = False  # asked for by the doorbell

    interruption: Error | None = None
    parked = False  # it waits for a pool or a fence
    unbatched = False  # its batch failed, so it runs by itself
    thread = -1  # the number of the thread that is running it
    run: Run | None = None  # its own, or its batch's
    session: Session | None = None  # the one that `run` belongs to, once it has succeeded
    done = False

    rank = 0  # its place in the queue; lower runs first
    queue_ns = engine_ns = 0
    batch_rows = 1
    took_every_core = False

    def __init__(self, channel: Origin, id_: int, message: bytes, now: int) -> None:
        """`message` is a serialised Execution with no control but the loop timeout."""
        self.channel = channel
        self.id = id_
        self.message = message
        self.nice = channel.nice
        self.arrived = self.ready = now  # it is ready once its fences have been signalled

    def apply(self, control: pb.Control) -> None:
        if timeout := control.timeout_ns:
            self.deadline = self.arrived + min(timeout, 1 << 60)
        self.alone, self.measure = control.alone, control.measure
        self.fenced = control.fenced
        self.bind_only, self.deliver = control.bind_only, control.deliver
        if loop_timeout := control.loop_timeout_ns:
            self.message += pb.Execution(control=pb.Control(loop_timeout_ns=loop_timeout)).SerializeToString()
