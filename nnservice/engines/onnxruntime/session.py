"""The `onnxruntime` engine. It calls the extension module directly: the Python classes over it cost 2 µs a run."""

import copy
import json
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.capi import _pybind_state as ort

from nnservice.engines.compiled import Compiled, pack
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot, nowhere
from nnservice.engines.limits import return_free_memory
from nnservice.engines.onnx.model import WORTH_MAPPING, OnnxModel, resolve_external_data
from nnservice.engines.onnx.saturation import needs_engine_guard, with_unsigned_weights
from nnservice.engines.onnxruntime.run import OrtRun, explain
from nnservice.engines.onnxruntime.workarounds import mended
from nnservice.engines.shapes import ShapeOracle
from nnservice.engines.trace import trace_event
from nnservice.errors import InvalidModel, Unsupported
from nnservice.memory.sealed import Files, SealedFile, close_files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # every failure is raised, so logging it too is noise
_GRAPH, _WEIGHTS = "graph", "data0"
# One turns 1 / x * y into y / x for integers too. The other drops an Expand from an extent of 1 to 0.
_UNSOUND = {"DivMulFusion", "ExpandElimination"}
# This one makes int8 models faster, but breaks a QuantizeLinear that names its type, as those of other optimisers do.
_TO_UNSIGNED, _STALE_TYPE = "QDQS8ToU8Transformer", "does not match y_zero_point type"

ort.set_default_logger_severity(_FATAL_ONLY)


@dataclass(frozen=True)
class _Loadable:
    graph: bytes | str  # serialised, or a path
    data: dict[str, memoryview]
    optimized: Files | None = None  # the files behind the other two, once the graph has been optimised
    guarded: bool = False  # whether int8 weights large enough to saturate a kernel are to become uint8

    @classmethod
    def mapping(cls, files: Files) -> "_Loadable":
        return cls(files[_GRAPH].path, {_WEIGHTS: files[_WEIGHTS].view()} if _WEIGHTS in files else {}, files)


def providers(device: str) -> list[tuple[str, dict[str, str]]]:
    """A device is a provider's name, such as `cuda` or `cuda:1`."""
    name, _, number = device.lower().partition(":")
    # Azure's provider is no device: it calls a web service.
    found = {p.removesuffix("ExecutionProvider").lower(): p for p in ort.get_available_providers() if "Azure" not in p}
    provider = found.get({"": "cpu", "gpu": "cuda"}.get(name, name))
    if provider is None or (provider == _CPU and number):
        raise Unsupported(f"the onnxruntime engine has no device {device!r}; this build has: {', '.join(found)}")
    return [(_CPU, {})] if provider == _CPU else [(provider, {"device_id": number} if number else {}), (_CPU, {})]


def check(options: Options) -> None:
    providers(options.device)


def _settings(options: Options) -> Any:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = _FATAL_ONLY
    for key, value in (
        ("load_model_format", "ONNX"),
        ("intra_op.spin_duration_us", "500"),  # awake for a request that follows at once, and no longer
        ("use_external_initializer_file_buffers_directly", "1"),
        ("qdq_matmulnbits_accuracy_level", "1"),  # or float activations are quantised to meet 8-bit weights
    ):
        settings.add_session_config_entry(f"session.{key}", value)
    return settings


def _load(source: _Loadable, options: Options, settings: Any) -> Any:
    chosen = dict(providers(options.device))
    if source.optimized:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif source.guarded:
        settings.add_session_config_entry("session.x64quantprecision", "1")
    if source.data:
        views = list(source.data.values())
        settings.add_external_initializers_from_files_in_memory(list(source.data), views, list(map(len, views)))

    def initialized(disabled: set[str]) -> Any:
        session = ort.InferenceSession(settings, source.graph, isinstance(source.graph, str), False)
        session.initialize_session(list(chosen), list(chosen.values()), disabled)
        return session

    try:
        try:
            session = initialized(_UNSOUND)
        except Exception as error:
            if _STALE_TYPE not in str(error):
                raise
            session = initialized(_UNSOUND | {_TO_UNSIGNED})
    except Exception as error:
        raise explain(error, InvalidModel, "ONNX Runtime refuses the model") from None
    if session.get_providers()[0] != next(iter(chosen)):
        raise Unsupported(f"ONNX Runtime could not start on device {options.device!r}")
    return session


def _optimize(source: _Loadable, options: Options) -> _Loadable:
    """Have ONNX Runtime write its optimised graph and weights to memory that any number of sessions can map."""
    weights = SealedFile()
    files = {_WEIGHTS: weights}
    try:
        with closing(SealedFile()) as graph:
            settings = _settings(replace(options, threads=1))
            settings.optimized_model_filepath = graph.path
            for key, value in (
                ("save_model_format", "ONNX"),
                ("optimized_model_external_initializers_file_name", str(weights.fd)),  # beside it, in /proc/self/fd
                ("disable_prepacking", "1"),  # packed weights can be read back only from a file with a real name
            ):
                settings.add_session_config_entry(f"session.{key}", value)
            _load(source, options, settings)
            proto = onnx.ModelProto.FromString(bytes(graph.view()))
        if not resolve_external_data(proto, {str(weights.fd): weights.seal()}):
            files.pop(_WEIGHTS).close()
        files[_GRAPH] = SealedFile.of([proto.SerializeToString()])
    except BaseException:
        close_files(files)
        raise
    result = _Loadable.mapping(files)
    weakref.finalize(result, close_files, files)
    return result


class OrtSession(Session):
    engine = "onnxruntime"

    def __init__(
        self,
        source: _Loadable,
        options: Options,
        inputs: tuple[TensorSpec, ...],
        outputs: tuple[TensorSpec, ...],
        in_place: bool,
    ) -> None:
        self._source, self._options, self._in_place = source, options, in_place
        self._session = _load(source, options, _settings(options))
        # Its shapes are better than the declared ones, but it cannot tell a scalar from an unknown rank.
        shapes = {found.name: found.shape for found in self._session.outputs_meta}
        self.inputs = inputs
        self.outputs = tuple(replace(spec, shape=_shape(shapes[spec.name], spec)) for spec in outputs)
        self._oracle = ShapeOracle(self.inputs, self.outputs, in_place)

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return OrtRun(self._session, self._source, self._oracle, inputs, outputs)

    def with_threads(self, threads: int) -> Session | None:
        if not _on_cpu(self._options):
            return None
        twin = copy.copy(self)
        twin._options = replace(self._options, threads=threads)
        twin._session = _load(self._source, twin._options, _settings(twin._options))
        return_free_memory()
        return twin

    def export(self) -> Files | None:
        if not _on_cpu(self._options):
            return None  # other providers compile graphs to code that cannot be saved as ONNX
        source = self._optimized_source()
        return pack(self, source.optimized or {}, in_place=self._in_place)

    def optimized(self) -> list[Node]:
        source = self._optimized_source()
        graph = onnx.ModelProto.FromString(Path(str(source.graph)).read_bytes()).graph
        return [Node(node.op_type, tuple(node.input), tuple(node.output)) for node in graph.node]

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory(prefix="nnservice-") as folder:
            settings = _settings(self._options)
            settings.enable_profiling, settings.profile_file_prefix = True, f"{folder}/profile"
            session = _load(self._source, self._options, settings)
            run = OrtRun(session, self._source, self._oracle, inputs, [nowhere] * len(self.outputs))
            for _ in range(1 + runs):
                run()
            events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
        warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        return [
            trace_event(e["name"].removesuffix("_kernel_time"), e["args"]["op_name"], e["ts"] - warm, e["dur"])
            for e in events
            if e["cat"] == "Node" and e["name"].endswith("_kernel_time") and e["ts"] >= warm
        ]

    def _optimized_source(self) -> _Loadable:
        return self._source if self._source.optimized else _optimize(self._source, self._options)


def _on_cpu(options: Options) -> bool:
    return len(providers(options.device)) == 1


def _shape(found: list[int | str | None], spec: TensorSpec) -> tuple[int | str, ...] | None:
    if not found:
        return None if spec.shape else spec.shape
    return tuple("" if extent is None or (isinstance(extent, int) and extent < 0) else extent for extent in found)


def open_onnx(model: OnnxModel, options: Options) -> Session:
    inputs, outputs = model.inputs, model.outputs
    model = with_unsigned_weights(mended(model))
    graph = model.file.path if model.file else model.proto.SerializeToString()
    source = _Loadable(graph, model.data, guarded=needs_engine_guard(model))
    # External data is mapped as it is. Other weights are moved to where sessions and the cache can share them.
    if model.has_own_weights and _on_cpu(options) and (model.data or model.weight_bytes >= WORTH_MAPPING):
        source = _optimize(source, options)
    return OrtSession(source, options, inputs, outputs, model.outputs_are_computed())


def open_compiled(compiled: Compiled, options: Options) -> Session:
    source = _Loadable.mapping({name: file for name, file in compiled.files.items() if name in (_GRAPH, _WEIGHTS)})
    return OrtSession(source, options, compiled.inputs, compiled.outputs, compiled.details["in_place"])
