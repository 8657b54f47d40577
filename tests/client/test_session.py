"""`InferenceSession`, against ONNX Runtime's own class."""

import os
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

from nnservice import InferenceSession, errors
from tests import graphs
from tests.graphs import FOREVER, f32

FIELDS = ("producer_name", "graph_name", "domain", "description", "graph_description", "version", "custom_metadata_map")


def mixed():
    inputs = "float[N, ?, 2] x, float[1] k, double s, string[T] t, uint8[] u, float16[0] h"
    outputs = "float[N, ?, 2] y, bool less, string[T] same, uint8[] v, float16[0] g"
    body = "y = Add(x, k) less = Less(s, s) same = Identity(t) v = Identity(u) g = Identity(h)"
    model = graphs.model(f"({inputs}) => ({outputs})", body, "float[1] k = {1}")
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "about the model", "about the graph"
    model.metadata_props.add(key="character", value="a\né")
    return model


FEED = {
    "x": np.ones((1, 3, 2), np.float32),
    "s": np.array(2.0),
    "t": np.array(["a", "é"], object),
    "u": np.ones((2, 2), np.uint8),
    "h": np.ones(0, np.float16),
}


def classifier(**labels):
    model = graphs.model("(float[N, 2] x) => (float[N, 2] p)", "p = Identity(x)")
    model.graph.node.append(onnx.helper.make_node("ZipMap", ["p"], ["maps"], domain="ai.onnx.ml", **labels))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    key = onnx.TensorProto.STRING if "classlabels_strings" in labels else onnx.TensorProto.INT64
    value = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    maps = onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(key, value))
    model.graph.output.add(name="maps", type=maps)
    return model


@pytest.fixture
def both(daemon):
    """Our session and ONNX Runtime's."""

    def open_both(model, *args):
        source = model.SerializeToString()
        return InferenceSession(source, *args, target=daemon.target), onnxruntime.InferenceSession(source, *args)

    return open_both


def described(session):
    lists = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    return [[(each.name, each.type, each.shape) for each in arguments] for arguments in lists], session.get_providers()


def assert_same(ours, theirs):
    assert type(ours) is list
    for actual, expected in zip(ours, theirs, strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_a_model_is_described_in_the_same_words(both):
    ours, theirs = both(mixed())
    assert described(ours) == described(theirs)
    for field in FIELDS:
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


@pytest.mark.parametrize("names", [None, [], ["same", "y"], ("v",)])
def test_runs_give_the_same_outputs_in_the_same_order(both, names):
    ours, theirs = both(mixed())
    for feed in (FEED, FEED | {"k": f32(5)}, FEED | {"x": onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"])}):
        assert_same(ours.run(names, feed), theirs.run(names, feed))
        assert_same(ours.run(names, feed, onnxruntime.RunOptions()), theirs.run(names, feed))


@pytest.mark.parametrize("labels", [{"classlabels_strings": ["cat", "dog"]}, {"classlabels_int64s": [0, 7]}])
def test_a_classifier_gives_its_list_of_dicts(both, labels):
    ours, theirs = both(classifier(**labels))
    feed = {"x": f32([0.25, 0.75], [1, 0])}
    assert described(ours) == described(theirs)
    assert ours.run(["maps"], feed) == theirs.run(["maps"], feed)


def test_a_binding_reads_and_writes_the_callers_memory(both):
    for session in both(graphs.subtract()):
        a, b, difference = f32(5, 6), f32(1, 2), f32(0, 0)
        binding = session.io_binding()
        binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
        binding.bind_cpu_input("b", b)
        binding.bind_output("sum")
        binding.bind_output("difference", "cpu", 0, onnx.TensorProto.FLOAT, [2], difference.ctypes.data)
        a += 10
        session.run_with_iobinding(binding)
        assert difference.tolist() == [14, 14]
        assert_same(binding.copy_outputs_to_cpu(), [f32(16, 18), f32(14, 14)])
        assert binding.get_outputs()[0].numpy().tolist() == [16, 18]

        total = onnxruntime.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
        binding.clear_binding_outputs()
        binding.bind_ortvalue_input("b", onnxruntime.OrtValue.ortvalue_from_numpy(a))
        binding.bind_ortvalue_output("sum", total)
        session.run_with_iobinding(binding)
        assert total.numpy().tolist() == [30, 32]


def test_a_binding_that_does_not_fit_is_refused(both):
    session, y = both(graphs.add())[0], f32(0)
    binding = session.io_binding()
    binding.bind_cpu_input("x", f32(1, 2))
    binding.bind_output("y", "cpu", 0, np.float32, [1], y.ctypes.data)
    with pytest.raises(errors.InvalidArgument, match=r"is float32\[2\], but was bound as float32\[1\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(errors.Unsupported, match="'cuda'"):
        binding.bind_output("y", "cuda")


def test_a_callback_gets_the_outputs_or_the_error_and_may_run_again(both):
    session, reports = both(graphs.subtract())[0], queue.SimpleQueue()

    def callback(outputs, data, error):
        reports.put((outputs and session.run(["sum"], {"a": outputs[0], "b": outputs[0]})[0], data, error))

    session.run_async(["sum"], {"a": f32(1), "b": f32(2)}, callback, "first")
    assert reports.get(timeout=60) == (6, "first", "")
    session.run_async(None, {"a": f32(1, 2), "b": f32(1, 2, 3)}, callback, "second")
    outputs, data, error = reports.get(timeout=60)
    assert (outputs, data, bool(error)) == ([], "second", True)


def test_terminate_stops_a_run(both):
    session, options = both(graphs.count())[0], onnxruntime.RunOptions()
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    for _ in range(2):
        with pytest.raises(errors.Cancelled):
            session.run(None, {"n": np.array(FOREVER), "x": f32(0)}, options)


def test_threads_and_providers_are_mapped(both, client, daemon):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    assert both(graphs.add(), options)[0].model.id == client.prepare(graphs.add(), threads=1).id
    providers = [("CUDAExecutionProvider", {}), "OpenVINOExecutionProvider"]
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not available"):
        session = InferenceSession(graphs.add().SerializeToString(), providers=providers, target=daemon.target)
    assert (session.get_providers(), session.model.engine) == ([providers[1], "CPUExecutionProvider"], "openvino")


@pytest.mark.parametrize(
    ("name", "choose"),
    [
        ("add_initializer", lambda o: o.add_initializer("k", onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"]))),
        ("set_denormal_as_zero", lambda o: o.add_session_config_entry("session.set_denormal_as_zero", "1")),
        ("optimized_model_filepath", lambda o: setattr(o, "optimized_model_filepath", "out.onnx")),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(both, name, choose):
    choose(options := onnxruntime.SessionOptions())
    with pytest.raises(errors.Unsupported, match=name):
        both(graphs.add(), options)


def test_after_a_restart_it_reads_its_file_again_unless_that_has_changed(start_daemon, tmp_path):
    daemon = start_daemon()
    paths = [tmp_path / "kept.onnx", tmp_path / "changed.onnx"]
    for k, path in enumerate(paths):
        onnx.save(graphs.add(k), path)
    kept, changed = (InferenceSession(path, target=daemon.target) for path in paths)
    onnx.save(graphs.add(9), paths[1])
    daemon.restart()
    assert kept.run(None, {"x": f32(3)}) == [3]
    with pytest.raises(errors.NotFound, match="its source now gives another"):
        changed.run(None, {"x": f32(3)})


def test_it_starts_a_daemon_of_its_own_and_needs_no_onnxruntime(tmp_path):
    onnx.save(graphs.add(), tmp_path / "m.onnx")
    program = "import sys; sys.modules['onnxruntime'] = None; import nnservice\n"
    program += "print(nnservice.InferenceSession('m.onnx').run(None, {'x': [1]})[0])"
    environment = {name: value for name, value in os.environ.items() if name != "NNSERVICE_TARGET"}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.stdout, done.stderr) == (b"[2.]\n", b"")
