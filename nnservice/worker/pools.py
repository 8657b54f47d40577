"""The pools that this worker has mapped. It asks the daemon for each when a request first names it."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from nnservice.channel import packets
from nnservice.channel.wire import unpack_order
from nnservice.errors import Error, NotFound, ResourceExhausted
from nnservice.memory.pool import Mapping
from nnservice.v1 import worker_pb2 as pb

_MAX_ASKED = 32  # at a time, oldest first, so that requests for many pools cannot flood the control socket


@dataclass(eq=False)
class Pool:
    mapping: Mapping
    buffer: pb.Attachment.Buffer | None
    released: bool = False
    cached: set[tuple[int, bytes]] = field(default_factory=set)
    """The keys of the cached bindings that use it."""


class NotMapped(Exception):
    def __init__(self, pool: int) -> None:
        self.pool = pool


class Pools:
    def __init__(self, report: Callable[[pb.Report], None], max_waiting: int) -> None:
        self._report, self._max_waiting = report, max_waiting
        self._waiting = 0
        self._lock = threading.Lock()
        self._mapped: dict[tuple[int, int], Pool] = {}
        self._awaited: dict[tuple[int, int], list[Callable[[Error | None], None]]] = {}

    def find(self, lease: int, pool: int) -> Pool:
        try:
            return self._mapped[lease, pool]
        except KeyError:
            raise NotMapped(pool) from None

    def fetch(self, lease: int, pool: int, then: Callable[[Error | None], None]) -> None:
        """Ask the daemon for a pool, and call `then` once it is mapped, or with the reason why it is not."""
        key = (lease, pool)
        with self._lock:
            mapped, refused, ask = key in self._mapped, self._waiting >= self._max_waiting, False
            if not mapped and not refused:
                self._waiting += 1
                ask = key not in self._awaited and len(self._awaited) < _MAX_ASKED
                self._awaited.setdefault(key, []).append(then)
        if mapped or refused:
            then(None if mapped else ResourceExhausted(f"{self._max_waiting} executions already wait for their pools"))
        elif ask:
            self._ask(key)

    def attach(self, attachment: pb.Attachment, fds: list[int]) -> None:
        key, pool, failure = (attachment.key.lease, attachment.key.pool), attachment.pool, None
        try:
            if not fds:
                raise NotFound(f"this lease has no pool or buffer {attachment.key.pool}")
            order = unpack_order(pool.byte_order)
            mapping = Mapping(fds[0], pool.size, pool.offset, writable=not pool.read_only, order=order)
            self._mapped.setdefault(key, Pool(mapping, attachment.buffer if attachment.HasField("buffer") else None))
        except Error as error:
            failure = error
        finally:
            packets.close_all(fds)
        with self._lock:
            waiters = self._awaited.pop(key, [])
            self._waiting -= len(waiters)
            following = next(itertools.islice(self._awaited, _MAX_ASKED - 1, None), None) if waiters else None
        if following:
            self._ask(following)
        for then in waiters:
            then(failure)

    def detach(self, key: pb.PoolKey) -> Pool | None:
        """The pool is unmapped when the last execution that uses it has ended."""
        if pool := self._mapped.pop((key.lease, key.pool), None):
            pool.released = True
        return pool

    def _ask(self, key: tuple[int, int]) -> None:
        self._report(pb.Report(need_pool=pb.PoolKey(lease=key[0], pool=key[1])))
