"""Writing NNAPI graphs by hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnservice.errors import InvalidModel
from nnservice.model import defaults
from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.graph import Model
from nnservice.model.subgraph import Operand, Operation, Subgraph
from nnservice.numerics import elements
from nnservice.numerics.elements import Array

TypeLike: TypeAlias = OperandType | DTypeLike
Dims: TypeAlias = Sequence[int | None] | None

_TENSOR_TYPES = {
    "float32": OperandType.TENSOR_FLOAT32,
    "float64": OperandType.TENSOR_FLOAT32,
    "float16": OperandType.TENSOR_FLOAT16,
    "int32": OperandType.TENSOR_INT32,
    "int64": OperandType.TENSOR_INT32,
    "bool": OperandType.TENSOR_BOOL8,
    "uint8": OperandType.TENSOR_QUANT8_ASYMM,
    "int8": OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    "uint16": OperandType.TENSOR_QUANT16_ASYMM,
    "int16": OperandType.TENSOR_QUANT16_SYMM,
}
_SCALAR_TYPES = {
    "float32": OperandType.FLOAT32,
    "float64": OperandType.FLOAT32,
    "float16": OperandType.FLOAT16,
    "int32": OperandType.INT32,
    "int64": OperandType.INT32,
    "uint32": OperandType.UINT32,
    "bool": OperandType.BOOL,
}


def describe(
    shape: Dims = None,
    dtype: TypeLike = np.float32,
    scale: float | Sequence[float] | Array = 0.0,
    zero_point: int = 0,
    channel_dim: int = 0,
) -> Operand:
    """An operand's type. None is an unknown extent or rank, `()` a scalar, and a list of scales is per channel."""
    if not isinstance(dtype, OperandType):
        types = _SCALAR_TYPES if shape is not None and len(shape) == 0 else _TENSOR_TYPES
        if (name := np.dtype(dtype).name) not in types:
            raise InvalidModel(f"NNAPI has no {name} operand of shape {shape}; it has {', '.join(types)}")
        dtype = types[name]
    dims = tuple(int(extent or 0) for extent in shape or ())
    scales = np.asarray(scale, np.float32)
    if scales.ndim == 0:
        return Operand(dtype, dims, scale=float(scales), zero_point=int(zero_point))
    if dtype is OperandType.TENSOR_QUANT8_ASYMM_SIGNED:
        dtype = OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    return Operand(dtype, dims, zero_point=zero_point, channel_scales=tuple(scales.tolist()), channel_dim=channel_dim)


@dataclass(frozen=True)
class Handle:
    """An operand of a graph under construction."""

    builder: "Builder"
    index: int


class Builder:
    """Collects operands and operations in order. The daemon validates the result when it is prepared.

    >>> b = Builder()
    >>> x = b.input("x", (None, 3))
    >>> model = b.build(y=b.op(Op.ADD, x, [1.0, 2.0, 3.0], Activation.RELU))
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._operations: list[Operation] = []
        self._referenced: list[Subgraph] = []

    def input(self, name: str, shape: Dims, dtype: TypeLike = np.float32, **quantization: Any) -> Handle:
        """The graph's next input. The arguments after its name are those of `describe`."""
        return self.add(replace(describe(shape, dtype, **quantization), lifetime=Lifetime.SUBGRAPH_INPUT, name=name))

    def constant(self, values: ArrayLike, dtype: TypeLike | None = None, **quantization: Any) -> Handle:
        """A copy of the values. Those of a quantised tensor are the stored integers."""
        given = np.asarray(values)
        if given.size == 0 or given.dtype.kind not in "biuf":
            raise InvalidModel(f"a constant needs at least one number, but got {given.dtype}{list(given.shape)}")
        operand = describe(given.shape, given.dtype if dtype is None else dtype, **quantization)
        with np.errstate(all="ignore"):
            stored = given.astype(operand.type.element.dtype)
        lost = np.isfinite(given) & ~np.isfinite(stored) if stored.dtype.kind == "f" else stored != given
        if lost.any():
            raise InvalidModel(f"the constant {given[lost][0]} does not fit {operand.type}")
        return self.add(replace(operand, lifetime=Lifetime.CONSTANT_COPY, data=elements.encode(stored).tobytes()))

    def add(self, operand: Operand) -> Handle:
        """Any operand, spelled out; for example a constant with a `location` in a pool of weights."""
        self._operands.append(operand)
        return Handle(self, len(self._operands) - 1)

    def op(
        self,
        op: Op,
        *inputs: Handle | Model | ArrayLike | None,
        out: Operand | Sequence[Operand] | None = None,
        scale: float | None = None,
        zero_point: int | None = None,
    ) -> Any:
        """Append an operation, and return the handle of its output, or a tuple if it has several.

        Inputs are in the specification's order. A number, list or array becomes a constant, a model a subgraph, and
        None an omitted operand. Outputs have an unknown shape and the type that the operation usually gives, unless
        `out` describes them; `scale` and `zero_point` change only the first one's quantisation.
        """
        indexes = self._inputs(op, inputs)
        operands = [self._operands[index] for index in indexes]
        if out is None:
            outputs = defaults.outputs(op, operands, [given for given in inputs if isinstance(given, Model)])
        else:
            outputs = [out] if isinstance(out, Operand) else list(out)
        if scale is not None:
            outputs[0] = replace(outputs[0], scale=float(np.float32(scale)))
        if zero_point is not None:
            outputs[0] = replace(outputs[0], zero_point=zero_point)
        handles = tuple(map(self.add, outputs))
        self._operations.append(Operation(op, indexes, tuple(handle.index for handle in handles)))
        return handles[0] if len(handles) == 1 else handles

    def build(self, *outputs: Handle, relaxed: bool = False, **named: Handle) -> Model:
        """The model with these outputs, in order. The builder is unchanged, and may build others."""
        operands = list(self._operands)
        listed = [*(("", handle) for handle in outputs), *named.items()]
        for position, (name, handle) in enumerate(listed):
            operand = operands[self._index(handle)]
            if operand.lifetime is not Lifetime.TEMPORARY_VARIABLE:
                raise InvalidModel(
                    f"output {position} is already a {operand.lifetime}, but must be an operation's result, listed once"
                )
            operands[handle.index] = replace(operand, lifetime=Lifetime.SUBGRAPH_OUTPUT, name=name)
        inputs = tuple(index for index, operand in enumerate(operands) if operand.lifetime is Lifetime.SUBGRAPH_INPUT)
        main = Subgraph(tuple(operands), tuple(self._operations), inputs, tuple(handle.index for _, handle in listed))
        return Model((main, *self._referenced), relaxed)

    def _index(self, handle: Handle) -> int:
        if not isinstance(handle, Handle) or handle.builder is not self:
            raise InvalidModel(f"expected one operand of this builder, but got {handle!r}")
        return handle.index

    def _inputs(self, op: Op, inputs: Sequence[Any]) -> tuple[int, ...]:
        known = [self._operands[self._index(given)] for given in inputs if isinstance(given, Handle)]
        half = any(operand.type is OperandType.TENSOR_FLOAT16 for operand in known)
        floats = np.float16 if half else np.float32
        indexes: list[int] = []
        for position, given in enumerate(inputs):
            if given is None:
                given = self.add(defaults.omitted(op, position, describe(None, floats)))
            elif isinstance(given, Model):
                given = self._refer(given)
            elif not isinstance(given, Handle):
                values = np.asarray(given)
                scale = defaults.constant_scale(op, position, [self._operands[index] for index in indexes])
                given = self.constant(values, floats if values.dtype == np.float64 else None, scale=scale)
            indexes.append(given.index)
        return tuple(indexes)

    def _refer(self, model: Model) -> Handle:
        """Take in a model's subgraphs, renumbered."""
        first = len(self._referenced) + 1
        for graph in model.subgraphs:
            moved = (replace(o, subgraph=o.subgraph + first) if o.subgraph else o for o in graph.operands)
            self._referenced.append(replace(graph, operands=tuple(moved)))
        return self.add(Operand(OperandType.SUBGRAPH, lifetime=Lifetime.SUBGRAPH, subgraph=first))
