"""The REST form, by tritonclient.http and by hand."""

import base64
import collections
import contextlib
import copy
import http.client
import json
import random
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.daemons import eventually
from tests.graphs import f32
from tests.open_inference.support import ONNX_TYPES, extremes


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.tcp_target) as client:
        yield client


@pytest.fixture
def ask(server):
    """The status and the parsed JSON of a response. A body makes it a POST."""

    def ask(path, body=None, headers=()):
        text = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", f"/v2{path}", text, dict(headers))
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read()[: int(reply.headers["Inference-Header-Content-Length"] or 1e12)])

    with contextlib.closing(http.client.HTTPConnection(server.tcp_target, timeout=60)) as connection:
        yield ask


def tensor(name, array, binary=True):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def request(data, shape, datatype="FP32", **more):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}], **more}


def test_a_plain_request_and_its_answer(ask):
    status, answer = ask("/models/add/infer", request([1, 0.1], [2], id='a"1'))

    output = {"name": "y", "datatype": "FP32", "shape": [2], "data": [2.0, 1.1]}
    assert (status, answer) == (200, {"id": 'a"1', "model_name": "add", "model_version": "1", "outputs": [output]})


@pytest.mark.parametrize("datatype", ONNX_TYPES)
def test_every_type_travels_as_binary_and_as_json(stock, ask, datatype):
    values, model = extremes(datatype), f"same_{datatype}"
    np.testing.assert_array_equal(stock.infer(model, [tensor("x", values)]).as_numpy("y"), values)

    listed = [each.decode() for each in values] if datatype == "BYTES" else values.tolist()
    _, answer = ask(f"/models/{model}/infer", request(listed, [len(listed)], datatype))
    assert answer["outputs"][0]["data"] == listed


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_inputs_and_outputs_choose_their_forms_one_by_one(stock, size, compression):
    a, b = np.random.default_rng(size).standard_normal((2, size), np.float32)
    first, second = (each["name"] for each in stock.get_model_metadata("subtract")["inputs"])
    output = stock.get_model_metadata("subtract")["outputs"][0]["name"]
    for binary in (False, True):
        result = stock.infer(
            "subtract",
            [tensor(second, b, binary), tensor(first, a)],
            outputs=[triton.InferRequestedOutput(output, binary)],
            request_id="7",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )

        np.testing.assert_array_equal(result.as_numpy(output), a - b)
        assert (result.get_response()["id"], "data" in result.get_output(output)) == ("7", not binary)


@pytest.mark.parametrize("rows", [2, 30_000])
@pytest.mark.parametrize("indent", [None, 2])
def test_flat_and_nested_values_mean_the_same(ask, rows, indent):
    x = np.random.default_rng(0).standard_normal((rows, 2), np.float32)
    x[-1] = np.nan, -np.inf
    for data in (x.tolist(), x.ravel().tolist()):
        body = request(data, [rows, 2], id='"data":[1]', parameters=None, outputs=None)
        _, answer = ask("/models/batched/infer", json.dumps(body, indent=indent).encode("utf-8-sig"))

        np.testing.assert_array_equal(np.float32(answer["outputs"][0]["data"]).reshape(rows, 2), x + 2)
        assert answer["id"] == body["id"]


def test_many_strings_and_one_long_one(ask):
    for strings in ([f'"data":[{n}]\u00e9' for n in range(20_000)], [base64.b64encode(bytes(3_000_000)).decode()]):
        _, answer = ask("/models/same_BYTES/infer", request(strings, [len(strings)], "BYTES"))
        assert answer["outputs"][0]["data"] == strings


def test_a_body_without_json_is_the_only_input(server):
    with contextlib.closing(http.client.HTTPConnection(server.tcp_target)) as connection:
        connection.request(
            "POST", "/v2/models/add/infer", struct.pack("<2f", 1, 5), {"Inference-Header-Content-Length": 0}
        )
        assert connection.getresponse().read().endswith(b"}" + struct.pack("<2f", 2, 6))


@pytest.mark.parametrize("padding", [0, 40_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("datatype", "last", "cause"),
    [
        ("FP32", "null", "holds null"),
        ("FP32", "{}", "JSON|holds"),
        ("FP32", '"1"', "JSON|holds"),
        ("FP32", "1e39", "outside the range of float32"),
        ("FP16", "70000", "outside the range of float16"),
        ("UINT8", "-1", "outside the range of uint8"),
        ("INT64", "1.5", "holds 1.5"),
        ("BOOL", "2", "holds 2"),
        ("BYTES", "1", "holds 1"),
        ("FP32", "1,1", "values, but its shape"),
        ("FP32", "[]", "values, but its shape"),
        ("FP32", "1[2]", "JSON"),
        ("FP32", "1],[", "JSON"),
        ("FP32", "[" * 100 + "1" + "]" * 100, "nested"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_wrong_value_is_named(ask, datatype, last, cause, padding):
    body = json.dumps(request("?", [padding + 1], datatype)).replace('"?"', f"[{'1,' * padding}{last}]")
    status, answer = ask(f"/models/same_{datatype}/infer", body.encode())

    assert status == 400 and any(each in answer["error"] for each in cause.split("|")), answer


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/models/absent/infer", request([1], [1]), 404, "absent"),
        ("/models/add/versions/9/infer", request([1], [1]), 404, "9"),
        ("/models/add/infer", None, 405, "POST"),
        ("/model", None, 404, "nothing at"),
        ("/models/add/infer", b"", 400, "not valid JSON"),
        ("/models/add/infer", b"[" * 5000, 400, "not valid JSON"),
        ("/models/add/infer", [], 400, "JSON object"),
        ("/models/add/infer", {"instances": [1]}, 400, "'inputs'"),
        ("/models/add/infer", request([1], [-1]), 400, "'shape'"),
        ("/models/add/infer", request([1], [1], "FLOAT"), 400, "datatype 'FLOAT'"),
        ("/models/add/infer", request([1], [1], "INT32"), 400, "int32"),
        ("/models/add/infer", request(None, [1]), 400, "exactly one of"),
        ("/models/add/infer", request([1], [1], id=5), 400, "'id'"),
        ("/models/add/infer", request([1], [1], parameters={"timeout": [1]}), 400, "'timeout'"),
        ("/models/add/infer", request([1], [1], outputs=[{"name": "z"}]), 400, "'z'"),
        ("/models/add/infer", request([1] * 40_000, [1 << 40]), 400, "its shape"),
        ("/models/add/infer", request([1], [1], more=[[]] * 200_000), 413, "binary data"),
        ("/systemsharedmemory/region/r/register", {"key": "/k", "byte_size": -1}, 400, "out of range"),
        ("/cudasharedmemory/region/r/register", {}, 501, "CUDA"),
        ("/repository/models/absent/load", b"", 404, "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_json_with_the_right_status(ask, path, body, status, cause):
    got, answer = ask(path, body)
    assert (got, cause in answer["error"]) == (status, True), answer


@pytest.mark.parametrize(("after", "declared", "cause"), [(3, None, "3 bytes follow"), (4, "x", "must be a number")])
def test_binary_data_must_match_its_sizes(ask, after, declared, cause):
    text = json.dumps(
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}]}
    )
    length = {"Inference-Header-Content-Length": declared or len(text)}
    status, answer = ask("/models/add/infer", text.encode() + bytes(after), length)

    assert status == 400 and cause in answer["error"]


def test_a_web_page_cannot_unload_a_model(ask):
    assert ask("/repository/models/add/unload", b"", {"Origin": "https://example.test"})[0] == 403
    assert ask("/models/add/ready") == (200, {"name": "add", "ready": True})


def test_health_metadata_and_statistics(server, stock):
    def successes():
        return stock.get_inference_statistics("batched")["model_stats"][0]["inference_stats"]["success"]["count"]

    before = successes()
    stock.infer("batched", [tensor("x", f32(1, 2)[None])], model_version="1", timeout=60_000_000)

    assert successes() == before + 1
    assert stock.is_server_live() and stock.is_server_ready() and stock.is_model_ready("add", "1")
    assert not stock.is_model_ready("absent")
    assert "binary_tensor_data" in stock.get_server_metadata()["extensions"]
    assert stock.get_model_metadata("batched")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    config = stock.get_model_config("batched")
    assert (config["max_batch_size"], config["input"][0]["dims"], config["input"][0]["data_type"]) == (
        8,
        [2],
        "TYPE_FP32",
    )
    assert len(stock.get_inference_statistics()["model_stats"]) > 10


def test_the_repository(stock):
    stock.unload_model("ramp")
    assert not stock.is_model_ready("ramp")
    stock.load_model("ramp")
    assert {"name": "ramp", "version": "1", "state": "READY"} in stock.get_model_repository_index()


def test_shared_memory(stock, segment):
    memory = segment(1, 2, 0, 0)
    name = memory.register(stock, "a name \u00e9")
    given = triton.InferInput("x", [2], "FP32").set_shared_memory(name, 8)
    wanted = triton.InferRequestedOutput("y")
    wanted.set_shared_memory(name, 8, 8)

    output = stock.infer("add", [given], outputs=[wanted]).get_output("y")

    assert memory.values == [1, 2, 2, 3] and output["shape"] == [2] and "data" not in output
    assert stock.get_system_shared_memory_status(name) == [
        {"name": name, "key": memory.key, "offset": 0, "byte_size": 16}
    ]
    stock.unregister_cuda_shared_memory()
    stock.unregister_system_shared_memory(name)
    with pytest.raises(InferenceServerException, match="404"):
        stock.infer("add", [given])


def test_a_client_that_hangs_up_on_a_large_answer_leaves_no_request_behind(server):
    body = json.dumps(request([0.1] * 400_000, [400_000]))
    for read in (False, True):
        with contextlib.closing(http.client.HTTPConnection(server.tcp_target)) as connection:
            connection.request("POST", "/v2/models/add/infer", body)
            assert not read or connection.getresponse().status == 200

    eventually(lambda: server.metric("nnservice_requests_in_progress") == 0)


ODD = [
    None,
    True,
    -1,
    0,
    2,
    1 << 63,
    1 << 70,
    1.5,
    float("nan"),
    "",
    "x",
    "\0" + "0",
    "\ud800",
    "BYTES",
    [],
    [[]],
    ["x"],
    {},
]
KEYS = ["id", "data", "parameters", "binary_data", "binary_data_size", "shared_memory_region", "timeout", "\udc00"]


def mutate(rng, document):
    """Replace, remove or add one value, at any depth."""
    while True:
        key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
        if not (isinstance(document[key], dict | list) and document[key] and rng.random() < 0.8):
            break
        document = document[key]
    if rng.random() < 0.2:
        del document[key]
    else:
        key = rng.choice(KEYS) if isinstance(document, dict) and rng.random() < 0.3 else key
        document[key] = copy.deepcopy(rng.choice(ODD))


def test_no_mutation_of_a_request_is_an_internal_error(server, ask):
    rng, statuses = random.Random(0), collections.Counter()
    outputs = [{"name": "y", "parameters": {"binary_data": False}}]
    originals = [
        ("/models/batched/infer", request([[1, 2]], [1, 2], id="a", outputs=outputs, parameters={"priority": 1})),
        ("/models/same_BYTES/infer", request(["a"], [1], "BYTES", id="a")),
        ("/repository/models/absent/unload", {"parameters": {"unload_dependents": True}, "a": 1}),
        ("/systemsharedmemory/region/fuzz/register", {"key": "/nnservice-test-absent", "offset": 0, "byte_size": 4}),
    ]
    for path, original in rng.choices(originals, [6, 2, 1, 1], k=2000):
        document = copy.deepcopy(original)
        for _ in range(rng.randint(0, 2)):
            mutate(rng, document)
        text = bytearray(json.dumps(document).encode())
        if rng.random() < 0.1:  # long enough to be parsed in slices
            text = text.replace(b"[", b"[" + b" " * 5000) + b" " * 70_000
        if rng.random() < 0.2:
            text[rng.randrange(len(text))] = rng.choice(b'[]{}",:\\0e-\xff')
        status, answer = ask(path, bytes(text))
        statuses[status] += 1
        assert status in (200, 400, 403, 404, 501, 504), (text.strip(), answer)

    assert min(statuses[200], statuses[400]) > 300 and "Traceback" not in server.log
