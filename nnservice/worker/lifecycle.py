"""A worker's start: receive a model, load it, and say how that went."""

import contextlib
import gc
import os
import resource
import socket
import threading
from pathlib import Path

from nnservice import engines
from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.engines import Session
from nnservice.errors import InvalidArgument
from nnservice.memory.sealed import Files, SealedFile
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.monitor import Monitor
from nnservice.worker.program import Program
from nnservice.worker.widths import widest

_STACK = 4 << 20


def live(control_fd: int, page_fd: int, budget_fd: int) -> None:
    control = packets.adopt(control_fd)
    words, budget = worker_stats.map_words(page_fd), worker_stats.map_words(budget_fd)
    packets.close_all([page_fd, budget_fd])
    files, load = _receive_model(control)
    _confine(load.max_memory_bytes)
    try:
        if load.purpose == pb.Load.PURPOSE_SUPPORTED_OPERATIONS:
            answers = [answer._asdict() for answer in engines.supported_operations(files, _options(load))]
            _report_loaded(control, service_pb2.SupportedOperations(operations=answers).SerializeToString())
            return
        opener = engines.open_compiled if load.purpose == pb.Load.PURPOSE_COMPILED else engines.open_model
        session = opener(files, _options(load))
        info = _describe(session, load.options)
    except Exception as error:
        packets.send(control, pb.Report(failed=pack_error(error)))
        return
    monitor = Monitor(control, Program(session, load, words, budget))
    gc.freeze()
    _report_loaded(control, info.SerializeToString())
    monitor.run()


def _receive_model(control: socket.socket) -> tuple[Files, pb.Load]:
    files: dict[str, SealedFile] = {}
    while True:
        command, fds = packets.receive(control, pb.Command)
        if command.HasField("load"):
            return files, command.load
        files[command.add_file] = SealedFile(fds[0])


def _confine(memory: int) -> None:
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
        asked.engine, asked.device, asked.precision, asked.threads or 1, load.max_tensor_bytes, widest(load)
    )


def _describe(session: Session, options: service_pb2.ModelOptions) -> service_pb2.ModelInfo:
    if options.max_batch > 1:
        for spec in session.inputs:
            if spec.shape is not None and not (spec.shape and isinstance(spec.shape[0], str)):
                raise InvalidArgument(f"max_batch needs a free first axis, but input {spec.name!r} is {spec}")
    return service_pb2.ModelInfo(
        inputs=[spec.pack() for spec in session.inputs],
        outputs=[spec.pack() for spec in session.outputs],
        engine=session.engine,
        engine_reason=session.reason,
    )


def _report_loaded(control: socket.socket, answer: bytes) -> None:
    with contextlib.closing(SealedFile.of([answer])) as file:
        packets.send(control, pb.Report(loaded=True), [file.fd])
