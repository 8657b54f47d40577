"""One operation of a model. Layout, quantisation and fused activation are dealt with here, for every operation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from nnservice.errors import InvalidArgument, InvalidModel, ResourceExhausted
from nnservice.model import Activation, Lifetime, Model, Operand, OperandType
from nnservice.model.limits import MAX_RANK
from nnservice.numerics.elements import Array, Shape
from nnservice.ops.declare import ACTIVATION, DECLARATIONS, Runtime, invoke
from nnservice.ops.graph import Graph, held
from nnservice.ops.signature import Mismatch, Slot, check_omitted, check_rank, either, match
from nnservice.ops.value import Fault, Value

Values: TypeAlias = Mapping[int, Value | None]
"""By operand number. None is omitted."""

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def fits(operand: Operand, shape: Shape) -> bool:
    """Whether the operand's declared dimensions allow the shape."""
    dims = operand.dims
    if not dims:
        return operand.type.is_tensor or not shape
    return dims == shape or (len(dims) == len(shape) and all(d in (0, e) for d, e in zip(dims, shape, strict=True)))


class Call:
    """Making one checks the operation's signature."""

    def __init__(self, model: Model, subgraph: int, position: int, max_tensor_bytes: int) -> None:
        graph = model.subgraphs[subgraph]
        operation = graph.operations[position]
        self.where = f"{f'subgraph {subgraph}, ' if subgraph else ''}operation {position} ({operation.type})"
        self.declaration = DECLARATIONS[operation.type]
        self._limit = max_tensor_bytes
        with self.located(InvalidModel):
            self.inputs, self.outputs = match(self.declaration, operation, graph.operands)
            for slot in self.inputs:
                if slot.param.static and slot.operand.data is not None:
                    _setting(slot, slot.operand.value)
            if self.declaration.check:
                declared = [(slot, _declared(slot)) for slot in self.inputs + self.outputs]
                invoke(
                    self.declaration.check, _by_name(declared, dict.fromkeys(self.declaration.defaults), model=model)
                )

    @contextmanager
    def located(self, error: type[InvalidArgument]) -> Iterator[None]:
        """Turns a fault inside into an error that says where it is."""
        try:
            yield
        except Mismatch as mismatch:
            raise error(f"{self.where}{f', {mismatch.slot}' if mismatch.slot else ''}: {mismatch}") from None
        except Fault as fault:
            culprit = fault.culprit.index if isinstance(fault.culprit, Value) else fault.culprit
            slots = (slot for slot in self.inputs + self.outputs if culprit in (slot.number, slot.param.name))
            raise error(f"{self.where}, {next(slots, repr(culprit))}: {fault}") from None

    def shapes(self, values: Values) -> list[Shape | None]:
        """Each output's shape, or None where it depends on the data."""
        arguments, shapes = self._infer(values)
        return [self._outer(slot, shape, arguments) for slot, shape in zip(self.outputs, shapes, strict=True)]

    def lower(self, g: Graph, values: Values) -> dict[int, Value]:
        """Emit the operation, and return its outputs."""
        arguments, shapes = self._infer(values)
        outputs = [
            held(Value.of(s.operand, s.number, shape or ())) for s, shape in zip(self.outputs, shapes, strict=True)
        ]
        if not any(y.size for y in outputs):
            outputs = [y.holding(np.zeros(y.shape, y.element.dtype)) for y in outputs]
        elif self.declaration.pointwise:
            outputs = [self._emit_pointwise(g, arguments, outputs[0])]
        else:
            outputs = self._emit(g, arguments, outputs)
        return {
            slot.number: y.transposed(_TO_NHWC) if _is_nhwc(slot, arguments) else y
            for slot, y in zip(self.outputs, outputs, strict=True)
        }

    def _emit_pointwise(self, g: Graph, arguments: dict[str, Any], y: Value) -> Value:
        tensors = {slot.param.name: arguments[slot.param.name] for slot in self.inputs if not slot.param.static}
        largest = max(x.size for x in tensors.values())
        leader = next((x for x in tensors.values() if x.permutation and (x.rank, x.size) == (y.rank, largest)), None)
        if leader is None:
            return self._emit(g, arguments, [y])[0]
        if "axis" in arguments:
            arguments["axis"] = leader.named_axis(arguments["axis"])
        if "axes" in arguments:
            arguments["axes"] = sorted(map(leader.named_axis, arguments["axes"]))
        for name, x in tensors.items():
            arguments[name] = g.reshaped(x, (1,) * (y.rank - x.rank) + x.shape).transposed(leader.lying)
        return self._emit(g, arguments, [y.transposed(leader.lying)])[0].transposed(leader.permutation)

    def _emit(self, g: Graph, arguments: dict[str, Any], outputs: list[Value]) -> list[Value]:
        stored = self.declaration.stored
        for param in {slot.param.name: slot.param for slot in self.inputs}.values():
            if not (stored or param.stored or param.static) and (given := arguments[param.name]) is not None:
                arguments[param.name] = [g.real(x) for x in given] if param.many else g.real(given)
        named = _by_name(list(zip(self.outputs, outputs, strict=True)), arguments, g=g)
        activation = arguments["activation"] if any(s.param is ACTIVATION for s in self.inputs) else Activation.NONE
        results = []
        for slot, y, term in zip(self.outputs, outputs, _each(invoke(self.declaration.body, named)), strict=False):
            # Floats are clamped before they are narrowed and integers after, so that engines find their fused kernels.
            if stored or slot.param.stored:
                term = g.activate(term, activation, y)
            elif y.type.is_quantized:
                term = g.activate(g.store(term, y), activation, y)
            else:
                term = g.store(g.activate(term, activation), y)
            results.append(g.value(term, y, y.shape))
        return results

    def evaluate(self, values: Values, runtime: Runtime) -> dict[int, Array]:
        """Run the kernel, and return its outputs."""
        arguments, shapes = self._infer(values)
        outputs = [Value.of(s.operand, s.number, shape or ()) for s, shape in zip(self.outputs, shapes, strict=True)]
        named = _by_name(list(zip(self.outputs, outputs, strict=True)), arguments, runtime=runtime)
        results = {}
        with np.errstate(all="ignore"):
            if any(y.size for y in outputs):
                arrays = _each(invoke(self.declaration.body, named))
            else:
                arrays = [np.zeros(y.shape, y.element.dtype) for y in outputs]
            for slot, y, array in zip(self.outputs, outputs, arrays, strict=False):
                self._check_output(slot, array.shape, arguments)
                results[slot.number] = y.encode(array.transpose(_TO_NHWC) if _is_nhwc(slot, arguments) else array)
        return results

    def _infer(self, values: Values) -> tuple[dict[str, Any], list[Shape | None]]:
        """The arguments of the declaration's functions, and the shapes that its body produces."""
        declaration = self.declaration
        given = [(slot, _argument(slot, values[slot.number])) for slot in self.inputs]
        arguments = _by_name(given + [(slot, _declared(slot)) for slot in self.outputs], declaration.defaults)
        for slot, value in given:
            if _is_nhwc(slot, arguments):
                arguments[slot.param.name] = value.transposed(_TO_NCHW)
        for name, function in declaration.derive.items():
            arguments[name] = invoke(function, arguments)
        found = invoke(declaration.shape, arguments) if declaration.shape else arguments[given[0][0].param.name].shape
        shapes = found[: len(self.outputs)] if isinstance(found, list) else [found] * len(self.outputs)
        for slot, shape in zip(self.outputs, shapes, strict=True):
            if shape is not None:
                self._check_output(slot, shape, arguments)
        return arguments, shapes

    @staticmethod
    def _outer(slot: Slot, shape: Shape | None, arguments: Mapping[str, Any]) -> Shape | None:
        return tuple(shape[axis] for axis in _TO_NHWC) if shape and _is_nhwc(slot, arguments) else shape

    def _check_output(self, slot: Slot, shape: Shape, arguments: Mapping[str, Any]) -> None:
        shape = self._outer(slot, shape, arguments) or ()
        if not fits(slot.operand, shape):
            raise Mismatch(slot, f"is declared as {slot.operand}, but the operation gives shape {list(shape)}")
        if len(shape) > MAX_RANK:
            raise ResourceExhausted(f"{self.where}, {slot}: has rank {len(shape)}, but the limit is {MAX_RANK}")
        # An empty tensor's other extents count, since NumPy cannot describe one where their product overflows.
        size = math.prod(filter(None, shape)) * slot.operand.type.element.dtype.itemsize
        if size > self._limit:
            takes = f"shape {list(shape)} takes {size} bytes"
            raise ResourceExhausted(f"{self.where}, {slot}: {takes}, but the limit for a tensor is {self._limit}")


def _is_nhwc(slot: Slot, arguments: Mapping[str, Any]) -> bool:
    return slot.param.image and not arguments.get("nchw")


def _each(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _by_name(given: Sequence[tuple[Slot, Any]], others: Mapping[str, Any], **extra: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for slot, argument in given:
        if slot.param.many:
            named.setdefault(slot.param.name, []).append(argument)
        else:
            named[slot.param.name] = argument
    return {**others, **named, **extra}


def constant(operand: Operand, number: int) -> Value | None:
    """The value of an operand that the model itself gives, if it does."""
    if operand.type is OperandType.SUBGRAPH:
        return Value.of(operand, number, (), np.array(operand.subgraph))
    data = operand.value
    if data is not None and data.dtype == np.bool_:
        data = np.asarray(data.view(np.uint8) != 0)
    return None if data is None else Value.of(operand, number, operand.dims, data)


def _declared(slot: Slot) -> Value | None:
    if slot.operand.lifetime is Lifetime.NO_VALUE:
        return None
    return constant(slot.operand, slot.number) or Value.of(slot.operand, slot.number, slot.operand.dims)


def _argument(slot: Slot, value: Value | None) -> Any:
    if value is None:
        check_omitted(slot)
        return slot.param.default
    check_rank(slot, value.rank)
    return _setting(slot, value.data) if slot.param.static else value


def _setting(slot: Slot, data: Array | None) -> Any:
    """A static input as Python numbers."""
    assert data is not None
    param, setting = slot.param, data.tolist()
    if param.least is not None and data.size and not (lowest := data.min()) >= param.least:
        raise Mismatch(slot, f"{'holds' if data.ndim else 'is'} {lowest}, but must be at least {param.least}")
    if param.choices is not None and setting not in param.choices:
        choices = (f"{int(c)} ({c.name})" if hasattr(c, "name") else c for c in param.choices)
        raise Mismatch(slot, f"is {setting}, but must be {either(choices)}")
    return setting
