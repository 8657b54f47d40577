"""Sections on what surrounds an execution: memory, idle CPU, preparing, and FP16 conversion."""

import functools
import hashlib
import time
from contextlib import closing

import numpy as np
import psutil

from benchmarks import timing, workloads
from benchmarks.contenders import Arena
from benchmarks.report import Results
from benchmarks.servers import Daemon
from nnservice import Client
from nnservice.fp16 import narrow, widen

IDLE_SECONDS = 15  # a whole number of each timer's periods


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    """From the scheduler's own count, since CPU times tick only a hundred times a second."""
    total = 0
    for process in processes:
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as stat:
                total += int(stat.read().split()[0])
    return total / 1e9


def footprint(arena: Arena, results: Results) -> None:
    """Memory and CPU of an idle daemon with one small model."""
    with closing(Daemon(arena.directory())) as daemon, Client(daemon.target) as client:
        model = client.prepare(workloads.MLP.path)
        timing.sample(lambda: model.run(workloads.MLP.inputs), 0.2)
        time.sleep(5)  # the daemon watches a worker closely for a few seconds after it has run
        root = psutil.Process(daemon.process.pid)
        processes = [root, *root.children(recursive=True)]
        before = _cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        share = (_cpu_seconds(processes) - before) / IDLE_SECONDS
        memory = sum(process.memory_full_info().pss for process in processes) / 1e6
    results.rows.append({"Processes": str(len(processes)), "PSS, MB": f"{memory:.0f}", "Idle CPU": f"{share:.3%}"})


def prepare(arena: Arena, results: Results) -> None:
    """Preparing a model from its file, and from the cache after a restart."""
    cases = [(workloads.MLP, {}), (workloads.RESNET, {}), (workloads.RESNET, {"engine": "auto"})]
    tokens = [hashlib.sha256(bytes([index])).digest() for index in range(len(cases))]
    cache = arena.directory()

    def first_prepares(flags, load) -> list[float]:
        times = []
        with closing(Daemon(arena.directory(), *flags)) as daemon, Client(daemon.target) as client:
            client.prepare(workloads.UNTUNED[2].path).close()  # lets the daemon finish starting
            for (work, options), token in zip(cases, tokens, strict=True):
                timing.settle()
                start = time.perf_counter()
                with load(client, work, options, token) as model:
                    times.append(time.perf_counter() - start)
                    model.run(work.inputs)
        return times

    first_prepares(
        ["--cache", cache], lambda client, work, options, token: client.prepare(work.path, cache_token=token, **options)
    )
    plain, cached = [], []
    for _ in range(2):
        plain.append(first_prepares([], lambda client, work, options, _: client.prepare(work.path, **options)))
        cached.append(first_prepares(["--cache", cache], lambda client, *case: client.prepare_from_cache(case[-1])))
    for (work, options), slow, fast in zip(cases, np.min(plain, axis=0), np.min(cached, axis=0), strict=True):
        engine = options.get("engine", "default")
        times = {"from the file": f"{slow * 1e3:,.1f}", "from the cache": f"{fast * 1e3:,.1f}"}
        results.rows.append({"ms": work.title, "engine": engine, **times})


def fp16(arena: Arena, results: Results) -> None:
    """A million elements, beside NumPy's cast."""
    x = workloads.normal(1_000_000)
    for convert, values, dtype, modes in (
        (narrow, x, np.float16, ("ieee", "float2half", "f32tof16")),
        (widen, x.astype(np.float16), np.float32, ("ieee", "f16tof32")),
    ):
        calls = {mode: functools.partial(convert, values, mode) for mode in modes}
        calls[f"{modes[-1]} with scale and bias"] = functools.partial(convert, values, modes[-1], scale=0.5, bias=1)
        times = timing.medians({"NumPy": functools.partial(values.astype, dtype), **calls}, seconds=0.15)
        for mode, seconds in times.items():
            figures = {"ns an element": f"{seconds / x.size * 1e9:.2f}", "speed": f"{times['NumPy'] / seconds:.1f}x"}
            results.rows.append({"Function": convert.__name__, "Mode": mode, **figures})
