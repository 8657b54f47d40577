"""One stream in the daemon: its state, the version of the model that it stays on, and its share of the limits."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nnservice.channel.layout import Layout
from nnservice.daemon.background import in_thread, run_later
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.quota import Charge, Limits
from nnservice.daemon.repository.served import Served
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.daemon.settings import Settings
from nnservice.memory.pool import Mapping as MappedPool
from nnservice.numerics.elements import Bytes, Shape, encode
from nnservice.state.arena import Arena, NeedsMemory
from nnservice.state.holder import State
from nnservice.state.pairs import Form, StatePairs


class Resources(NamedTuple):
    """What streams draw on."""

    settings: Settings
    limits: Limits
    pools: PoolTable
    make_room: Callable[[int], None]


class StreamedModel:
    """What the streams on one version of a model share. Its lease holds the model, and owns the arena's pools."""

    def __init__(self, target: Served | Prepared, model: Prepared, resources: Resources) -> None:
        self.model, self.resources, self.lease = model, resources, Lease(resources.settings)
        self.pairs = StatePairs(model.info)
        self.target = _without_state(target, self.pairs) if isinstance(target, Served) else target
        self.sequences = target.sequences if isinstance(target, Served) else None
        self.arena = Arena(run_later)
        self.streams = 0
        self._adding = asyncio.Lock()
        self._last: tuple[bytes, Form] = (b"", ())

    def form_of(self, layout: Layout) -> Form:
        if layout.reply != self._last[0]:
            self._last = layout.reply, self.pairs.form_of(layout.result)
        return self._last[1]

    def find_pool(self, pool: int) -> PoolEntry:
        return self.resources.pools.find(self.lease, pool)

    async def add_pool(self, size: int) -> None:
        """Unless another stream has added one meanwhile."""
        known = len(self.arena.pools)
        async with self._adding:
            if len(self.arena.pools) == known:
                entry = await self.resources.pools.allocate(self.lease, size, staging=True, sparse=True)
                self.arena.add(entry.spec.id, MappedPool(entry.fd, size, order="little"))


class Stream:
    __slots__ = ("_count", "_lease", "host", "state")

    def __init__(self, host: StreamedModel, lease: Lease) -> None:
        """It counts against `lease` until `close`, even if that lease ends first."""
        self._count = Charge(lease.user, (lease.streams, 1), (host.resources.limits.streams, 1))
        self.host, self._lease, self.state = host, lease, State(host.pairs, host.arena)
        host.streams += 1

    @property
    def started(self) -> bool:
        """Whether it has its first state yet."""
        return len(self.state.now.form) == len(self.host.pairs.specs)

    def initial(self, given: Mapping[int, tuple[Shape, Bytes]] | None = None) -> tuple[Form, list[Bytes]]:
        """A whole state, from the tensors that are given by position and the defaults of the others."""
        pairs, values = self.host.pairs, list[tuple[Shape, Bytes]]()
        given = given or (self.host.sequences.initial if self.host.sequences else {})
        for position in range(len(pairs.specs)):
            if position in given:
                values.append(given[position])
            else:
                default = pairs.default(position)
                values.append(((), b"") if default is None else (default.shape, encode(default)))
        return tuple((shape, len(data)) for shape, data in values), [data for _, data in values]

    def reserve(self, size: int) -> None:
        """Count this many bytes against the limits, in place of those that were counted."""
        resources, counted = self.host.resources, self.state.allowance
        quotas = (self._lease.memory, resources.limits.memory)
        if size > counted:
            resources.make_room(size - counted)
            Charge(self._lease.user, *((quota, size - counted) for quota in quotas))
        else:
            for quota in quotas:
                quota.give_back(counted - size, self._lease.user)
        self.state.allowance = size

    def at_once(self, change: Callable[..., object], *arguments: object) -> None:
        """Make a change that leaves the state small."""
        try:
            change(*arguments)
        except NeedsMemory as need:
            self.reserve(need.allowance)
            change(*arguments)

    async def in_time(self, change: Callable[..., object], *arguments: object) -> None:
        """Make any change. It may need a pool, and a large copy."""
        while True:
            try:
                await in_thread(change, *arguments)
                return
            except NeedsMemory as need:
                if need.pool_size:
                    await self.host.add_pool(need.pool_size)
                else:
                    self.reserve(need.allowance)

    def trim(self) -> None:
        if (size := self.state.size) < self.state.allowance:
            self.reserve(size)

    def close(self) -> None:
        self.state.free()
        self.reserve(0)
        self._count.refund()
        self.host.streams -= 1


def _without_state(served: Served, pairs: StatePairs) -> Served:
    """A copy that is never retired, and whose clients neither send state nor get it, unless its config offers it."""
    interface = served.interface
    inputs = tuple(tensor for tensor in interface.inputs if tensor.index not in pairs.inputs)
    outputs = tuple(tensor for tensor in interface.outputs if served.sequences or tensor.index not in pairs.outputs)
    return dataclasses.replace(served, interface=interface._replace(inputs=inputs, outputs=outputs, guessed=False))
