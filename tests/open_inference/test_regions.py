import os
import queue
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32
from tests.open_inference.scenarios import raw_request
from tests.open_inference.support import refused, shared_input, shared_output, stub, tensors


def registered(client):
    return set(client.get_system_shared_memory_status().regions)


def add_from(client, region):
    return client.infer("add", [shared_input("x", [1], region, 4)]).as_numpy("y")[0]


def test_a_nameless_unregister_takes_only_regions_whose_file_is_gone(stock, segment):
    alive, dead = segment(1), segment(2)
    alive.register(stock), dead.register(stock)
    dead.__exit__()

    stock.unregister_system_shared_memory()

    assert registered(stock) == {alive.name}
    assert add_from(stock, alive.name) == 2


def test_a_nameless_unregister_leaves_a_region_in_use(server, stock, segment):
    busy, errors = segment(1), queue.Queue()
    inputs = [*tensors(n=np.array(FOREVER)), shared_input("x", [1], busy.register(stock), 4)]
    call = stock.async_infer("count", inputs, lambda result, error: errors.put(error))
    eventually(lambda: server.metric("nnservice_executions_running"))
    busy.__exit__()

    stock.unregister_system_shared_memory()
    assert busy.name in registered(stock)

    call.cancel()
    eventually(lambda: stock.unregister_system_shared_memory() or busy.name not in registered(stock))


def test_a_restarted_client_replaces_its_region(server, stock, segment):
    first = segment(1)
    assert add_from(stock, first.register(stock)) == 2
    pools, path = server.status().pools, Path("/dev/shm", first.name)
    path.unlink()
    path.write_bytes(f32(10).tobytes())

    assert add_from(stock, first.register(stock)) == 11
    assert server.status().pools == pools


def test_a_dead_clients_name_can_be_taken_with_another_key(stock, segment):
    dead = segment(1)
    name = dead.register(stock)
    dead.__exit__()
    assert add_from(stock, segment(5).register(stock, name)) == 6


def test_registering_again_fails_no_request_in_flight(stock, segment):
    shared = segment(1)
    shared.register(stock)
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(add_from, stock, shared.name) for _ in range(150)]
        while not calls[-1].done():
            shared.register(stock)
    assert [call.result() for call in calls] == [2] * 150


@pytest.mark.parametrize("skipped", [1, 1024])
def test_a_tensors_offset_is_added_to_its_regions(stock, segment, skipped):
    shared = segment(*[9] * skipped, 9, 5, 9, 9)
    stock.register_system_shared_memory(shared.name, shared.key, 12, offset=4 * skipped)
    stock.infer("add", [shared_input("x", [1], shared.name, 4, 4)], outputs=[shared_output("y", shared.name, 4, 8)])
    assert shared.values == [9] * skipped + [9, 5, 6, 9]


def test_strings_in_shared_memory(stock, segment):
    shared = segment(*[0] * 8)
    strings = struct.pack("<I2sI1s", 2, b"ab", 1, b"c")
    with Path("/dev/shm", shared.register(stock)).open("r+b", 0) as file:
        file.write(strings)
        given = shared_input("x", [2], shared.name, 11, datatype="BYTES")
        stock.infer("same_BYTES", [given], outputs=[shared_output("y", shared.name, 20, offset=11)])
        assert file.read() == strings + bytes(10)


def test_an_output_may_not_overwrite_an_input(stock, segment):
    name = segment(1, 2).register(stock)
    with refused("INVALID_ARGUMENT", "overlaps"):
        stock.infer("add", [shared_input("x", [2], name, 8)], outputs=[shared_output("y", name, 8)])


def test_wrong_parameters_name_their_fault(address, stock, segment):
    region = {"shared_memory_region": {"string_param": segment(1, 2).register(stock)}}
    size = {"shared_memory_byte_size": {"int64_param": 8}}
    with stub(address) as service:
        for fault, parameters in {
            "needs both": region,
            "cannot be negative": region | size | {"shared_memory_offset": {"int64_param": -4}},
            "which has 8 bytes": region | size | {"shared_memory_offset": {"int64_param": (1 << 63) - 1}},
            "must be an integer": region | {"shared_memory_byte_size": {"bool_param": True}},
        }.items():
            with refused("INVALID_ARGUMENT", fault):
                service.ModelInfer(raw_request(x={"parameters": parameters}, raw_input_contents=[]))


def test_a_truncated_region_fails_only_its_own_requests(stock, segment):
    shared = segment(1)
    assert add_from(stock, shared.register(stock)) == 2
    os.truncate(Path("/dev/shm", shared.name), 0)
    with refused("INVALID_ARGUMENT", "truncated"):
        add_from(stock, shared.name)
    assert stock.infer("add", tensors(x=f32(1))).as_numpy("y") == 2


def test_keys_stay_beneath_the_root_and_dead_regions_make_way(start_daemon, tmp_path):
    (root := tmp_path / "root").mkdir()
    onnx.save(graphs.add(), tmp_path / "add.onnx")
    (tmp_path / "outside").write_bytes(bytes(4))
    (root / "link").symlink_to(tmp_path / "outside")
    daemon = start_daemon("--models", tmp_path, "--pool-root", root, "--max-client-pools", 3)
    with triton.InferenceServerClient(daemon.target) as client:
        for key in "/../outside", "link":
            with refused("PERMISSION_DENIED"):
                client.register_system_shared_memory("r", key, 4)
        with refused("NOT_FOUND"):
            client.register_system_shared_memory("r", str(tmp_path / "outside"), 4)
        for k in range(10):
            (root / "file").write_bytes(f32(k).tobytes())
            client.register_system_shared_memory(f"r{k}", "/file", 4)
            (root / "file").unlink()
        assert registered(client) == {"r9"}
