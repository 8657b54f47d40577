"""Valid models that ONNX Runtime alone gets wrong, and the speed that other models keep."""

import faulthandler
import multiprocessing

import numpy as np
import onnx
import pytest

from nnservice import errors
from nnservice.engines.onnxruntime.workarounds import WORKAROUNDS
from tests.engines.faults import FAULTS, GRIDS, NORM, WEIGHTS
from tests.engines.models import floats, load, parse

each_fault = pytest.mark.parametrize("fault", FAULTS, ids=[fault.workaround for fault in FAULTS])


def check(run, expected):
    if isinstance(expected, str):
        with pytest.raises(errors.Unsupported, match=expected):
            run()
        return
    actual = run()
    assert actual.shape == np.shape(expected)
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-9)
    else:
        assert actual.tolist() == expected


def test_every_workaround_has_a_model_that_shows_its_fault():
    assert {fault.workaround for fault in FAULTS} == set(WORKAROUNDS)


@each_fault
def test_the_answer_is_right(client, fault):
    with client.prepare(fault.model) as model:
        assert model.engine == fault.engine
        check(lambda: model.run(fault.inputs)["y"], fault.expected)


def check_without_its_workaround(fault):
    faulthandler.disable()
    del WORKAROUNDS[fault.workaround]
    check(lambda: load(fault.model, engine="onnxruntime").run(fault.inputs)[0], fault.expected)


@pytest.mark.testbed
@each_fault
def test_the_workaround_is_still_needed(fault):
    """For a new version of ONNX Runtime. Some faults depend on the CPU or the locales, and some crash the process."""
    child = multiprocessing.get_context("fork").Process(target=check_without_its_workaround, args=(fault,))
    child.start()
    child.join()
    assert child.exitcode != 0


def test_a_reciprocal_of_integers_is_rounded_before_the_product(client):
    model = parse("(int64[2] x, int64[2] z) => (int64[2] y) { r = Div(one, x) y = Mul(r, z) }", one=np.array([1]))
    with client.prepare(model) as prepared:
        assert prepared.run([np.array([3, 1]), np.array([20, 20])])["y"].tolist() == [0, 20]


def test_branches_and_functions_are_mended_too(client):
    functions = '<domain: "own", opset_import: ["": 21]> Total <keep: int = 0> (a) => (b) '
    functions += "{ b = ReduceSum<keepdims: int = @keep>(a) }"
    branches = "then_branch = a () => (int64 t) { t = own.Total(x) }, else_branch = b () => (int64 e) { e = Size(x) }"
    model = parse(f"(int64[2] x, bool c) => (int64 y) {{ y = If(c) <{branches}> }} {functions}", domains=', "own": 1')
    with client.prepare(model) as prepared:
        assert prepared.run([np.array([2**60, 1]), np.array(True)])["y"].tolist() == 2**60 + 1


def test_values_behind_an_operator_of_onnx_runtime_are_mended_too(client):
    body = "g = com.microsoft.QuickGelu(x) m = ReduceMax(g) y = IsNaN(m)"
    with client.prepare(parse(f"(float[3] x) => (bool[1] y) {{ {body} }}", domains=', "com.microsoft": 1')) as model:
        assert model.run([floats(1, np.nan, 3)])["y"].tolist() == [True]


def test_weights_in_a_branch_do_not_saturate():
    product = "p = MatMulInteger(x, w)"
    branches = f"then_branch = a () => (int32[] p) {{ {product} }}, else_branch = b () => (int32[] p) {{ {product} }}"
    text = f"(uint8[1,64] x, bool c) => (int32[] y) {{ y = If(c) <{branches}> }}"
    session = load(parse(text, w=np.full((64, 16), 127, np.int8)))
    assert set(session.run([np.full((1, 64), 255, np.uint8), np.array(True)])[0].flat) == {64 * 255 * 127}


def test_a_graph_that_an_optimiser_breaks_runs_unoptimised_and_says_so():
    body = """p = Pow(x, three) a = Mul(p, small) b = Add(a, x) c = Mul(b, root) t = Tanh(c) u = Add(t, one)
        h = Mul(half, x) g = Mul(h, u) y = Mul(h, g)"""
    numbers = {"three": 3, "small": 0.044715, "root": 0.7978846, "one": 1, "half": 0.5}
    constants = {name: np.array(value, np.float32) for name, value in numbers.items()}
    session = load(parse(f"(float[1] x) => (float[1] y) {{ {body} }}", 17, **constants))
    assert (session.engine, "without graph optimisation" in session.warnings[0]) == ("onnxruntime", True)
    assert session.run([floats(10)])[0].tolist() == [50]


QUANTIZED = """a = DequantizeLinear(x, fine, zero) v = DequantizeLinear(w, fine, zero) {} c = Gemm(a, v, b)
    y = QuantizeLinear(c, half, zero)"""
SMALL = {"w": np.ones((2, 2), np.uint8), **GRIDS}


@pytest.mark.parametrize(
    ("text", "constants", "kinds"),
    [
        (f"(float[N,2] x) => (float[] y) {{ {NORM} }}", WEIGHTS, ["LayerNormalization"]),
        ("(float[2,3] x) => (float[] y) { t = Transpose(x) y = MatMul(t, x) }", {}, ["FusedMatMul"]),
        ("(float[N,M] x) => (int64[1] y) { s = Shape(x) y = ReduceProd(s) }", {}, ["Shape", "ReduceProd"]),
        ("(bool[N] x) => (int64[1] y) { c = Cast<to=7>(x) y = ReduceSum(c) }", {}, ["Cast", "ReduceSum"]),
        (
            f"(uint8[1,2] x) => (uint8[] y) {{ {QUANTIZED.format('b = DequantizeLinear(counts, step)')} }}",
            {"counts": np.int32([5, 6]), "step": np.array(0.0004, np.float32), **SMALL},
            ["QGemm"],
        ),
        (f"(uint8[1,2] x) => (uint8[] y) {{ {QUANTIZED.format('')} }}", {"b": floats(1, 2), **SMALL}, ["QGemm"]),
    ],
    ids=["layer norm", "transposed matrix", "extents", "mask", "quantised bias", "float bias"],
)
def test_graphs_that_a_rewrite_fits_keep_it(text, constants, kinds):
    model = parse(text, 13, **{name: np.asarray(value) for name, value in constants.items()})
    assert [node.kind for node in load(model).optimized()] == kinds


def test_integer_sums_and_means_are_exact_along_any_axes():
    chance = np.random.default_rng(0)
    text = (
        "(int64[?,?,?] x, int64[?] axes) => (int64[] s, int64[] m) { s = ReduceSum(x, axes) m = ReduceMean(x, axes) }"
    )
    session = load(parse(text))
    for _ in range(200):
        x = chance.integers(-(2**63), 2**63, chance.integers(1, 5, 3)) >> chance.integers(6, 64)
        axes = np.sort(chance.choice(3, chance.integers(1, 4), replace=False))
        total = x.astype(object).sum(tuple(axes), keepdims=True)
        mean = np.sign(total) * (abs(total) // (x.size // total.size))
        assert [y.tolist() for y in session.run([x, axes])] == [total.tolist(), mean.tolist()]


def test_a_fallback_to_the_reference_engine_is_a_warning():
    model = parse("(bfloat16[2] x) => (bfloat16[2] y) { y = Pow(x, x) }")
    (warning,) = load(model).warnings
    assert "slow reference engine" in warning and "Pow" in warning
    assert load(model, engine="reference").warnings == ()


def test_an_invalid_attribute_is_the_models_fault():
    model = parse("(float[1,1,4] x) => (float[] y) { y = AveragePool<kernel_shape=[2]>(x) }")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("dilations", 2))
    with pytest.raises(errors.InvalidModel):
        load(model)
