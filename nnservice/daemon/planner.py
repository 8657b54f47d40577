"""Making plans: find a request's model, and the relay by which the daemon reaches its worker."""

from collections.abc import Callable, Iterable

from nnservice.channel.plans import PlanCache
from nnservice.daemon.declared import DeclaredRequest
from nnservice.daemon.ensemble.plan import EnsemblePlan
from nnservice.daemon.ensemble.relay import EnsembleRelay
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.plan import Plan
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import Description, InferenceRequest, Place
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.bursts import Bursts
from nnservice.daemon.workers.relay import Relay
from nnservice.errors import InvalidArgument, UnknownModel


class Planner:
    def __init__(
        self,
        settings: Settings,
        pools: PoolTable,
        bursts: Bursts,
        plans: PlanCache[Plan],
        find_served: Callable[[str, str], Served],
    ) -> None:
        self._settings, self._pools, self._bursts = settings, pools, bursts
        self._plans, self._find_served = plans, find_served
        self._relays: dict[Prepared, Relay] = {}
        self._ensembles: dict[Served, EnsembleRelay] = {}

    def plan(
        self,
        request: InferenceRequest,
        description: Description,
        target: Served | Prepared,
        find_pool: Callable[[Place], PoolEntry],
    ) -> Plan:
        """`description.nice` is settled. `find_pool` knows the caller's pools; a step names those of its ensemble."""
        ensemble, declared = request.ensemble, None
        if ensemble:
            find_pool = ensemble.find_pool
        if description.served and isinstance(target, Served):
            declared = DeclaredRequest(description, target, self._find_served, is_step=bool(ensemble))
            description = declared.description
            if target.sequences and not (request.pinned and declared.rows == 1):
                raise InvalidArgument(
                    f"model {target.name!r} takes sequences: each request needs a sequence_id, and has one row"
                )
        if model := target.model if isinstance(target, Served) else target:
            if model.retired:
                raise UnknownModel(f"model {description.model[:80]!r} is no longer served")
            if not target.statistics.last_request:
                target.statistics.earlier_runs = model.relayed_runs
            relay = ensemble.step(model) if ensemble else self.relay(model)
            return Plan(request.complete(description), target, relay, find_pool, self._settings, declared)
        assert isinstance(target, Served)
        if not ensemble and target not in self._ensembles:
            self._ensembles[target] = EnsembleRelay(self._settings, self._pools, self._bursts)
        return EnsemblePlan(
            description, target, ensemble or self._ensembles[target], find_pool, self._settings, declared
        )

    def relay(self, model: Prepared) -> Relay:
        if model not in self._relays:
            self._relays[model] = Relay(self._settings, self._pools, self._bursts, model)
        return self._relays[model]

    def forget(self, model: Prepared) -> None:
        for relays in (self._relays, *(ensemble.steps for ensemble in self._ensembles.values())):
            if relay := relays.pop(model, None):
                self._close(relay)

    def sweep(self, running: Iterable[InferenceRequest], everything: bool = False) -> None:
        """Give back unused staging memory, and that of retired ensembles whose last request has ended."""
        for served in [served for served in self._ensembles if served.retired]:
            if not any(request.plan.target is served for request in running):
                self._close(self._ensembles.pop(served))
        for relay in (*self._relays.values(), *self._ensembles.values()):
            relay.sweep(everything)

    def _close(self, relay: Relay) -> None:
        self._plans.discard(lambda plan: relay in (plan.relay, plan.relay.parent))
        relay.close()
