"""One prepared model: its source, and the worker that runs it, which is replaced with back-off when it dies."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic, sleep
from typing import TypeVar

from nnservice.channel.old_burst import time_left
from nnservice.daemon.leases import Lease
from nnservice.daemon.process import Death, Worker
from nnservice.daemon.settings import Settings
from nnservice.daemon.source import Source
from nnservice.daemon.supervisor import Supervisor
from nnservice.errors import MissedDeadline, UnknownModel, WorkerLost
from nnservice.model.signature import Signature
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

T = TypeVar("T")

_FIRST_BACKOFF = 0.025
_LONGEST_BACKOFF = 10.0
_CRASH_LOOP = 6  # crashes in a row, after which callers are refused instead of kept waiting


class Prepared:
    def __init__(
        self, id_: str, name: str, source: Source, options: pb.ModelOptions, supervisor: Supervisor, settings: Settings
    ) -> None:
        self.id, self.name, self.source, self.options = id_, name, source, options
        self._supervisor, self._settings = supervisor, settings
        self.info = pb.ModelInfo()
        self.signature = Signature((), ())
        self.holds = Counter[Lease]()
        self.unheld_since: float | None = None
        """Set once it has been prepared without a lease; it then stays until it has been idle for a while."""
        self.current: Worker | None = None
        self.failure = ""
        self.closed = False
        self._starting = threading.RLock()
        self._state = threading.Lock()
        self._crashes = 0
        self._retry_at = 0.0

    @property
    def loaded(self) -> bool:
        return bool(self.info.id)

    def ready_worker(self) -> Worker | None:
        worker = self.current
        return worker if self.loaded and worker and worker.usable and worker.loaded.done() else None

    def worker(self, deadline: float | None) -> Worker:
        """Its worker, started if there is none."""
        if worker := self.ready_worker():
            return worker
        with self.exclusively(deadline):
            while True:
                if (worker := self.current) and not worker.usable and worker.stopping_since is None:
                    wait_for(worker.death, deadline)  # so that its crash has been counted
                if not worker or not worker.usable:
                    self._back_off(deadline)
                    worker = self.launch(deadline)
                try:
                    # A caller that gives up leaves it loading for the next.
                    self._describe(wait_for(worker.loaded, deadline))
                    return worker
                except WorkerLost:
                    wait_for(worker.death, deadline)
                    if not self.loaded and self._crashes > 1:
                        raise

    @contextmanager
    def exclusively(self, deadline: float | None) -> Iterator[None]:
        if not self._starting.acquire(timeout=time_left(deadline) or -1):
            raise MissedDeadline("the deadline passed while the model was loading")
        try:
            yield
        finally:
            self._starting.release()

    def launch(self, deadline: float | None, purpose: "worker_pb2.Load.Purpose | None" = None) -> Worker:
        self._check_open()
        worker, settings = self._supervisor.start(self.id, self.name, deadline), self._settings
        load = worker_pb2.Load(
            purpose=purpose or (worker_pb2.Load.PURPOSE_COMPILED if self.source.compiled else None),
            options=self.options,
            cores=settings.cores,
            seat=worker.seat,
            max_queue=settings.max_queue,
            max_tensor_bytes=settings.max_tensor_size,
            max_memory_bytes=settings.max_worker_memory,
            max_execution_seconds=settings.max_execution_time,
        )
        if self.loaded and self.options.engine == "auto":
            load.options.engine = self.info.engine  # one id, one set of answers
        with self._state:
            if self.closed:
                worker.stop()
            self._check_open()
            self.current = worker
            for name, file in self.source.files.items():
                worker.send(worker_pb2.Command(add_file=name), [file.fd])
        worker.send(worker_pb2.Command(load=load))
        return worker

    def swap_source(self, source: Source) -> Source:
        with self._state:
            old, self.source, self._crashes = self.source, source, 0
            if self.closed:
                source.close()
            return old

    def close(self) -> None:
        with self._state:
            self.closed = True
            self.source.close()
        if worker := self.current:
            worker.stop()

    def _check_open(self) -> None:
        if self.closed:
            raise UnknownModel(f"model {self.id[:12]} was released; prepare it again")

    def _describe(self, described: bytes) -> None:
        if not self.loaded:
            info = pb.ModelInfo.FromString(described)
            info.id, info.from_cache = self.id, self.source.compiled
            info.options.CopyFrom(self.options)
            self.signature, self.info = Signature.unpack(info), info

    def _back_off(self, deadline: float | None) -> None:
        if (wait := self._retry_at - monotonic()) > 0:
            if self._crashes >= _CRASH_LOOP:
                raise WorkerLost(
                    f"the model's worker has died {self._crashes} times in a row; the last {self.failure}. "
                    f"It will be tried again in {wait:.1f} s"
                )
            sleep(min(wait, time_left(deadline) or wait))

    def note_death(self, worker: Worker, death: Death) -> None:
        if worker.successes:
            self._crashes = 0
        if death.is_models_fault:
            self._crashes += 1
            self.failure = death.reason
            backoff = min(_FIRST_BACKOFF * 2 ** min(self._crashes - 2, 16), _LONGEST_BACKOFF)
            self._retry_at = monotonic() + backoff * (self._crashes > 1)
        with self._state:
            if self.current is worker:
                self.current = None


def wait_for(future: Future[T], deadline: float | None) -> T:
    try:
        return future.result(time_left(deadline))
    except TimeoutError:
        raise MissedDeadline("the deadline passed while the model was loading") from None
