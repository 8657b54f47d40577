"""The daemon's whole behaviour, as plain methods. Edges translate their protocols into calls on this, and back.

Everything here runs on one event loop. Each method takes the `Caller`, and checks its rights.
"""

import asyncio
import contextlib
import functools
import os
import socket
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from nnservice import __version__
from nnservice.channel.plans import SWEEP_SECONDS
from nnservice.daemon.background import in_thread, spawn
from nnservice.daemon.caller import ANONYMOUS, Caller, Rights
from nnservice.daemon.inference import Inference
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.source import Source
from nnservice.daemon.models.table import ModelTable
from nnservice.daemon.models.upload import receive_model
from nnservice.daemon.plan import Plan
from nnservice.daemon.planner import Planner
from nnservice.daemon.quota import Charge, Limits
from nnservice.daemon.readiness import Readiness
from nnservice.daemon.repository.host import Host
from nnservice.daemon.repository.repository import Repository
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import InferenceRequest, Place
from nnservice.daemon.request_log import Record, RequestLog, cause_of
from nnservice.daemon.resources import buffers
from nnservice.daemon.resources.files import KINDS
from nnservice.daemon.resources.leases import Lease, Leases, check_priority, nice_of
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.daemon.resources.regions import Region, Regions
from nnservice.daemon.settings import Settings
from nnservice.daemon.shortage import shortages_reported
from nnservice.daemon.streams.stream import Resources
from nnservice.daemon.streams.table import StreamTable
from nnservice.daemon.workers.bursts import Bursts
from nnservice.daemon.workers.process import Death, Worker
from nnservice.daemon.workers.supervisor import Supervisor
from nnservice.errors import InvalidArgument, PermissionDenied, Unavailable, UnknownModel, Unsupported
from nnservice.numerics.elements import Bytes
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2, worker_pb2


class InferenceService:
    def __init__(self, settings: Settings) -> None:
        """Call it on the event loop, before anything is served: it waits for the engines to load."""
        self.settings = settings
        self.readiness = Readiness()
        self.limits = Limits(settings)
        self.supervisor = Supervisor(settings, self)
        self._leases = Leases(settings, self.limits.leases)
        self._pools = PoolTable(settings, self.limits, self._forget_pool)
        self._bursts = Bursts(self.limits.users)
        self._models = ModelTable(settings, self.supervisor, self.limits, self._forget_model)
        self._log = RequestLog(settings.slow_request)
        resources = Resources(settings, self.limits, self._pools, self.make_room)
        self.streams = StreamTable(resources, self._leases, self._models, lambda *named: self.repository.find(*named))
        self._inference = Inference(self._plan, self._free_memory, self.limits, self._log, self.streams.route)
        self.plans = self._inference.plans
        self._regions = Regions(settings, self._pools, self._pools_in_use)
        self._started = monotonic()
        engines = [*self.supervisor.forkserver.capabilities().engines, "auto"]
        if settings.engine and settings.engine not in engines:
            raise InvalidArgument(f"--engine {settings.engine!r} is not installed; there are {', '.join(engines)}")
        self._closing = threading.Event()
        self.repository = Repository(Host(settings, self._models, self.infer, self.readiness, self._closing))
        # A load waits for work that needs the shared threads, so enough loads on those would wait for each other.
        self._repository_threads = ThreadPoolExecutor(16, "load")
        self._planner = Planner(settings, self._pools, self._bursts, self.plans, self.repository.find)
        self._housekeeping = spawn(self._keep_house())

    # Inference

    def infer(self, request: InferenceRequest) -> None:
        """Start it. It ends with a call of its `respond` or its `fail`, perhaps before this returns."""
        if request.caller.lease:
            self._leases.find(request.caller)  # which keeps the lease from expiring
        self._inference.start(request)

    def open_burst(self, caller: Caller, asked: side_pb2.OpenBurst) -> tuple[int, socket.socket]:
        self._check_running()
        lease, model = self._leases.require(caller), self.find_model(caller, asked.model)
        self._note_priority(lease, model, asked.priority)
        return self._bursts.open(lease, model, asked)

    def open_stream(self, caller: Caller, model: str, version: str = "") -> pb.StreamInfo:
        self._check_running()
        return self.streams.open(caller, self.find_model(caller, model, version))

    def open_call_stream(self, caller: Caller) -> Charge:
        """Enter this for as long as a call that carries many requests stays open."""
        return Charge(caller.user, (self.limits.call_streams, 1))

    @contextlib.contextmanager
    def admit(self, caller: Caller, needed: Rights = Rights.RUN) -> Iterator[None]:
        """Enter this for the length of any other request that takes time. Shutdown waits for those."""
        self._check_running()
        self.check_rights(caller, needed)
        with Charge(caller.user, (self.limits.requests, 1)), shortages_reported():
            yield

    def check_rights(self, caller: Caller, needed: Rights) -> None:
        if caller.rights < needed:
            raise PermissionDenied(
                f"this needs the right {needed.name.lower()!r}, but {caller.user!r} has {caller.rights.name.lower()!r}"
            )

    # Models

    def resolve(self, caller: Caller, model: str, version: str = "") -> Served | Prepared:
        """What an id, or a name from --models, means now."""
        if prepared := self._models.get(model):
            if not prepared.loaded:
                raise UnknownModel(f"no model {model[:80]!r} is prepared here")
            if not prepared.name:
                self.check_rights(caller, Rights.PREPARE)
            if prepared.unheld_since:
                prepared.unheld_since = monotonic()
            return prepared
        by_id = () if model in self.repository.served else self.repository.ensembles()
        return next((served for served in by_id if served.info.id == model), None) or self.repository.find(
            model, version
        )

    def find_model(self, caller: Caller, model: str, version: str = "") -> Prepared:
        target = self.resolve(caller, model, version)
        if prepared := target.model if isinstance(target, Served) else target:
            return prepared
        raise Unsupported(f"{model!r} is an ensemble, which has no worker of its own for bursts, buffers or streams")

    def new_source(self, caller: Caller) -> Source:
        """Somewhere to gather a model's files for `prepare_source`."""
        self.check_rights(caller, Rights.PREPARE)
        return self._models.new_source(self._user(caller))

    def make_room(self, size: int) -> None:
        """Call it before adding `size` bytes to a source."""
        self._free_memory_for(size)
        self._models.make_room(size)

    async def prepare(self, caller: Caller, pieces: AsyncIterator[pb.PrepareRequest]) -> pb.ModelInfo:
        with self.admit(caller, Rights.PREPARE):
            lease, user = self._leases.find(caller), self._user(caller)  # now, since it may end during the upload
            head, source = await self._receive(caller, pieces)
            label = "" if self.repository.has(head.name) else head.name  # or it would pass for the served model
            model = await self._models.prepare(source, head.options, user, lease, label=label)
            try:
                if head.cache_token:
                    await self._models.remember(model, user, head.cache_token)
            except BaseException:
                self.release_model(caller, model.id)
                raise
            self._note_priority(lease, model, head.priority)
            return model.info

    async def prepare_source(self, caller: Caller, source: Source, options: pb.ModelOptions) -> Prepared:
        """Take over `source`. The caller's lease holds the model."""
        return await self._models.prepare(source, options, self._user(caller), self._leases.find(caller))

    async def prepare_from_cache(self, caller: Caller, request: pb.PrepareFromCacheRequest) -> pb.ModelInfo:
        with self.admit(caller, Rights.PREPARE):
            check_priority(request.priority)
            lease = self._leases.find(caller)
            model = await self._models.prepare_from_cache(request.cache_token, self._user(caller), lease)
            self._note_priority(lease, model, request.priority)
            return model.info

    async def examine(self, caller: Caller, pieces: AsyncIterator[pb.PrepareRequest], load: worker_pb2.Load) -> bytes:
        """Have a worker read a model, and answer the question that `load` asks about it."""
        with self.admit(caller, Rights.PREPARE):
            head, source = await self._receive(caller, pieces)
            load.inspect.CopyFrom(head.inspect)
            return await self._models.examine(source, head.options, load)

    def release_model(self, caller: Caller, id_: str) -> None:
        if (lease := self._leases.find(caller)) and not self._models.release(lease, id_) and id_ in lease.urgent:
            lease.urgent.remove(id_)
            self._rank(lease)

    async def load(self, caller: Caller, name: str, config: str | None = None) -> None:
        with self.admit(caller, Rights.ADMIN):
            await in_thread(self.repository.load, name, config, threads=self._repository_threads)

    async def unload(self, caller: Caller, name: str, with_steps: bool = False) -> None:
        with self.admit(caller, Rights.ADMIN):
            await in_thread(self.repository.unload, name, with_steps, threads=self._repository_threads)

    # Leases, pools, buffers and regions

    def open_lease(self, caller: Caller, expires: bool = False) -> Lease:
        self._check_running()
        return self._leases.open(self._user(caller), self.settings.idle_timeout if expires else 0)

    def has_lease(self, caller: Caller) -> bool:
        return self._leases.find(caller) is not None

    def close_lease(self, caller: Caller, dropped: bool = False) -> None:
        """`dropped` means that the call which held it has ended, perhaps by a fault of the network."""
        if lease := self._leases.find(caller):
            self._close_lease(lease, dropped)

    async def register_pool(self, caller: Caller, spec: pb.Pool, fd: int) -> int:
        return (await self._pools.register(self._leases.require(caller), spec, fd)).spec.id

    async def register_path(self, caller: Caller, spec: pb.Pool, path: str) -> int:
        with self.admit(caller):
            return (await self._pools.register_path(self._leases.require(caller), spec, path)).spec.id

    def release_pool(self, caller: Caller, pool: int) -> None:
        if lease := self._leases.find(caller):
            self._pools.release(lease, pool)

    async def allocate_buffer(self, caller: Caller, request: pb.AllocateRequest) -> pb.BufferInfo:
        with self.admit(caller):
            lease = self._leases.require(caller)
            find_model = functools.partial(self.find_model, caller)
            return await buffers.allocate(self._pools, find_model, self._free_memory_for, lease, request)

    async def write_buffer(self, caller: Caller, buffer: int, chunks: AsyncIterable[Bytes]) -> None:
        with self.admit(caller):
            await buffers.copy_in(self._pools, self._leases.require(caller), buffer, chunks)

    async def read_buffer(self, caller: Caller, buffer: int, write: Callable[[bytes], Awaitable[None]]) -> None:
        with self.admit(caller):
            await buffers.copy_out(self._pools, self._leases.require(caller), buffer, write)

    def regions(self, caller: Caller, name: str = "") -> list[Region]:
        return [self._regions.find(caller.user, name)] if name else self._regions.of(caller.user)

    async def register_region(self, caller: Caller, name: str, key: str, offset: int, size: int) -> None:
        with self.admit(caller):
            await self._regions.register(caller.user, name, key, offset, size)

    def unregister_region(self, caller: Caller, name: str) -> None:
        self._regions.unregister(caller.user, name)

    # The daemon itself

    def capabilities(self) -> pb.Capabilities:
        answer = pb.Capabilities(
            version=__version__, device_type="CPU", pool_kinds=KINDS, limits=self.settings.limits()
        )
        answer.MergeFrom(self.supervisor.forkserver.capabilities())
        return answer

    def status(self, caller: Caller) -> pb.Status:
        pools, user = self._pools.entries(), self._user(caller)
        status = pb.Status(
            version=__version__,
            pid=os.getpid(),
            ready=bool(self.readiness),
            uptime_seconds=monotonic() - self._started,
            leases=len(self._leases.all()),
            pools=sum(not entry.buffer for entry in pools),
            pool_bytes=sum(entry.spec.size for entry in pools),
            buffers=sum(bool(entry.buffer) for entry in pools),
            bursts=len(self._bursts),
            streams=self.limits.streams.used,
            state_bytes=self.streams.state_bytes(),
            workers=len(self.supervisor.workers),
            warnings=self.supervisor.forkserver.warnings,
        )
        for model in self._models.all():
            if caller.rights >= Rights.ADMIN or model.name or any(lease.user == user for lease in model.holds):
                status.models.append(model.status())
        for served in self.repository.ensembles():
            info, executions = served.info, served.statistics.successes
            status.models.add(id=info.id[:12], name=served.name, engine=info.engine, executions=executions)
        return status

    async def close(self) -> None:
        """Refuse new work, and finish what was accepted."""
        self._closing.set()
        self._inference.closing = True
        deadline = monotonic() + self.settings.drain_timeout
        while self.limits.requests.used and monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._housekeeping.cancel()
        await self.supervisor.close(deadline)
        for lease in self._leases.all():
            self._close_lease(lease)
        if self._log.tracer:
            await in_thread(self._log.tracer.close)

    # What workers report

    def lend_pool(self, worker: Worker, key: worker_pb2.PoolKey) -> None:
        self._pools.lend(worker, self._bursts.lease_of(worker, key.lease), key)

    def burst_closed(self, worker: Worker, burst: int) -> None:
        self._bursts.closed(worker, burst)

    def notable_execution(self, worker: Worker, notable: worker_pb2.Report.Notable) -> None:
        if burst := self._bursts.find(worker, notable.burst):
            timing, cause = notable.timing, cause_of(notable.error) if notable.HasField("error") else ""
            seconds = (timing.driver_ns / 1e9, timing.queue_ns / 1e9, timing.engine_ns / 1e9)
            self._log.write(Record(worker.model.short, burst.lease.user, *seconds, cause))

    def worker_died(self, worker: Worker, death: Death) -> None:
        if model := self._models.get(worker.model.id):
            model.note_death(worker, death)
        self._bursts.note_death(worker, death)

    def _plan(self, request: InferenceRequest) -> Plan:
        caller, description = request.caller, request.describe()
        named = (description.model, description.version)
        request.target = target = request.pinned or (
            self.repository.find(*named) if description.served else self.resolve(caller, *named)
        )

        def find_pool(place: Place) -> PoolEntry:
            if isinstance(place.pool, str):
                return self._regions.find(caller.user, place.pool).entry
            assert isinstance(place.pool, int)
            return self._pools.find(self._leases.require(caller), place.pool)

        if description.nice is None:
            description = description._replace(nice=nice_of(self._leases.find(caller), description.priority))
        return self._planner.plan(request, description, target, find_pool)

    async def _receive(
        self, caller: Caller, pieces: AsyncIterator[pb.PrepareRequest]
    ) -> tuple[pb.PrepareRequest, Source]:
        source = self.new_source(caller)
        head = await receive_model(
            pieces, source, self.make_room, lambda pool: self._pools.borrow(self._leases.require(caller), pool)
        )
        return head, source

    def _user(self, caller: Caller) -> str:
        """A call that is not authenticated belongs to the user whose lease it carries."""
        lease = self._leases.find(caller)
        return lease.user if lease and caller.user == ANONYMOUS else caller.user

    def _check_running(self) -> None:
        if self._closing.is_set():
            raise Unavailable("the daemon is shutting down")

    def _note_priority(self, lease: Lease | None, model: Prepared, priority: int) -> None:
        if lease and priority == pb.PRIORITY_HIGH and model.id not in lease.urgent:
            lease.urgent.add(model.id)
            self._rank(lease)

    def _rank(self, lease: Lease) -> None:
        self._bursts.renice(lease)
        self.plans.discard(lambda plan: not plan.description.served)

    def _close_lease(self, lease: Lease, dropped: bool = False) -> None:
        self._leases.remove(lease)
        self.streams.lease_ended(lease, dropped)
        for request in [each for each in self._inference.running if each.caller.lease == lease.token]:
            if request.plan.pools:
                request.cancel()
        self._bursts.close_all(lease)
        self._pools.release_all(lease)
        self._models.release_all(lease)

    def _pools_in_use(self) -> set[PoolEntry]:
        return {entry for request in self._inference.running for entry in request.plan.pools}

    def _forget_pool(self, entry: PoolEntry) -> None:
        self.plans.discard(lambda plan: entry in plan.pools)

    def _forget_model(self, model: Prepared) -> None:
        self._planner.forget(model)

    def _free_memory_for(self, size: int) -> None:
        if self.limits.memory.used + size > self.limits.memory.limit:
            self._free_memory()

    def _free_memory(self) -> None:
        """Staging memory that is only waiting for the next request gives way to what is needed now."""
        self.plans.discard(lambda plan: True)
        self._planner.sweep(self._inference.running, everything=True)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(min(max(self.settings.idle_timeout / 2, 0.1), SWEEP_SECONDS))
            for lease in self._leases.expired():
                self._close_lease(lease)
            self.streams.sweep()
            self._models.expire()
            self.supervisor.evict_idle()
            self.plans.sweep()
            self._planner.sweep(self._inference.running)
            self._log.flush()
