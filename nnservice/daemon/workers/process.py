"""One worker process, as the daemon sees it: a control socket, its counters, and a cause of death.

A worker runs native parsers on files from anyone, so nothing that it says is believed without a check.
"""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, monotonic_ns
from typing import NamedTuple, Protocol

import numpy as np

from nnservice.channel import packets
from nnservice.channel import worker_stats as stats
from nnservice.channel.wire import unpack_error
from nnservice.daemon.settings import Settings
from nnservice.errors import Error, MissedDeadline, WorkerLost
from nnservice.memory.pool import storage_error
from nnservice.memory.sealed import Files, SealedFile, is_frozen
from nnservice.numerics.elements import Array
from nnservice.v1 import worker_pb2 as pb

CAUSES = ("stop", "crash", "hang", "overrun", "pool")

_MAX_ANSWER = 64 << 20  # bytes of a model's description
_MAX_BACKLOG = 32768  # commands that a worker has not read; more than all the pools that it could be told to drop
_LARGEST_COUNT = 1 << 53  # so that sums over workers cannot overflow


class Death(NamedTuple):
    cause: str  # one of CAUSES
    reason: str
    verdicts: dict[int, Error]
    """The error for each burst that caused it. The executions of other bursts are to be repeated."""

    @property
    def is_models_fault(self) -> bool:
        return self.cause in ("crash", "hang")


class Listener(Protocol):
    def lend_pool(self, worker: "Worker", key: pb.PoolKey) -> None: ...

    def burst_closed(self, worker: "Worker", burst: int) -> None: ...

    def notable_execution(self, worker: "Worker", notable: pb.Report.Notable) -> None: ...

    def worker_died(self, worker: "Worker", death: Death) -> None: ...


class Identity(NamedTuple):
    """What a worker's model is called."""

    id: str
    name: str = ""
    """Its name in --models."""
    label: str = ""
    """Its name in metrics."""

    @property
    def lineage(self) -> str:
        """What all versions of a served model have in common."""
        return f"name:{self.name}" if self.name else self.id

    @property
    def short(self) -> str:
        return self.label or self.id[:12]

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.label!r}" if self.label else self.id[:12]


class Worker:
    def __init__(self, pid: int, control: socket.socket, words: Array, model: Identity, listener: Listener) -> None:
        self.pid, self.words, self.model, self._listener = pid, words, model, listener
        self._control, self._loop = control, asyncio.get_running_loop()
        self._backlog = deque[tuple[bytes, list[int]]]()
        self.loaded: asyncio.Future[bytes | Error] = self._loop.create_future()
        self.exported: asyncio.Future[Files] | None = None
        self.hung_up: asyncio.Future[None] = self._loop.create_future()
        self.death: asyncio.Future[Death] = self._loop.create_future()
        self.stopping_since: float | None = None
        self.wanted_at = 0.0
        """When a channel to it was last opened."""
        self._ready_at = self._answered_at = self._computed_at = monotonic()
        self._heartbeat, self._cpu, self._busy_time = 0, "", 0
        self._killed: Death | None = None
        control.setblocking(False)
        self._loop.add_reader(control, self._read)

    @property
    def usable(self) -> bool:
        return self.stopping_since is None and self._killed is None and not self.hung_up.done()

    @property
    def busy(self) -> bool:
        return not self.loaded.done() or any(map(self.words.item, (stats.RUNNING, stats.QUEUED, stats.FENCED)))

    @property
    def age(self) -> float:
        """Seconds since it loaded its model."""
        return monotonic() - self._ready_at if self.loaded.done() else 0

    @property
    def idle_for(self) -> float:
        since_use: float = (monotonic_ns() - self.words.item(stats.LAST_USED)) / 1e9
        return 0 if self.busy else max(0, min(self.age, since_use))

    @property
    def counters(self) -> Array:
        """A row for clients' own bursts, and one for relayed calls."""
        counters: Array = self.words[stats.COUNTERS : stats.BURSTS].reshape(2, stats.BLOCK).clip(0, _LARGEST_COUNT)
        return counters

    @property
    def successes(self) -> int:
        return int(self.counters[:, stats.BUCKETS :].sum())

    @property
    def relayed_runs(self) -> int:
        return int(self.counters[1, stats.BATCH_SIZE + 1 : stats.BATCH_SIZE + stats.HISTOGRAM].sum())

    @property
    def memory(self) -> int:
        """Resident bytes, apart from the pools and libraries that it shares."""
        with contextlib.suppress(OSError):
            _, resident, shared, *_ = map(int, Path(f"/proc/{self.pid}/statm").read_text().split())
            return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
        return 0

    def send(self, command: pb.Command, fds: Sequence[int] = ()) -> None:
        """This never waits, and the caller keeps its descriptors. What a dead worker was sent is lost."""
        packet = command.SerializeToString()
        if not self.hung_up.done() and (self._backlog or not self._try_send(packet, fds)):
            try:
                if len(self._backlog) >= _MAX_BACKLOG:
                    raise ConnectionError
                self._backlog.append((packet, copies := list[int]()))
                copies.extend(map(os.dup, fds))
                self._loop.add_writer(self._control, self._send_backlog)
            except OSError:
                self.kill("hang", "did not read its commands")

    def export(self) -> asyncio.Future[Files]:
        """The model's compiled form, for the caller to close. It has no files if there is none."""
        self.exported = exported = self._loop.create_future()
        if self.hung_up.done():
            exported.set_result({})
        self.send(pb.Command(export=True))
        return exported

    def stop(self) -> None:
        """Let it finish what it has accepted, and exit."""
        if self.stopping_since is None:
            self.stopping_since = monotonic()
            if not self.loaded.done():
                self.kill("stop", "was stopped while it loaded the model")
            self.send(pb.Command(drain=True))

    def kill(self, cause: str, reason: str, verdicts: dict[int, Error] | None = None) -> None:
        if not self.hung_up.done():  # after that it is reaped, and its pid may be another's
            self._killed = self._killed or Death(cause, reason, verdicts or {})
            self._signal()

    def share_of_time(self, seconds: float) -> float:
        """The part of the time since the last call in which its engine ran. It can claim no more than all of it."""
        earlier, self._busy_time = self._busy_time, self.words.item(stats.BUSY)
        return min(max(0, (self._busy_time - earlier) / 1e9 / seconds), 1)

    def examine(self, settings: Settings, crowded: bool) -> None:
        """Kill it if it has overrun or hangs."""
        now, late = monotonic(), self._overrun(settings.kill_grace)
        if (beat := self.words.item(stats.HEARTBEAT)) != self._heartbeat and self.loaded.done():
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
        elif self.loaded.done() and not self._backlog:
            self.send(pb.Command(ping=pb.Ping(crowded=crowded)))

    def explain(self, exit_code: int) -> Death:
        """Once it has been reaped. Whoever still waits for its model is told."""
        if self._killed:
            death = self._killed
        elif exit_code == 0 and self.stopping_since is not None:
            death = Death("stop", "was stopped", {})
        elif exit_code == -signal.SIGBUS:
            death = Death("pool", "got SIGBUS: a pool's file was truncated, or its disk failed", {})
        elif exit_code == -signal.SIGKILL:
            death = Death("crash", "was killed (SIGKILL), perhaps for want of memory", {})
        else:
            how = f"signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"exit code {exit_code}"
            death = Death("crash", f"crashed with {how}", {})
        if (alone := int(self.words[stats.ALONE])) and death.cause not in ("stop", "overrun"):
            verdict = WorkerLost(f"while it ran this execution alone, the worker {death.reason}")
            death.verdicts.setdefault(alone, verdict)
        if not self.loaded.done():
            self.loaded.set_result(WorkerLost(f"the worker {death.reason}, before the model was ready"))
        return death

    def _try_send(self, packet: bytes, fds: Sequence[int]) -> bool:
        try:
            packets.send(self._control, packet, fds)
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        except OSError as error:  # too many descriptors in flight, for one
            self.kill("stop", f"could not be sent a command: {error.strerror}")
        return True

    def _send_backlog(self) -> None:
        while self._backlog and self._try_send(*self._backlog[0]):
            packets.close_all(self._backlog.popleft()[1])
        if not self._backlog:
            self._loop.remove_writer(self._control)

    def _read(self) -> None:
        try:
            report, fds = packets.receive(self._control, pb.Report)
        except BlockingIOError:
            return
        except packets.OutOfDescriptors as error:
            self.kill("stop", "sent files for which the daemon had no descriptors")
            if not self.loaded.done():
                self.stopping_since = monotonic()
                self.loaded.set_result(storage_error("load the model", error))
            return
        except OSError:
            self._hang_up()
            return
        try:
            if not self._handle(report, fds):
                self.kill("crash", "broke its protocol with the daemon")
        finally:
            packets.close_all(fds)

    def _handle(self, report: pb.Report, fds: list[int]) -> bool:
        """Whether the report was one that the worker may make now."""
        # Sealed, so that reading cannot block and what was read stays true.
        sealed = all(is_frozen(fd) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY for fd in fds)
        match report.WhichOneof("news"):
            case "loaded" if not self.loaded.done() and sealed and len(fds) == 1:
                if (size := os.fstat(fds[0]).st_size) > _MAX_ANSWER:
                    return False
                self._ready_at = self._answered_at = monotonic()
                self.loaded.set_result(os.pread(fds[0], size, 0))
            case "failed" if not self.loaded.done():
                self.stopping_since = monotonic()
                self.loaded.set_result(unpack_error(report.failed))
            case "exported" if self.exported and not self.exported.done():
                names = report.exported.files
                if not sealed or not len(fds) == len(names) == len(set(names)):
                    return False
                self.exported.set_result({name: SealedFile(fds.pop(0)) for name in names})
            case "need_pool":
                self._listener.lend_pool(self, report.need_pool)
            case "burst_closed":
                self._listener.burst_closed(self, report.burst_closed)
            case "notable":
                self._listener.notable_execution(self, report.notable)
            case _:
                return False
        return True

    def _hang_up(self) -> None:
        self._signal()
        self._loop.remove_reader(self._control)
        self._loop.remove_writer(self._control)
        self._control.close()
        while self._backlog:
            packets.close_all(self._backlog.pop()[1])
        if self.exported and not self.exported.done():
            self.exported.set_result({})
        self.hung_up.set_result(None)

    def _signal(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def _overrun(self, grace: float) -> list[int]:
        """The bursts whose executions should have stopped more than `grace` seconds ago."""
        if not np.count_nonzero(self.words[stats.BURSTS + 1 :: 2]):
            return []
        ids, dues = self.words[stats.BURSTS :].reshape(-1, 2).T.copy()
        return list(map(int, ids[(dues > 0) & (dues < monotonic_ns() - int(grace * 1e9))]))

    def _cpu_time(self) -> str:
        try:
            return " ".join(Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13])
        except OSError:
            return ""
