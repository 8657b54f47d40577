"""Calls with their outcomes. Both nnservice and the real Triton are held to these."""

import queue

import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import InferenceServerException

from tests.graphs import f32
from tests.open_inference.support import (
    ONNX_TYPES,
    Segment,
    extremes,
    refused,
    shared_input,
    shared_output,
    stub,
    tensors,
)

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def raw_request(**fields):
    x = {"name": "x", "datatype": "FP32", "shape": [2]} | fields.pop("x", {})
    return pb.ModelInferRequest(**{"model_name": "add", "inputs": [x], "raw_input_contents": [bytes(8)]} | fields)


@scenario
def health(client, _):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("add")
    assert client.is_model_ready("add", "1")
    assert not client.is_model_ready("add", "2")
    assert not client.is_model_ready("absent")


@scenario
def metadata_and_config(client, _):
    metadata, config = client.get_model_metadata("subtract"), client.get_model_config("subtract").config
    assert (metadata.name, metadata.versions) == ("subtract", ["1"])
    assert [(x.name, x.datatype, x.shape) for x in metadata.inputs] == [("a", "FP32", [-1]), ("b", "FP32", [-1])]
    assert [x.name for x in metadata.outputs] == ["difference", "sum"]
    assert (config.name, config.max_batch_size) == ("subtract", 0)
    assert [(x.data_type, x.dims) for x in (*config.input, *config.output)] == [(11, [-1])] * 4


@scenario
def a_batching_model_has_its_first_axis_in_metadata_but_not_in_config(client, _):
    config = client.get_model_config("batched").config
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (8, [2], [2])
    assert client.get_model_metadata("batched").inputs[0].shape == [-1, 2]


@scenario
def the_whole_answer(client, _):
    answer = client.infer("add", tensors(x=f32(1, 2)), request_id="r\u00e9").get_response()
    outputs = [{"name": "y", "datatype": "FP32", "shape": [2]}]
    assert answer == pb.ModelInferResponse(
        model_name="add", model_version="1", id="r\u00e9", outputs=outputs, raw_output_contents=[f32(2, 3).tobytes()]
    )


@scenario
def every_datatype(client, _):
    for datatype in ONNX_TYPES.keys() - {"BF16"}:  # Triton's ONNX Runtime backend has none
        x = extremes(datatype)[:3]  # it also cuts a string at a NUL
        result = client.infer(f"same_{datatype}", tensors(x=x))
        assert (result.get_output("y").datatype, result.as_numpy("y").tolist()) == (datatype, x.tolist())


@scenario
def inputs_in_any_order_and_only_the_outputs_asked_for(client, _):
    result = client.infer("subtract", tensors(b=f32(1), a=f32(5)), outputs=[triton.InferRequestedOutput("difference")])
    assert [output.name for output in result.get_response().outputs] == ["difference"]
    assert result.as_numpy("difference").tolist() == [4]


@scenario
def an_empty_tensor(client, _):
    assert client.infer("add", tensors(x=f32())).as_numpy("y").shape == (0,)


@scenario
def typed_contents_are_answered_raw(_, address):
    with stub(address) as service:
        answer = service.ModelInfer(raw_request(x={"contents": {"fp32_contents": [1, 2]}}, raw_input_contents=[]))
    assert answer.raw_output_contents == [f32(2, 3).tobytes()]


@scenario
def unknown_models(client, _):
    for name, version in ("absent", ""), ("add", "7"):
        for call in client.get_model_metadata, client.get_model_config:
            with refused("NOT_FOUND"):
                call(name, version)
        with refused("NOT_FOUND"):
            client.infer(name, tensors(x=f32(1)), version)


@scenario
def wrong_tensors(client, _):
    for inputs in (
        tensors(z=f32(1)),
        tensors(x=np.int32([1])),
        tensors(x=np.float16([1])),
        tensors(x=f32([1, 2])),
        tensors(x=f32(1), z=f32(1)),
        tensors(x=f32(1)) * 2,
        [],
    ):
        with refused("INVALID_ARGUMENT"):
            client.infer("add", inputs)
    with refused("INVALID_ARGUMENT"):
        client.infer("add", tensors(x=f32(1)), outputs=[triton.InferRequestedOutput("z")])


@scenario
def wrong_contents(_, address):
    with stub(address) as service:
        for request in (
            raw_request(raw_input_contents=[bytes(7)]),
            raw_request(raw_input_contents=[bytes(12)]),
            raw_request(raw_input_contents=[]),
            raw_request(x={"shape": [-1]}),
            raw_request(x={"datatype": "FP33"}),
            raw_request(x={"contents": {"fp32_contents": [1, 2]}}),
            raw_request(x={"contents": {"int_contents": [1, 2]}}, raw_input_contents=[]),
            raw_request(x={"datatype": "BYTES"}, model_name="same_BYTES", raw_input_contents=[b"\xff" * 8]),
            raw_request(parameters={"timeout": {"string_param": "1"}}),
            raw_request(parameters={"priority": {"int64_param": -1}}),
        ):
            with refused("INVALID_ARGUMENT"):
                service.ModelInfer(request)


@scenario
def a_stream_outlives_a_failed_request(client, _):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    client.async_stream_infer("add", tensors(z=f32(1)), request_id="bad")
    assert isinstance(answers.get(timeout=60), InferenceServerException)
    client.async_stream_infer("add", tensors(x=f32(1)), request_id="good", enable_empty_final_response=True)
    result = answers.get(timeout=60)
    client.stop_stream()
    assert (result.get_response().id, result.as_numpy("y").tolist()) == ("good", [2])
    assert result.get_response().parameters["triton_final_response"].bool_param
    assert answers.empty()


@scenario
def unknown_and_idle_parameters_are_ignored(_, address):
    unknown = {"content_type": {"string_param": "np"}}
    wanted = [{"name": "y", "parameters": unknown}]
    request = raw_request(
        x={"parameters": unknown}, parameters=unknown | {"sequence_id": {"int64_param": 0}}, outputs=wanted
    )
    with stub(address) as service:
        assert service.ModelInfer(request).raw_output_contents == [f32(1, 1).tobytes()]


@scenario
def classification(client, _):
    wanted = [triton.InferRequestedOutput("y", class_count=5)]
    for x, expected in (
        (f32([1, 2.5], [0, -3]), [[b"4.500000:1", b"3.000000:0"], [b"2.000000:0", b"-1.000000:1"]]),
        (f32([1, 0], [0, 1]), [[b"3.000000:0", b"2.000000:1"], [b"3.000000:1", b"2.000000:0"]]),
    ):
        assert client.infer("batched", tensors(x=x), outputs=wanted).as_numpy("y").tolist() == expected
    with refused("INVALID_ARGUMENT"):
        client.infer("same_BOOL", tensors(x=np.array([True])), outputs=wanted)


@scenario
def statistics(client, _):
    def counts():
        (row,) = client.get_inference_statistics("batched").model_stats
        assert (row.name, row.version) == ("batched", "1")
        return np.array([row.inference_count, row.execution_count, row.inference_stats.success.count])

    before = counts()
    client.infer("batched", tensors(x=np.zeros((3, 2), np.float32)))
    while not (counts() - before).all():  # Triton counts after it has answered
        pass
    assert (counts() - before).tolist() == [3, 1, 1]


@scenario
def shared_memory(client, _):
    with Segment(9, 5, 7, 9, 9, 9, 9) as segment:
        client.register_system_shared_memory(segment.name, segment.key, 28)
        inputs = [shared_input("a", [2], segment.name, 8, offset=4), *tensors(b=f32(1, 2))]
        outputs = [shared_output("difference", segment.name, 12, offset=16), triton.InferRequestedOutput("sum")]

        result = client.infer("subtract", inputs, outputs=outputs)

        assert segment.values == [9, 5, 7, 9, 4, 5, 9]
        assert result.as_numpy("sum").tolist() == [6, 9]
        assert result.get_response().raw_output_contents[0] == b""
        assert result.get_output("difference").shape == [2]
        status = client.get_system_shared_memory_status(segment.name).regions[segment.name]
        assert (status.name, status.key, status.offset, status.byte_size) == (segment.name, segment.key, 0, 28)
        client.unregister_system_shared_memory(segment.name)
        with refused("NOT_FOUND"):
            client.get_system_shared_memory_status(segment.name)
        with refused("NOT_FOUND"):
            client.infer("subtract", inputs, outputs=outputs)


@scenario
def wrong_use_of_shared_memory(client, _):
    with Segment(1, 2) as segment, Segment(0) as other:
        name = segment.register(client)
        with refused("ALREADY_EXISTS"):
            other.register(client, name)
        with refused("INVALID_ARGUMENT"):
            client.register_system_shared_memory(other.name, other.key, 8)
        for given in shared_input("x", [2], name, 8, offset=4), shared_input("x", [2], name, 4):
            with refused("INVALID_ARGUMENT"):
                client.infer("add", [given])
        client.unregister_system_shared_memory(name)


@scenario
def the_calls_that_clients_start_with(client, _):
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()
    client.unregister_system_shared_memory("absent")
    assert not client.get_cuda_shared_memory_status().regions


@scenario
def unload_and_load(client, _):
    def state():
        return next(
            (row.version, row.state, row.reason)
            for row in client.get_model_repository_index().models
            if row.name == "same_INT8"
        )

    client.unload_model("absent")
    client.unload_model("same_INT8")
    assert not client.is_model_ready("same_INT8")
    while state()[1] == "UNLOADING":
        pass
    assert state() == ("1", "UNAVAILABLE", "unloaded")
    with refused("NOT_FOUND"):
        client.infer("same_INT8", tensors(x=np.int8([1])))
    client.load_model("same_INT8")
    assert state() == ("1", "READY", "")
    assert client.infer("same_INT8", tensors(x=np.int8([1]))).as_numpy("y").tolist() == [1]


def _into_too_small_a_region(client):
    with Segment(0) as segment:
        try:
            client.infer("add", tensors(x=f32(1, 2)), outputs=[shared_output("y", segment.register(client), 4)])
        finally:
            client.unregister_system_shared_memory(segment.name)


def _unaligned_region(client):
    with Segment(0, 0) as segment:
        client.register_system_shared_memory(segment.name, segment.key, 4, offset=1)
        client.unregister_system_shared_memory(segment.name)


def _add(**options):
    return lambda client: client.infer("add", tensors(x=f32(1, 2)), **options)


def _no_classes(client):
    wanted = triton.InferRequestedOutput("y")
    wanted._get_tensor().parameters["classification"].int64_param = 0
    client.infer("add", tensors(x=f32(1, 2)), outputs=[wanted])


# Where the two differ on purpose: the call, our status, and Triton's. docs/triton.md lists them.
DIFFERENCES = {
    "small output": (_into_too_small_a_region, "INVALID_ARGUMENT", "INTERNAL"),
    "absent key": (
        lambda client: client.register_system_shared_memory("r", "/nnservice-absent", 4),
        "NOT_FOUND",
        "INTERNAL",
    ),
    "unaligned region": (_unaligned_region, "OK", "INVALID_ARGUMENT"),
    "load an absent model": (lambda client: client.load_model("absent"), "NOT_FOUND", "INTERNAL"),
    "statistics of an absent model": (
        lambda client: client.get_inference_statistics("absent"),
        "NOT_FOUND",
        "INVALID_ARGUMENT",
    ),
    "over max_batch": (
        lambda client: client.infer("batched", tensors(x=np.zeros((9, 2), "f4"))),
        "OK",
        "INVALID_ARGUMENT",
    ),
    "no classes": (_no_classes, "OK", "INVALID_ARGUMENT"),
    "classes of FP16": (
        lambda client: client.infer(
            "same_FP16", tensors(x=np.float16([1])), outputs=[triton.InferRequestedOutput("y", 1)]
        ),
        "OK",
        "INVALID_ARGUMENT",
    ),
    "a vector": (lambda client: client.infer("undeclared", tensors(x=f32(1, 2))), "OK", "INVALID_ARGUMENT"),
    "timeout": (_add(timeout=1), "DEADLINE_EXCEEDED", "OK"),
}
