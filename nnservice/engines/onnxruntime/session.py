"""The `onnxruntime` engine. It calls the extension module directly: the Python classes over it cost 2 µs a run."""

import copy
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from nnservice.engines.compiled import Compiled, pack
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot, nowhere
from nnservice.engines.limits import return_free_memory
from nnservice.engines.onnx.checks import skeleton
from nnservice.engines.onnx.editing import inlined
from nnservice.engines.onnx.model import WORTH_MAPPING, OnnxModel
from nnservice.engines.onnx.saturation import needs_engine_guard, with_unsigned_weights
from nnservice.engines.onnx.scope import depends_on_caller, element_named
from nnservice.engines.onnxruntime import arena, ort_format
from nnservice.engines.onnxruntime.loadable import (
    GRAPH,
    WEIGHTS,
    Loadable,
    load,
    on_cpu,
    optimize,
    parse,
    providers,
    settings_for,
)
from nnservice.engines.onnxruntime.run import OrtRun, addressable
from nnservice.engines.onnxruntime.workarounds import mended
from nnservice.engines.shapes import ShapeOracle
from nnservice.engines.trace import trace_event
from nnservice.errors import InvalidModel, Unsupported
from nnservice.memory.sealed import MAIN, Files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array

# This one makes int8 models faster, but breaks a QuantizeLinear that names its type, as those of other optimisers do.
_TO_UNSIGNED, _STALE_TYPE = "QDQS8ToU8Transformer", "does not match y_zero_point type"


class OrtSession(Session):
    engine = "onnxruntime"

    def __init__(
        self,
        source: Loadable,
        options: Options,
        inputs: tuple[TensorSpec, ...],
        outputs: tuple[TensorSpec, ...],
        in_place: bool,
        steered: bool,
    ) -> None:
        """`in_place`: whether outputs may be bound. `steered`: whether a request can be to blame for a failure."""
        self._source, self._options, self._in_place, self._steered = source, options, in_place, steered
        self._session = load(source, options, settings_for(options))
        # Its shapes are better than the declared ones, but it cannot tell a scalar from an unknown rank.
        shapes = {found.name: found.shape for found in self._session.outputs_meta}
        self.inputs = inputs
        self.outputs = tuple(replace(spec, shape=_shape(shapes[spec.name], spec)) for spec in outputs)
        self._oracle = ShapeOracle(self.inputs, self.outputs, in_place and all(map(addressable, (*inputs, *outputs))))

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return OrtRun(self._session, self._source, self._oracle, self._steered, inputs, outputs)

    def with_threads(self, threads: int) -> Session | None:
        if not on_cpu(self._options):
            return None
        twin = copy.copy(self)
        twin._options = replace(self._options, threads=threads)
        twin._session = load(self._source, twin._options, settings_for(twin._options))
        return_free_memory()
        return twin

    def trim(self) -> None:
        arena.shrink()

    def export(self) -> Files | None:
        if self._source.format == ort_format.FORMAT or not on_cpu(self._options):
            return None  # the one is compiled already, and other providers' code cannot be saved as ONNX
        source = self._optimized_source()
        return pack(self, source.optimized or {}, in_place=self._in_place, steered=self._steered)

    def optimized(self) -> list[Node]:
        if self._source.format == ort_format.FORMAT:
            return ort_format.nodes(Path(str(self._source.graph)).read_bytes())
        source = self._optimized_source()
        graph = onnx.ModelProto.FromString(Path(str(source.graph)).read_bytes()).graph
        return [Node(node.op_type, tuple(node.input), tuple(node.output)) for node in graph.node]

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory(prefix="nnservice-") as folder:
            settings = settings_for(self._options)
            settings.enable_profiling, settings.profile_file_prefix = True, f"{folder}/profile"
            session = load(self._source, self._options, settings)
            run = OrtRun(session, self._source, self._oracle, self._steered, inputs, [nowhere] * len(self.outputs))
            for _ in range(1 + runs):
                run()
            events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
        warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        return [
            trace_event(e["name"].removesuffix("_kernel_time"), e["args"]["op_name"], e["ts"] - warm, e["dur"])
            for e in events
            if e["cat"] == "Node" and e["name"].endswith("_kernel_time") and e["ts"] >= warm
        ]

    def _optimized_source(self) -> Loadable:
        return self._source if self._source.optimized else optimize(self._source, self._options)


def check(options: Options) -> None:
    providers(options.device)


def _shape(found: list[int | str | None], spec: TensorSpec) -> tuple[int | str, ...] | None:
    if not found:
        return None if spec.shape else spec.shape
    return tuple("" if extent is None or (isinstance(extent, int) and extent < 0) else extent for extent in found)


def open_onnx(model: OnnxModel, options: Options) -> Session:
    inputs, outputs = model.inputs, model.outputs
    model = _with_own_operators_typed(inlined(model))
    steered = depends_on_caller(model)
    model, disabled = mended(model)
    model = with_unsigned_weights(model)
    graph = model.file.path if model.file else model.proto.SerializeToString()

    def opened(disabled: frozenset[str] | None) -> Session:
        source = Loadable(graph, model.data, guarded=needs_engine_guard(model), disabled=disabled)
        # External data is mapped as it is. Other weights are moved to where sessions and the cache can share them.
        if model.has_own_weights and on_cpu(options) and (model.data or model.weight_bytes >= WORTH_MAPPING):
            source = optimize(source, options)
        return OrtSession(source, options, inputs, outputs, model.outputs_are_computed(), steered)

    try:
        try:
            return opened(disabled)
        except InvalidModel as refusal:
            if _STALE_TYPE not in str(refusal):
                raise
            return opened(disabled | {_TO_UNSIGNED})
    except (InvalidModel, Unsupported) as refusal:
        session = opened(None)
        session.warnings = (f"it runs without graph optimisation, which broke it ({refusal})",)
        return session


def _with_own_operators_typed(model: OnnxModel) -> OnnxModel:
    """ONNX's inference stops at ONNX Runtime's own operators, and the workarounds need the types behind them."""
    graph = model.proto.graph
    typed = {value.name for value in (*graph.value_info, *graph.output)}
    own = [name for node in graph.node if node.domain == "com.microsoft" for name in node.output]
    if not (unknown := [name for name in own if name and name not in typed]):
        return model
    bare, proto = skeleton(model.proto), onnx.ModelProto()
    bare.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, unknown))
    found = parse(Loadable(bare.SerializeToString(), {}), settings_for(Options()))
    proto.CopyFrom(model.proto)
    for value in found.outputs_meta[len(graph.output) :]:
        proto.graph.value_info.append(
            onnx.helper.make_tensor_value_info(value.name, element_named(value.type), value.shape or None)
        )
    return replace(model, proto=proto, file=None)


def open_native(files: Files, options: Options) -> Session:
    source = ort_format.loadable(files[MAIN])
    parsed = parse(source, settings_for(Options()))
    # The file does not say whether a node computes each output, so none is bound in place.
    session = OrtSession(source, options, *ort_format.signature(parsed), in_place=False, steered=True)
    session.metadata = ort_format.metadata(parsed)
    return session


def operations(files: Files, options: Options) -> list[str]:
    parse(ort_format.loadable(files[MAIN]), settings_for(Options()))  # which verifies the file
    return [node.kind for node in ort_format.nodes(bytes(files[MAIN].view()))]


def open_compiled(compiled: Compiled, options: Options) -> Session:
    source = Loadable.mapping({name: file for name, file in compiled.files.items() if name in (GRAPH, WEIGHTS)})
    in_place, steered = compiled.details["in_place"], compiled.details.get("steered", True)
    return OrtSession(source, options, compiled.inputs, compiled.outputs, in_place, steered)
