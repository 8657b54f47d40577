""".tflite files through the daemon."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_litert.interpreter import Interpreter

from nnservice import errors
from nnservice.engines import Options, open_compiled
from nnservice.engines.interface import nowhere
from tests.engines.models import floats, load, parse, tflite, tflite_add, tflite_signatures


def test_real_networks_give_litert_own_results(client, shared):
    paths = sorted((shared / "networks").glob("*.tflite"))
    assert paths
    for path in paths:
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
        (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        with client.prepare(path) as model:
            assert model.engine == "litert"
            assert (model.inputs[0].scale, model.inputs[0].zero_point) == source["quantization"]
            for seed in range(2):
                x = np.random.default_rng(seed).integers(0, 256, source["shape"]).astype(source["dtype"])
                interpreter.set_tensor(source["index"], x)
                interpreter.invoke()
                assert np.array_equal(model.run([x])[result["name"]], interpreter.get_tensor(result["index"])), path


def test_an_open_axis_takes_any_extent(client):
    with client.prepare(tflite_add([-1])) as model:
        for count in (1, 5, 2, 5):
            assert model.run([floats(*range(count))])["y"].tolist() == list(range(10, 10 + count))


def test_an_output_shape_may_depend_on_the_data(client):
    tensors = [("x", [3], "BOOL", None), ("y", [-1, 1], "INT64", None)]
    with client.prepare(tflite(tensors, [("WHERE", [0], [1], None)], [0], [1])) as model:
        for x in ([0, 1, 0], [0, 1, 0], [1, 1, 1], [0, 0, 0], [1, 0, 1]):
            assert model.run([np.array(x, bool)])["y"].tolist() == np.argwhere(x).tolist()


def test_strings_cross_and_a_bad_index_is_the_callers_fault(client):
    tensors = [("words", [2], "STRING", None), ("i", [1], "INT32", None), ("y", [1], "STRING", None)]
    words = np.array(["a", "né"], object)
    with client.prepare(tflite(tensors, [("GATHER", [0, 1], [2], tfl.GatherOptionsT())], [0, 1], [2])) as model:
        with pytest.raises(errors.InvalidArgument):
            model.run([words, np.array([2], np.int32)])
        assert model.run([words, np.array([1], np.int32)])["y"].tolist() == ["né"]


def recurrent():
    """y = state = x + state, in a variable tensor."""
    one, zero = floats(1), floats(0)
    shapes = {"x": [1, 1], "w": [1, 1], "r": [1, 1], "b": [1], "state": [1, 1], "y": [1, 1]}
    tensors = [(name, shape, "FLOAT32", {"w": one, "r": one, "b": zero}.get(name)) for name, shape in shapes.items()]

    def mark(model):
        model.subgraphs[0].tensors[4].isVariable = True

    return tflite(tensors, [("RNN", [0, 1, 2, 3, 4], [5], tfl.RNNOptionsT())], [0], [5], mark)


def remembering():
    """y = state = x + state, in a resource variable."""
    handle = tfl.VarHandleOptionsT()
    handle.container, handle.sharedName = "c", "v"
    tensors = [("x", [1, 1], "FLOAT32", None), ("v", [], "RESOURCE", None), ("y", [1, 1], "FLOAT32", None)]
    tensors += [("old", [1, 1], "FLOAT32", None)]
    operators = [("VAR_HANDLE", [], [1], handle), ("READ_VARIABLE", [1], [3], None)]
    operators += [("ADD", [0, 3], [2], tfl.AddOptionsT()), ("ASSIGN_VARIABLE", [1, 2], [], None)]
    once = tfl.CallOnceOptionsT()
    once.initSubgraphIndex = 1
    operators = [("CALL_ONCE", [], [], once), *operators]
    tensors += [("zero", [1, 1], "FLOAT32", floats(0))]

    def add_initializer(model):
        main, start, assign = model.subgraphs[0], tfl.SubGraphT(), tfl.OperatorT()
        assign.opcodeIndex, assign.inputs, assign.outputs = 4, [1, 4], []
        start.tensors, start.operators, start.inputs, start.outputs = main.tensors, [main.operators[1], assign], [], []
        model.subgraphs.append(start)

    return tflite(tensors, operators, [0], [2], add_initializer)


@pytest.mark.parametrize("build", [recurrent, remembering])
def test_no_state_reaches_the_next_execution(client, build):
    interpreter = Interpreter(model_content=build())
    interpreter.allocate_tensors()
    for _ in range(2):
        interpreter.set_tensor(0, floats([5]))
        interpreter.invoke()
    assert interpreter.get_tensor(interpreter.get_output_details()[0]["index"]) == 10  # left alone, it accumulates
    with client.prepare(build()) as model:
        assert [model.run([floats([5])])["y"].item() for _ in range(3)] == [5, 5, 5]


def test_a_variable_is_carried_on_only_when_it_is_passed():
    session = load(recurrent())
    assert [(spec.name, str(spec)) for spec in session.variables] == [("state", "float32[1, 1]")]

    def step(state):
        return [each.item() for each in session.bind([floats([5]), state], [nowhere] * 2)()]

    assert [step(None), step(floats([7])), step(None)] == [[5, 5], [12, 12], [5, 5]]
    assert "resource variables" in load(remembering()).hidden_state
    assert "variables" in load(remembering(), engine="auto").hidden_state


@pytest.mark.parametrize("text", ["hello", "", "né\0\0"])
def test_a_scalar_string_arrives_and_leaves(client, text):
    shapes = [("one", [1], "INT32", np.int32([1])), ("none", [0], "INT32", None)]
    tensors = [("x", [], "STRING", None), *shapes, ("row", [1], "STRING", None), ("scalar", [], "STRING", None)]
    operators = [("RESHAPE", [0, 1], [3], None), ("RESHAPE", [3, 2], [4], None)]
    with client.prepare(tflite(tensors, operators, [0], [3, 4])) as model:
        assert [y.tolist() for y in model.run([np.array(text, object)]).values()] == [[text], text]


def test_free_axes_may_have_too_small_a_placeholder_and_a_bad_size_names_the_operation(client):
    options = tfl.Conv2DOptionsT()
    options.padding, options.strideH, options.strideW = tfl.Padding.VALID, 1, 1
    free, kernel = [1, -1, -1, 1], np.ones(9, np.float32)
    tensors = [("x", free, "FLOAT32", None), ("w", [1, 3, 3, 1], "FLOAT32", kernel), ("b", [1], "FLOAT32", floats(0))]
    content = tflite([*tensors, ("y", free, "FLOAT32", None)], [("CONV_2D", [0, 1, 2], [3], options)], [0], [3])
    with client.prepare(content) as model:
        for _ in range(2):
            assert model.run([np.ones((1, 4, 4, 1), np.float32)])["y"].ravel().tolist() == [9] * 4
            with pytest.raises(
                errors.InvalidArgument, match=r"operation 0 \(CONV_2D\).*\[1, 1, 1, 1\], \[1, 3, 3, 1\]"
            ):
                model.run([np.ones((1, 1, 1, 1), np.float32)])


def test_a_model_that_always_fails_is_not_the_callers_fault(client):
    tensors = [("x", [2], "FLOAT32", None), ("i", [1], "INT32", np.int32([5])), ("y", [1], "FLOAT32", None)]
    with client.prepare(tflite(tensors, [("GATHER", [0, 1], [2], tfl.GatherOptionsT())], [0], [2])) as model:
        with pytest.raises(errors.Error, match=r"LiteRT failed: operation 0 \(GATHER\)") as caught:
            model.run([floats(1, 2)])
        assert type(caught.value) is errors.Error


@pytest.mark.parametrize("engine", ["litert", "openvino"])
def test_serving_default_runs_unless_another_signature_is_chosen(client, engine):
    x = floats(1, -2)
    with client.prepare(tflite_signatures(), engine=engine) as model:
        assert [(spec.name, spec.aliases) for spec in model.outputs] == [("size", ("serving_default_out:0",))]
        assert model.run({"x": x})["size"].tolist() == [1, 2]
        assert model.run({"serving_default_x:0": x})["serving_default_out:0"].tolist() == [1, 2]
    with client.prepare(tflite_signatures(), engine=engine, signature="aux") as model:
        assert model.run({"x": x})["negated"].tolist() == [-1, 2]


def test_a_signature_that_is_not_there_is_refused(client):
    with pytest.raises(errors.InvalidArgument, match="no signature 'other'; it has 'aux', 'serving_default'"):
        client.prepare(tflite_signatures(), signature="other")
    with pytest.raises(errors.InvalidArgument, match=r"only \.tflite models have signatures"):
        client.prepare(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), signature="aux")
    assert [answer.operation for answer in client.supported_operations(tflite_signatures())] == ["ABS"]


def test_labels_come_from_the_zip_at_the_end_of_the_file(client):
    builder = flatbuffers.Builder()

    def table(field, offset, file_type=0):
        builder.StartObject(7)
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        builder.PrependInt8Slot(2, file_type, 0)
        return builder.EndObject()

    def holding(field, item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return table(field, builder.EndVector())

    builder.Finish(holding(3, holding(3, holding(6, table(0, builder.CreateString("labels.txt"), file_type=2)))))

    def describe(model):
        model.metadata = [tfl.MetadataT("TFLITE_METADATA", len(model.buffers))]
        model.buffers.append(tfl.BufferT(list(builder.Output())))

    content = io.BytesIO(tflite_add(edit=describe))
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("labels.txt", "cat\r\ndog\r\n")
    with client.prepare(content.getvalue()) as model, client.prepare(tflite_add(edit=describe)) as without_zip:
        assert (model.metadata.labels, without_zip.metadata.labels) == ({"y": ["cat", "dog"]}, {})


def test_an_unknown_operation_is_unsupported(client):
    tensors = [(name, [2], "FLOAT32", None) for name in "xmy"]
    content = tflite(tensors, [("NEG", [0], [1], None), ("Magic", [1], [2], None)], [0], [2])
    with pytest.raises(errors.Unsupported, match="Magic"):
        client.prepare(content)
    answers = client.supported_operations(content)
    assert [(answer.operation, answer.supported) for answer in answers] == [("NEG", True), ("Magic", False)]


def name_a_file(model):
    model.externalBufferGroups = [tfl.ExternalBufferGroupT()]
    model.externalBufferGroups[0].name = "weights.bin"


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (tflite_add()[:100], errors.InvalidModel),
        (tflite_add([1 << 20, 1 << 20]), errors.ResourceExhausted),
        (tflite_add(edit=name_a_file), errors.Unsupported),
    ],
    ids=["cut short", "terabytes", "names a file"],
)
def test_bad_files_are_refused(client, content, error):
    with pytest.raises(error):
        client.prepare(content)


@pytest.mark.parametrize("edit", [name_a_file, lambda model: model.subgraphs[0].inputs.append(99)])
def test_openvino_is_given_only_files_that_litert_accepts(client, edit):
    with pytest.raises((errors.Unsupported, errors.InvalidModel), match=r"other files|LiteRT refuses"):
        client.prepare(tflite_add(edit=edit), engine="openvino")


def test_openvino_keeps_the_names_and_order_of_inputs_and_outputs(client):
    tensors = [(name, [-1], "FLOAT32", None) for name in ("a", "b", "negated", "difference")]
    operators = [("NEG", [0], [2], None), ("SUB", [0, 1], [3], tfl.SubOptionsT())]
    content = tflite(tensors, operators, [1, 0], [3, 2])
    with client.prepare(content) as default, client.prepare(content, engine="openvino") as model:
        assert (model.engine, model.inputs, model.outputs) == ("openvino", default.inputs, default.outputs)
        outputs = model.run([floats(1, 2), floats(10, 30)])
    assert [(name, y.tolist()) for name, y in outputs.items()] == [("difference", [9, 28]), ("negated", [-10, -30])]
    assert [answer.operation for answer in client.supported_operations(content, engine="openvino")] == ["NEG", "SUB"]


def test_openvino_keeps_quantisation_also_in_its_export():
    def quantise(model):
        for tensor, scale in zip(model.subgraphs[0].tensors, (0.5, 0.25), strict=True):
            tensor.quantization = tfl.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [10]

    tensors = [(name, [2], "UINT8", None) for name in "xy"]
    content = tflite(tensors, [("ADD", [0, 0], [1], tfl.AddOptionsT())], [0], [1], quantise)
    session = open_compiled(load(content, engine="openvino").export(), Options())
    assert (session.engine, session.outputs[0].scale, session.outputs[0].zero_point) == ("openvino", 0.25, 10)
    assert session.run([np.uint8([9, 13])])[0].tolist() == [6, 22]  # twice -0.5 and 1.5


@pytest.mark.parametrize("build", [recurrent, remembering])
def test_auto_keeps_no_state_either(client, build):
    with client.prepare(build(), engine="auto") as model:
        assert "openvino" in model.engine_reason
        assert [model.run([floats([5])])["y"].item() for _ in range(3)] == [5, 5, 5]


def test_nothing_is_written_to_the_log():
    script = (
        "from tests.engines.models import *; session = load(tflite_add());"
        "session.with_threads(2).run([floats(1, 2)]); print('still open', file=sys.stderr)"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, cwd=Path(__file__).parents[2])
    assert ran.stdout + ran.stderr == b"still open\n"
