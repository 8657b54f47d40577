"""Time a model through a daemon: percentiles, throughput by concurrency, and where the time goes."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnservice.cli import bench_inputs, bench_measure, printable
from nnservice.cli.connection import add_target, connect
from nnservice.cli.run import read_inputs
from nnservice.client import Client
from nnservice.client.model import PreparedModel
from nnservice.errors import InvalidArgument, UnknownModel
from nnservice.numerics.elements import Array

_MAX_CLIENTS = 256
_TRIAL_OPTIONS = ("max_batch", "pad", "tolerance")
_OPTIONS = ("engine", "device", "precision", "threads", "signature", *_TRIAL_OPTIONS)
_PROFILED_RUNS = 5
_COSTLIEST = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model's file, or its name in the daemon's --models")
    parser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help="inputs; any not given are generated")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=bench_inputs.parse_shape,
        metavar="NAME=SIZE",
        help="a generated input's shape (x=1x3x224x224) or a named axis's size (batch=8, or a range such as "
        "sequence_length=4..32); open axes are 1 otherwise",
    )
    parser.add_argument("--engine", help="onnxruntime, openvino, litert, reference or auto")
    parser.add_argument("--device", help="one of the engine's devices")
    parser.add_argument("--precision", choices=["bf16"], help="also reports the error against float32")
    parser.add_argument("--threads", type=int, help="threads for each request (default: the worker chooses)")
    parser.add_argument("--max-batch", type=int, metavar="ROWS", help="join waiting requests, up to this many rows")
    parser.add_argument("--pad", type=_pad, metavar="auto|NAME=VALUE,...", help="join requests of mixed lengths too")
    parser.add_argument("--tolerance", type=float, help="let --engine auto take bfloat16; needs files of real inputs")
    parser.add_argument("--signature", help="of a .tflite model; `inspect` lists them")
    parser.add_argument(
        "--concurrency", type=_clients, default=[1, 2, 4], metavar="N,...", help="numbers of clients (default: 1,2,4)"
    )
    parser.add_argument("--seconds", type=_seconds, default=1.0, help="for each measurement (default: 1)")
    parser.add_argument(
        "--copy", action="store_true", help="time `run`, which copies tensors, instead of `bind`; a range implies it"
    )
    parser.add_argument(
        "--profile",
        nargs="?",
        const="trace.json",
        type=Path,
        metavar="FILE",
        help="write per-operation times as a trace that Perfetto opens (default: trace.json)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_target(parser)


def _pad(text: str) -> str | dict[str, float]:
    try:
        return (
            text if text == "auto" else {name: float(value) for name, value in (p.split("=") for p in text.split(","))}
        )
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, or a list like input_ids=0,attention_mask=0") from None


def _clients(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", text) or not all(1 <= int(n) <= _MAX_CLIENTS for n in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list like 1,2,8 of numbers from 1 to {_MAX_CLIENTS}")
    return list(map(int, text.split(",")))


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def main(args: argparse.Namespace) -> int:
    with connect(args) as client:
        model, requests = _prepare(client, args)
        inputs, copy = requests[len(requests) // 2], args.copy or len(requests) > 1
        outputs = model.run(inputs)
        bench_measure.sample(lambda: model.run(inputs), args.seconds / 2)
        report: dict[str, Any] = {
            "engine": model.engine,
            "engine_reason": model.engine_reason,
            "warnings": list(model.warnings),
            "shared_memory": client.shared_memory,
            "call": "run" if copy else "bind",
            "inputs": bench_inputs.describe(requests, model.inputs),
            "load": [bench_measure.under_load(model, requests, n, args.seconds, copy) for n in args.concurrency],
            "breakdown_us": bench_measure.breakdown(model, inputs, args.seconds / 2, copy),
        }
        if args.precision:
            options: dict[str, Any] = {**_options(args), "engine": model.engine, "precision": None}
            exact = client.prepare(args.model, **options)
            report["float32"] = {
                "errors": {name: bench_measure.error(outputs[name], y) for name, y in exact.run(inputs).items()},
                "load": bench_measure.under_load(exact, requests, args.concurrency[0], args.seconds, copy),
            }
        if args.profile:
            report["profile_us"] = _profile(client, args, model, inputs)
    print(json.dumps(report, indent=2) if args.json else "\n".join(map(printable, _describe(report, args))))
    return 0


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}


def _prepare(client: Client, args: argparse.Namespace) -> tuple[PreparedModel, list[dict[str, Array]]]:
    options, is_served = _options(args), args.target and not Path(args.model).exists()
    # The trials at prepare should see the inputs that are timed, and only a prepared model says what those are.
    has_trial = args.engine == "auto" or (args.max_batch and (args.inputs or args.shape))
    if args.tolerance and not args.inputs:
        raise InvalidArgument("--tolerance needs files of real inputs: generated ones say nothing about the error")
    if is_served:
        model = _find(client, args.model)
        if given := [*options, *["profile"] * bool(args.profile)]:
            raise InvalidArgument(f"--{given[0].replace('_', '-')} needs the model's file, not its name in --models")
    elif has_trial:
        plain = {name: value for name, value in options.items() if name not in _TRIAL_OPTIONS and value != "auto"}
        model = client.prepare(args.model, **plain)
    else:
        model = client.prepare(args.model, **options)
    requests = bench_inputs.make_requests(read_inputs(args.inputs, model.inputs), model.inputs, dict(args.shape))
    if has_trial:
        model.close()
        model = client.prepare(args.model, samples=requests[len(requests) // 2], **options)
    return model, requests


def _find(client: Client, name: str) -> PreparedModel:
    try:
        return client.model(name)
    except UnknownModel:
        raise InvalidArgument(f"{name!r} is neither a file nor the name of a model that the daemon serves") from None


def _profile(
    client: Client, args: argparse.Namespace, model: PreparedModel, inputs: Mapping[str, Array]
) -> dict[str, float]:
    """Write the trace, and return each kind of operation's time in one run, the costliest first."""
    options = {name: value for name, value in _options(args).items() if name not in _TRIAL_OPTIONS}
    options["engine"] = model.engine
    events = client.inspect(args.model, samples=inputs, profiled_runs=_PROFILED_RUNS, **options)["traceEvents"]
    try:
        args.profile.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise InvalidArgument(f"cannot write {str(args.profile)!r}: {error.strerror}") from None
    totals = Counter[str]()
    for event in events:
        totals[event["cat"]] += event["dur"]
    return {kind: total / _PROFILED_RUNS for kind, total in totals.most_common()}


def _describe(report: dict[str, Any], args: argparse.Namespace) -> list[str]:
    reason = f" ({report['engine_reason']})" if report["engine_reason"] else ""
    way = "through shared memory" if report["shared_memory"] else "with tensors in the messages"
    lines = [f"{args.model} on {report['engine']}{reason}, by {report['call']} {way}"]
    lines += [f"  {name}: {tensor}" for name, tensor in report["inputs"].items()]
    lines += [f"  warning: {warning}" for warning in report["warnings"]]
    times = [key for key in report["load"][0] if key.endswith("_us")]
    titles = ["requests/s", *(f"{key[:-3]} µs" for key in times)]
    lines += ["", f"{'clients':>8}" + "".join(f"{title:>13}" for title in titles) + "  rows in a batch"]
    for row in report["load"]:
        figures = "".join(f"{row[key]:>13,.1f}" for key in ("per_second", *times))
        lines.append(f"{row['clients']:>8}{figures}  mean {row['mean_batch']:.1f}, at most {row['max_batch']}")
    lines += ["", "Where a lone request's time goes:", *_shares(report["breakdown_us"])]
    if exact := report.get("float32"):
        speed = report["load"][0]["per_second"] / exact["load"]["per_second"]
        lines += ["", f"{args.precision} runs at {speed:.2f}x the speed of float32. Its error against float32:"]
        for name, error in exact["errors"].items():
            if error["relative"] is None:
                lines.append(f"  {name}: {'equal' if error['equal'] else 'differs'}")
            else:
                lines.append(f"  {name}: {error['relative']:.2%} by Euclidean norm, at most {error['largest']:.3g}")
    if args.profile:
        lines += ["", f"The costliest operations (all are in {args.profile}):", *_shares(report["profile_us"])]
    return lines


def _shares(times: Mapping[str, float]) -> list[str]:
    total = sum(times.values()) or 1
    return [f"  {part:<24}{time:>13,.1f} µs{time / total:>6.0%}" for part, time in list(times.items())[:_COSTLIEST]]
