"""A client's tie to a daemon. After a restart of the daemon, or in a forked child, it takes a new lease."""

import asyncio
import contextlib
import itertools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from time import monotonic
from typing import TypeVar

from google.protobuf.message import Message

from nnservice.channel.wire import LEASE_KEY, UNKNOWN_LEASE_KEY
from nnservice.client import background
from nnservice.client.credentials import Security, check_names
from nnservice.client.leases import HeldLease, SideLease
from nnservice.client.stub import Metadata, Stub, reply_to, socket_path
from nnservice.errors import Error, InvalidArgument, LeaseLost, PermissionDenied, ResourceExhausted, Unavailable
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_MAX_REPLICAS_TRIED = 128
_connections = weakref.WeakSet["Connection"]()
_inherited: list[object] = []  # a parent's gRPC objects, which would cancel its calls if they were collected


class Descriptor:
    """Owns a file descriptor, which closes when the last reference to this goes."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)


class _Sockets:
    """What a connection has open. It is apart from it so that it can be closed when the connection is dropped."""

    def __init__(self, stub: Stub) -> None:
        self.stub = stub
        self.lease: SideLease | HeldLease | None = None

    async def close(self) -> None:
        if self.lease:
            self.lease.close()
        self.stub.close()

    def abandon(self) -> None:
        if self.lease:
            background.Operation(self.close())


class Connection:
    """Its coroutines run on the background loop."""

    def __init__(self, target: str, shared_memory: bool, wait: float, security: Security) -> None:
        check_names(security)
        self.target, self._wait, self._security = target, wait, security
        self._path = socket_path(target)
        if not self._path and not target.rpartition(":")[2].isdigit():
            raise InvalidArgument(f"the target {target!r} is neither unix:PATH nor HOST:PORT")
        self.local = shared_memory and bool(self._path)
        """Whether pools can be shared with the daemon's workers."""
        self.closed = False
        self.max_queue = 0
        """The daemon's --max-queue, or 0 until it has first connected."""
        self._pool_ids = itertools.count(1)
        self._begin()
        _connections.add(self)

    def _begin(self) -> None:
        """All that a forked child must not share with its parent."""
        self.owner: object = None if self.closed else object()
        """Memory and state that were made under another owner are a parent process's."""
        self._sockets: _Sockets | None = None
        self._pools: dict[int, tuple[pb.Pool, Descriptor]] = {}
        self._locks = weakref.WeakValueDictionary[object, asyncio.Lock]()

    def check(self) -> None:
        if self.closed:
            raise InvalidArgument("the client is closed")

    @property
    def lease(self) -> SideLease | HeldLease | None:
        return self._sockets.lease if self._sockets else None

    @property
    def token(self) -> str:
        return self.lease.token if self.lease else ""

    def lock(self, key: object) -> asyncio.Lock:
        """Locks live here, so that a forked child has none of its parent's."""
        return self._locks.setdefault(key, asyncio.Lock())

    @property
    def stub(self) -> Stub:
        """From any thread."""
        if not (sockets := self._sockets):
            raise Unavailable("this process has not connected yet")
        return sockets.stub

    def metadata(self) -> Metadata:
        return ((LEASE_KEY, self.token), *self.stub.metadata())

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Await `attempt` with a live lease, and again for as long as it is worth waiting for the daemon."""
        give_up, pause, lease, replicas_tried = None, 0.001, None, 0
        while True:
            self.check()
            try:
                if not (self.lease and self.lease.alive):
                    await self._renew_lease()
                lease = self.lease
                return await attempt()
            except LeaseLost:
                if not replicas_tried:
                    await self.verify_lease()
                replicas_tried += 1  # a balancer may have sent it to a replica that does not have the lease
                if replicas_tried > _MAX_REPLICAS_TRIED or (isinstance(lease, SideLease) and lease.alive):
                    raise
            except Unavailable as error:
                self.check()
                # Only at first: later it may be a rotation under way, which is worth waiting for.
                if not self.max_queue and (reason := await background.in_thread(partial(self.stub.refusal, error))):
                    raise PermissionDenied(f"cannot use the daemon at {self.target}: {reason}") from None
                self.stub.follow_rotation()
                if give_up and monotonic() >= give_up:
                    raise Unavailable(f"no daemon answered at {self.target} within {self._wait:g} s: {error}") from None
                give_up = give_up or monotonic() + self._wait
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.05)

    async def attempt(self, method: str, request: Message | Iterable[Message], reply: type[M]) -> M:
        """One attempt at a call with one reply."""
        packed = (
            request.SerializeToString()
            if isinstance(request, Message)
            else (each.SerializeToString() for each in request)
        )
        return reply.FromString(await reply_to(self.stub.start(method, packed, self.metadata())))

    async def request(self, method: str, request: Message, reply: type[M]) -> M:
        return await self.retrying(lambda: self.attempt(method, request, reply))

    async def release(self, method: str, request: Message) -> None:
        """It always succeeds: a daemon that cannot be reached holds nothing of ours for long."""
        if (lease := self.lease) and lease.alive:
            with contextlib.suppress(Error):
                for _ in range(_MAX_REPLICAS_TRIED):  # until a balancer picks the one that has our lease
                    call = self.stub.start(method, request.SerializeToString(), self.metadata(), max(1, self._wait))
                    await reply_to(call)
                    if UNKNOWN_LEASE_KEY not in dict(call.trailing_metadata()):
                        return
                lease.close()

    async def verify_lease(self) -> None:
        """Find out whether a lease over TCP has ended, by releasing a pool that it cannot have."""
        if isinstance(self.lease, HeldLease):
            await self.release("ReleasePool", pb.PoolId())

    async def register_pool(self, spec: pb.Pool, file: Descriptor, durable: bool) -> int:
        """One attempt. A durable pool keeps its descriptor, and is registered under the same id after a restart."""
        side, spec.id = self.side, next(self._pool_ids)
        try:
            await side.call(side_pb2.SideRequest(register_pool=spec), [file.fd])
        except asyncio.CancelledError:
            side.post(side_pb2.SideRequest(release_pool=spec.id))
            raise
        if durable and not self.closed:
            self._pools[spec.id] = (spec, file)
        return spec.id

    def release_pool(self, pool: int) -> Awaitable[object]:
        """It always succeeds, and need not be awaited."""
        self._pools.pop(pool, None)
        return self.side.post(side_pb2.SideRequest(release_pool=pool))

    @property
    def side(self) -> SideLease:
        assert isinstance(self.lease, SideLease)
        return self.lease

    async def close(self) -> None:
        self.closed, self.owner = True, None
        self._pools.clear()
        if self._sockets:
            await self._sockets.close()

    async def _renew_lease(self) -> None:
        async with self.lock(self):
            if self.lease and self.lease.alive:
                return
            self.check()
            if not self._sockets:
                self._sockets = _Sockets(Stub(self.target, self._security))
                weakref.finalize(self, self._sockets.abandon).atexit = False
            pools = dict(self._pools)
            with contextlib.ExitStack() as undo:
                try:
                    async with asyncio.timeout(max(1, self._wait)):
                        lease: SideLease | HeldLease
                        if self._path:
                            undo.callback((lease := SideLease()).close)
                            await _open_side(lease, self._path, pools.values())
                        limits = (await self.attempt("GetCapabilities", pb.Empty(), pb.Capabilities)).limits
                        if not self._path:
                            undo.callback((lease := HeldLease(self.stub)).close)
                            await lease.open()
                except TimeoutError:
                    raise Unavailable("it did not answer") from None
                self.check()
                undo.pop_all()
            self._sockets.lease, self.max_queue = lease, max(1, int(limits["max-queue"]))
            for pool in pools.keys() - self._pools.keys():  # released meanwhile
                self.release_pool(pool)


async def _open_side(lease: SideLease, path: str, pools: Iterable[tuple[pb.Pool, Descriptor]]) -> None:
    await lease.open(path)
    for spec, file in pools:
        # One that is no longer fit must not keep the others out; whoever names it will be told.
        with contextlib.suppress(InvalidArgument, ResourceExhausted):
            await lease.call(side_pb2.SideRequest(register_pool=spec), [file.fd])


def _leave_parent() -> None:
    for connection in list(_connections):
        if connection._sockets:
            _inherited.append((connection._sockets.stub, connection._sockets.lease))
            connection._sockets.lease = None  # so that nothing is released in the parent's name
        connection._begin()


os.register_at_fork(after_in_child=_leave_parent)
