"""Each operation's own rules. An error says where, what was found, and what would be right."""

import re

import numpy as np
import pytest

from nnservice.errors import InvalidArgument, InvalidModel, ResourceExhausted
from nnservice.model import Builder, Op, describe
from tests.ops.support import (
    BOOL8,
    FLOAT16,
    FLOAT32,
    INT32,
    LATE,
    NONE,
    QUANT8,
    RELU,
    SAME,
    VALID,
    build,
    raw,
    real,
    single_op,
)


def zeros(*shape, **options):
    return real(np.zeros(shape), **options)


IMAGE, KERNEL, BIAS, M = zeros(1, 4, 4, 3), zeros(2, 3, 3, 3), zeros(2), zeros(2, 3)
CONV = [IMAGE, KERNEL, BIAS, SAME, 1, 1, NONE]
PER_CHANNEL = raw(np.zeros((2, 3, 3, 3)), np.int8, scale=[1, 1])

SIGNATURES = [
    (Op.ADD, FLOAT32, [M, M], "operation 0 (ADD): has 2 inputs, but takes 3"),
    (Op.CONV_2D, FLOAT32, [*CONV, False, 1], "has 9 inputs, but takes 7, 8, 10, 11 or 13"),
    (Op.CONCATENATION, FLOAT32, [M], "has 1 input, but takes at least 2"),
    (
        Op.EXP,
        INT32,
        [M],
        "input 0 'x' (operand 0): has type TENSOR_INT32, but must have TENSOR_FLOAT32 or TENSOR_FLOAT16",
    ),
    (Op.DIV, QUANT8, [M, M, NONE], "'a' (operand 0): has type TENSOR_QUANT8_ASYMM"),
    (Op.ADD, FLOAT32, [M, zeros(3, variant=FLOAT16), NONE], "must have TENSOR_FLOAT32, since 'a' has TENSOR_FLOAT32"),
    (Op.CONV_2D, FLOAT32, [*CONV, False, 1, 1.0], "input 9 'dilation_height' (operand 9): has type FLOAT32"),
    (Op.ADD, FLOAT32, [M, None, NONE], "'b' (operand 2): is omitted, but must have a value"),
    (
        Op.CONV_2D,
        QUANT8,
        [IMAGE, KERNEL, raw([0, 0], np.int32, scale=0.5), *CONV[3:]],
        "has scale 0.5, but must have 0.0625",
    ),
    (Op.CONV_2D, QUANT8, [IMAGE, PER_CHANNEL, raw([0, 0], np.int32, scale=0.5), *CONV[3:]], "must have 0 beside"),
    (Op.DEPTHWISE_CONV_2D, QUANT8, [IMAGE, PER_CHANNEL, [0, 0], SAME, 1, 1, 1, NONE], "must have them along axis 3"),
    (Op.MUL, QUANT8.quantized(2, 0), [M, M, NONE], "output 0 'y' (operand 3): has scale 2, but must have more than 4"),
    (Op.PACK, QUANT8, [0, M, zeros(2, 3, variant=QUANT8.quantized(1, 0))], "but must have 0.25 and 120, as 'xs' has"),
]
SHAPES_AND_SETTINGS = [
    (Op.ADD, [M, zeros(2), NONE], "'b' (operand 1): has shape [2], which does not broadcast with [2, 3]"),
    (Op.ADD, [M, M, 4], "'activation' (operand 2): is 4, but must be 0 (NONE), 1 (RELU), 2 (RELU1) or 3 (RELU6)"),
    (Op.ADD, [zeros(2, variant=INT32), zeros(2, variant=INT32), RELU], "is 1, but for TENSOR_INT32 must be 0"),
    (Op.RELU, [zeros(1, 1, 1, 1, 1)], "has rank 5, but must have rank 1 to 4"),
    (Op.CONV_2D, [IMAGE, KERNEL, zeros(5), *CONV[3:]], "'bias' (operand 2): has 5 elements, but there are 2 output"),
    (Op.CONV_2D, [zeros(1, 4, 4, 2), *CONV[1:]], "'kernel' (operand 1): has depth 3, but 'x' has 2 channels"),
    (Op.CONV_2D, [*CONV[:3], 3, 1, 1, NONE], "is 3, but must be 1 (SAME) or 2 (VALID)"),
    (Op.CONV_2D, [*CONV[:3], SAME, 0, 1, NONE], "'stride_width' (operand 4): is 0, but must be at least 1"),
    (Op.CONV_2D, [*CONV[:3], VALID, 1, 1, NONE, False, 2, 1], "has width 4 with its padding, but the window needs 5"),
    (Op.DEPTHWISE_CONV_2D, [IMAGE, zeros(1, 1, 1, 3), zeros(3), SAME, 1, 1, 2, NONE], "must have [1, 1, 1, 6]"),
    (Op.GROUPED_CONV_2D, [IMAGE, zeros(2, 1, 1, 1), BIAS, SAME, 1, 1, 3, NONE, False], "a multiple of 3 groups"),
    (Op.TRANSPOSE_CONV_2D, [*CONV[:3], [1, 9, 8, 2], SAME, 2, 2, NONE, False], "has height 9, but must have 7 to 8"),
    (Op.MAX_POOL_2D, [IMAGE, 0, 2, 0, 0, 1, 1, 2, 2, NONE], "'pad_right' (operand 2): is 2, but must be less than"),
    (Op.FULLY_CONNECTED, [M, zeros(2, 4), BIAS, NONE], "has 6 elements, but needs a multiple of 4"),
    (Op.BATCH_MATMUL, [M, M, False, False], "gives matrices of 2 rows, but 'a' gives ones of 3 columns"),
    (Op.SOFTMAX, [M, 0.0], "'beta' (operand 1): is 0, but must be above 0"),
    (Op.SOFTMAX, [M, 1.0, 2], "'axis' (operand 2): is 2, but must be in [-2, 2)"),
    (Op.MEAN, [M, [-3], 0], "'axes' (operand 1): is -3, but must be in [-2, 2)"),
    (Op.TOPK_V2, [M, 4], "is 4, but must be at most 3"),
    (Op.SELECT, [zeros(3, variant=BOOL8), M, M], "has shape [2, 3], but must have [3], as 'condition' has"),
    (Op.RESHAPE, [M, [4, -1]], "is [4, -1], but must describe the 6 elements"),
    (Op.RESHAPE, [M, [-1, -1]], "only one entry may be -1"),
    (Op.SQUEEZE, [M, [0]], "names axis 0, whose extent is 2 but must be 1"),
    (Op.TRANSPOSE, [M, [1, 1]], "is [1, 1], but must hold each of [0, 1] once"),
    (Op.CONCATENATION, [M, zeros(3, 3), 1], "input 1 'xs' (operand 1): has shape [3, 3], but must have [2, 3]"),
    (Op.SLICE, [M, [1, 0], [2, 1]], "is 2 for axis 0, but must be at most the 1 that are left"),
    (Op.STRIDED_SLICE, [M, [0, 0], [1, 1], [1, 0], 0, 0, 0], "'strides' (operand 3): is 0 for axis 1"),
    (Op.STRIDED_SLICE, [M, [0, 0], [2, 1], [1, 1], 0, 0, 1], "whose slice has 2 elements but must have 1"),
    (Op.GATHER, [M, 1, [0, -1]], "holds -1, but must hold indices in [0, 3)"),
    (Op.PAD, [M, [[0, -1], [0, 0]]], "holds -1, but must be at least 0"),
    (Op.PAD, [M, [[0, 1]]], "has shape [1, 2], but must have [2, 2]"),
    (Op.MIRROR_PAD, [M, [[2, 0], [0, 0]], 0], "holds 2 for axis 0, but must hold at most 1"),
    (Op.TILE, [M, [2]], "has 1 entries, but must have 2"),
    (Op.REVERSE, [M, [2]], "is 2, but must be below the rank, 2"),
    (Op.SPACE_TO_DEPTH, [IMAGE, 3], "gives a factor of 3, but that must divide the height, 4"),
    (Op.RESIZE_BILINEAR, [IMAGE, 0.1, 1.0], "'width_scale' (operand 1): is 0.1, but must give a width from 1"),
    (Op.RESIZE_BILINEAR, [IMAGE, 2, 2, False, True, True], "must be false with 'half_pixel_centers'"),
]


def named(table):
    return [pytest.param(*row, id=f"{row[0]}-{n}") for n, row in enumerate(table)]


@pytest.mark.parametrize(("op", "variant", "inputs", "message"), named(SIGNATURES))
def test_a_wrong_signature_is_refused(client, op, variant, inputs, message):
    model, _ = build(op, variant, *inputs)
    for ask in client.prepare, client.supported_operations:
        with pytest.raises(InvalidModel, match=re.escape(message)):
            ask(model)


@pytest.mark.parametrize(("op", "inputs", "message"), named(SHAPES_AND_SETTINGS))
def test_a_wrong_shape_or_setting_is_refused_as_soon_as_it_is_known(client, op, inputs, message):
    with pytest.raises(InvalidModel, match=re.escape(message)):
        client.prepare(build(op, FLOAT32, *inputs)[0])
    late, request = build(op, LATE, *inputs)
    with client.prepare(late) as prepared, pytest.raises(InvalidArgument, match=re.escape(message)):
        prepared.run(request)


@pytest.mark.parametrize(
    ("op", "variant", "out", "message"),
    [
        (
            Op.RELU,
            FLOAT32,
            describe((3, None)),
            "is declared as TENSOR_FLOAT32[3, ?], but the operation gives shape [2, 3]",
        ),
        (Op.RELU, FLOAT32, [FLOAT32, FLOAT32], "has 2 outputs, but takes 1"),
        (Op.RELU, QUANT8, QUANT8.quantized(0.25, 0), "has scale 0.25 and zero point 0, but must have 0.25 and 120"),
        (Op.TANH, QUANT8, QUANT8, "but must have 0.0078125 and 128"),
        (Op.CAST, BOOL8, INT32, "has type TENSOR_INT32, but must have TENSOR_BOOL8"),
    ],
)
def test_a_wrong_output_is_refused(client, op, variant, out, message):
    with pytest.raises(InvalidModel, match=re.escape(message)):
        single_op(client, op, variant, M, out=out)


@pytest.mark.parametrize("index", [-1, -(2**31), 3])
def test_an_index_out_of_bounds_in_a_request_is_an_error(client, index):
    with pytest.raises(InvalidArgument, match=rf"'indices' \(operand 2\): holds {index}, but must hold indices in"):
        single_op(client, Op.GATHER, FLOAT32, M, 1, real([index], variant=INT32))


@pytest.mark.parametrize("variant", [FLOAT32, LATE], ids=str)
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (Op.TILE, [M, [2**30, 2**30]]),
        (Op.FILL, [[2**31 - 1] * 4, 0.0]),
        (Op.PAD, [M, [[2**31 - 1] * 2] * 2]),
        (Op.RESIZE_NEAREST_NEIGHBOR, [IMAGE, 2**30, 2**30, False]),
    ],
)
def test_a_result_past_the_size_limit_is_refused_without_being_made(client, op, variant, inputs):
    with pytest.raises(ResourceExhausted, match=rf"operation 0 \({op}\), output 0 .* the limit for a tensor"):
        single_op(client, op, variant, *inputs)


def test_a_required_input_cannot_be_left_out_of_a_request(client):
    b = Builder()
    model = b.build(b.op(Op.ADD, b.input("a", (1,)), b.input("b", (1,)), NONE))
    with client.prepare(model) as prepared, pytest.raises(InvalidArgument, match=r"input 1 'b' .* is omitted"):
        prepared.run([np.zeros(1, np.float32), None])
