"""Local calls, against another checkout: `python -m benchmarks.worker OTHER_CHECKOUT [MODEL ...]`.

Each checkout runs its own client and daemon, and they take turns, idle and beside busy processes.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.timing import neighbours
from benchmarks.workloads import TESTBEDS

HERE = Path(__file__).resolve().parents[1]

# It uses only what the manual has always shown, so that it runs in any checkout.
_CALLER = """
import functools, statistics, sys, time
import numpy as np
import nnservice

client, calls = nnservice.Client(sys.argv[1], wait=20), {}
for line in sys.stdin:
    way, seconds, path = line.strip().split(" ", 2)
    if (way, path) not in calls:
        model = client.prepare(path)
        shapes = [[n if isinstance(n, int) else 1 for n in spec.shape] for spec in model.inputs]
        inputs = [np.ones(shape, spec.type.dtype) for shape, spec in zip(shapes, model.inputs)]
        calls["bind", path], calls["run", path] = model.bind(inputs).run, functools.partial(model.run, inputs)
    call, times = calls[way, path], []
    end = time.perf_counter() + float(seconds)
    while (start := time.perf_counter()) < end or len(times) < 2:
        call()
        times.append(time.perf_counter() - start)
    print(statistics.median(times), statistics.fmean(times), flush=True)
"""


@contextlib.contextmanager
def checkout(daemon: Path, client: Path) -> Iterator[Callable[[str, float, Path], list[float]]]:
    """A function that times one way of calling a model, and gives the median and the mean."""
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:

        def start(root: Path, *arguments: str) -> "subprocess.Popen[str]":
            environment = os.environ | {"PYTHONPATH": str(root)}
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=root, env=environment, stdin=pipe, stdout=pipe, text=True
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        start(daemon, "-m", "nnservice", "serve", "--socket", f"{home}/nn.sock")
        caller = start(client, "-c", _CALLER, f"unix:{home}/nn.sock")

        def measure(way: str, seconds: float, model: Path) -> list[float]:
            assert caller.stdin and caller.stdout
            print(way, seconds, model.resolve(), file=caller.stdin, flush=True)
            return [1e6 * float(word) for word in caller.stdout.readline().split()]

        yield measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("models", type=Path, nargs="*", default=[TESTBEDS / "models/mlp.onnx"])
    parser.add_argument("--busy", type=int, nargs="*", default=[0, 1, 2], help="numbers of busy neighbours")
    parser.add_argument("--ways", nargs="*", default=["bind", "run"])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--same-client", action="store_true", help="call both daemons with the other's client")
    asked = parser.parse_args()
    print(
        "| Model | Call | Busy | Other: median, mean (µs) | This | Ratios |\n| --- | --- | ---: | ---: | ---: | ---: |"
    )
    with (
        checkout(asked.other, asked.other) as other,
        checkout(HERE, asked.other if asked.same_client else HERE) as this,
    ):
        for model in asked.models:
            other("bind", 0.3, model), this("bind", 0.3, model)
            for busy in asked.busy:
                with neighbours(busy):
                    for way in asked.ways:
                        turns = [other(way, 0.04, model) + this(way, 0.04, model) for _ in range(asked.rounds)]
                        a, b, c, d = map(statistics.median, zip(*turns, strict=True))
                        ratios = (statistics.median(turn[i + 2] / turn[i] for turn in turns) for i in (0, 1))
                        cells = f"{a:.1f}, {b:.1f} | {c:.1f}, {d:.1f} | " + "{:.2f}, {:.2f}".format(*ratios)
                        print(f"| {model.stem} | {way} | {busy} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
