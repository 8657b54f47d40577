"""An ExecuteRequest without its data, checked and translated for the relay."""

from collections.abc import Sequence

from nnservice.channel.old_layout import Layout
from nnservice.channel.wire import OMITTED, STAGED, Argument, Rounding, unpack_type
from nnservice.errors import InvalidArgument
from nnservice.model.signature import Signature, TensorSpec, positions_of
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2


class Plan:
    def __init__(self, request: service_pb2.ExecuteRequest, signature: Signature) -> None:
        self.model, self.priority, self.signature = request.model, request.priority, signature
        specs = signature.inputs
        inputs = [Argument(spec.type, pool=OMITTED) for spec in specs]
        order = _positions(specs, request.inputs, "input")
        for index, packed in zip(order, request.inputs, strict=True):
            if packed.WhichOneof("source"):
                length = packed.streamed or len(packed.data)
                inputs[index] = _argument(specs[index], packed, tuple(packed.shape), length)
        streamed = [index for index, packed in zip(order, request.inputs, strict=True) if packed.streamed]
        if streamed != sorted(streamed):
            raise InvalidArgument("streamed inputs must come in the model's order")
        given = {index: position for position, index in enumerate(order)}
        self.sources = [given.get(index) for index in range(len(specs))]
        """For each of the model's inputs, which of the request's it is."""

        specs = signature.outputs
        asked = request.outputs or [pb.Argument()] * len(specs)
        outputs = [Argument(spec.type, pool=OMITTED) for spec in specs]
        self._order = _positions(specs, asked, "output")
        for index, packed in zip(self._order, asked, strict=True):
            outputs[index] = _argument(specs[index], packed, (), 0)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.names_pools = any(argument.pool > OMITTED for argument in (*inputs, *outputs))

    def result(self, layout: Layout) -> pb.Result:
        """With the outputs that were asked for, in that order, and without their bytes."""
        whole = layout.result
        result = pb.Result(outputs=[whole.outputs[index] for index in self._order if whole.outputs])
        for output, index in zip(result.outputs, self._order, strict=False):
            output.name = self.signature.outputs[index].name
        if whole.HasField("timing"):
            result.timing.CopyFrom(whole.timing)
        if whole.HasField("error"):
            result.error.CopyFrom(whole.error)
        return result

    def data(self, layout: Layout) -> list[memoryview | bytes]:
        """The bytes to send for each output of the result."""
        outputs = layout.outputs
        return [b"" if layout.insufficient else outputs[index] or b"" for index in self._order] if outputs else []


def _positions(specs: Sequence[TensorSpec], given: Sequence[pb.Argument], role: str) -> list[int]:
    if given and not any(argument.name for argument in given):
        if len(given) != len(specs):
            raise InvalidArgument(f"the request has {len(given)} {role}s, but the model has {len(specs)}")
        return list(range(len(specs)))
    return positions_of(specs, given, role)


def _argument(spec: TensorSpec, packed: pb.Argument, shape: tuple[int, ...], length: int) -> Argument:
    rounding = Rounding.unpack(packed.conversion) if packed.HasField("conversion") else None
    element = unpack_type(packed.type, spec.type)
    if not packed.HasField("location"):
        return Argument(element, shape, length, STAGED, 0, rounding)
    place = packed.location
    if not place.pool:
        raise InvalidArgument(f"the location of {spec.name!r} names no pool")
    return Argument(element, shape, place.length, place.pool, place.offset, rounding)
