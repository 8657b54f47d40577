"""Burst channels: the daemon hands one end to a worker and the other to a caller, and remembers whose it is."""

import asyncio
import contextlib
import dataclasses
import itertools
import secrets
import socket
from time import monotonic
from weakref import WeakKeyDictionary

from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.daemon.background import spawn
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.quota import Charge, Quota
from nnservice.daemon.resources.leases import Lease, nice_of
from nnservice.daemon.workers.process import Death, Worker
from nnservice.errors import Error, NotFound, Unavailable
from nnservice.v1 import execution_pb2, side_pb2
from nnservice.v1 import worker_pb2 as pb

_MAX_VERDICTS = 4096
_CLOSE_PATIENCE = 2.0


@dataclasses.dataclass(eq=False)
class Burst:
    spec: pb.Burst
    """What the worker was told of it."""
    lease: Lease
    priority: int
    charge: Charge
    worker: Worker | None = None
    closed: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class Bursts:
    def __init__(self, users: set[str]) -> None:
        """`users` share the channels that each model's worker takes, as they share the daemon's limits."""
        self._users, self._by_model = users, WeakKeyDictionary[Prepared, Quota]()
        self._ids = itertools.count(secrets.randbits(60) + 1)  # so that none is mistaken for an earlier daemon's
        self._open: dict[int, Burst] = {}
        self._verdicts: dict[tuple[int, int], Error] = {}

    def __len__(self) -> int:
        return sum(not burst.spec.relayed for burst in self._open.values())

    def open(
        self, lease: Lease, model: Prepared, asked: side_pb2.OpenBurst, relayed: bool = False
    ) -> tuple[int, socket.socket]:
        """The caller's end, at once. Its first packet comes when a worker has the other end, or none can."""
        nice = nice_of(lease, asked.priority)
        spec = pb.Burst(id=next(self._ids), lease=lease.key, nice=nice, relayed=relayed, pipelined=asked.pipelined)
        if model not in self._by_model:
            self._by_model[model] = Quota(worker_stats.MAX_BURSTS, "channels to one model", "", self._users)
        charge = Charge(lease.user, (lease.bursts, 1), (self._by_model[model], 1))
        self._open[spec.id] = burst = Burst(spec, lease, asked.priority, charge)
        try:
            ours, theirs = packets.pair()
        except OSError:
            self._close(burst)
            raise
        spawn(self._connect(burst, model, theirs, asked.previous))
        return spec.id, ours

    def find(self, worker: Worker, id_: int) -> Burst | None:
        """A worker may speak only of its own bursts."""
        burst = self._open.get(id_)
        return burst if burst and burst.worker is worker else None

    def lease_of(self, worker: Worker, key: int) -> Lease | None:
        """The lease with this key, if it has a channel to this worker."""
        bursts = reversed(self._open.values())
        return next((burst.lease for burst in bursts if burst.worker is worker and burst.lease.key == key), None)

    def closed(self, worker: Worker, id_: int) -> None:
        if burst := self.find(worker, id_):
            self._close(burst)

    def note_death(self, worker: Worker, death: Death) -> None:
        for burst in [burst for burst in self._open.values() if burst.worker is worker]:
            if verdict := death.verdicts.get(burst.spec.id):
                self._verdicts[burst.lease.key, burst.spec.id] = verdict
            self._close(burst)
        while len(self._verdicts) > _MAX_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]

    def renice(self, lease: Lease) -> None:
        """The lease's most urgent model has come or gone, so its others step down or up."""
        for burst in self._open.values():
            if burst.lease is lease and burst.spec.nice != (nice := nice_of(lease, burst.priority)):
                burst.spec.nice = nice
                if burst.worker:
                    burst.worker.send(pb.Command(renice=burst.spec))

    def close_all(self, lease: Lease) -> None:
        for burst in self._open.values():
            if burst.lease is lease and burst.worker:
                burst.worker.send(pb.Command(close_burst=burst.spec.id))

    def _close(self, burst: Burst) -> None:
        del self._open[burst.spec.id]
        burst.charge.refund()
        burst.closed.set()

    async def _connect(self, burst: Burst, model: Prepared, channel: socket.socket, previous: int) -> None:
        """If the worker dies first, the channel just closes, and its holder asks again."""
        with channel:
            try:
                await self._check_previous(burst.lease, previous)
                worker = await model.worker()
                burst.lease.check_open()
                burst.worker, worker.wanted_at = worker, monotonic()
                worker.send(pb.Command(open_burst=burst.spec), [channel.fileno()])
            except Exception as error:
                self._close(burst)
                # If the model or the daemon has gone since a client asked, its next request will be told so.
                if burst.spec.relayed or not isinstance(error, NotFound | Unavailable):
                    with contextlib.suppress(OSError):
                        packets.send(channel, execution_pb2.Result(error=pack_error(error)), flags=socket.MSG_DONTWAIT)

    async def _check_previous(self, lease: Lease, previous: int) -> None:
        """A caller sees its worker's death before we have worked out whose fault it was."""
        if (old := self._open.get(previous)) and old.lease is lease:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(old.closed.wait(), _CLOSE_PATIENCE)
        if verdict := self._verdicts.pop((lease.key, previous), None):
            raise verdict
