"""All that the repository needs from the rest of the daemon. Its own threads call these methods, and they block."""

from collections.abc import Mapping
from time import monotonic

from nnservice.channel.old_burst import RunOptions
from nnservice.channel.wire import OMITTED, Argument
from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import Lease
from nnservice.daemon.prepared import Prepared
from nnservice.daemon.source import Source
from nnservice.numerics.elements import Array, encode
from nnservice.v1 import service_pb2 as pb

_OBJECTION = "a model of --models has never loaded"


class Host:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self.settings = daemon.settings
        self.closing = daemon.closing
        self._lease = Lease(daemon.settings)
        self._lease.models.limit = daemon.settings.max_models

    def set_ready(self, ready: bool) -> None:
        """Say whether every model that was in the folder at the start has loaded. The constructor calls this too."""
        self._daemon.readiness.set(_OBJECTION, not ready)

    def new_source(self) -> Source:
        return self._daemon.models.new_source()

    def make_room(self, size: int) -> None:
        """Drop models that nobody holds until `size` more bytes fit."""
        self._daemon.models.make_room(size)

    def prepare(self, source: Source, options: pb.ModelOptions, name: str) -> Prepared:
        """Take over `source`, and hold its model until `release`. Equal models share one Prepared; holds add up."""
        return self._daemon.models.prepare(source, options, self._lease, None, name)

    def release(self, model: Prepared) -> None:
        self._daemon.release_model(self._lease, model.id)

    def run(self, model: Prepared, inputs: Mapping[str, Array], timeout: float) -> None:
        """Execute once and discard the outputs. The arrays have the model's types; optional inputs may be left out."""
        specs = model.signature
        data = [[encode(inputs[spec.name])] if spec.name in inputs else None for spec in specs.inputs]
        arguments = tuple(
            Argument(spec.type, inputs[spec.name].shape, len(raw[0])) if raw else Argument(spec.type, pool=OMITTED)
            for spec, raw in zip(specs.inputs, data, strict=True)
        )
        outputs = tuple(Argument(spec.type) for spec in specs.outputs)
        with self._daemon.relay.execute(model, arguments, outputs, data, terms=RunOptions(monotonic() + timeout)):
            pass

    def publish(self, name: str, model: Prepared | None, loading: bool) -> None:
        """Tell the model table what a name means now. A daemon that asks `Repository.find` has no need of this."""
        models = self._daemon.models
        if model:
            models.names[name] = model
        else:
            models.names.pop(name, None)
        (models.expected.add if loading else models.expected.discard)(name)
