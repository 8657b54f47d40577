import contextlib

import onnx
import pytest
import tritonclient.grpc as triton

from tests.daemons import Daemon, eventually
from tests.open_inference import cases, support


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in support.MODELS.items():
        onnx.save(model, folder / f"{name}.onnx")
    cases.save(folder, "undeclared", {"backend": "onnxruntime"}, {1: support.MODELS["add"]})
    (folder / "batched.toml").write_text("max_batch = 8")
    with contextlib.closing(Daemon("--models", folder, "--pool-root", "/dev/shm")) as daemon:
        eventually(lambda: daemon.get("/readyz")[0] == 200 or "did not load" in daemon.log, 120)
        assert "did not load" not in daemon.log
        yield daemon


@pytest.fixture(params=["target", "tcp_target"], ids=["socket", "tcp"])
def address(request, server):
    return getattr(server, request.param)


@pytest.fixture
def stock(address):
    with triton.InferenceServerClient(address) as client:
        yield client


@pytest.fixture
def segment():
    with contextlib.ExitStack() as stack:
        yield lambda *values: stack.enter_context(support.Segment(*values))
