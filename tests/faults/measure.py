"""Measure what docs/limits.md promises about time: `python -m tests.faults.measure`."""

import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from nnservice import Client, errors
from nnservice.cli.bench_measure import sample, sample_together
from nnservice.model import Activation, Builder, Op
from tests import graphs
from tests.daemons import Daemon, eventually


def growth(daemon: Daemon, client: Client) -> None:
    """A chain of fully connected layers, each with weights of its own."""
    rng = np.random.default_rng(0)
    for count in (1, 1000, 10_000):
        builder = Builder()
        x = builder.input("x", [1, 8])
        for _ in range(count):
            x = builder.op(Op.FULLY_CONNECTED, x, rng.random((8, 8)) / 4, rng.random(8), Activation.RELU6)
        graph, start = builder.build(x), time.perf_counter()
        with client.prepare(graph, threads=1) as model:
            prepared = time.perf_counter() - start
            run = np.median(sample(lambda: model.run([np.ones((1, 8), np.float32)]), 0.2))
            status = Path(f"/proc/{daemon.worker_of(model)}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        print(f"{count:,} operations: prepare {prepared:.3f} s, run {run * 1e3:.2f} ms, worker's peak {peak:.0f} MiB")


def refusal(client: Client) -> None:
    start = time.perf_counter()
    with suppress(errors.ResourceExhausted):
        client.prepare(graphs.add(shape=str(1 << 38)))
        sys.exit("a terabyte tensor was not refused")
    print(f"a model with a terabyte tensor is refused in {(time.perf_counter() - start) * 1e3:.0f} ms")


def release(daemon: Daemon, client: Client) -> None:
    times = []
    for _ in range(5):
        command = [sys.executable, "-m", "tests.faults.victim", daemon.target, "fork"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
            victim.stdout.readline()
            time.sleep(0.1)
            victim.kill()
            start = time.perf_counter()
            eventually(lambda: not (s := client.status()).pools + s.buffers + s.bursts + s.workers + len(s.models))
            times.append(time.perf_counter() - start)
    print(f"all that a killed client held is released within {max(times) * 1e3:.0f} ms")


def priority(client: Client) -> None:
    """Two busy models of each priority compete for the cores."""
    levels = ("high", "medium", "low")
    models = [client.prepare(graphs.count(k), priority=levels[k // 2], threads=1) for k in range(6)]
    calls = [model.bind([20_000, [0]]).run for model in models]
    rates = np.array([len(times) / sum(times) for times in sample_together(calls, 4)]).reshape(3, 2).sum(axis=1)
    print("shares of the work:", ", ".join(f"{a} {b:.0%}" for a, b in zip(levels, rates / rates.sum(), strict=True)))


if __name__ == "__main__":
    with closing(Daemon()) as daemon, Client(daemon.target) as client:
        growth(daemon, client)
        refusal(client)
        release(daemon, client)
        priority(client)
