"""Run stored test cases through a daemon. Exits with 0 only if there are cases and all of them pass.

A PATH is a file of NNAPI cases (.jsonl, plain or as .xz, .gz or .bz2), an ONNX test folder (model.onnx beside
test_data_set_* folders), or a folder to search for both.
"""

import argparse
import json
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from nnservice.cli import printable
from nnservice.cli.connection import add_target, connect
from nnservice.cli.verify_cases import VARIATIONS, Checker, Item, Result, find, items
from nnservice.cli.verify_paths import PATHS, Routes
from nnservice.errors import InvalidArgument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="PATH", nargs="+", type=Path)
    parser.add_argument("-k", "--filter", metavar="REGEX", default="", help="run only cases whose names contain this")
    parser.add_argument(
        "--paths",
        metavar="LIST",
        type=_some_of(PATHS),
        help=f"how tensors travel: some of {','.join(PATHS)}, or all (default: burst, or inline over TCP)",
    )
    parser.add_argument(
        "--variations",
        metavar="LIST",
        type=_some_of(list(VARIATIONS)),
        default=["original"],
        help=f"the forms of each NNAPI case: some of {','.join(VARIATIONS)}, or all (default: original)",
    )
    parser.add_argument("--engine", default="", help="the engine to prepare with (default: the format's)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(len(os.sched_getaffinity(0)) + 1, 8),
        help="cases in flight (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_target(parser)


def _some_of(names: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = list(dict.fromkeys(names if text == "all" else text.split(",")))
        if not set(chosen) <= set(names):
            raise argparse.ArgumentTypeError(f"{text!r} is neither 'all' nor a list from {','.join(names)}")
        return chosen

    return parse


def main(args: argparse.Namespace) -> int:
    try:
        pattern = re.compile(args.filter)
    except re.error as error:
        raise InvalidArgument(f"the filter {args.filter!r} is not a regular expression: {error}") from None
    if args.jobs < 1:
        raise InvalidArgument(f"--jobs is {args.jobs}, but must be at least 1")
    started, sources = time.monotonic(), find(args.sources)
    passed, failures = 0, list[Result]()
    with ExitStack() as stack:
        routes = stack.enter_context(Routes(stack.enter_context(connect(args)), args.paths, args.engine))
        total = sum(1 for _ in items(sources)) if sys.stderr.isatty() else None
        bar = stack.enter_context(tqdm(total=total, unit=" cases", leave=False, disable=None))
        pool = ThreadPoolExecutor(args.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        for results in _in_order(pool, Checker(routes, pattern, args.variations), items(sources), 8 * args.jobs):
            for result in results:
                passed += not result.fault
                if result.fault:
                    failures.append(result)
                    if not args.json:
                        bar.write(f"FAILED {printable(str(result))}")
            bar.set_postfix(failed=len(failures), refresh=False)
            bar.update()
    if not passed and not failures:
        print("nnservice verify: no case was found to run", file=sys.stderr)
    if args.json:
        counts = {"passed": passed, "failed": len(failures), "seconds": round(time.monotonic() - started, 1)}
        print(json.dumps({**counts, "failures": [failure._asdict() for failure in failures]}, indent=2))
    else:
        print(f"{passed} passed, {len(failures)} failed")
    return 0 if passed and not failures else 1


def _in_order(pool: ThreadPoolExecutor, check: Checker, work: Iterable[Item], window: int) -> Iterator[list[Result]]:
    """Like `pool.map`, but reading only so far ahead, since one case may hold a whole network."""
    pending = deque[Future[list[Result]]]()
    for item in work:
        pending.append(pool.submit(check, item))
        if len(pending) >= window:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
