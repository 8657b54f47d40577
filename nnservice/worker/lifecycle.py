"""A worker's start: receive a model, load it, and say how that went."""

import contextlib
import gc
import os
import resource
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from nnservice import engines
from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.engines import Session
from nnservice.memory.sealed import Files, SealedFile
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.batching import judge
from nnservice.worker.control import Controller
from nnservice.worker.tuner import max_threads

_STACK = 4 << 20


def live(control_fd: int, stats_fd: int, confine: Callable[[str], None]) -> None:
    """`confine` takes the model's device. The model's files are not read before it has returned."""
    control = packets.adopt(control_fd)
    words = worker_stats.map_words(stats_fd)
    os.close(stats_fd)
    files, load = _receive_model(control)
    _limit_resources(load.max_memory_bytes)
    try:
        confine(load.options.device)
        if load.purpose == pb.Load.PURPOSE_SUPPORTED_OPERATIONS:
            answers = [answer._asdict() for answer in engines.supported_operations(files, _options(load))]
            _report_loaded(control, service_pb2.SupportedOperations(operations=answers).SerializeToString())
            return
        if load.purpose == pb.Load.PURPOSE_INSPECTION:
            _report_loaded(control, engines.inspect(files, _options(load), load.inspect))
            return
        opener = engines.open_compiled if load.purpose == pb.Load.PURPOSE_COMPILED else engines.open_model
        session = opener(files, _options(load))
        verdict = judge(session, load, files)
        controller = Controller(control, session, verdict, load, words)
    except Exception as error:
        packets.send(control, pb.Report(failed=pack_error(error)))
        return
    gc.freeze()
    _report_loaded(control, _describe(session, verdict.warnings).SerializeToString())
    controller.run()


def _receive_model(control: socket.socket) -> tuple[Files, pb.Load]:
    files: dict[str, SealedFile] = {}
    while True:
        command, fds = packets.receive(control, pb.Command)
        if command.HasField("load"):
            return files, command.load
        files[command.add_file] = SealedFile(fds[0])


def _limit_resources(memory: int) -> None:
    """A model that wants too much gets an allocation error; if the machine runs out first, we die before the daemon."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (memory if hard < 0 else min(memory, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold clients' tensors
    threading.stack_size(_STACK)
    with contextlib.suppress(OSError):
        Path(f"/proc/{os.getpid()}/oom_score_adj").write_text("1000")


def _options(load: pb.Load) -> engines.Options:
    asked = load.options
    return engines.Options(
        engine=asked.engine,
        device=asked.device,
        precision=asked.precision,
        threads=asked.threads or 1,
        max_tensor_bytes=load.max_tensor_bytes,
        width=max_threads(load),
        signature=asked.signature,
        tolerance=asked.tolerance,
    )


def _describe(session: Session, warnings: tuple[str, ...]) -> service_pb2.ModelInfo:
    return service_pb2.ModelInfo(
        inputs=[spec.pack() for spec in session.inputs],
        outputs=[spec.pack() for spec in session.outputs],
        engine=session.engine,
        engine_reason=session.reason,
        warnings=[*session.warnings, *warnings],
        metadata=session.metadata,
        precision=session.precision,
        variables=[spec.pack() for spec in session.variables],
        hidden_state=session.hidden_state,
    )


def _report_loaded(control: socket.socket, answer: bytes) -> None:
    with contextlib.closing(SealedFile.of([answer])) as file:
        packets.send(control, pb.Report(loaded=True), [file.fd])
