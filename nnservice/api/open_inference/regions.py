"""System shared memory: pools by path, under names that all clients share."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nnservice.api.routing import AlreadyExists
from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import Lease
from nnservice.errors import InvalidArgument, NotFound
from nnservice.v1 import service_pb2

_MAX_TEXT = 1024


class Region(NamedTuple):
    name: str
    key: str
    offset: int
    size: int
    pool: int


class Regions:
    """The protocol gives a region no owner, so they all belong to one lease that never ends."""

    def __init__(self, daemon: Daemon, in_use: Callable[[], Iterable[Region]]) -> None:
        self._pools, self._in_use = daemon.pools, in_use
        self._lock = threading.Lock()
        self.lease = Lease(daemon.settings)
        self.lease.top_priority = service_pb2.PRIORITY_HIGH
        self.named: dict[str, Region] = {}

    def find(self, name: str) -> Region:
        if region := self.named.get(name):
            return region
        raise NotFound(f"no shared memory region {name!r} is registered")

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        """The same name and key again replace the old mapping: their client has probably been restarted."""
        if not 0 < len(name) <= _MAX_TEXT or len(key) > _MAX_TEXT:
            raise InvalidArgument(f"a region needs a name, and that and its key may have {_MAX_TEXT} characters each")
        with self._lock:
            old = self.named.get(name)
            if old and old.key != key and not self._abandoned([old]):
                raise AlreadyExists(f"shared memory region {name!r} is already registered, with another key")
            if self.lease.pools.used >= self.lease.pools.limit:
                self._remove(self._abandoned(self.named.values()))
            spec = service_pb2.Pool(offset=offset, size=size)
            pool = self._pools.register_path(self.lease, spec, key.lstrip("/"))
            self.named[name] = Region(name, key, offset, size, pool)
            if old:
                self._pools.release(self.lease, old.pool)

    def unregister(self, name: str) -> None:
        """Clients start by unregistering with no name, which must not take the regions of those still running."""
        with self._lock:
            if not name:
                self._remove(self._abandoned(self.named.values()))
            elif name in self.named:
                self._remove([self.named[name]])

    def _abandoned(self, regions: Iterable[Region]) -> list[Region]:
        busy = set(self._in_use())
        idle = [region for region in regions if region not in busy]
        return [region for region in idle if not os.fstat(self._pools.find(self.lease, region.pool).fd).st_nlink]

    def _remove(self, regions: list[Region]) -> None:
        for region in regions:
            del self.named[region.name]
            self._pools.release(self.lease, region.pool)
