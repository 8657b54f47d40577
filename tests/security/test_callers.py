"""One caller cannot reach another's things, go beyond its rights, or use up what all share."""

import contextlib

import grpc
import onnx
import pytest
import tritonclient.grpc as triton

from nnservice import Client, errors
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import Daemon, eventually
from tests.graphs import f32
from tests.nnhal.driver import Driver, token
from tests.open_inference.support import Segment, refused, shared_input, status_of, tensors

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("runner", "maker", "other", "admin", "unlisted")}
RIGHTS = {"runner": "run", "maker": "prepare", "other": "prepare", "admin": "admin", "unlisted": ""}


def bearer(user):
    return {"authorization": f"Bearer {TOKENS[user]}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    (folder / "tokens").write_text("".join(f"{user} {TOKENS[user]} {RIGHTS[user]}\n" for user in TOKENS))
    (folder / "models").mkdir()
    onnx.save(graphs.add(1), folder / "models/add.onnx")
    flags = ["--tokens", folder / "tokens", "--models", folder / "models", "--pool-root", "/dev/shm"]
    with contextlib.closing(Daemon(*flags, "--max-clients", 12)) as daemon:
        eventually(lambda: daemon.get("/readyz")[0] == 200, 60)
        yield daemon


@pytest.fixture
def connect(guarded):
    with contextlib.ExitStack() as stack:
        yield lambda user: stack.enter_context(Client(guarded.tcp_target, token=TOKENS[user]))
    eventually(lambda: not guarded.status().leases)


@pytest.fixture
def stock(guarded):
    with triton.InferenceServerClient(guarded.tcp_target) as client:
        yield client


def execute(daemon, user, model):

    request = pb.ExecuteRequest(model=model, inputs=[{"data": f32(1).tobytes(), "shape": [1]}])
    with grpc.insecure_channel(daemon.tcp_target) as channel:
        call = channel.unary_unary("/nnservice.v1.NeuralNetworks/Execute")
        call(request.SerializeToString(), metadata=list(bearer(user).items()))


def test_run_reaches_the_served_models_and_no_others(guarded, connect, stock):
    runner, uploaded = connect("runner"), connect("maker").prepare(graphs.add(5))

    assert runner.model("add").run([f32(1)])["y"] == 2
    assert stock.infer("add", tensors(x=f32(1)), headers=bearer("runner")).as_numpy("y") == 2
    for upload in (runner.prepare, runner.supported_operations):
        with pytest.raises(errors.PermissionDenied, match="needs the right 'prepare'"):
            upload(graphs.add(2))
    with refused("PERMISSION_DENIED", "needs the right 'prepare'"):
        execute(guarded, "runner", uploaded.id)
    with Driver(guarded.tcp_target) as driver, pytest.raises(grpc.RpcError) as caught:
        driver.prepare(token(0), metadata=list(bearer("runner").items()))
    assert status_of(caught.value) == "PERMISSION_DENIED"


def test_only_admin_loads_unloads_and_sees_the_models_of_others(connect, stock):
    maker = connect("maker")
    with maker.prepare(graphs.add(5), name="secret"):
        seen = {user: sorted(row.name for row in connect(user).status().models) for user in TOKENS}
    for change in (stock.unload_model, stock.load_model):
        with refused("PERMISSION_DENIED", "needs the right 'admin'"):
            change("add", headers=bearer("maker"))
    for user in ("admin", "unlisted"):
        stock.unload_model("add", headers=bearer(user))
        stock.load_model("add", headers=bearer(user))

    assert [user for user in TOKENS if seen[user] == ["add", "secret"]] == ["maker", "admin", "unlisted"]
    assert seen["runner"] == seen["other"] == ["add"]


def test_a_region_belongs_to_the_user_who_registered_it(stock):
    owner, stranger = bearer("runner"), bearer("admin")
    with Segment(1, 2) as mine, Segment(10, 20) as theirs:

        def add(headers):
            return stock.infer("add", [shared_input("x", [2], "r", 8)], headers=headers).as_numpy("y").tolist()

        stock.register_system_shared_memory("r", mine.key, 8, headers=owner)
        assert not stock.get_system_shared_memory_status(headers=stranger).regions
        with refused("NOT_FOUND"):
            add(stranger)
        with refused("PERMISSION_DENIED", "another user has registered"):
            stock.register_system_shared_memory("alias", mine.key, 8, headers=stranger)
        stock.unregister_system_shared_memory("r", headers=stranger)
        stock.register_system_shared_memory("r", theirs.key, 8, headers=stranger)

        assert (add(owner), add(stranger)) == ([2, 3], [11, 21])


def take_every_lease(connect, user):
    count = 0
    with contextlib.suppress(errors.ResourceExhausted):
        while connect(user):
            count += 1
    return count


def test_one_user_cannot_take_every_lease(connect):
    assert take_every_lease(connect, "maker") == 9  # three quarters of 12
    assert connect("other").prepare(graphs.add(3)).run([f32(1)])["y"] == 4


def test_a_daemon_with_one_user_gives_it_everything(start_daemon, tmp_path):
    (tmp_path / "tokens").write_text(f"maker {TOKENS['maker']}\n")
    daemon = start_daemon("--tokens", tmp_path / "tokens", "--max-clients", 12)
    with contextlib.ExitStack() as stack:
        connect = lambda user: stack.enter_context(Client(daemon.tcp_target, token=TOKENS[user]))  # noqa: E731
        assert take_every_lease(connect, "maker") == 12
