"""The execution loop. Each burst channel has a thread, which takes a request, runs it and replies."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from time import monotonic_ns

from google.protobuf.message import DecodeError

from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.errors import Cancelled, Error, InvalidArgument, MissedDeadline
from nnservice.memory import fences
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import worker_pb2
from nnservice.worker.binding import Binding
from nnservice.worker.gate import Turn
from nnservice.worker.pools import Pools
from nnservice.worker.program import Program
from nnservice.worker.responder import Responder

_EVERY_CORE = pb.Result(took_every_core=True).SerializeToString()
_MAX_BINDINGS = 256
_MAX_PRIVATE_BYTES = 256 << 20


class Burst:
    def __init__(
        self,
        terms: worker_pb2.Burst,
        channel: socket.socket,
        slot: int,
        program: Program,
        pools: Pools,
        watch: Callable[[int], None],
    ) -> None:
        """`watch` has the monitor look at `deadline` no later than the given time."""
        self.id, self.lease, self.channel, self.slot = terms.id, terms.lease, channel, slot
        self._program, self._pools, self._watch = program, pools, watch
        self._words = program.words
        self._counters = worker_stats.COUNTERS + worker_stats.BLOCK * terms.relayed
        self._due = worker_stats.BURSTS + 2 * slot + 1
        self._turn = Turn(terms.id, terms.nice)
        self._lock = threading.Lock()  # between the burst's thread and the monitor
        self._bindings: dict[bytes, Binding] = {}
        self._times = (0, 0, 0)  # of the last execution: admitted, engine started, engine stopped
        self._fence_interrupt = -1
        self._abandoned = self._closing = self.took_every_core = False
        self._thread = 0
        self.started = self.deadline = 0

    def serve(self) -> None:
        """For as long as the channel is open."""
        self._thread = threading.get_native_id()
        self.renice(self._turn.nice)
        responder = Responder(self.channel, self._program.polls, self)
        with contextlib.suppress(OSError, DecodeError):
            responder.serve(greeting=pb.Result(burst=self.id).SerializeToString())
        self._bindings = {}

    def interrupt(self, reason: Error, started: int) -> None:
        """From the monitor: stop the execution that began at `started`. The daemon kills us if it does not stop."""
        with self._lock:
            if not started or started != self.started or self._turn.interruption:
                return
            self._turn.interruption, self.deadline = reason, 0
            self._words[self._due] = monotonic_ns()
            self._program.gate.withdraw(self._turn)
            if run := self._turn.running:
                run.cancel()
            if self._fence_interrupt >= 0:
                os.eventfd_write(self._fence_interrupt, 1)

    def abandon(self) -> None:
        self._abandoned = True
        self.interrupt(Cancelled("the execution was cancelled"), self.started)

    def close_when_idle(self) -> bool:
        """Answer what has been sent, and take no more: the peer's next send fails, and it opens another channel.

        True if the channel was shut now. One that is in use is left until the reply, so that it can be cancelled.
        """
        with self._lock:
            self._closing = True
            if not self.started:
                self.channel.shutdown(socket.SHUT_RD)
            return not self.started

    @property
    def nice(self) -> int:
        return self._turn.nice

    def renice(self, nice: int) -> None:
        self._turn.nice = nice
        if nice and self._thread:
            with contextlib.suppress(OSError):  # the thread may have ended
                os.setpriority(os.PRIO_PROCESS, self._thread, os.getpriority(os.PRIO_PROCESS, os.getpid()) + nice)

    def forget_released_pools(self) -> None:
        with self._lock:
            self._bindings = {
                key: binding
                for key, binding in self._bindings.items()
                if not any(pool.released for pool in binding.pools)
            }

    def doorbell(self, message: bytes) -> memoryview | None:
        binding = self._bindings.get(message)
        return binding.bell if binding and not self._closing else None

    def answer(self, message: bytes) -> bytes:
        self.started = started = monotonic_ns()
        turn, words, failure = self._turn, self._words, -1
        try:
            if self._abandoned:
                raise ConnectionAbortedError
            binding = self._bindings.get(message)
            if binding is not None:
                reply = self._execute(binding)
            else:
                binding, reply = self._interpret(pb.Execution.FromString(message))
            if binding is not None and binding.insufficient:
                failure = pb.Error.KIND_OUTPUT_INSUFFICIENT_SIZE
        except (DecodeError, ConnectionError):
            raise
        except Exception as error:
            packed = pack_error(turn.interruption or error)
            binding, reply, failure = None, pb.Result(error=packed).SerializeToString(), packed.kind
        finally:
            with self._lock:
                self.started = self.deadline = words[self._due] = 0
                if self._closing:
                    self.channel.shutdown(socket.SHUT_RD)
                if turn.interruption:
                    turn.interruption = None
                    self._bindings = {}  # a cancelled run is never used again
        words[worker_stats.LAST_USED] = now = monotonic_ns()
        if failure >= 0:
            words[self._counters + worker_stats.ERRORS + failure] += 1
        elif binding is not None:
            words[self._counters + worker_stats.BUCKETS + (now - started).bit_length()] += 1
            words[self._counters + worker_stats.LATENCY_SUM] += now - started
        return reply

    def _interpret(self, request: pb.Execution) -> tuple[Binding | None, bytes]:
        """A request that is new, or has terms. The binding is returned only if it ran."""
        if request.collect:
            raise InvalidArgument("`collect` must be the only field of its packet")
        control = pb.Control()
        control.CopyFrom(request.control)
        request.ClearField("control")
        if control.loop_timeout_ns:
            request.control.loop_timeout_ns = control.loop_timeout_ns
        fds = packets.receive_packet(self.channel)[1] if control.fenced else []
        try:
            if control.fenced and not fds:
                raise InvalidArgument("a fenced execution needs a descriptor to signal")
            deadline = self.started + min(control.timeout_ns, 1 << 60) if control.timeout_ns else 0
            if deadline:
                self.deadline = self._words[self._due] = deadline
                self._watch(deadline)
            binding = self._bind(request)
            if control.bind_only:
                return None, pb.Result(timing=pb.Timing()).SerializeToString()  # no packet may be empty
            if fds[1:]:
                self._wait_for(fds[1:])
            ready = monotonic_ns()
            _check(deadline)
            self._turn.alone = control.alone
            reply = self._execute(binding)
            _check(deadline)
            if fds and not binding.insufficient:
                fences.signal(fds[0])
            return binding, reply + self._timing(ready) if control.measure else reply
        finally:
            self._turn.alone = False
            packets.close_all(fds)

    def _bind(self, request: pb.Execution) -> Binding:
        key = request.SerializeToString()
        if known := self._bindings.get(key):
            return known
        program = self._program
        binding = Binding(
            program.session, request, lambda pool: self._pools.find(self.lease, pool), program.load.max_tensor_bytes
        )
        with self._lock:
            kept = self._bindings
            while len(kept) >= _MAX_BINDINGS or (
                binding.private_bytes and sum(other.private_bytes for other in kept.values()) > _MAX_PRIVATE_BYTES
            ):
                del kept[next(iter(kept))]
            if not any(pool.released for pool in binding.pools):
                kept[key] = binding
        return binding

    def _execute(self, binding: Binding, joinable: bool = True) -> bytes:
        program, turn = self._program, self._turn
        batcher, widths = program.batcher, program.widths
        if batcher:
            turn.joinable = binding if joinable and binding.rows and not turn.alone else None
        try:
            if not program.gate.enter(turn):
                return self._take_reply(binding)
            try:
                admitted = monotonic_ns()
                if batcher and turn.joinable and (reply := batcher.run(turn, binding)):
                    self._times = (admitted, admitted, monotonic_ns())
                    return reply
                binding.load()
                race = widths.choose(turn, binding.size) if widths.wide else None
                turn.running = run = binding.wide(widths.wide) if widths.wide and turn.extra_threads else binding.narrow
                if turn.interruption:
                    raise turn.interruption
                began = monotonic_ns()
                results = run()
                ended = monotonic_ns()
                self._times = (admitted, began, ended)
                widths.record(turn, race, ended - began)
                if batcher:
                    batcher.note_run(1, ended - began)
                reply = binding.finish(results)
                self.took_every_core = program.threads + turn.extra_threads >= program.cores > 1
                return reply + _EVERY_CORE if self.took_every_core else reply
            finally:
                program.gate.leave(turn)
        finally:
            turn.running = turn.joinable = None

    def _take_reply(self, binding: Binding) -> bytes:
        """The turn got no slot of its own: it was interrupted, or another's batch took it and may have failed."""
        reply, self._turn.reply = self._turn.reply, None
        if self._turn.interruption:
            raise self._turn.interruption
        self._times = (monotonic_ns(),) * 3
        return reply or self._execute(binding, joinable=False)

    def _wait_for(self, awaited: list[int]) -> None:
        self._fence_interrupt = interrupt = os.eventfd(0)
        self._words[worker_stats.FENCED] += 1
        try:
            if not self._turn.interruption:
                fences.wait_for(awaited, interrupt)
        finally:
            self._words[worker_stats.FENCED] -= 1
            with self._lock:
                self._fence_interrupt = -1
            os.close(interrupt)
        if self._turn.interruption:
            raise self._turn.interruption

    def _timing(self, ready: int) -> bytes:
        now, (admitted, began, ended) = monotonic_ns(), self._times
        timing = pb.Timing(
            driver_ns=now - self.started,
            engine_ns=ended - began,
            queue_ns=admitted - ready,
            conversion_ns=began - admitted + now - ended,
        )
        return pb.Result(timing=timing).SerializeToString()


def _check(deadline: int) -> None:
    if deadline and monotonic_ns() > deadline:
        raise MissedDeadline("the deadline passed before the execution finished")
