"""What config.pbtxt does to loading. tests/open_inference has what it does to requests."""

import json
import runpy
import shutil
from pathlib import Path

from tritonclient.grpc import model_config_pb2

from nnservice import Client
from nnservice.daemon.repository.config.fields import FIELDS, entry_for
from nnservice.v1 import service_pb2 as pb
from nnservice.v1.foreign import open_inference
from tests import graphs
from tests.daemons import eventually
from tests.open_inference.support import refused, tensors
from tests.wire import Grpc

X = 'input { name: "x" data_type: TYPE_FP32 dims: -1 }'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: -1 }'


def fields(message, prefix=""):
    for field in message.fields:
        yield prefix + field.name, (field.number, field.type, field.is_repeated)
        if field.message_type:
            yield from fields(field.message_type, f"{prefix}{field.name}.")


def test_every_field_that_tritons_client_knows_parses_and_has_a_treatment():
    ours = dict(fields(open_inference.ModelConfig.DESCRIPTOR))
    assert dict(fields(model_config_pb2.ModelConfig.DESCRIPTOR)).items() <= ours.items()
    assert [path for path in ours if not entry_for(path)] == ["model_transaction_policy"]  # its one field has
    assert all(path in ours or path.startswith("parameters.") for path in FIELDS)


def test_the_manual_has_the_table():
    tool = runpy.run_path(Path(__file__).parents[2] / "tools/document_config.py")
    assert tool["PAGE"].read_text() == tool["page"](), "run `make generate`"


def versions(folder):
    return [int(version) for _, version, state, _ in folder.index() if state == "READY"]


def test_the_version_policy_chooses_what_is_served(folder):
    for k in 1, 2, 3:
        folder.write(f"add/{k}/model.onnx", k)
    folder.write("add/config.pbtxt", "version_policy { specific { versions: 1 } }")
    daemon = folder.serve()
    assert (versions(folder), folder.k("add")) == ([1], 1)

    with folder.stock() as client:

        def k(version=""):
            return client.infer("add", tensors(x=graphs.f32(0)), version).as_numpy("y")[0]

        assert k() == 1
        folder.write("add/config.pbtxt", "version_policy { all {} }")
        eventually(lambda: versions(folder) == [3, 2, 1])
        assert [k(), k("1"), k("2"), k("3")] == [3, 1, 2, 3]
        with Client(daemon.target) as ours:
            assert [ours.model("add", version=n).run([graphs.f32(0)])["y"] for n in (None, 1, 2)] == [3, 1, 2]

        for broken, reason in ("version_policy {", "config.pbtxt"), ("version_policy { latest {} }", "allows none"):
            folder.write("add/config.pbtxt", broken)
            eventually(lambda: reason in folder.fault("add"))  # noqa: B023
            assert versions(folder) == [3, 2, 1]

        folder.write("add/config.pbtxt", "version_policy { latest { num_versions: 2 } }")
        eventually(lambda: versions(folder) == [3, 2])
        with refused("NOT_FOUND", "version 3, 2, not '1'"):
            k("1")
        assert k() == 3
        folder.write("add/4/model.onnx", 4)
        eventually(lambda: versions(folder) == [4, 3])
        assert [k(), k("3")] == [4, 3]
        shutil.rmtree(folder.path / "add/4")
        eventually(lambda: versions(folder) == [3, 2])
    eventually(lambda: len(daemon.status().models) == 2)


def test_fields_reach_the_model_and_the_settings_win(folder):
    config = """
        name: "other"  # caf\xe9, in Latin-1
        backend: "onnxruntime" default_model_filename: "chosen.bin" max_batch_size: 8
        dynamic_batching { max_queue_delay_microseconds: 3 preferred_batch_size: [2] }
        instance_group [{ kind: KIND_CPU count: 3 }]
        parameters { key: "intra_op_thread_count" value { string_value: "2" } }
        parameters { key: "enable_mem_arena" value { string_value: "1" } }
    """
    for name in "ab":
        folder.write(f"{name}/1/model.onnx", 1)
        folder.write(f"{name}/1/chosen.bin", 2)
        folder.write(f"{name}/config.pbtxt", config.replace("\n", "\r").encode("latin-1"))
    folder.write("b/config.pbtxt", config.replace("KIND_CPU", "KIND_GPU").replace("\n", "\r\n").encode("utf-8-sig"))
    folder.write("b/nnservice.toml", 'threads = 1\nmax_batch = 16\ndevice = "cpu"')
    daemon = folder.serve()

    assert [folder.k("a"), folder.k("b")] == [2, 2]
    with Grpc(daemon.target) as native:
        options = [native.GetModel(pb.ModelId(id=name)).options for name in "ab"]
    assert [(o.threads, o.max_batch, o.batch_delay_ns) for o in options] == [(2, 8, 3000), (1, 16, 3000)]
    ignored = ["dynamic_batching.preferred_batch_size", "instance_group.count", "parameters.enable_mem_arena"]
    assert daemon.log.count(f"are ignored: {ignored}") == 2


def warm_up(data, dims=2):
    inputs = f'inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: {dims} {data} }} }}'
    return f'{X} {Y} model_warmup {{ name: "w" count: 3 {inputs} }}'


FAULTS = {
    'backend: "python"': "backend is 'python'",
    'platform: "tensorrt_plan"': "platform is 'tensorrt_plan'",
    'platform: "onnxruntime_onnx" backend: "openvino"': "does not go with",
    "instance_group { kind: KIND_GPU gpus: 1 }": "instance_group's KIND_GPU",
    'input { name: "x" allow_ragged_batch: true }': "input.allow_ragged_batch is not supported",
    'model_repository_agents { agents { name: "checksum" } }': "model_repository_agents is not supported",
    "model_transaction_policy { decoupled: true }": "decoupled is not supported",
    "max_batch: 8": 'no field named "max_batch"',
    "max_batch_size: -1": "cannot be negative",
    'default_model_filename: "absent.onnx"': "absent.onnx",
    'default_model_filename: "../../m0/1/model.onnx"': "outside its folder",
    "version_policy { specific { versions: 7 } }": "allows none of its versions, which are 1",
    X.replace('"x"', '"z"'): "no input 'z'",
    X + X: "declared twice",
    X.replace("FP32", "INT32"): "data_type of int32",
    X.replace("-1", "[2, 2]"): "dims [2, 2]",
    X.replace("-1", "4 reshape { shape: 3 }"): "cannot take the reshape",
    f"max_batch_size: 2 {X}": "after the batch axis",
    Y.replace("-1", '-1 label_filename: "absent.txt"'): "absent.txt",
    'parameters { key: "intra_op_thread_count" value { string_value: "many" } }': "must be a count",
    "dynamic_batching { priority_levels: 2 }": "default_priority_level",
    warm_up("zero_data: true", "[2, 2]"): "model_warmup 'w' failed",
    warm_up('input_data_file: "absent"'): "warmup/absent",
}


def test_what_cannot_be_honoured_fails_the_load_by_name(folder):
    faults = {f"m{n}": fault for n, fault in enumerate(FAULTS.values())}
    for name, config in zip(faults, FAULTS, strict=True):
        folder.write(f"{name}/1/model.onnx", 1)
        folder.write(f"{name}/config.pbtxt", config)
    folder.write("script/config.pbtxt", "")
    folder.write("script/1/model.py", "")
    folder.write("script/1/network.onnx", 1)
    folder.write("partial/1/model.onnx", graphs.subtract().SerializeToString())
    folder.write("partial/config.pbtxt", X.replace('"x"', '"a"'))
    faults |= {"script": "'model.py'", "partial": "needs the input 'b'"}

    daemon = folder.serve()

    reasons = {name: reason for name, _, _, reason in folder.index()}
    assert {name: reasons[name] for name, fault in faults.items() if fault not in reasons[name]} == {}
    assert not daemon.status().models


def test_model_warmup_replaces_made_up_inputs(folder):
    even = graphs.model("(float[N] x) => (float[M] y)", "t = Reshape(x, s) y = Neg(t)", "int64[1] s = {2}")
    folder.write("m/1/model.onnx", even.SerializeToString())
    folder.write("m/warmup/raw", graphs.f32(1, 2).tobytes())
    folder.write("m/config.pbtxt", warm_up('input_data_file: "raw"'))
    daemon = folder.serve()
    assert daemon.metric("nnservice_executions_total", model="m") == 3
    assert "cold" not in daemon.log


def test_a_load_request_brings_a_config(folder):
    folder.write("add/1/model.onnx", 1)
    folder.write("add/2/model.onnx", 2)
    folder.write("flat.onnx", 1)
    folder.serve()
    with folder.stock() as client:
        client.load_model("add", config=json.dumps({"version_policy": {"specific": {"versions": [1]}}}))
        for config, code in ('{"backend": "python"}', "UNIMPLEMENTED"), ("[", "INVALID_ARGUMENT"):
            with refused(code, "the request's config"):
                client.load_model("add", config=config)
        with refused("INVALID_ARGUMENT", "no folder of its own"):
            labelled = {"name": "y", "data_type": "TYPE_FP32", "dims": [-1], "label_filename": "add/2/model.onnx"}
            client.load_model("flat", config=json.dumps({"output": [labelled]}))
        folder.write("add/1/model.onnx", 5)
        eventually(lambda: folder.k("add") == 5)
        client.load_model("add")
    assert folder.k("add") == 2


def ensemble(*steps, x=X, y=Y):
    """Each step is a model, and the ensemble's names for its x and y."""
    step = 'step {{ model_name: "{}" model_version: -1 input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'  # noqa: E501
    return f'platform: "ensemble" {x} {y} ensemble_scheduling {{ {" ".join(step.format(*s.split()) for s in steps)} }}'


def test_an_ensemble_is_served_while_its_steps_fit(folder):
    faults = {
        "cycle": (ensemble("add y t", "other t y"), "the steps form a cycle"),
        "ping": (ensemble("pong x y"), "'ping' -> 'pong' -> 'ping'"),
        "pong": (ensemble("ping x y"), "'pong' -> 'ping' -> 'pong'"),
        "missing": (ensemble("late x y"), "step 'late': no model 'late'"),
        "mistyped": (ensemble("add x t", "whole t y"), "'t' must be int32[N], but step 'add' gives float32[N]"),
        "misshapen": (ensemble("add x y", y=Y.replace("-1", "[2, 2, 2]")), "'y' must be float32[2, 2, 2]"),
        "loose": (ensemble("add t y"), "reads 't'"),
        "twice": (ensemble("add x y", "add x y"), "written elsewhere too"),
        "unwritten": (ensemble("add x t"), "no step writes the output 'y'"),
    }
    for name, (config, _) in faults.items():
        folder.write(f"{name}/config.pbtxt", config)
    folder.write("a_outer/config.pbtxt", ensemble("a_pair x t", "add t y"))
    folder.write("a_pair/config.pbtxt", ensemble("add t y", "add x t"))
    folder.write("add.onnx", 1)
    folder.write("whole.onnx", graphs.identity("int32").SerializeToString())
    daemon = folder.serve()

    def ready():
        return {name for name, _, state, _ in folder.index() if state == "READY"} - {"add", "whole", "late"}

    assert {name: folder.fault(name) for name, (_, fault) in faults.items() if fault not in folder.fault(name)} == {}
    assert ready() == {"a_outer", "a_pair"}
    assert "'a_outer' version 1 did not load" not in daemon.log
    folder.write("late.onnx", 1)
    eventually(lambda: "missing" in ready())
    with folder.stock() as client:
        client.unload_model("add")
        assert ready() == {"missing"}
        client.load_model("a_outer")
        assert ready() == {"a_outer", "a_pair", "missing"}
        client.unload_model("a_outer", unload_dependents=True)
        assert (ready(), folder.k("add")) == ({"missing"}, None)
