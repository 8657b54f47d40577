"""Every opset gets its own meaning, or a refusal that names it."""

import numpy as np
import onnx
import pytest

from nnservice import errors
from tests.engines.models import floats, load, parse

X = floats([[1, -2], [3, -4]])  # of shape [1, 2, 2]
PAIR, ONES = floats(10, 20), floats(1, 1)
STATISTICS = {"s": floats(2, 3), "b": PAIR, "m": ONES, "v": floats(3, 3)}
DOUBLED = np.repeat(X, 2, 2)

MEANINGS = [
    (3, "z = Sub(x, x) y = Softmax(z)", {}, np.full((1, 2, 2), 0.25)),
    (12, "z = Sub(x, x) y = Softmax(z)", {}, np.full((1, 2, 2), 0.25)),
    (13, "z = Sub(x, x) y = Softmax(z)", {}, np.full((1, 2, 2), 0.5)),
    (1, "z = Sub(x, x) y = LogSoftmax<axis=0>(z)", {}, np.full((1, 2, 2), np.log(0.25))),
    (11, "y = Hardmax(x)", {}, [[[0, 0], [1, 0]]]),
    (1, "y = Relu<consumed_inputs=[0]>(x)", {}, [[[1, 0], [3, 0]]]),
    (1, "y = Add<broadcast=1>(x, c)", {"c": PAIR}, [[[11, 18], [13, 16]]]),
    (6, "y = Add<broadcast=1, axis=1>(x, c)", {"c": PAIR}, [[[11, 8], [23, 16]]]),
    (6, "g = Less<broadcast=1, axis=1>(x, c) y = Cast<to=1>(g)", {"c": floats(0, 5)}, [[[0, 1], [1, 1]]]),
    (6, "y = PRelu(x, c)", {"c": PAIR}, [[[1, -20], [3, -80]]]),
    (7, "y = PRelu(x, c)", {"c": PAIR}, [[[1, -40], [3, -80]]]),
    (6, "y = BatchNormalization<is_test=1, epsilon=1.0>(x, s, b, m, v)", STATISTICS, [[[10, 7], [23, 12.5]]]),
    (9, "y = BatchNormalization<epsilon=1.0>(x, s, b, m, v)", STATISTICS, [[[10, 7], [23, 12.5]]]),
    (
        7,
        "y = BatchNormalization<spatial=0, epsilon=1.0>(x, s, b, m, v)",
        {name: np.array([value, value]) for name, value in STATISTICS.items()},
        [[[10, 15.5], [12, 12.5]]],
    ),
    (6, "d, mask = Dropout<is_test=1>(x) y = Add(d, mask)", {}, X + 1),
    (
        1,
        'h = Mul<broadcast=1>(x, c) i = Cast<to="INT32">(h) y = Cast<to="FLOAT">(i)',
        {"c": floats(0.5)},
        [[[0, -1], [1, -2]]],
    ),
    (1, "r = Relu(x) y = Clip<max=2.0>(r)", {}, [[[1, 0], [2, 0]]]),
    (1, "y = Concat(x, x)", {}, np.concatenate([X, X], 1)),
    (1, "y = GlobalLpPool<p=1.0>(x)", {}, [[[3], [7]]]),
    (1, "y = Pad<paddings=[0,0,1,0,0,0], value=9.0>(x)", {}, [[[9, 1, -2], [9, 3, -4]]]),
    (2, 'y = Pad<pads=[0,0,0,0,0,1], mode="edge">(x)', {}, [[[1, -2, -2], [3, -4, -4]]]),
    (4, "y = Reshape<shape=[0,-1]>(x)", {}, [[1, -2, 3, -4]]),
    (6, "f = Flatten(x) y = Gemm<broadcast=1, transB=1>(f, f, c)", {"c": floats(1)}, [[31]]),
    (1, "y = Selu(x)", {}, 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
    (1, "y = Slice<starts=[1], ends=[9], axes=[2]>(x)", {}, [[[-2], [-4]]]),
    (1, "a, y = Split<axis=1>(x, c)", {"c": ONES}, [[[3, -4]]]),
    (1, "y = Tile(x, n, axis)", {"n": floats(2)[0], "axis": floats(2)[0]}, np.tile(X, 2)),
    (1, "y, at = TopK<k=1>(x)", {}, [[[1], [3]]]),
    (1, "u = Unsqueeze<axes=[0]>(x) y = Upsample<height_scale=1.0, width_scale=2.0>(u)", {}, [DOUBLED]),
    (7, "y = Upsample<scales=[1.0,1.0,2.0]>(x)", {}, DOUBLED),
    (9, "y = Upsample(x, c)", {"c": floats(1, 1, 2)}, DOUBLED),
    (10, 'y = Resize<mode="linear">(x, c)', {"c": floats(1, 1, 2)}, [[[1, -0.5, -2, -2], [3, -0.5, -4, -4]]]),
    (9, "y = Scatter<axis=2>(x, at, c)", {"at": np.array([[[1]]]), "c": floats([[9]])}, [[[1, 9], [3, -4]]]),
    (10, "q = QuantizeLinear(x, c) y = DequantizeLinear(q, c)", {"c": floats(3)[0]}, [[[0, 0], [3, 0]]]),
    (
        10,
        "u = Unsqueeze<axes=[0]>(x) y = RoiAlign<sampling_ratio=1>(u, box, at)",
        {"box": floats([0, 0, 1, 1]), "at": np.array([0])},
        [[[[-0.5]]]],
    ),
]


def old_model(opset, body, constants):
    constants = {name: np.asarray(value) for name, value in constants.items()}
    model = parse(f"(float[1,2,2] x) => (float[] y) {{ {body} }}", opset, ir=3, **constants)
    for tensor in model.graph.initializer:  # as IR version 3 requires
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
@pytest.mark.parametrize(("opset", "body", "constants", "expected"), MEANINGS, ids=[f"{m[0]} {m[1]}" for m in MEANINGS])
def test_an_operator_means_what_its_opset_says(engine, opset, body, constants, expected):
    (y,) = load(old_model(opset, body, constants), engine=engine).run([X])
    assert y.shape == np.shape(expected)
    np.testing.assert_allclose(y, expected, rtol=1e-6)


def test_an_old_classifier_stays_on_onnxruntime(client):
    with client.prepare(old_model(3, "r = Relu(x) y = Softmax(r)", {})) as model:
        assert (model.engine, model.run([0 * X])["y"].ravel().tolist()) == ("onnxruntime", [0.25] * 4)
        assert "opset 3 to 11" in model.engine_reason


@pytest.mark.parametrize("engine", ["", "onnxruntime", "reference"])
@pytest.mark.parametrize(
    ("opset", "body", "constants"),
    [
        (6, "y = BatchNormalization(x, s, b, m, v)", STATISTICS),
        (6, "y = Dropout(x)", {}),
        (1, "y = GlobalLpPool<p=1.5>(x)", {}),
    ],
)
def test_what_cannot_be_upgraded_is_refused_with_its_opset(engine, opset, body, constants):
    with pytest.raises(errors.Unsupported, match=f"of opset {opset} is not supported"):
        load(old_model(opset, body, constants), engine=engine)


def test_an_experimental_operator_that_onnx_runtime_has_still_runs():
    model = old_model(8, "y = Affine<alpha=2.0, beta=1.0>(x)", {})
    assert load(model).run([X])[0].tolist() == (2 * X + 1).tolist()


def test_slices_of_a_named_axis_in_opset_10_keep_their_own_sizes():
    body = "a = Slice(x, i0, i1) b = Neg(a) y = Neg(b) c = Slice(x, i1, i3) d = Neg(c) z = Neg(d)"
    bounds = {f"i{n}": np.array([n]) for n in (0, 1, 3)}
    session = load(parse(f"(float[N] x) => (float[] y, float[] z) {{ {body} }}", 10, **bounds))
    assert [y.tolist() for y in session.run([floats(1, 2, 3)])] == [[1], [2, 3]]
    assert session.outputs[0].shape != ("N",)
