"""The daemon's tables, wired together. The edges in `api` call this and know nothing of workers."""

import logging
import os
import threading
from collections.abc import Callable
from time import monotonic, sleep

from nnservice import __version__
from nnservice.daemon.bursts import Bursts
from nnservice.daemon.leases import Lease, Leases
from nnservice.daemon.models import ModelTable
from nnservice.daemon.pools import KINDS, PoolTable
from nnservice.daemon.process import Death, Worker
from nnservice.daemon.quota import Quota
from nnservice.daemon.relay import Relay
from nnservice.daemon.settings import Settings
from nnservice.daemon.supervisor import Supervisor
from nnservice.errors import InvalidArgument, Unavailable
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

log = logging.getLogger(__name__)


class Readiness:
    """The daemon is ready while nothing objects."""

    def __init__(self) -> None:
        self.objections = {"starting"}
        self._lock = threading.Lock()
        self._listeners: list[Callable[[bool], None]] = []

    def __bool__(self) -> bool:
        return not self.objections

    def set(self, objection: str, holds: bool) -> None:
        with self._lock:
            self.objections = self.objections | {objection} if holds else self.objections - {objection}
            for listener in self._listeners:
                listener(bool(self))

    def subscribe(self, listener: Callable[[bool], None]) -> None:
        with self._lock:
            self._listeners.append(listener)
            listener(bool(self))


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.readiness = Readiness()
        self.requests = Quota(settings.max_requests, "requests in progress", "max-requests")
        self.memory = Quota(settings.max_memory, "bytes of models, buffers and inline tensors", "max-memory")
        self.leases = Leases(settings)
        self.pools = PoolTable(settings, self.memory)
        self.bursts = Bursts()
        self.relay = Relay(settings, self.pools, self.bursts)
        self.supervisor = Supervisor(settings, self, self._note_death)
        self.models = ModelTable(settings, self.supervisor, self.memory)
        self.closing = threading.Event()
        self._started = monotonic()
        engines = [*self.supervisor.forkserver.capabilities().engines, "auto"]
        if settings.engine and settings.engine not in engines:
            raise InvalidArgument(f"--engine {settings.engine!r} is not installed; there are {', '.join(engines)}")
        threading.Thread(target=self._keep_house, name="housekeeping", daemon=True).start()

    def admit(self) -> Quota:
        """Enter what this returns for the length of any request that takes time. Shutdown waits for those."""
        if self.closing.is_set():
            raise Unavailable("the daemon is shutting down")
        return self.requests

    def note_priority(self, lease: Lease | None, id_: str, priority: int) -> None:
        if lease and priority == pb.PRIORITY_HIGH:
            lease.urgent.add(id_)
            self._rank(lease)

    def release_model(self, lease: Lease, id_: str) -> None:
        if not self.models.release(lease, id_):
            lease.urgent.discard(id_)
            self._rank(lease)
        self.relay.expire()

    def close_lease(self, lease: Lease) -> None:
        self.leases.remove(lease)
        self.bursts.close_all(lease)
        self.pools.release_all(lease)
        self.models.release_all(lease)
        self.relay.expire()

    def close(self) -> None:
        """Refuse new work, and finish what was accepted."""
        self.closing.set()
        deadline = monotonic() + self.settings.drain_timeout
        while self.requests.used and monotonic() < deadline:
            sleep(0.01)
        self.supervisor.close(deadline)
        for lease in self.leases.all():
            self.close_lease(lease)

    def capabilities(self) -> pb.Capabilities:
        answer = pb.Capabilities(
            version=__version__, device_type="CPU", pool_kinds=KINDS, limits=self.settings.limits()
        )
        answer.MergeFrom(self.supervisor.forkserver.capabilities())
        return answer

    def status(self) -> pb.Status:
        pools = self.pools.entries()
        status = pb.Status(
            version=__version__,
            pid=os.getpid(),
            ready=bool(self.readiness),
            uptime_seconds=monotonic() - self._started,
            leases=len(self.leases.all()),
            pools=sum(not entry.buffer for entry in pools),
            pool_bytes=sum(entry.spec.size for entry in pools),
            buffers=sum(bool(entry.buffer) for entry in pools),
            bursts=len(self.bursts),
            workers=len(self.supervisor.workers()),
        )
        for model in self.models.all():
            row = status.models.add(id=model.id[:12], name=model.name, engine=model.info.engine, failure=model.failure)
            row.bytes, row.holders = model.source.size, len(model.holds)
            if worker := model.current:
                row.worker_pid, row.executions = worker.pid, worker.successes
        return status

    def lend_pool(self, worker: Worker, key: worker_pb2.PoolKey) -> None:
        self.pools.lend(worker, key)

    def burst_closed(self, burst: int) -> None:
        self.bursts.closed(burst)

    def _rank(self, lease: Lease) -> None:
        top = pb.PRIORITY_HIGH if lease.urgent else pb.PRIORITY_MEDIUM
        if top != lease.top_priority:
            lease.top_priority = top
            self.bursts.renice(lease)

    def _note_death(self, worker: Worker, death: Death) -> None:
        self.models.note_death(worker, death)
        self.bursts.note_death(worker, death)

    def _keep_house(self) -> None:
        while not self.closing.wait(min(max(self.settings.idle_timeout / 2, 0.1), 10)):
            for lease in self.leases.expired():
                self.close_lease(lease)
            self.models.expire()
            self.relay.expire()
            self.supervisor.evict_idle()
