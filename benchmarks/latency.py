"""Sections on one request at a time: nnservice beside the servers and the bare engines."""

from pathlib import Path

import numpy as np

from benchmarks import timing, workloads
from benchmarks.contenders import Arena, Field
from benchmarks.report import CHARTED, Results, micro
from benchmarks.workloads import Workload


def race(arena: Arena, results: Results, work: Workload, mlserver: bool = True) -> dict[str, float]:
    """Time every contender on the workload, add its row, and return the medians."""
    with Field(arena, work) as field:
        bare = field.in_process()
        trial = timing.medians(bare, seconds=0.08, rounds=2)
        ranked = sorted(trial, key=trial.__getitem__)
        # The trial is short, so a close second stays in the race.
        finalists = [setting for setting in ranked[:2] if trial[setting] < 1.15 * trial[ranked[0]]]
        calls = {setting: bare[setting] for setting in finalists} | field.peers(trial, mlserver)
        auto = field.prepare(engine="auto")
        calls |= {"bind, default": field.bind(field.prepare()), "bind, auto": field.bind(auto)}
        calls["run, auto"] = field.run(auto)
        if work.twin:
            calls["NNAPI, default"] = field.bind(field.prepare(twin=True))
            calls["NNAPI, auto"] = field.bind(field.prepare(twin=True, engine="auto"))
        # Telling 5% apart on a noisy machine takes many short turns.
        times = timing.medians(calls, seconds=0.6, rounds=12 if trial[ranked[0]] < 0.08 else 4)
    bare_times = {setting: times.pop(setting) for setting in finalists}
    best = min(bare_times, key=bare_times.__getitem__)
    row = {"µs": work.title, "fastest engine": str(best), "in process": micro(bare_times[best])}
    row |= {"auto chose": auto.engine} | {key: micro(times[key]) for key in sorted(times, key=_column)}
    results.rows.append(row)
    times["in process"] = bare_times[best]
    if "Triton, inline" in times:
        times["Triton"] = min(times["Triton, shared memory"], times["Triton, inline"])
    results.chart[work.title] = {key: times[key] for key in ("in process", *CHARTED) if key in times}
    return times


def _column(title: str) -> int:
    return ["bind", "run", "NNAPI", "Triton", "MLServer"].index(title.split(",")[0])


def overhead(arena: Arena, results: Results) -> None:
    """A model that takes no time, and one that only moves bytes."""
    race(arena, results, workloads.MLP)
    race(arena, results, workloads.FRAME, mlserver=False)


def models(arena: Arena, results: Results) -> None:
    """ResNet-50, MobileNetV2 and MiniLM."""
    for work in workloads.STANDARD:
        race(arena, results, work)


def networks(arena: Arena, results: Results) -> None:
    """The .tflite files and their NNAPI twins, where present."""
    for work in workloads.networks():
        times = race(arena, results, work)
        if work.title in workloads.MLPERF_TINY:
            results.within(work.title, times["bind, auto"], times["in process"], 1.05, "the fastest engine", 25e-6)


def untuned(arena: Arena, results: Results) -> None:
    """Models and shapes that nothing was tuned to."""
    for work in workloads.UNTUNED:
        race(arena, results, work)


def bf16(arena: Arena, results: Results) -> None:
    """ResNet-50 in bfloat16, on a CPU that has it."""
    title = 'ResNet-50, `precision="bf16"`'
    if not {"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()):
        results.target(title, "this CPU has no bfloat16", "2x Triton's float32", None)
        return
    with Field(arena, workloads.RESNET) as field:
        peers = field.peers(timing.medians(field.in_process(), seconds=0.08, rounds=2), mlserver=False)
        model = field.prepare(engine="auto", precision="bf16")
        times = timing.medians({"ours": field.bind(model, check=False), "Triton": peers["Triton, shared memory"]})
        (got,), (want,) = model.run(field.work.inputs).values(), field.expected
    error = np.abs(got - want).max() / np.abs(want).max()
    results.faster(f"{title} (error {error:.1%})", times["ours"], times["Triton"], 2, "Triton's float32")
