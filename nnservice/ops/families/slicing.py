"""Operations that take part of a tensor, or pad it."""

from collections.abc import Sequence

import numpy as np

from nnservice.model import Op, OperandType
from nnservice.numerics.elements import Array, Shape
from nnservice.ops.declare import FLOAT, INT, QUANT8, T, float_scalar, kernel, many, numbers, operation, scalar, tensor
from nnservice.ops.families.shaping import X4, X, Y, movement, require_one_each
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, resolve_axis

_ALL = FLOAT | QUANT8 | INT
PADDINGS = numbers("paddings", 2, least=0)


def _cut(g: Graph, x: Value, ranges: dict[int, range]) -> Value:
    narrowed = {axis: taken for axis, taken in ranges.items() if taken != range(x.shape[axis])}
    shape = tuple(len(ranges.get(axis, range(extent))) for axis, extent in enumerate(x.shape))
    return g.value(g.slice(x, narrowed), x, shape)


def slice_ranges(x: Value, begin: list[int], size: list[int]) -> list[range]:
    require_one_each(x, "begin", begin)
    require_one_each(x, "size", size)
    ranges = []
    for axis, (start, count, extent) in enumerate(zip(begin, size, x.shape, strict=True)):
        require(start <= extent, "begin", f"is {start} for axis {axis}, but must be at most the extent, {extent}")
        left = extent - start
        require(count <= left, "size", f"is {count} for axis {axis}, but must be at most the {left} that are left")
        ranges.append(range(start, extent if count == -1 else start + count))
    return ranges


@operation(
    Op.SLICE,
    **movement(
        _ALL,
        X,
        numbers("begin", least=0),
        numbers("size", least=-1),
        derive={"ranges": slice_ranges},
        shape=lambda ranges: tuple(map(len, ranges)),
    ),
)
def slice_(g: Graph, x: Value, ranges: list[range]) -> Term:
    return _cut(g, x, dict(enumerate(ranges)))


def strided_ranges(
    x: Value, begin: list[int], end: list[int], strides: list[int], begin_mask: int, end_mask: int, shrink_mask: int
) -> list[range]:
    for name, items in ("begin", begin), ("end", end), ("strides", strides):
        require_one_each(x, name, items)
    ranges = []
    for axis, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        require(step, "strides", f"is 0 for axis {axis}, but must not be")
        shrinks = shrink_mask >> axis & 1
        open_end = end_mask >> axis & 1 or (shrinks and (start, stop) == (-1, 0))
        taken = range(x.shape[axis])[None if begin_mask >> axis & 1 else start : None if open_end else stop : step]
        found = f"drops axis {axis}, whose slice has {len(taken)} elements but must have 1"
        require(not shrinks or len(taken) == 1, "shrink_mask", found)
        require(not shrinks or step > 0, "strides", f"is {step} for axis {axis}, but must be positive to drop it")
        ranges.append(taken)
    return ranges


def strided_shape(ranges: list[range], shrink_mask: int) -> Shape:
    return tuple(len(taken) for axis, taken in enumerate(ranges) if not shrink_mask >> axis & 1) or (1,)


@operation(
    Op.STRIDED_SLICE,
    **movement(
        FLOAT | QUANT8,
        X4,
        *map(numbers, ("begin", "end", "strides")),
        *map(scalar, ("begin_mask", "end_mask", "shrink_mask")),
        derive={"ranges": strided_ranges},
        shape=strided_shape,
    ),
)
def strided_slice(g: Graph, x: Value, ranges: list[range], y: Value) -> Term:
    return g.reshape(slice_(g, x, ranges), y.shape)


def split_shape(x: Value, axis: int, count: int, y: list[Value]) -> Shape:
    require(count == len(y), "count", f"is {count}, but the operation has {len(y)} outputs")
    require(x.shape[axis] % count == 0, "count", f"is {count}, but must divide the extent, {x.shape[axis]}")
    return *x.shape[:axis], x.shape[axis] // count, *x.shape[axis + 1 :]


_ALONG_AXIS = {"axis": lambda x, axis: resolve_axis(axis, x.rank)}


@operation(
    Op.SPLIT,
    **movement(
        _ALL, X, scalar("axis"), scalar("count", least=1), outputs=[many(Y)], derive=_ALONG_AXIS, shape=split_shape
    ),
)
def split(g: Graph, x: Value, axis: int, count: int) -> list[Term]:
    size = x.shape[axis] // count
    return [g.slice(x, {axis: range(n * size, (n + 1) * size)}) for n in range(count)]


def reverse_shape(x: Value, axis: list[int]) -> Shape:
    require(len(axis) == 1, "axis", f"has {len(axis)} entries, but must have 1")
    require(axis[0] < x.rank, "axis", f"is {axis[0]}, but must be below the rank, {x.rank}")
    return x.shape


@operation(Op.REVERSE, **movement(_ALL, tensor("x", rank=(1, 8)), numbers("axis", least=0), shape=reverse_shape))
def reverse(g: Graph, x: Value, axis: list[int]) -> Term:
    return g.slice(x, {axis[0]: range(x.shape[axis[0]])[::-1]})


def gather_shape(x: Value, axis: int, indices: Value) -> Shape:
    extent = x.shape[axis]
    require(extent or not indices.size, x, f"is empty along axis {axis}, but must have something to gather")
    if indices.data is not None and indices.size:
        for index in indices.data.min(), indices.data.max():
            require(0 <= index < extent, indices, f"holds {index}, but must hold indices in [0, {extent})")
    return *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]


@kernel(
    Op.GATHER,
    types=_ALL,
    inputs=[X, scalar("axis"), tensor("indices", INT)],
    outputs=[Y],
    derive=_ALONG_AXIS,
    shape=gather_shape,
)
def gather(x: Value, axis: int, indices: Value) -> Array:
    """A kernel, because ONNX accepts negative indices and OpenVINO any at all."""
    return x.array.take(indices.array, axis, mode="clip")  # a client may have rewritten them since they were checked


def require_pairs(paddings: list[list[int]], count: int) -> None:
    shape = [len(paddings), len(paddings[0]) if paddings else 0]
    require(shape == [count, 2], "paddings", f"has shape {shape}, but must have {[count, 2]}")


def padded_shape(x: Value, paddings: list[list[int]]) -> Shape:
    require_pairs(paddings, x.rank)
    return tuple(extent + sum(amounts) for extent, amounts in zip(x.shape, paddings, strict=True))


def pad_with(g: Graph, x: Value, paddings: list[list[int]], stored: float) -> Value:
    shape, value = padded_shape(x, paddings), np.array(stored, x.element.dtype)
    if shape == x.shape:
        return x
    if not x.size:
        return x.holding(np.full(shape, value))
    if x.data is not None:
        return x.holding(np.pad(x.data, paddings, constant_values=value))
    as_named = [paddings[axis] for axis in x.lying]
    name = g.op("Pad", x.name, [amounts[side] for side in (0, 1) for amounts in as_named], value)
    if stored == x.zero_point:
        g.zero_padded[name] = x.transposed(x.lying), as_named
    return x.renamed(name, dict(enumerate(shape)))


@operation(Op.PAD, **movement(FLOAT | QUANT8, X4, PADDINGS, shape=padded_shape))
def pad(g: Graph, x: Value, paddings: list[list[int]]) -> Term:
    return pad_with(g, x, paddings, x.zero_point)


def pad_type(kind: OperandType) -> OperandType:
    return T.INT32 if kind in QUANT8 else float_scalar(kind)


def pad_v2_shape(x: Value, paddings: list[list[int]], value: float) -> Shape:
    if x.type.is_quantized:
        limits = np.iinfo(x.type.element.dtype)
        require(limits.min <= value <= limits.max, "value", f"is {value}, but must be {limits.min} to {limits.max}")
    return padded_shape(x, paddings)


@operation(Op.PAD_V2, **movement(FLOAT | QUANT8, X4, PADDINGS, scalar("value", pad_type), shape=pad_v2_shape))
def pad_v2(g: Graph, x: Value, paddings: list[list[int]], value: float) -> Term:
    return pad_with(g, x, paddings, value + 128 if x.type is T.TENSOR_QUANT8_ASYMM_SIGNED else value)


def mirror_shape(x: Value, paddings: list[list[int]], symmetric: int) -> Shape:
    shape = padded_shape(x, paddings)
    for axis, (extent, amounts) in enumerate(zip(x.shape, paddings, strict=True)):
        most = max(extent - 1 + symmetric, 0)
        require(max(amounts) <= most, "paddings", f"holds {max(amounts)} for axis {axis}, but must hold at most {most}")
    return shape


@operation(Op.MIRROR_PAD, **movement(_ALL, X, PADDINGS, scalar("symmetric", choices=(0, 1)), shape=mirror_shape))
def mirror_pad(g: Graph, x: Value, paddings: Sequence[Sequence[int]], symmetric: int) -> Term:
    for axis, (extent, (before, after)) in enumerate(zip(x.shape, paddings, strict=True)):
        first, last = 1 - symmetric, extent - 2 + symmetric
        pieces = range(first + before - 1, first - 1, -1), range(extent), range(last, last - after, -1)
        x = g.concatenate([_cut(g, x, {axis: piece}) for piece in pieces if piece], axis)
    return x
