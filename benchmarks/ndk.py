"""What a call through libneuralnetworks.so costs, against Python's `bind`: `python -m benchmarks.ndk`."""

import os
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.report import micro, table
from benchmarks.timing import settle
from nnservice import Client
from nnservice.client.private import private_daemon
from nnservice.model import Activation, Builder, Op
from nnservice.ndk.build import build

ROUNDS, CALLS, TARGET = 20, 500, 10e-6
BIND = "Python, `bind`"
WAYS = {
    "shared": "C, reusable, in shared memory",
    "buffers": "C, reusable, in its own buffers",
    "once": "C, a new execution for each run",
    "background": "C, the same with `startCompute`",
}


def compile_program(folder: Path) -> Path:
    build(folder)
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lneuralnetworks"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", f"-I{folder}", source, "-o", folder / "timer", *linking], check=True)
    return folder / "timer"


def measure() -> dict[str, float]:
    """The median of each way. They take turns."""
    builder = Builder()
    x = builder.input("x", (64,))
    graph = builder.build(y=builder.op(Op.ADD, x, x, Activation.NONE))
    times = defaultdict(list)
    with ExitStack() as stack:
        program = compile_program(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        target = stack.enter_context(private_daemon())
        execution = stack.enter_context(Client(target)).prepare(graph).bind([np.ones(64, np.float32)])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        timer = stack.enter_context(subprocess.Popen([program], env=os.environ | {"NNSERVICE_TARGET": target}, **pipes))
        for _ in range(ROUNDS):
            for way, label in WAYS.items():
                settle()
                print(way, CALLS, file=timer.stdin, flush=True)
                times[label] += map(float, timer.stdout.readline().split())
            settle()
            for _ in range(CALLS):
                start = time.perf_counter()
                execution.run()
                times[BIND].append(time.perf_counter() - start)
    if timer.returncode:
        raise SystemExit("the C program failed")
    return {label: float(np.median(times[label])) for label in (BIND, *WAYS.values())}


def main() -> None:
    medians, rows = measure(), []
    for label, median in medians.items():
        extra = median - medians[BIND]
        verdict = f"within {TARGET * 1e6:g} µs: {'met' if extra <= TARGET else '**missed**'}"
        target = verdict if "reusable" in label else ""
        rows.append({"Adding 64 floats": label, "µs": micro(median), "Over `bind`": micro(extra), "Target": target})
    print(table(rows))


if __name__ == "__main__":
    main()
