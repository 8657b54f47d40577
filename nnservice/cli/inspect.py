"""Show a model's inputs, outputs and operations, and the engine that would run it.

A worker of the daemon reads the model. Exits 1 if an operation is unsupported.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from nnservice.cli import printable
from nnservice.cli.connection import add_target, connect

_LABELS_SHOWN, _LONGEST = 5, 200  # --json has all of the metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX, .ort, NNAPI, .tflite or OpenVINO IR file")
    parser.add_argument("--optimized", action="store_true", help="also list the graph that really runs")
    parser.add_argument("--engine", default="", help="an engine's name, or auto; by default, the format's own")
    parser.add_argument("--signature", default="", help="of a .tflite model; by default serving_default")
    parser.add_argument("--json", action="store_true")
    add_target(parser)


def main(args: argparse.Namespace) -> int:
    with connect(args) as client:
        report = client.inspect(args.model, optimized=args.optimized, engine=args.engine, signature=args.signature)
    print(json.dumps(report) if args.json else "\n".join(map(printable, _lines(report))))
    return 1 if report["unsupported"] else 0


def _tally(kinds: Iterable[str]) -> str:
    counts = Counter(kinds)
    return f"{counts.total()} ({', '.join(f'{count} {kind}' for kind, count in counts.most_common())})"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"format: {report['format']}"
    yield f"engine: {report['engine']} ({report['reason']})" if report["engine"] else "engine: none can run it"
    yield from (f"warning: {warning}" for warning in report["warnings"])
    if report.get("signatures"):
        marked = (f"{name} (shown)" if name == report["signature"] else name for name in report["signatures"])
        yield f"signatures: {', '.join(marked)}"
    for side in "inputs", "outputs":
        yield f"{side}:"
        for tensor in report[side]:
            steps = f", scale {tensor['scale']:.7g}, zero point {tensor['zero_point']}" if "scale" in tensor else ""
            aliases = f", also called {', '.join(tensor['aliases'])}" if "aliases" in tensor else ""
            yield f"  {tensor['name']}: {tensor['summary']}{steps}{aliases}"
    if report["metadata"]:
        yield "metadata:"
        yield from _metadata(**report["metadata"])
    yield f"operations: {_tally(report['operations'])}"
    yield "unsupported:" if report["unsupported"] else "unsupported: none"
    for refusal in report["unsupported"]:
        yield f"  operation {refusal['index']} ({refusal['operation']}): {refusal['reason']}"
    if "optimized" in report:
        yield f"optimized: {_tally(node['kind'] for node in report['optimized'])}"
        for node in report["optimized"]:
            yield f"  {', '.join(node['outputs'])} = {node['kind']}({', '.join(node['inputs'])})"


def _metadata(
    properties: dict[str, str] | None = None, labels: dict[str, list[Any]] | None = None, **fields: Any
) -> Iterator[str]:
    for name, value in [*fields.items(), *(properties or {}).items()]:
        yield f"  {name}: {value if len(str(value)) <= _LONGEST else str(value)[:_LONGEST] + '...'}"
    for output, classes in (labels or {}).items():
        more = ", ..." if len(classes) > _LABELS_SHOWN else ""
        yield f"  labels of {output}: {len(classes)} ({', '.join(map(str, classes[:_LABELS_SHOWN]))}{more})"
