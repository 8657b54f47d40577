"""Which steps of an ensemble a request needs, and what each waits for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from nnservice.channel.layout import Layout
from nnservice.channel.wire import OMITTED, STAGED, Argument
from nnservice.daemon.declared import DeclaredRequest
from nnservice.daemon.plan import Plan
from nnservice.daemon.repository.config.steps import in_order, version_of
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import Description, Place, Tensor
from nnservice.daemon.resources.pools import PoolEntry
from nnservice.daemon.settings import Settings
from nnservice.errors import Unsupported
from nnservice.model.signature import TensorSpec

if TYPE_CHECKING:
    from nnservice.daemon.ensemble.relay import EnsembleRelay


@dataclass(eq=False)
class Step:
    model: str
    version: str
    inputs: dict[str, str]
    """The ensemble's name for each tensor, by the step's."""
    outputs: dict[str, str]
    waits_for: int = 0
    """How many steps must end before it starts."""
    followers: list["Step"] = field(default_factory=list)


class EnsemblePlan(Plan):
    """Its layouts hold only the inputs. The outputs stay where the steps wrote them."""

    relay: "EnsembleRelay"

    def __init__(
        self,
        description: Description,
        served: Served,
        relay: "EnsembleRelay",
        find_pool: Callable[[Place], PoolEntry],
        settings: Settings,
        declared: DeclaredRequest | None,
    ) -> None:
        self.wanted: dict[str, Argument] = {}
        """Each output that was asked for, with the type and place that its step must give it."""
        super().__init__(description, served, relay, find_pool, settings, declared)
        if self.buffers:
            raise Unsupported("an ensemble takes no buffers; use a pool")
        self.signature = signature = served.signature
        self.input_names = [spec.name for spec in signature.inputs]
        given = dict(zip(self.input_names, self.inputs, strict=True)) | self.wanted
        self.converted = {
            spec.name
            for spec in (*signature.inputs, *signature.outputs)
            if (argument := given.get(spec.name)) and (argument.type != spec.type or argument.rounding)
        }
        """The inputs and outputs that the steps' workers must convert."""
        self.steps = _needed(served, set(self.wanted))
        self.first_steps = [step for step in self.steps if not step.waits_for]
        for name in {name for step in self.steps for name in step.inputs.values()} & self.converted & set(self.wanted):
            raise Unsupported(f"output {name!r} cannot be converted, because another step reads it")
        self.shown = WeakKeyDictionary[Layout, object]()
        """What each layout's result was made from, so that it is made again only when that changes."""

    def _output(self, spec: TensorSpec, tensor: Tensor | None) -> Argument:
        if (argument := super()._output(spec, tensor)).pool != OMITTED:
            self.wanted[spec.name] = argument
        return argument._replace(pool=OMITTED) if argument.pool == STAGED else argument


def _needed(served: Served, outputs: set[str]) -> list[Step]:
    needed, steps = set(outputs), list[Step]()
    for given in reversed(in_order(served.config)):
        if written := {own: name for own, name in given.output_map.items() if name in needed}:
            step = Step(given.model_name, version_of(given), dict(given.input_map), written)
            step.followers = [later for later in steps if set(later.inputs.values()) & set(written.values())]
            for follower in step.followers:
                follower.waits_for += 1
            needed.update(step.inputs.values())
            steps.append(step)
    return steps
