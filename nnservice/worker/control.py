"""A worker's main thread. It obeys the daemon and notices hang-ups, and never runs the model."""

import contextlib
import functools
import gc
import select
import socket
import threading
from time import monotonic_ns

from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.engines import Session
from nnservice.errors import Error, MissedDeadline, ResourceExhausted
from nnservice.memory.sealed import close_files
from nnservice.v1 import execution_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.batching import Verdict
from nnservice.worker.channels.base import Channel
from nnservice.worker.channels.pipelined import PipelinedChannel
from nnservice.worker.channels.serial import SerialChannel
from nnservice.worker.loop import Loop
from nnservice.worker.service import ModelService
from nnservice.worker.threads import Level


class Controller:
    def __init__(
        self, daemon: socket.socket, session: Session, verdict: Verdict, load: pb.Load, words: memoryview
    ) -> None:
        self._daemon, self._session, self._load, self._words = daemon, session, load, words
        self._verdict, self._loop = verdict, Loop()
        self._service = ModelService(session, verdict.batcher(load), load, words, self._loop, self._report)
        self._channels: dict[int, Channel] = {}
        self._draining = self._exporting = self._garbage = False
        self._loop.watch(daemon.fileno(), select.EPOLLIN, lambda: self._obey(*packets.receive(daemon, pb.Command)))

    def run(self) -> None:
        while not self._draining or self._channels or self._exporting:
            self._loop.run_once()

    def _report(self, report: pb.Report) -> None:
        """From any thread. If the daemon has gone, the main thread will see that."""
        with contextlib.suppress(OSError):
            packets.send(self._daemon, report, flags=socket.MSG_DONTWAIT if report.HasField("notable") else 0)

    def _obey(self, command: pb.Command, fds: list[int]) -> None:
        match command.WhichOneof("call"):
            case "open_burst":
                self._open(command.open_burst, packets.adopt(fds[0]))
            case "renice" if channel := self._channels.get(command.renice.id):
                with contextlib.suppress(OSError, RuntimeError):  # with no room for more threads, it keeps its level
                    channel.renice(command.renice.nice)
            case "close_burst" if channel := self._channels.get(command.close_burst):
                channel.hang_up()
            case "attach":
                self._service.pools.attach(command.attach, fds)
            case "detach" if pool := self._service.pools.detach(command.detach):
                self._service.bindings.drop_users(pool)
                self._garbage = True
            case "ping":
                self._tick(command.ping.crowded)
            case "export":
                self._exporting = True
                threading.Thread(target=self._export, daemon=True).start()
            case "drain":
                self._draining = True
                for channel in self._channels.values():
                    channel.drain()

    def _open(self, burst: pb.Burst, peer: socket.socket) -> None:
        if self._draining:  # it crossed our drain command; its holder will ask again
            self._turn_away(burst, peer)
            return
        kind = PipelinedChannel if burst.pipelined else SerialChannel
        channel = kind(burst, peer, self._service, lambda it: self._loop.call_soon(functools.partial(self._forget, it)))
        if len(self._channels) < worker_stats.MAX_BURSTS:
            with contextlib.suppress(OSError, RuntimeError):
                channel.open()
                self._channels[burst.id] = channel
                self._loop.watch(channel.fd, select.EPOLLRDHUP | select.EPOLLONESHOT, channel.peer_shut_down)
                return
        refusal = ResourceExhausted(f"the model's worker has no room for more than {len(self._channels)} bursts")
        with contextlib.suppress(OSError):
            packets.send(peer, execution_pb2.Result(error=pack_error(refusal)))
        self._turn_away(burst, peer)

    def _turn_away(self, burst: pb.Burst, peer: socket.socket) -> None:
        peer.close()
        self._report(pb.Report(burst_closed=burst.id))

    def _forget(self, channel: Channel) -> None:
        self._loop.unwatch(channel.fd)
        del self._channels[channel.id]
        self._report(pb.Report(burst_closed=channel.id))

    def _tick(self, crowded: bool) -> None:
        """The daemon pings us every few seconds at the least."""
        self._words[worker_stats.HEARTBEAT] += 1
        service, limit = self._service, self._load.max_execution_seconds
        too_old = monotonic_ns() - limit * 1e9
        for channel in self._channels.values():
            for job in list(channel.jobs.values()):
                if job.arrived < too_old:
                    service.interrupt(job, MissedDeadline(f"the execution ran past {limit:g} s (--max-execution-time)"))
        service.flush()
        with service.scheduler.lock:
            for nice, level in list(service.scheduler.levels.items()):
                if nice and isinstance(level, Level) and level.retire_if_unused():
                    del service.scheduler.levels[nice]
        if self._garbage:  # a traceback's cycle may still pin a released pool
            self._garbage = False
            gc.collect()
        service.tick(crowded)

    def _export(self) -> None:
        files = {}
        with contextlib.suppress(Error, OSError, MemoryError):  # the daemon then stores the source
            files = dict(self._session.export() or {})
            files |= self._verdict.export() if files else {}
        try:
            exported = pb.Report.Export(files=list(files))
            packets.send(self._daemon, pb.Report(exported=exported), [file.fd for file in files.values()])
        finally:
            close_files(files)
            self._exporting = False
            self._loop.call_soon(lambda: None)
