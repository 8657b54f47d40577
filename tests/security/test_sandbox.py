"""What a model that has taken over its worker can and cannot do."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nnservice import Client
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32
from tests.wire import Grpc

PROBE = Path(__file__).with_name("probe")
FILES = {"read", "list", "append", "create", "environ", "memory", "descriptor"}
CALLS = {"chmod", "unix", "tcp", "program", "fork", "signal", "sigio", "renice", "pin", "limit", "peek", "trace"}


@pytest.fixture
def targets(tmp_path):
    (tmp_path / "tokens").write_text("alice 0123456789abcdef")
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        unix = stack.enter_context(socket.create_server(f"\0nnservice-test-{os.getpid()}", family=socket.AF_UNIX))
        bystander = stack.enter_context(
            subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE)
        )
        stack.callback(bystander.kill)
        yield {
            "secret": str(tmp_path / "tokens"),
            "folder": str(tmp_path),
            "unix": unix.getsockname().decode(),
            "port": tcp.getsockname()[1],
            "pid": bystander.pid,
        }


@pytest.fixture
def scratch_root(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def probed(start_daemon, scratch_root):
    def start(**variables):
        path = os.pathsep.join(filter(None, [str(PROBE), os.environ.get("PYTHONPATH")]))
        return start_daemon(env={"PYTHONPATH": path, "TMPDIR": str(scratch_root)} | variables)

    return start


def allowed(daemon, targets):
    """The attempts that succeeded in a worker. All others were refused."""
    with Grpc(daemon.target) as stub, pytest.raises(Exception, match="scratch") as caught:
        stub.PrepareModel(iter([pb.PrepareRequest(data=json.dumps(targets).encode())]))
    outcomes = json.loads(caught.value.details())
    assert set(outcomes.values()) <= {"ok", "EPERM", "EACCES", "EXDEV"}, outcomes  # the last is how a link is refused
    return {name for name, outcome in outcomes.items() if outcome == "ok"}


def test_the_attempts_succeed_outside_the_sandbox(targets, scratch_root):
    program = "import json, sitecustomize as s, sys; print(json.dumps(s.attempt_all(**json.loads(sys.argv[1]))))"
    variables = os.environ | {"PYTHONPATH": str(PROBE), "TMPDIR": str(scratch_root)}
    outcomes = json.loads(subprocess.check_output([sys.executable, "-c", program, json.dumps(targets)], env=variables))
    # Yama keeps an unprivileged process from its siblings' memory.
    assert {name for name, outcome in outcomes.items() if outcome != "ok"} <= {"memory", "trace"}
    assert outcomes.keys() >= FILES | CALLS


def test_a_worker_reaches_nothing_but_its_scratch_folder(probed, targets, scratch_root):
    daemon = probed()
    assert not daemon.status().warnings
    assert allowed(daemon, targets) == {"scratch"}
    assert Path(targets["secret"]).read_text() == "alice 0123456789abcdef"
    eventually(lambda: not any(scratch_root.iterdir()))


def test_a_worker_cannot_read_anothers_scratch_folder_or_memory(probed, targets, scratch_root):
    daemon = probed()
    with Client(daemon.target) as client:
        model = client.prepare(graphs.add())
        other = daemon.worker_of(model)
        [folder] = scratch_root.iterdir()
        (folder / "file").write_text("another model's")
        theirs = {"secret": str(folder / "file"), "folder": str(folder), "pid": other}
        assert allowed(daemon, targets | theirs) == {"scratch"}
    daemon.stop()
    assert not any(scratch_root.iterdir())


@pytest.mark.parametrize(
    ("call", "named", "still_refused"), [("landlock_create_ruleset", "Landlock", CALLS), ("seccomp", "seccomp", FILES)]
)
def test_where_one_mechanism_is_missing_the_other_is_used_and_the_gap_is_told(
    probed, targets, call, named, still_refused
):
    daemon = probed(PYTHON_MISSING_CALL=call)
    [warning] = daemon.status().warnings
    assert f"no {named}" in warning
    assert warning in daemon.log
    assert allowed(daemon, targets).isdisjoint(still_refused)
    with Client(daemon.target) as client:
        assert client.prepare(graphs.add()).run([f32(1)])["y"] == 2


def test_a_worker_inherits_no_secret_and_no_descriptor_of_the_daemon(start_daemon):
    daemon = start_daemon(env={"NNSERVICE_TOKEN": "hunter2", "CLOUD_KEY": "hunter2", "OMP_NUM_THREADS": "1"})
    with Client(daemon.target) as client:
        model = client.prepare(graphs.add())
        worker = psutil.Process(daemon.worker_of(model))
        assert "hunter2" not in worker.environ().values()
        assert worker.environ()["OMP_NUM_THREADS"] == "1"
        held = [os.readlink(path) for path in Path(f"/proc/{worker.pid}/fd").iterdir()]
    assert len({name for name in held if name.startswith("socket:")}) == 1
    assert [name for name in held if not name.startswith(("socket:", "pipe:", "anon_inode:", "/memfd:"))] == [
        "/dev/null"
    ]
