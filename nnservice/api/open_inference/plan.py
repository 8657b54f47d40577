"""An inference request without its data, checked and translated once, for all the requests that look like it."""

from collections.abc import Sequence
from typing import Any

from nnservice.api.framing import field_head
from nnservice.api.open_inference.protocol import datatype, pb, read_parameters
from nnservice.api.open_inference.regions import Region, Regions
from nnservice.api.open_inference.statistics import Statistics
from nnservice.channel.old_layout import Layout
from nnservice.channel.wire import OMITTED, Argument
from nnservice.daemon.repository.served import Served
from nnservice.errors import InvalidArgument
from nnservice.model.signature import TensorSpec, positions_of
from nnservice.numerics.elements import Bytes
from nnservice.v1 import service_pb2

REGION, _SIZE, _OFFSET = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"

_PLACE = {REGION: str, _SIZE: int, _OFFSET: int}
# KServe's clients also send those about binary data, which over gRPC say what is so anyway.
_OF_INPUT = _PLACE | {"binary_data_size": int}
_OF_OUTPUT = _PLACE | {"binary_data": bool}
_OF_REQUEST = {"timeout": int, "priority": int, "triton_enable_empty_final_response": bool, "binary_data_output": bool}
_PRIORITIES = {0: service_pb2.PRIORITY_HIGH, 1: service_pb2.PRIORITY_HIGH, 2: service_pb2.PRIORITY_MEDIUM}
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER


class Plan:
    def __init__(
        self, request: Any, lengths: Sequence[int], served: Served, regions: Regions, statistics: Statistics
    ) -> None:
        """`lengths` are those of the request's raw inputs."""
        self.served, self.statistics, self._table = served, statistics, regions
        self.regions: list[Region] = []
        specs = served.model.signature
        parameters = read_parameters(request.parameters, _OF_REQUEST, "the request")
        self.timeout: float = parameters.get("timeout", 0) / 1e6
        # As on the native service, a client can lower its own work, but not raise it above that of others.
        priority = _PRIORITIES.get(parameters.get("priority", 0), service_pb2.PRIORITY_LOW)
        self.nice = regions.lease.nice(priority)

        order = positions_of(specs.inputs, request.inputs, "input")
        inline = [index for index, tensor in zip(order, request.inputs, strict=True) if REGION not in tensor.parameters]
        if len(inline) != len(lengths):
            raise InvalidArgument(
                f"the request has {len(lengths)} raw_input_contents, but {len(inline)} inputs outside shared memory"
            )
        self.sources = [inline.index(index) if index in inline else None for index in range(len(specs.inputs))]
        """For each of the model's inputs, which of the raw contents it is."""
        given = dict(zip(order, request.inputs, strict=True))
        self.inputs = tuple(
            self._input(spec, given.get(index), 0 if source is None else lengths[source])
            for index, (spec, source) in enumerate(zip(specs.inputs, self.sources, strict=True))
        )

        every = [pb.ModelInferRequest.InferRequestedOutputTensor(name=spec.name) for spec in specs.outputs]
        self._order = positions_of(specs.outputs, request.outputs or every, "output")
        asked = dict(zip(self._order, request.outputs or every, strict=True))
        self.outputs = tuple(self._output(spec, asked.get(index)) for index, spec in enumerate(specs.outputs))
        self._datatypes = [datatype(specs.outputs[index]) for index in self._order]

        batched = served.model.options.max_batch > 1 and order and self.inputs[order[0]].shape
        self.rows = self.inputs[order[0]].shape[0] if batched else 1
        self._frame: tuple[bytes, bytes, list[tuple[int, bytes]]] = (b"", b"", [])

    def answer(self, layout: Layout) -> list[Bytes]:
        """The pieces of a serialised ModelInferResponse, valid for as long as the layout is lent."""
        reply, head, fields = self._frame
        if reply != layout.reply:
            _, head, fields = self._frame = self._make_frame(layout)
        pieces: list[Bytes] = [head]
        for index, prefix in fields:
            pieces += prefix, layout.outputs[index] or b""
        return pieces

    def _make_frame(self, layout: Layout) -> tuple[bytes, bytes, list[tuple[int, bytes]]]:
        if layout.insufficient:
            raise InvalidArgument(f"the shared memory is too small: {layout.result.error.message}")
        model = self.served.model
        response = pb.ModelInferResponse(model_name=model.name, model_version=str(self.served.version))
        for index, name in zip(self._order, self._datatypes, strict=True):
            shape = layout.result.outputs[index].shape
            response.outputs.add(name=model.signature.outputs[index].name, datatype=name, shape=shape)
        fields = [(index, field_head(_RAW_OUTPUT, len(layout.outputs[index] or b""))) for index in self._order]
        return layout.reply, response.SerializeToString(), fields

    def _input(self, spec: TensorSpec, tensor: Any, length: int) -> Argument:
        where = f"input {spec.name!r}"
        if tensor is None:
            if not spec.optional:
                raise InvalidArgument(f"{where} ({spec}) is missing")
            return Argument(spec.type, pool=OMITTED)
        if tensor.datatype != datatype(spec):
            raise InvalidArgument(f"{where} is {tensor.datatype!r}, but the model takes {datatype(spec)}")
        shape = tuple(tensor.shape)
        if min(shape, default=0) < 0 or not spec.admits(shape):
            raise InvalidArgument(f"{where} has shape {list(shape)}, but the model takes {spec}")
        return self._place(
            Argument(spec.type, shape, length), read_parameters(tensor.parameters, _OF_INPUT, where), where
        )

    def _output(self, spec: TensorSpec, tensor: Any) -> Argument:
        if tensor is None:
            return Argument(spec.type, pool=OMITTED)
        where = f"output {spec.name!r}"
        return self._place(Argument(spec.type), read_parameters(tensor.parameters, _OF_OUTPUT, where), where)

    def _place(self, staged: Argument, parameters: dict[str, Any], where: str) -> Argument:
        if not parameters.keys() & _PLACE.keys():
            return staged
        if REGION not in parameters or _SIZE not in parameters:
            raise InvalidArgument(f"{where} needs both {REGION} and {_SIZE} to lie in shared memory")
        region, offset, size = self._table.find(parameters[REGION]), parameters.get(_OFFSET, 0), parameters[_SIZE]
        if offset + size > region.size:
            raise InvalidArgument(
                f"{where} ends at byte {offset + size} of region {region.name!r}, which has {region.size} bytes"
            )
        self.regions.append(region)
        return staged._replace(length=size, pool=region.pool, offset=offset)
