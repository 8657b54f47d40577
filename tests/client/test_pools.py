"""Explicit pools and driver-held buffers."""

from pathlib import Path

import numpy as np
import pytest

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32

GUARD = 0xA5


@pytest.fixture(params=["ashmem", "mmap_fd"])
def pool(request, any_client, tmp_path):
    if request.param == "ashmem":
        pool = any_client.create_pool(256)
    else:
        with open(tmp_path / "pool", "w+b") as file:
            file.truncate(1 << 33)  # sparse
            pool = any_client.map_pool(file, 256, offset=(1 << 32) + 4001)
    pool.memory[:] = bytes([GUARD]) * 256
    return pool


@pytest.fixture(params=["run", "execute"])
def call(request):
    return lambda model, inputs, outputs: getattr(model, request.param)(inputs, outputs=outputs)


def test_only_the_outputs_bytes_are_written_at_any_alignment(any_client, pool, call):
    model = any_client.prepare(graphs.add())
    for x_at, y_at in [(0, 64), (1, 67), (103, 2), (7, 15), (240, 248)]:
        pool.memory[:] = bytes([GUARD]) * 256
        x = pool.tensor(x_at, [2], np.float32)
        x.array[...] = 1, 2
        expected = bytearray(pool.memory)
        expected[y_at : y_at + 8] = f32(2, 3).tobytes()

        call(model, [x], [pool.region(y_at, min(20, 256 - y_at))])

        assert pool.memory == expected


def test_an_output_is_in_its_file_when_the_call_returns(any_client, tmp_path, call):
    path = tmp_path / "pool"
    path.write_bytes(bytes(5000) + f32(41, 0).tobytes())
    with open(path, "r+b") as file:
        pool = any_client.map_pool(file, 8, offset=5000)
    call(any_client.prepare(graphs.add()), [pool.tensor(0, [1], np.float32)], [pool.region(4, 4)])
    assert path.read_bytes() == bytes(5000) + f32(41, 42).tobytes()


def test_too_small_an_output_reports_every_shape(any_client, pool, call):
    model = any_client.prepare(graphs.subtract())
    with pytest.raises(errors.OutputInsufficientSize, match=r"'sum'.*takes 12 bytes, but has 11") as caught:
        call(model, [f32(1, 2, 3)] * 2, [pool.region(0, 12), pool.region(64, 11)])
    assert (caught.value.shapes, caught.value.short) == ({"difference": (3,), "sum": (3,)}, ("sum",))
    assert set(pool.memory[75:]) == {GUARD}


def test_an_output_may_not_overlap_another_argument(any_client, pool, call):
    model = any_client.prepare(graphs.subtract())
    a = pool.tensor(0, [2], np.float32)
    for outputs in ([pool.region(7, 8), pool.region(64, 8)], [pool.region(64, 9), pool.region(72, 8)]):
        with pytest.raises(errors.InvalidArgument, match="overlaps"):
            call(model, [a, a], outputs)
    a.array[...] = 3
    call(model, [a, a], [pool.region(8, 8), pool.region(16, 8)])  # inputs may, and neighbours do not
    assert pool.tensor(8, [4], np.float32).array.tolist() == [0, 0, 6, 6]


def test_overlap_is_found_across_two_pools_of_one_file(any_client, tmp_path):
    with open(tmp_path / "pool", "w+b") as file:
        file.truncate(64)
        first, second = any_client.map_pool(file, 64), any_client.map_pool(file, 32, offset=4)
    with pytest.raises(errors.InvalidArgument, match="output 'y' overlaps input 'x'"):
        any_client.prepare(graphs.add()).run([first.tensor(0, [2], np.float32)], outputs=[second.region(0, 8)])


def test_a_read_only_pool_holds_inputs_only(any_client, tmp_path):
    (tmp_path / "pool").write_bytes(f32(1, 0).tobytes())
    model = any_client.prepare(graphs.add())
    with open(tmp_path / "pool", "rb") as file:
        with pytest.raises(errors.InvalidArgument):
            any_client.map_pool(file, 8)
        pool = any_client.map_pool(file, 8, writable=False)
    x = pool.tensor(0, [1], np.float32)
    assert model.run([x])["y"] == 2
    with pytest.raises(errors.InvalidArgument, match="read-only"):
        model.run([x], outputs=[pool.region(4, 4)])


def test_a_truncated_pool_is_its_owners_error(any_client, tmp_path):
    model = any_client.prepare(graphs.add())
    with open(tmp_path / "pool", "w+b") as file:
        file.truncate(8192)
        x = any_client.map_pool(file, 8192).tensor(4096, [1], np.float32)
        assert model.run([x])["y"] == 1
        file.truncate(10)
    with pytest.raises(errors.InvalidArgument, match="truncated to 10 bytes"):
        model.run([x])
    assert model.run([f32(1)])["y"] == 2


def test_a_released_or_foreign_pool_cannot_be_used(daemon, client):
    model, pool = client.prepare(graphs.add()), client.create_pool(8)
    x = pool.tensor(0, [1], np.float32)
    execution = model.bind([x])
    with Client(daemon.target) as other, pytest.raises(errors.NotFound):
        other.prepare(graphs.add()).run([x])
    pool.close()
    for use in (execution.run, lambda: model.run([x])):
        with pytest.raises(errors.InvalidArgument, match="Pool is closed"):
            use()


def test_a_pool_is_mapped_by_the_worker_and_never_by_the_daemon(daemon, client, tmp_path):
    def maps(pid):
        return Path(f"/proc/{pid}/maps").read_text()

    model, path = client.prepare(graphs.add()), tmp_path / "pool"
    path.write_bytes(bytes(8))
    with open(path, "r+b") as file, client.map_pool(file, 8) as pool:
        model.execute([pool.tensor(0, [1], np.float32)], [pool.region(4, 4)])
        model.run([pool.tensor(0, [1], np.float32)])
        worker = daemon.worker_of(model)
        assert str(path) in maps(worker)
        assert str(path) not in maps(daemon.process.pid)
        assert "/dev/shm" not in maps(worker)
    eventually(lambda: str(path) not in maps(worker))


def test_state_stays_in_the_daemon_between_executions(any_client):
    model = any_client.prepare(graphs.add())
    state, following = (
        any_client.allocate(inputs=[(model, "x")], outputs=[(model, "y")], shape=[400_000]) for _ in "ab"
    )
    state.write(np.arange(400_000))
    for _ in range(5):
        model.run([state], outputs=[following])
        state, following = following, state
    assert np.array_equal(state.read(), np.arange(5, 400_005, dtype=np.float32))
    assert model.run([state])["y"][0] == 6


def test_a_buffer_is_unreadable_until_written_and_after_a_failed_write(any_client):
    model = any_client.prepare(graphs.count())
    source, target = (any_client.allocate(inputs=[(model, "x")], outputs=[(model, "y")], shape=[1]) for _ in "ab")
    for read in (source.read, lambda: model.run([1, source])):
        with pytest.raises(errors.InvalidArgument, match="has not been written"):
            read()
    source.write([1])
    model.run([1, source], outputs=[target])
    assert target.read() == 2
    with pytest.raises(errors.MissedDeadline):
        model.run([graphs.FOREVER, source], outputs=[target], timeout=0.5)
    with pytest.raises(errors.InvalidArgument, match="last write failed"):
        target.read()


def test_a_buffer_serves_only_in_its_roles_and_shape(any_client):
    model, other = any_client.prepare(graphs.add()), any_client.prepare(graphs.add(2))
    buffer = any_client.allocate(outputs=[(model, "y")], shape=[2])
    buffer.write([1, 2])
    for wrong, message in [
        (lambda: model.run([buffer]), "not among the roles"),
        (lambda: other.run([f32(1, 2)], outputs=[buffer]), "not among the roles"),
        (lambda: model.run([f32(1)], outputs=[buffer]), r"has shape \[1\], but its buffer has \[2\]"),
        (lambda: buffer.write([1]), "has shape"),
        (lambda: any_client.allocate(inputs=[(model, "x")]), "needs a shape"),
        (lambda: any_client.allocate(inputs=[(model, "y")], shape=[1]), "no input 'y'"),
        (lambda: any_client.allocate(inputs=[(model, "x")], shape=[1, 1]), "but 'x' is float32"),
        (lambda: any_client.allocate(shape=[1]), "roles"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=message):
            wrong()
    with pytest.raises(errors.ResourceExhausted, match="max-client-memory"):
        any_client.allocate(inputs=[(model, "x")], shape=[1 << 38])
