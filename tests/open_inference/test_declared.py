"""What config.pbtxt does to requests."""

import contextlib
import queue
import time

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests import graphs
from tests.daemons import Daemon, eventually
from tests.graphs import FOREVER, f32
from tests.open_inference.cases import declared, save
from tests.open_inference.support import Segment, refused, shared_output, status_of, tensors

LOOP = "step (int64 i, bool go, float[N, 1] a) => (bool on, float[N, 1] b) { on = Identity(go) b = Neg(a) }"
# It takes as many microseconds as x says, roughly.
SLOW = graphs.model(
    "(float[N, 1] x) => (float[N, 1] y)",
    f"m = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(m) y = Loop(n, yes, x) <body = {LOOP}>",
    "bool yes = {1}",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def add(name, model, **config):
        save(folder, name, config, {1: model})

    def fp32(name, dims, reshape=None, **more):
        return declared(name, "FP32", dims, reshape) | more

    add(
        "transpose",
        graphs.model("(float[B, 2, N] x) => (float[B, N, 2] y)", "y = Transpose<perm = [0, 2, 1]>(x)"),
        max_batch_size=2,
        input=[fp32("x", [1, 2, -1], [2, -1])],
        output=[fp32("y", [-1, 1, 2], [-1, 2], label_filename="labels.txt")],
    )
    (folder / "transpose/labels.txt").write_bytes("\ufeffant \r\n\r\ncaf\u00e9\r\n".encode())
    add(
        "pair",
        graphs.subtract(),
        max_batch_size=4,
        input=[fp32(n, [1], []) for n in "ab"],
        output=[fp32("sum", [1], [])],
    )
    add("scalar", graphs.model("(float x) => (float y)", "y = Neg(x)"), backend="onnxruntime")
    add("vector", graphs.add(1), backend="onnxruntime")
    with_default = graphs.model("(float[1] x, float[1] k) => (float[1] y)", "y = Add(x, k)", "float[1] k = {5}")
    add("optional", with_default, input=[fp32("x", [1]), fp32("k", [1], optional=True)])
    policies = {
        "priority_levels": 3,
        "default_priority_level": 1,
        "default_queue_policy": {"default_timeout_microseconds": 20_000},
        "priority_queue_policy": {2: {"max_queue_size": 1}, 3: {"allow_timeout_override": True}},
    }
    add("queued", SLOW, max_batch_size=1, dynamic_batching=policies)
    (folder / "ramp.onnx").write_bytes(graphs.ramp().SerializeToString())
    with contextlib.closing(Daemon("--models", folder, "--pool-root", "/dev/shm", "--cores", 1)) as daemon:
        eventually(lambda: daemon.get("/readyz")[0] == 200 or "did not load" in daemon.log, 120)
        assert "did not load" not in daemon.log
        yield daemon


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.target) as client:
        yield client


def test_reshapes_carry_the_free_extents(stock):
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3)
    assert stock.infer("transpose", tensors(x=x)).as_numpy("y").tolist() == [[[[0, 3]], [[1, 4]], [[2, 5]]]]
    with Segment(*[0] * 6) as segment:
        result = stock.infer("transpose", tensors(x=x), outputs=[shared_output("y", segment.register(stock), 24)])
        assert (result.get_output("y").shape, segment.values) == ([1, 3, 1, 2], [0, 3, 1, 4, 2, 5])
    metadata = stock.get_model_metadata("transpose")
    assert (metadata.platform, metadata.inputs[0].shape) == ("onnxruntime_onnx", [-1, 1, 2, -1])


def test_requests_are_held_to_the_config(stock):
    one, two = np.ones((1, 1), np.float32), np.ones((2, 1), np.float32)
    assert [y.name for y in stock.infer("pair", tensors(a=two, b=two)).get_response().outputs] == ["sum"]
    for reason, inputs, outputs in [
        ("batches of different sizes", tensors(a=one, b=two), None),
        ("max_batch_size is 4", tensors(a=np.ones((5, 1), "f4"), b=np.ones((5, 1), "f4")), None),
        ("takes float32[?, 1]", tensors(a=f32(1), b=f32(1)), None),
        ("'b' (float32[?, 1]) is missing", tensors(a=one), None),
        ("no output 'difference'", tensors(a=one, b=one), [triton.InferRequestedOutput("difference")]),
    ]:
        with refused("INVALID_ARGUMENT", reason):
            stock.infer("pair", inputs, outputs=outputs)


def test_scalars_and_vectors(stock):
    assert stock.infer("scalar", tensors(x=f32(2))).as_numpy("y").tolist() == [-2]
    for n in np.array(2), np.array([2]):
        assert stock.infer("ramp", tensors(n=n)).as_numpy("y").tolist() == [0, 1]
    assert stock.infer("vector", tensors(x=f32([1], [2]))).as_numpy("y").tolist() == [[2], [3]]
    assert stock.infer("vector", tensors(x=f32(*range(5)))).as_numpy("y").tolist() == [1, 2, 3, 4, 5]


def test_an_optional_input(stock):
    assert stock.infer("optional", tensors(x=f32(1))).as_numpy("y") == 6
    assert stock.infer("optional", tensors(x=f32(1), k=f32(2))).as_numpy("y") == 3


def test_classes_have_labels_and_a_settled_order(stock):
    wanted = [triton.InferRequestedOutput("y", class_count=4)]
    result = stock.infer("transpose", tensors(x=f32([[[1, 7], [1, np.nan]]])), outputs=wanted)
    assert result.as_numpy("y").tolist() == [["7.000000:2:café".encode(), b"1.000000:0:ant", b"1.000000:1", b"nan:3"]]
    many = stock.infer("ramp", tensors(n=np.array(100_000)), outputs=[triton.InferRequestedOutput("y", class_count=2)])
    assert many.as_numpy("y").tolist() == [b"99999:99999", b"99998:99998"]


def test_queue_policies_limit_the_wait_and_not_the_run(server, stock):
    def x(n):
        return tensors(x=f32([n]))

    assert stock.infer("queued", x(400_000), priority=3, timeout=100_000).as_numpy("y") == 400_000
    blocker = stock.async_infer("queued", x(FOREVER), lambda result, error: None, priority=3)
    eventually(lambda: server.metric("nnservice_executions_running"))
    outcomes = queue.Queue()

    def send(**options):
        level = options.get("priority", 0)
        stock.async_infer(
            "queued", x(2), lambda result, error: outcomes.put((level, error and status_of(error))), **options
        )

    send()
    send(priority=3, timeout=1000)
    send(priority=2, timeout=1)  # this level does not let a request set a timeout
    send(priority=2, timeout=1)
    assert outcomes.get(timeout=60) == (2, "RESOURCE_EXHAUSTED")
    time.sleep(0.05)
    blocker.cancel()
    assert {outcomes.get(timeout=60) for _ in range(3)} == {
        (0, "DEADLINE_EXCEEDED"),
        (3, "DEADLINE_EXCEEDED"),
        (2, None),
    }
