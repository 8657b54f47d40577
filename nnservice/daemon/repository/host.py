"""All that the repository needs from the rest of the daemon. Its own threads call these methods, and they block."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from nnservice.daemon.caller import Caller
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.source import Source
from nnservice.daemon.models.table import ModelTable
from nnservice.daemon.quota import NOBODY
from nnservice.daemon.readiness import Readiness
from nnservice.daemon.request import DescribedRequest, Description, InferenceRequest, Tensor
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.settings import Settings
from nnservice.numerics.elements import Array, encode
from nnservice.v1 import service_pb2 as pb

T = TypeVar("T")

_OBJECTION = "a model of --models has never loaded"


class Host:
    def __init__(
        self,
        settings: Settings,
        models: ModelTable,
        infer: Callable[[InferenceRequest], None],
        readiness: Readiness,
        closing: threading.Event,
    ) -> None:
        self.settings, self.closing = settings, closing
        self._models, self._infer, self._readiness = models, infer, readiness
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._lease = Lease(settings)
        self._lease.models.limit = settings.max_models

    def set_ready(self, ready: bool) -> None:
        """Say whether every model that was in the folder at the start has loaded. The constructor calls this too."""
        self._call(self._readiness.set, _OBJECTION, not ready)

    def new_source(self) -> Source:
        return self._models.new_source()

    def make_room(self, size: int) -> None:
        """Drop models that nobody holds until `size` more bytes fit."""
        self._call(self._models.make_room, size)

    def prepare(self, source: Source, options: pb.ModelOptions, name: str) -> Prepared:
        """Take over `source`, and hold its model until `release`. Equal models share one Prepared; holds add up."""
        return self._await(self._models.prepare(source, options, NOBODY, self._lease, name))

    def release(self, model: Prepared) -> None:
        self._call(self._models.release, self._lease, model.id)

    def run(self, model: Prepared, inputs: Mapping[str, Array], timeout: float) -> None:
        """Execute once and discard the outputs. The arrays have the model's types; optional inputs may be left out."""
        data = [encode(array) for array in inputs.values()]
        tensors = [
            Tensor(name, None, array.shape, len(raw)) for (name, array), raw in zip(inputs.items(), data, strict=True)
        ]

        async def run() -> None:
            request = DescribedRequest(Caller(NOBODY), Description(model.id, tensors, timeout=timeout), data)
            async with request.answered(self._infer):
                pass

        self._await(run())

    def _call(self, function: Callable[..., object], *args: object) -> None:
        async def call() -> None:
            function(*args)

        if threading.current_thread() is self._loop_thread:
            function(*args)
        else:
            self._await(call())

    def _await(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
