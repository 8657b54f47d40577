"""8-bit products are exact on every CPU, and float32 stays float32."""

import numpy as np
import pytest

from nnservice.engines.onnx import saturation
from tests.engines.models import load, parse

# 64 products of the largest values. Kernels that saturate get half the sum, or less.
ROWS, KERNEL = np.full((64, 16), 127, np.int8), np.full((16, 64, 1, 1), 127, np.int8)
CONSTANTS = {"s": np.array(1, np.float32), "so": np.array(16384, np.float32)}
CONSTANTS |= {"uint8_0": np.array(0, np.uint8), "int8_0": np.array(0, np.int8)}
QDQ = "a = DequantizeLinear(x, s, T_0) b = DequantizeLinear(w, s, int8_0) {} y = QuantizeLinear(c, so, T_0)"
QLINEAR = "(x, s, T_0, w, s, int8_0, so, T_0)"
PRODUCTS = {
    "QLinearMatMul": ("[4,64]", ROWS, f"y = QLinearMatMul{QLINEAR}"),
    "shared weights": ("[4,64]", ROWS, f"p = QLinearMatMul{QLINEAR} q = QLinearMatMul{QLINEAR} y = Min(p, q)"),
    "QLinearConv": ("[1,64,4,4]", KERNEL, f"y = QLinearConv{QLINEAR}"),
    "depthwise": ("[1,16,8,8]", np.full((16, 1, 8, 8), 127, np.int8), f"y = QLinearConv<group=16>{QLINEAR}"),
    "multiplier": ("[1,8,8,8]", np.full((16, 1, 8, 8), 127, np.int8), f"y = QLinearConv<group=8>{QLINEAR}"),
    "MatMul": ("[4,64]", ROWS, QDQ.format("c = MatMul(a, b)")),
    "no zero point": ("[4,64]", ROWS, QDQ.format("c = MatMul(a, b)").replace("s, int8_0) c", "s) c")),
    "transposed": ("[4,64]", ROWS.T.copy(), QDQ.format("t = Transpose(b) c = MatMul(a, t)")),
    "Gemm": ("[4,64]", ROWS, QDQ.format("c = Gemm(a, b)")),
    "Conv": ("[1,64,4,4]", KERNEL, QDQ.format("c = Conv(a, b)")),
}


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("constant", [True, False], ids=["constant", "input"])
@pytest.mark.parametrize(("kind", "top", "expected"), [("uint8", 255, 127), ("int8", 127, 63)])
@pytest.mark.parametrize("product", PRODUCTS)
def test_quantised_products_do_not_saturate(product, kind, top, expected, constant, engine):
    shape, weights, body = PRODUCTS[product]
    declared = "" if constant else f", int8{list(weights.shape)} w"
    text = f"({kind}{shape} x{declared}) => ({kind}[] y) {{ {body.replace('T_0', kind + '_0')} }}"
    session = load(parse(text, **CONSTANTS, **({"w": weights} if constant else {})), engine=engine)
    x = np.full(session.inputs[0].fixed_shape, top, kind)
    assert set(session.run([x] if constant else [x, weights])[0].flat) == {expected}  # 64 * top * 127 / 16384


@pytest.mark.parametrize("constant", [True, False], ids=["constant", "input"])
def test_integer_products_are_exact(constant):
    random = np.random.default_rng(0)
    x, w = random.integers(0, 256, (5, 64), np.uint8), random.integers(-128, 128, (64, 16), np.int8)
    text = f"(uint8[5,64] x{'' if constant else ', int8[64,16] w'}) => (int32[5,16] y) {{ y = MatMulInteger(x, w) }}"
    session = load(parse(text, **({"w": w} if constant else {})), engine="onnxruntime")
    assert np.array_equal(session.run([x] if constant else [x, w])[0], x.astype(int) @ w.astype(int))


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_eight_bit_weights_do_not_coarsen_float_activations(engine):
    text = "(float[4,64] x) => (float[4,16] y) { b = DequantizeLinear(w, s, int8_0) y = MatMul(x, b) }"
    x = np.linspace(0, 1, 256, dtype=np.float32).reshape(4, 64) ** 4
    (y,) = load(parse(text, w=ROWS, **CONSTANTS), engine=engine).run([x])
    np.testing.assert_allclose(y, x.astype(float) @ ROWS, rtol=1e-6)


@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(a) b = DequantizeLinear(w, s, int8_0) c = MatMul(t, b)",
        "b = DequantizeLinear(w, s, int8_0) t = Transpose(b) c = MatMul(t, a)",
        "q = QuantizeLinear<output_dtype=3>(a, s, int8_0) t = DequantizeLinear(q, s, int8_0) c = MatMul(t, t)",
    ],
)
def test_signed_values_that_are_quantised_again_stay_on_onnxruntime(monkeypatch, body, vnni):
    """The values are too small to saturate, so any CPU can take the path of either kind."""
    monkeypatch.setattr(saturation, "saturates", lambda: not vnni)
    nodes = f"a = DequantizeLinear(x, s, int8_0) {body} y = QuantizeLinear(c, s, int8_0)"
    session = load(parse(f"(int8[2,2] x, int8[2,2] w) => (int8[2,2] y) {{ {nodes} }}", **CONSTANTS))
    x = np.array([[1, -2], [-2, 3]], np.int8)
    assert (session.engine, session.run([x, x])[0].tolist()) == ("onnxruntime", [[5, -8], [-8, 13]])
