"""The compilation cache."""

import random

import numpy as np
import onnx
import pytest

from nnservice import Client, errors
from nnservice.daemon.models.cache import Cache
from nnservice.daemon.settings import Settings
from nnservice.model import Builder, Op
from tests import graphs
from tests.graphs import f32

TOKEN, OTHER = b"t" * 32, b"o" * 32


def large(k):
    """y = x + k, with 400 KB of constants."""
    proto = graphs.add(shape="100000")
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.full(100_000, k, np.float32), "k"))
    return proto


def test_a_token_is_enough_after_a_restart(start_daemon, tmp_path):
    builder = Builder()
    nnapi = builder.build(builder.op(Op.ADD, builder.input("x", [1]), builder.constant(f32(6)), 0))
    daemon = start_daemon("--cache", tmp_path)
    with Client(daemon.target) as client:
        with pytest.raises(errors.NotFound):
            client.prepare_from_cache(TOKEN)
        with client.prepare(graphs.add(5), cache_token=TOKEN) as first, client.prepare(nnapi, cache_token=OTHER):
            assert not first.from_cache
        daemon.restart()
        model, graph = client.prepare_from_cache(TOKEN), client.prepare_from_cache(OTHER)
        assert (model.id, model.from_cache, model.run([f32(1)])["y"]) == (first.id, True, 6)
        assert list(graph.run([f32(1)]).values()) == [7]
        daemon.restart()
        assert client.prepare(graphs.add(5)).from_cache
        assert model.run([f32(2)])["y"] == 7


def test_one_users_token_is_not_anothers(start_daemon, tmp_path):
    daemon = start_daemon("--cache", tmp_path)
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        local.prepare(graphs.add(1), cache_token=TOKEN)
        with pytest.raises(errors.NotFound):
            remote.prepare_from_cache(TOKEN)
        remote.prepare(graphs.add(2), cache_token=TOKEN)
        assert [client.prepare_from_cache(TOKEN).run([f32(0)])["y"] for client in (local, remote)] == [1, 2]


def test_any_damage_is_detected_and_the_entry_rebuilt(start_daemon, tmp_path):
    daemon, rng = start_daemon("--cache", tmp_path), random.Random(5)
    with Client(daemon.target) as client:
        for round_ in range(16):
            client.prepare(graphs.add(4), cache_token=TOKEN).close()
            with client.prepare_from_cache(TOKEN) as model:
                assert model.run([f32(0)])["y"] == 4
            [path] = tmp_path.glob("*.nntoken" if round_ % 4 == 3 else "*.nnmodel")
            data = bytearray(path.read_bytes())
            at = rng.randrange(len(data))
            data[at] ^= 1 << rng.randrange(8)
            path.write_bytes([data, data[:at], path.read_bytes() + b"x", data][round_ % 4])
            with pytest.raises(errors.NotFound):
                client.prepare_from_cache(TOKEN)


def test_the_size_is_bounded_and_the_oldest_goes(start_daemon, tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    daemon = start_daemon("--cache", tmp_path, "--max-cache-size", "1M")
    with Client(daemon.target) as client:
        for k in range(5):
            client.prepare(large(k), cache_token=bytes([k]) * 32).close()
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1 << 20
        assert client.prepare_from_cache(b"\4" * 32).run([np.zeros(100_000)])["y"][-1] == 4
        with pytest.raises(errors.NotFound):
            client.prepare_from_cache(b"\0" * 32)
    assert (tmp_path / "notes.txt").exists()


def test_entries_belong_to_one_engine_version(tmp_path):
    old, new = (Cache(Settings(cache=tmp_path), {"onnxruntime": version}) for version in ("1", "2"))
    old.store_token("user", TOKEN, "id")
    assert old.find_token("user", TOKEN) == "id"
    with pytest.raises(errors.NotFound):
        new.find_token("user", TOKEN)
