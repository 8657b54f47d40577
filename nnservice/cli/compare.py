"""Compare the tensors in two .npy, .npz or ONNX .pb files. Exits with 0 if they match and 1 if not."""

import argparse
import json

from nnservice.errors import InvalidArgument
from nnservice.numerics import tensorfile
from nnservice.numerics.compare import DEFAULT_ULPS, Rule, Tolerance, compare_named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("actual", metavar="A", help="the values to check")
    parser.add_argument("expected", metavar="B", help="the expected values")
    parser.add_argument(
        "--ulps", type=int, help=f"allowed units in the last place (default: {DEFAULT_ULPS} for floats, else 0)"
    )
    parser.add_argument("--atol", type=float, help="allow |A - B| <= ATOL + RTOL * |B|")
    parser.add_argument("--rtol", type=float, help="see --atol")
    parser.add_argument("--android", action="store_true", help="use the rule of Android's NNAPI tests")
    parser.add_argument("--relaxed", action="store_true", help="Android's rule, with float32 held to float16's limits")
    parser.add_argument("--reject-nan", action="store_true", help="fail a NaN even where B has one")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    rule = Rule(Tolerance(args.ulps, args.atol, args.rtol, not args.reject_nan), args.android, args.relaxed)
    actual, expected = tensorfile.load(args.actual), tensorfile.load(args.expected)
    if not actual and not expected:
        raise InvalidArgument("neither file holds a tensor")
    if len(actual) == len(expected) == 1:  # a lone tensor's name is an accident of its format
        name = next(iter(expected)) or next(iter(actual))
        actual, expected = ({name: next(iter(side.values()))} for side in (actual, expected))
    results = compare_named(actual, expected, rule)
    ok = all(results.values())
    if args.json:
        print(json.dumps({"ok": ok, "tensors": {name: result.as_json() for name, result in results.items()}}, indent=2))
    else:
        for name, result in results.items():
            print(f"{name!r}: {result}" if name or len(results) > 1 else result)
    return 0 if ok else 1
