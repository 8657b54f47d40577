"""What a worker relies on when it binds a session to its pools."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnservice import errors
from nnservice.engines import Options, open_compiled
from nnservice.engines.interface import nowhere
from nnservice.memory.sealed import close_files
from tests.engines.models import Slots, files_of, floats, load, parse, tflite_add

ONNX_ENGINES = ["onnxruntime", "openvino", "reference"]
ADD_TEN = parse("(float[2] x) => (float[2] y) { y = Add(x, ten) }", ten=floats(10))
ADDERS = {"onnxruntime": ADD_TEN, "openvino": ADD_TEN, "reference": ADD_TEN, "litert": tflite_add()}


def lists(results):
    return [result.tolist() for result in results]


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize("engine", ADDERS)
def test_a_run_reads_its_inputs_at_each_call_and_writes_in_place(engine, writeable):
    session, memory = load(ADDERS[engine], engine=engine), floats(0, 0)
    x, slots = memory.view(), Slots(session)
    x.flags.writeable = writeable
    run = session.bind([x], slots)
    for value in range(3):
        memory[:] = value
        results = run()
        assert lists(results) == [[10 + value] * 2]
        assert slots.hold(results) or engine == "reference"


@pytest.mark.parametrize("engine", ADDERS)
def test_an_output_with_no_place_is_allocated(engine):
    run = load(ADDERS[engine], engine=engine).bind([floats(1, 2)], [nowhere])
    assert lists(run()) == lists(run()) == [[11, 12]]


def test_a_shape_that_no_name_foretells_is_in_place_once_seen():
    session = load(parse("(float[N] x) => (float[M] y) { y = Concat<axis=0>(x, x) }"))
    assert lists(session.run([floats(1, 2)])) == [[1, 2, 1, 2]]
    slots = Slots(session)
    results = session.bind([floats(3, 4)], slots)()
    assert lists(results) == [[3, 4, 3, 4]]
    assert slots.hold(results)


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Concat<axis=0>(x, x)", [[1, 2, 3], [1, 2, 3]]),
        ("y = Reshape(x, column)", [[1], [2], [3]]),  # as many elements as the names promise
        ("y = ReduceSum(x)", [[6]]),
        (
            "y = If(yes) <then_branch = a () => (float[?,?] t) { t = Reshape(x, column) },"
            " else_branch = b () => (float[?,?] e) { e = Neg(x) }>",
            [[1], [2], [3]],
        ),
    ],
)
def test_symbolic_names_may_lie(engine, body, expected):
    model = parse(f"(float[A,B] x, int64[2] column, bool yes) => (float[A,B] y) {{ {body} }}")
    session = load(model, engine=engine)
    run = session.bind([floats([1, 2, 3]), np.array([3, 1]), np.array(True)], Slots(session))
    assert lists(run()) == lists(run()) == [expected]


@pytest.mark.parametrize("engine", ONNX_ENGINES)
def test_a_shape_may_change_with_the_data(engine):
    session = load(
        parse("(int64[2] to) => (float[?,?] y) { y = Reshape(six, to) }", six=floats(*range(6))), engine=engine
    )
    to = np.zeros(2, np.int64)
    run = session.bind([to], Slots(session))
    for shape in [(2, 3), (2, 3), (2, 3), (3, 2), (3, 2), (1, 6), (2, 3)]:
        to[:] = shape
        assert lists(run()) == [np.arange(6).reshape(shape).tolist()]


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize(
    ("outputs", "body", "expected"),
    [
        ("float[2] x, float[2] y", "y = Neg(x)", [[1, 2], [-1, -2]]),
        ("float[1] ten, float[2] y", "y = Neg(x)", [[10], [-1, -2]]),
        ("float[2] y, float[2] y", "y = Neg(x)", [[-1, -2], [-1, -2]]),
        ("float[2] y", "y = Identity(x)", [[1, 2]]),
        ("float[2] y, float[2] z", "y = Dropout(x) z = Cast<to=1>(x)", [[1, 2], [1, 2]]),
        ("float[2] y, float[2] z", "y = Neg(x) z = Identity(y)", [[-1, -2], [-1, -2]]),
        ("float[2] y, float[2] z", "y = Neg(x) z = Neg(x)", [[-1, -2], [-1, -2]]),
        ("int64[1] y, float[1] z", "y = Shape(x) z = Neg(ten)", [[2], [-10]]),
    ],
)
def test_outputs_that_an_optimiser_need_not_compute_are_still_written(engine, outputs, body, expected):
    session = load(parse(f"(float[2] x) => ({outputs}) {{ {body} }}", ten=floats(10)), engine=engine)
    for _ in range(2):
        x = floats(1, 2)
        run = session.bind([x], Slots(session))
        for _ in range(2):
            results = run()
            assert lists(results) == expected
        assert x.tolist() == [1, 2]


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
def test_a_run_survives_a_bad_index(engine):
    session = load(parse("(int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=floats(5, 6)), engine=engine)
    index = np.array([2])
    run = session.bind([index], Slots(session))
    with pytest.raises(errors.InvalidArgument, match="out of") as caught:
        run()
    assert ".cc" not in str(caught.value)
    index[0] = 1
    assert lists(run()) == [[6]]


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
def test_memory_that_cannot_be_had_is_resource_exhausted(engine):
    session = load(parse("(int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }"), engine=engine)
    with pytest.raises(errors.ResourceExhausted):
        session.run([np.array([1 << 50])])


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
def test_an_endless_loop_is_cancelled(engine):
    body = "b (int64 i, bool go, float[1] a) => (bool on, float[1] c) { on = Identity(go) c = Neg(a) }"
    text = f"(int64 n, bool yes, float[1] x) => (float[1] y) {{ y = Loop(n, yes, x) <body = {body}> }}"
    session = load(parse(text), engine=engine)
    run = session.bind([np.array(1 << 62), np.array(True), floats(1)], Slots(session))
    threading.Timer(0.05, run.cancel).start()
    with pytest.raises(errors.Cancelled):
        run()
    assert lists(session.run([np.array(3), np.array(True), floats(1)])) == [[-1]]


@pytest.mark.parametrize("engine", ADDERS)
def test_a_run_cancelled_beforehand_does_not_start(engine):
    session = load(ADDERS[engine], engine=engine)
    run = session.bind([floats(1, 2)], Slots(session))
    run.cancel()
    with pytest.raises(errors.Cancelled):
        run()


@pytest.mark.parametrize("engine", ADDERS)
def test_overlapping_runs_keep_their_own_data(engine):
    session = load(ADDERS[engine], engine=engine)

    def work(start):
        x = floats(0, 0)
        run = session.bind([x], Slots(session))
        for value in range(start, start + 300):
            x[:] = value
            assert lists(run()) == [[value + 10] * 2]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 4000, 1000)))


def scaling_by_three(size):
    weights = 3 * np.eye(size, dtype=np.float32)
    return parse(f"(float[N,{size}] x) => (float[N,{size}] y) {{ y = MatMul(x, w) }}", w=weights)


@pytest.mark.parametrize("size", [4, 1100], ids=["small", "mapped"])
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_twins_and_exports_outlive_their_session(engine, size):
    session, x = load(scaling_by_three(size), engine=engine), np.arange(size, dtype=np.float32)[None]
    signature, twin, files = (session.inputs, session.outputs), session.with_threads(2), session.export()
    del session
    restored = open_compiled(files, Options())
    assert (restored.engine, restored.inputs, restored.outputs) == (engine, *signature)
    for other in (twin, restored, restored.with_threads(2), open_compiled(restored.export(), Options())):
        assert lists(other.run([x])) == [(3 * x).tolist()]


def test_an_export_leaves_no_descriptor_behind():
    session = load(scaling_by_three(4))
    before = len(os.listdir("/proc/self/fd"))
    close_files(session.export())
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_source_model_is_not_taken_for_an_export():
    with pytest.raises(errors.InvalidModel, match="compiled"):
        open_compiled(files_of(ADD_TEN), Options())


def test_the_optimised_graph_shows_a_fusion():
    weights = np.ones((2, 2), np.float32)
    model = parse("(float[1,2] x) => (float[1,2] y) { m = MatMul(x, w) y = Add(m, b) }", w=weights, b=floats(1, 2))
    assert [(node.kind, node.outputs) for node in load(model).optimized()] == [("Gemm", ("y",))]


@pytest.mark.parametrize("engine", ADDERS)
def test_every_engine_shows_its_graph(engine):
    assert load(ADDERS[engine], engine=engine).optimized()[0].inputs[0] == "x"


@pytest.mark.parametrize(("engine", "count"), [("onnxruntime", 3), ("reference", 3), ("openvino", 1)])
def test_a_profile_times_each_operation(engine, count):
    events = load(scaling_by_three(64), engine=engine).profile([np.ones((64, 64), np.float32)], 3)
    assert [event["cat"] in ("MatMul", "FullyConnected") for event in events] == [True] * count
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0 for event in events)


def test_warming_up_starts_no_thread_and_loads_no_extra():
    script = (
        "import os, sys; from nnservice import engines; engines.warm_up(); print(sorted(engines.installed()),"
        "len(os.listdir('/proc/self/task')), {'openvino', 'ai_edge_litert', 'grpc'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert output.decode().strip() == "['litert', 'onnxruntime', 'openvino', 'reference'] 1 set()"
