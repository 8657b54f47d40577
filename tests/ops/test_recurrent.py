"""Each cell is stated again here, in float64, straight from the specification's equations."""

import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Op
from tests.ops.support import FLOAT16, FLOAT32, FLOATS, LATE, NONE, RELU, RELU1, RELU6, build, check, real, single_op

TANH, SIGMOID = 4, 6
GATES = "ifco"
CURVES = {
    NONE: lambda x: x,
    RELU: lambda x: x.clip(0),
    RELU1: lambda x: x.clip(-1, 1),
    RELU6: lambda x: x.clip(0, 6),
    TANH: np.tanh,
    SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
}


def draw(rng, *shape):
    """Values that float16 holds exactly."""
    return rng.integers(-64, 65, shape) / 64


def operands(*arrays):
    return [None if array is None else real(array, constant=True) for array in arrays]


def unroll(step, states, sequences, backward=False):
    outputs = {}
    for t in sorted(range(len(sequences[0])), reverse=backward):
        states = step(*states, *(sequence[t] for sequence in sequences))
        outputs[t] = states[0]
    return [np.stack([outputs[t] for t in sorted(outputs)]), *states]


def laid_out(sequence, time_major):
    return real(sequence if time_major else sequence.swapaxes(0, 1))


@pytest.mark.parametrize("variant", FLOATS, ids=str)
def test_rnn_adds_input_state_and_bias(client, variant):
    weights, recurrent, bias = operands([[1, 2], [-3, 1]], [[1, 0], [0.5, -1]], [0.5, -2])

    # 1 + 4 + 2 + 0.5, and -3 + 2 + 1 - 1 - 2.
    check(
        client,
        Op.RNN,
        variant,
        real([[1, 2]]),
        weights,
        recurrent,
        bias,
        real([[2, 1]]),
        RELU,
        gives=[real([[7.5, 0]])] * 2,
    )


class Plain:
    def __init__(self, rng, features, units, activation, aux=0):
        self.tensors = draw(rng, units, features), draw(rng, units, units) / 2, draw(rng, units), draw(rng, 2, units)
        self.aux = draw(rng, units, aux) if aux else None
        self.curve = CURVES[activation]

    def run(self, *sequences, backward=False):
        weights, recurrent, bias, state = self.tensors

        def step(h, x, aux=None):
            return [self.curve(x @ weights.T + h @ recurrent.T + bias + (0 if self.aux is None else aux @ self.aux.T))]

        return unroll(step, [state], sequences, backward)


@pytest.mark.parametrize("activation", CURVES)
def test_a_sequence_rnn_carries_its_state(client, activation):
    rng, time_major, variant = np.random.default_rng(activation), activation % 2, FLOATS[activation % 3]
    x, cell = draw(rng, 5, 2, 3), Plain(rng, 3, 4, activation)
    y, last = cell.run(x)

    inputs = laid_out(x, time_major), *operands(*cell.tensors), activation, time_major
    check(client, Op.UNIDIRECTIONAL_SEQUENCE_RNN, variant, *inputs, gives=[laid_out(y, time_major), real(last)])


def both_ways(forward, backward, x, aux, linking, merge, time_major):
    """A bidirectional operation's outputs."""
    ahead = forward.run(*([x, aux] if linking == "cross" else [x]))
    behind = backward.run(*{"none": [x], "cross": [x, aux], "parallel": [aux]}[linking], backward=True)
    sequences = [np.concatenate([ahead[0], behind[0]], axis=2)] if merge else [ahead[0], behind[0]]
    return [*(laid_out(y, time_major) for y in sequences), *map(real, ahead[1:] + behind[1:])]


LINKINGS = pytest.mark.parametrize(
    ("linking", "merge", "time_major", "variant"),
    [
        ("none", False, True, FLOAT32),
        ("cross", True, False, FLOAT16),
        ("cross", False, False, LATE),
        ("parallel", True, True, LATE),
        ("parallel", False, False, FLOAT32),
    ],
    ids=str,
)


@LINKINGS
def test_a_bidirectional_rnn_links_its_inputs(client, linking, merge, time_major, variant):
    rng, crossed = np.random.default_rng(1), 6 * (linking == "cross")
    x, aux = draw(rng, 4, 2, 3), draw(rng, 4, 2, 6)
    forward, backward = Plain(rng, 3, 4, TANH, crossed), Plain(rng, 6 if linking == "parallel" else 3, 5, TANH, crossed)

    inputs = [laid_out(x, time_major), *operands(*forward.tensors, *backward.tensors)]
    inputs += [None if linking == "none" else laid_out(aux, time_major), *operands(forward.aux, backward.aux)]
    gives = both_ways(forward, backward, x, aux, linking, merge, time_major)
    check(client, Op.BIDIRECTIONAL_SEQUENCE_RNN, variant, *inputs, TANH, time_major, merge, gives=gives)


@pytest.mark.parametrize("variant", FLOATS, ids=str)
def test_svdf_filters_features_then_time(client, variant):
    feature, time, bias = operands([[1, 1], [2, -1]], [[1, 2, 3], [-1, 0, 1]], [0.5])
    state = real([[1, 2, 9, 3, 4, 9]])

    # The newest values are 3 and 0, so the filters give 1 + 4 + 9 and -3 + 0 + 0.
    gives = [real([[2, 3, 0, 4, 0, 0]]), real([[11.5]])]
    check(client, Op.SVDF, variant, real([[1, 2]]), feature, time, bias, state, 2, NONE, gives=gives)


def test_svdf_with_a_memory_of_one_and_no_bias(client):
    inputs = real([[1, 2]]), *operands([[1, 1], [2, -3]], [[3], [1]], None), real([[7, 7]]), 1, RELU6

    check(client, Op.SVDF, FLOAT32, *inputs, gives=[real([[0, 0]]), real([[6, 0]])])


class Lstm:
    def __init__(self, rng, features, options, activation=TANH, aux=0):
        units, size = 4, 3 if "projection" in options else 4
        gates = GATES[1:] if "coupled" in options else GATES

        def each(*shape, present=True):
            return {gate: draw(rng, *shape) if present and gate in gates else None for gate in GATES}

        self.w, self.r, self.b = each(units, features), each(units, size), each(units)
        self.p, self.n = each(units, present="peephole" in options), each(units, present="norm" in options)
        self.aux = each(units, aux, present=aux)
        self.projection = draw(rng, size, units) if "projection" in options else None
        self.projection_bias = draw(rng, size) if "bias" in options else None
        self.states = [draw(rng, 2, size), draw(rng, 2, units)]
        self.settings = [activation, *([0.5, 0.25] if "clip" in options else [0.0, 0.0])]

    def weights(self):
        peepholes = [self.p[gate] for gate in "ifo"]
        return operands(
            *self.w.values(), *self.r.values(), *peepholes, *self.b.values(), self.projection, self.projection_bias
        )

    def step(self, h, c, x, aux=None):
        def total(gate, c):
            z = x @ self.w[gate].T + h @ self.r[gate].T
            z = z if self.aux[gate] is None else z + aux @ self.aux[gate].T
            z = z if self.p[gate] is None or gate == "c" else z + self.p[gate] * c
            if self.n[gate] is not None:
                z = (z - z.mean(1, keepdims=True)) / z.std(1, keepdims=True) * self.n[gate]
            return z + self.b[gate]

        sigmoid, curve = CURVES[SIGMOID], CURVES[self.settings[0]]
        cell_clip, projection_clip = (limit or np.inf for limit in self.settings[1:])
        forget = sigmoid(total("f", c))
        admit = 1 - forget if self.w["i"] is None else sigmoid(total("i", c))
        c = (forget * c + admit * curve(total("c", c))).clip(-cell_clip, cell_clip)
        y = sigmoid(total("o", c)) * curve(c)
        if self.projection is not None:
            y = y @ self.projection.T + (0 if self.projection_bias is None else self.projection_bias)
            y = y.clip(-projection_clip, projection_clip)
        return [y, c]

    def run(self, *sequences, backward=False):
        return unroll(self.step, self.states, sequences, backward)

    def step_inputs(self, x):
        return [real(x), *self.weights(), *map(real, self.states), *self.settings, *operands(*self.n.values())]


CELLS = pytest.mark.parametrize(
    ("options", "activation", "variant"),
    [
        ("", TANH, FLOAT32),
        ("coupled clip", RELU, FLOAT16),
        ("peephole projection", SIGMOID, LATE),
        ("coupled peephole norm", NONE, FLOAT32),
        ("peephole norm projection bias", TANH, FLOAT16),
        ("norm projection bias clip", RELU6, LATE),
    ],
    ids=str,
)


@CELLS
def test_lstm_follows_its_equations(client, options, activation, variant):
    rng = np.random.default_rng(2)
    x, cell = draw(rng, 2, 5), Lstm(rng, 5, options, activation)
    y, state = cell.step(*cell.states, x)

    scratch = np.zeros((2, 12 if "coupled" in options else 16))
    inputs = cell.step_inputs(x)[: 27 if "norm" in options else 23]
    check(client, Op.LSTM, variant, *inputs, gives=[real(scratch), real(y), real(state), real(y)])


@CELLS
@pytest.mark.parametrize("time_major", [True, False])
def test_a_sequence_lstm_carries_both_states(client, options, activation, variant, time_major):
    rng = np.random.default_rng(3)
    x, cell = draw(rng, 5, 2, 3), Lstm(rng, 3, options, activation)
    y, *states = cell.run(x)

    inputs = [laid_out(x, time_major), *cell.step_inputs(x)[1:]]
    inputs.insert(23, time_major)
    check(
        client, Op.UNIDIRECTIONAL_SEQUENCE_LSTM, variant, *inputs, gives=[laid_out(y, time_major), *map(real, states)]
    )


def bidirectional_lstm(linking, merge, time_major):
    rng, crossed = np.random.default_rng(4), 6 * (linking == "cross")
    x, aux = draw(rng, 4, 2, 3), draw(rng, 4, 2, 6)
    forward = Lstm(rng, 3, "peephole norm projection", aux=crossed)
    backward = Lstm(rng, 6 if linking == "parallel" else 3, "coupled", aux=crossed)
    inputs = [
        laid_out(x, time_major),
        *forward.weights(),
        *backward.weights(),
        *map(real, forward.states + backward.states),
    ]
    inputs += [
        None if linking == "none" else laid_out(aux, time_major),
        *operands(*forward.aux.values(), *backward.aux.values()),
    ]
    inputs += [*forward.settings, merge, time_major, *operands(*forward.n.values(), *backward.n.values())]
    return inputs, both_ways(forward, backward, x, aux, linking, merge, time_major)


@LINKINGS
def test_a_bidirectional_lstm_links_its_inputs(client, linking, merge, time_major, variant):
    inputs, gives = bidirectional_lstm(linking, merge, time_major)

    check(client, Op.BIDIRECTIONAL_SEQUENCE_LSTM, variant, *inputs, gives=gives)


def test_the_outputs_must_agree_with_the_merge_flag(client):
    inputs, _ = bidirectional_lstm("none", True, True)

    with pytest.raises(errors.InvalidModel, match=r"'merge'.* 2 outputs must be 1, or 5 with the states"):
        single_op(client, Op.BIDIRECTIONAL_SEQUENCE_LSTM, FLOAT32, *inputs, out=[FLOAT32] * 2)


def test_a_request_may_omit_the_input_gate(client):
    rng = np.random.default_rng(5)
    x, cell = draw(rng, 2, 5), Lstm(rng, 5, "")
    model, request = build(Op.LSTM, LATE, *cell.step_inputs(x))
    whole = cell.step(*cell.states, x)[0]
    cell.w["i"] = None

    with client.prepare(model) as prepared:
        coupled = prepared.run([None if n in (1, 5, 9) else array for n, array in enumerate(request)])
        np.testing.assert_allclose(coupled["output_3"], cell.step(*cell.states, x)[0], atol=1e-6)
        np.testing.assert_allclose(prepared.run(request)["output_3"], whole, atol=1e-6)


@pytest.mark.parametrize(
    ("position", "value", "text"),
    [
        (5, None, "'recurrent_to_input'.*is omitted, but it and 'recurrent_to_forget' must both"),
        (1, None, "'recurrent_to_input'.*has a value, but must not, as 'input_to_input' has none"),
        (11, real(np.ones(4), constant=True), "'cell_to_output'.*has a value, but it and 'cell_to_forget'"),
        (17, real(np.ones(4), constant=True), "'projection_bias'.*has a value, but 'projection' has none"),
        (3, real(np.ones((4, 4))), r"'input_to_cell'.*has shape \[4, 4\], but must have \[4, 5\]"),
        (19, real(np.ones((1, 4))), r"'cell_state'.*must have \[2, 4\]"),
        (20, RELU1, "'activation'.*is 2, but must be"),
        (21, -1.0, "'cell_clip'.*must be at least 0"),
    ],
)
def test_an_inconsistent_lstm_is_refused(client, position, value, text):
    rng = np.random.default_rng(6)
    inputs = Lstm(rng, 5, "").step_inputs(draw(rng, 2, 5))
    inputs[position] = value

    with pytest.raises(errors.InvalidModel, match=text):
        single_op(client, Op.LSTM, FLOAT32, *inputs)
