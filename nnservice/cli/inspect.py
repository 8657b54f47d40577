"""Show a model's inputs, outputs and operations, and the engine that would run it. It needs no daemon.

Exits 1 if an operation is unsupported.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from nnservice import engines
from nnservice.cli import printable
from nnservice.client.source import load
from nnservice.engines.catalogue import Format
from nnservice.engines.onnx.model import OnnxModel
from nnservice.memory.sealed import Files
from nnservice.model.signature import TensorSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX, NNAPI, .tflite or OpenVINO IR file")
    parser.add_argument("--optimized", action="store_true", help="also list the graph that really runs")
    parser.add_argument("--engine", default="", help="an engine's name, or auto; by default, the format's own")
    parser.add_argument("--json", action="store_true")


def main(args: argparse.Namespace) -> int:
    options = engines.Options(engine=args.engine)
    report = load(args.model, lambda files: _report(files, options, args.optimized))
    print(json.dumps(report) if args.json else "\n".join(map(printable, _lines(report))))
    return 1 if report["unsupported"] else 0


def _report(files: Files, options: engines.Options, optimized: bool) -> dict[str, Any]:
    kind, answers = Format.of(files), engines.supported_operations(files, options)
    refused = [
        {"index": index, "operation": answer.operation, "reason": answer.reason}
        for index, answer in enumerate(answers)
        if not answer.supported
    ]
    session = None if refused else engines.open_model(files, options)
    # Only an ONNX file tells its signature without an engine's help.
    signature = session or (OnnxModel.read(files, options.max_tensor_bytes) if kind is Format.ONNX else None)
    report = {
        "format": kind.value,
        "engine": session.engine if session else None,
        "reason": session and (session.reason or ("as asked" if options.engine else "the default for this format")),
        "inputs": list(map(_tensor, signature.inputs if signature else ())),
        "outputs": list(map(_tensor, signature.outputs if signature else ())),
        "operations": [answer.operation for answer in answers],
        "unsupported": refused,
    }
    return report | {"optimized": [node._asdict() for node in session.optimized()]} if session and optimized else report


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    described = {"name": spec.name, "type": str(spec.type), "shape": spec.shape, "summary": str(spec)}
    return described | {"scale": spec.scale, "zero_point": spec.zero_point} if spec.scale else described


def _tally(kinds: Iterable[str]) -> str:
    counts = Counter(kinds)
    return f"{counts.total()} ({', '.join(f'{count} {kind}' for kind, count in counts.most_common())})"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"format: {report['format']}"
    yield f"engine: {report['engine']} ({report['reason']})" if report["engine"] else "engine: none can run it"
    for side in "inputs", "outputs":
        yield f"{side}:"
        for tensor in report[side]:
            steps = f", scale {tensor['scale']:.7g}, zero point {tensor['zero_point']}" if "scale" in tensor else ""
            yield f"  {tensor['name']}: {tensor['summary']}{steps}"
    yield f"operations: {_tally(report['operations'])}"
    yield "unsupported:" if report["unsupported"] else "unsupported: none"
    for refusal in report["unsupported"]:
        yield f"  operation {refusal['index']} ({refusal['operation']}): {refusal['reason']}"
    if "optimized" in report:
        yield f"optimized: {_tally(node['kind'] for node in report['optimized'])}"
        for node in report["optimized"]:
            yield f"  {', '.join(node['outputs'])} = {node['kind']}({', '.join(node['inputs'])})"
