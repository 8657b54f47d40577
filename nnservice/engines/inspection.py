"""The report on a model that `nnservice inspect` and `nnservice bench --profile` print."""

import json
from typing import Any

from nnservice.engines.catalogue import ENGINES, Format
from nnservice.engines.interface import Options, Session
from nnservice.engines.loading import open_model, supported_operations
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.trial import load_samples
from nnservice.errors import InvalidArgument
from nnservice.memory.sealed import SAMPLES, Files
from nnservice.model.signature import TensorSpec
from nnservice.v1.service_pb2 import InspectOptions, ModelMetadata

_MAX_PROFILED_RUNS = 100


def inspect(files: Files, options: Options, asked: InspectOptions) -> bytes:
    """As JSON."""
    if asked.profiled_runs:
        return json.dumps({"traceEvents": _profile(files, options, asked.profiled_runs)}).encode()
    kind, answers = Format.of(files), supported_operations(files, options)
    refused = [
        {"index": index, "operation": answer.operation, "reason": answer.reason}
        for index, answer in enumerate(answers)
        if not answer.supported
    ]
    session = None if refused else open_model(files, options)
    # Only an ONNX file tells its inputs and outputs without an engine's help.
    described = session or (OnnxModel.read(files, options.max_tensor_bytes) if kind is Format.ONNX else None)
    report: dict[str, Any] = {
        "format": kind.value,
        "engine": session.engine if session else None,
        "reason": session and (session.reason or ("as asked" if options.engine else "the default for this format")),
        "warnings": session.warnings if session else (),
        "inputs": list(map(_tensor, described.inputs if described else ())),
        "outputs": list(map(_tensor, described.outputs if described else ())),
        "metadata": _metadata(described.metadata if described else Session.metadata),
        "operations": [answer.operation for answer in answers],
        "unsupported": refused,
    }
    if kind is Format.TFLITE:
        report["signatures"], report["signature"] = ENGINES["litert"].load().signatures(files, options)
    if session and asked.optimized:
        report["optimized"] = [node._asdict() for node in session.optimized()]
    return json.dumps(report).encode()


def _profile(files: Files, options: Options, runs: int) -> list[dict[str, Any]]:
    if runs > _MAX_PROFILED_RUNS or SAMPLES not in files:
        raise InvalidArgument(f"a profile needs samples to run on, and takes at most {_MAX_PROFILED_RUNS} runs")
    session = open_model(files, options)
    return session.profile(load_samples(files, session.inputs, options.max_tensor_bytes) or (), runs)


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    described = {"name": spec.name, "type": str(spec.type), "shape": spec.shape, "summary": str(spec)}
    quantization = {"scale": spec.scale, "zero_point": spec.zero_point} if spec.scale else {}
    return described | quantization | ({"aliases": spec.aliases} if spec.aliases else {})


def _metadata(metadata: ModelMetadata) -> dict[str, Any]:
    """The fields that are set."""
    found = {field.name: value for field, value in metadata.ListFields()}
    if metadata.properties:
        found["properties"] = dict(sorted(metadata.properties.items()))
    if metadata.labels:
        found["labels"] = {name: list(each.names or each.numbers) for name, each in sorted(metadata.labels.items())}
    return found
