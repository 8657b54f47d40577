"""A job's path through the worker: it is checked, waits for pools and fences, queues, runs and is answered."""

import contextlib
import functools
import select
from collections.abc import Callable, Sequence
from time import monotonic_ns

from nnservice.channel import packets, worker_stats
from nnservice.channel.wire import pack_error
from nnservice.engines import Session
from nnservice.errors import Error, MissedDeadline
from nnservice.memory import fences
from nnservice.numerics.elements import Array
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2, worker_pb2
from nnservice.worker.batching import Batcher
from nnservice.worker.binding import Binding
from nnservice.worker.cache import BindingCache, KeptResults
from nnservice.worker.counters import Counters, timing
from nnservice.worker.executor import Executor
from nnservice.worker.job import Job
from nnservice.worker.loop import EDGE, Loop, Timer
from nnservice.worker.pools import NotMapped, Pools
from nnservice.worker.scheduler import Scheduler
from nnservice.worker.threads import Level, ThreadNumbers

_EVERY_CORE = pb.Result(took_every_core=True).SerializeToString()
_BOUND = pb.Result(timing=pb.Timing()).SerializeToString()  # no packet may be empty
_LATE = "the deadline passed before the execution finished"
_NEVER = 1 << 62
_RETENTION = 4_000_000_000  # ns for which the memory of a large run is kept for the next


class ModelService:
    def __init__(
        self,
        session: Session,
        batcher: Batcher | None,
        load: worker_pb2.Load,
        words: memoryview,
        loop: Loop,
        report: Callable[[worker_pb2.Report], None],
    ) -> None:
        self._session, self._batcher, self._words, self._loop = session, batcher, words, loop
        self._max_bytes = load.max_tensor_bytes
        self._executor = Executor(session, load)
        self._counters = Counters(words, load.slow_seconds, report)
        self.pools, self.bindings, self.kept = Pools(report), BindingCache(), KeptResults()
        self.polls = load.options.preference != service_pb2.PREFERENCE_LOW_POWER
        slots = max(1, load.cores // (load.options.threads or 1)) if self.polls else 1
        slots = min(slots, batcher.concurrency) if batcher else slots
        self.thread_numbers = ThreadNumbers()
        self.scheduler = Scheduler(slots, load.max_queue, batcher, words, functools.partial(Level, self))
        self.unsent: set[Callable[[], None]] = set()
        """For each channel that has answers to send, the call that sends them."""
        self._timed: set[Job] = set()
        self._fenced: set[Job] = set()
        self._next_deadline, self._alarm = _NEVER, Timer()
        loop.watch(self._alarm.fd, EDGE, self._enforce_deadlines)

    def submit(self, job: Job) -> None:
        """Take a job as far as the queue. The caller goes on to `Scheduler.take` or `wake`."""
        if job.deadline:
            self._timed.add(job)
            if job.deadline < self._next_deadline:
                self._schedule_scan(job.deadline)
        try:
            if self.kept.entries and not job.deliver:
                self.kept.take(job.channel.id, job.id)
            key = (job.channel.lease, job.message)
            job.binding = self.bindings.get(key) or self._bind(key)
            if job.bind_only or job.deliver or job.fences:
                self._submit_special(job)
            elif self._batcher:
                self._enqueue(job)
            else:
                self.scheduler.add(job)
        except NotMapped as missing:
            if self._park(job):
                self.pools.fetch(job.channel.lease, missing.pool, functools.partial(self._resume, job, self.submit))
        except Exception as error:
            self.fail(job, error)

    def run(self, jobs: Sequence[Job]) -> int:
        """Run what `Scheduler.take` gave, answer it, and return the time."""
        scheduler, batcher = self.scheduler, self._batcher
        cores_free = scheduler.slots == 1 or (scheduler.free + 1 == scheduler.slots and not scheduler.queued)
        if batcher and len(jobs) > 1:
            return self._run_batch(batcher, jobs, cores_free)
        job = jobs[0]
        binding = job.binding
        job.queue_ns = waited = monotonic_ns() - job.ready
        try:
            try:
                if job.deadline and job.ready + waited > job.deadline:
                    raise MissedDeadline(_LATE)
                if not batcher:
                    for step in binding.input_steps:
                        step()
                results = self._executor.run(job, cores_free)
                reply, short, _ = binding.finish(results)
                if short and binding.keeps_results:
                    self.kept.keep(job.channel.id, job.id, results, monotonic_ns())
                if batcher:
                    job.batch_rows = max(1, batcher.rows(job))
                    batcher.record(jobs, job.engine_ns)
            finally:
                scheduler.release(jobs)
        except Exception as error:
            self.fail(job, error)
            return monotonic_ns()
        if not job.interruption and job.run and job.session:
            binding.runs[job.session] = job.run
        return self._succeed(job, reply, short, True)

    def flush(self) -> None:
        with contextlib.suppress(KeyError):  # another thread may take the last
            while self.unsent:
                self.unsent.pop()()

    def interrupt(self, job: Job, reason: Error) -> None:
        if self.scheduler.interrupt(job, reason):
            self.fail(job, reason)

    def fail(self, job: Job, error: Exception) -> None:
        packed = pack_error(job.interruption or error)
        self._counters.failure(job, packed)
        self._answer(job, pb.Result(error=packed).SerializeToString())

    def trim(self) -> None:
        """Give back the memory that large runs have left behind."""
        unused_since = monotonic_ns() - _RETENTION
        self.bindings.drop_heavy(unused_since)
        self.kept.drop(older_than=unused_since)
        self._executor.trim(unused_since)

    def _bind(self, key: tuple[int, bytes]) -> Binding:
        binding = Binding(self._session, key[1], functools.partial(self.pools.find, key[0]), self._max_bytes)
        binding.cost, binding.last_used = self._executor.cost, monotonic_ns()
        if binding.shareable:
            self.bindings.put(key, binding)
        return binding

    def _enqueue(self, job: Job) -> None:
        if self._batcher:  # it may compare the values of inputs
            for step in job.binding.input_steps:
                step()
        self.scheduler.add(job)

    def _submit_special(self, job: Job) -> None:
        if job.bind_only:
            self._bind_engine(job)
        elif job.deliver and (results := self.kept.take(job.channel.id, job.id)) is not None:
            self._succeed(job, *self._store(job, results), counts_run=False)
        elif not job.fences or fences.wait_for(job.fences[1:], timeout=0):
            self._enqueue(job)
        elif self._park(job):
            self._loop.call_soon(functools.partial(self._watch_fences, job))

    def _bind_engine(self, job: Job) -> None:
        """It takes no slot. Binding may compile, though, so the daemon is told of an overrun as for a run."""
        scheduler, binding = self.scheduler, job.binding
        job.thread = self.thread_numbers.current.number
        scheduler.set_due(job, job.deadline)
        try:
            if not binding.runs:
                binding.runs[self._session] = binding.bind(self._session)
        finally:
            with scheduler.lock:
                scheduler.set_due(job, 0)
                job.thread = -1
        self._words[worker_stats.LAST_USED] = monotonic_ns()
        self._answer(job, _BOUND, binding)

    def _park(self, job: Job) -> bool:
        with self.scheduler.lock:
            job.parked = parked = job.interruption is None
        if job.interruption and not parked:
            self.fail(job, job.interruption)
        return parked

    def _resume(self, job: Job, step: Callable[[Job], None], error: Error | None) -> None:
        """Have a thread of the job's own level go on with it, since the main thread must stay free."""

        def go_on() -> None:
            with self.scheduler.lock:
                parked, job.parked = job.parked, False
            if parked and error:
                self.fail(job, error)
            elif parked:
                step(job)

        with self.scheduler.lock:
            self.scheduler.level(job.nice).call_soon(go_on)

    def _watch_fences(self, job: Job) -> None:
        """On the main thread, where `_close_fences` follows it."""

        def look() -> None:
            try:
                if fences.wait_for(job.fences[1:], timeout=0):
                    self._resume(job, self._after_fences, None)
            except Error as error:
                self._resume(job, self._after_fences, error)

        self._fenced.add(job)
        self._words[worker_stats.FENCED] = len(self._fenced)
        for fd in job.fences[1:]:
            with contextlib.suppress(PermissionError):  # a regular file, which is always readable
                self._loop.watch(fd, select.EPOLLIN | select.EPOLLONESHOT, look)

    def _after_fences(self, job: Job) -> None:
        job.ready = monotonic_ns()
        try:
            self._enqueue(job)
        except Exception as error:
            self.fail(job, error)

    def _close_fences(self, job: Job) -> None:
        self._fenced.discard(job)
        self._words[worker_stats.FENCED] = len(self._fenced)
        for fd in job.fences[1:]:
            self._loop.unwatch(fd)
        packets.close_all(job.fences[1:])

    def _run_batch(self, batcher: Batcher, jobs: Sequence[Job], cores_free: bool) -> int:
        now = monotonic_ns()
        for job in jobs:
            job.queue_ns = now - job.ready
        outcomes: list[tuple[bytes, bool] | Exception] = []
        with contextlib.suppress(Exception):  # one bad request must not fail the others, so each then runs alone
            results = self._executor.run_batch(batcher, jobs, cores_free)
            batcher.record(jobs, jobs[0].engine_ns)
            for job, own in zip(jobs, results, strict=True):
                try:
                    outcomes.append(self._store(job, own))
                except Exception as error:
                    outcomes.append(error)
        self.scheduler.release(jobs)
        rows, counted = sum(map(batcher.rows, jobs)), False
        for job, outcome in zip(jobs, outcomes, strict=False):
            if isinstance(outcome, Exception):
                self.fail(job, outcome)
            else:
                job.batch_rows = rows
                self._succeed(job, *outcome, not counted)
                counted = True
        for job in jobs[len(outcomes) :]:
            job.unbatched, job.run = True, None
            try:
                self.scheduler.add(job)
            except Error as error:
                self.fail(job, error)
        return monotonic_ns()

    def _store(self, job: Job, results: Sequence[Array]) -> tuple[bytes, bool]:
        """Deliver results that were not computed through the job's own binding."""
        for step in job.binding.output_steps:
            step()
        reply, short, _ = job.binding.finish(results)
        if short and job.binding.keeps_results:
            self.kept.keep(job.channel.id, job.id, results, monotonic_ns())
        return reply, short

    def _succeed(self, job: Job, reply: bytes, short: bool, counts_run: bool) -> int:
        job.binding.last_used = now = monotonic_ns()
        if job.deadline and now > job.deadline:
            self.fail(job, MissedDeadline(_LATE))
            return now
        if short and not job.binding.keeps_results:
            self._counters.failure(job, pb.Result.FromString(reply).error)
        elif job.session:  # a delivery did not run; it was counted when it did
            self._counters.success(job, now, counts_run)
        if job.fences and not short:
            fences.signal(job.fences[0])
        if job.took_every_core:
            reply += _EVERY_CORE  # protobuf merges messages that are joined
        if job.measure:
            reply += pb.Result(timing=timing(job, now)).SerializeToString()
        self._answer(job, reply, job.binding)
        return now

    def _answer(self, job: Job, reply: bytes, binding: Binding | None = None) -> None:
        job.done = True
        if binding and not binding.shareable:
            self.bindings.put((job.channel.lease, job.message), binding)
        if job.deadline:
            self._timed.discard(job)
        if job.fences:
            packets.close_all(job.fences[:1])
            self._loop.call_soon(functools.partial(self._close_fences, job))
        job.channel.answer(job, reply)

    def _enforce_deadlines(self) -> None:
        self._next_deadline = _NEVER  # first, so that a deadline set during the scan schedules a scan of its own
        now, soonest = monotonic_ns(), _NEVER
        for job in list(self._timed):
            if job.deadline <= now:
                self.interrupt(job, MissedDeadline(_LATE))
            else:
                soonest = min(soonest, job.deadline)
        self._schedule_scan(soonest)
        self.flush()

    def _schedule_scan(self, when: int) -> None:
        with self.scheduler.lock:
            if when < self._next_deadline:
                self._next_deadline = when
                self._alarm.set(when)
