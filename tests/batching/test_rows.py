"""A request's answer never depends on the requests that it is batched with."""

import os
import random as pyrandom
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnservice import Client, errors
from nnservice.model import Builder, Op
from tests import graphs
from tests.batching.support import STEPS, answers_as_alone, hammer, noise, weighted
from tests.daemons import eventually
from tests.engines.models import tfl, tflite

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {-1}, int64[1] far = {-1000000},
    float magic = {42}, int64[2] flat = {-1, 4}, int64[3] cube = {-1, 4, 4}, int64[3] sideways = {4, -1, 4},
    float[4, 4] w = {1, 0, 0.5, 0, 0, 1, 0, -0.5, 0.25, 0, 1, 0, 0, 2, 0, 1}"""

# Each takes X of shape [batch, 4, 4] to a Y of the same shape. T and U are its own.
HARMLESS = [
    "Y = Abs(X)",
    "Y = MatMul(X, w)",
    "T = Softmax<axis = 1>(X)  Y = Add(T, X)",
    "Y = CumSum(X, one)",
    "T = ReduceMax(X, last)  Y = Sub(X, T)",
    "T = Reshape(X, flat)  U = MatMul(T, w)  Y = Reshape(U, cube)",
    "T = Transpose<perm = [1, 0, 2]>(X)  U = CumSum(T, zero)  Y = Transpose<perm = [1, 0, 2]>(U)",
    "T = Shape(X)  U = Expand(w, T)  Y = Add(X, U)",
]
# With words from the warning. The last ones mix rows only at a value that no trial would hit on.
MIXING = {
    "T = ReduceMean(X, first)  Y = Sub(X, T)": "ReduceMean",
    "Y = Softmax<axis = 0>(X)": "Softmax",
    "Y = CumSum(X, zero)": "CumSum",
    "T, U, V = DynamicQuantizeLinear(X)  Y = DequantizeLinear(T, U, V)": "one scale",
    "Y = Slice(X, last, far, first, last)": "changes beside other requests",
    "T = Reshape(X, sideways)  Y = Transpose<perm = [1, 0, 2]>(T)": "changes beside other requests",
    "T = Size(X)  U = Cast<to = 1>(T)  Y = Div(X, U)": "changes beside other requests",
    "T = Gather(X, zero)  U = Equal(T, magic)  Y = Where(U, magic, X)": "Gather",
    "T = CumSum(X, zero)  U = Equal(T, magic)  Y = Where(U, magic, X)": "CumSum",
    "T = Shape(X)  U = Reshape(X, T)  V = CumSum(U, zero)  W = Equal(V, magic)  Y = Where(W, magic, X)": "CumSum",
    "T = ReduceMin<keepdims = 0>(X)  U = Equal(T, magic)  Y = If(U) <"
    "then_branch = a () => (float[batch, 4, 4] V) { V = Neg(X) },"
    "else_branch = b () => (float[batch, 4, 4] W) { W = Identity(X) }>": "ReduceMin",
}


def chain(steps, ending="y = Identity(X)", shape="batch, 4, 4"):
    def numbered(number, step):
        names = {"X": f"x{number}", "Y": f"x{number + 1}", **{name: f"{name}{number}" for name in "TUVW"}}
        return re.sub(r"\b[XYTUVW]\b", lambda found: names[found[0]], step)

    body = " ".join(numbered(*each) for each in enumerate([*steps, ending]))
    return weighted("float[batch, 4, 4] x0", f"float[{shape}] y", body, CONSTANTS)


def cubes(random):
    rows = random.choice([1, 1, 2, 4])  # 4, as the other axes are
    return [noise(random, rows, 4, 4)], rows


@pytest.mark.parametrize("seed", range(len(MIXING) + 6))
def test_random_models_answer_as_they_do_alone(client, seed):
    random = pyrandom.Random(seed)
    steps = random.choices(HARMLESS, k=3)
    mixing = list(MIXING)[seed] if seed < len(MIXING) else None
    if mixing:
        steps.insert(random.randrange(4), mixing)
    order = random.sample(range(3), 3)
    shape = ", ".join(["batch", "4", "4"][axis] for axis in order)

    warnings = answers_as_alone(client, chain(steps, f"y = Transpose<perm = {order}>(X)", shape), cubes, not mixing)

    assert "not batched" in warnings and MIXING[mixing] in warnings if mixing else not warnings


@pytest.mark.parametrize(
    ("signature", "body", "words"),
    [
        ("(float[3] x) => (float[3] y)", "y = Neg(x)", "no input has a free axis"),
        ("(float[N] x) => (float[N] y)", "r = RandomUniformLike(x)  y = Add(x, r)", "random"),
        ("(float[N, 2] x) => (float[N, N] y)", "t = Transpose(x)  y = MatMul(x, t)", "MatMul"),
        ("(float[N] x) => (int64[1, M] y)", "y = NonZero(x)", "NonZero"),
        ("(float[N, 1] x) => (float[] y)", "y = Squeeze(x)", "no batch axis"),
        ("(float[N] x) => (float[M] y)", "y = Concat<axis = 0>(x, x)", "no batch axis"),
        ("(float[N] x) => (float[N] y)", "y = Sub(x, x)", ""),
        ("(float[N] x) => (int64[N] y)", "s = Shape(x)  y = Expand(one, s)", "same answer"),
        ("(float[] x) => (float[] y)", "y = Neg(x)", "give samples"),
        ("(float[batch, 2] x, int64 axis) => (float[batch, 2] y)", "y = CumSum(x, axis)", "each request chooses"),
        ("(float[batch, 2] x, int64[2] to) => (float[?, ?] y)", "y = Reshape(x, to)", "as each request chooses"),
        (
            "(float[batch] x, int64[batch] at) => (float[batch] y)",
            "n = Size(x)  own = Range(zero, n, one)  i = Add(own, at)  y = Gather(x, i)",
            "indexes the batch axis|do not run",
        ),
        (
            "(float[batch] x, int64 turns) => (float[batch] y)",
            "s = Shape(x)  start = ConstantOfShape(s)  y = Loop(turns, yes, start) <body = step (int64 i, bool go, "
            "float[batch] a) => (bool on, float[batch] b) { on = Identity(go)  m = ReduceMax(a)  b = Add(x, m) }>",
            "ReduceMax",
        ),
        (
            "(float[batch] x, bool plain) => (float[batch] y)",
            "y = If(plain) <then_branch = a () => (float[batch] u) { u = Neg(x) }, "
            "else_branch = b () => (float[batch] v) { v = Softmax(x) }>",
            "Softmax",
        ),
    ],
    ids=range(14),
)
def test_the_warning_says_why_a_model_is_not_batched(client, signature, body, words):
    source = graphs.model(signature, body, "int64 zero = {0}, int64 one = {1}, bool yes = {1}")
    with client.prepare(source, max_batch=8) as model:
        assert len(model.warnings) == bool(words)
        assert re.search(words, " ".join(model.warnings))


def test_where_the_graph_cannot_be_followed_extreme_neighbours_show_the_mixing(client):
    """Shapes are lost after a vendor's operator, and ordinary values do not reach the threshold."""
    body = "g = com.microsoft.Gelu(x)  big = Sub(g, limit)  over = Relu(big)  all = CumSum(over, zero)  y = Add(x, all)"
    source = graphs.model("(float[N] x) => (float[N] y)", body, "float limit = {500}, int64 zero = {0}")
    source.opset_import.add(domain="com.microsoft", version=1)
    with client.prepare(source, max_batch=8) as model:
        assert "beside one with extreme values" in model.warnings[0]


def test_each_tensor_has_its_own_axis_and_shared_inputs_must_be_equal(client):
    body = "h = Gather(state, zero)  g = Mul(x, gain)  y = Add(g, h)  next = Add(state, y)  echo = Neg(gain)"
    source = weighted(
        "float[?, 2] x, float[2, ?, 2] state, float[2] gain",
        "float[?, 2] y, float[2, ?, 2] next, float[2] echo",
        body,
        "int64 zero = {0}",
    )

    def request(random):
        rows = random.integers(1, 3)
        return [noise(random, rows, 2), noise(random, 2, rows, 2), graphs.f32(1, random.integers(2))], rows

    assert not answers_as_alone(client, source, request)


def test_requests_of_odd_shapes_run_alone(client):
    """No rows, more than a batch holds, or one input broadcast over the rows of the other."""
    source = weighted("float[?, ?] a, float[?, ?] b", "float[?, ?] y", "y = Sub(a, b)")

    def request(random):
        rows, columns = random.choice([0, 1, 1, 2, 2, 20]), random.integers(1, 3)
        return [noise(random, rows, columns), noise(random, random.choice([1, rows]), columns)], rows

    assert not answers_as_alone(client, source, request)


def test_strings_are_batched(client):
    source = weighted("string[N] x", "string[N] y", "y = Identity(x)")
    assert not answers_as_alone(client, source, lambda random: ([np.array([f"é{random.random()}"], object)], 1))


def test_samples_serve_where_made_up_inputs_are_refused(client):
    body = "t = Reshape(x, to)  y = ReduceMax(t, last)"
    source = weighted("float[N, K] x", "float[N, 7, 1] y", body, "int64[3] to = {0, 7, 11}, int64[1] last = {-1}")

    def request(random):
        return [noise(random, 1, 77)], 1

    assert "give samples" in answers_as_alone(client, source, request, joined=False)
    assert not answers_as_alone(client, source, request, samples={"x": np.zeros((3, 77)), "steps": 1})


@pytest.mark.parametrize("engine", ["openvino", "reference"])
def test_other_engines_pass_the_trial(client, engine):
    source = graphs.model("(float[N, L] x) => (float[L, N] y)", "y = Transpose(x)")
    with client.prepare(source, engine=engine, max_batch=4, pad={"x": 0}) as model:
        assert not [warning for warning in model.warnings if "batched" in warning]
        requests = [np.full((1, 1 + n % 3), n, np.float32) for n in range(24)]
        for x, future in [(x, model.submit([x])) for x in requests]:
            assert np.array_equal(future.result()["y"], x.T)


def nnapi_softmax(axis):
    builder = Builder()
    return builder.build(y=builder.op(Op.SOFTMAX, builder.input("x", (0, 3)), 1.0, axis))


def tflite_subtract_mean(axis):
    tensors = [(name, [-1, 3], "FLOAT32", None) for name in ("x", "y")]
    tensors += [("axis", [1], "INT32", np.int32([axis])), ("mean", [-1, -1], "FLOAT32", None)]
    keep = tfl.ReducerOptionsT()
    keep.keepDims = True
    return tflite(tensors, [("MEAN", [0, 2], [3], keep), ("SUB", [0, 3], [1], tfl.SubOptionsT())], [0], [1])


@pytest.mark.parametrize("make", [nnapi_softmax, tflite_subtract_mean])
def test_other_formats_are_judged_by_the_trial(client, make):
    with client.prepare(make(1), max_batch=4) as good, client.prepare(make(0), max_batch=4) as bad:
        assert not good.warnings
        assert "changes beside other requests" in bad.warnings[0]


def test_a_decoder_with_a_cache_needs_no_samples(client):
    source = weighted(
        "float[batch, new] x, float[batch, past] cache, float[batch, total_length] mask",
        "float[batch, total_length] present, float[batch, total_length] y",
        "present = Concat<axis = 1>(cache, x)  y = Mul(present, mask)",
    )

    def request(random):
        past = random.integers(2)
        return [noise(random, 1, 1), noise(random, 1, past), noise(random, 1, past + 1)], 1

    assert not answers_as_alone(client, source, request)


def test_streams_of_different_clients_share_batches_but_not_state(client, tcp_client):
    source = weighted(
        "float[N] x, float[2, N] total",
        "float[2, N] next, float[N] y",
        "next = Add(total, x)  y = ReduceMax<keepdims = 0>(next, first)",
        "int64[1] first = {0}",
    )
    models = [each.prepare(source, max_batch=8, state={"total": "next"}) for each in (client, tcp_client)]
    joined = set()

    def count(number):
        with models[number % 2].stream({"total": np.zeros((2, 1), np.float32)}) as stream:
            for step in range(1, 20_000):
                assert stream.run({"x": [number], "steps": STEPS}, measure=True)["y"] == step * number
                if stream.timing.batch_rows > 1:
                    joined.add(number)
                if len(joined) == 8:
                    break

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count, range(8)))
    assert len(joined) == 8


def test_a_bad_request_fails_alone(client):
    source = weighted("int64[N] x", "float[N] y", "y = Gather(table, x)", "float[3] table = {10, 11, 12}")
    with client.prepare(source, max_batch=16) as model:

        def check(random):
            if random.random() < 0.1:
                with pytest.raises(errors.InvalidArgument):
                    model.run([[99], STEPS])
                return 0
            x = random.integers(3)
            assert model.run([[x], STEPS], measure=True)["y"] == 10 + x
            return 1

        hammer(model, check, joined=True, each=30)


def test_a_batch_is_cancelled_through_the_engine_and_its_other_members_go_on(start_daemon):
    daemon = start_daemon("--kill-grace", 0.2)
    source = weighted("float[N] x", "float[N] y", "y = Neg(x)")
    with Client(daemon.target) as client:
        model = client.prepare(source, max_batch=4, threads=os.cpu_count())
        blocker = model.submit([[1], graphs.FOREVER - 1])
        eventually(lambda: daemon.metric("nnservice_executions_running") == 1)
        first, second = (model.submit([[x], graphs.FOREVER]) for x in (2, 3))
        eventually(lambda: daemon.metric("nnservice_executions_queued") == 2)
        blocker.cancel()
        eventually(lambda: daemon.metric("nnservice_executions_queued") == 0)
        second.cancel()
        assert isinstance(second.exception(20), errors.Cancelled)
        assert not first.done()
        first.cancel()
        assert model.run([[4], 1])["y"] == -4
        assert daemon.metric("nnservice_worker_exits_total") == 0


def test_the_verdict_is_shown_and_survives_in_the_cache(start_daemon, tmp_path):
    daemon = start_daemon("--cache", tmp_path)
    good, bad = chain(HARMLESS[:1]), chain(["Y = Softmax<axis = 0>(X)"])
    for from_cache in (False, True):
        with Client(daemon.target) as client, client.prepare(bad, max_batch=16) as model:
            assert model.from_cache == from_cache
            assert "along the batch axis" in model.warnings[0]
            assert [list(row.warnings) for row in daemon.status().models] == [list(model.warnings)]
            eventually(lambda: "along the batch axis" in daemon.log)
            assert not answers_as_alone(client, good, cubes)
        daemon.restart()
