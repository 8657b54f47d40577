"""`InferenceSession` against ONNX Runtime's own: `python -m benchmarks.session [time|memory]`.

The times need tools/testbeds/libraries.sh, and the memory needs MiniLM in .testbeds/models.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.timing import settle
from benchmarks.workloads import MINILM, ROOT
from nnservice.client.private import private_daemon

BACKENDS = ("onnxruntime", "nnservice")
PROGRAMS = {"rapidocr": "RapidOCR, one page", "piper": "piper-tts, one sentence", "skl2onnx": "a forest, 898 rows"}
SECONDS, WEB_WORKERS = 6, 8

WEB_WORKER = """
import sys, numpy as np, onnxruntime
if sys.argv[2] == "nnservice":
    import nnservice
    onnxruntime.InferenceSession = nnservice.InferenceSession
session = onnxruntime.InferenceSession(sys.argv[1])
for _ in range(5):
    session.run(None, {each.name: np.ones((1, 32), np.int64) for each in session.get_inputs()})
print(flush=True)
sys.stdin.read()
"""


def start(stack: contextlib.ExitStack, *command: object, **variables: str) -> subprocess.Popen[str]:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return stack.enter_context(subprocess.Popen([sys.executable, *map(str, command)], env=environment, **pipes))


def times() -> None:
    print("| Program | ONNX Runtime, ms | nnservice, ms | Ratio |\n| --- | ---: | ---: | ---: |")
    for program, title in PROGRAMS.items():
        with contextlib.ExitStack() as stack:
            processes = [start(stack, ROOT / "tools/testbeds/libraries.py", program, each) for each in BACKENDS]
            for process in processes:
                process.stdout.readline()
            samples, end = [[], []], time.monotonic() + SECONDS
            while time.monotonic() < end:
                for process, own in zip(processes, samples, strict=True):
                    settle()
                    for _ in range(4):
                        print(file=process.stdin, flush=True)
                    own += [float(process.stdout.readline()) for _ in range(4)][1:]
        theirs, ours = (statistics.median(own[len(own) // 3 :]) * 1e3 for own in samples)
        print(f"| {title} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |", flush=True)


def footprint() -> float:
    """Megabytes of all our descendants: their shares of mapped pages, and each file in memory that they hold, once."""
    total, files = 0, {}
    for process in psutil.Process().children(recursive=True):
        total += sum(area.pss for area in process.memory_maps() if "memfd:" not in area.path)
        for folder in ("fd", "map_files"):
            for link in Path(f"/proc/{process.pid}/{folder}").iterdir():
                with contextlib.suppress(OSError):
                    if "memfd:" in os.readlink(link):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return (total + sum(files.values())) / 1e6


def memory() -> None:
    print(f"| {WEB_WORKERS} processes with MiniLM | MB in all |\n| --- | ---: |")
    for backend, title in zip(BACKENDS, ("each with ONNX Runtime", "sharing a daemon, which is counted"), strict=True):
        with contextlib.ExitStack() as stack:
            target = stack.enter_context(private_daemon()) if backend == "nnservice" else ""
            command = ("-c", WEB_WORKER, MINILM.path, backend)
            for process in [start(stack, *command, NNSERVICE_TARGET=target) for _ in range(WEB_WORKERS)]:
                process.stdout.readline()
            print(f"| {title} | {footprint():,.0f} |", flush=True)


if __name__ == "__main__":
    for name, measure in (("time", times), ("memory", memory)):
        if name in sys.argv or not sys.argv[1:]:
            measure()
            print()
