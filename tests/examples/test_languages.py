"""The examples in C, Node and the shell, against a real daemon."""

import base64
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

from nnservice import Client
from tests import graphs
from tests.daemons import eventually

pytestmark = pytest.mark.testbed

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES, TESTBEDS = ROOT / "examples", ROOT / ".testbeds"


def run(*command, stdin=""):
    path = f"{TESTBEDS / 'grpcurl/bin'}:{os.environ['PATH']}"
    env = os.environ | {"NODE_PATH": str(TESTBEDS / "node/node_modules"), "PATH": path}
    return subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, env=env, timeout=60)


@pytest.fixture(scope="module")
def burst(tmp_path_factory):
    program = tmp_path_factory.mktemp("c") / "burst"
    built = run("cc", "-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", EXAMPLES / "burst.c", "-o", program)
    assert built.returncode == 0, built.stderr
    return program


def test_c_runs_a_burst_on_a_named_model_and_leaves_nothing_behind(served, burst):
    done = run(burst, served.socket, "add", 3, stdin="1 2 3\n-10 0.5 90\n")

    assert (done.stdout, done.stderr) == ("11 12 13\n0 10.5 100\n", "")
    eventually(lambda: not (status := served.status()).pools and not status.bursts and not status.leases)


def test_c_runs_a_prepared_model_by_its_id(served, burst):
    with Client(served.target) as client:
        model = client.prepare(graphs.model("(float[N, M] x) => (float[M, N] y)", "y = Transpose(x)"))
        done = run(burst, served.socket, model.id, 2, 200, stdin=" ".join(map(str, range(400))))

    assert done.stdout.split() == [str(column + 200 * row) for column in range(200) for row in range(2)]


def test_c_prints_the_daemons_reason(served, burst):
    unknown = run(burst, served.socket, "absent", 1, stdin="1")
    misshapen = run(burst, served.socket, "add", 1, 1, stdin="1")

    assert unknown.returncode == misshapen.returncode == 1
    assert "'absent'" in unknown.stderr
    assert "has shape [1, 1]" in misshapen.stderr


def test_c_carries_on_when_its_worker_dies_between_executions_or_during_one(served, burst):
    command = [burst, served.socket, "add", "1"]

    def worker():
        return psutil.Process(next(row.worker_pid for row in served.status().models if row.name == "add"))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as program:
        print(1, file=program.stdin)
        assert program.stdout.readline() == "11\n"

        (first := worker()).kill()
        eventually(lambda: not first.is_running())
        print(2, file=program.stdin)
        assert program.stdout.readline() == "12\n"

        (second := worker()).send_signal(signal.SIGSTOP)
        eventually(lambda: second.status() == psutil.STATUS_STOPPED)
        asleep = psutil.Process(program.pid).num_ctx_switches().voluntary
        print(3, file=program.stdin)
        eventually(lambda: psutil.Process(program.pid).num_ctx_switches().voluntary > asleep)  # it awaits the reply
        second.kill()
        assert program.stdout.readline() == "13\n"
    assert program.returncode == 0


@pytest.mark.parametrize("way", ["target", "tcp_target"])
def test_node_prepares_a_model_of_several_pieces_and_runs_it(served, tmp_path, way):
    model = graphs.model("(float[N, 2] x) => (float[N, 2] y)", "k = ReduceMax<keepdims = 0>(table) y = Add(x, k)")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(1_500_001, dtype=np.float32), "table"))
    onnx.save(model, tmp_path / "model.onnx")

    done = run("node", EXAMPLES / "node/client.js", getattr(served, way), tmp_path / "model.onnx", 1, 2, 3, -4)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"name": "y", "shape": [2, 2], "values": [1500001, 1500002, 1500003, 1499996]}


def test_node_reports_a_damaged_or_missing_model(served, tmp_path):
    (tmp_path / "damaged.onnx").write_bytes(b"not a model")
    for name, cause in ("damaged.onnx", "INVALID_ARGUMENT"), ("missing.onnx", "ENOENT"):
        done = run("node", EXAMPLES / "node/client.js", served.target, tmp_path / name, 1)

        assert done.returncode == 1
        assert cause in done.stderr


@pytest.mark.parametrize("by_socket", [True, False], ids=["socket", "tcp"])
def test_grpcurl_runs_a_named_model(served, by_socket):
    done = run(EXAMPLES / "grpcurl.sh", f"unix://{served.socket}" if by_socket else served.tcp_target, "add")

    assert done.returncode == 0, done.stderr
    (output,) = json.loads(done.stdout)["outputs"]
    assert np.frombuffer(base64.b64decode(output["data"]), "<f4").tolist() == [11, 12, 13]
