"""The blocking caller's end of a burst channel: one execution at a time, with polling and the doorbell."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from nnservice.channel import doorbell, packets
from nnservice.channel.doorbell import RING, STATE
from nnservice.channel.layout import Layout
from nnservice.channel.options import DEFAULT_OPTIONS, RunOptions
from nnservice.channel.plans import RequestPlan
from nnservice.channel.receiver import LONGEST_POLL, Receiver
from nnservice.channel.staging import Block, NeedsPool, Staging
from nnservice.errors import Cancelled, WorkerLost
from nnservice.v1 import execution_pb2 as pb

T = TypeVar("T")

MAX_ATTEMPTS = 20
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class Link(Protocol):
    """How a burst client reaches the daemon's tables. Its calls block."""

    staging: Staging

    def with_memory(self, attempt: Callable[[], T], deadline: float | None) -> T:
        """Call `attempt`, adding the staging pools that it asks for."""

    def connect(self, previous: int, deadline: float | None) -> tuple[socket.socket, int]:
        """A channel whose greeting has been read, and its burst's id."""


class BurstClient:
    """It survives its worker: a channel that closes is replaced, and the request is repeated."""

    def __init__(self, link: Link, polls: bool, longest_poll: int = LONGEST_POLL) -> None:
        self._link, self._polls, self._longest_poll = link, polls, longest_poll
        self._channel: socket.socket | None = None
        self._burst = 0
        self._bell: memoryview | None = None
        self._bell_block: Block | None = None
        self._bell_field = b""
        self._repeatable: bytes | None = None  # the layout's message that a ring of the doorbell would run
        self._reply = b""  # and what that ring would answer
        self.pending = False
        """Whether a reply is owed, so that the worker may still write the outputs."""
        self.cancelled = False

    def execute(self, plan: RequestPlan, layout: Layout, options: RunOptions = DEFAULT_OPTIONS) -> None:
        """Run, and leave the answer in `layout`. Staged outputs grow as needed."""
        alone = deliver = False
        for _ in range(MAX_ATTEMPTS):
            try:
                plain = options is DEFAULT_OPTIONS and not alone and not deliver
                if not plain or self._repeatable is not layout.message or (reply := self._ring()) is None:
                    while not self.send(layout, options, alone, deliver):
                        # The daemon keeps the reason for a worker's death for the execution that was interrupted.
                        self.attach(*self._link.connect(self._burst if alone else 0, options.deadline))
                        deliver = False
                    reply = self.receive(polled=layout.sleeps)
                if reply and (reply == layout.reply or layout.accept(reply)):
                    if plain and not layout.sleeps and not layout.insufficient:
                        self._repeatable, self._reply = layout.message, reply
                    return
                if reply:
                    self._grow(plan, layout, options.deadline)
                alone, deliver = alone or not reply, bool(reply)
            except BaseException:  # KeyboardInterrupt, for one
                self.abort()
                raise
        raise WorkerLost(f"the execution was interrupted {MAX_ATTEMPTS} times")

    def attach(self, channel: socket.socket, burst: int) -> None:
        self._receiver = Receiver(channel, self._polls)
        self._receiver.longest = self._longest_poll
        if self._polls and doorbell.USABLE:
            with contextlib.suppress(NeedsPool):  # then the tensors are large, and a packet costs little beside them
                self._bell_block = block = self._link.staging.take(doorbell.SIZE)
                block.memory[:] = bytes(doorbell.SIZE)
                place = pb.Location(pool=block.pool.id, offset=block.offset, length=doorbell.SIZE)
                self._bell_field = pb.Execution(doorbell=place).SerializeToString()
                self._bell = doorbell.words(block.memory)
        self._channel, self._burst = channel, burst

    def send(
        self,
        layout: Layout,
        options: RunOptions,
        alone: bool = False,
        deliver: bool = False,
        fences: Sequence[int] = (),
    ) -> bool:
        """False means that it needs a channel from `attach` first."""
        if self.pending:  # an exception came between a request and its reply, which must not pass for this one's
            self.abort()
        channel, message, self._repeatable = self._channel, layout.with_doorbell(self._bell_field), None
        if self.cancelled:
            raise Cancelled("the execution was cancelled")
        if channel is None:
            return False
        if options is not DEFAULT_OPTIONS or alone or deliver or fences:
            control = options.control()
            control.alone, control.deliver, control.fenced = alone, deliver, bool(fences)
            message += pb.Execution(control=control).SerializeToString()  # protobuf merges what is joined
        self.pending = True
        try:
            channel.send(message, _NO_SIGNAL)
            if fences:
                packets.send(channel, b"f", fences)
        except ConnectionError:
            self.close()
            return False
        return True

    def receive(self, polled: bool = False) -> bytes:
        """The reply, or nothing if the worker died first."""
        reply = self._receiver.receive(polled)
        self.pending = False
        if not reply:
            self.close(worker_gone=True)
        return reply

    def cancel(self) -> None:
        """From any thread: end the current execution, and refuse others until `cancelled` is cleared."""
        self.cancelled = True
        if channel := self._channel:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        """Give up on any execution under way, and return once the worker can no longer write its outputs."""
        if self.pending:
            with contextlib.suppress(OSError):
                if self._channel:
                    self._channel.shutdown(socket.SHUT_WR)
                    while self._channel.recv(packets.MAX_PACKET):
                        pass
            self.close(worker_gone=True)

    def close(self, worker_gone: bool = False) -> None:
        """A later request opens another channel."""
        channel, bell, block = self._channel, self._bell, self._bell_block
        self._channel = self._bell = self._bell_block = self._repeatable = None
        self._bell_field, self.pending = b"", False
        if channel:
            channel.close()
        # A worker that still watches the doorbell would take the block's next contents for a ring.
        if block and bell and (worker_gone or not bell[STATE]):
            self._link.staging.give_back(block)

    def _grow(self, plan: RequestPlan, layout: Layout, deadline: float | None) -> None:
        try:
            self._link.with_memory(lambda: plan.grow(layout), deadline)
        except BaseException:
            self.close()  # or the worker would keep the results
            raise

    def _ring(self) -> bytes | None:
        """The reply to the last request, asked for again by the doorbell; None if a packet would do better."""
        bell, receiver = self._bell, self._receiver
        if bell is None or (count := bell[STATE]) != bell[RING] + 1 or self.cancelled or not receiver.polling:
            return None
        self.pending, self._repeatable = True, None
        bell[RING] = count
        receiver.poll(False, bell, STATE, count)
        if bell[STATE] == count + 1:
            self.pending = False
            return self._reply
        assert self._channel is not None
        with contextlib.suppress(ConnectionError):  # then the channel's end will say that nothing runs any more
            self._channel.send(pb.Execution(collect=count).SerializeToString(), _NO_SIGNAL)
        return self.receive(polled=True)
