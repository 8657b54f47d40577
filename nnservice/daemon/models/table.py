"""The model table: who holds which model, and how one comes to be prepared."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from time import monotonic

from nnservice.daemon.background import in_thread, shared_task
from nnservice.daemon.models.cache import Cache
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.source import Source
from nnservice.daemon.quota import NOBODY, Limits
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.process import Identity
from nnservice.daemon.workers.supervisor import Supervisor
from nnservice.errors import Error, InvalidArgument, NotFound, ResourceExhausted, Unavailable
from nnservice.memory.sealed import Files, close_files
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

log = logging.getLogger(__name__)

_MAX_THREADS = 256
_MAX_OPTIONS_SIZE = 64 << 10
_MAX_LABELS, _LONGEST_LABEL = 256, 128


class ModelTable:
    def __init__(
        self, settings: Settings, supervisor: Supervisor, limits: Limits, on_close: Callable[[Prepared], None]
    ) -> None:
        self._settings, self._supervisor, self._limits, self._on_close = settings, supervisor, limits, on_close
        self._models: dict[str, Prepared] = {}
        self._first_users: dict[str, str] = {}  # by model: whose share of --max-models it takes
        self._loading: dict[Prepared, asyncio.Task[None]] = {}
        self._labels: set[str] = set()
        self.cache = Cache(settings, supervisor.forkserver.capabilities().engines) if settings.cache else None

    def new_source(self, user: str = NOBODY) -> Source:
        return Source(self._limits.memory, self._settings.max_model_size, user)

    def get(self, id_: str) -> Prepared | None:
        """Whether or not it has loaded yet."""
        return self._models.get(id_)

    def all(self) -> list[Prepared]:
        return list(self._models.values())

    async def prepare(
        self, source: Source, options: pb.ModelOptions, user: str, lease: Lease | None, name: str = "", label: str = ""
    ) -> Prepared:
        """Take over `source`, load it unless the same model is here already, and give the lease a hold on it."""
        try:
            options = self._complete(options)
            if len(label) > _LONGEST_LABEL:
                raise InvalidArgument(f"a model's name may have {_LONGEST_LABEL} characters, not {len(label)}")
            source.seal()
            id_ = await in_thread(source.id, options, name)
        except BaseException:
            source.close()
            raise
        return await self._admit(Identity(id_, name, name or self._label(label)), source, options, user, lease)

    async def prepare_from_cache(self, token: bytes, user: str, lease: Lease | None) -> Prepared:
        if self.cache is None:
            raise NotFound("this daemon has no cache; start it with --cache")
        id_, source = await in_thread(self.cache.find_token, user, token), self.new_source(user)
        try:
            if (options := await in_thread(self.cache.load, id_, source)) is None:
                raise NotFound("the cached model is gone or was damaged; prepare it again")
        except BaseException:
            source.close()
            raise
        return await self._admit(Identity(id_), source, options, user, lease, from_cache=True)

    async def remember(self, model: Prepared, user: str, token: bytes) -> None:
        """Let `prepare_from_cache` find the model by this user's token."""
        if self.cache and not model.retired:
            await self._store(model, model.source.copy_files(), model.source.compiled)
            await in_thread(self.cache.store_token, user, token, model.id)

    async def examine(self, source: Source, options: pb.ModelOptions, load: worker_pb2.Load) -> bytes:
        """Take over `source`, and have a worker of its own answer a question about it."""
        with contextlib.closing(source):
            source.seal()
            model = Prepared(Identity(""), source, self._complete(options), self._supervisor, self._settings)
            with contextlib.closing(model):
                return await asyncio.shield(shared_task(model.launch(load)))

    def release(self, lease: Lease, id_: str, everything: bool = False) -> int:
        """Drop one of the lease's holds, and return how many it has left."""
        model = self._models.get(id_)
        if model is None or lease not in model.holds:
            return 0
        model.holds[lease] -= model.holds[lease] if everything else 1
        if not model.holds[lease]:
            del model.holds[lease]
            lease.models.give_back()
        if not model.holds and not model.unheld_since:
            self._drop(model)
        return model.holds[lease]

    def hold(self, lease: Lease, model: Prepared) -> None:
        lease.check_open()
        if lease not in model.holds:
            lease.models.take()
        model.holds[lease] += 1

    def release_all(self, lease: Lease) -> None:
        for model in self.all():
            self.release(lease, model.id, everything=True)

    def expire(self) -> None:
        while self._drop_unheld(monotonic() - self._settings.idle_timeout):
            pass

    def make_room(self, size: int) -> None:
        """Models that nobody holds give way to one that is about to come."""
        memory, models = self._limits.memory, self._limits.models
        while (memory.used + size > memory.limit or models.used >= models.limit) and self._drop_unheld(math.inf):
            pass

    def _label(self, wanted: str) -> str:
        """Metrics keep every label that they have had, so there is a limit to them."""
        if len(self._labels) < _MAX_LABELS:
            self._labels.add(wanted)
        return wanted if wanted in self._labels else ""

    def _complete(self, asked: pb.ModelOptions) -> pb.ModelOptions:
        """Checked, and in the one form that all equal options have."""
        if asked.preference not in pb.Preference.values():
            raise InvalidArgument(f"{asked.preference} is not an execution preference")
        if asked.threads > _MAX_THREADS or asked.ByteSize() > _MAX_OPTIONS_SIZE:
            raise InvalidArgument(f"a model may have {_MAX_THREADS} threads, and {_MAX_OPTIONS_SIZE} bytes of options")
        options = pb.ModelOptions(
            engine=self._settings.engine, preference=pb.PREFERENCE_FAST_SINGLE_ANSWER, max_batch=1
        )
        options.MergeFrom(asked)
        options.DiscardUnknownFields()
        if options.tolerance and options.engine != "auto":
            raise InvalidArgument('`tolerance` is for the trial of engine="auto"')
        return options

    async def _admit(
        self,
        identity: Identity,
        source: Source,
        options: pb.ModelOptions,
        user: str,
        lease: Lease | None,
        from_cache: bool = False,
    ) -> Prepared:
        """The lease holds it from the start, so that a client that dies takes its half-loaded model with it."""
        holder = lease or Lease(self._settings)
        new = Prepared(identity, source, options, self._supervisor, self._settings)
        model = self._models.get(new.id, new)
        try:
            if model is new:
                self.make_room(0)
                self._limits.models.take(1, user)
                self._models[new.id], self._first_users[new.id] = new, user
                self._loading[new] = shared_task(self._load(new, from_cache))
            self.hold(holder, model)
        except BaseException:
            if self._models.get(new.id) is new:
                self._drop(new)
            raise
        finally:
            if self._models.get(new.id) is not new:
                new.close()
        try:
            if loading := self._loading.get(model):
                await asyncio.shield(loading)
        except BaseException:
            self.release(holder, model.id)
            raise
        if lease is None:
            model.unheld_since = monotonic()
            self.release(holder, model.id)
        return model

    async def _load(self, model: Prepared, from_cache: bool) -> None:
        if from_cache or not self.cache:
            await model.worker()
        elif not await self._load_cached(model, self.cache):
            worker = await model.worker()
            if compiled := await worker.export():
                await self._store(model, compiled, compiled=True)
        self._loading.pop(model, None)  # a failure stays, for those who come before the model is dropped
        info = model.info
        info.from_cache |= from_cache
        log.info(
            "model %s runs on %s%s", model.identity, info.engine, f": {info.engine_reason!r}" * bool(info.engine_reason)
        )
        for warning in info.warnings:
            log.warning("model %s: %r", model.identity, warning)

    async def _store(self, model: Prepared, files: Files, compiled: bool) -> None:
        """Take over `files`."""
        assert self.cache
        try:
            await in_thread(self.cache.store, model.id, model.options, files, compiled)
        finally:
            close_files(files)

    async def _load_cached(self, model: Prepared, cache: Cache) -> bool:
        cached = self.new_source(self._first_users.get(model.id, NOBODY))
        if await in_thread(cache.load, model.id, cached) is None:
            return False
        spare = model.swap_source(cached)
        try:
            await model.worker()
        except (ResourceExhausted, NotFound, Unavailable):  # no fault of the entry's
            raise
        except Error as error:
            log.warning("rebuilding the cache entry of model %s: %r", model.identity, str(error))
            await in_thread(cache.discard, model.id)
            spare = model.swap_source(spare)
        finally:
            spare.close()
        return model.loaded

    def _drop(self, model: Prepared) -> None:
        del self._models[model.id]
        self._limits.models.give_back(1, self._first_users.pop(model.id))
        self._loading.pop(model, None)
        model.close()
        self._on_close(model)

    def _drop_unheld(self, idle_since: float) -> bool:
        unheld = [model for model in self._models.values() if model.unheld_since and not model.holds]
        model = min(unheld, key=_last_use, default=None)
        if model is None or _last_use(model) > idle_since:
            return False
        self._drop(model)
        return True


def _last_use(model: Prepared) -> float:
    worker = model.current
    return max(model.unheld_since or 0, monotonic() - worker.idle_for if worker else 0)
