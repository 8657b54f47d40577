"""Running a job, or a batch of them, on the engine. The scheduler has decided when."""

from collections.abc import Sequence
from time import monotonic_ns

from nnservice.channel.worker_stats import BUSY
from nnservice.engines import Session
from nnservice.engines.interface import WORTH_WIDENING, nowhere
from nnservice.engines.limits import return_free_memory
from nnservice.numerics.elements import Array
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.batching import Batcher
from nnservice.worker.binding import Outcome
from nnservice.worker.cache import KeptResults
from nnservice.worker.job import Job
from nnservice.worker.tuner import Comparison, ThreadTuner, max_threads

_QUIET = 20_000_000  # ns since executions last overlapped, before one may take every core
_LARGE_RUN = 1_000_000  # ns; a shorter run cannot have touched memory that is worth giving back


class Executor:
    def __init__(
        self, session: Session, batcher: Batcher | None, kept: KeptResults, load: pb.Load, words: memoryview
    ) -> None:
        self.cost = _LARGE_RUN
        """What a new binding's run is expected to take."""
        self.crowded = False
        """Whether the daemon has lately seen executions overlap, so that each should keep to one core."""
        self._words = words
        self._session, self._batcher, self._kept = session, batcher, kept
        self._tuner = ThreadTuner(session, max_threads(load))
        self._cores = load.cores
        self._takes_every_core = (load.options.threads or 1) >= load.cores > 1
        self._longest = self._last_large = self._last_overlap = 0

    def run(self, job: Job, cores_free: bool) -> Outcome:
        """Run a job on its own arguments, in place where the engine can."""
        binding, session, comparison = job.binding, self._session, None
        if binding.steps:
            for step in binding.steps:
                step()
        job.took_every_core = self._takes_every_core
        if self._tuner.parallel:
            session, comparison = self._choose([job], binding.size, cores_free)
        job.run = run = binding.runs.pop(session, None) or binding.bind(session)
        if job.interruption:
            raise job.interruption
        began = monotonic_ns()
        job.queue_ns = began - job.ready
        try:
            results = run()
        finally:
            job.engine_ns = elapsed = monotonic_ns() - began
            if elapsed > _LARGE_RUN:
                self._note_large(elapsed)
        if comparison or elapsed > WORTH_WIDENING or binding.cost > WORTH_WIDENING:
            self._record([job], elapsed, session, comparison)
        else:
            binding.cost = self.cost = elapsed
        outcome = binding.finish(results)
        if self._batcher:
            job.batch_rows = self._batcher.rows(job) or 1
            self._batcher.record([job], monotonic_ns())
        if outcome.short:
            self._keep(job, results)
        job.run = None  # before the check, so that a run which may yet be cancelled is never used again
        if not job.interruption:
            binding.runs[session] = run
        return outcome

    def run_batch(self, jobs: Sequence[Job], cores_free: bool) -> Sequence[Sequence[Array]]:
        """Each job's results, for `store`."""

        def execute(inputs: Sequence[Array | None]) -> Sequence[Array]:
            session, comparison = self._session, None
            if self._tuner.parallel:
                session, comparison = self._choose(jobs, sum([job.binding.size for job in jobs]), cores_free)
            run = session.bind(inputs, [nowhere] * len(session.outputs))
            for job in jobs:  # any member may cancel a batch; the others then run by themselves
                job.run = run
                if job.interruption:
                    raise job.interruption
            began = monotonic_ns()
            results = run()
            elapsed, rows = monotonic_ns() - began, sum(map(batcher.rows, jobs))
            for job in jobs:
                job.queue_ns, job.engine_ns, job.batch_rows = began - job.ready, elapsed, rows
            if elapsed > _LARGE_RUN:
                self._note_large(elapsed)
            self._record(jobs, elapsed, session, comparison)
            return results

        assert self._batcher
        batcher = self._batcher
        return batcher.run(jobs, execute)

    def store(self, job: Job, results: Sequence[Array]) -> Outcome:
        """Deliver results that were not computed through the job's own binding."""
        for step in job.binding.output_steps:
            step()
        outcome = job.binding.finish(results)
        if outcome.short:
            self._keep(job, results)
        return outcome

    def trim(self, unused_since: int) -> None:
        """Give back the memory of the largest run, if none like it has come since then."""
        if self._longest and self._last_large < unused_since:
            self._longest = 0
            for session in filter(None, (self._session, self._tuner.parallel)):
                session.trim()
            return_free_memory()

    def _keep(self, job: Job, results: Sequence[Array]) -> None:
        if job.binding.keeps_results:
            self._kept.keep(job.channel.id, job.id, results, monotonic_ns())

    def _note_large(self, elapsed: int) -> None:
        if 4 * elapsed > self._longest:
            self._longest, self._last_large = max(elapsed, self._longest), monotonic_ns()

    def _choose(self, jobs: Sequence[Job], size: int, cores_free: bool) -> tuple[Session, Comparison | None]:
        tuner = self._tuner
        if not cores_free:
            self._last_overlap = jobs[0].ready
        # Where callers overlap, the next is likely to come while the engine's threads still hold every core.
        if self.crowded or jobs[0].ready - self._last_overlap < _QUIET or jobs[0].nice or not tuner.parallel:
            return self._session, None
        if not (comparison := tuner.comparison(size)).parallel:
            return self._session, comparison
        for job in jobs:
            job.took_every_core = tuner.threads >= self._cores
        return tuner.parallel, comparison

    def _record(self, jobs: Sequence[Job], elapsed: int, session: Session, comparison: Comparison | None) -> None:
        """An expected time falls at once, and rises by doubling, so that one stall changes little."""
        self._words[BUSY] += elapsed
        self.cost = cost = min(elapsed, 2 * jobs[0].binding.cost)
        for job in jobs:
            job.binding.cost = cost
        if comparison:
            if comparison.parallel == (session is not self._session):  # or another thread has ended the sample
                comparison.record(elapsed)
        elif self._tuner.undecided and not jobs[0].nice:
            self._tuner.consider(cost)
