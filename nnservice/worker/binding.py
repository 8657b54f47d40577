"""A request's arguments, validated once and tied to the engine, ready to run any number of times."""

from collections.abc import Callable, Sequence

from nnservice.channel import doorbell
from nnservice.channel.wire import pack_error
from nnservice.engines import Run, Session
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, MAX_LOOP_TIMEOUT, nowhere
from nnservice.errors import InvalidArgument, OutputInsufficientSize
from nnservice.memory.pool import Span, check_spans
from nnservice.numerics.elements import Array, Shape
from nnservice.v1 import execution_pb2 as pb
from nnservice.worker.pools import Attached
from nnservice.worker.ports import InputPort, OutputPort, Port


class Binding:
    def __init__(self, session: Session, request: pb.Execution, find: Callable[[int], Attached], max_bytes: int):
        _check_request(session, request)
        self._specs = session.outputs
        self._loop_timeout = request.control.loop_timeout_ns / 1e9 or DEFAULT_LOOP_TIMEOUT
        inputs = [
            InputPort(spec, argument, find(argument.location.pool), max_bytes)
            if argument.HasField("location")
            else None
            for spec, argument in zip(session.inputs, request.inputs, strict=True)
        ]
        self._outputs = [
            OutputPort(spec, argument, find(argument.location.pool)) if argument.HasField("location") else None
            for spec, argument in zip(session.outputs, request.outputs, strict=True)
        ]
        ports: list[Port] = [port for port in (*inputs, *self._outputs) if port]
        spans = [Span(port.role, port.spec.name, port.mapping, port.offset, port.length) for port in ports]
        self.pools = {port.pool for port in ports}
        self.bell = None
        if request.HasField("doorbell"):
            pool = find(request.doorbell.pool)
            self.bell = _doorbell(pool, request.doorbell)
            self.pools.add(pool)
            spans.append(Span("output", "doorbell", pool.mapping, request.doorbell.offset, doorbell.SIZE))
        check_spans(spans)
        for port in filter(None, self._outputs):
            port.mapping.reserve(port.offset, port.length)

        self.inputs = [port.array if port else None for port in inputs]
        self.size = sum(port.array.nbytes for port in inputs if port)
        self.private_bytes = sum(port.array.nbytes for port in inputs if port and not port.direct)
        self.row_shapes = [None if array is None else array.shape[1:] for array in self.inputs]
        first_axes = {array.shape[:1] for array in self.inputs if array is not None}
        self.rows = sum(first_axes.pop()) if len(first_axes) == 1 else 0
        """The extent of the first axis that all inputs share, or 0."""

        self._steps = [
            *(pool.mapping.check_size for pool in self.pools if pool.mapping.fragile),
            *(port.load for port in inputs if port and port.needs_loading),
            *(port.invalidate for port in self._outputs if port and port.pool.buffer),
        ]
        self._commits = any(port.needs_committing for port in self._outputs if port)
        self._in_place: Sequence[Array] | None = None
        self._written: list[tuple[Shape, int]] = []
        self._reply = b""
        self.insufficient = False
        self.narrow = self._bind(session)
        self._wide: Run | None = None

    def wide(self, session: Session) -> Run:
        self._wide = self._wide or self._bind(session)
        return self._wide

    def load(self) -> None:
        for step in self._steps:
            step()

    def finish(self, results: Sequence[Array]) -> bytes:
        """Put the results in their pools, sync them, and return the reply."""
        if results is self._in_place:
            return self._reply
        self._in_place = None
        pairs = list(zip(self._outputs, results, strict=True))
        written = [(result.shape, port.store(result) if port else 0) for port, result in pairs]
        if written != self._written:
            self._written, self._reply = written, self._answer(written)
        if self.insufficient:
            return self._reply
        if self._commits:
            for port, (_, length) in zip(self._outputs, written, strict=True):
                if port:
                    port.commit(length)
        elif all(port and result is port.placed for port, result in pairs):
            self._in_place = results
        return self._reply

    def _bind(self, session: Session) -> Run:
        return session.bind(self.inputs, [port.slot if port else nowhere for port in self._outputs], self._loop_timeout)

    def _answer(self, written: list[tuple[Shape, int]]) -> bytes:
        result, short = pb.Result(), []
        for spec, port, (shape, length) in zip(self._specs, self._outputs, written, strict=True):
            output = result.outputs.add(shape=shape, type=(port or spec).type.value, length=length)
            if port and length > port.length:
                output.insufficient = True
                short.append(f"{port.where} of shape {list(shape)} takes {length} bytes, but has {port.length}")
        self.insufficient = bool(short)
        if short:
            result.error.CopyFrom(pack_error(OutputInsufficientSize("; ".join(short))))
        return result.SerializeToString()


def _doorbell(pool: Attached, place: pb.Location) -> memoryview | None:
    memory = pool.mapping.memory[place.offset :]
    if pool.buffer or pool.mapping.fragile or len(memory) < doorbell.SIZE or (pool.mapping.offset + place.offset) % 8:
        raise InvalidArgument(f"a doorbell is {doorbell.SIZE} aligned bytes of an ashmem pool")
    return doorbell.words(memory) if doorbell.USABLE else None


def _check_request(session: Session, request: pb.Execution) -> None:
    for role, specs, given in ("inputs", session.inputs, request.inputs), ("outputs", session.outputs, request.outputs):
        if len(given) != len(specs):
            raise InvalidArgument(f"the request has {len(given)} {role}, but the model has {len(specs)}")
        if any(argument.name or argument.WhichOneof("source") not in (None, "location") for argument in given):
            raise InvalidArgument(f"on a burst channel, {role} lie in pools and go by position, not by name")
    for spec, argument in zip(session.inputs, request.inputs, strict=True):
        if not spec.optional and not argument.HasField("location"):
            raise InvalidArgument(f"input {spec.name!r} ({spec}) is missing")
    if (seconds := request.control.loop_timeout_ns / 1e9) > MAX_LOOP_TIMEOUT:
        raise InvalidArgument(f"the loop timeout is {seconds:g} s, but may be at most {MAX_LOOP_TIMEOUT:g} s")
