"""The queue: which job runs next, and which must stop. It starts no thread and reads no socket."""

import bisect
import operator
import threading
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Protocol

from nnservice.channel import worker_stats
from nnservice.channel.worker_stats import QUEUED, RUNNING
from nnservice.errors import Error, ResourceExhausted
from nnservice.worker.batching import Batcher
from nnservice.worker.job import Job

SHORT_RUN = 100_000
"""Runs under this many nanoseconds stay on one thread: a second would mostly wait for the interpreter's lock."""

_NS_PER_NICE = 20_000_000  # a low priority queues as if it had come later, so it is delayed but never starved
_rank = operator.attrgetter("rank")


class Threads(Protocol):
    """The threads of one nice level."""

    queue: list[Job]

    def wake(self, when: int = 0) -> None:
        """Have one of them call `take`, now or at a time of `monotonic_ns`."""

    def call_soon(self, call: Callable[[], None]) -> None: ...


class Scheduler:
    """A slot is the right to one engine run. Whoever adds a job or frees a slot calls `take` or `wake` afterwards."""

    def __init__(
        self, slots: int, max_queue: int, batcher: Batcher | None, words: memoryview, start: Callable[[int], Threads]
    ) -> None:
        self.slots = self.free = slots
        self.queued = 0
        self.lock = threading.Lock()
        self.levels: dict[int, Threads] = {}
        self._max_queue, self._batcher, self._words, self._start = max_queue, batcher, words, start

    def level(self, nice: int) -> Threads:
        """Call it with the lock held."""
        if nice not in self.levels:
            self.levels[nice] = self._start(nice)
        return self.levels[nice]

    def add(self, job: Job) -> None:
        job.rank = rank = 0 if job.alone else job.ready + job.nice * _NS_PER_NICE
        with self.lock:
            if job.interruption:
                raise job.interruption
            if self.queued >= self._max_queue + self.free and not job.unbatched:
                raise ResourceExhausted(f"{self._max_queue} executions already wait for this model (--max-queue)")
            queue = (self.levels.get(job.nice) or self.level(job.nice)).queue
            if job.control and 0 < (limit := job.control.max_queue) <= len(queue) - self.free and not job.unbatched:
                raise ResourceExhausted(f"{limit} executions of this priority already wait for this model")
            if queue and queue[-1].rank > rank:
                bisect.insort(queue, job, key=_rank)
            else:
                queue.append(job)
            self.queued = self._words[QUEUED] = self.queued + 1

    def take(self, level: Threads, thread: int, is_reader: bool) -> Sequence[Job]:
        """What this thread should run now, if anything. It then holds a slot until `release`."""
        with self.lock:
            self._serve_waiters()
            queue = level.queue
            if not self.queued or not self.free:
                return ()
            if len(queue) != self.queued and (urgent := self._most_urgent()) is not level:
                if self.free == self.slots or not urgent.queue[0].alone:
                    urgent.wake()
                if not queue or self.free == 1 or urgent.queue[0].alone or queue[0].waiter:
                    return ()
            first = queue[0]
            short = first.binding.cost < SHORT_RUN
            if short and not is_reader:
                level.wake()
                return ()
            if first.alone:
                if self.free < self.slots:
                    return ()
                self._words[worker_stats.ALONE] = first.channel.id
                self._words[worker_stats.ALONE_ID] = first.id & worker_stats.ID_MASK
            if self._batcher is None or first.alone or first.unbatched or not self._batcher.pays(len(queue)):
                jobs: Sequence[Job] = (queue.pop(0),)
            elif not (jobs := self._take_batch(self._batcher, level)):
                return ()
            self._start_jobs(jobs, thread)
            self._serve_waiters()
            if self.queued and self.free and not (short and len(queue) == self.queued):
                self._most_urgent().wake()
            return jobs

    def wait_for_slot(self, job: Job, thread: int) -> None:
        """Queue a job that this thread will run itself. Raises if it is refused or interrupted, and has no slot."""
        signal = threading.Lock()
        signal.acquire()
        job.waiter = thread, signal
        try:
            self.add(job)
            self.wake()
            signal.acquire()
        finally:
            job.waiter = None
        if job.thread < 0 and job.interruption:
            raise job.interruption

    def acquire(self, jobs: int) -> int:
        """Take a slot for new jobs, unless they must queue. Returns how many slots are then in use, or 0.

        It needs no lock: `take` acts only while jobs are queued, and CPython switches threads only at calls and loops.
        """
        if self.queued or not self.free or (self._batcher and self._batcher.pays(jobs)):
            return 0
        self.free -= 1
        self._words[RUNNING] = used = self.slots - self.free
        return used

    def release(self, alone: bool) -> None:
        if alone:
            self._words[worker_stats.ALONE] = 0
        self.free += self.slots if alone else 1
        self._words[RUNNING] = self.slots - self.free

    def stopped(self, job: Job) -> None:
        """Its thread has done with the job."""
        thread, job.thread = job.thread, -1
        if job.deadline or job.interruption:  # read after that, so that an interruption cannot leave a due time behind
            with self.lock:
                self._words[worker_stats.BURSTS + 2 * thread + 1] = 0

    def interrupt(self, job: Job, reason: Error) -> bool:
        """Stop a job. True if it was waiting, and the caller must answer it; otherwise the thread that has it will."""
        with self.lock:
            if job.done or job.interruption:
                return False
            job.interruption = reason
            if (thread := job.thread) >= 0:
                self.set_due(job, thread, monotonic_ns())
                if run := job.run:
                    run.cancel()
                return False
            if job.parked:
                job.parked = False
                return True
            if (level := self.levels.get(job.nice)) is None or job not in level.queue:
                return False
            level.queue.remove(job)
            self.queued = self._words[QUEUED] = self.queued - 1
            if waiter := job.waiter:
                waiter[1].release()
        self.wake()
        return not waiter

    def wake(self) -> None:
        with self.lock:
            self._serve_waiters()
            if self.queued and self.free:
                self._most_urgent().wake()

    def set_due(self, job: Job, thread: int, due: int) -> None:
        """Publish when a running job should have stopped, so that the daemon can kill us if it does not."""
        words, pair = self._words, worker_stats.BURSTS + 2 * thread
        if not 0 < words[pair + 1] < due:
            words[worker_stats.DUE_IDS + thread] = job.id & worker_stats.ID_MASK
            words[pair], words[pair + 1] = job.channel.id, due

    def _start_jobs(self, jobs: Sequence[Job], thread: int) -> None:
        self._words[RUNNING] = self.slots - self.free + 1
        self.free -= self.slots if jobs[0].alone else 1
        self.queued = self._words[QUEUED] = self.queued - len(jobs)
        for job in jobs:
            job.thread = thread
            if job.deadline:
                self.set_due(job, thread, job.deadline)

    def _serve_waiters(self) -> None:
        while self.queued and self.free and (waiter := (queue := self._most_urgent().queue)[0].waiter):
            self._start_jobs([queue.pop(0)], waiter[0])
            waiter[1].release()

    def _most_urgent(self) -> Threads:
        if len(self.levels) == 1:
            return next(iter(self.levels.values()))
        return min((level for level in self.levels.values() if level.queue), key=lambda level: level.queue[0].rank)

    def _take_batch(self, batcher: Batcher, level: Threads) -> Sequence[Job]:
        picked = batcher.pick([job for job in level.queue if not (job.unbatched or job.alone)], monotonic_ns())
        if isinstance(picked, int):
            level.wake(picked)
            return ()
        taken = set(picked)
        level.queue[:] = [job for job in level.queue if job not in taken]
        return picked
