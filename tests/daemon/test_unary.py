"""A call with one request and one reply behaves alike on our shortcut through grpcio and on its usual way."""

import sys
import threading

import grpc
import pytest

from nnservice.api import unary
from nnservice.channel.wire import ERROR_KEY
from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import Daemon, eventually
from tests.graphs import FOREVER
from tests.wire import SERVICE, Grpc, refused

EXECUTE = f"/{SERVICE.full_name}/Execute"
WITHOUT_SHORTCUT = """
import sys
from nnservice.api import unary
from nnservice.cli import main

unary.USABLE = False
del sys.argv[1 : sys.argv.index("serve")]
main()
"""


@pytest.fixture(scope="module", params=[[], [sys.executable, "-c", WITHOUT_SHORTCUT]], ids=["shortcut", "usual"])
def served(request):
    daemon = Daemon("--max-inline-size", 1000, prefix=request.param)
    yield daemon
    assert daemon.stop() == 0
    daemon.close()


@pytest.fixture
def stub(served):
    with Grpc(served.tcp_target) as stub:
        yield stub


def counting(stub, n):
    inputs = [ex.Argument(data=n.to_bytes(8, "little")), ex.Argument(data=bytes(4), shape=[1])]
    return pb.ExecuteRequest(model=stub.prepare(graphs.count()), inputs=inputs).SerializeToString()


def test_the_shortcut_is_on_for_the_pinned_grpcio():
    """When this fails after an upgrade, raise the limit in `unary.USABLE` and see whether the rest passes."""
    assert unary.USABLE


def test_a_refusal_has_its_code_text_and_trailer(stub):
    with pytest.raises(grpc.RpcError) as failure:
        stub.GetModel(pb.ModelId(id="née"))
    packed = ex.Error.FromString(dict(failure.value.trailing_metadata())[ERROR_KEY])
    assert (failure.value.code().name, packed.kind) == ("NOT_FOUND", ex.Error.KIND_UNKNOWN_MODEL)
    assert failure.value.details() == packed.message == "no model 'née' is prepared here"


def test_a_missing_damaged_or_oversized_request_is_refused(stub):
    with refused("UNIMPLEMENTED", "request"):
        stub.channel.stream_unary(EXECUTE)(iter([]), timeout=60)
    with refused("INVALID_ARGUMENT", "not a valid ExecuteRequest"):
        stub.Execute(b"\xff")
    with refused("RESOURCE_EXHAUSTED", "larger than max"):
        stub.Execute(bytes(17 << 20))


def test_cancelling_stops_the_engine(served, stub):
    call = stub.channel.unary_unary(EXECUTE).future(counting(stub, FOREVER))
    eventually(lambda: served.metric("nnservice_executions_running") == 1)
    call.cancel()
    eventually(lambda: served.metric("nnservice_executions_running") == 0)


def test_a_caller_that_holds_its_request_back_delays_nobody(stub):
    request, release = counting(stub, 2), threading.Event()
    slow = [stub.channel.stream_unary(EXECUTE).future(request for _ in [0] if release.wait(60)) for _ in range(3)]
    answer = stub.Execute(request)
    release.set()
    assert answer.outputs[0].data == graphs.f32(2).tobytes()
    assert [ex.Result.FromString(call.result(60)) for call in slow] == [answer] * 3
