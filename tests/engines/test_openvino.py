"""OpenVINO's IR through the daemon."""

from pathlib import Path

import numpy as np
import pytest

from nnservice import errors
from nnservice.engines import Options, open_compiled
from nnservice.engines.interface import nowhere
from nnservice.model.cases import read_cases
from nnservice.model.conformance import fault
from tests.engines.models import floats, load, parse

ov = pytest.importorskip("openvino")  # after the helpers, which switch its telemetry off
ops = ov.opset13


def save(folder, x, y, sinks=()):
    x.output(0).get_tensor().set_names({"x"})
    y.output(0).get_tensor().set_names({"y"})
    ov.save_model(ov.Model([ops.result(y)], list(sinks), [x]), folder / "model.xml", compress_to_fp16=False)
    return folder / "model.xml"


def test_an_ir_runs_in_float32_at_any_batch(client, tmp_path):
    x, weights = ops.parameter([-1, 2], np.float32), floats([1 + 2**-20, 0], [0, 3])  # bfloat16 would give 1
    path = save(tmp_path, x, ops.matmul(x, ops.constant(weights), False, False))
    with client.prepare(path) as model:
        assert (model.engine, model.inputs[0].shape) == ("openvino", ("", 2))
        for batch in (1, 3, 2):
            assert model.run([np.ones((batch, 2), np.float32)])["y"].tolist() == [[1 + 2**-20, 3]] * batch
    assert [(answer.operation, answer.supported) for answer in client.supported_operations(path)] == [("MatMul", True)]


def accumulator(folder):
    """y = total = total + x, from 100."""
    x, info = ops.parameter([1], np.float32), ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1]), ov.Type.f32, "total"
    variable = ov.op.util.Variable(info)
    y = ops.add(x, ops.read_value(ops.constant(floats(100)), variable))
    return save(folder, x, y, [ops.assign(y, variable)])


def test_no_state_reaches_the_next_execution(client, tmp_path):
    with client.prepare(accumulator(tmp_path)) as model:
        assert [model.run([floats(5)])["y"].item() for _ in range(3)] == [105, 105, 105]


def test_a_variable_is_carried_on_only_when_it_is_passed(tmp_path):
    path = accumulator(tmp_path)
    source = load(path.read_bytes(), {"weights": path.with_suffix(".bin").read_bytes()})
    session = open_compiled(source.export(), Options())
    assert [(spec.name, str(spec)) for spec in session.variables] == [("total", "float32[1]")]

    def step(total):
        return [each.item() for each in session.bind([floats(5), total], [nowhere] * 2)()]

    assert [step(None), step(floats(7)), step(None)] == [[105, 105], [12, 12], [105, 105]]
    assert [y.item() for y in session.run([floats(1)])] == [101]


def test_auto_offers_the_variables_of_the_engine_that_it_chose(tmp_path):
    path = accumulator(tmp_path)
    session = load(path.read_bytes(), {"weights": path.with_suffix(".bin").read_bytes()}, engine="auto")
    assert [spec.name for spec in session.variables] == ["total"]
    assert [each.item() for each in session.bind([floats(5), floats(7)], [nowhere] * 2)()] == [12, 12]


def test_fake_quantization_keeps_its_axis(client, tmp_path):
    x, steps = ops.parameter([1, 4, 4], np.float32), floats(1, 3, 5, 7)
    same = ops.convolution(x, np.eye(4, dtype=np.float32)[..., None], [1], [0], [0], [1])
    low, high = ops.constant(0 * steps), ops.constant(10 * steps)
    values = floats(*range(-2, 14)).reshape(1, 4, 4)
    with client.prepare(save(tmp_path, x, ops.fake_quantize(same, low, high, low, high, 11))) as model:
        expected = np.clip(np.round(values / steps), 0, 10) * steps
        np.testing.assert_allclose(model.run([values])["y"], expected, rtol=1e-6)


def test_a_tensor_answers_to_all_its_names(client, tmp_path):
    x = ops.parameter([1], np.float32)
    y = ops.negative(x)
    x.output(0).get_tensor().set_names({"0", "input.1", "pixels"})
    y.output(0).get_tensor().set_names({"/fc/Gemm_output_0", "473", "scores"})
    ov.save_model(ov.Model([y], [x]), tmp_path / "model.xml")
    with client.prepare(tmp_path / "model.xml") as model:
        assert [(spec.name, set(spec.aliases)) for spec in (*model.inputs, *model.outputs)] == [
            ("pixels", {"0", "input.1"}),
            ("scores", {"/fc/Gemm_output_0", "473"}),
        ]
        assert model.run({"input.1": floats(2)})["scores"] == -2


def test_a_failure_is_the_callers_only_if_the_caller_had_a_say(client):
    with client.prepare(
        parse("(float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }"), engine="openvino"
    ) as model:
        with pytest.raises(errors.InvalidArgument, match="shape"):
            model.run([floats(1, 2), floats(1, 2, 3)])
        assert model.run([floats(1, 2), floats(1, 2)])["y"].tolist() == [2, 4]
    text = "(float[2] x) => (float[?,3] y) { i = NonZero(x) f = Cast<to=1>(i) y = Reshape(f, three) }"
    with client.prepare(parse(text, three=np.array([-1, 3])), engine="openvino") as model:
        with pytest.raises(errors.Error, match="OpenVINO failed") as caught:
            model.run([floats(1, 2)])
        assert type(caught.value) is errors.Error


def test_strings_cross(client, tmp_path):
    x = ops.parameter([2], ov.Type.string)
    with client.prepare(
        save(tmp_path, x, ov.opset15.string_tensor_pack(*ov.opset15.string_tensor_unpack(x).outputs()))
    ) as model:
        for words in ["", "né"], ["a\0\0", "\0"], ["", ""], ["\udcff", "b"]:
            assert model.run([np.array(words, object)])["y"].tolist() == words


@pytest.mark.parametrize("kind", ["bool", "float16", "bfloat16", "int16", "uint8", "int64"])
def test_element_types_cross(client, kind):
    with client.prepare(
        parse(f"({kind}[1,2] x) => ({kind}[2,1] y) {{ y = Transpose(x) }}"), engine="openvino"
    ) as model:
        assert model.run([np.array([[1, 0]], model.inputs[0].type.dtype)])["y"].tolist() == [[1], [0]]


def test_an_ir_without_its_weights_or_cut_short_is_invalid(tmp_path):
    x = ops.parameter([2], np.float32)
    text = save(tmp_path, x, ops.add(x, ops.constant(floats(1, 2)))).read_bytes()
    with pytest.raises(errors.InvalidModel, match=r"\.bin"):
        load(text)
    with pytest.raises(errors.InvalidModel):
        load(text, {"weights": b"\0"})
    with pytest.raises(errors.InvalidModel):
        load(text[:200], {"weights": floats(1, 2).tobytes()})


def test_a_terabyte_tensor_is_refused(client, tmp_path):
    x = ops.parameter([1 << 20, 1 << 20], np.float32)
    with pytest.raises(errors.ResourceExhausted):
        client.prepare(save(tmp_path, x, ops.relu(x)))


def test_what_openvino_would_narrow_is_refused(client):
    with pytest.raises(errors.Unsupported, match="f64"):
        client.prepare(parse("(double[1] x) => (double[1] y) { y = Neg(x) }"), engine="openvino")
    with client.prepare(parse("(int64[1] x) => (int64[1] y) { y = Neg(x) }"), engine="openvino") as model:
        assert model.run([np.array([7])])["y"] == -7
        with pytest.raises(errors.Unsupported, match="int32"):
            model.run([np.array([1 << 40])])


def test_bf16_is_used_when_asked_or_refused_where_the_cpu_lacks_it(client):
    weights = np.full((64, 64), 1 + 2**-12, np.float32)
    model = parse("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }", w=weights)
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        with pytest.raises(errors.Unsupported, match="bfloat16 instructions"):
            client.prepare(model, precision="bf16")
        return
    with client.prepare(model, precision="bf16") as prepared:
        assert set(prepared.run([np.eye(64, dtype=np.float32)])["y"].flat) == {1}


@pytest.mark.parametrize("name", ["mobilenet_v1_0.5_160_quant", "vww_96_float"])
def test_real_nnapi_networks_pass(client, shared, name):
    """Several streams corrupted the quantised one's weights on most loads."""
    (case,) = read_cases(shared / "networks" / f"{name}.jsonl.xz")
    with client.prepare(case.model, engine="openvino") as model:
        assert (model.engine, fault(case, list(model.run(case.inputs).values()))) == ("openvino", "")
