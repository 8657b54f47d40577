"""From a graph and its weights to a session of ONNX Runtime."""

import weakref
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnxruntime.capi import _pybind_state as ort

from nnservice.engines.interface import Options
from nnservice.engines.onnx.model import resolve_external_data
from nnservice.engines.onnxruntime import arena
from nnservice.engines.onnxruntime.run import explain
from nnservice.errors import InvalidModel, Unsupported
from nnservice.memory.sealed import Files, SealedFile, close_files

_CPU = "CPUExecutionProvider"
_REFUSED = "ONNX Runtime refuses the model"
_FATAL_ONLY = 4  # every failure is raised, so logging it too is noise
GRAPH, WEIGHTS = "graph", "data0"

ort.set_default_logger_severity(_FATAL_ONLY)


@dataclass(frozen=True)
class Loadable:
    graph: bytes | str  # serialised, or a path
    data: dict[str, memoryview]
    optimized: Files | None = None  # the files behind the other two, once the graph has been optimised
    guarded: bool = False  # whether int8 weights large enough to saturate a kernel are to become uint8
    disabled: frozenset[str] | None = frozenset()  # the optimisers that must not run; None for all
    format: str = "ONNX"  # or "ORT"; never guessed, so that what was checked as one is not loaded as the other

    @classmethod
    def mapping(cls, files: Files) -> "Loadable":
        return cls(files[GRAPH].path, {WEIGHTS: files[WEIGHTS].view()} if WEIGHTS in files else {}, files)


def providers(device: str) -> list[tuple[str, dict[str, str]]]:
    """A device is a provider's name, such as `cuda` or `cuda:1`."""
    name, _, number = device.lower().partition(":")
    # Azure's provider is no device: it calls a web service.
    found = {p.removesuffix("ExecutionProvider").lower(): p for p in ort.get_available_providers() if "Azure" not in p}
    provider = found.get({"": "cpu", "gpu": "cuda"}.get(name, name))
    if provider is None or (provider == _CPU and number):
        raise Unsupported(f"the onnxruntime engine has no device {device!r}; this build has: {', '.join(found)}")
    return [(_CPU, {})] if provider == _CPU else [(provider, {"device_id": number} if number else {}), (_CPU, {})]


def on_cpu(options: Options) -> bool:
    return len(providers(options.device)) == 1


def settings_for(options: Options) -> Any:
    settings = ort.SessionOptions()
    arena.share(settings)
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = _FATAL_ONLY
    for key, value in (
        ("intra_op.spin_duration_us", "500"),  # awake for a request that follows at once, and no longer
        ("use_external_initializer_file_buffers_directly", "1"),
        ("qdq_matmulnbits_accuracy_level", "1"),  # or float activations are quantised to meet 8-bit weights
    ):
        settings.add_session_config_entry(f"session.{key}", value)
    return settings


def parse(source: Loadable, settings: Any) -> Any:
    """A session that knows its graph's inputs and outputs, but has no kernels yet."""
    settings.add_session_config_entry("session.load_model_format", source.format)
    try:
        return ort.InferenceSession(settings, source.graph, isinstance(source.graph, str), False)
    except Exception as error:
        raise explain(error, InvalidModel, _REFUSED) from None


def load(source: Loadable, options: Options, settings: Any) -> Any:
    chosen = dict(providers(options.device))
    if source.optimized or source.disabled is None:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if source.guarded:
        settings.add_session_config_entry("session.x64quantprecision", "1")
    if source.data:
        views = list(source.data.values())
        settings.add_external_initializers_from_files_in_memory(list(source.data), views, list(map(len, views)))
    session = parse(source, settings)
    try:
        session.initialize_session(list(chosen), list(chosen.values()), set(source.disabled or ()))
    except Exception as error:
        raise explain(error, InvalidModel, _REFUSED) from None
    if session.get_providers()[0] != next(iter(chosen)):
        raise Unsupported(f"ONNX Runtime could not start on device {options.device!r}")
    return session


def optimize(source: Loadable, options: Options) -> Loadable:
    """Have ONNX Runtime write its optimised graph and weights to memory that any number of sessions can map."""
    weights = SealedFile()
    files = {WEIGHTS: weights}
    try:
        with closing(SealedFile()) as graph:
            settings = settings_for(replace(options, threads=1))
            settings.optimized_model_filepath = graph.path
            for key, value in (
                ("save_model_format", "ONNX"),
                ("optimized_model_external_initializers_file_name", str(weights.fd)),  # beside it, in /proc/self/fd
                ("disable_prepacking", "1"),  # packed weights can be read back only from a file with a real name
            ):
                settings.add_session_config_entry(f"session.{key}", value)
            load(source, options, settings)
            proto = onnx.ModelProto.FromString(bytes(graph.view()))
        if not resolve_external_data(proto, {str(weights.fd): weights.seal()}):
            files.pop(WEIGHTS).close()
        files[GRAPH] = SealedFile.of([proto.SerializeToString()])
    except BaseException:
        close_files(files)
        raise
    result = Loadable.mapping(files)
    weakref.finalize(result, close_files, files)
    return result
