"""KServe's SDK and nnservice's client in one process. Runs in a venv of its own."""

import asyncio
import sys

import kserve
import numpy as np

import nnservice


def request(model, array, datatype, binary):
    x = kserve.InferInput("x", list(array.shape), datatype)
    x.set_data_from_numpy(array, binary_data=binary)
    return kserve.InferRequest(model, [x], request_id="r")


async def main(address):
    by_grpc, by_rest = kserve.InferenceGRPCClient(address), kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    url, x = f"http://{address}", np.float32([1, 2])
    assert await by_grpc.is_server_ready() and await by_grpc.is_model_ready("add")
    assert await by_rest.is_server_ready(url) and await by_rest.is_model_ready(url, "add")
    for binary in False, True:
        answer = await by_grpc.infer(request("add", x, "FP32", binary))
        assert (answer.id, answer.outputs[0].as_numpy().tolist()) == ("r", [2, 3])
        answer = await by_rest.infer(url, request("add", x, "FP32", binary), model_name="add")
        assert (answer.id, answer.outputs[0].as_numpy().tolist()) == ("r", [2, 3])
    answer = await by_grpc.infer(request("same_BYTES", np.array([b"a", b"bc"], object), "BYTES", True))
    assert answer.outputs[0].as_numpy().tolist() == [b"a", b"bc"]
    await by_grpc.close()
    await by_rest.close()
    with nnservice.Client(address) as client:
        assert client.model("add").run([x])["y"].tolist() == [2, 3]


asyncio.run(main(sys.argv[1]))
