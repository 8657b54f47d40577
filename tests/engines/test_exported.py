"""Models as people really export them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from nnservice import errors
from nnservice.engines import Options, open_compiled
from tests.engines.models import floats, load, parse

ML = ', "ai.onnx.ml": 1'


def run(client, model, *inputs):
    """By `run` and by `bind`, which must agree."""
    with client.prepare(model) as prepared, prepared.bind(inputs) as execution:
        assert prepared.engine == "onnxruntime"
        outputs = list(prepared.run(inputs).values())
        execution.run()
        assert [output.tolist() for output in execution.outputs.values()] == [output.tolist() for output in outputs]
    return outputs


def test_an_attention_mask_as_long_as_the_keys_stays_on_onnxruntime(client):
    text = "(float[1,1,1,1] q, float[1,1,3,1] v, float[1,3] m) => (float[] y) { y = Attention(q, v, v, m) }"
    inputs = floats([[[0]]]), floats([[[2], [4], [9]]]), floats([0, 0, 0])
    assert run(client, parse(text, opset=24), *inputs)[0].item() == pytest.approx(5)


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


@pytest.mark.parametrize("engine", ["onnxruntime", "reference", "openvino"])
def test_metadata_and_class_labels_come_from_the_file(engine):
    body = 's = Softmax(x) p = ai.onnx.ml.ZipMap<classlabels_strings=["cat", "dög"]>(s)'
    model = parse(f"(float[1,2] x) => (seq(map(string, float)) p) {{ {body} }}", domains=ML)
    model.producer_name, model.model_version, model.graph.doc_string = "skl2onnx", 7, "pets"
    onnx.helper.set_model_props(model, {"character": "abc"})
    session = load(model, engine=engine)
    exported = session.export()
    for metadata in (session.metadata, *([open_compiled(exported, Options()).metadata] if exported else [])):
        assert (metadata.producer, metadata.version, metadata.graph_description) == ("skl2onnx", 7, "pets")
        assert (dict(metadata.properties), metadata.labels["p"].names) == ({"character": "abc"}, ["cat", "dög"])


@pytest.fixture
def ort_file(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    text = "(float[N,2] x, float k) => (float[N,1] y) { p = MatMul(x, w) y = Add(p, k) }"
    onnxruntime.InferenceSession(parse(text, w=floats([1], [10])).SerializeToString(), options)
    return tmp_path / "model.ort"


def test_an_ort_file_runs(client, ort_file):
    assert run(client, ort_file, floats([1, 2], [3, 4]), np.float32(100))[0].tolist() == [[121], [143]]
    assert {answer.operation for answer in client.supported_operations(ort_file)} <= {"MatMul", "Add", "Gemm"}
    with pytest.raises(errors.Unsupported, match=r"does not read \.ort"):
        client.prepare(ort_file, engine="openvino")


def test_a_cut_ort_file_is_invalid(client, ort_file):
    with pytest.raises(errors.InvalidModel):
        client.prepare(ort_file.read_bytes()[:200])
