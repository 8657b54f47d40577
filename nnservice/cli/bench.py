"""Time a model through a daemon: percentiles, throughput by concurrency, and where the time goes."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from nnservice.cli import bench_measure, printable
from nnservice.cli.connection import add_target, connect
from nnservice.cli.run import read_inputs
from nnservice.client import Client
from nnservice.client.casting import cast
from nnservice.client.model import PreparedModel
from nnservice.client.source import Snapshot
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, Shape, native
from nnservice.numerics.samples import generate

_MAX_CLIENTS = 256
_MAX_GENERATED_BYTES = 1 << 31
_PROFILED_RUNS = 5
_COSTLIEST = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model's file, or its name in the daemon's --models")
    parser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help="inputs; any not given are generated")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=SIZE",
        help="a generated input's shape (x=1x3x224x224) or a named axis's size (batch=8); open axes are 1 otherwise",
    )
    parser.add_argument("--engine", help="onnxruntime, openvino, litert, reference or auto")
    parser.add_argument("--device", help="one of the engine's devices")
    parser.add_argument("--precision", choices=["bf16"], help="also reports the error against float32")
    parser.add_argument("--threads", type=int, help="threads for each request (default: the worker chooses)")
    parser.add_argument("--max-batch", type=int, metavar="ROWS", help="join waiting requests, up to this many rows")
    parser.add_argument(
        "--concurrency", type=_clients, default=[1, 2, 4], metavar="N,...", help="numbers of clients (default: 1,2,4)"
    )
    parser.add_argument("--seconds", type=_seconds, default=1.0, help="for each measurement (default: 1)")
    parser.add_argument("--copy", action="store_true", help="time `run`, which copies tensors, instead of `bind`")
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


def _shape(text: str) -> tuple[str, Shape]:
    if not (found := re.fullmatch(r"(.+)=(\d{1,12}(?:[x,]\d{1,12})*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like x=1x3x224x224 or batch=8")
    return found[1], tuple(map(int, re.split("[x,]", found[2])))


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
        model, inputs = _prepare(client, args)
        outputs = model.run(inputs)
        bench_measure.sample(lambda: model.run(inputs), args.seconds / 2)
        report: dict[str, Any] = {
            "engine": model.engine,
            "engine_reason": model.engine_reason,
            "shared_memory": client.shared_memory,
            "call": "run" if args.copy else "bind",
            "inputs": {name: f"{ElementType.of(x.dtype)}{list(x.shape)}" for name, x in inputs.items()},
            "load": [bench_measure.under_load(model, inputs, n, args.seconds, args.copy) for n in args.concurrency],
            "breakdown_us": bench_measure.breakdown(model, inputs, args.seconds / 2, args.copy),
        }
        if args.precision:
            exact = client.prepare(args.model, engine=model.engine, threads=args.threads)
            report["float32"] = {
                "errors": {name: bench_measure.error(outputs[name], y) for name, y in exact.run(inputs).items()},
                "load": bench_measure.under_load(exact, inputs, args.concurrency[0], args.seconds, args.copy),
            }
        if args.profile:
            report["profile_us"] = _profile(args, model, inputs)
    print(json.dumps(report, indent=2) if args.json else "\n".join(map(printable, _describe(report, args))))
    return 0


def _prepare(client: Client, args: argparse.Namespace) -> tuple[PreparedModel, dict[str, Array]]:
    options = {name: getattr(args, name) for name in ("engine", "device", "precision", "threads", "max_batch")}
    if args.target and not Path(args.model).exists() and args.model in (m.name for m in client.status().models):
        if given := [name for name, value in {**options, "profile": args.profile}.items() if value is not None]:
            raise InvalidArgument(f"--{given[0].replace('_', '-')} needs the model's file, not its name in --models")
        model = client.model(args.model)
    else:
        # The trial of "auto" should see the inputs that are timed, and only a prepared model says what those are.
        model = client.prepare(args.model, **(options | {"engine": None} if args.engine == "auto" else options))
    inputs = _complete(read_inputs(args.inputs, model.inputs), model.inputs, dict(args.shape))
    if args.engine == "auto":
        model.close()
        model = client.prepare(args.model, samples=inputs, **options)
    return model, inputs


def _complete(given: dict[str, Array], specs: Sequence[TensorSpec], sizes: Mapping[str, Shape]) -> dict[str, Array]:
    """Generate the inputs that are missing. Named axes take their sizes from the other inputs."""
    names = [spec.name for spec in specs]
    axes = dict.fromkeys((axis for spec in specs for axis in spec.shape or () if isinstance(axis, str) and axis), 1)
    for name, size in sizes.items():
        if name in given or not (name in names or (name in axes and len(size) == 1)):
            choices = f"the inputs to generate are {[n for n in names if n not in given]}, and the axes {list(axes)}"
            raise InvalidArgument(f"--shape cannot set {name!r} to {list(size)}: {choices}")
    shapes = {**sizes, **{name: array.shape for name, array in given.items()}}
    for spec in specs:
        pairs = zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)
        axes |= {axis: extent for axis, extent in pairs if isinstance(axis, str) and axis}
    axes |= {name: size[0] for name, size in sizes.items() if name not in names}
    inputs = dict(given)
    for spec in specs:
        if spec.name in given:
            inputs[spec.name] = native(cast(given[spec.name], spec.type, f"input {spec.name!r}"))
        elif spec.name in shapes or not spec.optional:
            if spec.shape is None and spec.name not in shapes:
                raise InvalidArgument(f"input {spec.name!r} has no known rank; give a file for it, or its --shape")
            guess = tuple(axes.get(axis, 1) if isinstance(axis, str) else axis for axis in spec.shape or ())
            shape = spec.check_shape(shapes.get(spec.name, guess))
            if spec.type.nbytes([max(1, extent) for extent in shape]) > _MAX_GENERATED_BYTES:
                raise ResourceExhausted(f"input {spec.name!r} of shape {list(shape)} is too large to generate")
            inputs[spec.name] = generate(spec.type, shape)
    return inputs


def _profile(args: argparse.Namespace, model: PreparedModel, inputs: Mapping[str, Array]) -> dict[str, float]:
    """Write the trace, and return each kind of operation's time in one run, the costliest first."""
    from nnservice.engines import Options, open_model  # only this needs an engine in the command's own process

    options = Options(model.engine, args.device or "", args.precision or "", args.threads or 1)
    with closing(Snapshot(args.model)) as snapshot:
        session = snapshot.complete(lambda files: open_model(files, options))
        events = session.profile([inputs.get(spec.name) for spec in session.inputs], _PROFILED_RUNS)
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
    times = [key for key in report["load"][0] if key.endswith("_us")]
    lines += ["", f"{'clients':>8}{'requests/s':>13}" + "".join(f"{key[:-3] + ' µs':>13}" for key in times)]
    for row in report["load"]:
        lines.append(f"{row['clients']:>8}" + "".join(f"{row[key]:>13,.1f}" for key in ("per_second", *times)))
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
