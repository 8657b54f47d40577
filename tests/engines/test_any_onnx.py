"""Any valid ONNX model runs through the daemon, and one that cannot is refused with the cause."""

import random

import numpy as np
import onnx
import pytest

from nnservice import errors
from nnservice.engines import Options, open_model
from nnservice.memory.sealed import close_files
from nnservice.numerics.elements import ElementType
from tests.engines.models import files_of, floats, parse

NEWEST = {"opset": onnx.defs.onnx_opset_version(), "ir": onnx.IR_VERSION}


def run(client, model, *inputs, **options):
    with client.prepare(model, **options) as prepared:
        return [output.tolist() for output in prepared.run(inputs).values()]


@pytest.mark.parametrize("element", ElementType, ids=str)
def test_every_element_type_crosses(client, element):
    """Transposed, so that narrow types are packed and unpacked, with an odd count."""
    cast = f"f = Cast<to=1>(x) t = Transpose(f) y = Cast<to={element:d}>(t)"  # no other operator takes float6
    body = cast if "float6" in str(element) else "y = Transpose(x)"
    model = parse(f"(float[3,3] x) => (float[3,3] y) {{ {body} }}", **NEWEST)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.elem_type = element
    x = np.array([[1, 0, 1], [1, 1, 0], [0, 0, 1]])
    x = np.array(["", "né"], object)[x] if element is ElementType.STRING else x.astype(np.float32).astype(element.dtype)
    with client.prepare(model) as prepared:
        y = prepared.run([x])["y"]
    assert y.dtype == x.dtype
    assert y.tolist() == x.T.tolist() if x.dtype == object else y.tobytes() == x.T.tobytes()


def test_negative_four_bit_integers_keep_their_sign(client):
    model = parse("(int4[3] x) => (int8[3] wide, int4[3] y) { wide = Cast<to=3>(x) n = Neg(wide) y = Cast<to=22>(n) }")
    assert run(client, model, np.array([-7, -1, 5], ElementType.INT4.dtype)) == [[-7, -1, 5], [7, 1, -5]]


def test_strings_run_beside_a_type_that_numpy_lacks(client):
    model = parse("(string[2] x) => (bfloat16[2] y) { e = Equal(x, x) y = Cast<to=16>(e) }")
    assert run(client, model, np.array(["a", "b"], object)) == [[1, 1]]


def test_a_string_that_is_not_utf8_is_the_callers_fault(client):
    model = parse("(string[1] x) => (string[1] y) { y = StringConcat(x, x) }")
    with pytest.raises(errors.InvalidArgument, match=r"input 'x'.*UTF-8"):
        run(client, model, np.array([b"\xff"], object))


@pytest.mark.parametrize("engine", ["onnxruntime", "reference", "openvino"])
def test_scalars_and_empty_tensors(client, engine):
    model = parse("(float s, float[N,2] x) => (float t, float[N,2] y) { t = Neg(s) y = Add(x, s) }")
    with client.prepare(model, engine=engine) as prepared:
        outputs = prepared.run([np.float32(3), np.zeros((0, 2), np.float32)])
    assert (outputs["t"].shape, outputs["t"], outputs["y"].shape) == ((), -3, (0, 2))


def test_an_output_grows_and_shrinks_with_the_data(client):
    with client.prepare(parse("(float[3] x) => (int64[1,?] y) { y = NonZero(x) }")) as prepared:
        for x in ([0, 1, 0], [0, 1, 0], [1, 1, 1], [0, 0, 0], [1, 0, 1]):
            assert prepared.run([floats(*x)])["y"].tolist() == [np.flatnonzero(x).tolist()]


def test_a_wrongly_declared_output_shape_is_not_believed(client):
    model = parse("(float[2] x) => (float[3] y) { y = Concat<axis=0>(x, x) }")
    assert run(client, model, floats(1, 2)) == [[1, 2, 1, 2]]


@pytest.mark.parametrize("engine", ["onnxruntime", "reference"])
def test_an_initialiser_that_is_an_input_is_its_default(client, engine):
    model = parse("(float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }", w=floats(10))
    with client.prepare(model, engine=engine) as prepared:
        assert [spec.optional for spec in prepared.inputs] == [False, True]
        for given, expected in (({}, 11), ({"w": floats(20)}, 21), ({}, 11)):
            assert prepared.run({"x": floats(1), **given})["y"] == expected


def test_before_ir_version_4_such_an_initialiser_is_a_constant(client):
    model = parse("(float[1] w, float[1] x) => (float[1] y) { y = Add(x, w) }", opset=9, ir=3, w=floats(10))
    assert run(client, model, floats(1)) == [[11]]


@pytest.mark.parametrize(
    ("body", "expected"),
    [("y = Relu(x)", [[0, 1]]), ("y = Gemm(x, w)", [[0, 2]]), ("y = GeGLU(x, x)", [[0, pytest.approx(0.8413447)]])],
    ids=["unchanged", "changed", "new"],
)
def test_the_newest_opset_is_converted_for_onnx_runtime(client, body, expected):
    model = parse(f"(float[1,2] x) => (float[1,2] y) {{ {body} }}", **NEWEST, w=floats([2, 0], [0, 2]))
    with client.prepare(model) as prepared:
        assert prepared.engine == "onnxruntime"
        assert prepared.run([floats([0, 1])])["y"].tolist() == expected


def test_what_onnx_runtime_lacks_runs_on_the_reference_engine_and_says_why(client):
    model = parse("(bfloat16[2] x) => (bfloat16[2] y) { y = Pow(x, x) }")
    with client.prepare(model) as prepared:
        assert prepared.engine == "reference"
        assert "Pow" in prepared.engine_reason
        assert prepared.run([np.array([2, 3], ElementType.BFLOAT16.dtype)])["y"].tolist() == [4, 27]
    with pytest.raises(errors.Unsupported, match="leave out engine="):
        client.prepare(model, engine="onnxruntime")


def test_zipmap_gives_its_tensor(client):
    body = "s = Softmax(x) p = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(s)"
    text = f"(float[1,2] x) => (seq(map(int64, float)) p) {{ {body} }}"
    with client.prepare(parse(text, domains=', "ai.onnx.ml": 1')) as prepared:
        assert "ZipMap" in prepared.engine_reason
        assert prepared.run([floats([3, 3])])["p"].tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("text", "options", "error", "words"),
    [
        ("(float[2] x) => (seq(float[1]) y) { y = SplitToSequence(x) }", {}, errors.Unsupported, "ConcatFromSequence"),
        ("(float[2] x) => (float[2] y) { y = own.Magic(x) }", {}, errors.Unsupported, "Magic"),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", {"opset": 99}, errors.Unsupported, "opset 99"),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", {"ir": 99}, errors.Unsupported, "IR version 99"),
        ("(float[2] x) => (float[2] y) { y = Relu(ghost) }", {}, errors.InvalidModel, "ghost"),
        ("(float[2] x) => (float[2] y) { y = Concat(x, x) }", {}, errors.InvalidModel, "axis"),
        ("(float[2] x, int32[2] i) => (float[2] y) { y = Add(x, i) }", {}, errors.InvalidModel, "int32"),
        ("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }", {}, errors.InvalidModel, "dimensions"),
        ("(float[1048576,1048576] x) => (float y) { y = ReduceSum(x) }", {}, errors.ResourceExhausted, "'x'"),
        (
            "() => (float[1] y) <int64[1] n = {1099511627776}> { huge = ConstantOfShape(n) y = ReduceSum(huge) }",
            {},
            errors.ResourceExhausted,
            "'huge'",
        ),
    ],
)
def test_refusals_name_the_cause(client, text, options, error, words):
    with pytest.raises(error, match=words):
        client.prepare(parse(text, domains=', "own": 1', **options))


def test_supported_operations_blames_each_culprit(client):
    body = "a = Relu(x) b = own.Magic(a) c = Neg(x) y = own.Spell(c)"
    answers = client.supported_operations(parse(f"(float[2] x) => (float[2] y) {{ {body} }}", domains=', "own": 1'))
    assert [(answer.operation, answer.supported) for answer in answers] == [
        ("Relu", True),
        ("Magic", False),
        ("Neg", True),
        ("Spell", False),
    ]
    assert "Spell" in answers[3].reason


def test_supported_operations_of_an_invalid_model_is_an_error(client):
    with pytest.raises(errors.InvalidModel):
        client.supported_operations(parse("(float[2] x) => (float[2] y) { y = Relu(ghost) }"))


@pytest.mark.parametrize("engine", ["", "reference"])
def test_a_damaged_model_loads_or_gets_one_of_our_errors(engine):
    text = "(float[N,2] x) => (float[N,2] y) { m = Gemm<alpha=2.0>(x, w) y = Softmax(m) }"
    good, chance, refused = parse(text, w=floats([1, 2], [3, 4])).SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good))] = chance.randrange(256)
        files = files_of(bytes(damaged))
        try:
            open_model(files, Options(engine=engine))
        except errors.Error:
            refused += 1
        finally:
            close_files(files)
    assert refused > 200


@pytest.mark.testbed
def test_a_model_over_2_gb(client, tmp_path):
    """Two tables of 1.25 GiB in one sparse file, with a mark at the end of each."""
    count = 5 << 26
    model = parse("(int64[1] i) => (float[1] y) { p = Gather(a, i) q = Gather(b, i) y = Add(p, q) }")
    with open(tmp_path / "tables.bin", "wb") as file:
        for index, name in enumerate("ab"):
            tensor = model.graph.initializer.add(name=name, dims=[count], data_type=1, data_location=1)
            for key, value in (("location", "tables.bin"), ("offset", index * count * 4), ("length", count * 4)):
                tensor.external_data.add(key=key, value=str(value))
            file.seek((index + 1) * count * 4 - 4)
            file.write(floats(10**index).tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert run(client, tmp_path / "model.onnx", np.array([count - 1])) == [[11]]
