"""The two fixed-point LSTMs. Gate sums are Q3, and gates Q0: see `fixedpoint`."""

import math
from typing import Any

import numpy as np

from nnservice.model import Op
from nnservice.numerics.elements import Array, Shape
from nnservice.ops import fixedpoint as fixed
from nnservice.ops.cells import GATES, Cell, Gate, lstm_norms, lstm_weights, per_gate
from nnservice.ops.declare import T, kernel, scalar, tensor
from nnservice.ops.value import Value, require

_UNIT = {T.TENSOR_QUANT8_ASYMM: (1 / 128, 128)}
_Q4 = {T.TENSOR_QUANT16_SYMM: (2**-11, 0)}
_STATE = T.TENSOR_QUANT16_SYMM
_Q3_SCALE = 2**-12


def _centred(x: Value) -> Array:
    return x.array.astype(np.float32) - np.float32(x.zero_point)


def _product(x: Array, weights: Array) -> Array:
    """`x` times the transposed weights, both 9-bit integers in float32, which sums 256 of their products exactly."""
    total = np.zeros((len(x), len(weights)), np.int64)
    for start in range(0, x.shape[1], 256):
        total += (x[:, start : start + 256] @ weights[:, start : start + 256].T).astype(np.int64)
    return total


def _check_16bit(**operands: Value) -> None:
    scale, zero_point = operands["input_to_input"].scale, operands["input_to_input"].zero_point
    for gate in GATES:
        for weights in (operands[f"input_to_{gate}"], operands[f"recurrent_to_{gate}"]):
            found = f"has scale {weights.scale:.9g} and zero point {weights.zero_point}"
            alike = weights.quantized_like(operands["input_to_input"])
            require(alike, weights, f"{found}, but must have {scale:.9g} and {zero_point}, like all the weights")
        bias = operands[f"{gate}_bias"]
        found = f"has scale {bias.scale:.9g}, but must have {scale / 128:.9g}, the input's times the weights'"
        require(math.isclose(bias.scale, scale / 128, rel_tol=1e-6), bias, found)


@kernel(
    Op.QUANTIZED_16BIT_LSTM,
    types=frozenset({T.TENSOR_QUANT8_ASYMM}),
    inputs=[
        tensor("x", rank=2, quantization=_UNIT),
        *per_gate("input_to_{}", 2, optional=False),
        *per_gate("recurrent_to_{}", 2, optional=False),
        *per_gate("{}_bias", 1, T.TENSOR_INT32, optional=False),
        tensor("cell_state", _STATE, 2, quantization=_Q4),
        tensor("output_state", rank=2, quantization=_UNIT),
    ],
    outputs=[tensor("next_cell_state", _STATE, 2, quantization=_Q4), tensor("y", rank=2, quantization=_UNIT)],
    check=_check_16bit,
    shape=lambda x, **rest: Cell.of(rest).check(*x.shape)[1],
)
def quantized_16bit_lstm(x: Value, **rest: Any) -> list[Array]:
    cell = Cell.of(rest)
    # Android puts the input before the state, but the recurrent weights before the input's. Its vectors expect that.
    joined = np.concatenate([_centred(x), _centred(cell.output_state)], axis=1)
    sums = {}
    for name, gate in cell.gates.items():
        total = _product(joined, np.concatenate([_centred(gate.recurrent), _centred(gate.weights)], axis=1))
        sums[name] = fixed.saturate(fixed.rescale(total + gate.bias.array, gate.bias.scale / _Q3_SCALE))
    update = fixed.multiply(fixed.logistic(sums["input"]), fixed.tanh(sums["cell"]))
    state = fixed.saturate(
        fixed.divide(update, 4) + fixed.multiply(fixed.logistic(sums["forget"]), cell.cell_state.array)
    )
    output = fixed.multiply(fixed.logistic(sums["output"]), fixed.tanh(fixed.saturate(state * 2)))
    return [state, fixed.saturate(fixed.divide(output, 8), 8) + 128]


def _check_state(cell_state: Value) -> None:
    exponent = math.log2(cell_state.scale)
    fits = abs(exponent - round(exponent)) < 1e-3 and -15 <= round(exponent) <= -9
    require(fits, cell_state, f"has scale {cell_state.scale:.9g}, but must have a power of two from 2^-15 to 2^-9")


def _shapes(x: Value, hidden_zero_point: int, **rest: Any) -> list[Shape]:
    cell = Cell.of(rest)
    output, state = cell.check(*x.shape)
    require(
        -128 <= hidden_zero_point <= 127, "hidden_zero_point", f"is {hidden_zero_point}, but must fit 8 signed bits"
    )
    for name in ("hidden_scale", *(f"{name}_scale" for name, gate in cell.gates.items() if gate.norm)):
        require(0 < rest[name] < math.inf, name, f"is {rest[name]}, but must be finite and above 0")
    return [output, state, output]


@kernel(
    Op.QUANTIZED_LSTM,
    types=frozenset({T.TENSOR_QUANT8_ASYMM_SIGNED}),
    inputs=[
        tensor("x", rank=2),
        *lstm_weights("", T.TENSOR_QUANT8_SYMM, _STATE, T.TENSOR_INT32),
        tensor("output_state", rank=2),
        tensor("cell_state", _STATE, 2),
        *lstm_norms("", _STATE),
        scalar("cell_clip", T.FLOAT32, default=0.0),
        scalar("projection_clip", T.FLOAT32, default=0.0),
        *(scalar(f"{gate}_scale", T.FLOAT32) for gate in GATES),
        scalar("hidden_zero_point"),
        scalar("hidden_scale", T.FLOAT32),
    ],
    outputs=[tensor("next_output_state", rank=2), tensor("next_cell_state", _STATE, 2), tensor("y", rank=2)],
    check=_check_state,
    shape=_shapes,
)
def quantized_lstm(
    x: Value, cell_clip: float, projection_clip: float, hidden_zero_point: int, hidden_scale: float, **rest: Any
) -> list[Array]:
    cell = Cell.of(rest)
    exponent = round(math.log2(cell.cell_state.scale))

    def total(name: str, state: Array) -> Array:
        return _gate_sum(cell.gates[name], x, cell.output_state, state, 2.0**exponent, rest[f"{name}_scale"])

    state = cell.cell_state.array.astype(np.int64)
    forget = fixed.logistic(total("forget", state))
    admit = fixed.logistic(total("input", state)) if "input" in cell.gates else fixed.ONE - forget
    update = fixed.divide(admit * fixed.tanh(total("cell", state)), 30 + exponent)
    state = _clip(fixed.saturate(fixed.divide(forget * state, 15) + update), cell_clip, cell.cell_state)
    hidden = fixed.logistic(total("output", state)) * fixed.tanh(state, 15 + exponent)
    output = fixed.saturate(_rescale(hidden, 2.0**-30, 1.0, hidden_scale) + hidden_zero_point, 8)
    if cell.projection:
        like = cell.output_state
        output = _product((output - hidden_zero_point).astype(np.float32), cell.projection.array.astype(np.float32))
        output += cell.projection_bias.array if cell.projection_bias else 0
        output = _clip(_rescale(output, cell.projection.scale, hidden_scale, like.scale), projection_clip, like)
        output = fixed.saturate(output + like.zero_point, 8)
    return [output, state, output]


def _rescale(product: Array, first: float, second: float, to: float) -> Array:
    """A product of values with two scales, in a third. The factor is rounded to float32 at each step."""
    factor = np.float32(first) * np.float32(second) / np.float32(to)
    return fixed.rescale(product, min(float(factor), 2.0**31))


def _clip(steps: Array, limit: float, like: Value) -> Array:
    bound = int(min(limit / like.scale, 32767)) if limit > 0 else 0
    return steps.clip(-bound, bound) if bound else steps


def _gate_sum(gate: Gate, x: Value, previous: Value, state: Array, state_scale: float, norm_scale: float) -> Array:
    """The intermediate scale is that of normalisation's input. Without normalisation the sum is made as Q3."""
    scale = norm_scale if gate.norm else _Q3_SCALE
    driven = _product(_centred(x), gate.weights.array.astype(np.float32)) + (0 if gate.norm else gate.bias.array)
    total = fixed.saturate(_rescale(driven, gate.weights.scale, x.scale, scale))
    recurring = _product(_centred(previous), gate.recurrent.array.astype(np.float32))
    total = fixed.saturate(total + _rescale(recurring, gate.recurrent.scale, previous.scale, scale))
    if gate.peephole:
        total = fixed.saturate(total + _rescale(state * gate.peephole.array, state_scale, gate.peephole.scale, scale))
    return _normalize(total, gate.norm, gate.bias) if gate.norm else total


def _normalize(x: Array, weights: Value, bias: Value) -> Array:
    """Normalised values have 10 fraction bits, so the bias has the weights' scale divided by 1,024."""
    units, total = x.shape[1], x.sum(axis=1, keepdims=True)
    mean = np.sign(total) * (np.abs(total) * 1024 // units)
    variance = (x * x).sum(axis=1, keepdims=True) * ((1 << 20) // units) - mean * mean >> 20
    root, shift = fixed.inverse_sqrt(variance)
    normal = fixed.divide(fixed.multiply(1024 * x - mean, root, 32), shift)
    return fixed.saturate(
        fixed.rescale(fixed.divide(normal * weights.array + bias.array, 10), weights.scale / _Q3_SCALE)
    )
