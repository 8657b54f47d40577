"""What the Python client costs: `python -m benchmarks.client [OTHER_CHECKOUT]`.

Each checkout runs its own daemon and client, and they are timed in turns.
"""

import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / ".testbeds" / "models"
SECONDS, ROUNDS, TASKS = 0.15, 5, 128


def blocking(call: Callable[[], object]) -> Callable[[], float]:
    def median() -> float:
        times, end = [], time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end or len(times) < 5:
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return median


def awaited(loop: asyncio.Runner, call: Callable[[], Awaitable[object]], tasks: int, clock: Callable[[], float]):
    async def repeat(end: float) -> int:
        count = 0
        while time.perf_counter() < end:
            await call()
            count += 1
        return count

    async def mean() -> float:
        start, end = clock(), time.perf_counter() + SECONDS
        counts = await asyncio.gather(*(repeat(end) for _ in range(tasks)))
        return (clock() - start) / max(1, sum(counts))

    return lambda: loop.run(mean())


def answer_requests(target: str, tcp_target: str) -> None:
    """In a process that imports the checkout to be timed: read a case's name, and print its time."""
    import numpy as np

    from nnservice import AsyncClient, Client

    loop, local = asyncio.Runner(), Client(target, wait=60)
    x, frame = np.ones((1, 64), np.float32), np.ones((1, 3, 1080, 1920), np.float32)
    small, large = (local.prepare(MODELS / name) for name in ("mlp.onnx", "frame.onnx"))
    far, far_large = (Client(tcp_target).prepare(MODELS / name) for name in ("mlp.onnx", "frame.onnx"))
    near_async, far_async = (loop.run(AsyncClient(t).prepare(MODELS / "mlp.onnx")) for t in (target, tcp_target))
    copy, bound = frame.copy(), large.bind([frame])
    (bound_input,) = bound.inputs.values()
    cases = {
        "small model, `bind`": blocking(small.bind([x]).run),
        "small model, `run`": blocking(lambda: small.run([x])),
        "small model, `submit`": blocking(lambda: small.submit([x]).result()),
        "small model, `run` by TCP": blocking(lambda: far.run([x])),
        "awaited `bind`": awaited(loop, loop.run(near_async.bind([x])).run, 1, time.perf_counter),
        "awaited `run`": awaited(loop, lambda: near_async.run([x]), 1, time.perf_counter),
        f"{TASKS} tasks, a call": awaited(loop, lambda: near_async.run([x]), TASKS, time.perf_counter),
        f"{TASKS} tasks, the client's CPU": awaited(loop, lambda: near_async.run([x]), TASKS, time.process_time),
        f"{TASKS} tasks by TCP, a call": awaited(loop, lambda: far_async.run([x]), TASKS, time.perf_counter),
        "25 MB frame, `bind`": blocking(bound.run),
        "25 MB frame, one copy": blocking(lambda: np.copyto(copy, frame)),
        "25 MB frame, a copy into `bind`": blocking(lambda: (np.copyto(bound_input, frame), bound.run())),
        "25 MB frame, `run`": blocking(lambda: large.run([frame])),
        "25 MB frame, `run` by TCP": blocking(lambda: far_large.run([frame])),
    }
    print(json.dumps(list(cases)), flush=True)
    for line in sys.stdin:
        print(cases[line.strip()](), flush=True)


@contextlib.contextmanager
def contender(checkout: Path) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory(prefix="nn-") as folder, contextlib.ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            path, address = f"{folder}/nn.sock", f"127.0.0.1:{probe.getsockname()[1]}"
        options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout)}, "text": True}
        serve = [sys.executable, "-m", "nnservice", "serve", "--socket", path, "--listen", address]
        stack.callback(stack.enter_context(subprocess.Popen(serve, stderr=subprocess.DEVNULL, **options)).kill)
        command = [sys.executable, "-P", __file__, "--answer", f"unix:{path}", address]
        yield stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options))


def main(others: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contender(Path(path).resolve())) for path in (ROOT, *others)]
        cases, *_ = [json.loads(process.stdout.readline()) for process in processes]
        print("| Microseconds | this checkout |", *(f"{other} |" for other in others))
        print("| --- |" + " ---: |" * len(processes))
        for case in cases:
            times = [[] for _ in processes]
            for _ in range(ROUNDS):
                for process, own in zip(processes, times, strict=True):
                    print(case, file=process.stdin, flush=True)
                    own.append(float(process.stdout.readline()))
            print(f"| {case} |", *(f"{statistics.median(own) * 1e6:,.1f} |" for own in times), flush=True)


if __name__ == "__main__":
    answer_requests(*sys.argv[2:]) if sys.argv[1:2] == ["--answer"] else main(sys.argv[1:])
