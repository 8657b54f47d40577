"""Triton's system shared memory: pools by path, under names that belong to the user who registered them."""

import os
from collections.abc import Callable
from typing import NamedTuple

from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.daemon.settings import Settings
from nnservice.errors import AlreadyExists, InvalidArgument, NotFound
from nnservice.v1 import service_pb2

_MAX_TEXT = 1024


class Region(NamedTuple):
    name: str
    key: str
    entry: PoolEntry


class Regions:
    """The protocol has no leases, so each user's regions are held by a lease that never ends."""

    def __init__(self, settings: Settings, pools: PoolTable, in_use: Callable[[], set[PoolEntry]]) -> None:
        self._settings, self._pools, self._in_use = settings, pools, in_use
        self._leases: dict[str, Lease] = {}
        self._named: dict[str, dict[str, Region]] = {}  # by user, then by name

    def of(self, user: str) -> list[Region]:
        return list(self._named.get(user, {}).values())

    def find(self, user: str, name: str) -> Region:
        if region := self._named.get(user, {}).get(name):
            return region
        raise NotFound(f"no shared memory region {name!r} is registered")

    async def register(self, user: str, name: str, key: str, offset: int, size: int) -> None:
        """The same name and key again replace the old mapping: their client has probably been restarted."""
        if not 0 < len(name) <= _MAX_TEXT or len(key) > _MAX_TEXT:
            raise InvalidArgument(f"a region needs a name, and that and its key may have {_MAX_TEXT} characters each")
        lease = self._leases.get(user) or self._leases.setdefault(user, Lease(self._settings, user))
        named = self._named.setdefault(user, {})
        if (old := named.get(name)) and old.key != key and not self._abandoned([old]):
            raise AlreadyExists(f"shared memory region {name!r} is already registered, with another key")
        if lease.pools.used >= lease.pools.limit:
            self.unregister(user, "")
        spec = service_pb2.Pool(offset=offset, size=size)
        entry = await self._pools.register_path(lease, spec, key.lstrip("/"), private=True)
        self.unregister(user, name)
        named[name] = Region(name, key, entry)

    def unregister(self, user: str, name: str) -> None:
        """Clients start by unregistering with no name, which must not take the regions of those still running."""
        regions = (
            [region for region in self.of(user) if region.name == name] if name else self._abandoned(self.of(user))
        )
        for region in regions:
            del self._named[user][region.name]
            self._pools.release(region.entry.owner, region.entry.spec.id)

    def _abandoned(self, regions: list[Region]) -> list[Region]:
        """Those that are idle, and whose file has been deleted."""
        busy = self._in_use()
        return [region for region in regions if region.entry not in busy and not os.fstat(region.entry.fd).st_nlink]
