"""A subgraph, checked and cut into stages: runs of lowerings that become one ONNX model, and kernels between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.model import Lifetime, Model, Subgraph
from nnservice.numerics.elements import Array, ElementType
from nnservice.ops.call import Call, Values, constant
from nnservice.ops.graph import Graph, flip
from nnservice.ops.value import Value

# Engines optimise a graph in more than linear time, so a very long one is given to them in pieces.
MAX_SEGMENT = 1000


@dataclass(frozen=True)
class Lowered:
    """A stage for one set of shapes. Operands are given by number."""

    model: onnx.ModelProto | None
    inputs: list[int | Array]
    outputs: list[int]
    constants: dict[int, Array]
    """The outputs that need no computing."""


@dataclass(eq=False)
class Stage:
    calls: list[Call] = field(default_factory=list)
    inputs: dict[int, None] = field(default_factory=dict)
    """What it reads from the request and from earlier stages, in order."""
    static: set[int] = field(default_factory=set)
    """Those inputs whose values must be known before it is lowered."""
    outputs: list[int] = field(default_factory=list)
    """What it writes that is needed after it."""
    spent: list[int] = field(default_factory=list)
    """Its inputs that nothing needs after it."""
    folds: bool = False
    """Whether it is one operation that is computed by lowering it, on each request, with its inputs as constants."""
    foreseen: bool = True
    """Whether the model alone decides how it is lowered."""

    @property
    def is_kernel(self) -> bool:
        return self.calls[0].declaration.is_kernel

    def lower(self, constants: Values, inputs: Values, error: type[InvalidArgument]) -> Lowered:
        g = Graph()
        values = dict[int, Value | None]()
        for call in self.calls:
            for slot in call.inputs:
                if slot.number not in values:
                    value = (inputs if slot.number in inputs else constants)[slot.number]
                    values[slot.number] = value and g.load(value)
            with call.located(error):
                values.update(call.lower(g, values))
        outputs = [value for number in self.outputs if (value := values[number])]
        computed = [value for value in outputs if value.data is None]
        folded = {value.index: _stored(value) for value in outputs if value.data is not None}
        model, fed = g.finish(computed) if computed else (None, [])
        return Lowered(model, fed, [value.index for value in computed], folded)


def _stored(value: Value) -> Array:
    return np.asarray(flip(value.array) if value.type.element is ElementType.INT8 else value.array, order="C")


class Program:
    """Making one validates every operation, as far as the model's shapes are known."""

    def __init__(self, model: Model, index: int, max_tensor_bytes: int) -> None:
        self.graph = graph = model.subgraphs[index]
        self.constants: dict[int, Value | None] = {}
        self.shaped: dict[int, Value] = {}
        """The other operands whose shapes are known before a request comes."""
        for number, operand in enumerate(graph.operands):
            if (value := constant(operand, number)) or operand.lifetime is Lifetime.NO_VALUE:
                self.constants[number] = value
            elif operand.fixed_shape is not None:
                self.shaped[number] = Value.of(operand, number, operand.dims)
        calls = [Call(model, index, position, max_tensor_bytes) for position in range(len(graph.operations))]
        self.stages = self._cut(calls, [self._foresee(call, index) for call in calls])
        _mark_outputs(self.stages, graph)

    def _foresee(self, call: Call, index: int) -> bool:
        """Check the call's shapes and note its outputs', unless they wait for something in the request."""
        values = {}
        for slot in call.inputs:
            omissible = slot.param.optional and not index and slot.operand.lifetime is Lifetime.SUBGRAPH_INPUT
            if slot.number in self.constants:
                values[slot.number] = self.constants[slot.number]
            elif slot.number in self.shaped and not (slot.param.static or omissible):
                values[slot.number] = self.shaped[slot.number]
            else:
                return False
        with call.located(InvalidModel):
            for slot, shape in zip(call.outputs, call.shapes(values), strict=True):
                if shape is not None:
                    self.shaped[slot.number] = Value.of(slot.operand, slot.number, shape)
        return True

    def _cut(self, calls: Sequence[Call], foreseen: Sequence[bool]) -> list[Stage]:
        stages, written = list[Stage](), set[int]()
        for call, is_foreseen in zip(calls, foreseen, strict=True):
            variable = [slot for slot in call.inputs if slot.number not in self.constants]
            static = {slot.number for slot in variable if slot.param.static}
            folds = call.declaration.folds and bool(static)
            closed = not stages or stages[-1].is_kernel or stages[-1].folds or len(stages[-1].calls) == MAX_SEGMENT
            if closed or call.declaration.is_kernel or folds or static & written:
                stages.append(Stage(folds=folds))
                written = set()
            stage = stages[-1]
            stage.calls.append(call)
            stage.inputs.update((slot.number, None) for slot in variable if slot.number not in written)
            stage.static |= static
            stage.foreseen &= is_foreseen
            written.update(slot.number for slot in call.outputs)
        return stages


def _mark_outputs(stages: Sequence[Stage], graph: Subgraph) -> None:
    positions = {number: position for position, number in enumerate(graph.outputs)}
    needed = set(graph.outputs)
    for stage in reversed(stages):
        written = [slot.number for call in stage.calls for slot in call.outputs if slot.number in needed]
        stage.outputs = sorted(written, key=lambda number: positions.get(number, len(positions)))
        stage.spent = [number for number in stage.inputs if number not in needed]
        needed.update(stage.inputs)
