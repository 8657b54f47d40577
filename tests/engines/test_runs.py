"""A call executes the model once, in place where it can, and a failure says whose fault it is."""

import gc
import weakref

import numpy as np
import psutil
import pytest
from onnxruntime.capi._pybind_state import InferenceSession

from nnservice import errors
from nnservice.engines import Options, open_onnx
from nnservice.engines.interface import nowhere
from nnservice.engines.nnapi import open_nnapi, plans
from nnservice.model import Builder, Op
from tests.engines.models import Slots, floats, load, parse


@pytest.fixture
def executions(monkeypatch):
    """Grows by one for each execution by ONNX Runtime."""
    calls = []
    for name in ("run", "run_with_iobinding"):
        original = getattr(InferenceSession, name)
        monkeypatch.setattr(InferenceSession, name, lambda *given, call=original: calls.append(1) or call(*given))
    return calls


def test_a_failing_call_is_not_repeated(executions):
    session = load(parse("(int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=floats(5, 6)))
    executions.clear()
    with pytest.raises(errors.InvalidArgument):
        session.bind([np.array([2])], Slots(session))()
    assert len(executions) == 1


def test_shapes_that_follow_the_data_mislead_a_model_once(executions):
    session = load(parse("(int64 n) => (int64[M] y) { y = Range(zero, n, one) }", zero=np.array(0), one=np.array(1)))
    executions.clear()
    for n in [3, 3, 5, 2, 2, 9, 9, 4] * 5:
        assert session.bind([np.array(n)], Slots(session))()[0].tolist() == list(range(n))
    assert len(executions) == 41


CACHE = """(float[B,"past",2] past, float[B,"new",2] x) => (float[B,"past + 1",2] present, float[B,"new",2] y)
    { present = Concat<axis=1>(past, x) y = Neg(x) }"""


def test_a_growing_cache_is_soon_in_place(executions):
    session, past, placed = load(parse(CACHE)), np.zeros((1, 0, 2), np.float32), []
    executions.clear()
    lengths = [5, *[1] * 20, 3, 1]
    for step, length in enumerate(lengths):
        slots, x = Slots(session), np.full((1, length, 2), step, np.float32)
        results = session.bind([past, x], slots)()
        assert np.array_equal(results[0], np.concatenate([past, x], 1))
        past = results[0]
        placed.append(slots.hold(results))
    assert (placed, len(executions)) == ([False] * 3 + [True] * 20, len(lengths))


def test_a_sum_that_stops_holding_misleads_once(executions):
    window = {"start": np.array([-6]), "end": np.array([99])}
    session = load(parse("(float[N] x) => (float[M] y) { y = Slice(x, start, end) }", **window))
    executions.clear()
    for n in range(1, 20):
        x = np.arange(n, dtype=np.float32)
        assert session.bind([x], Slots(session))()[0].tolist() == x[-6:].tolist()
    assert len(executions) == 20


def test_an_output_with_a_place_is_in_place_beside_one_without():
    session = load(parse("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Abs(x) }"))
    slots, x = Slots(session), floats(1, -2)
    run = session.bind([x], [slots[0], nowhere])
    first = run()
    x *= 10
    second = run()
    assert second[0] is slots.given[0]
    assert [first[1].tolist(), second[0].tolist(), second[1].tolist()] == [[1, 2], [-10, 20], [10, 20]]


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("(float[?] a, float[?] b) => (float[] y) { y = Add(a, b) }", [floats(1, 2), floats(1, 2, 3)]),
        ("(float[?,?] a) => (float[] y) { y = MatMul(a, a) }", [floats([1, 2])]),
        ("(float[?,?] a) => (float[] y) { t = Transpose(a) y = Concat<axis=0>(a, t) }", [floats([1, 2])]),
        ("(float[2] a, int64[1] to) => (float[] y) { y = Reshape(a, to) }", [floats(1, 2), np.array([3])]),
        ("(float[2] a, float[1] i) => (float[] y) { c = Cast<to=7>(i) y = Gather(a, c) }", [floats(1, 2), floats(5)]),
        ("(float[2] a, int64[1] i) => (float[] y) { y = GatherElements(a, i) }", [floats(1, 2), np.array([5])]),
        ("(int64[1] a) => (int64[] y) { y = Div(a, a) }", [np.array([0])]),
        ("(string[1] a) => (float[] y) { y = Cast<to=1>(a) }", [np.array(["ten"], object)]),
    ],
)
def test_shapes_and_values_that_do_not_fit_are_the_callers_fault(engine, text, inputs):
    with pytest.raises(errors.InvalidArgument):
        load(parse(text), engine=engine).run(inputs)


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
def test_a_model_that_fails_whatever_it_is_given_is_not_the_callers_fault(client, engine):
    model = parse("(float[2] x) => (float[1] y) { y = Gather(x, beyond) }", beyond=np.array([5]))
    with client.prepare(model, engine=engine) as prepared, pytest.raises(errors.Error, match="failed") as caught:
        prepared.run([floats(1, 2)])
    assert type(caught.value) is errors.Error


def test_trimming_gives_back_the_memory_of_a_large_run():
    session = load(parse("(float[N] x) => (float[1] y) { a = Relu(x) b = Neg(a) c = Add(a, b) y = ReduceSum(c) }"))
    x, resident = np.ones(1 << 24, np.float32), lambda: psutil.Process().memory_info().rss
    session.trim()
    before = resident()
    session.run([x])
    assert resident() - before > x.nbytes
    session.trim()
    assert resident() - before < x.nbytes / 4


def test_runs_do_not_keep_evicted_nnapi_plans_alive():
    opened = weakref.WeakSet()

    def watching(proto, options):
        session = open_onnx(proto, options)
        opened.add(session._oracle)  # which its runs hold too
        return session

    builder = Builder()
    session = open_nnapi(builder.build(y=builder.op(Op.ADD, builder.input("x", None), [1.0], 0)), Options(), watching)
    runs = [session.bind([np.zeros(n, np.float32)], Slots(session)) for n in range(1, 2 * plans.MAX_SPECIALIZED)]
    for _ in range(2):
        assert [run()[0].tolist() for run in runs] == [[1] * n for n in range(1, len(runs) + 1)]
    gc.collect()
    assert len(opened) == plans.MAX_SPECIALIZED + 1
    runs[-1].cancel()
    with pytest.raises(errors.Cancelled):
        runs[-1]()
