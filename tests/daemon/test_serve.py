"""Starting, watching and stopping the daemon."""

import json
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

from nnservice import Client, errors
from nnservice.daemon import machine
from tests import graphs
from tests.daemons import NNSERVICE, eventually
from tests.graphs import f32


def cli(*words, **options):
    return subprocess.run([*NNSERVICE, *map(str, words)], capture_output=True, text=True, timeout=100, **options)


def test_what_is_taken_or_unsafe_is_refused(daemon, tmp_path):
    (tmp_path / "file").write_text("precious")
    for flags, message in [
        (["--socket", daemon.socket], "another process is listening"),
        (["--listen", daemon.tcp_target], "Address already in use"),
        (["--listen", "127.0.0.1:0", "--metrics", daemon.metrics_address], "Address already in use"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--socket", tmp_path / "file"], "is not a socket"),
        (["--socket", "/no/such/folder/nn.sock"], "No such file"),
        (["--listen", "8000"], "is not HOST:PORT"),
        ([], "give --socket"),
    ]:
        done = cli("serve", *flags)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr
    assert (tmp_path / "file").read_text() == "precious"
    assert daemon.status().ready


def test_sockets_are_private_and_nothing_else_is_open(daemon, client):
    client.prepare(graphs.add()).run([f32(1)])
    assert {stat.S_IMODE(path.stat().st_mode) for path in daemon.folder.glob("nn.sock*")} == {0o660}
    own, *children = daemon.family()
    ports = {int(address.split(":")[1]) for address in (daemon.tcp_target, daemon.metrics_address)}
    assert {each.laddr.port for each in own.net_connections("inet")} == ports
    for child in children:
        assert not child.is_running() or child.status() == "zombie" or not child.net_connections("inet")
    assert "onnxruntime" not in "".join(each.path for each in own.memory_maps())


def test_a_flag_may_be_a_variable(start_daemon):
    daemon = start_daemon("--max-queue", 7, env={"NNSERVICE_MAX_QUEUE": "8", "NNSERVICE_MAX_POOL_SIZE": "2Mi"})
    with Client(daemon.target) as client:
        limits = client.capabilities().limits
    assert (limits["max-queue"], limits["max-pool-size"]) == (7, 2 << 20)
    assert "NNSERVICE_CORES is 'many'" in cli("serve", env={"NNSERVICE_CORES": "many"}).stderr


def test_metrics_count_bursts_and_calls(start_daemon):
    daemon = start_daemon()
    assert daemon.get("/livez")[0] == daemon.get("/readyz")[0] == 200
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        model = local.prepare(graphs.subtract())
        for _ in range(7):
            model.run([f32(1), f32(1)])
        with pytest.raises(errors.InvalidArgument):
            model.run([f32(1, 2), f32(1, 2, 3)])
        remote.prepare(graphs.subtract()).run([f32(1), f32(1)])
        assert [daemon.metric(f"nnservice_{name}") for name in ("workers", "pools", "bursts")] == [1, 1, 1]
    eventually(lambda: daemon.metric("nnservice_workers") == 0)
    assert daemon.metric("nnservice_executions_total", path="burst") == 8
    assert daemon.metric("nnservice_executions_total", path="grpc") == 1
    assert daemon.metric("nnservice_execution_errors_total", kind="invalid_argument") == 1
    assert daemon.metric("nnservice_execution_seconds_count") == 8
    assert daemon.metric("nnservice_requests_total", method="PrepareModel", code="OK") == 2


def test_sigterm_reports_not_ready_and_finishes_accepted_work(start_daemon):
    daemon = start_daemon("--drain-delay", 0.5, "--cores", 2)
    steps = 1_500_000
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote, ThreadPoolExecutor() as threads:
        running = [threads.submit(each.prepare(graphs.count()).run, [steps, f32(0)]) for each in (local, remote)]
        eventually(lambda: daemon.metric("nnservice_executions_running") == 2)
        family = daemon.family()
        daemon.process.terminate()
        eventually(lambda: daemon.get("/readyz") == (503, "draining\n"))
        assert [future.result()["y"] for future in running] == [steps, steps]
        assert daemon.process.wait(60) == 0
    assert not list(daemon.folder.glob("nn.sock*"))
    assert not any(process.is_running() for process in family)


def test_a_client_carries_on_across_a_restart(start_daemon, tmp_path):
    daemon = start_daemon()
    onnx.save(graphs.add(), tmp_path / "model.onnx")
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        handles = []
        for client in (local, remote):
            model, x = client.prepare(tmp_path / "model.onnx"), client.create_pool(4).tensor(0, [1], np.float32)
            buffer = client.allocate(inputs=[(model, "x")], shape=[1])
            buffer.write([1])
            handles.append((model, x, model.bind([x]), buffer, model.bind([buffer])))
        onnx.save(graphs.add(1000), tmp_path / "model.onnx")  # what was prepared must not change with its file

        for round_, how in enumerate((signal.SIGKILL, signal.SIGTERM)):
            workers = daemon.family()[1:]
            daemon.restart(how)  # after SIGKILL, over stale sockets
            eventually(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in workers))  # noqa: B023
            for model, x, execution, buffer, stateful in handles:
                x.array[...] = round_
                with pytest.raises(errors.NotFound):
                    stateful.run()
                execution.run()
                assert execution.outputs["y"] == model.run([x])["y"] == round_ + 1
                for use in (buffer.read, stateful.run):
                    with pytest.raises(errors.LeaseLost, match="allocate it again"):
                        use()


def test_run_and_status_commands(daemon, client, tmp_path):
    onnx.save(graphs.subtract(), tmp_path / "m.onnx")
    np.save(tmp_path / "a.npy", np.array([7.0, 1.0]))
    np.save(tmp_path / "b.npy", np.array([2, 1], ">f4"))

    private = cli("run", "m.onnx", "b=b.npy", "a.npy", "--json", "-o", "out.npz", cwd=tmp_path)
    assert json.loads(private.stdout)["difference"] == {"type": "float32", "shape": [2], "values": [5, 0]}
    assert np.load(tmp_path / "out.npz")["sum"].tolist() == [9, 2]
    missing = cli("run", "m.onnx", "a=a.npy", "--target", daemon.tcp_target, cwd=tmp_path)
    assert (missing.returncode, missing.stderr) == (1, "nnservice run: input 'b' (float32[N]) is missing\n")

    model = client.prepare(graphs.add(77))
    status = json.loads(cli("status", "--json", "--target", daemon.target).stdout)
    assert status["ready"]
    assert model.id[:12] in [row["id"] for row in status["models"]]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert cli("status", "--target", f"127.0.0.1:{unused.getsockname()[1]}").returncode == 1


def test_the_budget_follows_the_tightest_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    files = {
        "v2": "0::/pod/app\n",
        "pod/cpu.max": "350000 100000\n",
        "pod/app/cpu.max": "max 100000\n",
        "pod/app/memory.max": "1048576\n",
        "v1": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n",
        "cpu/cpu.cfs_quota_us": "50000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": "2097152\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cores(tmp_path / "v2", tmp_path), machine.memory(tmp_path / "v2", tmp_path)) == (3, 1 << 20)
    assert (machine.cores(tmp_path / "v1", tmp_path), machine.memory(tmp_path / "v1", tmp_path)) == (1, 2 << 20)
    assert machine.cores(tmp_path / "none", tmp_path) == 64
