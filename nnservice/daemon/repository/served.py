"""One version of a model in --models, as requests find it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.repository.config.parsing import ENSEMBLE
from nnservice.daemon.repository.config.sequences import Sequences
from nnservice.daemon.repository.config.tensors import Interface, has_batch_axis
from nnservice.daemon.statistics import Statistics
from nnservice.model.signature import Signature
from nnservice.v1 import service_pb2 as pb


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
    sequences: Sequences | None = None
    """If its config has sequence_batching."""
    statistics: Statistics = field(default_factory=Statistics)
    retired: bool = field(default=False, init=False)
    """Set once `Repository.find` may give another answer, and before the model is released."""

    @cached_property
    def signature(self) -> Signature:
        """Its own tensors, inside any reshapes."""
        if self.model:
            return self.model.signature
        return Signature(
            *(tuple(each.inside for each in side) for side in (self.interface.inputs, self.interface.outputs))
        )

    @cached_property
    def info(self) -> pb.ModelInfo:
        if self.model:
            return self.model.info
        inputs, outputs = ([spec.pack() for spec in specs] for specs in self.signature)
        info = pb.ModelInfo(id=f"{self.version}/{self.name}", engine=ENSEMBLE, inputs=inputs, outputs=outputs)
        # The id changes with its tensors, which is how a client learns that it must ask for them again.
        info.id = hashlib.sha256(info.SerializeToString(deterministic=True)).hexdigest()
        return info

    @cached_property
    def batched(self) -> bool:
        """Whether Triton would take the first axis of each tensor for the batch."""
        return has_batch_axis(self.signature) if self.config is None else self.config.max_batch_size > 0
