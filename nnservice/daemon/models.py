"""The model table: who holds which model, and how one comes to be prepared."""

import contextlib
import logging
import threading
from time import monotonic

from nnservice.daemon.cache import Cache
from nnservice.daemon.leases import Lease
from nnservice.daemon.prepared import Prepared, wait_for
from nnservice.daemon.process import Death, Worker
from nnservice.daemon.quota import Quota
from nnservice.daemon.settings import Settings
from nnservice.daemon.source import Source
from nnservice.daemon.supervisor import Supervisor
from nnservice.errors import (
    Error,
    InvalidArgument,
    MissedDeadline,
    NotFound,
    ResourceExhausted,
    Unavailable,
    UnknownModel,
)
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

log = logging.getLogger(__name__)

_MAX_THREADS = 256
_MAX_OPTIONS_SIZE = 1024


class ModelTable:
    def __init__(self, settings: Settings, supervisor: Supervisor, memory: Quota) -> None:
        self._settings, self._supervisor, self._memory = settings, supervisor, memory
        self._lock = threading.Lock()
        self._models: dict[str, Prepared] = {}
        self._preparing = Lease(settings)  # holds, while it loads, each model that comes without a lease
        self.names: dict[str, Prepared] = {}
        """The models that --models serves. Their owner holds them."""
        self.expected: set[str] = set()
        """Names whose first load is under way. Clients wait for these as they do for a daemon that is starting."""
        self.cache = Cache(settings, supervisor.forkserver.capabilities().engines) if settings.cache else None

    def new_source(self, compiled: bool = False) -> Source:
        return Source(self._memory, self._settings.max_model_size, compiled)

    def find(self, id_or_name: str) -> Prepared:
        if id_or_name in self.expected:
            raise Unavailable(f"model {id_or_name!r} is still loading")
        model = self._models.get(id_or_name) or self.names.get(id_or_name)
        if model is None or not model.loaded:
            raise UnknownModel(f"no model {id_or_name[:80]!r} is prepared here")
        if model.unheld_since:
            model.unheld_since = monotonic()
        return model

    def all(self) -> list[Prepared]:
        return list(self._models.values())

    def prepare(
        self, source: Source, options: pb.ModelOptions, lease: Lease | None, deadline: float | None, name: str = ""
    ) -> Prepared:
        """Take over `source`, load it unless the same model is here already, and give the lease a hold on it."""
        try:
            options = self._complete(options)
            source.seal()
            id_ = source.id(options, name)
        except BaseException:
            source.close()
            raise
        return self._admit(Prepared(id_, name, source, options, self._supervisor, self._settings), lease, deadline)

    def prepare_from_cache(self, user: str, token: bytes, lease: Lease | None, deadline: float | None) -> Prepared:
        if self.cache is None:
            raise NotFound("this daemon has no cache; start it with --cache")
        id_ = self.cache.find_token(user, token)
        source = self.new_source()
        if (options := self.cache.load(id_, source)) is None:
            raise NotFound("the cached model is gone or was damaged; prepare it again")
        cached = Prepared(id_, "", source, options, self._supervisor, self._settings)
        return self._admit(cached, lease, deadline, from_cache=True)

    def remember(self, model: Prepared, user: str, token: bytes) -> None:
        """Let `prepare_from_cache` find the model by this user's token."""
        if self.cache:
            self.cache.store(model.id, model.options, model.source.files, model.source.compiled)
            self.cache.store_token(user, token, model.id)

    def supported_operations(
        self, source: Source, options: pb.ModelOptions, deadline: float | None
    ) -> pb.SupportedOperations:
        """Take over `source`, and have a worker of its own examine it."""
        with contextlib.closing(source):
            source.seal()
            model = Prepared("", "", source, self._complete(options), self._supervisor, self._settings)
            with contextlib.closing(model):
                worker = model.launch(deadline, worker_pb2.Load.PURPOSE_SUPPORTED_OPERATIONS)
                return pb.SupportedOperations.FromString(wait_for(worker.loaded, deadline))

    def release(self, lease: Lease, id_: str, everything: bool = False) -> int:
        """Drop one of the lease's holds, and return how many it has left."""
        with self._lock:
            model = self._models.get(id_)
            if model is None or lease not in model.holds:
                return 0
            model.holds[lease] -= model.holds[lease] if everything else 1
            if not model.holds[lease]:
                del model.holds[lease]
                lease.models.give_back()
            if model.holds or model.unheld_since:
                return model.holds[lease]
            del self._models[id_]
        model.close()
        return 0

    def release_all(self, lease: Lease) -> None:
        with self._lock:
            held = [model.id for model in self._models.values() if lease in model.holds]
        for id_ in held:
            self.release(lease, id_, everything=True)

    def expire(self) -> None:
        while self._drop_unheld(monotonic() - self._settings.idle_timeout):
            pass

    def make_room(self, size: int) -> None:
        """Models that nobody holds give way to one that is about to come."""
        while self._memory.used + size > self._memory.limit or len(self._models) >= self._settings.max_models:
            if not self._drop_unheld(monotonic()):
                return

    def note_death(self, worker: Worker, death: Death) -> None:
        if model := self._models.get(worker.model):
            model.note_death(worker, death)

    def _complete(self, asked: pb.ModelOptions) -> pb.ModelOptions:
        """Checked, and in the one form that all equal options have."""
        if asked.preference not in pb.Preference.values():
            raise InvalidArgument(f"{asked.preference} is not an execution preference")
        if asked.threads > _MAX_THREADS or asked.ByteSize() > _MAX_OPTIONS_SIZE:
            raise InvalidArgument(f"a model may have {_MAX_THREADS} threads, and {_MAX_OPTIONS_SIZE} bytes of options")
        return pb.ModelOptions(
            engine=asked.engine or self._settings.engine,
            device=asked.device,
            precision=asked.precision,
            threads=asked.threads,
            preference=asked.preference or pb.PREFERENCE_FAST_SINGLE_ANSWER,
            max_batch=max(1, asked.max_batch),
        )

    def _admit(self, new: Prepared, lease: Lease | None, deadline: float | None, from_cache: bool = False) -> Prepared:
        """The lease holds it from the start, so that a client that dies takes its half-loaded model with it."""
        self.make_room(0)
        holder, model = lease or self._preparing, None
        try:
            model = self._hold(new, holder)
        finally:
            if model is not new:
                new.close()
        try:
            if not model.loaded:
                with model.exclusively(deadline):
                    if not model.loaded:
                        self._load(model, deadline, from_cache)
        except BaseException:
            self.release(holder, model.id)
            raise
        if lease is None:
            model.unheld_since = monotonic()
            self.release(holder, model.id)
        return model

    def _hold(self, new: Prepared, lease: Lease) -> Prepared:
        with self._lock:
            lease.check_open()
            model = self._models.get(new.id, new)
            if model is new and len(self._models) >= self._settings.max_models:
                raise ResourceExhausted(f"{len(self._models)} models are already prepared (--max-models)")
            if lease not in model.holds:
                lease.models.take()
            model.holds[lease] += 1
            return self._models.setdefault(model.id, model)

    def _load(self, model: Prepared, deadline: float | None, from_cache: bool) -> None:
        if from_cache or not self.cache:
            model.worker(deadline)
        elif not self._load_cached(model, self.cache, deadline):
            worker = model.worker(deadline)
            worker.send(worker_pb2.Command(export=True))
            compiled = worker.exported.result()
            try:
                if compiled:
                    self.cache.store(model.id, model.options, compiled, compiled=True)
            finally:
                for file in compiled.values():
                    file.close()
        model.info.from_cache |= from_cache
        reason = model.info.engine_reason
        log.info("model %s runs on %s%s", model.id[:12], model.info.engine, f": {reason!r}" if reason else "")

    def _load_cached(self, model: Prepared, cache: Cache, deadline: float | None) -> bool:
        cached = self.new_source()
        if cache.load(model.id, cached) is None:
            return False
        spare = model.swap_source(cached)
        try:
            model.worker(deadline)
        except (MissedDeadline, ResourceExhausted, NotFound, Unavailable):  # no fault of the entry's
            raise
        except Error as error:
            log.warning("rebuilding the cache entry of model %s: %r", model.id[:12], str(error))
            cache.discard(model.id)
            spare = model.swap_source(spare)
        finally:
            spare.close()
        return model.loaded

    def _drop_unheld(self, idle_since: float) -> bool:
        with self._lock:
            unheld = [model for model in self._models.values() if model.unheld_since and not model.holds]
            model = min(unheld, key=_last_use, default=None)
            if model is None or _last_use(model) > idle_since:
                return False
            del self._models[model.id]
        model.close()
        return True


def _last_use(model: Prepared) -> float:
    worker = model.current
    return max(model.unheld_since or 0, monotonic() - worker.idle_for if worker else 0)
