"""A model as bytes: the `Graph` message of protos/nnservice/v1/graph.proto, and a file of weights beside it."""

from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError

from nnservice import lfs
from nnservice.errors import InvalidModel, MissingFiles, ResourceExhausted, Unsupported
from nnservice.memory.sealed import MAIN, WEIGHTS
from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.limits import check_counts
from nnservice.model.subgraph import Location, Operand, Operation, Subgraph
from nnservice.numerics.elements import Bytes
from nnservice.v1.graph_pb2 import Graph

VERSION = 1

_SMALL = 128  # constants up to this size stay in the main file, as in Android
_ALIGNMENT = 64
_MAX_INLINE = (1 << 31) - (1 << 27)  # protobuf's 2 GiB, less room for the graph itself

_FIRST_TAGS = tuple(
    graph.SerializeToString()[:2] for graph in (Graph(version=1), Graph(subgraphs=[{}]), Graph(relaxed=True))
)


def is_nnapi(head: bytes) -> bool:
    """Whether a file that starts with these bytes (two are enough) is a serialised `Graph`."""
    return bytes(head[:2]) in _FIRST_TAGS


def to_files(subgraphs: Sequence[Subgraph], relaxed: bool) -> dict[str, list[Bytes]]:
    if any(operand.location for graph in subgraphs for operand in graph.operands):
        return {MAIN: [to_one_file(subgraphs, relaxed)]}  # the caller has the weights file, and we cannot add to it
    pieces: list[Bytes] = []
    size = 0

    def place(data: memoryview) -> Location | None:
        nonlocal size
        if data.nbytes <= _SMALL:
            return None
        gap = -size % _ALIGNMENT
        pieces.extend([bytes(gap), data] if gap else [data])
        size += gap + data.nbytes
        return Location(size - data.nbytes, data.nbytes)

    main = _serialize(subgraphs, relaxed, place)
    return {MAIN: [main], WEIGHTS: pieces} if pieces else {MAIN: [main]}


def parse(main: Bytes, weights: Bytes | None = None) -> tuple[tuple[Subgraph, ...], bool]:
    """The subgraphs, and whether the model is relaxed."""
    if lfs.is_pointer(bytes(main[:64])):
        raise InvalidModel(f"the model's file {lfs.POINTER}")
    graph = Graph()
    try:
        graph.ParseFromString(memoryview(main))  # type: ignore[arg-type]
    except (DecodeError, UnicodeDecodeError):
        raise InvalidModel("the NNAPI model is damaged: it does not parse as an nnservice.v1.Graph") from None
    if graph.version == 0:
        raise InvalidModel(f"the NNAPI model has no format version, which should be {VERSION}")
    if graph.version > VERSION:
        raise Unsupported(f"the NNAPI model has format version {graph.version}, but this release reads up to {VERSION}")
    check_counts(len(graph.subgraphs))
    check_counts(0, sum(len(s.operands) for s in graph.subgraphs), sum(len(s.operations) for s in graph.subgraphs))
    pool = None if weights is None else memoryview(weights)
    return tuple(_read_subgraph(sub, n, pool) for n, sub in enumerate(graph.subgraphs)), graph.relaxed


def _read_subgraph(message: Graph.Subgraph, number: int, weights: memoryview | None) -> Subgraph:
    operands = []
    for index, operand in enumerate(message.operands):
        data: Bytes | None = operand.data if operand.HasField("data") else None
        if operand.HasField("location"):
            data = _resolve(operand.location, weights, f"{f'subgraph {number}, ' if number else ''}operand {index}")
        scales = tuple(operand.channels.scales) if operand.HasField("channels") else None
        operands.append(
            Operand(
                OperandType(operand.type),
                tuple(operand.dims),
                Lifetime(operand.lifetime),
                operand.scale,
                operand.zero_point,
                scales,
                0 if scales is None else operand.channels.dim,
                data,
                subgraph=operand.subgraph,
                name=operand.name,
            )
        )
    operations = tuple(Operation(Op(op.type), tuple(op.inputs), tuple(op.outputs)) for op in message.operations)
    return Subgraph(tuple(operands), operations, tuple(message.inputs), tuple(message.outputs))


def _resolve(location: Graph.Location, weights: memoryview | None, at: str) -> memoryview:
    if weights is None:
        raise MissingFiles(f"{at}: lies in the file '{WEIGHTS}', which was not sent with the model", [WEIGHTS])
    end = location.offset + location.length
    if end > weights.nbytes:
        raise InvalidModel(f"{at}: lies at bytes {location.offset} to {end}, but the weights have {weights.nbytes}")
    return weights[location.offset : end]


def to_one_file(subgraphs: Sequence[Subgraph], relaxed: bool) -> bytes:
    constants = (operand.data for graph in subgraphs for operand in graph.operands if operand.data is not None)
    if (size := sum(memoryview(data).nbytes for data in constants)) > _MAX_INLINE:
        raise ResourceExhausted(f"the model has {size} bytes of constants, but one file holds at most {_MAX_INLINE}")
    return _serialize(subgraphs, relaxed, lambda data: None)


def _serialize(subgraphs: Sequence[Subgraph], relaxed: bool, place: Callable[[memoryview], Location | None]) -> bytes:
    """`place` says where a constant will lie in the weights, or None to have it inline."""
    graph = Graph(version=VERSION, relaxed=relaxed)
    for number, subgraph in enumerate(subgraphs):
        at = "inputs and outputs"
        try:
            message = graph.subgraphs.add(inputs=subgraph.inputs, outputs=subgraph.outputs)
            for index, operand in enumerate(subgraph.operands):
                at = f"operand {index}"
                _write_operand(message, operand, place)
            for index, operation in enumerate(subgraph.operations):
                at = f"operation {index}"
                message.operations.add(type=int(operation.type), inputs=operation.inputs, outputs=operation.outputs)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidModel(f"subgraph {number}, {at}: a field does not fit the format: {error}") from None
    return graph.SerializeToString()


def _write_operand(into: Graph.Subgraph, operand: Operand, place: Callable[[memoryview], Location | None]) -> None:
    message = into.operands.add(
        type=int(operand.type),
        dims=operand.dims,
        lifetime=int(operand.lifetime),
        scale=operand.scale,
        zero_point=operand.zero_point,
        subgraph=operand.subgraph,
        name=operand.name,
    )
    if operand.channel_scales is not None:
        message.channels.CopyFrom(Graph.ChannelScales(dim=operand.channel_dim, scales=operand.channel_scales))
    location = operand.location if operand.data is None else place(memoryview(operand.data))
    if location is not None:
        message.location.CopyFrom(Graph.Location(offset=location[0], length=location[1]))
    elif operand.data is not None:
        message.data = bytes(operand.data)
