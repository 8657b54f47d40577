"""Models, and shorthand for the stock tritonclient."""

import contextlib
import itertools
import os

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory, triton_to_np_dtype

from tests import graphs

ONNX_TYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)},
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}

MODELS = {
    "add": graphs.add(1),
    "subtract": graphs.subtract(),
    "ramp": graphs.ramp(),
    "count": graphs.count(),
    "complex": graphs.identity("complex64"),
    "batched": graphs.add(2, "N, 2"),
    **{f"same_{name}": graphs.identity(kind) for name, kind in ONNX_TYPES.items()},
}

_keys = itertools.count()


def extremes(datatype):
    if datatype == "BYTES":
        return np.array([b"", b"plain", "h\u00e9".encode(), b"a\0b"], object)
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    return np.array([0, -1.5, np.inf], dtype)


def tensor(name, array):
    given = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    given.set_data_from_numpy(array)
    return given


def tensors(**arrays):
    return list(itertools.starmap(tensor, arrays.items()))


def shared_input(name, shape, region, size, offset=0, datatype="FP32"):
    given = triton.InferInput(name, shape, datatype)
    given.set_shared_memory(region, size, offset)
    return given


def shared_output(name, region, size, offset=0):
    wanted = triton.InferRequestedOutput(name)
    wanted.set_shared_memory(region, size, offset)
    return wanted


class Segment(contextlib.AbstractContextManager):
    """POSIX shared memory, made by tritonclient's own module, holding float32 values."""

    def __init__(self, *values):
        self.name = f"nnservice-test-{os.getpid()}-{next(_keys)}"
        self.key, self.size = f"/{self.name}", 4 * len(values)
        self._handle = shared_memory.create_shared_memory_region(self.name, self.key, self.size)
        shared_memory.set_shared_memory_region(self._handle, [graphs.f32(*values)])

    def register(self, client, name=None):
        client.register_system_shared_memory(name or self.name, self.key, self.size)
        return name or self.name

    @property
    def values(self):
        return shared_memory.get_contents_as_numpy(self._handle, np.float32, [self.size // 4]).tolist()

    def __exit__(self, *_):
        if handle := self.__dict__.pop("_handle", None):
            shared_memory.destroy_shared_memory_region(handle)


@contextlib.contextmanager
def refused(code, text=""):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        yield
    assert status_of(caught.value) == code, caught.value
    assert text in str(caught.value)


def status_of(error):
    return str(error.code() if isinstance(error, grpc.RpcError) else error.status()).removeprefix("StatusCode.")


@contextlib.contextmanager
def stub(target):
    """For requests that tritonclient would not build."""
    with grpc.insecure_channel(target) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)
