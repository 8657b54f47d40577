import contextlib

import grpc
import pytest

Code = grpc.StatusCode


@contextlib.contextmanager
def refused(code, cause):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    assert cause in caught.value.details()
