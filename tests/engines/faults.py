"""For each workaround of ONNX Runtime, models that it would get wrong, with their inputs and right answers."""

import math
from typing import NamedTuple

import numpy as np

from tests.engines.models import floats, parse

NAN, INF, BIG = math.nan, math.inf, 2**60


class Fault(NamedTuple):
    workaround: str
    model: object
    inputs: list
    expected: object  # the first output, or the words of a refusal
    engine: str = "onnxruntime"


FAULTS = []


def fault(workaround, body, expected, *, result=None, opset=21, engine="onnxruntime", given, **constants):
    """`given` holds the inputs, from which the signature follows. `y` has the first one's type unless `result` says."""
    given = {name: np.asarray(value) for name, value in given.items()}
    names = {"float32": "float", "float64": "double", "object": "string"}
    types = [names.get(str(x.dtype), str(x.dtype)) for x in given.values()]
    shapes = [list(x.shape) or "" for x in given.values()]
    inputs = ", ".join(f"{kind}{shape} {name}" for kind, shape, name in zip(types, shapes, given, strict=True))
    constants = {name: np.asarray(value) for name, value in constants.items()}
    model = parse(f"({inputs}) => ({result or types[0]}[] y) {{ {body} }}", opset, **constants)
    FAULTS.append(Fault(workaround, model, list(given.values()), expected, engine))


f32, u8, i8 = np.float32, np.uint8, np.int8

# Integers.
fault("sum_rounds", "y = ReduceSum(x)", [1700000000123456791], given={"x": [1700000000123456789, 2]})
fault("sum_rounds", "y = ReduceL1<axes=[1]>(x)", [[BIG + 3]], opset=13, given={"x": [[-BIG - 1, 2]]})
fault("sum_rounds", "y = ReduceSumSquare(x)", [BIG + 2**31 + 2], given={"x": [2**30 + 1, -1]})
fault("mean_rounds", "y = ReduceMean(x)", [-(2**62) - 2], given={"x": [-(2**62) - 1, -(2**62) - 3, -(2**62) - 4]})
fault("product_rounds", "y = ReduceProd(x)", r"ReduceProd beyond 2\^52", given={"x": [3037000499, 3037000497]})
fault("length_rounds", "y = ReduceL2(x)", r"ReduceL2 beyond 2\^26", given={"x": [BIG + 1]})
fault("power_rounds", "y = Pow(x, n)", [3**39, 0, -1, 3], given={"x": [3, 2, -1, 9], "n": floats(39, -1, 65, 0.5)})
fault("lowest_by_minus_one", "y = Div(x, z)", [-(2**63), -7, 3], given={"x": [-(2**63), 7, 7], "z": [-1, -1, 2]})
fault("reciprocal_times", "r = Div(one, x) y = Mul(r, z)", [[2]], given={"x": f32([2]), "z": f32([4])}, one=f32([[1]]))

# NaN.
fault("hardmax_drops_nan", "y = Hardmax(x)", [[0, 1, 0], [0, 0, 1]], given={"x": floats([1, NAN, 3], [1, 2, INF])})
for kind in ("ReduceMax", "ReduceMin"):
    fault("reduction_drops_nan", f"y = {kind}(x)", [NAN], given={"x": floats(1, NAN, 3)})
fault("reduction_drops_nan", "y = ReduceLogSumExp(x)", [NAN], given={"x": floats(INF, NAN)})
fault(
    "position_drops_nan",
    "y = ArgMax<axis=1>(x)",
    [[1], [2]],
    result="int64",
    given={"x": floats([1, NAN, 3], [1, 2, 3])},
)
fault("log_softmax_drops_nan", "y = LogSoftmax(x)", [NAN, NAN], given={"x": [1, NAN]})
fault("sign_of_nan", "y = Sign(x)", [NAN, -1], given={"x": np.float16([NAN, -2])})
pool = "y = MaxPool<kernel_shape=[2], strides=[2]>(x)"
fault("pool_drops_nan", pool, [[[NAN, NAN, -INF, 2]]], given={"x": floats([[1, NAN, NAN, 1, -INF, -INF, 1, 2]])})
fault("pool_drops_nan", "y = GlobalMaxPool(x)", [[[NAN]]], given={"x": floats([[1, NAN, 3]])})
scatter = 'y = ScatterElements<reduction="max">(x, at, new)'
fault(
    "scatter_drops_nan", scatter, [NAN, NAN, 5], given={"x": floats(1, NAN, 1), "new": floats(NAN, 1, 5)}, at=[0, 1, 2]
)

# Other kernels.
wave = np.random.default_rng(0).standard_normal(400, f32)
spectrum = np.fft.fft(wave.astype(float)).view(float).reshape(1, 400, 2)
fault("inexact_transform", "y = DFT(x)", spectrum, given={"x": wave.reshape(1, -1, 1)})
stft = "y = STFT<onesided=0>(x, step, window)"
fault("inexact_transform", stft, [spectrum], given={"x": wave.reshape(1, -1, 1)}, step=1, window=np.ones(400, f32))
fault("no_booleans", "y = ReduceMax(x)", [False], given={"x": np.zeros(0, bool)})
fault("no_booleans", "y = ReduceMin(x)", [True], given={"x": np.zeros(0, bool)})
lower = 'y = StringNormalizer<case_change_action="LOWER">(x)'
fault("missing_locale", lower, ["cat", "été"], given={"x": np.array(["Cat", "ÉTÉ"], object)})
pool = 'y = AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)'
fault("dilated_average", pool, [[[2, 2, 3, 3]]], engine="reference", given={"x": floats([[1, 2, 3, 4]])})
row, SAME = {"x": floats([[1, 2, 3, 4]])}, 'kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"'
fault("dilated_same", f"y = Conv<{SAME}>(x, w)", [[[2, 4, 6, 3]]], given=row, w=floats([[1, 1]]))
fault("dilated_same", f"c = Conv(x, w) y = MaxPool<{SAME}>(c)", [[[2, 3, 4, 3]]], given=row, w=floats([[1]]))
strided = f"y = Conv<{SAME}, strides=[2]>(x, w)"
fault("dilated_same_with_strides", strided, [[[4, 3]]], engine="reference", given=row, w=floats([[1, 1]]))
add = 'y = ScatterElements<reduction="add">(x, at, x)'
fault("scatter_in_float16", add, [4, 2], given={"x": np.float16([1, 2])}, at=[0, 0])
one = np.ones((1,) * 6, f32)
fault("pool_of_high_rank", "y = GlobalMaxPool(x)", one, engine="reference", given={"x": one})
unpool = "y = MaxUnpool<kernel_shape=[1,1,1,2]>(x, at)"
fault("pool_of_high_rank", unpool, one * [0, 1], engine="reference", given={"x": one}, at=one.astype(int))
fault(
    "zero_point_per_channel",
    'y = ConvInteger(x, w, "", zeros)',
    [[[[8]], [[6]]]],
    result="int32",
    engine="reference",
    given={"x": u8([[[[2]]]])},
    w=u8([[[[5]]], [[[5]]]]),
    zeros=u8([1, 2]),
)
scores = 'a, "", "", y = Attention<is_causal=1, qk_matmul_output_mode=2>(x, x, x)'
fault("masked_scores", scores, [[[[1, -INF], [2, 4]]]], opset=23, engine="reference", given={"x": floats([[[1], [2]]])})
keys = {"q": floats([[[0]]]), "v": floats([[[2], [4], [9]]]), "m": floats([0, 0])}
fault("short_mask", "y = Attention(q, v, v, m)", [[[[3]]]], opset=24, engine="reference", given=keys)

# Rewrites of float graphs.
fault(
    "expand_to_nothing",
    "a = Abs(x) e = Expand(a, to) y = Neg(e)",
    np.zeros((2, 0)),
    given={"x": floats([1], [2])},
    to=[2, 0],
)
product = "t = Transpose(a) y = MatMul(t, v)"
fault("transposed_product", product, [30, 41, 52], given={"a": floats([0, 1, 2], [3, 4, 5]), "v": floats(1, 10)})
fault(
    "gelu_of_a_scalar",
    "d = Div(x, root) e = Erf(d) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)",
    [0.8413447],
    given={"x": f32(1)},
    root=floats(2**0.5),
    one=f32(1),
    half=f32(0.5),
)
NORM = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, epsilon)
    s = Sqrt(e) n = Div(d, s) w = Mul(n, scale) y = Add(w, bias)"""
WEIGHTS = {"two": f32(2), "epsilon": f32(3), "scale": floats(2, 4), "bias": floats(10, 20)}
rows = {"x": floats([1, 3], [7, 5])}  # fused as a layer norm, these give [[9, 22], [11, 18]]
for body, expected in (
    (NORM.replace("Sub(x, m)", "Sub(m, x)"), [[11, 18], [9, 22]]),
    (NORM.replace("Div(d, s)", "Div(s, d)"), [[6, 28], [14, 12]]),
):
    fault("not_a_layer_norm", body, expected, opset=13, given=rows, **WEIGHTS)
skip = "s = Add(x, z) y = LayerNormalization<epsilon=3.0>(s, scale, bias)"
halves = {"x": floats([[1, 3]]), "z": floats([[0, 0]])}
fault("not_a_row_norm", skip, [[[9, 12]]], given=halves, scale=floats(2, 4), bias=floats(10))
columns = {"x": floats([[1], [3]]), "z": floats([[0], [0]])}
skip = skip.replace("<", "<axis=1, ")
fault("not_a_row_norm", skip, [[[9], [11]]], given=columns, scale=floats(2), bias=floats(10))
# Every score is 0, so a mask of [1, 2] gives each token the value of the second: [2, -2] in place of the mean of 0.
ATTENTION = """m0 = ReduceMean<axes=[-1]>(x) d0 = Sub(x, m0) p0 = Pow(d0, two) v0 = ReduceMean<axes=[-1]>(p0)
    e0 = Add(v0, tiny) s0 = Sqrt(e0) n0 = Div(d0, s0) w0 = Mul(n0, ones) n = Add(w0, zeros)
    qm = MatMul(n, none) qa = Add(qm, zeros) qr = Reshape(qa, heads) q = Transpose<perm=[0,2,1,3]>(qr)
    km = MatMul(n, same) ka = Add(km, zeros) kr = Reshape(ka, heads) k = Transpose<perm=[0,2,3,1]>(kr)
    vm = MatMul(n, twice) va = Add(vm, zeros) vr = Reshape(va, heads) v = Transpose<perm=[0,2,1,3]>(vr)
    u1 = Unsqueeze<axes=[1]>(mask) u2 = Unsqueeze<axes=[2]>(u1) c = Cast<to=1>(u2) off = Sub(one, c) add = Mul(off, low)
    qk = MatMul(q, k) d = Div(qk, root) s = Add(d, add) p = Softmax<axis=3>(s) pv = MatMul(p, v)
    t = Transpose<perm=[0,2,1,3]>(pv) r = Reshape(t, width) om = MatMul(r, same) oa = Add(om, zeros) y = Add(oa, n)"""
fault(
    "mask_of_any_numbers",
    ATTENTION,
    [[[1, -1], [3, -3]]],
    opset=12,
    given={"x": floats([[1, 3], [7, 5]]), "mask": [[1, 2]]},
    ones=floats(1, 1),
    zeros=floats(0, 0),
    one=f32(1),
    two=f32(2),
    tiny=f32(1e-12),
    none=np.zeros((2, 2), f32),
    same=np.eye(2, dtype=f32),
    twice=2 * np.eye(2, dtype=f32),
    heads=[0, 0, 1, 2],
    width=[0, 0, 2],
    low=f32(-10000),
    root=f32(2**0.5),
)
for value in FAULTS[-1].model.graph.input:  # with fixed shapes, other rewrites come first
    value.type.tensor_type.shape.dim[0].dim_param = "batch"

# Rewrites of quantised graphs.
GRIDS = {"one": f32(1), "half": f32(0.5), "fine": f32(0.02), "zero": u8(0), "signed": i8(0)}
two = """a = QuantizeLinear(x, half, zero) b = DequantizeLinear(a, half, zero)
    c = QuantizeLinear(b, fine, zero) d = DequantizeLinear(c, fine, zero) y = Neg(d)"""
fault("two_grids", two, [-0.5], given={"x": floats(0.3)}, **GRIDS)
softmax = "a = DequantizeLinear(x, one, zero) s = Softmax(a) y = QuantizeLinear(s, step, zero)"
fault("coarse_softmax", softmax, [8, 8, 8], given={"x": u8([0, 0, 0])}, step=f32(0.0437), **GRIDS)
fault(
    "quantized_choice",
    """q = QuantizeLinear(x, half, signed) a = DequantizeLinear(q, half, signed) b = DequantizeLinear(z, one, given)
    w = Where(first, a, b) r = QuantizeLinear(w, one, signed) y = DequantizeLinear(r, one, signed)""",
    [-2, 7],
    opset=19,
    given={"x": floats(-2, -2), "z": u8([7, 7]), "given": u8(0), "first": [True, False]},
    **GRIDS,
)
DATA = "a = DequantizeLinear(x, one, zero) {} y = QuantizeLinear(c, one, zero)"
for body, x, expected, constants in (
    # Quantised, the small weight would be 0.
    ("c = Gemm(a, w)", [[0, 200]], [[40]], {"w": floats([100], [0.2])}),
    (
        "v = DequantizeLinear(w, one, zero) b = DequantizeLinear(counts, half) c = Gemm(a, v, b)",
        [[1, 2]],
        [[53]],
        {"w": u8([[1], [1]]), "counts": np.int32([100])},
    ),
):
    fault("product_off_the_grid", DATA.format(body), expected, given={"x": u8(x)}, **GRIDS, **constants)
fault(
    "product_off_the_grid",
    "a = DequantizeLinear(x, one, zero) v = DequantizeLinear<axis=0>(w, scales, zeros) y = MatMul(a, v)",
    [[21, 21]],
    result="float",
    given={"x": u8([[1, 2]])},
    w=u8([[1, 1], [1, 1]]),
    scales=floats(1, 10),
    zeros=u8([0, 0]),
    **GRIDS,
)
fault(
    "scales_that_broadcast",
    "p = MatMulInteger(x, w) c = Cast<to=1>(p) s = Mul(step, scales) y = Mul(c, s)",
    [[[3, 6]]],
    result="float",
    given={"x": u8([[1, 2]]), "step": f32(1)},
    w=u8([[1, 1], [1, 1]]),
    scales=floats([[1, 2]]),
)
