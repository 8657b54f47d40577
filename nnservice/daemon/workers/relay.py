"""The daemon's own way to one model's worker, for all requests that come by gRPC or HTTP."""

import socket

from nnservice.channel.pipeline import Pipeline
from nnservice.channel.staging import Staging
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.bursts import Bursts
from nnservice.errors import UnknownModel
from nnservice.memory.pool import Mapping
from nnservice.v1 import side_pb2


class Relay:
    """To the worker it is one more client, whose lease has the staging pools and those that requests have named."""

    def __init__(
        self,
        settings: Settings,
        pools: PoolTable,
        bursts: Bursts,
        model: Prepared | None,
        parent: "Relay | None" = None,
    ) -> None:
        """An ensemble's relay has no model. It is the `parent` of those for its steps."""
        self._pools, self._bursts, self.model, self.parent = pools, bursts, model, parent
        self.lease: Lease = parent.lease if parent else Lease(settings)
        self.staging: Staging = parent.staging if parent else Staging()
        self.pipeline = Pipeline(self, self.staging)

    def share(self, entry: PoolEntry) -> int:
        """The id by which this relay's executions can name a caller's pool."""
        return entry.spec.id if entry.owner is self.lease else self._pools.share(entry, self.lease)

    async def add_pool(self, size: int) -> tuple[int, memoryview]:
        entry = await self._pools.allocate(self.lease, size, staging=True)
        return entry.spec.id, Mapping(entry.fd, size, order="little").memory

    async def open_burst(self, previous: int) -> socket.socket:
        assert self.model
        asked = side_pb2.OpenBurst(previous=previous, pipelined=True)
        return self._bursts.open(self.lease, self.model, asked, relayed=True)[1]

    def sweep(self, everything: bool = False) -> None:
        for pool in self.staging.sweep(everything):
            self._pools.release(self.lease, pool)

    def close(self) -> None:
        """Executions that the worker already has go on to their end."""
        if self.model:
            self.pipeline.close(UnknownModel(f"model {self.model.id[:12]} was released; prepare it again"))
        if not self.parent:
            self.lease.closed.set()
            self.sweep(everything=True)
            self._pools.release_all(self.lease)
