"""External data comes from the files sent with a model, and a model can name no other file."""

import numpy as np
import onnx
import pytest
from onnx import helper

from nnservice import errors
from nnservice.engines import Options, open_compiled
from tests.engines.models import floats, load, parse

ENGINES = ["onnxruntime", "reference", "openvino"]


def move_out(tensor, location, offset=0):
    """Make the tensor external, and return its file's content."""
    data = onnx.numpy_helper.to_array(tensor).tobytes()
    tensor.ClearField("float_data")
    tensor.raw_data = data
    onnx.external_data_helper.set_external_data(tensor, location, offset, len(data))
    tensor.ClearField("raw_data")
    return bytes(offset) + data


def in_initializer():
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(10, 20))
    return model, model.graph.initializer[0]


def in_attribute():
    model = parse("(float[2] x) => (float[2] y) { w = Constant<value = float[2] {10, 20}>() y = Add(x, w) }")
    return model, model.graph.node[0].attribute[0].t


def in_subgraph():
    branches = "then_branch = a () => (float[2] t) <float[2] w = {10, 20}> { t = Add(x, w) }"
    branches += ", else_branch = b () => (float[2] e) { e = Neg(x) }"
    model = parse(f"(float[2] x) => (float[2] y) {{ y = If(yes) <{branches}> }}", yes=np.array(True))
    return model, model.graph.node[0].attribute[0].g.initializer[0]


def in_function():
    function = '<domain: "own", opset_import: ["": 21]> f (a) => (b) { w = Constant<value = float[2] {10, 20}>() '
    model = parse(f"(float[2] x) => (float[2] y) {{ y = own.f(x) }} {function} b = Add(a, w) }}", domains=', "own": 1')
    return model, model.functions[0].node[0].attribute[0].t


def in_sparse():
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(floats(10, 20), "w"), onnx.numpy_helper.from_array(np.arange(2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    return model, model.graph.sparse_initializer[0].values


PLACES = [in_initializer, in_attribute, in_subgraph, in_function, in_sparse]


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_read_wherever_a_tensor_can_be(place, engine):
    model, tensor = place()
    session = load(model, {"sub/w.bin": move_out(tensor, "sub/w.bin", offset=3)}, engine=engine)
    assert session.run([floats(1, 2)])[0].tolist() == [11, 22]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("place", PLACES)
def test_a_file_on_disk_does_not_stand_in_for_one_not_sent(place, engine, tmp_path, monkeypatch):
    model, tensor = place()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.bin").write_bytes(move_out(tensor, "w.bin"))
    with pytest.raises(errors.MissingFiles) as caught:
        load(model, engine=engine)
    assert caught.value.names == ("w.bin",)


def test_all_missing_files_are_named_at_once():
    model = parse("(float[1] x) => (float[1] y) { y = Sum(x, a, b, c) }", a=floats(1), b=floats(2), c=floats(3))
    files = {tensor.name: move_out(tensor, tensor.name) for tensor in model.graph.initializer}
    with pytest.raises(errors.MissingFiles) as caught:
        load(model, {"b": files["b"]})
    assert caught.value.names == ("a", "c")


@pytest.mark.parametrize("offset", [0, 3, 4100])
@pytest.mark.parametrize("engine", ENGINES)
def test_large_weights_are_read_at_any_offset(engine, offset):
    weights = np.arange(1 << 16, dtype=np.float32)
    model = parse("(float[1] x) => (float[65536] y) { y = Add(x, w) }", w=weights)
    session = load(model, {"w": move_out(model.graph.initializer[0], "w", offset)}, engine=engine)
    restored = [open_compiled(files, Options()) for files in [session.export()] if files]
    for each in (session, *restored):
        assert np.array_equal(each.run([floats(1)])[0], weights + 1)


def test_a_model_with_external_weights_is_still_converted():
    weights = 2 * np.eye(256, dtype=np.float32)
    newest = onnx.defs.onnx_opset_version()
    model = parse("(float[1,256] x) => (float[1,256] y) { y = Gemm(x, w) }", newest, onnx.IR_VERSION, w=weights)
    session = load(model, {"w": move_out(model.graph.initializer[0], "w")})
    assert session.engine == "onnxruntime"
    assert session.run([np.ones((1, 256), np.float32)])[0].tolist() == [[2] * 256]


@pytest.mark.parametrize("offset", ["1", "-4", "four", "9" * 30])
def test_a_range_outside_its_file_is_refused(offset):
    model, tensor = in_initializer()
    data = move_out(tensor, "w")
    next(entry for entry in tensor.external_data if entry.key == "offset").value = offset
    with pytest.raises(errors.InvalidModel, match="'w' takes 8 bytes"):
        load(model, {"w": data})


@pytest.mark.parametrize(
    ("node", "error"),
    [
        ('com.microsoft.EPContext<embed_mode=0, ep_cache_context="blob.bin">', errors.Unsupported),
        ('StringNormalizer<locale="./locale">', errors.InvalidModel),
    ],
)
def test_operators_cannot_name_a_path(node, error):
    with pytest.raises(error, match=r"EPContext node|not a path"):
        load(parse(f"(string[1] x) => (string[1] y) {{ y = {node}(x) }}", domains=', "com.microsoft": 1'))
