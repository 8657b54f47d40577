"""One worker process, as the daemon sees it: a control socket, a page of counters, and a cause of death."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from time import monotonic, monotonic_ns
from typing import NamedTuple, Protocol

import numpy as np

from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import unpack_error
from nnservice.daemon.settings import Settings
from nnservice.errors import Error, MissedDeadline, WorkerLost
from nnservice.memory.sealed import Files, SealedFile
from nnservice.numerics.elements import Array
from nnservice.v1 import worker_pb2 as pb


class Death(NamedTuple):
    cause: str  # one of CAUSES
    reason: str
    verdicts: dict[int, Error]
    """For the bursts that brought it about. The others' executions are to be repeated."""

    @property
    def is_models_fault(self) -> bool:
        return self.cause in ("crash", "hang")


_PROMPT_EXIT = 1.0
CAUSES = ("stop", "crash", "hang", "overrun", "pool")


class Listener(Protocol):
    def lend_pool(self, worker: "Worker", key: pb.PoolKey) -> None: ...

    def burst_closed(self, burst: int) -> None: ...


class Worker:
    def __init__(self, pid: int, control: socket.socket, words: Array, seat: int, model: str, name: str) -> None:
        self.pid, self.words, self.seat, self.model, self.name = pid, words, seat, model, name
        self._control = control
        self.order = threading.RLock()
        """Held by whoever must decide something and tell the worker of it before anyone else does."""
        self.loaded: Future[bytes] = Future()
        self.exported: Future[Files] = Future()
        self.death: Future[Death] = Future()
        self.stopping_since: float | None = None
        self._ready_at = self._answered_at = self._computed_at = monotonic()
        self._heartbeat, self._cpu = 0, ""
        self._killed: Death | None = None
        self._kill_lock = threading.Lock()
        self._reaping = False

    @property
    def usable(self) -> bool:
        return self.stopping_since is None and self._killed is None and not self._reaping

    @property
    def busy(self) -> bool:
        return not self.loaded.done() or any(
            map(self.words.item, (worker_stats.RUNNING, worker_stats.QUEUED, worker_stats.FENCED))
        )

    @property
    def leaving(self) -> bool:
        """Whether its seat is about to be free. One that is slow to drain does not count."""
        return not self.usable and monotonic() - (self.stopping_since or monotonic()) < _PROMPT_EXIT

    @property
    def age(self) -> float:
        """Seconds since it loaded its model."""
        return monotonic() - self._ready_at if self.loaded.done() else 0

    @property
    def idle_for(self) -> float:
        return 0 if self.busy else min(self.age, (monotonic_ns() - self.words.item(worker_stats.LAST_USED)) / 1e9)

    @property
    def counters(self) -> Array:
        """A row for clients' own bursts, and one for relayed calls."""
        return self.words[worker_stats.COUNTERS : worker_stats.BURSTS].reshape(2, worker_stats.BLOCK)

    @property
    def successes(self) -> int:
        return int(self.counters[:, worker_stats.BUCKETS :].sum())

    def send(self, command: pb.Command, fds: Sequence[int] = (), flags: int = 0) -> bool:
        try:
            packets.send(self._control, command, fds, flags)
        except OSError:
            return False
        return True

    def stop(self) -> None:
        """Let it finish what it has accepted, and exit."""
        if self.stopping_since is None:
            self.stopping_since = monotonic()
            if not self.loaded.done():
                self.kill("stop", "was stopped while it loaded the model")
            self.send(pb.Command(drain=True))

    def kill(self, cause: str, reason: str, verdicts: dict[int, Error] | None = None) -> None:
        with self._kill_lock, contextlib.suppress(ProcessLookupError):
            if not self._reaping:
                self._killed = self._killed or Death(cause, reason, verdicts or {})
                os.kill(self.pid, signal.SIGKILL)

    def examine(self, settings: Settings) -> None:
        """Kill it if it has overrun or hangs. This never blocks."""
        now, late = monotonic(), self._overrun(settings.kill_grace)
        if (beat := self.words.item(worker_stats.HEARTBEAT)) != self._heartbeat:
            self._heartbeat, self._answered_at, self._computed_at = beat, now, now
        elif (cpu := self._cpu_time()) != self._cpu:  # an engine that holds the interpreter's lock cannot answer
            self._cpu, self._computed_at = cpu, now
        limit = settings.max_execution_time if self.loaded.done() else settings.max_prepare_time
        if late:
            verdict = MissedDeadline("the execution overran and could not be cancelled, so its worker was replaced")
            self.kill("overrun", "was killed to end an overrun", dict.fromkeys(late, verdict))
        elif now - self._computed_at > settings.hang_timeout:
            self.kill("hang", f"hung for {settings.hang_timeout:g} s")
        elif now - self._answered_at > limit + settings.hang_timeout:
            self.kill("hang", f"did not answer for {limit:g} s")
        elif self.stopping_since is not None and now - self.stopping_since > settings.drain_timeout:
            self.kill("stop", f"did not finish within {settings.drain_timeout:g} s of being stopped")
        elif self.loaded.done():
            self.send(pb.Command(ping=True), flags=socket.MSG_DONTWAIT)

    def listen(self, listener: Listener, reap: Callable[[int], int]) -> Death:
        """Handle its reports for as long as it lives."""
        with contextlib.suppress(OSError):
            while True:
                self._handle(listener, *packets.receive(self._control, pb.Report))
        with self._kill_lock, contextlib.suppress(ProcessLookupError):
            self._reaping = True
            os.kill(self.pid, signal.SIGKILL)
        death = self._explain(reap(self.pid))
        if not self.loaded.done():
            self.loaded.set_exception(WorkerLost(f"the worker {death.reason}, before the model was ready"))
        if not self.exported.done():
            self.exported.set_result({})
        self._control.close()
        return death

    def _handle(self, listener: Listener, report: pb.Report, fds: list[int]) -> None:
        match report.WhichOneof("news"):
            case "loaded":
                self._ready_at = self._answered_at = monotonic()
                with contextlib.closing(SealedFile(fds[0])) as file:
                    self.loaded.set_result(b"".join(file.chunks()))
            case "failed":
                self.stopping_since = monotonic()
                self.loaded.set_exception(unpack_error(report.failed))
            case "need_pool":
                listener.lend_pool(self, report.need_pool)
            case "burst_closed":
                listener.burst_closed(report.burst_closed)
            case "exported":
                self.exported.set_result(dict(zip(report.exported.files, map(SealedFile, fds), strict=True)))

    def _explain(self, code: int) -> Death:
        if self._killed:
            death = self._killed
        elif code == 0:
            death = Death("stop", "was stopped", {})
        elif code == -signal.SIGBUS:
            death = Death("pool", "got SIGBUS: a pool's file was truncated, or its disk failed", {})
        elif code == -signal.SIGKILL:
            death = Death("crash", "was killed (SIGKILL), perhaps for want of memory", {})
        else:
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            death = Death("crash", f"crashed with {how}", {})
        if (alone := int(self.words[worker_stats.ALONE])) and death.cause not in ("stop", "overrun"):
            death.verdicts.setdefault(
                alone, WorkerLost(f"while it ran this execution alone, the worker {death.reason}")
            )
        return death

    def _overrun(self, grace: float) -> list[int]:
        """The bursts whose executions should have stopped more than `grace` seconds ago."""
        if not np.count_nonzero(self.words[worker_stats.BURSTS + 1 :: 2]):
            return []
        ids, dues = self.words[worker_stats.BURSTS :].reshape(-1, 2).T.copy()
        return list(map(int, ids[(dues > 0) & (dues < monotonic_ns() - int(grace * 1e9))]))

    def _cpu_time(self) -> str:
        try:
            return " ".join(Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13])
        except OSError:
            return ""


def read_page(fd: int) -> Array:
    return np.frombuffer(worker_stats.map_words(fd), np.int64)
