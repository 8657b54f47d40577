"""An inference request, as every edge hands it to the service."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nnservice.channel.layout import Layout
from nnservice.channel.pipeline import Job
from nnservice.channel.wire import Rounding
from nnservice.daemon.caller import Caller
from nnservice.model.signature import Signature
from nnservice.numerics.elements import Bytes, ElementType, Shape

if TYPE_CHECKING:
    from nnservice.daemon.declared import Output
    from nnservice.daemon.ensemble.relay import EnsembleRelay
    from nnservice.daemon.inference import Inference
    from nnservice.daemon.models.prepared import Prepared
    from nnservice.daemon.plan import Plan
    from nnservice.daemon.repository.served import Served
    from nnservice.daemon.resources.pools import PoolEntry


class Place(NamedTuple):
    """Where a tensor lies in shared memory."""

    pool: "int | str | PoolEntry"
    """The id of one of the lease's pools or buffers, the name of one of the user's regions, or a pool of ours."""
    offset: int = 0


class Tensor(NamedTuple):
    """An input or an output, as its caller describes it."""

    name: str = ""
    """Without names, tensors are in the model's order."""
    type: ElementType | None = None
    """Of the caller's bytes; None for the model's own."""
    shape: Shape = ()
    length: int = 0
    """Of an input, its bytes. Of an output that has a place, its capacity."""
    place: Place | None = None
    """Without one, an input's bytes are in the request's `data`, and an output's go in the response."""
    rounding: Rounding | None = None
    omitted: bool = False
    classes: int = 0
    """Above 0, an output is given as this many of its highest scores."""
    hidden: bool = False
    """An output that the daemon takes for itself, and does not send."""
    spills: bool = False


class Description(NamedTuple):
    """All of a request but its data and its deadline."""

    model: str
    """An id, or a name from --models."""
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor] = ()
    """Empty for all of them."""
    version: str = ""
    nice: int | None = None
    """For a protocol that has no leases to rank by `priority`."""
    priority: int = 0
    timeout: float = 0
    loop_timeout: float | None = None
    measure: bool = False
    bind_only: bool = False
    served: bool = False
    """Whether it is meant as Triton means it: for a model of --models, by name, as its config declares it."""
    level: int = 0
    """Triton's priority: 1 is the highest, and 0 the model's default."""
    queue_timeout: float = 0
    max_queue: int = 0
    signature: Signature | None = None
    """In place of the model's, for a step that also carries the engine's variables."""


class NumberedStep(NamedTuple):
    """As the message `Step`."""

    stream: str
    number: int
    after: int


class SequenceStep(NamedTuple):
    """A request's place in one of Triton's sequences."""

    model: str
    version: str
    id: int | str
    start: bool
    end: bool


class InferenceRequest(Job):
    """An edge sets the first attributes and writes the first methods. The service calls `respond` or `fail`, once."""

    caller: Caller
    key: Hashable
    """Equal for requests of one protocol that have the same description, and cheaper to make than that."""
    key_size = 0
    parsed: Any = None
    """What an edge has read from the request and wants kept in its plan, to spare it reading an equal one."""
    data: Sequence[Bytes | AsyncIterable[Bytes]]
    """The little-endian bytes of each input that has no place and is not omitted, in the request's order."""
    streamed = False
    """Whether any of `data` is an iterator, which can be read only once."""
    deadline: float | None = None
    id = ""
    """The caller's name for it, for the log."""
    step_of: NumberedStep | SequenceStep | None = None
    """It is no part of the description, or of the key."""

    def describe(self) -> Description:
        """Called only if no plan is cached under `key`."""
        raise NotImplementedError

    def respond(self) -> None:
        """The outputs are in `layout`, and `plan.requested` says which to send. Call `release` when done with them."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        """This is also called if `respond` raises, which it may do only before it has passed on `release`."""
        raise NotImplementedError

    def header(self, name: bytes) -> bytes | None:
        """A header of the call, for tracing."""
        return None

    def outputs(self) -> "list[Output]":
        """For `respond`, if the description is `served`. Cache them only if the plan does not classify."""
        assert self.plan.declared
        return self.classified or self.plan.declared.outputs(self.layout)

    # The rest belongs to the service.
    weight = 1
    """How much it counts against --max-requests. A step of an ensemble was admitted with the ensemble."""
    ensemble: "EnsembleRelay | None" = None
    """Set for a step."""
    steps: "list[InferenceRequest] | None" = None
    """Of a request to an ensemble, those that are running or hold outputs."""
    classified: "list[Output] | None" = None
    target: "Served | Prepared | None" = None
    pinned: "Served | Prepared | None" = None
    """The version that it must run on, whatever its description names."""
    largest_plan = float("inf")
    """A plan that takes more staging memory is not kept for the next request."""
    proxy: "InferenceRequest | None" = None
    """The step of a stream that runs in its place."""
    plan: "Plan"
    inference: "Inference"
    began: float
    staging: asyncio.Task[None] | None = None
    """The task that is waiting for its memory, its inputs or its buffers."""
    attributed = 0
    """Bytes of staging memory that count against its user's share."""

    def complete(self, description: Description) -> Description:
        """A step of a stream adds its state here. `description` is in terms of the model's own tensors."""
        return description

    def cancel(self) -> None:
        self.proxy.cancel() if self.proxy else self.inference.cancel(self)

    def release(self) -> None:
        self.inference.release(self.proxy or self)

    def finished(self, error: Exception | None) -> None:
        self.inference.finish(self, error)


class AwaitedRequest(InferenceRequest):
    """For a caller that is a coroutine: `async with request.answered(service.infer):` lends it the layout."""

    def __init__(self) -> None:
        self._outcome: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    def respond(self) -> None:
        if self._outcome.cancelled():
            self.release()
        else:
            self._outcome.set_result(None)

    def fail(self, error: Exception) -> None:
        if not self._outcome.cancelled():
            self._outcome.set_result(error)

    @contextlib.asynccontextmanager
    async def answered(self, infer: Callable[[InferenceRequest], None]) -> AsyncIterator[Layout]:
        infer(self)
        try:
            error = await self._outcome
        except asyncio.CancelledError:
            if self._outcome.cancelled():
                self.cancel()
            elif self._outcome.result() is None:
                self.release()
            raise
        if error:
            del self._outcome  # a cycle through the traceback would keep the request's message in memory
            try:
                raise error
            finally:
                del error
        try:
            yield self.layout
        finally:
            self.release()


class DescribedRequest(AwaitedRequest):
    """One whose description is at hand, and serves as its key."""

    def __init__(self, caller: Caller, description: Description, data: Sequence[Bytes]) -> None:
        self._description = description._replace(inputs=tuple(description.inputs), outputs=tuple(description.outputs))
        self.caller, self.key, self.data = caller, self._description, data
        super().__init__()

    def describe(self) -> Description:
        return self._description
