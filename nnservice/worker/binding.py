"""A request's arguments, checked once and tied to the engine, ready to run any number of times."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from nnservice.channel import doorbell
from nnservice.channel.wire import pack_error
from nnservice.engines import Run, Session
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, MAX_LOOP_TIMEOUT, nowhere
from nnservice.errors import InvalidArgument, OutputInsufficientSize
from nnservice.memory.pool import Span, check_spans
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, Shape
from nnservice.v1 import execution_pb2 as pb
from nnservice.worker.arguments import BoundArgument, BoundInput, BoundOutput
from nnservice.worker.pools import Pool

_ARGUMENT_WEIGHT = 8192  # a generous count of the bytes that our objects and the engine's take for each argument


class Outcome(NamedTuple):
    reply: bytes  # a serialised Result
    short: bool  # an output was too small
    written: Sequence[tuple[Shape, int]] = ()


class Binding:
    """Jobs with the same request share one, even on different threads, unless it has private copies of inputs."""

    def __init__(self, session: Session, message: bytes, find: Callable[[int], Pool], max_bytes: int) -> None:
        request = _parse(session, message)
        variables = _carried(session, request)
        self._specs, self.keeps_results = session.outputs + variables, request.keep_results
        self._loop_timeout = request.control.loop_timeout_ns / 1e9 or DEFAULT_LOOP_TIMEOUT
        inputs = [
            BoundInput(spec, argument, find(argument.location.pool), max_bytes)
            if _given(spec, argument, True)
            else None
            for spec, argument in zip(session.inputs + variables, request.inputs, strict=True)
        ]
        self._outputs = [
            BoundOutput(spec, argument, find(argument.location.pool)) if _given(spec, argument, False) else None
            for spec, argument in zip(self._specs, request.outputs, strict=True)
        ]
        given, wanted = list(filter(None, inputs)), list(filter(None, self._outputs))
        arguments: list[BoundArgument] = [*given, *wanted]
        spans = [Span(each.role, each.spec.name, each.mapping, each.offset, each.length) for each in arguments]
        self.pools = {each.pool for each in arguments}
        self.bell = None
        if request.HasField("doorbell"):
            pool = find(request.doorbell.pool)
            self.bell = _doorbell(pool, request.doorbell)
            self.pools.add(pool)
            spans.append(Span("output", "doorbell", pool.mapping, request.doorbell.offset, doorbell.SIZE))
        check_spans(spans)

        # The request is valid. Nothing was allocated for it until now.
        self.inputs = [each.allocate() if each else None for each in inputs]
        self.size = sum([each.array.nbytes for each in given])
        copied = [max(each.array.nbytes, each.length) for each in given if not each.direct]
        self.shareable = not copied
        self.weight = sum(copied) + _ARGUMENT_WEIGHT * len(arguments) + len(message)
        fragile = [pool.mapping.check_size for pool in self.pools if pool.mapping.fragile]
        self.input_steps = [*fragile, *[each.load for each in given if not each.direct or each.pool.buffer]]
        """What must be called before the inputs are read."""
        self.output_steps = [*fragile, *[each.invalidate for each in wanted if each.pool.buffer]]
        """What must be called before the outputs are written."""
        self.steps = [*self.input_steps, *self.output_steps[len(fragile) :]]
        self._to_commit = any(each.mapping.fragile or each.pool.buffer for each in wanted)
        for each in wanted if fragile else ():
            each.mapping.reserve(each.offset, each.length)
        self.runs: dict[Session, Run] = {}
        """A thread takes a run out while it uses it, and puts it back unless it was cancelled."""
        self.batch_info: Any = None  # for the batcher to keep what it derives from the shapes
        self.cost = 0  # how long its run is expected to take, in nanoseconds
        self.last_used, self.reused = 0, False
        self._last = Outcome(b"", False, [((), -1)])
        self._in_place: tuple[Sequence[Array] | None, Outcome] = (None, self._last)

    def bind(self, session: Session) -> Run:
        return session.bind(self.inputs, [each.slot if each else nowhere for each in self._outputs], self._loop_timeout)

    def finish(self, results: Sequence[Array]) -> Outcome:
        """Put the results in their pools, and sync them."""
        known, outcome = self._in_place
        if results is known:
            return outcome
        pairs = list(zip(self._outputs, results, strict=True))
        written = [(result.shape, output.store(result) if output else 0) for output, result in pairs]
        outcome = self._last
        if written != outcome.written:
            outcome = self._last = self._describe(written)
        if outcome.short:
            return outcome
        if self._to_commit:
            for output, (_, length) in zip(self._outputs, written, strict=True):
                if output:
                    output.commit(length)
        elif all(output and result is output.placed for output, result in pairs):
            self._in_place = results, outcome
        return outcome

    def _describe(self, written: list[tuple[Shape, int]]) -> Outcome:
        result, short = pb.Result(), []
        for spec, output, (shape, length) in zip(self._specs, self._outputs, written, strict=True):
            packed = result.outputs.add(shape=shape, type=(output or spec).type.value, length=length)
            if output and length > output.length:
                packed.insufficient = True
                short.append(f"{output} of shape {list(shape)} takes {length} bytes, but has {output.length}")
        if short:
            result.error.CopyFrom(pack_error(OutputInsufficientSize("; ".join(short))))
        return Outcome(result.SerializeToString(), bool(short), written)


def _doorbell(pool: Pool, place: pb.Location) -> memoryview | None:
    memory = pool.mapping.memory[place.offset :]
    if pool.buffer or pool.mapping.fragile or len(memory) < doorbell.SIZE or (pool.mapping.offset + place.offset) % 8:
        raise InvalidArgument(f"a doorbell is {doorbell.SIZE} aligned bytes of an ashmem pool")
    return doorbell.words(memory) if doorbell.USABLE else None


def _given(spec: TensorSpec, argument: pb.Argument, is_input: bool) -> bool:
    source = argument.WhichOneof("source")
    if argument.name or source not in (None, "location"):
        role = "inputs" if is_input else "outputs"
        raise InvalidArgument(f"on a burst channel, {role} lie in pools and go by position, not by name")
    if is_input and not source and not spec.optional:
        raise InvalidArgument(f"input {spec.name!r} ({spec}) is missing")
    return bool(source)


def _carried(session: Session, request: pb.Execution) -> tuple[TensorSpec, ...]:
    """A step of a stream has one more input and output for each of the engine's variables."""
    return session.variables if len(request.inputs) > len(session.inputs) else ()


def _parse(session: Session, message: bytes) -> pb.Execution:
    try:
        request = pb.Execution.FromString(message)
    except DecodeError:
        raise InvalidArgument("the request is not a serialised Execution") from None
    if request.collect:
        raise InvalidArgument("`collect` must be the only field of its packet")
    for role, specs, given in ("inputs", session.inputs, request.inputs), ("outputs", session.outputs, request.outputs):
        if len(given) != len(specs) + len(_carried(session, request)):
            raise InvalidArgument(f"the request has {len(given)} {role}, but the model has {len(specs)}")
    if any(field.name != "loop_timeout_ns" for field, _ in request.control.ListFields()):
        raise InvalidArgument("on a pipelined channel, an execution's control goes in `Executions.control`")
    if (seconds := request.control.loop_timeout_ns / 1e9) > MAX_LOOP_TIMEOUT:
        raise InvalidArgument(f"the loop timeout is {seconds:g} s, but may be at most {MAX_LOOP_TIMEOUT:g} s")
    return request
