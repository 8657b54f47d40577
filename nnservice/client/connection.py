"""A client's tie to a daemon. When the daemon restarts, it takes a new lease and registers its pools again."""

import contextlib
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep
from typing import Any, TypeVar

import grpc

from nnservice.channel import packets
from nnservice.channel.burst import time_left
from nnservice.channel.wire import LEASE_KEY, UNKNOWN_LEASE_KEY
from nnservice.client.credentials import Security
from nnservice.client.leases import HeldLease, SideLease
from nnservice.client.stub import Stub, socket_path, translate
from nnservice.errors import Error, InvalidArgument, LeaseLost, PermissionDenied, ResourceExhausted, Unavailable
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2

T = TypeVar("T")

MAX_AT_ONCE = 64
"""Submitted or awaited runs of one client. More wait here, where they cost no channel and no pools."""
_MAX_BACKGROUND = 256
_MAX_REPLICAS_TRIED = 128
_connections = weakref.WeakSet["Connection"]()


class Connection:
    def __init__(self, target: str, shared_memory: bool, wait: float, security: Security) -> None:
        self.target, self._wait = target, wait
        self._path = socket_path(target)
        self.local = shared_memory and self._path is not None
        """Whether pools can be shared with the daemon's workers."""
        if not self._path and not target.rpartition(":")[2].isdigit():
            raise InvalidArgument(f"the target {target!r} is neither unix:PATH nor HOST:PORT")
        self.ended = ""
        """Why it can no longer be used."""
        self.stub = Stub(target, security)
        self.background = ThreadPoolExecutor(_MAX_BACKGROUND, "nnservice")
        self.submissions = ThreadPoolExecutor(MAX_AT_ONCE, "nnservice-run")
        self.abandoned = deque[Callable[[], None]]()
        """How to release what the garbage collector has found; it may not do that itself, inside any lock."""
        self._lock = threading.RLock()
        self._lease: SideLease | HeldLease | None = None
        self._pools: dict[int, tuple[pb.Pool, int]] = {}
        self._last_pool = 0
        self._channels = weakref.WeakSet[socket.socket]()
        weakref.finalize(self, _close_pools, self._pools)
        _connections.add(self)

    def check(self) -> None:
        if self.ended:
            raise InvalidArgument(self.ended)

    @property
    def token(self) -> str:
        return self._lease.token if self._lease else ""

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ((LEASE_KEY, self.token), *self.stub.metadata())

    def retrying(self, attempt: Callable[[], T], deadline: float | None = None, reconnects: bool = True) -> T:
        """Call `attempt` with a live lease, and again for as long as it is worth waiting for the daemon."""
        give_up, pause = None, 0.001
        while True:
            self.check()
            try:
                try:
                    if reconnects:
                        self.renew_lease()
                    return attempt()
                except grpc.RpcError as failure:
                    raise translate(failure) from None
            except (Unavailable, LeaseLost) as error:
                self.check()
                if isinstance(error, LeaseLost) and not (isinstance(self._lease, SideLease) and not self._lease.alive):
                    raise
                # Only at first: later it may be a rotation under way, which is worth waiting for.
                if self._lease is None and (reason := self.stub.refusal(error)):
                    raise PermissionDenied(f"cannot use the daemon at {self.target}: {reason}") from None
                self.stub.follow_rotation()
                give_up = give_up or monotonic() + self._wait
                if monotonic() >= give_up:
                    raise Unavailable(f"no daemon answered at {self.target} within {self._wait:g} s: {error}") from None
            except ValueError:
                self.check()  # gRPC's word for a channel that another thread has closed
                raise
            sleep(min(pause, time_left(deadline) or pause))
            pause = min(2 * pause, 0.05)

    def call(self, method: str, request: Any, deadline: float | None = None) -> Any:
        """One attempt at a gRPC call."""
        return self.stub.methods[method](request, metadata=self.metadata, timeout=time_left(deadline))

    def attempt(self, method: str, request: Any) -> Any:
        """Likewise, for a caller that looks at the error itself."""
        try:
            return self.call(method, request)
        except grpc.RpcError as failure:
            raise translate(failure) from None

    def request(self, method: str, request: Any, deadline: float | None = None) -> Any:
        return self.retrying(lambda: self.call(method, request, deadline), deadline)

    def release(self, method: str, request: Any) -> None:
        """It always succeeds: a daemon that cannot be reached holds nothing of ours for long."""
        if not self.ended and self._lease and self._lease.alive:
            with contextlib.suppress(grpc.RpcError, ValueError):
                send, deadline = self.stub.methods[method].with_call, monotonic() + max(1, self._wait)
                for _ in range(_MAX_REPLICAS_TRIED):  # until a balancer picks the one that has our lease
                    _, call = send(request, metadata=self.metadata, timeout=deadline - monotonic())
                    if UNKNOWN_LEASE_KEY not in dict(call.trailing_metadata()) or not self._lease.alive:
                        break

    def release_abandoned(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.abandoned.popleft()()

    def renew_lease(self) -> None:
        if self._lease and self._lease.alive:
            return
        with self._lock:
            if self._lease and self._lease.alive:
                return
            self.check()
            patience = max(1, self._wait)
            lease = SideLease(self._path, patience) if self._path else HeldLease(self.stub, patience)
            if isinstance(lease, SideLease):
                for spec, fd in self._pools.values():
                    # One that is no longer fit must not keep the others out; whoever names it will be told.
                    with contextlib.suppress(InvalidArgument, ResourceExhausted):
                        lease.call(side_pb2.SideRequest(register_pool=spec), [fd])
            old, self._lease = self._lease, lease
            if old:
                old.close()

    def add_pool(self, spec: pb.Pool, fd: int, deadline: float | None = None) -> int:
        """The caller keeps `fd`. The id stays the same across restarts."""

        def register() -> int:
            with self._lock:
                spec.id = self._last_pool = self._last_pool + 1
                self._side().call(side_pb2.SideRequest(register_pool=spec), [fd], deadline)
                self._pools[spec.id] = (spec, os.dup(fd))
                return spec.id

        return self.retrying(register, deadline)

    def drop_pool(self, pool: int, deadline: float | None = None) -> None:
        if not self.ended:
            with self._lock, contextlib.suppress(Error):
                if known := self._pools.pop(pool, None):
                    os.close(known[1])
                    self._side().call(side_pb2.SideRequest(release_pool=pool), (), deadline)

    def open_burst(self, request: side_pb2.OpenBurst, deadline: float | None) -> socket.socket:
        """One attempt."""
        channel = packets.adopt(self._side().call(side_pb2.SideRequest(open_burst=request), (), deadline)[0])
        self._channels.add(channel)
        return channel

    def close(self) -> None:
        if not self.ended:
            self.ended = "the client is closed"
            with self._lock:
                for channel in list(self._channels):
                    with contextlib.suppress(OSError):
                        channel.shutdown(socket.SHUT_WR)  # another thread may be waiting on it
                self._let_go()
            self.stub.channel.close()
            self.background.shutdown(wait=False)
            self.submissions.shutdown(wait=False)

    def disown(self) -> None:
        """In a forked child: close our copies, so that the parent's lease ends when the parent does."""
        self.ended = self.ended or "this handle was inherited through fork(); a child process needs a Client of its own"
        for channel in list(self._channels):
            channel.close()
        if self._path:
            self._let_go()

    def _let_go(self) -> None:
        if self._lease:
            self._lease.close()
        _close_pools(self._pools)

    def _side(self) -> SideLease:
        assert isinstance(self._lease, SideLease)
        return self._lease


def _close_pools(pools: dict[int, tuple[pb.Pool, int]]) -> None:
    while pools:
        os.close(pools.popitem()[1][1])


def _disown_all() -> None:
    for connection in list(_connections):
        connection.disown()


os.register_at_fork(after_in_child=_disown_all)
