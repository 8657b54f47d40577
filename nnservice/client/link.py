"""A local runner's dealings with the daemon: its staging pools, and its channels to the model's worker."""

import asyncio
import contextlib
import socket
import sys
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from nnservice.channel import packets
from nnservice.channel.burst import MAX_ATTEMPTS
from nnservice.channel.receiver import Receiver
from nnservice.channel.staging import NeedsPool
from nnservice.channel.wire import pack_order, unpack_error
from nnservice.client import background, loans
from nnservice.client.connection import Descriptor
from nnservice.client.runner import Runner, runners
from nnservice.errors import ResourceExhausted, UnknownModel, WorkerLost
from nnservice.memory.pool import ASHMEM, Mapping, create_ashmem
from nnservice.v1 import execution_pb2, side_pb2
from nnservice.v1 import service_pb2 as pb

T = TypeVar("T")


class WorkerLink:
    """Its coroutines run on the background loop. `with_memory` and `connect` are their blocking forms."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._connection, self.staging = runner, runner.connection, runner.describer.staging
        self.polls = runner.info.options.preference != pb.PREFERENCE_LOW_POWER
        self._lease = ""  # under which the pools were registered
        self._channels = weakref.WeakSet[socket.socket]()
        self.pools: dict[int, tuple[Mapping, Descriptor] | None] = {}
        """By id. Only those that are large enough to be lent to the caller keep a descriptor."""

    def with_memory(self, attempt: Callable[[], T], deadline: float | None) -> T:
        while True:
            try:
                return attempt()
            except NeedsPool as need:
                background.run(background.within(deadline, self._provide(need)))

    def connect(self, previous: int, deadline: float | None) -> tuple[socket.socket, int]:
        return background.run(background.within(deadline, self.open_burst(previous)))

    async def add_pool(self, size: int) -> tuple[int, memoryview]:
        async def attempt() -> tuple[int, memoryview]:
            large = size >= loans.SMALLEST
            file, mapping = await background.in_thread(partial(_allocate, size)) if large else _allocate(size)
            self._check()
            spec = pb.Pool(kind=ASHMEM, size=size, byte_order=pack_order(sys.byteorder))
            pool = await self._connection.register_pool(spec, file, self._runner.durable)
            self.pools[pool] = (mapping, file) if large else None
            if self._runner.ended:
                self.drop_pools([pool])
            self._check()
            return pool, mapping.memory

        return await self._retrying(attempt)

    async def open_burst(self, previous: int, pipelined: bool = False) -> tuple[socket.socket, int]:
        """A channel that a worker has greeted, and its burst's id. A pipeline reads the greeting again for itself."""
        ref = self._runner.ref

        async def attempt() -> tuple[socket.socket, int]:
            nonlocal previous
            for _ in range(MAX_ATTEMPTS):
                self._check()
                info = ref.info
                request = side_pb2.OpenBurst(
                    model=info.id, priority=ref.head.priority, previous=previous, pipelined=pipelined
                )
                try:
                    channel = await self._connection.side.call(side_pb2.SideRequest(open_burst=request))
                    assert channel is not None
                    if burst := await self._greeting(channel, socket.MSG_PEEK * pipelined):
                        return channel, burst
                except UnknownModel:
                    await ref.renew(info)
            raise WorkerLost(f"{MAX_ATTEMPTS} workers in a row ended before they took the request")

        return await self._retrying(attempt)

    def drop_pools(self, pools: list[int]) -> list[Awaitable[object]]:
        return [self._connection.release_pool(pool) for pool in pools if self.pools.pop(pool, False) is not False]

    def cancel_all(self) -> None:
        for channel in list(self._channels):
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)

    async def _provide(self, need: NeedsPool) -> None:
        lock = self._connection.lock(self)
        waited = lock.locked()
        async with lock:
            if not (waited and need.shared):  # or a hundred threads would each add the pool that all of them lack
                self.staging.add(need, *await self.add_pool(need.size))

    async def _greeting(self, channel: socket.socket, flags: int) -> int:
        """The burst's id, or 0 if its worker ended first. Unless it is open, the channel is closed."""
        self._channels.add(channel)
        with contextlib.ExitStack() as undo, contextlib.suppress(ConnectionError):
            undo.enter_context(channel)
            await background.readable(channel.fileno())
            greeting = execution_pb2.Result.FromString(channel.recv(packets.MAX_PACKET, flags))
            self._check()
            if greeting.HasField("error"):
                raise unpack_error(greeting.error)
            if greeting.burst:
                undo.pop_all()
            return greeting.burst
        return 0

    async def _retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Out of descriptors, it closes the idle channels of other models and tries once more."""
        try:
            return await self._connection.retrying(attempt)
        except ResourceExhausted as error:
            if "Too many open files" not in str(error):
                raise
        for runner in runners():
            runner.close_idle_channels()
        await asyncio.sleep(0.01)  # for pipelines, which close on their own loops
        return await self._connection.retrying(attempt)

    def _check(self) -> None:
        runner, token = self._runner, self._connection.token
        self._lease = self._lease or token
        if self._lease != token and not runner.durable and not runner.ended:
            runner.retire()  # its pools went with the old lease
        runner.check()


class PipelineLink:
    """The same for a pipeline, which may be on any event loop."""

    def __init__(self, link: WorkerLink) -> None:
        self._link = link
        self._receiver: Receiver | None = None

    def poll(self) -> bool:
        """Wait a moment for a reply, which is quicker than being woken for it."""
        return self._receiver is not None and self._receiver.poll(briefly=True)

    async def add_pool(self, size: int) -> tuple[int, memoryview]:
        return await background.wait(self._link.add_pool(size))

    async def open_burst(self, previous: int) -> socket.socket:
        channel, _ = await background.wait(self._link.open_burst(previous, pipelined=True))
        self._receiver = Receiver(channel, self._link.polls)
        return channel


def _allocate(size: int) -> tuple[Descriptor, Mapping]:
    file = Descriptor(create_ashmem(size))
    return file, Mapping(file.fd, size, order=sys.byteorder)
