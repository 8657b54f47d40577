"""Makes the calls that Intel's nn-hal makes, in its order, with its deadlines and its reading of the replies."""

import itertools
from pathlib import Path

import grpc
import numpy as np
from google.protobuf.message_factory import GetMessageClass

from nnservice.v1.foreign import Protocol

pb = Protocol("nnhal")

CHUNK = 10 << 20
# Written out as the driver's own .proto numbers them.
DATA_TYPES = {
    "bool": 0, "bfloat16": 1, "float16": 2, "float32": 3, "float64": 4, "int8": 6, "int16": 7, "int32": 8, "int64": 9,
    "uint8": 12, "uint16": 13, "uint32": 14, "uint64": 15,
}  # fmt: skip


def token(number, **fields):
    return pb.RequestString(token={"data": number}, **fields)


def chunks(number, content):
    """The driver reads until it meets the end, so a whole number of chunks is followed by an empty one."""
    for at in range(0, len(content) + 1, CHUNK):
        yield pb.RequestDataChunks(token={"data": number}, data=content[at : at + CHUNK])


def tensor(index, array):
    kind = DATA_TYPES[array.dtype.name]
    return pb.DataTensor(node_name=str(index), data=array.tobytes(), tensor_shape=array.shape, data_type=kind)


class Driver:
    """One run of the driver on one host: one connection, and tokens from 0. Each method of the service is here."""

    def __init__(self, target, shared_folder=None):
        """`shared_folder` says whether models go by files beside the socket; by default, on a unix socket they do."""
        by_files = target.startswith("unix:") if shared_folder is None else shared_folder
        self.folder = Path(target.removeprefix("unix:")).parent if by_files else None
        options = {"grpc.max_receive_message_length": -1, "grpc.use_local_subchannel_pool": 1}
        self.channel = grpc.insecure_channel(target, [*options.items(), ("grpc.enable_http_proxy", 0)])
        self._tokens = itertools.count()
        for method in pb.service.methods:
            make = self.channel.stream_unary if method.client_streaming else self.channel.unary_unary
            request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
            path = f"/objectDetection.Detection/{method.name}"
            setattr(self, method.name, make(path, request.SerializeToString, reply.FromString))

    def load(self, xml, weights, quantized=False):
        """From the content of an IR's two files. Raises grpc.RpcError where the driver would compute by itself."""
        model = RemoteModel(self, next(self._tokens))
        assert self.prepare(token(model.token), timeout=3).status
        if self.folder:
            for path, content in zip(model.files, (xml, weights), strict=True):
                path.write_bytes(content)
        else:
            assert self.sendXml(chunks(model.token, xml)).status
            assert self.sendBin(chunks(model.token, weights)).status
        assert self.loadModel(token(model.token, quant_type=quantized), timeout=300).status
        return model

    def close(self):
        """As when it dies: nothing is released, and files stay."""
        self.channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class RemoteModel:
    def __init__(self, driver, number):
        self.driver, self.token = driver, number
        self.files = [driver.folder / f"remote_model_{number}.{end}" for end in ("xml", "bin") if driver.folder]
        self.request = pb.RequestDataTensors(token={"data": number})
        self.replies = []
        """To each call of the last execution."""

    def execute(self, *inputs, clear=True):
        """The last reply's tensors by name. The driver skips the clearing when an output had the wrong size."""
        self.replies = []
        for index, array in enumerate(inputs):
            self.request.data_tensors.append(tensor(index, array))
            self.replies.append(self.driver.getInferResult(self.request, timeout=10))
            assert self.replies[-1].data_tensors, "the driver takes a reply without tensors for a failure"
        if clear:
            del self.request.data_tensors[:]
        return {output.node_name: output for output in self.replies[-1].data_tensors}

    def run(self, *inputs, dtype=np.float32):
        """The outputs in order, flat. Like the driver, this takes only their bytes from the reply."""
        outputs = self.execute(*inputs)
        return [np.frombuffer(outputs[str(index)].data, dtype) for index in range(len(outputs))]

    def release(self):
        for path in self.files:
            path.unlink()
        assert self.driver.release(token(self.token)).status
