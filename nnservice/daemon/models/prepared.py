"""One prepared model: its source, and the worker that runs it, which is replaced with back-off when it dies."""

import asyncio
from collections import Counter
from time import monotonic

from google.protobuf.message import DecodeError

from nnservice.daemon.background import shared_task
from nnservice.daemon.models.source import Source
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.settings import Settings
from nnservice.daemon.statistics import Statistics
from nnservice.daemon.workers.process import Death, Identity, Worker
from nnservice.daemon.workers.supervisor import Supervisor
from nnservice.errors import Error, UnknownModel, WorkerLost
from nnservice.model.signature import Signature
from nnservice.state.pairs import resolve_pairs
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

_FIRST_BACKOFF = 0.025
_LONGEST_BACKOFF = 10.0
_CRASH_LOOP = 6  # crashes in a row, after which callers are refused instead of kept waiting
_MAX_NOTES, _LONGEST_NOTE = 16, 2000


class Prepared:
    def __init__(
        self, identity: Identity, source: Source, options: pb.ModelOptions, supervisor: Supervisor, settings: Settings
    ) -> None:
        self.identity, self.source, self.options = identity, source, options
        self.id, self.name = identity.id, identity.name
        self._supervisor, self._settings = supervisor, settings
        self.info = pb.ModelInfo()
        self.signature = Signature((), ())
        self.holds = Counter[Lease]()
        self.unheld_since: float | None = None
        """Set once it has been prepared without a lease; it then stays until it has been idle for a while."""
        self.current: Worker | None = None
        self.failure = ""
        self.retired = False
        """Whether it has been released by all its holders."""
        self.statistics = Statistics()
        self._dead_runs = 0
        self._starting: asyncio.Task[None] | None = None
        self._crashes = 0
        self._retry_at = 0.0

    @property
    def loaded(self) -> bool:
        return bool(self.info.id)

    @property
    def relayed_runs(self) -> int:
        """The engine runs that its workers have made for the daemon's own requests. A batch is one."""
        return self._dead_runs + (self.current.relayed_runs if self.current else 0)

    def status(self) -> pb.Status.Model:
        info, worker = self.info, self.current
        return pb.Status.Model(
            id=self.id[:12],
            name=self.identity.label,
            engine=info.engine,
            bytes=self.source.size,
            holders=len(self.holds),
            worker_pid=worker.pid if worker else 0,
            executions=worker.successes if worker else 0,
            failure=self.failure,
            warnings=info.warnings,
        )

    async def worker(self) -> Worker:
        """Its worker, started if there is none. A caller that gives up leaves it starting for the next."""
        while not (self.loaded and (worker := self.current) and worker.usable and worker.loaded.done()):
            if not self._starting or self._starting.done():
                self._starting = shared_task(self._start())
            await asyncio.shield(self._starting)
        return worker

    async def launch(self, load: worker_pb2.Load) -> bytes:
        """Start a worker with this command, and return its answer."""
        self._check_open()
        worker, settings = await self._supervisor.start(self.identity), self._settings
        if self.retired:
            worker.stop()
        self._check_open()
        self.current = worker
        command = worker_pb2.Load(
            options=self.options,
            cores=settings.cores,
            max_queue=settings.max_queue,
            max_tensor_bytes=settings.max_tensor_size,
            max_memory_bytes=settings.max_worker_memory,
            max_execution_seconds=settings.max_execution_time,
            slow_seconds=settings.slow_request,
        )
        command.MergeFrom(load)
        for name, file in self.source.files.items():
            worker.send(worker_pb2.Command(add_file=name), [file.fd])
        worker.send(worker_pb2.Command(load=command))
        if isinstance(answer := await worker.loaded, Error):
            self._check_open()
            raise answer
        return answer

    def swap_source(self, source: Source) -> Source:
        old, self.source, self._crashes = self.source, source, 0
        if self.retired:
            source.close()
        return old

    def close(self) -> None:
        self.retired = True
        self.source.close()
        if worker := self.current:
            worker.stop()

    def note_death(self, worker: Worker, death: Death) -> None:
        self._dead_runs += worker.relayed_runs
        if worker.successes:
            self._crashes = 0
        if death.is_models_fault:
            self._crashes += 1
            self.failure = death.reason
            backoff = min(_FIRST_BACKOFF * 2 ** min(self._crashes - 2, 16), _LONGEST_BACKOFF)
            self._retry_at = monotonic() + backoff * (self._crashes > 1)
        if self.current is worker:
            self.current = None

    async def _start(self) -> None:
        failures = 0
        while True:
            if (old := self.current) and old.stopping_since is None:
                await old.death  # so that its crash has been counted
            await self._back_off()
            load = worker_pb2.Load(purpose=worker_pb2.Load.PURPOSE_COMPILED if self.source.compiled else None)
            if self.loaded and self.options.engine == "auto":
                # One id gives one set of answers, so a later worker does not choose again.
                load.options.engine, load.options.precision = self.info.engine, self.info.precision
            try:
                self._describe(await self.launch(load))
                return
            except WorkerLost:
                failures += 1
                if failures >= (_CRASH_LOOP if self.loaded else 2):
                    raise

    def _check_open(self) -> None:
        if self.retired:
            raise UnknownModel(f"model {self.id[:12]} was released; prepare it again")

    def _describe(self, answer: bytes) -> None:
        if self.loaded:
            return
        try:
            info = pb.ModelInfo.FromString(answer)
            self.signature = Signature.unpack(info)
            if info.engine not in self._supervisor.forkserver.capabilities().engines:
                raise ValueError(info.engine)
        except (DecodeError, ValueError):
            if self.current:
                self.current.kill("crash", "gave a description of its model that makes no sense")
            raise WorkerLost("the worker's description of the model makes no sense") from None
        info.id, info.from_cache, info.engine_reason = self.id, self.source.compiled, info.engine_reason[:_LONGEST_NOTE]
        info.warnings[:] = [warning[:_LONGEST_NOTE] for warning in info.warnings[:_MAX_NOTES]]
        info.options.CopyFrom(self.options)
        info.ClearField("state")
        info.state.extend(resolve_pairs(self.options, self.signature))
        self.info = info

    async def _back_off(self) -> None:
        if (wait := self._retry_at - monotonic()) > 0:
            if self._crashes >= _CRASH_LOOP:
                raise WorkerLost(
                    f"the model's worker has died {self._crashes} times in a row; the last {self.failure}. "
                    f"It will be tried again in {wait:.1f} s"
                )
            await asyncio.sleep(wait)
