"""The fixed-point cells against the real-valued equations that they approximate."""

import zlib

import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Op, OperandType
from nnservice.ops import fixedpoint
from tests.ops.support import QUANT8, SIGNED, Variant, raw, real, single_op
from tests.ops.test_recurrent import Lstm, draw

EVERY_INT16 = np.arange(-32768, 32768)


def test_the_curves_equal_gemmlowps_for_every_input():
    """The checksums are of what gemmlowp's `tanh` (0 to 6 integer bits) and `logistic` give for 16 bits, in order."""
    tables = [*(fixedpoint.tanh(EVERY_INT16, bits) for bits in range(7)), fixedpoint.logistic(EVERY_INT16)]

    assert [zlib.crc32(table.astype("<i2").tobytes()) for table in tables] == [
        2739460856, 3380206877, 1949260215, 1890749950, 558921650, 979980552, 853570734, 2310271886,
    ]  # fmt: skip


def test_the_inverse_square_root_is_accurate_at_every_size():
    x = np.unique(np.geomspace(2, 2**31 - 1, 500).astype(np.int64))

    root, shift = fixedpoint.inverse_sqrt(x)

    np.testing.assert_allclose(root / 2.0 ** (31 + shift), x**-0.5, rtol=1e-4)


def state_type(exponent):
    return Variant("state", np.int16, 2.0**exponent)


def inputs_16bit(x, cell):
    weights = [raw(w * 64 + 100, np.uint8, scale=1 / 64, zero_point=100) for w in (*cell.w.values(), *cell.r.values())]
    biases = [raw(b * 8192, np.int32, scale=1 / 8192) for b in cell.b.values()]
    return [real(x), *weights, *biases, real(cell.states[1], variant=state_type(-11)), real(cell.states[0])]


UNIT = QUANT8.quantized(1 / 128, 128)


def test_the_16_bit_cell_pairs_the_input_with_the_recurrent_weights_as_android_does(client):
    rng = np.random.default_rng(1)
    x, cell = draw(rng, 2, 4) / 2, Lstm(rng, 4, "")
    cell.states[0] /= 2

    state, y = single_op(client, Op.QUANTIZED_16BIT_LSTM, UNIT, *inputs_16bit(x, cell))

    wanted_y, wanted_state = cell.step(x, cell.states[1], cell.states[0])
    np.testing.assert_allclose(state * 2.0**-11, wanted_state, atol=2 * 2**-11)
    np.testing.assert_allclose(UNIT.decode(y), wanted_y, atol=1 / 128)


@pytest.mark.parametrize(
    ("position", "value", "text"),
    [
        (6, raw(np.ones((4, 4)), np.uint8, scale=1 / 64), "'recurrent_to_forget'.*like all the weights"),
        (9, raw(np.ones(4), np.int32, scale=1.0), "'input_bias'.*the input's times the weights'"),
        (13, real(np.ones((2, 4)), variant=state_type(-12)), "'cell_state'.*must have 0.00048828125"),
    ],
)
def test_the_16_bit_cell_insists_on_its_scales(client, position, value, text):
    rng = np.random.default_rng(1)
    inputs = inputs_16bit(draw(rng, 2, 4), Lstm(rng, 4, ""))
    inputs[position] = value

    with pytest.raises(errors.InvalidModel, match=text):
        single_op(client, Op.QUANTIZED_16BIT_LSTM, UNIT, *inputs)


ACTIVATIONS = SIGNED.quantized(1 / 64, 128 + 9)


def inputs_8bit(x, cell, exponent):
    def stored(arrays, dtype, scale, **options):
        return [None if a is None else raw(np.rint(a / scale), dtype, scale=scale, **options) for a in arrays]

    symmetric, normed = {"type": OperandType.TENSOR_QUANT8_SYMM}, cell.n["f"] is not None
    hidden = (9, 1 / 64) if cell.projection is None else (-5, 1 / 120)
    return [
        real(x),
        *stored([*cell.w.values(), *cell.r.values()], np.int8, 1 / 64, **symmetric),
        *stored([cell.p[gate] for gate in "ifo"], np.int16, 2**-14),
        *stored(cell.b.values(), np.int32, 2**-24 if normed else 2**-12),
        *stored([cell.projection], np.int8, 1 / 64, **symmetric),
        *stored([cell.projection_bias], np.int32, hidden[1] / 64),
        real(cell.states[0]),
        real(cell.states[1], variant=state_type(exponent)),
        *stored(cell.n.values(), np.int16, 2**-14),
        *cell.settings[1:],
        *[2.0**-11] * 4,
        *hidden,
    ]


@pytest.mark.parametrize(
    ("options", "exponent"),
    [
        ("", -11),
        ("coupled norm", -12),
        ("peephole projection", -9),
        ("peephole norm projection bias clip", -14),
        ("coupled peephole clip", -15),
    ],
)
def test_the_8_bit_cell_approximates_the_float_one(client, options, exponent):
    rng = np.random.default_rng(2)
    x, cell = draw(rng, 2, 5), Lstm(rng, 5, options)
    cell.states[1] /= 2

    output_state, state, y = single_op(client, Op.QUANTIZED_LSTM, ACTIVATIONS, *inputs_8bit(x, cell, exponent))

    wanted_y, wanted_state = cell.step(*cell.states, x)
    np.testing.assert_allclose(state * 2.0**exponent, wanted_state, atol=2**-9 + 2.0**exponent)
    np.testing.assert_allclose(ACTIVATIONS.decode(y), wanted_y, atol=1 / 64)
    np.testing.assert_array_equal(output_state, y)


@pytest.mark.parametrize("exponent", [-8, -16, -10.5])
def test_the_8_bit_cell_needs_a_power_of_two_for_its_state(client, exponent):
    rng = np.random.default_rng(2)

    with pytest.raises(errors.InvalidModel, match=r"'cell_state'.*power of two"):
        single_op(client, Op.QUANTIZED_LSTM, ACTIVATIONS, *inputs_8bit(draw(rng, 2, 5), Lstm(rng, 5, ""), exponent))
