"""One version of a model in --models, as requests find it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.repository.config.tensors import Interface
from nnservice.daemon.statistics import Statistics


@dataclass(eq=False)
class Served:
    name: str
    version: int
    model: Prepared | None
    """None for an ensemble."""
    interface: Interface
    """Its tensors as its config declares them, or else as the model does."""
    config: Any = None
    """Its config.pbtxt as a ModelConfig message, completed from the model. None if it has no such file."""
    labels: Mapping[str, Sequence[bytes]] = field(default_factory=dict)
    """The class names of each output that has a label file."""
    statistics: Statistics = field(default_factory=Statistics)
    retired: bool = field(default=False, init=False)
    """Set once `Repository.find` may give another answer, and before the model is released."""
