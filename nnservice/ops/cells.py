"""What the recurrent operations share: an LSTM cell's operands, activations, and running a cell along a sequence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nnservice.model import Activation
from nnservice.numerics.elements import Shape
from nnservice.ops.declare import Param, TypeRule, same, tensor
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, require_shape

GATES = ("input", "forget", "cell", "output")
_PEEPING = ("input", "forget", "output")

Step: TypeAlias = Callable[..., Sequence[Term]]


def per_gate(pattern: str, rank: int, type: TypeRule = same, optional: bool | None = None, **rest: Any) -> list[Param]:
    """One operand for each gate. Unless told, only the input gate's may be omitted."""
    return [
        tensor(pattern.format(gate), type, rank, optional=gate == "input" if optional is None else optional, **rest)
        for gate in GATES
    ]


def lstm_weights(
    side: str = "", matrix: TypeRule = same, vector: TypeRule = same, bias: TypeRule = same
) -> list[Param]:
    """The 17 operands that every LSTM but the 16-bit one lists together."""
    return [
        *per_gate(side + "input_to_{}", 2, matrix),
        *per_gate(side + "recurrent_to_{}", 2, matrix),
        *(tensor(f"{side}cell_to_{gate}", vector, 1, optional=True) for gate in _PEEPING),
        *per_gate(side + "{}_bias", 1, bias),
        tensor(side + "projection", matrix, 2, optional=True),
        tensor(side + "projection_bias", bias, 1, optional=True),
    ]


def lstm_norms(side: str = "", type: TypeRule = same) -> list[Param]:
    return per_gate(side + "{}_norm", 1, type, optional=True)


class Gate(NamedTuple):
    weights: Value
    recurrent: Value
    bias: Value
    peephole: Value | None
    norm: Value | None
    aux: Value | None


_PATTERNS = ("input_to_{}", "recurrent_to_{}", "{}_bias", "cell_to_{}", "{}_norm", "aux_to_{}")


@dataclass(frozen=True)
class Cell:
    gates: dict[str, Gate]
    """Without "input", that gate is one minus the forget gate."""
    projection: Value | None
    projection_bias: Value | None
    output_state: Value
    cell_state: Value

    @staticmethod
    def of(operands: Mapping[str, Any], side: str = "") -> "Cell":
        """From an operation's arguments, whose optional ones must come in whole sets."""
        gates = GATES if operands[side + "input_to_input"] else GATES[1:]
        for pattern in _PATTERNS:
            model = side + pattern.format("forget")
            for gate in GATES:
                name = side + pattern.format(gate)
                if name in operands and gate not in gates:
                    require(not operands[name], name, f"has a value, but must not, as '{side}input_to_input' has none")
                elif name in operands:
                    require_together(operands, model, name)
        projection, bias = operands.get(side + "projection"), operands.get(side + "projection_bias")
        require(projection or not bias, side + "projection_bias", f"has a value, but '{side}projection' has none")
        parts: dict[str, list[Any]] = {gate: [operands.get(side + p.format(gate)) for p in _PATTERNS] for gate in gates}
        states = operands[side + "output_state"], operands[side + "cell_state"]
        return Cell({gate: Gate(*parts[gate]) for gate in gates}, projection, bias, *states)

    def check(self, batch: int, features: int, aux_features: int = 0) -> tuple[Shape, Shape]:
        """The shapes of the output state and the cell state."""
        units = self.gates["output"].weights.shape[0]
        size = self.projection.shape[0] if self.projection else units
        shapes = (units, features), (units, size), (units,), (units,), (units,), (units, aux_features)
        others = [
            (self.projection, (size, units)),
            (self.projection_bias, (size,)),
            (self.output_state, (batch, size)),
            (self.cell_state, (batch, units)),
        ]
        for value, shape in [pair for gate in self.gates.values() for pair in zip(gate, shapes, strict=True)] + others:
            if value:
                require_shape(value, shape, f"for a batch of {batch}, {units} units and {size} outputs")
        return (batch, size), (batch, units)


def require_together(operands: Mapping[str, Any], first: str, second: str) -> None:
    has = bool(operands[first])
    found = "is omitted" if has else "has a value"
    require(bool(operands[second]) == has, second, f"{found}, but it and '{first}' must both have values, or neither")


def activate(g: Graph, x: Term, activation: int) -> Term:
    curve = {Activation.TANH: "Tanh", Activation.SIGMOID: "Sigmoid"}.get(Activation(activation))
    return g.op(curve, x) if curve else g.activate(x, activation)


def transform(g: Graph, x: Term, *matrices: Value) -> str:
    """`x` times each matrix's transpose, side by side."""
    transposed = [g.transpose(matrix, (1, 0)) for matrix in matrices]
    return g.op("MatMul", x, g.op("Concat", *transposed, axis=1))


def batch_of(x: Value, time_major: bool) -> int:
    return x.shape[1 if time_major else 0]


def by_time(x: Value, time_major: bool) -> Value:
    return x if time_major else x.transposed((1, 0, 2))


def run(g: Graph, step: Step, states: Sequence[Value], inputs: Term, shape: Shape, backward: bool) -> list[Term]:
    """The first state after every step, then the last states. `inputs` is time-major and of the given shape."""
    require(shape[0], "x", "has no time steps, but needs at least one")
    order = {0: range(shape[0] - 1, -1, -1)} if backward else {}
    *last, every = g.scan(step, [(state, state.shape) for state in states], (g.slice(inputs, order), shape))
    return [g.slice(every, order), *last]


def sequence_outputs(
    g: Graph, directions: Sequence[Sequence[Term]], time_major: bool, merge: bool = False
) -> list[Term]:
    """From what `run` gave in each direction: the sequences, in the input's layout, and then all the states."""
    sequences = [results[0] for results in directions]
    if merge:
        sequences = [g.op("Concat", *sequences, axis=2)]
    if not time_major:
        sequences = [g.transpose(sequence, (1, 0, 2)) for sequence in sequences]
    return [*sequences, *(state for results in directions for state in results[1:])]


def backward_input(x: Value, aux: Value | None, crossed: bool) -> Value:
    """With auxiliary weights both directions read both inputs; without, the backward one reads `aux` alone."""
    require(aux or not crossed, "aux", "is omitted, but must have a value, as the auxiliary weights do")
    if aux:
        require_shape(aux, (*x.shape[:2], aux.shape[2]), "with the time and batch of 'x'")
    return aux if aux and not crossed else x


def bidirectional_shapes(
    x: Value, forward: Sequence[Shape], backward: Sequence[Shape], merge: bool, count: int
) -> list[Shape]:
    """From each direction's states, of which the first is its output."""
    sizes = [forward[0][1] + backward[0][1]] if merge else [forward[0][1], backward[0][1]]
    shapes = [*((*x.shape[:2], size) for size in sizes), *forward, *backward]
    wanted = f"{len(sizes)}, or {len(shapes)} with the states"
    require(
        count in (len(sizes), len(shapes)), "merge", f"is {merge}, so the operation's {count} outputs must be {wanted}"
    )
    return shapes
