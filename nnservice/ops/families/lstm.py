"""Floating-point LSTMs. ONNX's own LSTM has no projection, normalisation or cell clip, so the cell is spelled out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnservice.model import Activation, Op
from nnservice.numerics.elements import Shape
from nnservice.ops import cells
from nnservice.ops.cells import Cell, lstm_norms, lstm_weights, per_gate
from nnservice.ops.declare import FLOAT, Param, T, float_scalar, many, operation, scalar, tensor, trailing
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value

_EPSILON = 1e-8  # of layer normalisation

_SETTINGS = [
    scalar("activation", choices=[code for code in Activation if code is not Activation.RELU1]),
    scalar("cell_clip", float_scalar, least=0),
    scalar("projection_clip", float_scalar, least=0),
]


def _states(side: str = "") -> list[Param]:
    return [tensor(side + "output_state", rank=2), tensor(side + "cell_state", rank=2)]


@dataclass(frozen=True)
class _Lowering:
    g: Graph
    cell: Cell
    activation: int
    cell_clip: float
    projection_clip: float

    @staticmethod
    def of(operands: dict[str, Any], side: str = "") -> "_Lowering":
        return _Lowering(operands["g"], Cell.of(operands, side), *(operands[param.name] for param in _SETTINGS))

    def drive(self, x: Value, aux: Value | None = None) -> Term:
        """What does not depend on the state, for all gates and steps at once."""
        g, gates = self.g, self.cell.gates.values()
        total = cells.transform(g, x, *(gate.weights for gate in gates))
        if aux_weights := [gate.aux for gate in gates if gate.aux]:
            total = g.op("Add", total, cells.transform(g, aux, *aux_weights))
        if self.cell.gates["output"].norm:
            return total  # the bias comes after normalisation
        return g.op("Add", total, g.op("Concat", *(gate.bias for gate in gates), axis=0))

    def step(self) -> cells.Step:
        g, cell = self.g, self.cell
        recurrent = g.op("Concat", *(g.transpose(gate.recurrent, (1, 0)) for gate in cell.gates.values()), axis=1)
        projection = cell.projection and g.name(g.transpose(cell.projection, (1, 0)))

        def step(output: Term, state: Term, drive: Term) -> list[Term]:
            total = g.op("Add", g.op("MatMul", output, recurrent), drive)
            parts = g.multi("Split", len(cell.gates), total, [cell.cell_state.shape[1]] * len(cell.gates), axis=1)
            sums = dict(zip(cell.gates, parts, strict=True))
            forget = self._gate("forget", sums, state)
            admit = self._gate("input", sums, state) if "input" in sums else g.op("Sub", 1.0, forget)
            update = g.op("Mul", admit, self._gate("cell", sums, state))
            state = _clip(g, g.op("Add", g.op("Mul", forget, state), update), self.cell_clip)
            output = g.op("Mul", self._gate("output", sums, state), cells.activate(g, state, self.activation))
            if projection:
                output = g.op("MatMul", output, projection)
                output = g.op("Add", output, cell.projection_bias) if cell.projection_bias else output
                output = _clip(g, output, self.projection_clip)
            return [output, state]

        return step

    def _gate(self, name: str, sums: dict[str, str], state: Term) -> Term:
        g, gate, total = self.g, self.cell.gates[name], sums[name]
        if gate.peephole:
            total = g.op("Add", total, g.op("Mul", state, gate.peephole))
        if gate.norm:
            total = g.op("LayerNormalization", total, gate.norm, gate.bias, epsilon=_EPSILON)
        return cells.activate(g, total, self.activation if name == "cell" else Activation.SIGMOID)

    def run(self, x: Value, aux: Value | None, time_major: bool, backward: bool) -> list[Term]:
        x, aux, cell = cells.by_time(x, time_major), aux and cells.by_time(aux, time_major), self.cell
        shape = (*x.shape[:2], len(cell.gates) * cell.cell_state.shape[1])
        return cells.run(self.g, self.step(), [cell.output_state, cell.cell_state], self.drive(x, aux), shape, backward)


def _clip(g: Graph, x: Term, limit: float) -> Term:
    return g.op("Clip", x, -limit, limit) if limit else x


def _step_shapes(x: Value, **rest: Any) -> list[Shape]:
    cell = Cell.of(rest)
    output, state = cell.check(*x.shape)
    return [(state[0], len(cell.gates) * state[1]), output, state, output]


@operation(
    Op.LSTM,
    types=FLOAT,
    inputs=[tensor("x", rank=2), *lstm_weights(), *_states(), *_SETTINGS, trailing(*lstm_norms())],
    outputs=[tensor(name, rank=2) for name in ("scratch", "next_output_state", "next_cell_state", "y")],
    shape=_step_shapes,
)
def lstm(x: Value, scratch: Value, **rest: Any) -> list[Term]:
    lowering = _Lowering.of(rest)
    output, state = lowering.step()(lowering.cell.output_state, lowering.cell.cell_state, lowering.drive(x))
    return [np.zeros(scratch.shape, np.float32), output, state, output]


def _sequence_shapes(x: Value, time_major: bool, **rest: Any) -> list[Shape]:
    output, state = Cell.of(rest).check(cells.batch_of(x, time_major), x.shape[2])
    return [(*x.shape[:2], output[1]), output, state]


@operation(
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
    types=FLOAT,
    inputs=[tensor("x", rank=3), *lstm_weights(), *_states(), *_SETTINGS, scalar("time_major", T.BOOL), *lstm_norms()],
    outputs=[tensor("y", rank=3), trailing(tensor("last_output_state", rank=2), tensor("last_cell_state", rank=2))],
    shape=_sequence_shapes,
)
def unidirectional_sequence_lstm(x: Value, time_major: bool, **rest: Any) -> list[Term]:
    return cells.sequence_outputs(rest["g"], [_Lowering.of(rest).run(x, None, time_major, False)], time_major)


def _bidirectional_shapes(
    x: Value, aux: Value | None, time_major: bool, merge: bool, y: list[Value], **rest: Any
) -> list[Shape]:
    cells.require_together(rest, "fw_aux_to_forget", "bw_aux_to_forget")
    back = cells.backward_input(x, aux, bool(rest["fw_aux_to_forget"]))
    batch, aux_features = cells.batch_of(x, time_major), aux.shape[2] if aux else 0
    forward = Cell.of(rest, "fw_").check(batch, x.shape[2], aux_features)
    backward = Cell.of(rest, "bw_").check(batch, back.shape[2], aux_features)
    return cells.bidirectional_shapes(x, forward, backward, merge, len(y))


@operation(
    Op.BIDIRECTIONAL_SEQUENCE_LSTM,
    types=FLOAT,
    inputs=[
        tensor("x", rank=3),
        *lstm_weights("fw_"),
        *lstm_weights("bw_"),
        *_states("fw_"),
        *_states("bw_"),
        tensor("aux", rank=3, optional=True),
        *per_gate("fw_aux_to_{}", 2, optional=True),
        *per_gate("bw_aux_to_{}", 2, optional=True),
        *_SETTINGS,
        scalar("merge", T.BOOL),
        scalar("time_major", T.BOOL),
        *lstm_norms("fw_"),
        *lstm_norms("bw_"),
    ],
    outputs=[many(tensor("y", rank=(2, 3)))],
    shape=_bidirectional_shapes,
)
def bidirectional_sequence_lstm(x: Value, aux: Value | None, time_major: bool, merge: bool, **rest: Any) -> list[Term]:
    back = cells.backward_input(x, aux, bool(rest["fw_aux_to_forget"]))
    forward = _Lowering.of(rest, "fw_").run(x, aux, time_major, False)
    backward = _Lowering.of(rest, "bw_").run(back, aux, time_major, True)
    return cells.sequence_outputs(rest["g"], [forward, backward], time_major, merge)
