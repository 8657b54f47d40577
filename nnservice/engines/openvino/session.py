"""The `openvino` engine, for its own IR, ONNX and .tflite files."""

import copy
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnservice.engines.compiled import Compiled, pack
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.openvino import reading
from nnservice.engines.openvino.compiling import compile_source
from nnservice.engines.openvino.library import config, core, device, explain, ov, writable_view
from nnservice.engines.openvino.run import OpenVinoRun, Program, Traits
from nnservice.engines.trace import trace_event
from nnservice.errors import InvalidModel, Unsupported
from nnservice.memory.sealed import Files, SealedFile
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array

_BLOB = "blob"


class OpenVinoSession(Session):
    engine = "openvino"

    def __init__(self, program: Program, options: Options, blob: SealedFile | None = None) -> None:
        self.inputs, self.outputs, self.precision = tuple(program.inputs), tuple(program.outputs), options.precision
        self.variables, self.hidden_state = program.variables, program.traits.hidden_state
        self._program, self._options, self._blob = program, options, blob

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return OpenVinoRun(self._program, inputs, outputs)

    def with_threads(self, threads: int) -> Session | None:
        return self._again(replace(self._options, threads=threads)) if device(self._options) == "CPU" else None

    def trim(self) -> None:
        self._program.idle.clear()

    def export(self) -> Files | None:
        return pack(self, {_BLOB: self._exported()}, traits=self._program.traits)

    def optimized(self) -> list[Node]:
        def name(port: Any) -> str:
            node = port.get_node()
            return str(node.get_friendly_name()) + (f":{port.get_index()}" if node.get_output_size() > 1 else "")

        return [
            Node(kind, tuple(map(name, node.input_values())), tuple(map(name, node.outputs())))
            for node in self._program.compiled.get_runtime_model().get_ordered_ops()
            if (kind := node.get_rt_info()["layerType"].astype(str)) not in ("Input", "Output", "Const")
        ]

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        """OpenVINO gives each operation's mean duration and no start, so this is one mean execution."""
        session = self._again(self._options, PERF_COUNT=True)
        run = session.bind(inputs, ())
        for _ in range(runs):
            run()
        events, clock = [], 0.0
        for step in session._program.idle[0].handle.profiling_info:
            if step.status == step.Status.EXECUTED:
                events.append(trace_event(step.node_name, step.node_type, clock, step.real_time.total_seconds() * 1e6))
                clock += events[-1]["dur"]
        return events

    def _exported(self) -> SealedFile:
        """Made once and kept: a model that was imported does not export properly."""
        if self._blob is None:
            self._blob = SealedFile.of([self._program.compiled.export_model().getbuffer()])
            weakref.finalize(self._blob, os.close, self._blob.fd)
        return self._blob

    def _again(self, options: Options, **settings: Any) -> "OpenVinoSession":
        twin = copy.copy(self)
        twin._program = _import(self._exported(), self.inputs, self.outputs, self._program.traits, options, **settings)
        twin._options, twin._blob = options, self._blob
        return twin


def _import(
    blob: SealedFile,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    traits: Traits,
    options: Options,
    **settings: Any,
) -> Program:
    view = writable_view(blob)
    try:
        tensor = ov.Tensor(view, shared_memory=True)
        compiled = core().import_model(tensor, device(options), config(options, traits.serial) | settings)
    except Exception as error:
        raise explain(error, InvalidModel, "OpenVINO refuses the compiled model") from None
    return Program(compiled, inputs, outputs, traits, view)


def _open(source: reading.Source, options: Options) -> Session:
    compiled, traits = compile_source(source, options)
    return OpenVinoSession(Program(compiled, source.inputs, source.outputs, traits, source.backing), options)


def check(options: Options) -> None:
    name = device(options)
    if name != "CPU":  # listing the devices loads every plug-in
        found = core().available_devices
        if name not in found and f"{name}.0" not in found:
            raise Unsupported(f"the openvino engine has no device {options.device!r}; it has: {', '.join(found)}")
    if options.precision == "bf16" and "BF16" not in core().get_property(name, "OPTIMIZATION_CAPABILITIES"):
        raise Unsupported(f"precision 'bf16' needs a device with bfloat16 instructions, and this {name} has none")


def operations(files: Files, options: Options) -> list[str]:
    source = reading.parse_ir(files)
    kinds = [node.get_type_name() for node in source.model.get_ordered_ops()]
    return [kind for kind in kinds if kind not in ("Parameter", "Constant", "Result")]


def open_native(files: Files, options: Options) -> Session:
    return _open(reading.read_ir(files), options)


def open_tflite(content: bytes, options: Options, checked: Session) -> Session:
    """`checked` is the content on LiteRT."""
    session = _open(reading.read_tflite(content, checked.inputs, checked.outputs), options)
    session.metadata = checked.metadata
    if checked.variables or checked.hidden_state:
        session.variables, session.hidden_state = (), "OpenVINO does not keep a .tflite model's variables; litert does"
    return session


def open_onnx(source: OnnxModel, options: Options) -> Session:
    return _open(reading.read_onnx(source), options)


def open_compiled(compiled: Compiled, options: Options) -> Session:
    blob, traits = compiled.files[_BLOB], Traits(*compiled.details["traits"])
    return OpenVinoSession(_import(blob, compiled.inputs, compiled.outputs, traits, options), options, blob)
