"""Seeded Triton repositories, calls on them, and each call's outcome in a form that can be compared."""

import contextlib
import math
import os
import random
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import (
    InferenceServerException,
    serialize_byte_tensor,
    shared_memory,
    triton_to_np_dtype,
)

from tests import graphs
from tests.open_inference.support import ONNX_TYPES, status_of

DATATYPES = [name for name in ONNX_TYPES if name != "BF16"]  # Triton's ONNX Runtime backend has no BF16
NUMBERS = [name for name in DATATYPES if name not in ("BOOL", "BYTES")]
REGION_SIZE = 1 << 16


class Model(NamedTuple):
    """It takes x and gives y, which has the same type and as many elements."""

    name: str
    datatype: str
    max_batch_size: int
    dims: list
    output_dims: list
    versions: tuple = ("",)


class Call(NamedTuple):
    model: str
    version: str
    name: str
    datatype: str
    array: np.ndarray
    output: str | None
    classes: int
    shared_input: bool
    shared_output: bool


def save(folder, name, config, versions):
    """`versions` has an ONNX model for each number, or None for an ensemble."""
    for number, model in versions.items():
        (folder / name / str(number)).mkdir(parents=True)
        if model:
            onnx.save(model, folder / name / str(number) / "model.onnx")
    (folder / name / "config.pbtxt").write_text(text_format.MessageToString(model_config_pb2.ModelConfig(**config)))


def declared(name, datatype, dims, reshape=None):
    tensor = {"name": name, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": dims}
    return tensor if reshape is None else tensor | {"reshape": {"shape": reshape}}


def declared_like(tensor, batched):
    kind = tensor.type.tensor_type
    datatype = next(
        name for name, own in ONNX_TYPES.items() if own.upper() == onnx.TensorProto.DataType.Name(kind.elem_type)
    )
    return declared(tensor.name, datatype, [axis.dim_value or -1 for axis in kind.shape.dim][batched:] or [1])


def _regrouped(rng, dims):
    """The same elements under other extents, with the free ones where a reshape may have them."""
    result, run = [], 1
    for extent in [*dims, None]:
        if extent in (-1, None):
            result += rng.choice([[run], [1, run], [run, 1]]) if run > 1 else rng.choice([[], [1]])
            result, run = result + [-1] * (extent == -1), 1
        else:
            run *= extent
    return result


def _single(rng, folder, name):
    datatype, rows = rng.choice(DATATYPES + ["FP32"] * 4), rng.choice([0, 4])
    inner = [rng.choice([1, 2, 3, -1]) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
    shape = ", ".join(["B"] * bool(rows) + [f"D{axis}" if n < 0 else str(n) for axis, n in enumerate(inner)])
    kind = ONNX_TYPES[datatype] + (f"[{shape}]" if shape else "")
    config = {"backend": "onnxruntime", "max_batch_size": rows}
    if rows and rng.random() < 0.5:
        config["dynamic_batching"] = {}

    outer = [inner or [1]] * 2
    if rng.random() < 0.85 or (inner[:1] == [-1] and not rows):  # or else they are left to the model
        for side, (role, tensor) in enumerate([("input", "x"), ("output", "y")]):
            if inner and rng.random() < 0.4:
                outer[side] = _regrouped(rng, inner) or [1]
            reshaped = outer[side] != inner and (inner or rows)
            config[role] = [declared(tensor, datatype, outer[side], inner if reshaped else None)]
        if rng.random() < 0.5:
            config["output"][0]["label_filename"] = "labels.txt"

    versions = {1: graphs.model(f"({kind} x) => ({kind} y)", "y = Identity(x)")}
    if datatype == "FP32":
        signature = f"({kind} x) => ({kind} y)"
        versions = {k: graphs.model(signature, "y = Add(x, k)", f"float k = {{{k}.0}}") for k in (1, 2, 10)}
        policies = [{"all": {}}, {"latest": {"num_versions": 2}}, {"specific": {"versions": [1, 2]}}, None]
        config["version_policy"] = rng.choice(policies)
    save(folder, name, config, versions)
    (folder / name / "labels.txt").write_text("ant\nbee: a fly\n\ncafé\n")
    return Model(name, datatype, rows, *outer, ("", "", "", *map(str, versions), "7"))


def _ensemble(rng, folder, name, models):
    """A chain of models that take what they give, and one more that may not. Any of them may be an ensemble."""
    last = rng.choice(models)
    fitting = [
        model
        for model in models
        if (model.datatype, model.max_batch_size) == (last.datatype, last.max_batch_size)
        and model.dims == model.output_dims == last.dims
    ]
    chain = [*(rng.choices(fitting, k=rng.randrange(3)) if fitting else []), last]
    names = ["x", *(f"t{n}" for n in range(1, len(chain))), "y"]
    steps = [
        {"model_name": model.name, "model_version": -1, "input_map": {"x": names[n]}, "output_map": {"y": names[n + 1]}}
        for n, model in enumerate(chain)
    ]
    config = {
        "platform": "ensemble",
        "max_batch_size": last.max_batch_size,
        "input": [declared("x", last.datatype, last.dims)],
        "output": [declared("y", last.datatype, last.output_dims)],
        "ensemble_scheduling": {"step": rng.sample(steps, len(steps))},
    }
    save(folder, name, config, {1: None})
    return last._replace(name=name, versions=("", "1"))


def make_repository(folder, seed, count):
    rng = random.Random(seed)
    models = [_single(rng, folder, f"m{n}") for n in range(count)]
    for n in range(count // 2):
        models.append(_ensemble(rng, folder, f"e{n}", models))
    return models


def _values(rng, datatype, shape):
    """All different, so that their ranking is settled."""
    values = rng.sample(range(max(120, math.prod(shape))), math.prod(shape))
    if datatype == "BYTES":
        return np.array([f"é{n}".encode() * (n % 3) for n in values], object).reshape(shape)
    array = np.array(values).reshape(shape) % 2 if datatype == "BOOL" else np.array(values).reshape(shape)
    return np.asarray(array / 8 - 3 if datatype.startswith("FP") else array).astype(triton_to_np_dtype(datatype))


def make_call(rng, model):
    """Three in four are sound, and the others have one mistake."""
    shape = [rng.randint(1, 4)] * bool(model.max_batch_size)
    shape += [rng.choice([0, 1, 2, 3, 3]) if extent < 0 else extent for extent in model.dims]
    name, datatype, output = "x", model.datatype, rng.choice(["y", "y", None])
    match rng.randrange(28):
        case 0:
            shape.append(1)
        case 1:
            shape[-1] += 1
        case 2:
            shape[0] = 5
        case 3 if len(shape) > 1:
            shape.pop(0)
        case 4:
            datatype = rng.choice(DATATYPES)
        case 5:
            name = "z"
        case 6:
            output = "z"
    rankable = output and datatype in NUMBERS and datatype != "FP16" and 0 < math.prod(shape) <= 120
    classes = rng.choice([0, 0, 1, 3, 200]) if rankable else 0
    shared = (rng.random() < 0.3 and math.prod(shape) > 0, rng.random() < 0.3 and bool(output) and not classes)
    return Call(
        model.name, rng.choice(model.versions), name, datatype, _values(rng, datatype, shape), output, classes, *shared
    )


@contextlib.contextmanager
def region(client, label):
    name = f"nnservice-test-{os.getpid()}-{label}"
    handle = shared_memory.create_shared_memory_region(name, f"/{name}", 2 * REGION_SIZE)
    try:
        client.register_system_shared_memory(name, f"/{name}", 2 * REGION_SIZE)
        yield name, handle
        client.unregister_system_shared_memory(name)
    finally:
        shared_memory.destroy_shared_memory_region(handle)


def outcome(module, client, memory, call, binary=True):
    """The status of a refusal, or else the version and each output's name, type, shape and values."""
    (name, handle), http = memory, module.__name__.endswith("http")
    x, form = module.InferInput(call.name, call.array.shape, call.datatype), {"binary_data": binary} if http else {}
    if call.shared_input:
        raw = serialize_byte_tensor(call.array).item() if call.datatype == "BYTES" else call.array.tobytes()
        shared_memory.set_shared_memory_region(handle, [np.frombuffer(raw, np.uint8)])
        x.set_shared_memory(name, len(raw))
    else:
        x.set_data_from_numpy(call.array, **form)
    outputs = [module.InferRequestedOutput(call.output, class_count=call.classes, **form)] if call.output else None
    if call.shared_output:
        outputs[0].set_shared_memory(name, REGION_SIZE, REGION_SIZE)
        shared_memory.set_shared_memory_region(handle, [np.zeros(REGION_SIZE, np.uint8)], REGION_SIZE)
    try:
        result = client.infer(call.model, [x], call.version, outputs)
    except InferenceServerException as error:
        return status_of(error)
    answer = result.get_response() if http else result.get_response(as_json=True)
    (y,) = answer["outputs"]
    shape = [int(extent) for extent in y.get("shape", [])]
    if call.shared_output:
        values = (
            shared_memory.get_contents_as_numpy(handle, np.uint8, [REGION_SIZE], REGION_SIZE).tobytes().rstrip(b"\0")
        )
    else:
        values = result.as_numpy("y").ravel().tolist()
    return answer["model_name"], answer["model_version"], y["name"], y["datatype"], shape, values
