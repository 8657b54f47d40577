"""Executions that come by gRPC. The daemon stages their bytes in a pool of its own, and runs them as any burst."""

import socket
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from time import monotonic

import numpy as np

from nnservice.channel.cancellation import Cancellation
from nnservice.channel.old_burst import DEFAULT_OPTIONS, BurstClient, RunOptions
from nnservice.channel.old_layout import Arguments, Layout
from nnservice.channel.wire import OMITTED, STAGED
from nnservice.daemon.bursts import Bursts
from nnservice.daemon.leases import Lease
from nnservice.daemon.pools import PoolEntry, PoolTable
from nnservice.daemon.prepared import Prepared
from nnservice.daemon.settings import Settings
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.memory.pool import Mapping
from nnservice.numerics.elements import Bytes
from nnservice.v1 import service_pb2 as pb

_IDLE_SECONDS = 10.0
_SMALL = 4096  # bytes, below which calling NumPy costs more than its work
_SMALL_LANE = 16 << 20


class _Route:
    """The link of the lanes that one lease has to one model."""

    def __init__(self, pools: PoolTable, bursts: Bursts, lease: Lease, model: Prepared, nice: int) -> None:
        self._pools, self._bursts, self.lease, self.model, self._nice = pools, bursts, lease, model, nice

    def add_pool(self, size: int) -> tuple[int, Mapping]:
        with self._pools.allocate(self.lease, size, staging=True) as entry:
            return entry.spec.id, Mapping(entry.fd, size, order="little")

    def drop_pool(self, pool: int) -> None:
        self._pools.release(self.lease, pool)

    def open_burst(self, previous: int, deadline: float | None) -> socket.socket:
        return self._bursts.relay(self.lease, self.model, self._nice, previous, deadline)


class Relay:
    def __init__(self, settings: Settings, pools: PoolTable, bursts: Bursts) -> None:
        self._max_inline, self._pools, self._bursts = settings.max_inline_size, pools, bursts
        self._nobody = Lease(settings)  # for requests that name no pool
        self._lock = threading.Lock()
        self._idle = defaultdict[tuple[Lease, Prepared, int], list[tuple[float, BurstClient]]](list)

    @contextmanager
    def execute(
        self,
        model: Prepared,
        inputs: Arguments,
        outputs: Arguments,
        data: Sequence[Iterable[Bytes] | None],
        *,
        lease: Lease | None = None,
        terms: RunOptions = DEFAULT_OPTIONS,
        nice: int = 0,
        cancellation: Cancellation | None = None,
    ) -> Iterator[Layout]:
        """Run, and lend the layout for reading its result and staged outputs, which are little-endian.

        There is an argument for each of the model's inputs and outputs, in its order, and `data` has the chunks of
        each staged input. A lease is needed only if an argument names a pool. The lengths of staged outputs do not
        matter. An output in a pool that proved too small is marked in the result.
        """
        owner = lease or self._nobody
        named = [self._pools.find(owner, argument.pool) for argument in (*inputs, *outputs) if argument.pool > OMITTED]
        key = (owner if named else self._nobody, model, nice)
        lane, used = self._take(key), 0
        try:
            layout = lane.known_layout(inputs, outputs) or self._lay_out(lane, model, inputs, outputs)
            for memory, chunks in zip(layout.inputs, data, strict=True):
                if memory is not None:
                    _fill(memory, chunks or ())
            try:
                if cancellation:
                    cancellation.aim(lane)
                with _turn_at_buffers(named, outputs) if named else nullcontext():
                    lane.execute(layout, terms)
            except BaseException:
                lane.wipe_outputs()
                raise
            finally:
                if cancellation:
                    cancellation.aim(None)
            try:
                yield layout
            finally:
                # An engine that left part of an output unwritten would otherwise hand on this client's bytes.
                for memory in layout.outputs:
                    if memory and len(memory) <= _SMALL:
                        memory[:] = bytes(len(memory))
                    elif memory:
                        np.frombuffer(memory, np.uint8).fill(0)
                if lane.capacity > _SMALL_LANE:
                    used = sum(len(memory or b"") for memory in (*layout.inputs, *layout.outputs))
        finally:
            if lane.capacity > _SMALL_LANE + 8 * used:  # small requests must not keep a large one's memory
                lane.close()
            with self._lock:
                self._idle[key].append((monotonic(), lane))
            if model.closed or key[0].closed.is_set():
                self.expire()

    def expire(self) -> None:
        """Close the lanes that have been idle for a while, or whose lease or model is gone."""
        stale, now = [], monotonic()
        with self._lock:
            for (lease, model, nice), lanes in list(self._idle.items()):
                gone = model.closed or lease.closed.is_set()
                while lanes and (gone or now - lanes[0][0] > _IDLE_SECONDS):
                    stale.append(lanes.pop(0)[1])
                if not lanes:
                    del self._idle[lease, model, nice]
        for lane in stale:
            lane.close()

    def _take(self, key: tuple[Lease, Prepared, int]) -> BurstClient:
        with self._lock:
            if lanes := self._idle.get(key):
                return lanes.pop()[1]
        polls = key[1].options.preference != pb.PREFERENCE_LOW_POWER
        return BurstClient(_Route(self._pools, self._bursts, *key), polls)

    def _lay_out(self, lane: BurstClient, model: Prepared, inputs: Arguments, outputs: Arguments) -> Layout:
        if (size := sum(argument.length for argument in inputs if argument.pool == STAGED)) > self._max_inline:
            raise ResourceExhausted(
                f"{size} bytes of inputs are past the limit of {self._max_inline} (--max-inline-size)"
            )
        return lane.layout(inputs, outputs, model.signature.output_sizes(inputs, outputs))


def _turn_at_buffers(named: list[PoolEntry], outputs: Arguments) -> ExitStack:
    """Wait for whoever still writes the buffers that are named, and hold those that will be written."""
    written, held = {output.pool for output in outputs}, ExitStack()
    for id_, entry in sorted({entry.spec.id: entry for entry in named if entry.buffer}.items()):
        if id_ in written:
            held.enter_context(entry.writing)
        else:
            entry.await_writer()
    return held


def _fill(memory: memoryview, chunks: Iterable[Bytes]) -> None:
    at = 0
    for chunk in chunks:
        end = at + len(chunk)
        if end > len(memory):
            raise InvalidArgument(f"more bytes were sent than the {len(memory)} that an input was said to have")
        memory[at:end] = chunk
        at = end
    if at != len(memory):
        raise InvalidArgument(f"only {at} of an input's {len(memory)} bytes were sent")
