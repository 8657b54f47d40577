import asyncio
import queue
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import model_config_pb2, service_pb2

from nnservice import Client
from nnservice.edges.open_inference.inference import parse_request
from nnservice.edges.open_inference.protocol import pb as ours
from nnservice.edges.wire_format import field_head
from tests.daemons import eventually
from tests.graphs import FOREVER, f32
from tests.open_inference.scenarios import raw_request
from tests.open_inference.support import ONNX_TYPES, extremes, refused, stub, tensors

CONTENTS = {
    "bool_contents": ["BOOL"],
    "int_contents": ["INT8", "INT16", "INT32"],
    "int64_contents": ["INT64"],
    "uint_contents": ["UINT8", "UINT16", "UINT32"],
    "uint64_contents": ["UINT64"],
    "fp32_contents": ["FP32"],
    "fp64_contents": ["FP64"],
    "bytes_contents": ["BYTES"],
}


def forever():
    return tensors(n=np.array(FOREVER), x=f32(0))


def typed(datatype, field, values):
    x = {"datatype": datatype, "shape": [len(values)], "contents": {field: values}}
    return raw_request(model_name=f"same_{datatype}", x=x, raw_input_contents=[])


def test_our_statement_of_the_protocol_matches_the_clients():
    def check(mine, theirs):
        for field in mine.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
            if field.message_type:
                check(field.message_type, other.message_type)

    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    assert ours.service.full_name == theirs.full_name
    for other in theirs.methods:
        method = ours.service.methods_by_name[other.name]
        assert (method.client_streaming, method.server_streaming) == (other.client_streaming, other.server_streaming)
        check(method.input_type, other.input_type)
        check(method.output_type, other.output_type)
    for value in ours.service.file.enum_types_by_name["DataType"].values:
        assert value.number == model_config_pb2.DataType.Value(value.name)


@pytest.mark.parametrize("length", [0, 1, 127, 128, 16383, 16384, 1 << 21])
def test_a_field_joined_by_hand_is_what_protobuf_writes(length):
    message = service_pb2.ModelInferResponse(raw_output_contents=[bytes(length)])
    assert field_head(6, length) + bytes(length) == message.SerializeToString()


def test_splitting_a_large_request_agrees_with_protobuf_however_it_is_damaged():
    rng, outcomes = random.Random(0), set()
    for _ in range(1000):
        raws = [{"raw_input_contents": [rng.randbytes(size)]} for size in (0, 130, 40_000)]
        fields = [service_pb2.ModelInferRequest(**field).SerializeToString() for field in raws]
        fields += [raw_request(id="a").SerializeToString(), b"\x78\x01", b"\x82\x10\x01z"]  # two are unknown
        fields = list(map(bytearray, rng.sample(fields, len(fields))))
        if rng.random() < 0.7:
            rng.choice(fields)[rng.randrange(2)] = rng.randrange(256)
        message = b"".join(fields)
        try:
            expected = ours.ModelInferRequest.FromString(message)
        except DecodeError:
            outcomes.add("refused")
            with pytest.raises(DecodeError):
                parse_request(message)
        else:
            outcomes.add("read")
            request, data = parse_request(message)
            request.raw_input_contents.extend(map(bytes, data))
            assert request == expected
    assert outcomes == {"read", "refused"}


def test_reflection_describes_every_service(server):
    with grpc.insecure_channel(server.target) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool, names = descriptor_pool.DescriptorPool(database), database.get_services()
        methods = {name: pool.FindServiceByName(name).methods_by_name for name in names}
        assert isinstance(database.FindFileByName("nnservice/v1/execution.proto"), descriptor_pb2.FileDescriptorProto)
    assert "Execute" in methods["nnservice.v1.NeuralNetworks"]
    assert "ModelInfer" in methods["inference.GRPCInferenceService"]
    assert "getInferResult" in methods["objectDetection.Detection"]
    assert "Check" in methods["grpc.health.v1.Health"]


def test_both_clients_in_one_process_reach_the_same_model(stock, address):
    with Client(address) as client:
        assert client.model("add").run([f32(1)])["y"] == stock.infer("add", tensors(x=f32(1))).as_numpy("y") == 2


def test_server_metadata_names_only_what_is_offered(stock):
    metadata = stock.get_server_metadata()
    assert metadata.name == "nnservice"
    assert {"classification", "model_repository", "statistics", "system_shared_memory"} <= set(metadata.extensions)
    assert not {"sequence", "cuda_shared_memory", "trace"} & set(metadata.extensions)


@pytest.mark.parametrize("datatype", ONNX_TYPES)
def test_a_datatype_is_described_and_keeps_its_bytes(server, datatype):
    x, name = extremes(datatype), f"same_{datatype}"
    with triton.InferenceServerClient(server.target) as client:
        y = client.infer(name, tensors(x=x)).as_numpy("y")
        assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())
        assert client.get_model_metadata(name).outputs[0].datatype == datatype
        kind = client.get_model_config(name, as_json=True)["config"]["input"][0]["data_type"]
        assert kind == "TYPE_" + datatype.replace("BYTES", "STRING")


def test_typed_contents_of_every_kind(server):
    with stub(server.target) as service:
        for field, datatypes in CONTENTS.items():
            for datatype in datatypes:
                values = extremes(datatype).tolist()
                answer = service.ModelInfer(typed(datatype, field, values))
                assert triton.InferResult(answer).as_numpy("y").tolist() == values
        with refused("INVALID_ARGUMENT", "holds 128, which is outside INT8"):
            service.ModelInfer(typed("INT8", "int_contents", [1, 128]))
        with refused("INVALID_ARGUMENT", "FP16 goes in raw_input_contents"):
            service.ModelInfer(typed("FP16", "fp32_contents", [1]))


def test_large_typed_contents_are_converted_in_pieces(server):
    values = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, 600_000).tolist()
    with stub(server.target) as service:
        for _ in range(2):  # the second finds its plan
            answer = service.ModelInfer(typed("INT16", "int_contents", values))
            assert triton.InferResult(answer).as_numpy("y").tolist() == values
        with refused("INVALID_ARGUMENT", "holds 32768, which is outside INT16"):
            service.ModelInfer(typed("INT16", "int_contents", [*values, 1 << 15]))


def test_onnx_strings_must_be_utf8(stock):
    with refused("INVALID_ARGUMENT", "not UTF-8"):
        stock.infer("same_BYTES", tensors(x=np.array([b"\xff"], object)))


def test_requests_that_look_alike_can_have_answers_of_other_shapes(stock):
    for n in 3, 0, 100_000, 3:
        assert stock.infer("ramp", tensors(n=np.array(n))).as_numpy("y").tolist() == list(range(n))


def test_a_tensor_above_grpcs_default_limit(stock):
    x = np.arange(3 << 20, dtype=np.float32)
    assert np.array_equal(stock.infer("add", tensors(x=x)).as_numpy("y"), x + 1)


def test_a_shape_cannot_be_left_out(stock):
    with refused("INVALID_ARGUMENT", "has shape [], but the model takes float32[N]"):
        stock.infer("add", tensors(x=np.array(1, np.float32)))


def test_concurrent_callers_get_their_own_answers(stock):
    def call(k):
        result = stock.infer("batched", tensors(x=f32([k, -k])), request_id=str(k), priority=k % 4)
        return result.get_response().id, result.as_numpy("y").tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(200))) == [(str(k), [[k + 2, 2 - k]]) for k in range(200)]


def test_callbacks(stock):
    answers = queue.Queue()
    for k in range(20):
        stock.async_infer("add", tensors(x=f32(k)), lambda result, error: answers.put(error or result))
    assert sorted(answers.get(timeout=60).as_numpy("y")[0] for _ in range(20)) == list(range(1, 21))


def test_a_stream_answers_in_order_and_names_the_request_that_failed(address):
    requests = [raw_request(id=str(k), model_name="absent" if k == 2 else "add") for k in range(5)]
    with stub(address) as service:
        answers = list(service.ModelStreamInfer(iter(requests)))
        with refused("NOT_FOUND", "absent"):
            list(service.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")]))
    assert [(a.infer_response.id, bool(a.error_message)) for a in answers] == [(str(k), k == 2) for k in range(5)]
    assert all(answer.infer_response.parameters["triton_final_response"].bool_param for answer in answers)


def test_a_failed_streamed_request_names_its_model_and_version(address):
    requests = [raw_request(x={"datatype": "INT32"}), typed("INT8", "int_contents", [128])]
    with stub(address) as service:
        answers = [answer.infer_response for answer in service.ModelStreamInfer(iter(requests))]
    assert [(a.model_name, a.model_version) for a in answers] == [("add", "1"), ("same_INT8", "")]


def test_the_requests_of_a_stream_overlap(server, stock):
    def successes():
        return stock.get_inference_statistics("add").model_stats[0].inference_stats.success.count

    before = successes()
    stock.start_stream(lambda result, error: None)
    stock.async_stream_infer("count", forever())
    stock.async_stream_infer("add", tensors(x=f32(1)))
    eventually(lambda: successes() == before + 1)
    stock.stop_stream(cancel_requests=True)
    eventually(lambda: not server.metric("nnservice_executions_running"))


def test_a_long_stream_is_answered_whole_and_in_order(address):
    requests = [raw_request(id=str(k), model_name=["add", "same_FP32"][k % 2]) for k in range(1000)]
    with stub(address) as service:
        assert [int(a.infer_response.id) for a in service.ModelStreamInfer(iter(requests))] == list(range(1000))


def test_asyncio(address):
    async def requests():
        for k in range(3):
            yield {"model_name": "add", "inputs": tensors(x=f32(k))}

    async def main():
        async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
            results = await asyncio.gather(*(client.infer("add", tensors(x=f32(k))) for k in range(3)))
            results += [result async for result, _ in client.stream_infer(requests())]
        return [result.as_numpy("y")[0] for result in results]

    assert asyncio.run(main()) == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("limit", [{"timeout": 50_000}, {"client_timeout": 0.05}], ids=str)
def test_a_timeout_stops_the_execution(server, stock, limit):
    with refused("DEADLINE_EXCEEDED"):
        stock.infer("count", forever(), **limit)
    eventually(lambda: not server.metric("nnservice_executions_running"))
    assert stock.infer("count", tensors(n=np.array(2), x=f32(0)), timeout=60_000_000).as_numpy("y") == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_a_busy_model_blocks_no_other_call_and_can_be_cancelled(server, stock, streamed):
    errors = queue.Queue()
    if streamed:
        stock.start_stream(lambda result, error: errors.put(error))
        stock.async_stream_infer("count", forever())
    else:
        call = stock.async_infer("count", forever(), lambda result, error: errors.put(error))
    eventually(lambda: server.metric("nnservice_executions_running"))

    assert stock.is_server_live()
    assert stock.infer("add", tensors(x=f32(1))).as_numpy("y") == 2

    stock.stop_stream(cancel_requests=True) if streamed else call.cancel()
    assert errors.get(timeout=60).status() == "StatusCode.CANCELLED"
    eventually(lambda: not server.metric("nnservice_executions_running"))


def test_statistics_count_failures_and_list_every_model(stock):
    (before,) = stock.get_inference_statistics("add", "1").model_stats
    stock.infer("add", tensors(x=f32(1, 2, 3)))
    with refused("INVALID_ARGUMENT"):
        stock.infer("add", tensors(x=np.int32([1])))

    rows = {row.name: row for row in stock.get_inference_statistics().model_stats}

    after = rows["add"].inference_stats
    assert rows["add"].inference_count == before.inference_count + 1
    assert after.fail.count == before.inference_stats.fail.count + 1
    assert after.success.ns > after.compute_infer.ns > before.inference_stats.compute_infer.ns
    assert rows["complex"].last_inference == 0 < rows["add"].last_inference


def test_what_is_not_offered_says_why(stock):
    for reason, call in {
        "use system shared memory": lambda: stock.register_cuda_shared_memory("r", b"", 0, 4),
        "tracing": stock.get_trace_settings,
        "log": stock.get_log_settings,
        "cannot bring files": lambda: stock.load_model("add", files={"file:1/model.onnx": b""}),
        "no such datatype": lambda: stock.get_model_metadata("complex"),
    }.items():
        with refused("UNIMPLEMENTED", reason):
            call()


def test_kserve_names_the_model_in_the_first_field(server):
    with stub(server.target) as service:
        for call, request, ready in (
            (service.RepositoryModelUnload, service_pb2.RepositoryModelUnloadRequest, False),
            (service.RepositoryModelLoad, service_pb2.RepositoryModelLoadRequest, True),
        ):
            call(request(repository_name="ramp"))
            assert service.ModelReady(service_pb2.ModelReadyRequest(name="ramp")).ready is ready
            with refused("UNIMPLEMENTED", "one repository"):
                call(request(repository_name="other", model_name="ramp"))
            with refused("INVALID_ARGUMENT", "names no model"):
                call(request())


def test_a_daemon_without_models_says_so(daemon):
    with triton.InferenceServerClient(daemon.target) as client:
        assert client.is_server_ready()
        assert not client.get_model_repository_index().models
        with refused("NOT_FOUND", "no --models"):
            client.infer("add", tensors(x=f32(1)))
        with refused("PERMISSION_DENIED", "--pool-root"):
            client.register_system_shared_memory("r", "/r", 4)


def test_a_damaged_request_is_the_callers_fault(server):
    rng = random.Random(0)
    originals = [raw_request(parameters={"priority": {"uint64_param": 2}}), typed("INT8", "int_contents", [1, 2])]
    codes = set()
    with grpc.insecure_channel(server.target) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for _ in range(400):
            damaged = bytearray(rng.choice(originals).SerializeToString())
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
            codes.add(call.future(bytes(damaged)).code().name)
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
