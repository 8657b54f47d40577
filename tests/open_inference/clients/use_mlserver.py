"""MLServer's codecs and stubs, and nnservice's client, in one process. Runs in a venv of its own."""

import sys
import urllib.request

import grpc
import numpy as np
from mlserver.codecs import NumpyCodec
from mlserver.grpc import converters, dataplane_pb2_grpc
from mlserver.types import InferenceRequest, InferenceResponse, Parameters

import nnservice

address, x = sys.argv[1], np.float32([[1, 2]])
request = InferenceRequest(inputs=[NumpyCodec.encode_input("x", x)], parameters=Parameters(content_type="np"))

with grpc.insecure_channel(address) as channel:
    message = converters.ModelInferRequestConverter.from_types(request, model_name="batched")
    answer = dataplane_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message)
assert NumpyCodec.decode_output(converters.ModelInferResponseConverter.to_types(answer).outputs[0]).tolist() == [[3, 4]]

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
url, body = f"http://{address}/v2/models/batched/infer", request.model_dump_json().encode()
with opener.open(urllib.request.Request(url, body, {"content-type": "application/json"})) as reply:
    assert NumpyCodec.decode_output(InferenceResponse.model_validate_json(reply.read()).outputs[0]).tolist() == [[3, 4]]

with nnservice.Client(address) as client:
    assert client.model("batched").run([x])["y"].tolist() == [[3, 4]]
