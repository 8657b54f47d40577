"""A job's path through the worker: it is checked, waits for pools and fences, queues, runs and is answered."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from time import monotonic_ns

from nnservice.channel import worker_stats
from nnservice.channel.wire import pack_error
from nnservice.engines import Session
from nnservice.errors import Error, InvalidArgument, MissedDeadline
from nnservice.memory import fences
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2, worker_pb2
from nnservice.worker.batching import Batcher
from nnservice.worker.binding import Binding, Outcome
from nnservice.worker.cache import BindingCache, KeptResults
from nnservice.worker.counters import Counters, timing
from nnservice.worker.executor import Executor
from nnservice.worker.job import Job
from nnservice.worker.loop import Loop
from nnservice.worker.pools import NotMapped, Pools
from nnservice.worker.scheduler import Scheduler
from nnservice.worker.threads import Level, ThreadNumbers
from nnservice.worker.watchers import Deadlines, FenceWatcher

_EVERY_CORE = pb.Result(took_every_core=True).SerializeToString()
_BOUND = pb.Result(timing=pb.Timing()).SerializeToString()  # no packet may be empty
_LATE = "the deadline passed before the execution finished"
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
        self._session, self._batcher, self._words = session, batcher, words
        self._max_bytes = load.max_tensor_bytes
        self._counters = Counters(words, load.slow_seconds, report)
        self.pools, self.bindings, self.kept = (
            Pools(report, load.max_queue + worker_stats.MAX_BURSTS),
            BindingCache(),
            KeptResults(),
        )
        self._executor = Executor(session, batcher, self.kept, load, words)
        self.polls = load.options.preference != service_pb2.PREFERENCE_LOW_POWER
        slots = max(1, load.cores // (load.options.threads or 1)) if self.polls else 1
        slots = min(slots, batcher.concurrency) if batcher else slots
        self.thread_numbers = ThreadNumbers()
        self.scheduler = Scheduler(slots, load.max_queue, batcher, words, functools.partial(Level, self))
        self.unsent: set[Callable[[], None]] = set()
        """For each channel that has answers to send, the call that sends them."""
        self.took_every_core = False
        """Since a thread last waited. Polling would then keep the caller from the core that it needs."""
        self._deadlines, self._fences = Deadlines(loop, self._expire), FenceWatcher(loop, words)

    def run_directly(self, job: Job, thread: int, most: int, cores_free: bool) -> int:
        """Run a known, plain job in a slot that the caller holds, if it should take under `most` ns.

        Returns the time when it was answered, or 0 if it must be submitted instead.
        """
        if job.control or not (binding := self.bindings.get(job.key)):
            return 0
        if binding.cost >= most:
            if not binding.shareable:
                self.bindings.put(job.key, binding)
            return 0
        job.binding, job.thread = binding, thread
        if self.kept.entries:
            self.kept.take(job.channel.id, job.id)
        try:
            try:
                if job.deadline:
                    self._deadlines.add(job)
                    self.scheduler.set_due(job, thread, job.deadline)
                    _check_start(job)
                outcome = self._executor.run(job, cores_free)
            finally:
                self.scheduler.stopped(job)
        except Exception as error:
            self.fail(job, error)
            return monotonic_ns()
        return self._succeed(job, outcome, True)

    def run_in_turn(self, job: Job, thread: int) -> bool:
        """Queue a known, plain job, and run it on this thread when its turn comes. False if it must be submitted."""
        if self._batcher or job.control or not (binding := self.bindings.get(job.key)):
            return False
        job.binding = binding
        self.kept.take(job.channel.id, job.id)
        if job.deadline:
            self._deadlines.add(job)
        try:
            self.scheduler.wait_for_slot(job, thread)
        except Error as error:
            self.fail(job, error)
        else:
            self.run([job])
        return True

    def submit(self, job: Job) -> None:
        """Take a job as far as the queue. The caller goes on to `Scheduler.take` or `wake`."""
        if job.deadline:
            self._deadlines.add(job)
        control = job.control
        try:
            if job.interruption:
                raise job.interruption
            if self.kept.entries and not (control and control.deliver):
                self.kept.take(job.channel.id, job.id)
            job.binding = self.bindings.get(job.key) or self._bind(job.key)
            if control:
                self._submit_special(job, control)
            else:
                self._enqueue(job)
        except NotMapped as missing:
            if self._park(job):
                self.pools.fetch(job.channel.lease, missing.pool, functools.partial(self._resume, job, self.submit))
        except Exception as error:
            self.fail(job, error)

    def run(self, jobs: Sequence[Job]) -> int:
        """Run what `Scheduler.take` gave, answer it, and return the time."""
        scheduler = self.scheduler
        cores_free = scheduler.slots == 1 or (scheduler.free + 1 == scheduler.slots and not scheduler.queued)
        if len(jobs) > 1:
            return self._run_batch(jobs, cores_free)
        job = jobs[0]
        try:
            try:
                _check_start(job)
                outcome = self._executor.run(job, cores_free)
            finally:
                scheduler.stopped(job)
                scheduler.release(job.alone)
        except Exception as error:
            self.fail(job, error)
            return monotonic_ns()
        return self._succeed(job, outcome, True)

    def flush(self) -> None:
        while self.unsent:
            try:
                send = self.unsent.pop()
            except KeyError:  # another thread took it
                return
            send()

    def interrupt(self, job: Job, reason: Error) -> None:
        if self.scheduler.interrupt(job, reason):
            self.fail(job, reason)

    def fail(self, job: Job, error: Exception) -> None:
        packed = pack_error(job.interruption or error)
        self._counters.failure(job, packed)
        self._answer(job, pb.Result(error=packed).SerializeToString())

    def tick(self, crowded: bool) -> None:
        """Take note of whether other workers want the cores, and give back the memory that large runs have left."""
        self._executor.crowded = crowded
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

    def _submit_special(self, job: Job, control: pb.Control) -> None:
        if control.fenced and not job.fences:
            raise InvalidArgument(
                "a fenced execution needs a descriptor to signal, and a channel that is not pipelined"
            )
        if control.bind_only:
            self._bind_engine(job)
        elif control.deliver and (results := self.kept.take(job.channel.id, job.id)) is not None:
            self._succeed(job, self._executor.store(job, results), counts_run=False)
        elif not job.fences or fences.wait_for(job.fences[1:], timeout=0):
            self._enqueue(job)
        elif self._park(job):
            self._fences.watch(job, functools.partial(self._resume, job, self._after_fences))

    def _bind_engine(self, job: Job) -> None:
        """It takes no slot. Binding may compile, though, so the daemon is told of an overrun as for a run."""
        scheduler, binding = self.scheduler, job.binding
        job.thread = self.thread_numbers.current.number
        if job.deadline:
            scheduler.set_due(job, job.thread, job.deadline)
        try:
            if not binding.runs:
                binding.runs[self._session] = binding.bind(self._session)
        finally:
            scheduler.stopped(job)
        self._words[worker_stats.LAST_USED] = monotonic_ns()
        self.bindings.put(job.key, binding)
        self._answer(job, _BOUND)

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

    def _after_fences(self, job: Job) -> None:
        job.ready = monotonic_ns()
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        try:
            self._enqueue(job)
        except Exception as error:
            self.fail(job, error)

    def _run_batch(self, taken: Sequence[Job], cores_free: bool) -> int:
        outcomes: dict[Job, Outcome | Exception] = {}
        for job in taken:
            try:
                _check_start(job)
            except Error as error:
                outcomes[job] = error
        jobs = [job for job in taken if job not in outcomes] if outcomes else taken
        with contextlib.suppress(Exception):  # one bad request must not fail the others, so each then runs alone
            for job, results in zip(jobs, self._executor.run_batch(jobs, cores_free) if jobs else (), strict=True):
                try:
                    outcomes[job] = self._executor.store(job, results)
                except Exception as error:
                    outcomes[job] = error
            if self._batcher and len(jobs) == len(taken):
                self._batcher.record(jobs, monotonic_ns())
        for job in taken:
            self.scheduler.stopped(job)
            job.run = None
        self.scheduler.release(False)
        counts_run = True
        for job in taken:
            if isinstance(outcome := outcomes.get(job), Outcome):
                self._succeed(job, outcome, counts_run)
                counts_run = False
            elif outcome:
                self.fail(job, outcome)
            else:
                job.unbatched = True
                self._requeue(job)
        return monotonic_ns()

    def _succeed(self, job: Job, outcome: Outcome, counts_run: bool) -> int:
        binding, (reply, short, _) = job.binding, outcome
        binding.last_used = now = monotonic_ns()
        if job.deadline and now > job.deadline:
            self.fail(job, MissedDeadline(_LATE))
            return now
        if short and not binding.keeps_results:
            self._counters.failure(job, pb.Result.FromString(reply).error)
        elif job.engine_ns:  # a delivery did not run; it was counted when it did
            self._counters.success(job, now, counts_run)
        if job.took_every_core:
            self.took_every_core = True
            reply += _EVERY_CORE  # protobuf merges messages that are joined
        if job.control:
            if job.fences and not short:
                fences.signal(job.fences[0])
            if job.control.measure:
                reply += pb.Result(timing=timing(job, now)).SerializeToString()
        if not binding.shareable:
            self.bindings.put(job.key, binding)
        self._answer(job, reply)
        return now

    def _answer(self, job: Job, reply: bytes) -> None:
        job.done = True
        if job.deadline:
            self._deadlines.discard(job)
        if job.fences:
            self._fences.close(job)
        job.channel.answer(job, reply)

    def _expire(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.interrupt(job, MissedDeadline(_LATE))
        self.flush()


def _check_start(job: Job) -> None:
    if job.interruption:
        raise job.interruption
    if job.deadline and monotonic_ns() > job.deadline:
        raise MissedDeadline(_LATE)
    if job.control and 0 < job.control.queue_timeout_ns < monotonic_ns() - job.arrived:
        raise MissedDeadline(f"the execution waited for over {job.control.queue_timeout_ns / 1e9:g} s to start")
