"""The `openvino` engine, for its own IR, ONNX and .tflite files."""

import copy
import functools
import math
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from nnservice.engines.compiled import Compiled, pack
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot
from nnservice.engines.limits import BAD_INPUTS, check_size, translate
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.onnx.saturation import saturates
from nnservice.engines.trace import trace_event
from nnservice.errors import Cancelled, Error, InvalidArgument, InvalidModel, Unsupported
from nnservice.memory.sealed import MAIN, WEIGHTS, Files, SealedFile
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing OpenVINO calls home if this loads

import openvino as ov  # noqa: E402

_T = ElementType
_TYPES = {
    "f32": _T.FLOAT32, "f16": _T.FLOAT16, "bf16": _T.BFLOAT16, "boolean": _T.BOOL, "string": _T.STRING,
    "i8": _T.INT8, "i16": _T.INT16, "i32": _T.INT32, "i64": _T.INT64,
    "u8": _T.UINT8, "u16": _T.UINT16, "u32": _T.UINT32, "u64": _T.UINT64,
    "f8e4m3": _T.FLOAT8_E4M3FN, "f8e5m2": _T.FLOAT8_E5M2,
}  # fmt: skip
_TYPE_NAMES = {element: name for name, element in _TYPES.items()}
_NARROWED = (_T.INT64, _T.UINT32, _T.UINT64)  # computed as int32, without a word
_SOURCE_LINE = re.compile(r"(?:Exception from|failed at) src/\S+:\d+:?")
_MAX_STREAMS = 4
_LIGHT_BYTES = 1 << 20  # of all tensors together
_BLOB = "blob"
_infer = ov._pyopenvino.InferRequest.infer  # the Python class over it spends 10 µs on inputs that we do not pass


@functools.cache
def _core() -> Any:
    return ov.Core()


def _explain(error: Exception, default: type[Error], context: str) -> Error:
    return translate(error, default, context, _SOURCE_LINE.sub("", str(error)))


def _device(options: Options) -> str:
    return options.device.upper() or "CPU"


def check(options: Options) -> None:
    device = _device(options)
    if device != "CPU":  # listing the devices loads every plug-in
        found = _core().available_devices
        if device not in found and f"{device}.0" not in found:
            raise Unsupported(f"the openvino engine has no device {options.device!r}; it has: {', '.join(found)}")
    if options.precision == "bf16" and "BF16" not in _core().get_property(device, "OPTIMIZATION_CAPABILITIES"):
        raise Unsupported(f"precision 'bf16' needs a device with bfloat16 instructions, and this {device} has none")


def _config(options: Options, serial: bool) -> dict[str, Any]:
    """Left alone, OpenVINO computes in bfloat16 or float16 where it can, and quantises activations."""
    precision = options.precision or "f32"
    if _device(options) != "CPU":
        return {"INFERENCE_PRECISION_HINT": precision}
    # A stream runs one execution at a time, and all share the weights. Having several adds 14 µs to each execution.
    streams = 1 if serial else max(1, min(_MAX_STREAMS, len(os.sched_getaffinity(0)) // options.threads))
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": streams * options.threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # the cores are shared
    }


class _Traits(NamedTuple):
    in_place: bool  # each output is a node's result, and appears once
    serial: bool  # executions take turns on one stream


class OpenVinoSession(Session):
    engine = "openvino"

    def __init__(
        self,
        compiled: Any,
        options: Options,
        inputs: tuple[TensorSpec, ...],
        outputs: tuple[TensorSpec, ...],
        traits: _Traits,
        backing: object = None,
    ) -> None:
        self.compiled, self.inputs, self.outputs, self.traits = compiled, inputs, outputs, traits
        self._options, self._backing = options, backing  # the compiled model points into the backing
        self.precision = options.precision
        self.blob: SealedFile | None = None

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return _OpenVinoRun(self, [array for array in inputs if array is not None], outputs)

    def with_threads(self, threads: int) -> Session | None:
        return self._again(replace(self._options, threads=threads)) if _device(self._options) == "CPU" else None

    def export(self) -> Files | None:
        return pack(self, {_BLOB: self._exported()}, traits=self.traits)

    def optimized(self) -> list[Node]:
        def name(port: Any) -> str:
            node = port.get_node()
            return str(node.get_friendly_name()) + (f":{port.get_index()}" if node.get_output_size() > 1 else "")

        return [
            Node(kind, tuple(map(name, node.input_values())), tuple(map(name, node.outputs())))
            for node in self.compiled.get_runtime_model().get_ordered_ops()
            if (kind := node.get_rt_info()["layerType"].astype(str)) not in ("Input", "Output", "Const")
        ]

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        """OpenVINO gives each operation's mean duration and no start, so this is one mean execution."""
        session = self._again(self._options, PERF_COUNT=True)
        run = _OpenVinoRun(session, [array for array in inputs if array is not None], ())
        for _ in range(runs):
            run()
        events, clock = [], 0.0
        for step in run.request.profiling_info:
            if step.status == step.Status.EXECUTED:
                events.append(trace_event(step.node_name, step.node_type, clock, step.real_time.total_seconds() * 1e6))
                clock += events[-1]["dur"]
        return events

    def _exported(self) -> SealedFile:
        """Made once and kept: a model that was imported does not export properly."""
        if self.blob is None:
            self.blob = SealedFile.of([self.compiled.export_model().getbuffer()])
            weakref.finalize(self.blob, os.close, self.blob.fd)
        return self.blob

    def _again(self, options: Options, **config: Any) -> "OpenVinoSession":
        view = _writable_view(self._exported())
        twin = copy.copy(self)
        twin._options, twin._backing = options, view
        twin.compiled = _import(view, options, _config(options, self.traits.serial) | config)
        return twin


class _OpenVinoRun(Run):
    def __init__(self, session: OpenVinoSession, inputs: Sequence[Array], slots: Sequence[Slot]) -> None:
        self._session, self._inputs, self._slots = session, inputs, slots
        self.request: Any = None
        self._cancelled = False
        self._narrowed = [(s, x) for s, x in zip(session.inputs, inputs, strict=True) if s.type in _NARROWED and x.size]
        self._staged: list[tuple[Array, Array]] = []
        self._strings = [index for index, spec in enumerate(session.inputs) if spec.type is _T.STRING]
        self._share = all(spec.type is not _T.STRING for spec in session.outputs)  # or it warns that it cannot
        self._states: list[Any] = []
        self._placed: list[Array] = []

    def __call__(self) -> Sequence[Array]:
        for spec, array in self._narrowed:
            if array.max() >= 1 << 31 or array.min() < -(1 << 31):
                raise InvalidArgument(f"input {spec.name!r} has values beyond int32, in which OpenVINO computes")
        try:
            if self.request is None:
                self._bind()
            for stage, array in self._staged:
                stage[...] = array
            for index in self._strings:
                self.request.set_input_tensor(index, ov.Tensor(self._inputs[index].astype(str)))
            for state in self._states:
                state.reset()
            if self._cancelled:
                raise InterruptedError
            _infer(self.request, {}, self._share, False)
            if self._placed:
                return self._placed
            return [_array(self.request.get_output_tensor(i), spec) for i, spec in enumerate(self._session.outputs)]
        except Exception as error:
            if self._cancelled:
                raise Cancelled("the execution was cancelled") from None
            raise _explain(error, InvalidArgument, BAD_INPUTS) from None

    def cancel(self) -> None:
        self._cancelled = True
        if self.request is not None:
            self.request.cancel()

    def _bind(self) -> None:
        session = self._session
        request = session.compiled.create_infer_request()
        self._staged = []
        for index, (spec, array) in enumerate(zip(session.inputs, self._inputs, strict=True)):
            if spec.type is not _T.STRING:
                if not array.flags.writeable:  # OpenVINO shares only memory that it may write
                    self._staged.append((np.empty_like(array), array))
                request.set_input_tensor(index, _tensor(array if array.flags.writeable else self._staged[-1][0], spec))
        shapes = [
            spec.fixed_shape for spec in session.outputs if spec.type is not _T.STRING and session.traits.in_place
        ]
        places = [slot(shape) for slot, shape in zip(self._slots, shapes, strict=False) if shape is not None]
        placed = [place for place in places if place is not None and place.size]
        if len(placed) == len(session.outputs):
            for index, (spec, place) in enumerate(zip(session.outputs, placed, strict=True)):
                request.set_output_tensor(index, _tensor(place, spec))
            self._placed = placed
        self._states, self.request = request.query_state(), request


def _tensor(array: Array, spec: TensorSpec) -> Any:
    element, shape = getattr(ov.Type, _TYPE_NAMES[spec.type]), ov.Shape(array.shape)
    return ov.Tensor(array.reshape(-1).view(np.uint8), shape, element) if array.size else ov.Tensor(element, shape)


def _array(tensor: Any, spec: TensorSpec) -> Array:
    array: Array = tensor.str_data.astype(object) if spec.type is _T.STRING else tensor.data.view(spec.type.dtype)
    return array


def _writable_view(file: SealedFile) -> Array:
    """A private mapping: OpenVINO wants memory that it could write, and shares the pages since it does not."""
    return np.memmap(file.path, np.uint8, "c")


def _import(blob: Array, options: Options, config: dict[str, Any]) -> Any:
    try:
        tensor = ov.Tensor(blob, shared_memory=True)
        return _core().import_model(tensor, _device(options), config)
    except Exception as error:
        raise _explain(error, InvalidModel, "OpenVINO refuses the compiled model") from None


def _describe(role: str, ports: Sequence[Any], names: Sequence[str]) -> tuple[TensorSpec, ...]:
    specs = []
    for port, name in zip(ports, names, strict=True):
        kind, shape = port.get_element_type().get_type_name(), port.get_partial_shape()
        if kind not in _TYPES:
            raise Unsupported(f"{role} {name!r} is {kind}, which the openvino engine does not take or compute exactly")
        extents = tuple(d.get_length() if d.is_static else "" for d in shape) if shape.rank.is_static else None
        specs.append(TensorSpec(name, _TYPES[kind], extents))
    return tuple(specs)


def _compile(
    model: Any, options: Options, input_names: Sequence[str], output_names: Sequence[str], backing: object = None
) -> OpenVinoSession:
    inputs, outputs = _describe("input", model.inputs, input_names), _describe("output", model.outputs, output_names)
    total, quantized = _LIGHT_BYTES if model.is_dynamic() else 0, False
    for node in model.get_ops():
        for port in node.outputs():
            element = port.get_element_type()
            quantized |= node.get_type_name() == "FakeQuantize" or (
                element.bitwidth <= 8 and element != ov.Type.boolean
            )
            if (shape := port.get_partial_shape()).is_static:
                dims = list(shape.to_shape())
                size = math.prod(dims) * element.bitwidth // 8
                check_size(node.get_friendly_name(), dims, size, options.max_tensor_bytes)
                total += size
    sources = [result.input_value(0) for result in model.get_results()]
    computed = {
        (port.get_node().get_name(), port.get_index())
        for port in sources
        if port.get_node().get_type_name() not in ("Parameter", "Constant")
    }
    # Streams that share dequantised weights can corrupt them: a quantised MobileNet came out wrong on most loads.
    traits = _Traits(len(computed) == len(sources), serial=quantized or total < _LIGHT_BYTES)
    config = _config(options, traits.serial)
    if _device(options) == "CPU" and saturates():
        config["LP_TRANSFORMS_MODE"] = "NO"  # quantised operations are then computed in float32
    try:
        compiled = _core().compile_model(model, _device(options), config)
    except Exception as error:
        raise _explain(error, Unsupported, "OpenVINO cannot compile the model") from None
    return OpenVinoSession(compiled, options, inputs, outputs, traits, backing)


def _names(ports: Sequence[Any], role: str) -> list[str]:
    """A tensor's name, or its layer's if it has none."""
    names = [port.get_any_name() if port.get_names() else port.get_node().get_friendly_name() for port in ports]
    return names if len(set(names)) == len(names) else [f"{role}{index}" for index in range(len(names))]


def _read_ir(files: Files) -> tuple[Any, Array | None]:
    text = bytes(files[MAIN].view())
    weights = _writable_view(files[WEIGHTS]) if WEIGHTS in files and files[WEIGHTS].size else None
    try:
        tensor = ov.Tensor(ov.Type.u8, [0]) if weights is None else ov.Tensor(weights, shared_memory=True)
        return _core().read_model(text, tensor), weights
    except Exception as error:
        context = "OpenVINO refuses the model" + (", whose .bin file was not sent" if weights is None else "")
        raise _explain(error, InvalidModel, context) from None


def operations(files: Files, options: Options) -> list[str]:
    model, _weights = _read_ir(files)
    kinds = [node.get_type_name() for node in model.get_ordered_ops()]
    return [kind for kind in kinds if kind not in ("Parameter", "Constant", "Result")]


def open_native(files: Files, options: Options) -> Session:
    model, weights = _read_ir(files)
    return _compile(model, options, _names(model.inputs, "input"), _names(model.outputs, "output"), weights)


def open_tflite(files: Files, options: Options, checked: Session) -> Session:
    """`checked` is the file on LiteRT, which has verified it and found that it names no other."""
    try:
        with tempfile.TemporaryDirectory(prefix="nnservice-") as folder:
            link = f"{folder}/model.tflite"  # OpenVINO reads the format only from a path with this ending
            os.symlink(files[MAIN].path, link)
            model = _core().read_model(link)
        for ports, specs in ((model.inputs, checked.inputs), (model.outputs, checked.outputs)):
            if len(ports) != len(specs) or not all(map(_is_port_of, ports, specs)):
                raise ValueError("it reads other inputs or outputs than LiteRT does")
    except Exception as error:
        raise _explain(error, Unsupported, "OpenVINO cannot read the .tflite file") from None
    session = _compile(model, options, [spec.name for spec in checked.inputs], [spec.name for spec in checked.outputs])
    session.inputs, session.outputs = checked.inputs, checked.outputs  # with their scales
    return session


def _is_port_of(port: Any, spec: TensorSpec) -> bool:
    shape = ov.PartialShape([extent if isinstance(extent, int) else -1 for extent in spec.shape or ()])
    return (
        spec.name in port.get_names()
        and _TYPES.get(port.get_element_type().get_type_name()) is spec.type
        and shape.compatible(port.get_partial_shape())
        and (port.get_partial_shape().is_static or shape.is_dynamic)
    )


def open_onnx(source: OnnxModel, options: Options) -> Session:
    """An initialiser that is also an input becomes a constant."""
    inputs, outputs = [spec for spec in source.inputs if not spec.optional], source.outputs
    try:
        model = _core().read_model(_self_contained(source).SerializeToString())
        if (len(model.inputs), len(model.outputs)) != (len(inputs), len(outputs)):
            raise ValueError("it reads other inputs or outputs than the graph has")
    except Exception as error:
        raise _explain(error, Unsupported, "OpenVINO cannot read the ONNX model") from None
    session = _compile(model, options, [spec.name for spec in inputs], [spec.name for spec in outputs])
    session.inputs = tuple(inputs)  # with their symbolic names
    return session


def _self_contained(source: OnnxModel) -> onnx.ModelProto:
    """OpenVINO would look for external data on disk."""
    if not source.data:
        return source.proto
    if source.weight_bytes >= onnx.checker.MAXIMUM_PROTOBUF:
        raise Unsupported("the openvino engine reads ONNX models of up to 2 GB: convert this one to OpenVINO's IR")
    proto = copy.deepcopy(source.proto)
    for tensor in proto.graph.initializer:
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = bytes(source.external_bytes(tensor))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return proto


def open_compiled(compiled: Compiled, options: Options) -> Session:
    blob = _writable_view(compiled.files[_BLOB])
    traits = _Traits(*compiled.details["traits"])
    model = _import(blob, options, _config(options, traits.serial))
    session = OpenVinoSession(model, options, compiled.inputs, compiled.outputs, traits, blob)
    session.blob = compiled.files[_BLOB]
    return session
