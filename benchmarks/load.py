"""Sections on sharing the cores: with other models and other processes."""

import functools
from contextlib import ExitStack

import numpy as np

from benchmarks import timing, workloads
from benchmarks.contenders import Arena, Field
from benchmarks.report import Results, micro


def _throughputs(groups: dict[str, list[timing.Call]], seconds: float, rounds: int) -> dict[str, np.ndarray]:
    """The median rate of each call, with the groups taking turns after one turn of warming up."""
    turns = [{title: timing.rates(calls, seconds) for title, calls in groups.items()} for _ in range(rounds + 1)]
    return {title: np.median([turn[title] for turn in turns[1:]], axis=0) for title in groups}


def crowd(arena: Arena, results: Results) -> None:
    """Four busy models at once."""
    with ExitStack() as stack:
        groups, alone = {"in process": [], "default": [], "auto": []}, []
        for work in workloads.STANDARD:
            field = stack.enter_context(Field(arena, work))
            bare = field.in_process([1])
            times = timing.medians(bare, seconds=0.1, rounds=2)
            alone.append(min(times.values()))
            groups["in process"].append(bare[min(times, key=times.__getitem__)])
            groups["default"].append(field.bind(field.prepare()))
            groups["auto"].append(field.bind(field.prepare(engine="auto")))
        rates = _throughputs(groups, 1.0, 3)
    # Counting requests would reward starving the slow models, so each counts for the time it takes alone.
    work_done = {title: float(rate @ alone) for title, rate in rates.items()}
    for title, rate in rates.items():
        counts = {work.title: f"{count:,.1f}" for work, count in zip(workloads.STANDARD, rate, strict=True)}
        results.rows.append({"Requests a second": title, **counts, "Cores' worth": f"{work_done[title]:.2f}"})


def neighbours(arena: Arena, results: Results) -> None:
    """Beside processes that keep a core busy."""
    row = functools.partial(_row, results)
    with Field(arena, workloads.MLP) as field:
        calls = {"auto": field.bind(field.prepare(engine="auto")), "default": field.bind(field.prepare())}
        idle = timing.medians(calls)
        with timing.neighbours(2):
            busy = timing.medians(calls, seconds=0.6, busy=2)
    row(workloads.MLP, 0, idle)
    row(workloads.MLP, 2, busy)
    for work in (workloads.MLP, *workloads.STANDARD):
        with Field(arena, work) as field:
            auto, bare = field.prepare(engine="auto"), field.in_process([1])
            calls = {"auto": field.bind(auto), "default": field.bind(field.prepare())}
            calls["threads=1"] = field.bind(field.prepare(engine=auto.engine, threads=1, warm=False))
            calls["in process, one thread"] = bare[timing.fastest(bare)]
            # The models have settled on an idle machine, and must now notice by themselves that it no longer is.
            with timing.neighbours(1):
                timing.interleave({key: calls[key] for key in ("auto", "default")}, seconds=0.4, rounds=1, busy=1)
                times = timing.medians(calls, seconds=0.4, rounds=8, busy=1)
        row(work, 1, times)


def _row(results: Results, work: workloads.Workload, busy: int, times: dict[str, float]) -> None:
    results.rows.append({"µs": work.title, "busy processes": str(busy)} | {k: micro(v) for k, v in times.items()})
