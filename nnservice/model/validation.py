"""The rules that hold for every graph, whatever its operations. `nnservice.ops` checks each operation's own."""

import graphlib
import math
from collections.abc import Iterator

from nnservice.errors import InvalidModel, ResourceExhausted
from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.graph import Model
from nnservice.model.limits import MAX_NESTING, MAX_OPERATIONS, MAX_RANK, check_counts
from nnservice.model.subgraph import Operand, Subgraph

_ZERO_POINTS = {
    OperandType.TENSOR_QUANT8_ASYMM: (0, 255),
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: (-128, 127),
    OperandType.TENSOR_QUANT16_ASYMM: (0, 65535),
}
_COMPUTED = (Lifetime.TEMPORARY_VARIABLE, Lifetime.SUBGRAPH_OUTPUT)


def validate(model: Model, max_tensor_bytes: int = 1 << 33) -> None:
    """Raise `InvalidModel` for a broken rule, or `ResourceExhausted` for a limit passed. Takes linear time."""
    graphs = model.subgraphs
    if not graphs:
        raise InvalidModel("the model has no main graph")
    check_counts(len(graphs), sum(len(g.operands) for g in graphs), sum(len(g.operations) for g in graphs))
    for number, graph in enumerate(graphs):
        prefix = f"subgraph {number}, " if number else ""
        for index, operand in enumerate(graph.operands):
            try:
                _check_operand(operand, len(graphs), max_tensor_bytes)
            except (InvalidModel, ResourceExhausted) as error:
                raise type(error)(f"{prefix}{_locate(graph, index)}: {error}") from None
        for fault in _wiring_faults(graph):
            raise InvalidModel(prefix + fault)
    _check_names(model.main)
    _check_nesting(model)


def _locate(graph: Subgraph, index: int) -> str:
    """Name an operand by the first operation that uses it, which is how a model's author knows it."""
    name = graph.operands[index].name
    operand = f"operand {index} {name[:100]!r}" if name else f"operand {index}"
    for number, operation in enumerate(graph.operations):
        for side, indexes in (("input", operation.inputs), ("output", operation.outputs)):
            if index in indexes:
                return f"operation {number} ({operation.type}), {side} {indexes.index(index)} ({operand})"
    return operand


def _check_operand(operand: Operand, subgraphs: int, max_tensor_bytes: int) -> None:
    kind, lifetime = operand.type, operand.lifetime
    if not kind.known:
        raise InvalidModel(f"has type {kind}, but operand types go from 0 to {max(OperandType):d}")
    if not lifetime.known:
        raise InvalidModel(f"has lifetime {lifetime}, but lifetimes go from 0 to {max(Lifetime):d}")
    if (kind is OperandType.SUBGRAPH) != (lifetime is Lifetime.SUBGRAPH):
        raise InvalidModel(f"has type {kind} and lifetime {lifetime}, but both or neither must be SUBGRAPH")
    if kind is OperandType.SUBGRAPH and not 0 < operand.subgraph < subgraphs:
        raise InvalidModel(
            f"refers to subgraph {operand.subgraph}, but the model has {subgraphs - 1} to refer to, numbered from 1"
        )
    if kind is not OperandType.SUBGRAPH and operand.subgraph:
        raise InvalidModel(f"refers to subgraph {operand.subgraph}, but has type {kind}, not SUBGRAPH")
    size = _least_size(operand)
    _check_quantization(operand)
    _check_value(operand, size)
    if size > max_tensor_bytes:
        raise ResourceExhausted(f"{operand} takes {size} bytes, but the limit for a tensor is {max_tensor_bytes}")


def _least_size(operand: Operand) -> int:
    """In bytes, counting each unknown extent as 1."""
    dims = operand.dims
    if dims and not operand.type.is_tensor:
        raise InvalidModel(f"has rank {len(dims)}, but {operand.type} is a scalar and has no dimensions")
    if len(dims) > MAX_RANK:
        raise ResourceExhausted(f"has rank {len(dims)}, but the limit is {MAX_RANK}")
    if dims and min(dims) < 0:
        raise InvalidModel(f"has dimensions {list(dims)}, but an extent is positive, or 0 if unknown")
    size = operand.type.element.nbytes([extent or 1 for extent in dims])
    if size >= 1 << 63:
        raise InvalidModel(f"has dimensions {list(dims)}, whose size in bytes overflows 64 bits")
    return size


def _check_quantization(operand: Operand) -> None:
    kind, scale, scales = operand.type, operand.scale, operand.channel_scales
    per_channel = kind is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    if kind.is_quantized and not per_channel:
        if not 0 < scale < math.inf:
            raise InvalidModel(f"has scale {scale}, but {kind} needs a finite scale above 0")
    elif kind is OperandType.TENSOR_INT32:  # a quantised operation's bias has a scale
        if not 0 <= scale < math.inf:
            raise InvalidModel(f"has scale {scale}, but {kind} needs a finite scale of 0 or more")
    elif scale != 0:
        raise InvalidModel(f"has scale {scale}, but the scale of {kind} must be 0")
    low, high = _ZERO_POINTS.get(kind, (0, 0))
    if not low <= operand.zero_point <= high:
        allowed = f"from {low} to {high}" if high else "0"
        raise InvalidModel(f"has zero point {operand.zero_point}, but the zero point of {kind} must be {allowed}")
    if per_channel != (scales is not None):
        raise InvalidModel(
            f"has no channel scales, but {kind} needs them"
            if per_channel
            else f"has channel scales, but {kind} takes none"
        )
    if scales is None:
        return
    axis, rank = operand.channel_dim, len(operand.dims)
    if not 0 <= axis < rank:
        raise InvalidModel(f"has channel dimension {axis}, but it must be below the rank, {rank}")
    if not 0 < len(scales) == operand.dims[axis]:
        extent = operand.dims[axis] or "unknown"
        raise InvalidModel(f"has {len(scales)} channel scales, but the extent of dimension {axis} is {extent}")
    for channel, scale in enumerate(scales):
        if not 0 < scale < math.inf:
            raise InvalidModel(f"has scale {scale} for channel {channel}, but each must be finite and above 0")


def _check_value(operand: Operand, size: int) -> None:
    length = memoryview(operand.data).nbytes if operand.data is not None else operand.location and operand.location[1]
    if not operand.lifetime.is_constant:
        if length is not None:
            raise InvalidModel(f"has a value, but its lifetime is {operand.lifetime} and only a constant has one")
    elif operand.fixed_shape is None:
        raise InvalidModel(f"is a constant {operand}, but all of a constant's dimensions must be known")
    elif length != size:
        raise InvalidModel(f"is a constant of {length or 0} bytes, but {operand} takes {size}")


def _wiring_faults(graph: Subgraph) -> Iterator[str]:
    """Only the first fault may be asked for: each check relies on those before it."""
    operands = graph.operands
    for what, items in (("operations", graph.operations), ("outputs", graph.outputs)):
        if not items:
            yield f"the graph has no {what}, but needs at least one"
    yield from _boundary_faults(graph, "input", graph.inputs, Lifetime.SUBGRAPH_INPUT)
    yield from _boundary_faults(graph, "output", graph.outputs, Lifetime.SUBGRAPH_OUTPUT)
    unwritten = {index for index, operand in enumerate(operands) if operand.lifetime in _COMPUTED}
    writers: dict[int, int] = {}
    for number, operation in enumerate(graph.operations):
        at = f"operation {number} ({operation.type})"
        if not operation.type.known:
            yield f"operation {number}: has type {operation.type}, but operation types go from 0 to {max(Op):d}"
        for side, indexes in (("input", operation.inputs), ("output", operation.outputs)):
            for position, index in enumerate(indexes):
                if not 0 <= index < len(operands):
                    yield f"{at}, {side} {position}: is operand {index}, but the graph has {len(operands)} operands"
        for position, index in enumerate(operation.inputs):
            if index in unwritten:
                yield (
                    f"{at}, input {position} (operand {index}): is read before it is written, "
                    "but operations must be in execution order, without cycles"
                )
        for position, index in enumerate(operation.outputs):
            if index in writers:
                yield f"{at}, output {position} (operand {index}): is already written by operation {writers[index]}"
            if index not in unwritten:
                yield (
                    f"{at}, output {position} (operand {index}): has lifetime {operands[index].lifetime}, "
                    "but an operation writes only a TEMPORARY_VARIABLE or a SUBGRAPH_OUTPUT"
                )
            unwritten.remove(index)
            writers[index] = number
    for index in sorted(unwritten):
        yield f"operand {index}: has lifetime {operands[index].lifetime}, but no operation writes it"


def _boundary_faults(graph: Subgraph, side: str, indexes: tuple[int, ...], lifetime: Lifetime) -> Iterator[str]:
    positions: dict[int, int] = {}
    for position, index in enumerate(indexes):
        at = f"graph {side} {position}"
        if not 0 <= index < len(graph.operands):
            yield f"{at}: is operand {index}, but the graph has {len(graph.operands)} operands"
        if graph.operands[index].lifetime is not lifetime:
            yield f"{at} (operand {index}): has lifetime {graph.operands[index].lifetime}, but must have {lifetime}"
        if positions.setdefault(index, position) != position:
            yield f"{at} (operand {index}): is already {side} {positions[index]}"
    for index, operand in enumerate(graph.operands):
        if operand.lifetime is lifetime and index not in positions:
            yield f"{_locate(graph, index)}: has lifetime {lifetime}, but is not among the graph's {side}s"


def _check_names(main: Subgraph) -> None:
    owners: dict[str, int] = {}
    for name, index in zip(main.input_names + main.output_names, main.inputs + main.outputs, strict=True):
        if owners.setdefault(name, index) != index:
            raise InvalidModel(
                f"operands {owners[name]} and {index} are both named {name[:100]!r}, "
                "but each input and output needs a name of its own"
            )


def _check_nesting(model: Model) -> None:
    graphs = model.subgraphs
    refers = {n: {operand.subgraph for operand in graph.operands} - {0} for n, graph in enumerate(graphs)}
    try:
        order = list(graphlib.TopologicalSorter(refers).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(str, reversed(error.args[1][-20:])))
        raise InvalidModel(f"subgraphs refer to each other in a cycle ({cycle}), but none may reach itself") from None
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}
    for number in order:
        graph = graphs[number]
        depths[number] = max((depths[inner] + 1 for inner in refers[number]), default=0)
        if depths[number] > MAX_NESTING:
            raise ResourceExhausted(f"subgraphs nest more than {MAX_NESTING} deep, which is the limit")
        # Each use of a subgraph is lowered anew, so a few nested ones could stand for billions of operations.
        used = (graph.operands[index].subgraph for operation in graph.operations for index in operation.inputs)
        sizes[number] = len(graph.operations) + sum(sizes[inner] for inner in used if inner)
    if sizes[0] > MAX_OPERATIONS:
        raise ResourceExhausted(
            f"the model has {sizes[0]} operations, counting a subgraph at each use, but the limit is {MAX_OPERATIONS}"
        )
