"""A worker's main thread: it obeys the daemon, starts bursts, and interrupts executions that must stop."""

import contextlib
import gc
import os
import select
import socket
import threading
from queue import SimpleQueue
from time import monotonic_ns

from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.errors import Error, MissedDeadline, ResourceExhausted
from nnservice.memory.sealed import close_files
from nnservice.v1 import execution_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.burst import Burst
from nnservice.worker.pools import Pools
from nnservice.worker.program import Program

_NEVER = 1 << 63


class Monitor:
    def __init__(self, control: socket.socket, program: Program) -> None:
        self._control, self._program, self._words = control, program, program.words
        self._pools = Pools(control)
        self._bursts: dict[int, Burst] = {}
        self._watched: dict[int, Burst] = {}  # by descriptor, until they hang up
        self._ended: SimpleQueue[Burst] = SimpleQueue()
        self._free_slots = list(range(worker_stats.MAX_BURSTS))[::-1]
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        self._next_look = _NEVER
        self._draining = self._exporting = self._garbage = False
        self._epoll = select.epoll()
        self._epoll.register(control, select.EPOLLIN)
        self._epoll.register(self._wakeup, select.EPOLLIN)

    def run(self) -> None:
        while not self._draining or self._bursts or self._exporting:
            timeout = None if self._next_look == _NEVER else min(max(0, self._next_look - monotonic_ns()) / 1e9, 3600)
            ready = {fd for fd, _ in self._epoll.poll(timeout)}
            for fd in ready & self._watched.keys():
                self._unwatch(fd).abandon()
            if self._wakeup in ready:
                os.eventfd_read(self._wakeup)
            while not self._ended.empty():
                self._close(self._ended.get())
            if self._control.fileno() in ready:
                self._obey(*packets.receive(self._control, pb.Command))
            if self._wakeup in ready or monotonic_ns() >= self._next_look:
                self._enforce_deadlines()

    def _obey(self, command: pb.Command, fds: list[int]) -> None:
        match command.WhichOneof("call"):
            case "open_burst":
                self._open(command.open_burst, packets.adopt(fds[0]))
            case "renice" if burst := self._bursts.get(command.renice.id):
                if command.renice.nice < burst.nice:  # a thread cannot rise again, but its successor starts afresh
                    self._stop_reading(burst)
                else:
                    burst.renice(command.renice.nice)
            case "close_burst" if burst := self._bursts.get(command.close_burst):
                burst.abandon()
                self._stop_reading(burst)
            case "attach":
                self._pools.attach(command.attach, fds)
            case "detach":
                self._pools.detach(command.detach)
                self._garbage = True
                for burst in self._bursts.values():
                    if burst.lease == command.detach.lease:
                        burst.forget_released_pools()
            case "ping":
                self._tick()
            case "export":
                self._exporting = True
                threading.Thread(target=self._export, daemon=True).start()
            case "drain":
                self._draining = True
                for burst in self._bursts.values():
                    self._stop_reading(burst)

    def _open(self, terms: pb.Burst, channel: socket.socket) -> None:
        if self._draining:  # it crossed our drain command; its holder will ask again
            self._turn_away(terms, channel)
            return
        try:
            slot = self._free_slots.pop()
            burst = Burst(terms, channel, slot, self._program, self._pools, self._watch)
            self._words[worker_stats.BURSTS + 2 * slot] = terms.id
            self._bursts[terms.id] = self._watched[channel.fileno()] = burst
            self._epoll.register(channel, select.EPOLLRDHUP)
            threading.Thread(target=self._serve, args=[burst], daemon=True).start()
        except (IndexError, RuntimeError):
            refusal = ResourceExhausted(f"the model's worker has no room for more than {len(self._bursts)} bursts")
            with contextlib.suppress(OSError):
                packets.send(channel, execution_pb2.Result(error=pack_error(refusal)), flags=socket.MSG_DONTWAIT)
            if terms.id in self._bursts:
                self._close(self._bursts[terms.id])
            else:
                self._turn_away(terms, channel)

    def _turn_away(self, terms: pb.Burst, channel: socket.socket) -> None:
        channel.close()
        packets.send(self._control, pb.Report(burst_closed=terms.id))

    def _serve(self, burst: Burst) -> None:
        try:
            burst.serve()
        finally:
            self._ended.put(burst)
            os.eventfd_write(self._wakeup, 1)

    def _close(self, burst: Burst) -> None:
        if burst.channel.fileno() in self._watched:
            self._unwatch(burst.channel.fileno())
        burst.channel.close()
        del self._bursts[burst.id]
        self._free_slots.append(burst.slot)
        packets.send(self._control, pb.Report(burst_closed=burst.id))

    def _unwatch(self, fd: int) -> Burst:
        self._epoll.unregister(fd)
        return self._watched.pop(fd)

    def _stop_reading(self, burst: Burst) -> None:
        if burst.close_when_idle() and burst.channel.fileno() in self._watched:
            self._unwatch(burst.channel.fileno())  # or we would take our own shutdown for a cancellation

    def _watch(self, deadline: int) -> None:
        if deadline < self._next_look:
            os.eventfd_write(self._wakeup, 1)

    def _enforce_deadlines(self) -> None:
        self._next_look = soonest = _NEVER  # first, so that a deadline set during the scan wakes us again
        for burst in self._bursts.values():
            started, deadline = burst.started, burst.deadline
            if deadline > monotonic_ns():
                soonest = min(soonest, deadline)
            elif deadline:
                burst.interrupt(MissedDeadline("the deadline passed before the execution finished"), started)
        self._next_look = soonest

    def _tick(self) -> None:
        self._words[worker_stats.HEARTBEAT] += 1
        limit = self._program.load.max_execution_seconds
        for burst in self._bursts.values():
            if (started := burst.started) and monotonic_ns() - started > limit * 1e9:
                burst.interrupt(MissedDeadline(f"the execution ran past {limit:g} s (--max-execution-time)"), started)
        if self._garbage:  # a traceback's cycle may still pin a released pool
            self._garbage = False
            gc.collect()

    def _export(self) -> None:
        files = {}
        with contextlib.suppress(Error, OSError, MemoryError):  # the daemon then stores the source
            files = dict(self._program.session.export() or {})
        try:
            exported = pb.Report.Export(files=list(files))
            packets.send(self._control, pb.Report(exported=exported), [file.fd for file in files.values()])
        finally:
            close_files(files)
            self._exporting = False
            os.eventfd_write(self._wakeup, 1)
