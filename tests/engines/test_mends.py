"""Valid models that ONNX Runtime alone gets wrong or refuses, and models as people really export them."""

import numpy as np
import onnx
import pytest

from nnservice import errors
from tests.engines.models import floats, parse

ML = ', "ai.onnx.ml": 1'


def run(client, model, *inputs, engine="onnxruntime"):
    """By `run` and by `bind`, which must agree."""
    with client.prepare(model) as prepared, prepared.bind(inputs) as execution:
        assert prepared.engine == engine
        outputs = list(prepared.run(inputs).values())
        execution.run()
        assert [output.tolist() for output in execution.outputs.values()] == [output.tolist() for output in outputs]
    return outputs


def test_an_integer_reciprocal_is_rounded_before_it_is_multiplied(client):
    model = parse("(int32[2] x, int32[2] z) => (int32[2] y) { r = Div(one, x) y = Mul(r, z) }", one=np.int32([1]))
    assert run(client, model, np.int32([3, 1]), np.int32([20, 20]))[0].tolist() == [0, 20]  # not 20 / 3


def test_expanding_to_nothing_gives_nothing(client):
    model = parse("(float[2,1] x) => (float[] y) { e = Expand(x, to) y = Neg(e) }", to=np.array([2, 0]))
    assert run(client, model, floats([1], [2]))[0].shape == (2, 0)


@pytest.mark.parametrize(("operator", "of_none", "of_both"), [("ReduceMax", False, True), ("ReduceMin", True, False)])
def test_booleans_reduce_also_when_there_are_none(client, operator, of_none, of_both):
    model = parse(f"(bool[N] x) => (bool[1] y) {{ y = {operator}(x) }}")
    assert run(client, model, np.zeros(0, bool))[0].tolist() == [of_none]
    assert run(client, model, np.array([True, False]))[0].tolist() == [of_both]


@pytest.mark.parametrize("body", ["y = DFT(x)", "y = STFT<onesided=0>(x, step, window)"])
def test_a_transform_of_any_length_is_as_exact_as_float32(client, body):
    model = parse(f"(float[1,400,1] x) => (float[] y) {{ {body} }}", step=np.array(1), window=np.ones(400, np.float32))
    x = np.random.default_rng(0).standard_normal(400, np.float32)
    spectrum = run(client, model, x.reshape(1, -1, 1))[0].view(np.complex64).ravel()
    np.testing.assert_allclose(spectrum, np.fft.fft(x.astype(np.float64)), rtol=2e-7)


def test_text_is_normalised_whichever_locales_are_installed(client):
    model = parse('(string[2] x) => (string[2] y) { y = StringNormalizer<case_change_action="LOWER">(x) }')
    assert run(client, model, np.array(["Cat", "ÉTÉ"], object))[0].tolist() == ["cat", "été"]


def test_masked_attention_scores_are_minus_infinity(client):
    body = 'y, "", "", s = Attention<is_causal=1, qk_matmul_output_mode=2>(x, x, x)'
    model = parse(f"(float[1,1,2,1] x) => (float[1,1,2,2] s) {{ {body} }}", opset=23)
    scores = run(client, model, floats([[[1], [2]]]), engine="reference")[0]
    assert scores.tolist() == [[[[1, -np.inf], [2, 4]]]]


@pytest.mark.parametrize(("length", "engine", "mean"), [(2, "reference", 3), (3, "onnxruntime", 5)])
def test_keys_beyond_a_short_attention_mask_are_left_out(client, length, engine, mean):
    text = f"(float[1,1,1,1] q, float[1,1,3,1] v, float[1,{length}] m) => (float[] y) {{ y = Attention(q, v, v, m) }}"
    inputs = floats([[[0]]]), floats([[[2], [4], [9]]]), np.zeros((1, length), np.float32)
    assert run(client, parse(text, opset=24), *inputs, engine=engine)[0].item() == pytest.approx(mean)


def test_zipmap_takes_a_float64_pipeline_and_needs_no_default_opset(client):
    text = "(double[1,2] x) => (seq(map(int64, float)) p) { p = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(x) }"
    model = parse(text, domains=ML)
    del model.opset_import[0]
    assert run(client, model, np.array([[0.25, 0.75]]))[0].tolist() == [[0.25, 0.75]]


@pytest.mark.parametrize(
    "outputs",
    [
        [onnx.helper.make_empty_tensor_value_info("y")],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.UNDEFINED, None)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [-1])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2])] * 2,
    ],
    ids=["no type", "undefined type", "negative extent", "twice"],
)
def test_outputs_may_be_declared_loosely_and_an_input_unused(client, outputs):
    source = parse("(float[2] x, int64[1] unused) => (float[2] y) { y = Relu(x) }").graph
    model = onnx.helper.make_model(onnx.helper.make_graph(source.node, "g", source.input, outputs))
    assert [y.tolist() for y in run(client, model, floats(-1, 2), np.array([7]))] == [[0, 2]]


def test_an_output_type_that_cannot_be_inferred_is_asked_for(client):
    model = parse("(float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }", domains=', "com.microsoft": 1')
    model.graph.output[0].ClearField("type")
    with pytest.raises(errors.InvalidModel, match=r"'y'.*declare one"):
        client.prepare(model)


def test_a_model_may_have_no_inputs(client):
    assert run(client, parse("() => (float[2] y) { y = Neg(c) }", c=floats(1, 2)))[0].tolist() == [-1, -2]
