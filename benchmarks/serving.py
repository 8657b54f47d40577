"""Sections on Triton's own protocol: nnservice and native Triton under the same load, in turns."""

import functools
import os
import re
import resource
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

import numpy as np
import psutil

from benchmarks import h2load, timing, workloads
from benchmarks.contenders import Arena, Field, cores
from benchmarks.report import Results, micro
from benchmarks.servers import Daemon, Server, Triton
from benchmarks.workloads import MLP

IN_FLIGHT = 32
X, REPLY = MLP.inputs[0], 40

Rate = Callable[[float], float]
"""Calls a second, measured for about this many seconds."""


def _h2load(*targets: h2load.Target, in_flight: int = IN_FLIGHT, total: int = 0) -> Rate:
    return lambda seconds: h2load.load(targets, in_flight, seconds, total=total).rate


def _perf_analyzer(server: Server, model: str) -> Rate:
    def rate(seconds: float) -> float:
        command = [os.environ["PERF_ANALYZER"], "-m", model, "-i", "grpc", "-u", server.address, "--async"]
        command += [f"--concurrency-range={IN_FLIGHT}", f"-p{seconds * 300:.0f}", "-s999", "--max-threads=1"]
        shape = [] if "max_batch_size" in str(server.client.get_model_config(model)) else ["--shape=x:1,64"]
        printed = subprocess.run([*command, *shape], check=True, capture_output=True, text=True).stdout
        return float(re.search(r"throughput: ([\d.]+)", printed)[1])

    return rate


def _best(candidates: Mapping[str, Rate]) -> tuple[str, Rate]:
    trial = {title: max(rate(0.3), rate(0.3)) if len(candidates) > 1 else 0 for title, rate in candidates.items()}
    return (title := max(trial, key=trial.__getitem__)), candidates[title]


def _in_turns(*rates: Rate, rounds: int = 5) -> np.ndarray:
    return np.median([[rate(0.6) for rate in rates] for _ in range(rounds)], axis=0)


def _race(results: Results, work: str, ours: Rate, theirs: Mapping[str, Rate], factor: float = 0) -> None:
    setting, best = _best(theirs)
    ours(0.3)
    us, them = _in_turns(ours, best)
    figures = {"nnservice": f"{us:,.0f}", "Triton": f"{them:,.0f}", "ratio": f"{us / them:.2f}x"}
    results.rows.append({"Calls a second": work, **figures, "Triton's best setting": setting})
    if factor:
        results.target(work, f"{us / them:.2f}x", f"{factor:g}x Triton's calls a second", us >= factor * them)


def _triton_settings(stack: ExitStack, triton: Triton) -> dict[str, str]:
    """The MLP under each setting that may be Triton's best."""
    settings = {
        "1 instance": {},
        f"{cores()} instances": {"instances": cores()},
        "batcher": {"max_batch": IN_FLIGHT},
        "batcher, 100 µs": {"max_batch": IN_FLIGHT, "delay": 100},
    }
    return {title: stack.enter_context(triton.serve(MLP.path, **setting)) for title, setting in settings.items()}


def _with_tls(stack: ExitStack, arena: Arena) -> tuple[Daemon, Triton]:
    """Each serves its repository from the start, since the benchmark's own client does not speak TLS."""
    home = arena.directory()
    cert, key = home / "cert.pem", home / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    daemon = Daemon(arena.directory(), "--models", arena.daemon.models, "--tls-cert", cert, "--tls-key", key)
    stack.callback(daemon.close)
    flags = ["--grpc-use-ssl=1", f"--grpc-server-cert={cert}", f"--grpc-server-key={key}"]
    triton = Triton(arena.directory(), *flags, "--model-repository", arena.triton.models, *_loads(arena.triton))
    return daemon, stack.enter_context(closing(triton))


def _loads(triton: Triton) -> list[str]:
    return [
        f"--load-model={row.name}" for row in triton.client.get_model_repository_index().models if row.state == "READY"
    ]


def throughput(arena: Arena, results: Results) -> None:
    """Many calls in flight, by gRPC and HTTP."""
    daemon, triton, race = arena.daemon, arena.triton, functools.partial(_race, results)
    with ExitStack() as stack:
        ours, theirs = stack.enter_context(daemon.serve(MLP.path)), _triton_settings(stack, triton)

        def both(work: str, rate: Callable[[Server, str], Rate], factor: float = 0, servers=(daemon, triton)) -> None:
            race(
                work, rate(servers[0], ours), {title: rate(servers[1], name) for title, name in theirs.items()}, factor
            )

        def infer(server: Server, name: str, x: np.ndarray = X, **options) -> h2load.Target:
            return h2load.model_infer(server.address, name, x, REPLY, **options)

        both("small MLP, gRPC", lambda server, name: _h2load(infer(server, name)), 2)
        if "PERF_ANALYZER" in os.environ:
            both("small MLP, gRPC, `perf_analyzer`", _perf_analyzer, 2)
        for title, binary in (("JSON", False), ("binary", True)):

            def rest(server: Server, name: str, binary: bool = binary) -> Rate:
                return _h2load(h2load.rest(server.http_address, name, X, REPLY, binary))

            both(f"small MLP, HTTP, {title}", rest, 1.5)
        both("with request ids", lambda server, name: _h2load(infer(server, name, id_="request-0123456789")))
        shapes = [workloads.normal(rows, 64) for rows in (1, 2, 3, 5)]
        both("four shapes at once", lambda server, name: _h2load(*(infer(server, name, x) for x in shapes)))
        with ExitStack() as inner:
            both(
                "with TLS",
                lambda server, name: _h2load(infer(server, name, scheme="https")),
                servers=_with_tls(inner, arena),
            )
        with ExitStack() as inner:
            several = [infer(daemon, inner.enter_context(daemon.serve(MLP.path))) for _ in range(4)]
            others = {
                title: _h2load(
                    *(infer(triton, inner.enter_context(triton.serve(MLP.path, max_batch=rows))) for _ in range(4))
                )
                for title, rows in (("1 instance", 0), ("batcher", IN_FLIGHT))
            }
            race("four models at once", _h2load(*several), others)

        standard, own = _in_turns(_h2load(infer(daemon, ours)), _h2load(h2load.execute(daemon.address, ours, X, REPLY)))
        results.rows.append({"Calls a second": "small MLP, `Execute`", "nnservice": f"{own:,.0f}"})
        results.target(
            "small MLP, `Execute`", f"{own / standard:.2f}x", "as fast as `ModelInfer`", own >= 0.97 * standard
        )
        _connections(results, arena, ours)


def large(arena: Arena, results: Results) -> None:
    """Large tensors, by gRPC and HTTP."""
    daemon, triton, race = arena.daemon, arena.triton, functools.partial(_race, results)
    for work, total in ((workloads.IMAGE, 400), (workloads.FRAME, 8)):
        x = work.inputs[0]
        with daemon.serve(work.path) as ours, triton.serve(work.path) as one, triton.serve(work.path, 1, 2) as two:
            for protocol, target in (
                ("gRPC", lambda server, name, x=x: h2load.model_infer(server.address, name, x, x.nbytes)),
                ("HTTP", lambda server, name, x=x: h2load.rest(server.http_address, name, x, x.nbytes, True)),
            ):
                settings = {"1 instance": one, "2 instances": two}
                others = {
                    title: _h2load(target(triton, name), in_flight=2, total=total) for title, name in settings.items()
                }
                race(
                    f"{work.title}, {protocol}, 2 in flight",
                    _h2load(target(daemon, ours), in_flight=2, total=total),
                    others,
                    1.5,
                )


def _connections(results: Results, arena: Arena, model: str) -> None:
    """The daemon's CPU for a call, with one call on each of 1,000 connections and of 32."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    flags = ["--models", arena.daemon.models, "--max-requests", 2000, "--max-queue", 2000]
    with closing(Daemon(arena.directory(), *flags)) as daemon:
        daemon.client.load_model(model)
        process, target = psutil.Process(daemon.process.pid), h2load.model_infer(daemon.address, model, X, REPLY)

        def cost(count: int) -> float:
            before, calls = sum(process.cpu_times()[:2]), 50_000
            h2load.load([target], count, 0, count, calls)
            return (sum(process.cpu_times()[:2]) - before) / calls

        few, many = np.median([[cost(32), cost(1000)] for _ in range(3)], axis=0)
    results.within("the daemon's CPU for a call, 1,000 connections", many, few, 1.1, "32 connections")


def one_at_a_time(arena: Arena, results: Results) -> None:
    """One call at a time, by h2load and by tritonclient."""
    daemon, triton = arena.daemon, arena.triton
    with Field(arena, MLP) as field:
        served = [(server, field.enter_context(server.serve(MLP.path))) for server in (daemon, triton)]
        targets = [h2load.model_infer(server.address, name, X, REPLY) for server, name in served]
        turns = [[h2load.load([target], 1, 0.5).seconds for target in targets] for _ in range(8)]
        calls = {server: field.inline(server, name, ["x"], ["y"]) for server, name in served}
        clients = {
            "h2load": [np.concatenate(times) for times in zip(*turns, strict=True)],
            "`tritonclient`": list(timing.interleave(calls, seconds=4, rounds=20).values()),
        }
    for client, times in clients.items():
        for title, percentile in (("median", 50), ("p99", 99)):
            ours, theirs = (np.percentile(each, percentile) for each in times)
            results.rows.append({"µs": f"{client}, {title}", "nnservice": micro(ours), "Triton": micro(theirs)})
            results.faster(f"small MLP, one at a time, {client}, {title}", ours, theirs, 1, "Triton")
