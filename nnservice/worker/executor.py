"""Running a job, or a batch of them, on the engine. The scheduler has decided when."""

from collections.abc import Sequence
from time import monotonic_ns

from nnservice.engines import Session
from nnservice.engines.interface import nowhere
from nnservice.engines.limits import return_free_memory
from nnservice.numerics.elements import Array
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.batching import Batcher
from nnservice.worker.binding import Binding
from nnservice.worker.job import Job
from nnservice.worker.tuner import ThreadTuner, max_threads

_LARGE_RUN = 1_000_000  # ns; a shorter run cannot have touched memory that is worth giving back


class Executor:
    def __init__(self, session: Session, load: pb.Load) -> None:
        self.session = session
        self.cost = _LARGE_RUN
        """The time that the next run is expected to take. It falls at once, and rises by doubling, to ignore stalls."""
        self._tuner = ThreadTuner(session, max_threads(load))
        self._cores = load.cores
        self._takes_every_core = (load.options.threads or 1) >= load.cores > 1
        self._longest = self._last_large = 0

    def run(self, job: Job, cores_free: bool) -> Sequence[Array]:
        binding = job.binding
        for step in binding.output_steps:
            step()
        return self._run([job], binding, binding.inputs, binding.size, cores_free)

    def run_batch(self, batcher: Batcher, jobs: Sequence[Job], cores_free: bool) -> Sequence[Sequence[Array]]:
        size = sum([job.binding.size for job in jobs])
        return batcher.run(jobs, lambda inputs: self._run(jobs, None, inputs, size, cores_free))

    def trim(self, unused_since: int) -> None:
        """Give back the memory of the largest run, if none like it has come since then."""
        if self._longest and self._last_large < unused_since:
            self._longest = 0
            for session in filter(None, (self.session, self._tuner.parallel)):
                session.trim()
            return_free_memory()

    def _run(
        self, jobs: Sequence[Job], binding: Binding | None, inputs: Sequence[Array | None], size: int, cores_free: bool
    ) -> Sequence[Array]:
        session, tuner, first = self.session, self._tuner, jobs[0]
        comparison, parallel, every_core = None, False, self._takes_every_core
        if tuner.parallel and cores_free and not first.nice:
            comparison = tuner.comparison(size)
            if parallel := comparison.parallel:
                session, every_core = tuner.parallel, tuner.threads >= self._cores
        if binding:
            run = binding.runs.pop(session, None) or binding.bind(session)
        else:
            run = session.bind(inputs, [nowhere] * len(session.outputs))
        for job in jobs:  # any member may cancel a batch; the others then run by themselves
            job.run = run
            if job.interruption:
                raise job.interruption
        began = monotonic_ns()
        try:
            results = run()
        finally:
            ended = monotonic_ns()
            elapsed = ended - began
            if elapsed > _LARGE_RUN and 4 * elapsed > self._longest:
                self._longest, self._last_large = max(elapsed, self._longest), ended
        for job in jobs:
            job.engine_ns, job.session, cost = elapsed, session, 2 * job.binding.cost
            job.binding.cost = self.cost = elapsed if elapsed < cost else cost
            job.took_every_core = every_core
        if comparison:
            if comparison.parallel == parallel:  # or another thread has ended the sample meanwhile
                comparison.record(elapsed)
        elif tuner.undecided and not first.nice:
            tuner.consider(elapsed)
        return results
