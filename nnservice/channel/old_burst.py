"""The caller's end of a burst channel, with pools to stage tensors in. Clients and the daemon both execute by it."""

import contextlib
import socket
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple, Protocol

from nnservice.channel import doorbell, packets
from nnservice.channel.doorbell import RING, STATE
from nnservice.channel.old_layout import Arguments, Layout, Placed
from nnservice.channel.receiver import Receiver
from nnservice.channel.wire import STAGED, Argument, unpack_error
from nnservice.errors import Cancelled, MissedDeadline, WorkerLost
from nnservice.memory.pool import ALIGNMENT, Mapping
from nnservice.numerics.elements import ElementType, view
from nnservice.v1 import execution_pb2 as pb

_MAX_LAYOUTS = 256
_MAX_ATTEMPTS = 20
_SMALLEST_POOL = 4096
_DOORBELL = Argument(ElementType.UINT8, length=doorbell.SIZE)
_NOTHING = memoryview(bytearray())


class Link(Protocol):
    """How a lane reaches the daemon's tables."""

    def add_pool(self, size: int) -> tuple[int, Mapping]:
        """Allocate and register an ashmem pool, and return its id."""

    def drop_pool(self, pool: int) -> None: ...

    def open_burst(self, previous: int, deadline: float | None) -> socket.socket:
        """A new channel, whose first packet will say whether it opened."""


class RunOptions(NamedTuple):
    """What one execution asks for besides its arguments."""

    deadline: float | None = None  # on time.monotonic()
    loop_timeout: float | None = None
    measure: bool = False
    bind_only: bool = False

    def control(self) -> pb.Control:
        control = pb.Control(measure=self.measure, bind_only=self.bind_only)
        if self.deadline is not None:
            control.timeout_ns = _nanoseconds(time_left(self.deadline) or 0)
        if self.loop_timeout is not None:
            control.loop_timeout_ns = _nanoseconds(self.loop_timeout)
        return control


DEFAULT_OPTIONS = RunOptions()


def until(deadline: float | None) -> RunOptions:
    """Without a deadline this is DEFAULT_OPTIONS itself, which lanes look for to take their shortest way."""
    return DEFAULT_OPTIONS if deadline is None else RunOptions(deadline)


def _nanoseconds(seconds: float) -> int:
    return max(1, round(min(seconds, 1e9) * 1e9))


def time_left(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    if (left := deadline - monotonic()) <= 0:
        raise MissedDeadline("the deadline passed before the request was served")
    return min(left, 1e6)  # poll() and locks overflow on longer waits


class _Staging:
    """A pool that is replaced by a larger one when a request outgrows it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.id = 0
        self.memory = _NOTHING

    def place(self, arguments: Arguments) -> Placed:
        offsets, end = [], 0
        for argument in arguments:
            offsets.append(end)
            if argument.pool == STAGED:
                end += argument.length + ALIGNMENT - argument.length % ALIGNMENT
        if end > len(self.memory):
            self._replace(max(end, _SMALLEST_POOL, min(len(self.memory) * 3 // 2, end + (64 << 20))))
        return [
            (argument._replace(pool=self.id, offset=offset), self.memory[offset : offset + argument.length])
            if argument.pool == STAGED
            else (argument, None)
            for argument, offset in zip(arguments, offsets, strict=True)
        ]

    def _replace(self, size: int) -> None:
        self.close()
        pool, mapping = self._link.add_pool(size)
        self.id, self.memory = pool, mapping.memory

    def close(self) -> None:
        pool, self.id, self.memory = self.id, 0, _NOTHING
        if pool:
            self._link.drop_pool(pool)


class BurstClient:
    """One execution at a time. It survives its worker: a channel that closes is replaced and the request repeated."""

    def __init__(self, link: Link, polls: bool = True) -> None:
        self._link, self._polls = link, polls
        self._inputs, self._outputs = _Staging(link), _Staging(link)
        self._layouts: dict[tuple[Arguments, Arguments], Layout] = {}
        self._layout_pools = (0, 0)
        self._room: dict[int, int] = {}  # for outputs that have outgrown what their callers expected
        self._burst = 0
        self._pending = False  # a reply is owed
        self._repeatable: Layout | None = None  # what a ring of the doorbell would run
        self.channel: socket.socket | None = None
        self.receiver: Receiver
        self.cancelled = False

    @property
    def capacity(self) -> int:
        return len(self._inputs.memory) + len(self._outputs.memory)

    def known_layout(self, inputs: Arguments, outputs: Arguments) -> Layout | None:
        return self._layouts.get((inputs, outputs))

    def layout(self, inputs: Arguments, outputs: Arguments, sizes: Sequence[int]) -> Layout:
        """Place a request whose staged outputs probably have these sizes. It is valid until the next is placed."""
        wanted = tuple(
            output._replace(length=size) if output.pool == STAGED else output
            for output, size in zip(outputs, sizes, strict=True)
        )
        try:
            rings = self._polls and doorbell.USABLE
            placed = self._inputs.place((_DOORBELL, *inputs) if rings else inputs)
            layout = Layout(wanted, placed, self._place_outputs(wanted), rings)
        finally:
            self._forget_stale_layouts()
        self._layouts[inputs, outputs] = layout
        return layout

    def wipe_outputs(self) -> None:
        view(self._outputs.memory, ElementType.UINT8, [len(self._outputs.memory)]).fill(0)

    def execute(self, layout: Layout, terms: RunOptions = DEFAULT_OPTIONS, reply: bytes | None = None) -> None:
        """Run, and leave the answer in `layout`. Given a reply, go on from an exchange that `send` began.

        Staged outputs grow as needed. Any other that is too small is left for the caller to find in the result.
        """
        alone = False
        for _ in range(_MAX_ATTEMPTS):
            if reply is None:
                try:
                    if (
                        self._repeatable is not layout
                        or terms is not DEFAULT_OPTIONS
                        or (reply := self._ring(layout)) is None
                    ):
                        if not self.try_send(layout, terms, alone):
                            self.send(layout, terms, alone)
                        reply = self.receive(polled=layout.sleeps)
                except BaseException:  # KeyboardInterrupt, for one
                    self.abort()
                    raise
            if not reply:
                alone = True
            elif reply == layout.reply or self.settle(layout, reply):
                if terms is DEFAULT_OPTIONS and not alone and not layout.sleeps:
                    self._repeatable = layout
                return
            reply = None
        raise WorkerLost(f"the execution was interrupted {_MAX_ATTEMPTS} times")

    def send(
        self, layout: Layout, terms: RunOptions = DEFAULT_OPTIONS, alone: bool = False, fences: Sequence[int] = ()
    ) -> None:
        attempts = _MAX_ATTEMPTS
        while not self.try_send(layout, terms, alone, fences):
            if not (attempts := attempts - 1):
                raise WorkerLost(f"{_MAX_ATTEMPTS} workers in a row ended before they took the request")
            self._open(self._burst if alone else 0, terms.deadline)  # a verdict is for the execution that earned it

    def try_send(self, layout: Layout, terms: RunOptions, alone: bool = False, fences: Sequence[int] = ()) -> bool:
        """Send if the channel is open. This never waits."""
        if self._pending:  # an exception came between a request and its reply, which must not pass for this one's
            self.abort()
        channel, message, self._repeatable = self.channel, layout.message, None
        if self.cancelled:
            raise Cancelled("the execution was cancelled")
        if channel is None:
            return False
        if terms is not DEFAULT_OPTIONS or alone or fences:
            control = terms.control()
            control.alone, control.fenced = alone, bool(fences)
            message += pb.Execution(control=control).SerializeToString()  # protobuf merges what is joined
        self._pending = True
        try:
            channel.send(message)
            if fences:
                packets.send(channel, b"f", fences)
        except ConnectionError:
            self.disconnect()
            return False
        return True

    def receive(self, polled: bool = False) -> bytes:
        """The reply, or nothing if the worker died first."""
        reply = self.receiver.receive(polled)
        self._pending = False
        if not reply:
            self.disconnect()
        return reply

    def settle(self, layout: Layout, reply: bytes) -> bool:
        """Take in a reply. False means that outputs have been given more room, and the run must be repeated."""
        result = pb.Result.FromString(reply)
        if result.HasField("error") and result.error.kind != pb.Error.KIND_OUTPUT_INSUFFICIENT_SIZE:
            raise unpack_error(result.error)
        short = {index: output.length for index, output in enumerate(result.outputs) if output.insufficient}
        if not short or not all(map(layout.is_staged, short)):
            layout.accept(reply, result)
            return True
        self._room |= {index: length + min(length // 2, 16 << 20) for index, length in short.items()}
        try:
            layout.place_outputs(self._place_outputs(layout.wanted))
        finally:
            self._forget_stale_layouts()
        return False

    def cancel(self) -> None:
        """From any thread: end the current execution, and refuse others until `cancelled` is cleared."""
        self.cancelled = True
        if channel := self.channel:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        """Give up on any execution under way, and return once the worker can no longer write its outputs."""
        if not self._pending:
            return
        try:
            with contextlib.suppress(OSError):
                if self.channel:
                    self.channel.shutdown(socket.SHUT_WR)
                    while self.channel.recv(packets.MAX_PACKET):
                        pass
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        channel, self.channel, self._pending, self._repeatable = self.channel, None, False, None
        if channel:
            channel.close()

    def close(self) -> None:
        """Give up the channel and the pools. A later request would get new ones."""
        self.disconnect()
        self._layouts.clear()
        self._room.clear()
        self._inputs.close()
        self._outputs.close()

    def _ring(self, layout: Layout) -> bytes | None:
        """The reply to the last request, asked for again by the doorbell; None if a packet would do better."""
        bell, receiver = layout.bell, self.receiver
        if bell is None or (count := bell[STATE]) != bell[RING] + 1 or self.cancelled or not receiver.polling:
            return None
        self._pending, self._repeatable = True, None
        bell[RING] = count
        receiver.poll(False, bell, STATE, count)
        if bell[STATE] == count + 1:
            self._pending = False
            return layout.reply
        assert self.channel is not None
        with contextlib.suppress(ConnectionError):  # then the channel's end will say that nothing runs any more
            self.channel.send(pb.Execution(collect=count).SerializeToString())
        return self.receive(polled=True)

    def _open(self, previous: int, deadline: float | None) -> None:
        channel = self._link.open_burst(previous, deadline)
        try:
            self.channel, self.receiver = channel, Receiver(channel, self._polls)
            if self.cancelled:
                raise Cancelled("the execution was cancelled")
            # Nothing has been sent yet, so it is safe to give up at the deadline while a worker starts.
            while not self.receiver.ready(None if deadline is None else 1000 * (time_left(deadline) or 0)):
                pass
            if greeting := channel.recv(packets.MAX_PACKET):
                result = pb.Result.FromString(greeting)
                self._burst = result.burst
                if result.HasField("error"):
                    raise unpack_error(result.error)
                return
        except ConnectionError:
            pass
        except BaseException:
            self.disconnect()
            raise
        self.disconnect()

    def _place_outputs(self, outputs: Arguments) -> Placed:
        roomy = tuple(
            output._replace(length=max(output.length, self._room.get(index, 0))) if output.pool == STAGED else output
            for index, output in enumerate(outputs)
        )
        try:
            return self._outputs.place(roomy)
        except BaseException:
            self._room.clear()  # or every later request would ask for as much
            raise

    def _forget_stale_layouts(self) -> None:
        pools = (self._inputs.id, self._outputs.id)
        if pools != self._layout_pools or len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
            self._layout_pools = pools
