"""The daemon's way to the workers of one ensemble's steps."""

from nnservice.channel.pipeline import Job, Pipeline
from nnservice.daemon.ensemble.plan import EnsemblePlan
from nnservice.daemon.ensemble.run import EnsembleRun
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.request import InferenceRequest, Place
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.bursts import Bursts
from nnservice.daemon.workers.relay import Relay


class EnsembleRelay(Relay):
    """Its steps' relays use its lease and staging, so that each of their workers can read what another wrote.

    The memory of requests that go straight to one of those models stays out of the others' reach.
    """

    def __init__(self, settings: Settings, pools: PoolTable, bursts: Bursts) -> None:
        super().__init__(settings, pools, bursts, None)
        self._settings = settings
        self.lease.bursts.limit = 2 * settings.max_models  # one a step, and one more while its worker is replaced
        self.pipeline = _Steps(self, self.staging)
        self.steps: dict[Prepared, Relay] = {}

    def step(self, model: Prepared) -> Relay:
        if model not in self.steps:
            self.steps[model] = Relay(self._settings, self._pools, self._bursts, model, self)
        return self.steps[model]

    def find_pool(self, place: Place) -> PoolEntry:
        assert isinstance(place.pool, int)
        return self._pools.find(self.lease, place.pool)

    def close(self) -> None:
        for relay in self.steps.values():
            relay.close()
        super().close()


class _Steps(Pipeline):
    """In place of a worker, it gives each job to the ensemble's steps."""

    def submit(self, job: Job) -> None:
        assert isinstance(job, InferenceRequest) and isinstance(job.plan, EnsemblePlan)
        EnsembleRun(job, job.plan).start()

    def cancel(self, job: Job) -> None:
        assert isinstance(job, InferenceRequest)
        job.cancelled = True
        for step in list(job.steps or ()):
            step.cancel()
