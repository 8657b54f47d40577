"""Plain recurrent cells, for one step or a sequence, and SVDF."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnservice.model import Activation, Op
from nnservice.numerics.elements import Shape
from nnservice.ops import cells
from nnservice.ops.declare import FLOAT, Param, T, many, operation, scalar, tensor, trailing
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, require_shape

_ACTIVATION = scalar("activation", choices=list(Activation))


def _cell_inputs(side: str = "") -> list[Param]:
    ranks = {"weights": 2, "recurrent": 2, "bias": 1, "state": 2}
    return [tensor(side + name, rank=rank) for name, rank in ranks.items()]


class _Cell(NamedTuple):
    weights: Value
    recurrent: Value
    bias: Value
    state: Value
    aux_weights: Value | None

    @staticmethod
    def of(operands: Mapping[str, Any], side: str = "") -> "_Cell":
        parts: list[Any] = [operands.get(side + name) for name in _Cell._fields]
        return _Cell(*parts)

    def check(self, batch: int, features: int, aux_features: int = 0) -> Shape:
        """The state's shape."""
        units = self.weights.shape[0]
        shapes = (units, features), (units, units), (units,), (batch, units), (units, aux_features)
        for value, shape in zip(self, shapes, strict=True):
            if value:
                require_shape(value, shape, f"for a batch of {batch} and {units} units")
        return batch, units

    def drive(self, g: Graph, x: Value, aux: Value | None = None) -> Term:
        """The part that does not depend on the state, for all steps at once."""
        total = g.op("Add", cells.transform(g, x, self.weights), self.bias)
        return g.op("Add", total, cells.transform(g, aux, self.aux_weights)) if self.aux_weights else total

    def step(self, g: Graph, activation: int) -> cells.Step:
        recurrent = g.name(g.transpose(self.recurrent, (1, 0)))
        return lambda state, drive: [
            cells.activate(g, g.op("Add", g.op("MatMul", state, recurrent), drive), activation)
        ]

    def run(
        self, g: Graph, x: Value, aux: Value | None, activation: int, time_major: bool, backward: bool
    ) -> list[Term]:
        x, aux = cells.by_time(x, time_major), aux and cells.by_time(aux, time_major)
        shape = (x.shape[0], *self.state.shape)
        return cells.run(g, self.step(g, activation), [self.state], self.drive(g, x, aux), shape, backward)


@operation(
    Op.RNN,
    types=FLOAT,
    inputs=[tensor("x", rank=2), *_cell_inputs(), _ACTIVATION],
    outputs=[tensor("next_state", rank=2), tensor("y", rank=2)],
    shape=lambda x, **rest: _Cell.of(rest).check(*x.shape),
)
def rnn(g: Graph, x: Value, activation: int, **rest: Any) -> list[Term]:
    cell = _Cell.of(rest)
    return list(cell.step(g, activation)(cell.state, cell.drive(g, x))) * 2


def _sequence_shapes(x: Value, time_major: bool, **rest: Any) -> list[Shape]:
    state = _Cell.of(rest).check(cells.batch_of(x, time_major), x.shape[2])
    return [(*x.shape[:2], state[1]), state]


@operation(
    Op.UNIDIRECTIONAL_SEQUENCE_RNN,
    types=FLOAT,
    inputs=[tensor("x", rank=3), *_cell_inputs(), _ACTIVATION, scalar("time_major", choices=[0, 1])],
    outputs=[tensor("y", rank=3), trailing(tensor("last_state", rank=2))],
    shape=_sequence_shapes,
)
def unidirectional_sequence_rnn(g: Graph, x: Value, activation: int, time_major: bool, **rest: Any) -> list[Term]:
    return cells.sequence_outputs(g, [_Cell.of(rest).run(g, x, None, activation, time_major, False)], time_major)


def _bidirectional_shapes(
    x: Value, aux: Value | None, time_major: bool, merge: bool, y: list[Value], **rest: Any
) -> list[Shape]:
    cells.require_together(rest, "fw_aux_weights", "bw_aux_weights")
    back = cells.backward_input(x, aux, bool(rest["fw_aux_weights"]))
    batch, aux_features = cells.batch_of(x, time_major), aux.shape[2] if aux else 0
    forward = _Cell.of(rest, "fw_").check(batch, x.shape[2], aux_features)
    backward = _Cell.of(rest, "bw_").check(batch, back.shape[2], aux_features)
    return cells.bidirectional_shapes(x, [forward], [backward], merge, len(y))


@operation(
    Op.BIDIRECTIONAL_SEQUENCE_RNN,
    types=FLOAT,
    inputs=[
        tensor("x", rank=3),
        *_cell_inputs("fw_"),
        *_cell_inputs("bw_"),
        tensor("aux", rank=3, optional=True),
        tensor("fw_aux_weights", rank=2, optional=True),
        tensor("bw_aux_weights", rank=2, optional=True),
        _ACTIVATION,
        scalar("time_major", T.BOOL),
        scalar("merge", T.BOOL),
    ],
    outputs=[many(tensor("y", rank=(2, 3)))],
    shape=_bidirectional_shapes,
)
def bidirectional_sequence_rnn(
    g: Graph, x: Value, aux: Value | None, activation: int, time_major: bool, merge: bool, **rest: Any
) -> list[Term]:
    back = cells.backward_input(x, aux, bool(rest["fw_aux_weights"]))
    forward = _Cell.of(rest, "fw_").run(g, x, aux, activation, time_major, False)
    backward = _Cell.of(rest, "bw_").run(g, back, aux, activation, time_major, True)
    return cells.sequence_outputs(g, [forward, backward], time_major, merge)


def _svdf_shapes(x: Value, feature: Value, time: Value, bias: Value | None, state: Value, rank: int) -> list[Shape]:
    batch, (filters, memory) = x.shape[0], time.shape
    require(filters % rank == 0, "rank", f"is {rank}, but must divide the {filters} filters")
    require_shape(feature, (filters, x.shape[1]), "a row of weights on 'x' for each row of 'time'")
    require_shape(state, (batch, filters * memory), f"to remember {memory} steps of {filters} filters")
    if bias:
        require_shape(bias, (filters // rank,), "one for each unit")
    return [state.shape, (batch, filters // rank)]


@operation(
    Op.SVDF,
    types=FLOAT,
    inputs=[
        tensor("x", rank=2),
        tensor("feature", rank=2),
        tensor("time", rank=2),
        tensor("bias", rank=1, optional=True),
        tensor("state", rank=2),
        scalar("rank", least=1),
        _ACTIVATION,
    ],
    outputs=[tensor("next_state", rank=2), tensor("y", rank=2)],
    shape=_svdf_shapes,
)
def svdf(
    g: Graph, x: Value, feature: Value, time: Value, bias: Value | None, state: Value, activation: int, y: Value
) -> list[Term]:
    """Each filter's last slot in the state is scratch space for the newest value, and is left as zero."""
    batch, (filters, memory) = x.shape[0], time.shape
    window = g.reshape(cells.transform(g, x, feature), (batch, filters, 1))
    kept: list[Term] = []
    if memory > 1:
        past = g.slice(g.reshape(state, (batch, filters, memory)), {2: range(memory - 1)})
        window = g.op("Concat", past, window, axis=2)
        kept = [g.slice(window, {2: range(1, memory)})]
    next_state = g.op("Concat", *kept, np.zeros((batch, filters, 1), np.float32), axis=2)
    total = g.op("ReduceSum", g.reshape(g.op("Mul", window, time), (*y.shape, -1)), [2], keepdims=0)
    return [
        g.reshape(next_state, state.shape),
        cells.activate(g, g.op("Add", total, bias) if bias else total, activation),
    ]
