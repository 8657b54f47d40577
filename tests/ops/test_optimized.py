"""What is left of a graph once the engine has optimised it, as `nnservice inspect --optimized` shows it."""

import json
from collections import Counter

import numpy as np
import pytest

from nnservice import cli
from nnservice.model import Builder, Op
from tests.ops.support import FLOAT16, FLOAT32, NONE, QUANT8, RELU6, SAME, SIGNED, VALID

TYPES = pytest.mark.parametrize("variant", [FLOAT32, FLOAT16, QUANT8, SIGNED], ids=str)


class Network(Builder):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.rng = variant, np.random.default_rng(0)
        self.steps = {"scale": variant.scale, "zero_point": variant.zero_point}

    def source(self, *shape):
        return self.input("x", shape, self.variant.dtype, **self.steps)

    def tensor(self, values):
        return self.constant(self.variant.encode(values), **self.steps)

    def weights(self, *shape, channels):
        bias = np.zeros(channels, np.int32 if self.variant.scale else self.variant.dtype)
        return self.tensor(self.rng.integers(-30, 31, shape)), bias

    def conv(self, x, size, depth, padding=SAME):
        return self.op(Op.CONV_2D, x, *self.weights(16, size, size, depth, channels=16), padding, 1, 1, RELU6)


@pytest.fixture
def optimized(tmp_path, capsys):
    def nodes(model):
        model.save(tmp_path / "model.nnapi")
        assert cli.main(["inspect", str(tmp_path / "model.nnapi"), "--optimized", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["optimized"]

    return nodes


def kinds(nodes):
    return Counter(node["kind"] for node in nodes)


def classifier(variant):
    b = Network(variant)
    x = b.conv(b.source(1, 16, 16, 3), 3, 3)
    y = b.op(Op.DEPTHWISE_CONV_2D, x, *b.weights(1, 3, 3, 16, channels=16), SAME, 1, 1, 1, RELU6)
    x = b.op(Op.ADD, x, b.conv(y, 1, 16), NONE)
    x = b.op(Op.MAX_POOL_2D, b.op(Op.MUL, x, b.tensor(np.arange(16)), NONE), VALID, 2, 2, 2, 2, NONE)
    x = b.conv(b.op(Op.CONCATENATION, x, b.conv(x, 1, 16), 3), 3, 32)
    x = b.conv(b.op(Op.AVERAGE_POOL_2D, x, SAME, 2, 2, 3, 3, NONE), 1, 16)
    x = b.op(Op.FULLY_CONNECTED, b.op(Op.MEAN, x, [1, 2], 0), *b.weights(10, 16, channels=10), NONE)
    return b.build(b.op(Op.SOFTMAX, x, 1.0))


@TYPES
def test_no_transpose_is_left_inside_a_convolutional_network(optimized, variant):
    nodes = optimized(classifier(variant))
    first = next(n for n, node in enumerate(nodes) if "Conv" in node["kind"])
    assert kinds(nodes[first:])["Transpose"] == 0
    assert kinds(nodes[:first])["Transpose"] <= 1  # the image itself, where the engine wants channels first


@pytest.mark.parametrize("variant", [QUANT8, SIGNED], ids=str)
def test_a_quantised_network_runs_on_integer_kernels(optimized, variant):
    found = kinds(optimized(classifier(variant)))
    assert (found["QLinearConv"], found["QGemm"], found["QLinearAdd"], found["QLinearMul"]) == (6, 1, 1, 1)
    # Signed values are moved by 128 as they enter and leave. Nothing else is ever a float.
    assert found["DequantizeLinear"] == found["QuantizeLinear"] == (2 if variant is SIGNED else 0)


@TYPES
@pytest.mark.parametrize(("order", "axes"), [(None, (2, 1, 0)), ([1, 2, 0], (1, 2, 0))])
def test_a_transpose_of_a_constant_is_folded(client, optimized, variant, order, axes):
    b, values = Network(variant), np.arange(24).reshape(2, 3, 4)
    model = b.build(y=b.op(Op.ADD, b.source(1), b.op(Op.TRANSPOSE, b.tensor(values), order), NONE))

    assert "Transpose" not in kinds(optimized(model))
    with client.prepare(model) as prepared:
        assert (
            variant.decode(prepared.run([variant.encode([1])])["y"]).tolist() == (values.transpose(axes) + 1).tolist()
        )


def padded_convolution(variant, pad):
    b = Network(variant)
    x = pad(b, b.source(1, 1, 2, 1), [[0, 0], [0, 1], [1, 0], [0, 0]])
    bias = np.zeros(1, np.int32 if variant.scale else variant.dtype)
    return b.build(y=b.op(Op.CONV_2D, x, b.tensor([[[[1], [2]], [[3], [4]]]]), bias, VALID, 1, 1, NONE))


@TYPES
@pytest.mark.parametrize("value", [0, 1])
def test_a_pad_fuses_into_the_convolution_after_it_only_if_it_is_of_zeros(client, optimized, variant, value):
    stored = variant.encode(value).item()
    model = padded_convolution(
        variant, lambda b, *given: b.op(Op.PAD_V2, *given, stored) if value else b.op(Op.PAD, *given)
    )

    assert kinds(optimized(model))["Pad"] == value
    with client.prepare(model) as prepared:
        y = prepared.run([variant.encode([[[[5], [6]]]])])["y"]
    assert variant.decode(y).ravel().tolist() == [10 + 8 * value, 17 + 7 * value]


def test_a_pad_does_not_fuse_across_a_change_of_zero_point(client):
    moved = QUANT8.quantized(0.25, 116).operand()  # every value is 1 more, the padding's too
    model = padded_convolution(QUANT8, lambda b, *given: b.op(Op.CAST, b.op(Op.PAD, *given), out=moved))
    with client.prepare(model) as prepared:
        y = prepared.run([QUANT8.encode([[[[4], [5]]]])])["y"]
    assert ((y.ravel() - 116) / 4).tolist() == [18, 24]


def test_float_weights_between_quantised_tensors_stay_floats(client):
    b = Network(QUANT8)
    x = b.op(Op.CONV_2D, b.op(Op.DEQUANTIZE, b.source(1, 1, 1, 2)), [[[[1000.0, 1.0]]]], [0.0], VALID, 1, 1, NONE)
    with client.prepare(b.build(y=b.op(Op.QUANTIZE, x, out=QUANT8.operand()))) as model:
        assert QUANT8.decode(model.run([QUANT8.encode([[[[0, 7]]]])])["y"]).item() == 7  # in 8 bits, 1 beside 1000 is 0


def test_a_resize_after_a_transpose_that_looks_like_a_change_of_layout(client):
    b = Builder()
    x = b.op(Op.TRANSPOSE, b.input("x", (1, 2, 2, 2)), [0, 2, 3, 1])
    values = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    with client.prepare(b.build(y=b.op(Op.RESIZE_BILINEAR, b.op(Op.ABS, x), 3, 3, True, True, False))) as model:
        y = model.run([values])["y"]
    assert y[0, 1].tolist() == [[2, 4, 6], [2.5, 4.5, 6.5], [3, 5, 7]]


AFTER_A_TRANSPOSE = [
    (Op.ADD, [np.arange(3.0), NONE], lambda x: x + np.arange(3)),
    (Op.SOFTMAX, [1.0, 1], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    (Op.REDUCE_MAX, [[0, 3], True], lambda x: x.max((0, 3), keepdims=True)),
    (Op.MEAN, [[1, 2], 1], lambda x: x.mean((1, 2), keepdims=True)),
    (Op.TILE, [[1, 2, 3, 1]], lambda x: np.tile(x, (1, 2, 3, 1))),
    (Op.PAD, [[[0, 0], [1, 0], [0, 2], [0, 0]]], lambda x: np.pad(x, [[0, 0], [1, 0], [0, 2], [0, 0]])),
    (Op.SLICE, [[0, 1, 0, 2], [-1, 2, 1, 1]], lambda x: x[:, 1:3, :1, 2:]),
    (Op.CONCATENATION, [np.ones((2, 1, 5, 3)), 1], lambda x: np.concatenate([x, np.ones((2, 1, 5, 3))], 1)),
]


@pytest.mark.parametrize(
    ("op", "settings", "meaning"), AFTER_A_TRANSPOSE, ids=[str(row[0]) for row in AFTER_A_TRANSPOSE]
)
def test_a_transposition_is_carried_past_an_operation_to_cancel_another(client, optimized, op, settings, meaning):
    b, x = Builder(), np.random.default_rng(0).random((2, 3, 4, 5), np.float32)
    y = b.op(op, b.op(Op.TRANSPOSE, b.input("x", x.shape), [0, 2, 3, 1]), *settings)
    model = b.build(y=b.op(Op.TRANSPOSE, y, [0, 3, 1, 2]))

    assert "Transpose" not in kinds(optimized(model))
    with client.prepare(model) as prepared:
        expected = meaning(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(prepared.run([x])["y"], expected, atol=1e-5)
