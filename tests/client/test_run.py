"""`prepare` and `run`, with arrays as people make them and as they get them wrong."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import nnservice
from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "fortran": np.asfortranarray(MATRIX),
    "strided": np.repeat(MATRIX, 2, axis=1)[:, ::2],
    "reversed": MATRIX[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only(MATRIX),
    "float64": MATRIX.astype(np.float64),
    "float16": MATRIX.astype(np.float16),
    "big-endian": MATRIX.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + MATRIX.tobytes(), np.float32, offset=1).reshape(2, 3),
    "int64": MATRIX.astype(np.int64),
    "list": MATRIX.tolist(),
    "objects": MATRIX.astype(object),
    "unmasked": np.ma.array(MATRIX),
}


def test_every_form_of_an_array_gives_the_same_result(any_client):
    model = any_client.prepare(graphs.add(10, "N, M"))
    for name, array in FORMS.items():
        for _ in range(2):  # the second time, its layout is known
            y = model.run({"x": array})["y"]
            assert_array_equal(y, f32([10, 11, 12], [13, 14, 15]), name, strict=True)


def test_inputs_go_by_name_or_position_and_outputs_keep_their_order(any_client):
    model = any_client.prepare(graphs.subtract())
    for inputs in ({"b": f32(2), "a": f32(7)}, [f32(7), f32(2)], (f32(7), f32(2))):
        assert [(name, *value) for name, value in model.run(inputs).items()] == [("difference", 5), ("sum", 9)]


def test_one_array_is_the_one_input(client):
    assert client.prepare(graphs.add()).run(f32(1, 2))["y"].tolist() == [2, 3]


def test_outputs_belong_to_the_caller(any_client):
    model = any_client.prepare(graphs.add())
    first, second = model.run([f32(1)])["y"], model.run([f32(5)])["y"]
    first += 100
    assert (first[0], second[0], model.run([f32(1)])["y"][0]) == (102, 6, 2)


def test_shapes_may_change_from_call_to_call(any_client):
    model, rng = any_client.prepare(graphs.subtract()), np.random.default_rng(1)
    for size in [0, 3_000_000, *(2 ** rng.uniform(0, 19, 60)).astype(int), 1, 0]:
        a, b = rng.random((2, size), np.float32)
        outputs = model.run([a, b])
        assert_array_equal(outputs["difference"], a - b)
        assert_array_equal(outputs["sum"], a + b)


def test_an_output_may_be_any_size_that_the_data_makes_it(any_client):
    model = any_client.prepare(graphs.ramp())
    for n in (3, 100_000, 0, 2_000_000, 5):
        assert_array_equal(model.run([n])["y"], np.arange(n))


def test_more_shapes_than_any_cache_holds(client):
    model = client.prepare(graphs.add())
    for size in [*range(1100), 1, 2]:
        assert model.run([np.ones(size, np.float32)])["y"].sum() == 2 * size


def test_strings_keep_their_nuls_and_accents(any_client):
    texts = ["", "naïve", "a\0", "日本語" * 50_000]
    assert any_client.prepare(graphs.identity("string")).run([texts])["y"].tolist() == texts


@pytest.mark.parametrize(
    ("element", "inputs", "message"),
    [
        ("float", {"z": f32(1)}, "no input 'z'; its inputs are 'x'"),
        ("float", {}, r"input 'x' \(float32\[N\]\) is missing"),
        ("float", [None], "is missing"),
        ("float", [f32(1), f32(1)], "2 inputs were given, but the model has 1"),
        ("float", "x", "mapping by name or a sequence, not a str"),
        ("float", [MATRIX], r"has shape \[2, 3\], but the model takes float32\[N\]"),
        ("float", [1.0], r"has shape \[\]"),
        ("float", [["a"]], "holds str, but the model takes float32"),
        ("float", [[1, None]], "but the model takes float32"),
        ("float", [[1j]], "holds complex128"),
        ("float", [[[1], [2, 3]]], "is not an array"),
        ("float", [np.array(["2020"], "datetime64[D]")], "holds datetime64"),
        ("float", [np.ma.array([1, 2], mask=[0, 1])], "masked"),
        ("float", [[0, 1e300]], r"has 1e\+300 at \[1\], which does not fit in float32"),
        ("uint8", [[255, 256]], r"has 256 at \[1\], which does not fit in uint8"),
        ("uint64", [[-1]], "has -1 at"),
        ("int64", [np.array([2**63], np.uint64)], "does not fit in int64"),
        ("int64", [[2.0**63]], "does not fit in int64"),
        ("int64", [[2**70]], "has 1180591620717411303424 at"),
        ("int64", [[-(2**63) - 1]], "does not fit in int64"),
        ("int64", [[2**60, 0.5]], r"has 0.5 at \[1\]"),
        ("uint64", [[2**63 + 1, -1]], r"has -1 at \[1\]"),
        ("float", [[10**400]], "does not fit in float32"),
        ("float16", [f32(np.nan, 1e6)], r"has 1000000.0 at \[1\], which does not fit in float16"),
        ("float16", [f32(-65520)], "does not fit in float16"),
        ("int32", [[1.5]], "has 1.5 at"),
        ("int32", [[np.nan]], "has nan at"),
        ("bool", [[2]], "does not fit in bool"),
        ("string", [[1]], "holds int64, but the model takes string"),
        ("string", [["a", 1]], "input 'x' holds a int"),
    ],
)
def test_a_wrong_input_is_named_and_the_model_serves_on(client, element, inputs, message):
    model = client.prepare(graphs.identity(element))
    with pytest.raises(errors.InvalidArgument, match=message):
        model.run(inputs)
    good = ["a"] if element == "string" else [1]
    assert model.run([good])["y"].tolist() == good


@pytest.mark.parametrize(
    ("element", "values"),
    [
        ("uint64", [12345678901234567891, 7]),
        ("int64", [2**53 + 1, 1.0]),
        ("int64", [np.uint64(2**62 + 1), np.int64(-1)]),
        ("uint64", np.array([2**64 - 1, 0], object)),
        ("double", [2**70, 1]),
        ("float16", f32(65504, -np.inf)),
    ],
)
def test_large_numbers_arrive_exactly(client, element, values):
    assert client.prepare(graphs.identity(element)).run([values])["y"].tolist() == list(values)


def test_float16_overflows_only_when_a_conversion_asks_for_it(any_client):
    model = any_client.prepare(graphs.identity("float16"))
    assert model.run([f32(1)])["y"] == 1
    with pytest.raises(errors.InvalidArgument, match="does not fit in float16"):
        model.run([f32(1e6)])
    assert model.run([f32(1e6)], convert={"x": nnservice.Conversion()})["y"] == np.inf


def test_infinity_and_nan_fit_any_float(client):
    y = client.prepare(graphs.identity("float")).run([[np.inf, np.nan]])["y"]
    assert_array_equal(y, f32(np.inf, np.nan))


def test_an_engines_refusal_reaches_the_caller(any_client):
    model = any_client.prepare(graphs.subtract())
    with pytest.raises(errors.InvalidArgument):
        model.run([f32(1, 2), f32(1, 2, 3)])
    assert model.run([f32(3), f32(1)])["sum"] == 4


def test_a_model_is_a_path_bytes_or_a_proto(any_client, tmp_path):
    proto, path = graphs.add(3), tmp_path / "a model é.onnx"
    onnx.save(proto, path)
    models = [any_client.prepare(source) for source in (proto, proto.SerializeToString(), path, str(path))]
    assert len({model.id for model in models}) == 1
    assert any_client.prepare(proto, threads=1).id != models[0].id
    assert any_client.prepare(proto, priority="low").id == models[0].id


@pytest.mark.parametrize(
    ("source", "options", "kind", "message"),
    [
        (b"", {}, errors.InvalidModel, "empty"),
        (b"not a model at all", {}, errors.InvalidModel, "ONNX"),
        (graphs.add().SerializeToString()[:30], {}, errors.InvalidModel, "ONNX"),
        ("/no/such/model.onnx", {}, errors.InvalidArgument, "No such file"),
        ("/", {}, errors.InvalidArgument, "Is a directory"),
        (42, {}, errors.InvalidArgument, "not a int"),
        (graphs.add(), {"engine": "steam"}, errors.InvalidArgument, "steam"),
        (graphs.add(), {"thread": 2}, errors.InvalidArgument, "'thread' is not an option"),
        (graphs.add(), {"threads": -1}, errors.InvalidArgument, "threads"),
        (graphs.add(), {"pad": "all"}, errors.InvalidArgument, "'auto' or a mapping"),
        (graphs.add(), {"state": {"x": 1}}, errors.InvalidArgument, "state"),
        (graphs.add(), {"priority": "top"}, errors.InvalidArgument, "low, medium, high"),
        (graphs.add(), {"cache_token": b"short"}, errors.InvalidArgument, "32 bytes, not 5"),
    ],
    ids=lambda value: "model" if isinstance(value, onnx.ModelProto | bytes) else None,
)
def test_a_wrong_model_is_named_and_the_daemon_serves_on(any_client, source, options, kind, message):
    with pytest.raises(kind, match=message):
        any_client.prepare(source, **options)
    assert any_client.status().ready


@pytest.mark.parametrize("target", ["unix:/no/such/nn.sock", "127.0.0.1:1"])
def test_an_absent_daemon_is_named(target):
    with pytest.raises(nnservice.Error, match=f"no daemon answered at {target}"):
        Client(target, wait=0.1)


def test_a_closed_handle_says_so(daemon):
    with Client(daemon.target) as client:
        closed, orphan = client.prepare(graphs.add()), client.prepare(graphs.add())
        closed.close()
        with pytest.raises(errors.InvalidArgument, match="PreparedModel is closed"):
            closed.run([f32(1)])
        assert orphan.run([f32(1)])["y"] == 2
    with pytest.raises(errors.InvalidArgument, match="client is closed"):
        orphan.run([f32(1)])


def test_threads_share_one_model(any_client):
    model = any_client.prepare(graphs.add())

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(100):
            x = rng.random(rng.integers(1, 3000), np.float32)
            assert_array_equal(model.run([x])["y"], x + 1)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_timing_adds_up(any_client):
    model = any_client.prepare(graphs.count())
    model.run([2000, f32(0)], measure=True)
    timing = model.timing
    assert 0 < timing.engine <= timing.engine + timing.queue + timing.conversion <= timing.driver


def test_dropped_handles_are_released_in_time(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target) as client:
        for k in range(5):
            client.prepare(graphs.add(k)).bind([f32(1)]).run()
        gc.collect()
        client.create_pool(1).close()
        eventually(lambda: (status := daemon.status()).pools + len(status.models) + status.workers == 0)


@pytest.mark.parametrize("transport", ["target", "tcp_target"])
def test_a_closed_client_leaves_no_descriptor(daemon, transport):
    def cycle():
        with Client(getattr(daemon, transport)) as client:
            model = client.prepare(graphs.add())
            with pytest.raises(errors.MissedDeadline):
                client.prepare(graphs.count()).run([graphs.FOREVER, f32(0)], timeout=0.02)
            model.run([f32(1)])
            model.bind([f32(1)]).start().wait()
            client.create_pool(100)
        del client, model
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = cycle()
    for _ in range(5):
        cycle()
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_external_data_is_sent_from_beside_the_model_only(any_client, tmp_path):
    proto = graphs.add(shape="300")
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.arange(300, dtype=np.float32), "k"))
    (tmp_path / "m").mkdir()
    path = tmp_path / "m/model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="k.bin")
    x = np.ones(300, np.float32)
    assert any_client.prepare(path).run([x])["y"][299] == 300
    given = any_client.prepare(path.read_bytes(), files={"k.bin": (tmp_path / "m/k.bin").read_bytes()})
    assert given.run([x])["y"][299] == 300
    with pytest.raises(errors.InvalidModel, match="prepare it by its path"):
        any_client.prepare(path.read_bytes())

    (tmp_path / "m/k.bin").rename(tmp_path / "secret")
    with pytest.raises(errors.InvalidArgument, match=r"k\.bin.*No such file"):
        any_client.prepare(path)
    (tmp_path / "m/k.bin").symlink_to(tmp_path / "secret")
    with pytest.raises(errors.InvalidModel, match="outside its folder"):
        any_client.prepare(path)
