"""Burst channels: the daemon hands one end to a worker, keeps neither, and remembers whose it is."""

import contextlib
import dataclasses
import itertools
import secrets
import socket
import threading

from nnservice.channel import packets
from nnservice.channel.old_burst import time_left
from nnservice.channel.wire import pack_error
from nnservice.daemon.leases import Lease
from nnservice.daemon.prepared import Prepared
from nnservice.daemon.process import Death, Worker
from nnservice.daemon.quota import Charge
from nnservice.errors import Error, NotFound, Unavailable
from nnservice.v1 import execution_pb2
from nnservice.v1 import worker_pb2 as pb

_MAX_VERDICTS = 4096
_CLOSE_PATIENCE = 2.0


@dataclasses.dataclass
class Burst:
    id: int
    lease: Lease
    priority: int
    nice: int
    relayed: bool
    charge: Charge
    worker: Worker | None = None


class Bursts:
    def __init__(self) -> None:
        self._ids = itertools.count(secrets.randbits(60) + 1)  # so that none is mistaken for an earlier daemon's
        self._changed = threading.Condition()
        self._open: dict[int, Burst] = {}
        self._verdicts: dict[tuple[int, int], Error] = {}

    def __len__(self) -> int:
        return sum(not burst.relayed for burst in list(self._open.values()))

    def open(self, lease: Lease, model: Prepared, priority: int, previous: int) -> tuple[int, socket.socket]:
        """A client's channel, at once. Its first packet comes when a worker has the other end, or none can."""
        nice = lease.nice(priority)
        burst = self._add(Burst(next(self._ids), lease, priority, nice, False, Charge((lease.bursts, 1))))
        try:
            ours, theirs = packets.pair()
        except OSError:
            self.closed(burst.id)
            raise
        if previous or not model.ready_worker():
            threading.Thread(target=self._connect, args=[burst, model, theirs, previous, None], daemon=True).start()
        else:
            self._connect(burst, model, theirs, previous, None)
        return burst.id, ours

    def relay(self, lease: Lease, model: Prepared, nice: int, previous: int, deadline: float | None) -> socket.socket:
        """A channel for the daemon's own use."""
        ours, theirs = packets.pair()
        self._connect(Burst(next(self._ids), lease, 0, nice, True, Charge()), model, theirs, previous, deadline)
        return ours

    def closed(self, id_: int) -> None:
        with self._changed:
            if burst := self._open.pop(id_, None):
                burst.charge.refund()
            self._changed.notify_all()

    def note_death(self, worker: Worker, death: Death) -> None:
        with self._changed:
            for burst in [burst for burst in self._open.values() if burst.worker is worker]:
                if verdict := death.verdicts.get(burst.id):
                    self._verdicts[burst.lease.key, burst.id] = verdict
                self.closed(burst.id)
            while len(self._verdicts) > _MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]

    def renice(self, lease: Lease) -> None:
        """The lease's most urgent model has come or gone, so its others step down or up."""
        for burst in self._of(lease):
            if not burst.relayed and burst.nice != (nice := lease.nice(burst.priority)):
                burst.nice = nice
                if burst.worker:
                    burst.worker.send(pb.Command(renice=pb.Burst(id=burst.id, nice=nice)))

    def close_all(self, lease: Lease) -> None:
        for burst in self._of(lease):
            if worker := burst.worker:
                with worker.order:
                    worker.send(pb.Command(close_burst=burst.id))

    def _of(self, lease: Lease) -> list[Burst]:
        with self._changed:
            return [burst for burst in self._open.values() if burst.lease is lease]

    def _add(self, burst: Burst) -> Burst:
        with self._changed:
            self._open[burst.id] = burst
        return burst

    def _connect(
        self, burst: Burst, model: Prepared, channel: socket.socket, previous: int, deadline: float | None
    ) -> None:
        """If the worker dies first, the channel just closes, and its holder asks again."""
        with channel:
            try:
                self._check_previous(burst.lease, previous, deadline)
                worker = model.worker(deadline)
                with worker.order:
                    with self._changed:
                        burst.lease.check_open()
                        burst.worker = worker
                        self._add(burst)
                    terms = pb.Burst(id=burst.id, lease=burst.lease.key, nice=burst.nice, relayed=burst.relayed)
                    sent = worker.send(pb.Command(open_burst=terms), [channel.fileno()])
                if not sent:
                    self.closed(burst.id)
                    with contextlib.suppress(TimeoutError):
                        worker.death.result(_CLOSE_PATIENCE)
            except Exception as error:
                self.closed(burst.id)
                # If the model or the daemon has gone since the client asked, its next request will be told so.
                if burst.relayed or not isinstance(error, NotFound | Unavailable):
                    with contextlib.suppress(OSError):
                        refusal = execution_pb2.Result(error=pack_error(error))
                        packets.send(channel, refusal, flags=socket.MSG_DONTWAIT)

    def _check_previous(self, lease: Lease, previous: int, deadline: float | None) -> None:
        """A client sees its worker's death before we have worked out whose fault it was."""
        with self._changed:
            if (old := self._open.get(previous)) and old.lease is lease:
                patience = min(_CLOSE_PATIENCE, time_left(deadline) or _CLOSE_PATIENCE)
                self._changed.wait_for(lambda: previous not in self._open, patience)
            if verdict := self._verdicts.pop((lease.key, previous), None):
                raise verdict
