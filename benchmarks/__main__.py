"""Time nnservice beside Triton, MLServer and the bare engines, and write the figures into docs/performance.md."""

import argparse
import datetime
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import interfaces, latency, load, report, resources, serving, workloads
from benchmarks.contenders import Arena, cores
from benchmarks.servers import Triton


def program(name: str, summary: str) -> Callable[[Arena, report.Results], None]:
    """The section for a benchmark that can also be run by itself, as `python -m benchmarks.NAME`."""

    def section(arena: Arena, results: report.Results) -> None:
        results.text = subprocess.check_output([sys.executable, "-m", f"benchmarks.{name}"], text=True).strip()

    section.__name__, section.__doc__ = name, summary
    return section


SECTIONS = {
    section.__name__: section
    for section in (
        resources.footprint,  # first: later, this process would share the engines' pages and lower the daemon's PSS
        serving.throughput,
        serving.large,
        serving.one_at_a_time,
        latency.overhead,
        latency.models,
        latency.networks,
        latency.untuned,
        latency.bf16,
        interfaces.interfaces,
        load.crowd,
        load.neighbours,
        program("batching", "Mixed lengths and voice streams, beside the engine in process and Triton's batcher."),
        program("streams", "Models that keep state."),
        program("ensembles", "Steps that run in the server."),
        program("session", "Programs written for ONNX Runtime."),
        program("ndk", "Programs written for Android's NNAPI."),
        resources.prepare,
        resources.fp16,
    )
}
STORE = Path(__file__).with_name("results.json")
PAGE = workloads.ROOT / "docs" / "performance.md"


def describe_machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    extras = [
        flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if flag in cpu.get("flags", "").split()
    ]
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino", "ai-edge-litert", "numpy"))
    return (
        f"Measured on {datetime.date.today()}, on {cores()} cores of {cpu.get('model name', os.uname().machine)} "
        f"({', '.join(extras) or 'no AVX2'}), with Python {sys.version.split()[0]}, {versions}."
    )


def is_disturbed() -> bool:
    """Whether other work is using our cores, while the benchmark itself rests."""
    for _ in range(3):  # the last section's servers may still be ending
        used = psutil.cpu_percent(0.25, percpu=True)
        if sum(used[core] for core in os.sched_getaffinity(0)) < 50:
            return False
    return True


def publish(sections: dict[str, report.Results]) -> None:
    report.save(sections, STORE)
    PAGE.write_text(report.fill(PAGE.read_text(), sections))
    report.draw(sections, PAGE.with_suffix(".svg"))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:12}{section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="run only these; the others keep their figures")
    parser.add_argument("--cores", type=int, default=2, help="confine everything to this many cores (default: 2)")
    parser.add_argument("--no-write", action="store_true", help="print the figures and leave the docs alone")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if not workloads.RESNET.path.exists():
        parser.error("the models and peer servers are missing; run `python -m benchmarks.setup` first")
    if not Triton.PROGRAM:
        parser.error("there is no Triton to compare with; set TRITONSERVER, as docs/performance.md says")
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[: args.cores])

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers are stopped
    stored, failed = report.load(STORE), []
    for name in args.sections or SECTIONS:
        results, start = report.Results(describe_machine()), time.monotonic()
        if is_disturbed():
            print(f"{name}: the machine is busy", file=sys.stderr)
            results.machine += " **Other work was using the cores, so these figures are unreliable.**"
        try:
            with Arena() as arena:  # new servers, so that a crash costs one section
                SECTIONS[name](arena, results)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        print(f"## {name} ({time.monotonic() - start:.0f} s)", results.text or report.table(results.rows), sep="\n\n")
        print(f"\n{report.table(results.targets)}\n", flush=True)
        stored[name] = results
        if not args.no_write:
            publish({name: stored[name] for name in SECTIONS if name in stored})
    if failed:
        print(f"These sections failed, and keep their old figures: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
