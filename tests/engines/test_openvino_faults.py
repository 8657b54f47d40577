"""What OpenVINO gets wrong when it is left alone is answered rightly, or refused by name."""

import numpy as np
import psutil
import pytest

from nnservice import errors
from nnservice.engines import Options, open_compiled
from nnservice.model import Activation, Builder, Op
from tests.differential import search
from tests.engines.models import floats, load, parse

pytest.importorskip("openvino")

NAN, INF = np.nan, np.inf
TYPES = {"float32": "float"}


def model_of(body, inputs, y, opset=21, **constants):
    """Its inputs are a, b, ..., and its output is y."""

    def typed(name, array):
        return f"{TYPES.get(array.dtype.name, array.dtype.name)}[{','.join(map(str, array.shape))}] {name}"

    arguments = ", ".join(typed(name, array) for name, array in zip("abc", inputs, strict=False))
    text = f"({arguments}) => ({typed('y', y)}) {{ {body} }}".replace("[] ", " ")
    return parse(text, opset, **{name: np.asarray(value) for name, value in constants.items()})


def check(client, body, inputs, y, **constants):
    with client.prepare(model_of(body, inputs, y, **constants), engine="openvino") as model:
        found = model.run(inputs)["y"]
    assert (found.shape, found.dtype) == (y.shape, y.dtype)
    np.testing.assert_allclose(found, y, rtol=1e-5 if y.dtype.kind == "f" else 0)


@pytest.mark.parametrize(
    ("dtype", "body", "small", "y", "large"),
    [
        ("int32", "y = Mod(a, k)", [6789, -7], [789, 993], [123456789, 0]),
        ("int32", "y = Div(a, k)", [6789, -1500], [6, -1], [16777217, 0]),
        ("int32", "y = Relu(a)", [5, -5], [5, 0], [123456789, 0]),
        ("int32", "y = ReduceSum(a)", [5, 6], [11], [16777215, 2]),
        ("int32", "y = ReduceMax(a)", [5, 6], [6], [123456789, 0]),
        ("int32", "y = MatMul(a, a)", [3, 4], 25, [4097, 0]),
        ("int32", "e = Constant<value_float=2.0>() y = Pow(a, e)", [3, -4095], [9, 16769025], [4735, 0]),
        ("int64", "e = Constant<value_float=2.0>() y = Pow(a, e)", [3, -4095], [9, 16769025], [4735, 0]),
        ("int64", "y = Mul(a, a)", [3, -40000], [9, 1600000000], [70000, 0]),
        ("int64", "y = ReduceProd(a)", [3, 4], [12], [70000, 70000]),
        ("int64", "y = Add(a, a)", [3, 4], [6, 8], [1 << 30, 0]),
        ("uint64", "y = Sub(a, k)", [1000, 1001], [0, 1], [999, 1000]),
        ("uint8", "y = Add(a, a)", [3, 127], [6, 254], [128, 0]),
        ("int64", "h = Cast<to=5>(a) y = Cast<to=7>(h)", [3, -4], [3, -4], [40000, 0]),
    ],
)
def test_integers_are_exact_or_the_operation_is_named(client, dtype, body, small, y, large):
    small, y, large = (np.array(values, dtype) for values in (small, y, large))
    with client.prepare(model_of(body, [small], y, k=np.array(1000).astype(dtype)), engine="openvino") as model:
        with pytest.raises(errors.Unsupported, match=r"OpenVINO cannot \w+ \w+ '\w+' exactly"):
            model.run([large])
        assert model.run([small])["y"].tolist() == y.tolist()


def test_a_constant_beyond_int32_is_not_saturated(client):
    index, table = np.array([0]), np.array([7, 1 << 40])
    with client.prepare(model_of("y = Gather(k, a)", [index], index, k=table), engine="openvino") as model:
        assert model.run([index])["y"] == 7
        with pytest.raises(errors.Unsupported, match="Gather"):
            model.run([index + 1])


@pytest.mark.parametrize(("operator", "shape"), [("Gather", (2,)), ("GatherElements", (2,)), ("GatherND", (2, 1))])
def test_an_index_out_of_range_is_the_callers_error(client, operator, shape):
    table, good = floats(1, 2, 3), np.reshape([2, -3], shape)
    with client.prepare(model_of(f"y = {operator}(a, b)", [table, good], table[:2]), engine="openvino") as model:
        for index in 3, -4:
            with pytest.raises(errors.InvalidArgument, match=operator):
                model.run([table, np.reshape([0, index], shape)])
        assert model.run([table, good])["y"].tolist() == [3, 1]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failure_inside_a_small_model_is_reported(threads):
    inputs = [floats(1, 2, 3), np.array([7]), floats(9)]
    session = load(model_of("y = ScatterElements(a, b, c)", inputs, inputs[0]), engine="openvino", threads=threads)
    for each in session, open_compiled(session.export(), Options(threads=threads)):
        with pytest.raises(errors.InvalidArgument, match="Scatter"):
            each.run(inputs)


def test_guards_reach_into_loops_and_branches_and_survive_the_cache():
    squaring = "s (int64 i, bool go, int64[1] v) => (bool on, int64[1] w) { on = Identity(go) w = Mul(v, v) }"
    branches = (
        "then_branch = t () => (int64[1] p) { p = Loop<body = " + squaring + ">(b, yes, a) },"
        "else_branch = e () => (int64[1] q) { q = Identity(a) }"
    )
    inputs = [np.array([3]), np.array(0), np.array(True)]
    source = load(model_of(f"y = If<{branches}>(c)", inputs, inputs[0], yes=True), engine="openvino")
    session = open_compiled(source.export(), Options())

    def run(count, taken=True):
        return session.run([np.array([3]), np.array(count), np.array(taken)])[0].item()

    assert [run(0), run(4), run(5, False)] == [3, 3**16, 3]
    with pytest.raises(errors.Unsupported, match="Multiply"):
        run(5)
    assert run(1) == 9


def test_arithmetic_on_shapes_and_indices_runs(client):
    body = """s = Shape(x) n = ReduceProd(s) half = Div(n, two) shape = Concat<axis=0>(two, half)
        rows = Reshape(x, shape) last = Sub(half, one) tail = Slice(rows, last, end, one)
        at = Mod(i, two) y = Gather(tail, at)"""
    constants = {"one": np.array([1]), "two": np.array([2]), "end": np.array([2**63 - 1])}
    model = parse(f"(float[N,M] x, int64[2] i) => (float[2,1] y) {{ {body} }}", **constants)
    with client.prepare(model, engine="openvino") as prepared:
        assert prepared.run([floats(*range(12)).reshape(3, 4), np.array([7, 4])])["y"].tolist() == [[11], [5]]


def test_division_truncates_bytes_and_constants(client):
    check(client, "y = Div(a, k)", [np.uint8([5, 200])], np.uint8([1, 66]), k=np.uint8([3, 3]))
    check(client, "q = Div(m, k) y = Add(a, q)", [np.array([0, 0])], np.array([-3, 3]), m=[-7, 7], k=2)


@pytest.mark.parametrize(
    ("body", "x", "y"),
    [
        ("y = ReduceMax(a)", [1, NAN, 3], [NAN]),
        ("y = ReduceMin(a)", [INF, INF], [INF]),
        ("y = Relu(a)", [NAN, -1, 2], [NAN, 0, 2]),
        ("y = Exp(a)", [NAN, 0], [NAN, 1]),
        ("y = Clip(a, zero, two)", [NAN, -1, 3], [NAN, 0, 2]),
        ("y = Softmax(a)", [[1, NAN], [-INF, 1]], [[NAN, NAN], [0, 1]]),
        ("y = MaxPool<kernel_shape=[2], strides=[2]>(a)", [[[1, NAN, -INF, -INF, 1, 2]]], [[[NAN, -INF, 2]]]),
        ("i = ArgMax(a) y = Cast<to=1>(i)", [1, NAN, 3], [1]),
        ("y = ReduceLogSumExp(a)", [INF, 1], [INF]),
        ("y = ThresholdedRelu(a)", [NAN, -INF, 2], [0, 0, 2]),
        ("n = Neg(a) f = IsNaN(n) y = Where(f, two, n)", [1, NAN], [-1, 2]),
        ("n = Neg(a) f = IsInf<detect_negative=0>(n) y = Where(f, two, n)", [1, INF, -INF], [-1, -INF, 2]),
        ("n = Neg(a) f = Cast<to=9>(n) y = Where(f, two, zero)", [NAN, 0], [2, 0]),
        ("p = MatMul(a, a) r = Sqrt(p) y = Relu(r)", [[0, -1], [1, 0]], [[NAN, 0], [0, NAN]]),
    ],
)
def test_nan_and_infinity_are_kept(client, body, x, y):
    check(client, body, [np.float32(x)], np.float32(y), zero=np.float32(0), two=np.float32(2))


def test_a_nan_that_a_fused_activation_would_drop_is_refused(client):
    x = floats([1, -2])
    model = model_of("p = MatMul(a, w) y = Relu(p)", [x], x, w=np.eye(2, dtype=np.float32))
    with client.prepare(model, engine="openvino") as prepared:
        for value, word in (NAN, "NaN"), (INF, "an infinity"):
            with pytest.raises(errors.Unsupported, match=f"input 'a' holds {word}, and OpenVINO's Relu 'y'"):
                prepared.run([floats([1, value])])
        assert prepared.run([x])["y"].tolist() == [[1, 0]]


@pytest.mark.parametrize("width", [2, 100])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("weight", [NAN, INF])
def test_a_nan_that_comes_from_the_weights_is_kept(client, weight, dtype, width):
    x, w, y = np.zeros((1, width), dtype), np.eye(width, dtype=dtype), np.zeros((1, width), dtype)
    w[0, 0], y[0, 0] = weight, NAN
    check(client, "p = MatMul(a, w) y = Relu(p)", [x], y, w=w)


def test_a_nan_that_an_infinite_bias_makes_in_the_next_convolution_is_kept(client):
    body = "c = Conv(a, w, k) r = Relu(c) d = Conv(r, v) y = Relu(d)"
    constants = {"w": floats([[1]], [[1]]), "k": floats(INF, INF), "v": floats([[1], [-1]])}
    check(client, body, [floats([[1, 2]])], floats([[NAN, NAN]]), **constants)


def test_a_mask_of_minus_infinity_is_taken(client):
    body = "p = MatMul(a, a) m = Add(p, b) s = Softmax(m) o = MatMul(s, a) y = Relu(o)"
    check(client, body, [floats([1, 2], [3, 4]), floats(0, -INF)], floats([1, 2], [1, 2]))


PIXELS = floats(*range(16)).reshape(1, 1, 4, 4)
SAMPLED = floats([0, 0, 0], [0, 5, 7], [0, 13, 15]).reshape(1, 1, 3, 3)


@pytest.mark.parametrize(
    "body", ["y = Conv<strides=[2,2], pads=[1,1,1,1]>(a, w)", "p = Pad(a, pads) y = Conv<strides=[2,2]>(p, w)"]
)
def test_a_padded_pointwise_convolution_with_a_stride(client, body):
    check(client, body, [PIXELS], SAMPLED, w=np.ones((1, 1, 1, 1), np.float32), pads=[0, 0, 1, 1] * 2)


@pytest.mark.parametrize("body", ["y = Conv<pads=[0,3,0,0]>(a, w)", "p = Pad(a, pads) y = Conv<pads=[0,1,0,0]>(p, w)"])
def test_padding_that_is_wider_than_the_kernel(client, body):
    padded = np.pad(PIXELS, [(0, 0)] * 3 + [(3, 0)])
    y = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3)).sum((4, 5))
    check(client, body, [PIXELS], y, w=np.ones((1, 1, 2, 2), np.float32), pads=[0, 0, 0, 2, 0, 0, 0, 0])


def test_the_same_convolution_after_nnapi_pad(client):
    b = Builder()
    padded = b.op(Op.PAD, b.input("x", (1, 4, 4, 1)), [[0, 0], [1, 1], [1, 1], [0, 0]])
    y = b.op(Op.CONV_2D, padded, np.ones((1, 1, 1, 1), np.float32), floats(0), 0, 0, 0, 0, 2, 2, Activation.NONE)
    with client.prepare(b.build(y=y), engine="openvino") as model:
        assert model.run([PIXELS.reshape(1, 4, 4, 1)])["y"].ravel().tolist() == SAMPLED.ravel().tolist()


def test_a_padding_value_may_be_an_input(client):
    check(client, "y = Pad(a, pads, b)", [floats(1, 2), np.array(7, np.float32)], floats(7, 1, 2), pads=[1, 0])


def test_a_formula_that_is_nearly_gelu_keeps_its_constants(client):
    x = floats(-2, -0.5, 1)
    body = """c = Pow(a, three) d = Mul(c, k) e = Add(a, d) f = Mul(r, e) t = Tanh(f) u = Add(one, t)
        h = Mul(half, a) y = Mul(h, u)"""
    constants = {"three": 3, "k": 0.045, "r": 0.8, "one": 1, "half": 0.5}
    y = 0.5 * x * (1 + np.tanh(0.8 * (x + 0.045 * x.astype(float) ** 3)))
    model = model_of(body, [x], x, **{name: np.float32(value) for name, value in constants.items()})
    with client.prepare(model, engine="openvino") as prepared:
        np.testing.assert_allclose(prepared.run([x])["y"], y, atol=2e-6)


def test_vectors_keep_their_rank(client):
    check(client, "y = MatMulInteger(a, w)", [np.uint8([1, 2])], np.int32([7, 10]), w=np.int8([[1, 2], [3, 4]]))
    x = floats(1, 2, 3, 4).reshape(1, 4, 1)
    check(client, "p = MatMul(a, w) y = Mul(p, k)", [x], floats([6, 12, 18, 24]), w=floats(2), k=np.float32(3))


def test_a_scale_for_each_pixel_stays_out_of_the_kernel(client):
    x, w = np.ones((1, 3, 3), np.float32), np.tile(floats(1, 10, 100), (3, 1, 1))
    body = "m = Mul(a, k) y = Conv<group=3, pads=[1,0], strides=[2]>(m, w)"
    check(client, body, [x], floats([[210], [540], [870]]), w=w, k=floats(*range(1, 10)).reshape(3, 3))


@pytest.mark.parametrize(
    ("activation", "y"),
    [
        ("y = Abs(p)", 1),
        ("y = HardSwish(p)", -1 / 3),
        ("s = Sigmoid(p) y = Mul(p, s)", -1 / (1 + np.e)),
        ("i = Transpose(p) y = LeakyRelu<alpha=-2.0>(i)", 2),
    ],
)
def test_an_activation_stays_after_a_pool(client, activation, y):
    body = f"c = Conv(a, w) p = MaxPool<kernel_shape=[1,2]>(c) {activation}"
    check(client, body, [floats([[[-4, -1]]])], floats([[[y]]]), w=floats([[[1]]]))


CUBE, CHANNELS = floats(*range(64)).reshape(4, 4, 4), floats(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("body", "y"),
    [
        ("r = ReduceSum<keepdims=0>(a, last) y = Add(r, k)", CUBE.sum(2) + CHANNELS),
        ("r = ReduceL1<keepdims=0>(a, last) n = Neg(r) y = PRelu(n, k)", -CUBE.sum(2) * CHANNELS),
        ("r = ReduceSum(a, first) t = Relu(r) y = Mul(t, column)", CUBE.sum(0)[None] * CHANNELS[:, None]),
        ("r = GlobalAveragePool(a) y = Mul(r, column)", (CUBE.mean(2) * CHANNELS)[..., None]),
        (
            "r = GlobalAveragePool(a) y = BatchNormalization<epsilon=0.0>(r, k, k, k, k)",
            ((CUBE.mean(2) - CHANNELS) * np.sqrt(CHANNELS) + CHANNELS)[..., None],
        ),
    ],
)
def test_a_constant_after_a_reduction_keeps_its_axis(client, body, y):
    check(client, body, [CUBE], y, k=CHANNELS, column=CHANNELS[:, None], first=[0], last=[2])


def test_a_constant_after_a_product_keeps_its_axis(client):
    text = "(float[N,4,4,4] a) => (float[N,4,4,4] y) { p = MatMul(a, w) y = Add(p, k) }"
    k = CHANNELS.reshape(4, 1, 1)
    with client.prepare(parse(text, w=np.eye(4, dtype=np.float32), k=k), engine="openvino") as model:
        assert model.run([CUBE[None]])["y"].tolist() == (CUBE[None] + k).tolist()


def test_a_free_batch_is_broadcast_to_that_of_the_weights(client):
    model = parse("(float[N,4,4] a) => (float[4,4,4] y) { y = MatMul(a, w) }", w=CUBE)
    with client.prepare(model, engine="openvino") as prepared:
        for x in CUBE[:1], CUBE:
            assert prepared.run([x])["y"].tolist() == (x @ CUBE).tolist()


def test_quantization_keeps_its_axis(client):
    body = "c = Conv(a, w) q = QuantizeLinear<axis=2>(c, s, z) y = DequantizeLinear<axis=2>(q, s, z)"
    scales, x = floats(1, 3, 5, 7), CUBE[:1]
    constants = {"w": np.eye(4, dtype=np.float32)[..., None], "s": scales, "z": np.zeros(4, np.uint8)}
    check(client, body, [x], np.round(x / scales) * scales, **constants)


def test_a_scatter_that_keeps_the_larger_keeps_nan(client):
    body = 'y = ScatterElements<reduction="max">(a, i, b)'
    check(client, body, [floats(1, NAN, 1), floats(NAN, 5, 5)], floats(NAN, NAN, 5), i=[0, 1, 2])


def test_weights_may_have_a_scale_for_each_input(client):
    body = "k = DequantizeLinear<axis=1>(w, s, z) y = Gemm<transB=1>(a, k)"
    constants = {"w": np.full((4, 4), 129, np.uint8), "s": floats(1, 2, 3, 4), "z": np.full(4, 128, np.uint8)}
    check(client, body, [np.ones((4, 4), np.float32)], np.full((4, 4), 10, np.float32), **constants)


def test_a_second_bias_does_not_replace_the_first():
    text = "(float[1,N] a) => (float[?,?] y) { g = Gemm(a, w, c) t = Transpose(g) y = Sub(t, d) }"
    model = parse(text, w=floats([1], [1]), c=floats([10]), d=floats(100))
    assert load(model, engine="openvino").run([floats([1, 2])])[0].tolist() == [[-87]]


def test_attention_whose_queries_are_not_transposed(client):
    numbers = np.random.default_rng(0)
    x, *weights = (numbers.normal(size=shape).astype(np.float32) for shape in [(1, 2, 8), (8, 8), (8, 8), (8, 8)])
    body = """q0 = MatMul(a, wq) q1 = Add(q0, bias) q = Reshape(q1, heads)
        k0 = MatMul(a, wk) k1 = Add(k0, bias) k2 = Reshape(k1, heads) k = Transpose<perm=[0,2,3,1]>(k2)
        v0 = MatMul(a, wv) v1 = Add(v0, bias) v2 = Reshape(v1, heads) v = Transpose<perm=[0,2,1,3]>(v2)
        p = MatMul(q, k) d = Div(p, four) s = Softmax(d) o = MatMul(s, v) y = Transpose<perm=[0,2,1,3]>(o)"""
    q, k, v = ((x.astype(float) @ w + 1).reshape(1, 2, 2, 4) for w in weights)
    scores = np.exp(q @ k.transpose(0, 2, 3, 1) / 4)
    y = (scores / scores.sum(-1, keepdims=True) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    constants = dict(zip(("wq", "wk", "wv"), weights, strict=True), bias=floats(*[1] * 8), four=np.float32(4))
    check(client, body, [x], y.astype(np.float32), heads=[1, 2, 2, 4], **constants)


def test_layer_normalization_broadcasts_its_scale(client):
    check(client, "y = LayerNormalization<epsilon=0.0>(a, k)", [floats([1, 3])], floats([-2, 2]), k=floats(2))


def test_sixteen_bits_before_a_convolution_are_kept(client):
    body = "q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) k = DequantizeLinear(w, s) y = Conv(d, k)"
    x, w = np.full((1, 32, 1), 300, np.float32), np.full((1, 32, 1), 2, np.int8)
    check(client, body, [x], floats([[9600]]), s=np.float32(0.5), z=np.uint16(137), w=w)


def test_float64_inside_a_model_is_refused(client):
    model = model_of("d = Cast<to=11>(a) e = Add(d, k) y = Cast<to=1>(e)", [floats(1)], floats(1), k=1e9)
    with pytest.raises(errors.Unsupported, match="float64"):
        client.prepare(model, engine="openvino")


def test_erf_of_integers_is_refused(client):
    with pytest.raises(errors.Unsupported, match="Erf 'y' on integers"):
        client.prepare(model_of("y = Erf(a)", [np.int32([1])], np.int32([0]), opset=11), engine="openvino")


def test_an_input_of_unknown_rank_is_refused_by_name():
    with pytest.raises(errors.Unsupported, match="input 'x' has no declared rank"):
        load(parse("(float[] x) => (float[] y) { y = Relu(x) }"), engine="openvino")


def test_random_graphs_are_answered_rightly_or_refused():
    verdicts = {seed: search.judge(seed, "openvino") for seed in range(120)}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.kind not in ("right", "refused")} == {}
    assert sum(verdict.kind == "right" for verdict in verdicts.values()) > 60


def test_new_input_shapes_do_not_grow_the_worker(client, daemon):
    weights = np.ones((16, 16, 3, 3), np.float32)
    text = "(float[1,16,H,W] x) => (float[1,16,?,?] y) { c = Conv<pads=[1,1,1,1]>(x, w) y = Tanh(c) }"
    with client.prepare(parse(text, w=weights), engine="openvino", threads=1) as model:
        worker, sizes = psutil.Process(daemon.worker_of(model)), []
        for heights in range(1, 21), range(21, 31):
            for height in heights:
                for width in range(1, 31):
                    model.run([np.zeros((1, 16, height, width), np.float32)])
            memory = worker.memory_info()
            sizes.append(memory.rss - memory.shared)  # without the client's pools
    assert sizes[1] - sizes[0] < 20 << 20
