import os
import re
import subprocess

import numpy as np
import pytest

from nnservice import Client
from nnservice.model import Activation, Builder, Op
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import NNSERVICE, eventually
from tests.engines.models import tflite_add, tflite_signatures
from tests.nnhal import models as ir
from tests.open_inference.support import refused
from tests.repository.support import external
from tests.wire import Grpc


def test_every_format_in_every_layout(folder):
    xml, weights = ir.add(3)
    b = Builder()
    b.build(b.op(Op.ADD, b.input("x", (2,)), [4.0], Activation.NONE)).save(folder.path / "graph.nnapi")
    files = {
        "flat.v1.onnx": 1,
        "lite.tflite": tflite_add(),
        "ir.xml": xml,
        "ir.bin": weights,
        "versioned/9/model.onnx": 9,
        "versioned/10/model.onnx": 10,
        "versioned/10/spare.onnx": 0,
        "versioned/010/model.onnx": 0,
        "padded/002/model.onnx": 2,
        "UP.ONNX": 7,
        "UP_IR.XML": xml,
        "UP_IR.BIN": weights,
        ".store/model.onnx": 8,
        "linked/1/.keep": "",
        "versioned/config.pbtxt": 'platform: "onnxruntime_onnx" instance_group [{ kind: KIND_CPU }]',
        "versioned_ir/1/model.xml": xml,
        "versioned_ir/1/model.bin": weights,
        "unversioned/any_name.onnx": 5,
        "large/1/model.onnx/model.onnx": external(6, "data/k")[0],
        "large/1/model.onnx/data/k": external(6)[1],
        ".hidden.onnx": "partial",
        "README.md": "not a model",
        "notes/text": "nor this",
    }
    for name, content in files.items():
        folder.write(name, content)
    (folder.path / "linked/1/model.onnx").symlink_to("../../.store")

    folder.serve()

    expected = {
        "flat.v1": 1,
        "lite": 10,
        "ir": 3,
        "graph": 4,
        "versioned": 10,
        "versioned_ir": 3,
        "unversioned": 5,
        "large": 6,
        "padded": 2,
        "UP": 7,
        "UP_IR": 3,
        "linked": 8,
    }
    assert {name: folder.k(name) for name, *_ in folder.index()} == expected
    assert ("versioned", "10", "READY", "") in folder.index()
    assert folder.ready


def test_what_is_passed_over_is_named_once(folder):
    odd = ["a/v1/model.onnx", "b/latest/model.onnx", "b/01/model.onnx", "b/stray.onnx", "c.onnx.bak", "d.pt"]
    for name in [*odd, "b/1/model.onnx", "b/1/model.onnx.data", "b/warmup/x", "e.onnx_data", "README.md"]:
        folder.write(name, 1)
    daemon = folder.serve()
    folder.write("late.onnx", 1)
    eventually(lambda: folder.k("late"))

    named = re.findall(f"passing over '{folder.path}/(.*?)'", daemon.log)
    assert sorted(named) == sorted(name.removesuffix("/model.onnx") for name in odd)


def test_a_model_has_run_before_it_is_ready(folder):
    folder.write("add.onnx", 1)
    picky = graphs.model("(float[N] x) => (float[2, M] y)", "y = Reshape(x, s)", "int64[2] s = {2, -1}")
    folder.write("picky.onnx", picky.SerializeToString())

    daemon = folder.serve()

    assert folder.ready
    assert daemon.metric("nnservice_executions_total", model="add") == 1
    assert "'picky' is served cold" in daemon.log


def test_settings_reach_the_model_and_a_change_reloads_it(folder):
    folder.write("a.onnx", 1)
    folder.write("a.toml", 'engine = "reference"\nthreads = 1\npreference = "low_power"\nmax_batch = 4')
    folder.write("b/1/model.onnx", 1)
    folder.serve()

    def described(name):
        with folder.stock() as client:
            config = client.get_model_config(name).config
        return config.backend, config.max_batch_size

    assert (described("a"), described("b")) == (("reference", 4), ("onnxruntime", 0))
    folder.write("b/nnservice.toml", '\ufeffengine = "reference"\r\n')  # as Notepad saves it
    eventually(lambda: described("b") == ("reference", 0))


def test_the_settings_for_state_padding_signatures_and_trials(folder):
    settings = {
        "tables": 'max_batch = 2\npad = { x = 0 }\nstate = { x = "y" }',
        "trial": 'engine = "auto"\ntolerance = 0.5\nsamples = "samples.npz"\nmax_batch = 2\npad = "auto"',
    }
    for name, text in settings.items():
        folder.write(f"{name}.onnx", graphs.add(1, "B, N").SerializeToString())
        folder.write(f"{name}.toml", text)
    folder.write("lite.tflite", tflite_signatures())
    folder.write("lite.toml", 'signature = "absent"')
    (folder.path / "samples.npz").write_text("not an archive")
    daemon = folder.serve()
    assert "absent" in folder.fault("lite")
    assert "samples" in folder.fault("trial")

    np.savez(folder.path / "samples.npz", x=np.ones((1, 2), np.float32))
    eventually(lambda: ("trial", "1", "READY", "") in folder.index())
    with Grpc(daemon.target) as native:
        tables, trial = (native.GetModel(pb.ModelId(id=name)).options for name in settings)
    assert (tables.pad, tables.state, trial.tolerance, trial.pad_auto) == ({"x": 0}, {"x": "y"}, 0.5, True)


def test_an_ort_file(folder):
    import onnxruntime  # after nnservice, which switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder.path / "add.ort")
    onnxruntime.InferenceSession(graphs.add(3).SerializeToString(), options, ["CPUExecutionProvider"])
    folder.serve()
    assert folder.k("add") == 3


def test_each_fault_is_named_and_keeps_the_daemon_unready_until_it_is_gone(folder):
    settings = {
        "thread = 2": "'thread' is not a setting",
        'threads = "2"': "must be a count",
        "threads = -1": "must be a count",
        "max_batch = true": "must be a count",
        'preference = "fast"': "must be one of fast_single_answer",
        "pad = {x = 'zero'}": "a table of numbers",
        "state = true": "a table of output names",
        "tolerance = 5": "a fraction",
        'samples = "../x.npz"': "outside its folder",
        'engine = "tensorrt"': "tensorrt",
        "engine": "line 1",
        "a = " + "[" * 5000: "recursion",
        "#" * 70_000: "may have 65536",
    }
    faults = {f"s{n}": fault for n, fault in enumerate(settings.values())}
    for name, text in zip(faults, settings, strict=True):
        folder.write(f"{name}.onnx", 1)
        folder.write(f"{name}.toml", text + "\n")
    for name, content, fault in [
        ("empty.onnx", "", "empty"),
        ("twice.onnx", 1, "'twice.onnx' and 'twice.tflite' have the same name"),
        ("twice.tflite", tflite_add(), "keep one"),
        ("plan/1/model.plan", "x", "has no model file"),
        ("bare/config.pbtxt", "", "has no model file"),
        ("escapes/1/model.onnx", external(1, "../../good.onnx")[0], "outside its folder"),
        ("linked/1/model.onnx", external(1)[0], "outside its folder"),
        ("lacks.onnx", external(1)[0], "k.data"),
    ]:
        folder.write(name, content)
        faults[name.split("/")[0].split(".")[0]] = fault
    folder.write("good.onnx", 1)
    (folder.path / "linked/1/k.data").symlink_to(folder.path / "good.onnx")
    os.mkfifo(folder.path / "pipe.onnx")
    (folder.path / "loop.onnx").symlink_to("loop.onnx")
    faults |= {"pipe": "not a regular file", "loop": "cannot read"}

    daemon = folder.serve()

    assert {name: folder.fault(name) for name, fault in faults.items() if fault not in folder.fault(name)} == {}
    assert (folder.k("good"), folder.ready, daemon.get("/readyz")[0]) == (1, False, 503)
    with folder.stock() as client, refused("NOT_FOUND", "is not being served: the model is empty"):
        client.get_model_metadata("empty")

    folder.write("k.data", external(7)[1])
    eventually(lambda: folder.k("lacks") == 7)
    for path in folder.path.iterdir():
        path.rename(path.with_name(f".{path.name}"))
    eventually(lambda: folder.ready and not folder.index())
    assert not daemon.status().models


def test_odd_names_stay_text(folder):
    names = {'a"b\\c\nERROR forged': 'a"b\\c\nERROR forged', "%s {0} \u00e9": "%s {0} \u00e9", "\udcff": "\\xff"}
    for file in names:
        folder.write(f"{file}.onnx", 1)
    folder.write("\udcfe\nERROR broken/1/nothing", "")

    daemon = folder.serve()

    for name in names.values():
        assert folder.k(name) == 1
        assert daemon.metric("nnservice_executions_total", model=name, path="burst") == 1
    assert "no model file" in folder.fault("\\xfe\nERROR broken")
    assert "\nERROR" not in daemon.log


def test_more_models_than_workers_or_than_one_client_may_hold(folder):
    for k in range(4):
        folder.write(f"m{k}.onnx", k)
    folder.serve("--max-workers", 2, "--max-client-models", 1)
    assert [folder.k(f"m{k}") for k in range(4)] == [0, 1, 2, 3]


def test_a_handle_waits_for_its_model_across_a_restart(folder):
    folder.write("add.onnx", 1)
    daemon = folder.serve()
    with Client(daemon.target, wait=60) as client:
        model = client.model("add")
        assert model.run([graphs.f32(0)])["y"] == 1
        folder.write("add.onnx", 2)
        daemon.restart()
        assert model.run([graphs.f32(0)])["y"] == 2


@pytest.mark.parametrize("name", ["absent", "file"])
def test_models_must_be_a_folder(tmp_path, name):
    (tmp_path / "file").touch()
    command = [*NNSERVICE, "serve", "--listen", "127.0.0.1:0", "--models", tmp_path / name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "is not a folder" in result.stderr
