"""Clients and models go on in a forked child. What holds memory or state does not, and the parent is unaffected."""

import asyncio
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnservice import AsyncClient, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32

FORKS = int(os.environ.get("FORKS", 8))
"""FORKS=300 makes it the long run."""


def start_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def succeeded(child):
    child.join(60)
    child.kill()
    return child.exitcode == 0


def test_a_child_uses_the_client_and_its_models_but_not_its_memory(any_client):
    model = any_client.prepare(graphs.add())
    model.run([f32(0)])
    execution, pool = model.bind([f32(4)]), any_client.create_pool(4)
    buffer = any_client.allocate(inputs=[(model, "x")], shape=[1])
    buffer.write([6])

    def in_child():
        assert model.run([f32(9)])["y"] == model.submit([f32(9)]).result()["y"] == 10
        assert any_client.prepare(graphs.add(2)).run([f32(1)])["y"] == 3
        with model.bind([f32(1)]) as own:
            own.run()
        x = pool.tensor(0, [1], np.float32)
        for inherited in (execution.run, lambda: execution.inputs["x"], buffer.read, lambda: model.run([x])):
            with pytest.raises(errors.InvalidArgument, match="inherited through fork"):
                inherited()
        for handle in (execution, pool, buffer, model, any_client):
            handle.close()

    assert succeeded(start_child(in_child))
    execution.run()
    assert (execution.outputs["y"], model.run([buffer])["y"]) == (5, 7)


@pytest.mark.parametrize("transport", ["target", "tcp_target"])
def test_a_child_outlasts_its_parents_hold_on_the_model(daemon, transport):
    client, go = AsyncClient(getattr(daemon, transport)), multiprocessing.Event()
    model = asyncio.run(client.prepare(graphs.add(-3)))

    def in_child():
        go.wait()
        assert asyncio.run(model.run([f32(5)]))["y"] == 2

    child = start_child(in_child)
    asyncio.run(client.close())
    eventually(lambda: not any(model.id.startswith(row.id) for row in daemon.status().models))
    go.set()
    assert succeeded(child)


def test_forks_beside_busy_threads_fail_no_call(any_client):
    model, stop = any_client.prepare(graphs.add()), threading.Event()

    def check(size=1):
        assert (model.run([np.ones(size, np.float32)])["y"] == 2).all()
        assert model.submit([f32(3)]).result()["y"] == 4
        assert any_client.status().ready

    def keep_busy(size):
        while not stop.wait(0.002):
            check(size)

    with ThreadPoolExecutor(2) as threads:
        busy = [threads.submit(keep_busy, size) for size in (1, 300_000)]
        outcomes = [succeeded(start_child(check)) for _ in range(FORKS)]
        stop.set()
    assert outcomes == [True] * FORKS
    assert [each.result() for each in busy] == [None, None]


def test_a_long_call_over_tcp_goes_on_after_a_fork(tcp_client):
    model = tcp_client.prepare(graphs.count())
    endless = model.submit([FOREVER, f32(0)])
    with pytest.raises(TimeoutError):
        endless.result(0.1)
    assert succeeded(start_child(lambda: model.run([1, f32(0)])))
    assert endless.cancel()
    assert isinstance(endless.exception(), errors.Cancelled)


def test_large_outputs_are_not_shared_with_a_child(client):
    model, go = client.prepare(graphs.add()), multiprocessing.Event()
    x = np.zeros(2 << 20, np.float32)
    outputs = {name: model.run([x])["y"] for name in ("kept", "dropped")}

    def in_child():
        go.wait()
        assert all((y == 1).all() for y in outputs.values())
        outputs["kept"][:] = -1

    child = start_child(in_child)
    outputs["kept"][:] = 5
    del outputs["dropped"]
    assert (model.run([x + 7])["y"] == 8).all()
    go.set()
    assert succeeded(child)
    assert (outputs["kept"] == 5).all()


APPLICATION = """
import os
from nnservice import Client
from tests import graphs

model = Client().prepare(graphs.add())
model.run([[0]])

def app(environ, start_response):
    start_response("200 OK", [])
    return [b"%d %d" % (model.run([[int(environ["QUERY_STRING"])]])["y"][0], os.getpid())]
"""


@pytest.mark.parametrize("transport", ["target", "tcp_target"])
def test_a_module_level_model_serves_under_gunicorn_with_preload(daemon, transport, tmp_path):
    (tmp_path / "web.py").write_text(APPLICATION)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--max-requests=4", "web:app"]
        command += [f"--bind=fd://{listener.fileno()}", f"--pythonpath={tmp_path}"]
        environment = os.environ | {"NNSERVICE_TARGET": getattr(daemon, transport), "HOME": str(tmp_path)}
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], stderr=subprocess.PIPE) as server:
            try:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/?"
                replies = [opener.open(f"{url}{n}", timeout=60).read().split() for n in range(12)]
            finally:
                server.terminate()
            log = server.stderr.read().decode()
    assert [int(y) for y, _ in replies] == list(range(1, 13))
    assert len({pid for _, pid in replies}) >= 3
    assert "ERROR" not in log and "Traceback" not in log, log
