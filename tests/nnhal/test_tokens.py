"""Whose model a token stands for, and for how long."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from tests.daemons import Daemon, eventually
from tests.graphs import f32
from tests.nnhal import models
from tests.nnhal.driver import Driver, RemoteModel, chunks, token
from tests.nnhal.nat import Nat
from tests.nnhal.support import Code, refused


@pytest.fixture(scope="module")
def strict():
    """Its limits are low, and what idles for a moment ends."""
    flags = "--idle-timeout 1 --max-client-models 3 --max-model-size 64K --nnhal-device NPU.7"
    with contextlib.closing(Daemon(*flags.split())) as daemon:
        yield daemon


def holds_nothing(daemon):
    status = daemon.status()
    return not status.models and not status.leases


def added(model):
    return model.run(f32(0, 0))[0][0]


def test_hosts_that_use_the_same_token_get_their_own_results(daemon):
    def host(k):
        with Driver(daemon.tcp_target if k else daemon.target) as driver:
            ready.wait()
            model = driver.load(*files[k])
            ready.wait()
            results = {added(model) for _ in range(50)}
            model.release()
            return model.token, results

    files, ready = [models.add(k) for k in range(3)], threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(host, range(3))) == [(0, {0}), (0, {1}), (0, {2})]


def test_a_host_can_neither_run_nor_load_nor_release_the_token_of_another(daemon, driver):
    model = driver.load(*models.add(1))
    with Driver(daemon.tcp_target) as other:
        with refused(Code.NOT_FOUND, "on this connection"):
            added(RemoteModel(other, 0))
        with refused(Code.INVALID_ARGUMENT, "on the same connection"):
            other.loadModel(token(0))
        other.release(token(0))

    assert added(model) == 1


def test_a_host_that_inherits_the_address_and_port_of_another_does_not_inherit_its_model(daemon):
    with contextlib.closing(Nat(daemon.tcp_target)) as nat:
        for k in (1, 2, 1):
            with Driver(nat.target) as driver:
                with refused(Code.NOT_FOUND, "on this connection"):
                    added(RemoteModel(driver, 0))
                assert added(driver.load(*models.add(k))) == k
                nat.cut()


def test_a_restarted_driver_gets_its_new_model_under_the_old_token(daemon, driver, way):
    driver.load(*models.add(1))
    with Driver(getattr(daemon, way)) as restarted:
        restarted.prepare(token(0))
        with refused(Code.NOT_FOUND, "token 0"):
            added(RemoteModel(restarted, 0))
        assert added(restarted.load(*models.add(2))) == 2


def test_a_slow_upload_does_not_land_under_a_token_that_has_been_reused(start_daemon):
    daemon, resume = start_daemon(), threading.Event()

    def slowly():
        yield from chunks(0, models.add(1)[0])
        resume.wait(60)

    with Driver(daemon.tcp_target) as driver:
        upload = driver.sendXml.future(slowly())
        eventually(lambda: daemon.status().leases)
        model = driver.load(*models.add(2))
        resume.set()

        with refused(Code.CANCELLED, "prepared again"):
            upload.result()
        assert added(model) == 2
        model.release()
        assert holds_nothing(daemon)


def test_a_restart_of_the_daemon_keeps_the_sockets_models_and_refuses_those_of_tcp(start_daemon):
    daemon = start_daemon()
    with Driver(daemon.target) as local, Driver(daemon.tcp_target) as remote:
        by_socket, by_tcp = local.load(*models.add(1)), remote.load(*models.add(2))
        daemon.restart()
        for driver in local, remote:
            driver.release(token(9), wait_for_ready=True, timeout=60)

        assert added(by_socket) == 1
        with refused(Code.NOT_FOUND, "on this connection"):
            added(by_tcp)


def test_idle_drivers_go_on_working_and_vanished_ones_are_freed(strict):
    with Driver(strict.target) as local, Driver(strict.tcp_target) as remote:
        local.load(*models.add(1), quantized=True)
        by_tcp = remote.load(*models.add(2), quantized=True)
        remote.sendXml(chunks(1, models.add(1)[0]))
        eventually(lambda: len(strict.status().models) == 1 and not strict.status().workers)

        assert added(by_tcp) == 2
        with refused(Code.INVALID_ARGUMENT, "must follow the whole .xml"):  # it was abandoned for too long
            remote.sendBin(chunks(1, b""))

    eventually(lambda: holds_nothing(strict))


def test_an_idle_model_of_the_socket_is_read_again_from_its_files(strict):
    bytes_ = np.uint8([1, 2, 3])
    with Driver(strict.target) as driver:
        model = driver.load(*models.reverse("u8"), quantized=True)
        eventually(lambda: holds_nothing(strict))

        assert model.execute(bytes_)["0"].data == b"\3\2\1"
        model.release()


def test_the_device_is_for_float_models_and_its_absence_is_an_error(strict):
    with Driver(strict.tcp_target) as driver:
        with refused(Code.UNIMPLEMENTED, "no device 'NPU.7'"):
            driver.load(*models.add(1))
        assert added(driver.load(*models.add(1), quantized=True)) == 1


def test_a_driver_has_a_bounded_number_of_tokens_and_failed_loads_do_not_count(strict):
    with Driver(strict.tcp_target) as driver:
        for _ in range(4):
            with refused(Code.INVALID_ARGUMENT, "empty"):
                driver.load(b"", b"")
        loaded = [driver.load(*models.add(1), quantized=True) for _ in range(3)]
        with refused(Code.RESOURCE_EXHAUSTED, "--max-client-models"):
            driver.load(*models.add(1), quantized=True)
        loaded[0].release()

        assert added(driver.load(*models.add(1), quantized=True)) == 1


def test_too_large_a_model_is_refused_and_so_is_the_load_that_the_driver_tries_anyway(strict, way):
    with Driver(getattr(strict, way)) as driver:
        with refused(Code.RESOURCE_EXHAUSTED, "--max-model-size"):
            driver.load(*models.add(1, size=20_000), quantized=True)
        with pytest.raises(grpc.RpcError):
            driver.loadModel(token(0, quant_type=True))

    eventually(lambda: holds_nothing(strict))


def test_the_kernel_probes_a_drivers_connection_since_grpc_does_not_between_calls(daemon):
    def probed():
        rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
        timers = [row[5].split(":") for row in rows if row[1].endswith(f":{port:04X}")]
        return any(kind == "02" and int(ticks, 16) <= 60 * os.sysconf("SC_CLK_TCK") for kind, ticks in timers)

    port = int(daemon.tcp_target.split(":")[1])
    with Driver(daemon.tcp_target) as driver:
        driver.sendXml(chunks(0, b"<net/>"))

        eventually(probed)
