"""The daemon's one check of a request. What it decides is kept as a plan, for all requests that look the same."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnservice.channel.layout import Layout
from nnservice.channel.options import DEFAULT_OPTIONS, RunOptions
from nnservice.channel.plans import RequestPlan
from nnservice.channel.wire import OMITTED, STAGED, Argument
from nnservice.daemon.declared import DeclaredRequest
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import Description, Place, Tensor
from nnservice.daemon.resources.pools import PoolEntry
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.relay import Relay
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.model.arguments import check_input
from nnservice.model.signature import TensorSpec, positions_of

LARGEST_COPY = 1 << 20
"""Bytes that may be copied or cleared on the event loop."""

_ZEROS = memoryview(bytes(64 << 10))


def clear(outputs: list[memoryview | None]) -> None:
    """An engine that left part of an output unwritten would otherwise hand one caller's bytes to the next."""
    for memory in outputs:
        if memory and len(memory) <= len(_ZEROS):
            memory[:] = _ZEROS[: len(memory)]
        elif memory:
            np.frombuffer(memory, np.uint8).fill(0)


class Plan(RequestPlan):
    parsed: Any = None
    """That of the request for which it was made."""

    def __init__(
        self,
        description: Description,
        target: Served | Prepared,
        relay: Relay,
        find_pool: Callable[[Place], PoolEntry],
        settings: Settings,
        declared: DeclaredRequest | None = None,
    ) -> None:
        """`target` is what the request's model resolved to. The plan holds for as long as that is not retired."""
        self.description, self.target, self.relay = description, target, relay
        self.pipeline, self.declared = relay.pipeline, declared
        self.classifies = bool(declared and declared.classifies)
        self._find_pool, self._max_tensor_size = find_pool, settings.max_tensor_size
        self.pools: set[PoolEntry] = set()
        """The caller's pools, buffers and regions that it names."""
        self.buffers: dict[PoolEntry, bool] = {}
        """The buffers among them, and whether each is written."""
        signature = description.signature or target.signature

        order = _positions(signature.inputs, description.inputs, "input")
        given = {index: tensor for index, tensor in zip(order, description.inputs, strict=True) if not tensor.omitted}
        inputs = tuple(self._input(spec, given.get(index)) for index, spec in enumerate(signature.inputs))
        self.destinations = [index for index, tensor in given.items() if not tensor.place]
        """For each of the request's `data`, which of the model's inputs it is."""
        inline = sum(inputs[index].length for index in self.destinations)
        if inline > settings.max_inline_size:
            raise ResourceExhausted(
                f"{inline} bytes of inputs are past the limit of {settings.max_inline_size} (--max-inline-size)"
            )

        wanted = description.outputs or [Tensor(spec.name) for spec in signature.outputs]
        asked = dict(zip(_positions(signature.outputs, wanted, "output"), wanted, strict=True))
        outputs = tuple(self._output(spec, asked.get(index)) for index, spec in enumerate(signature.outputs))
        self.requested = [
            (index, tensor.name or signature.outputs[index].name)
            for index, tensor in asked.items()
            if not tensor.hidden
        ]
        """The outputs to send, in order: which of the model's each is, and the name to send it under."""

        first = next((argument.shape for argument in inputs if argument.shape), ())
        self.rows = declared.rows if declared else first[0] if first and target.info.options.max_batch > 1 else 1
        self.timeout = description.timeout
        options = RunOptions(
            None,
            description.loop_timeout,
            description.measure,
            description.bind_only,
            description.nice or 0,
            description.queue_timeout,
            description.max_queue,
        )
        self.options = DEFAULT_OPTIONS if options == DEFAULT_OPTIONS else options
        self.immediate = inline <= LARGEST_COPY and not self.buffers
        """Whether a request can be staged and sent without waiting for anything."""
        super().__init__(relay.staging, inputs, outputs, signature.output_sizes(inputs, outputs))

    @property
    def outdated(self) -> bool:
        return self.target.retired or any(entry.released for entry in self.pools)

    def grow(self, layout: Layout) -> None:
        """The outputs that did fit may have been written, and their block is about to be another request's."""
        outputs = zip(layout.outputs, layout.result.outputs, strict=True)
        clear([memory for memory, output in outputs if not output.insufficient])
        super().grow(layout)

    def _input(self, spec: TensorSpec, tensor: Tensor | None) -> Argument:
        where = f"input {spec.name!r}"
        if tensor is None:
            if not spec.optional:
                raise InvalidArgument(f"{where} ({spec}) is missing")
            return Argument(spec.type, pool=OMITTED)
        argument, is_buffer = self._argument(spec, tensor, where, written=False)
        if is_buffer:  # which has its own shape and length
            return argument
        return argument._replace(shape=check_input(spec, *argument[:3], self._max_tensor_size))

    def _output(self, spec: TensorSpec, tensor: Tensor | None) -> Argument:
        if tensor is None:
            return Argument(spec.type, pool=OMITTED)
        return self._argument(spec, tensor, f"output {spec.name!r}", written=True)[0]

    def _argument(self, spec: TensorSpec, tensor: Tensor, where: str, written: bool) -> tuple[Argument, bool]:
        """The tensor as the worker is told of it, and whether it is a buffer."""
        argument = Argument(
            tensor.type or spec.type, tensor.shape, tensor.length, STAGED, 0, tensor.rounding, tensor.spills
        )
        if not (place := tensor.place):
            return argument, False
        entry = place.pool if isinstance(place.pool, PoolEntry) else self._find_pool(place)
        if entry.buffer:
            self.buffers[entry] = written or self.buffers.get(entry, False)
        elif (end := place.offset + tensor.length) > entry.spec.size:
            pool = f"{'region' if isinstance(place.pool, str) else 'pool'} {place.pool!r}"
            raise InvalidArgument(f"{where} ends at byte {end} of {pool}, which has {entry.spec.size} bytes")
        self.pools.add(entry)
        return argument._replace(pool=self.relay.share(entry), offset=place.offset), bool(entry.buffer)


def _positions(specs: Sequence[TensorSpec], given: Sequence[Tensor], role: str) -> list[int]:
    if given and not any(tensor.name for tensor in given):
        if len(given) != len(specs):
            raise InvalidArgument(f"the request has {len(given)} {role}s, but the model has {len(specs)}")
        return list(range(len(specs)))
    return positions_of(specs, given, role)
