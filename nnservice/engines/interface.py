"""What a worker asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nnservice.errors import Unsupported
from nnservice.memory.sealed import Files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, Shape
from nnservice.v1.service_pb2 import ModelMetadata

DEFAULT_LOOP_TIMEOUT = 2.0
MAX_LOOP_TIMEOUT = 15.0
WORTH_WIDENING = 80_000  # ns; waking other threads costs more than they save on a shorter run

Slot: TypeAlias = Callable[[Shape], Array | None]
"""Given an output's exact shape, the array in which to produce it, or None if it cannot be produced in place."""


def nowhere(shape: Shape) -> None:
    """The slot of an output that the engine must allocate."""


@dataclass(frozen=True)
class Options:
    engine: str = ""  # empty for the format's default
    device: str = ""  # empty for the CPU
    precision: str = ""  # empty for the model's own
    threads: int = 1
    max_tensor_bytes: int = 1 << 33
    width: int = 1  # the threads that the worker will ask of `with_threads` if they pay; 1 if it will not
    signature: str = ""  # of a .tflite model; empty for serving_default, where there is one
    tolerance: float = 0.0  # lets engine=auto take bfloat16, if outputs agree within this fraction of the largest


class Support(NamedTuple):
    """The answer for one operation of a model's main graph."""

    operation: str
    supported: bool
    reason: str = ""


class Node(NamedTuple):
    """One step of the graph that an engine runs after optimising."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Run(ABC):
    """A session bound to one set of arrays. One thread calls it at a time; different runs may overlap."""

    @abstractmethod
    def __call__(self) -> Sequence[Array]:
        """Execute on what the input arrays hold now, and return every output.

        An output produced in place is the very array that its slot gave. Any other is copied by the caller before
        the next call. If all are in place, returning the same sequence object each time lets the caller skip
        looking at it. Failures are `nnservice.errors.Error`s.
        """

    def cancel(self) -> None:  # noqa: B027 - not every engine can be interrupted
        """From another thread, make the current or next call fail soon. The run is not used again."""


class Session(ABC):
    """One model, loaded by one engine. It keeps no state from one execution to the next."""

    engine: str
    reason: str = ""  # why this engine, where it is not simply the default or the one asked for
    precision: str = ""  # "bf16" if it really computes in bfloat16
    warnings: tuple[str, ...] = ()  # why the model is served more slowly than was asked
    metadata = ModelMetadata()  # the default is shared: assign a new message, and never change this one
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variables: tuple[TensorSpec, ...] = ()
    """State inside the model. To carry it on, give `bind` one more input and one more slot for each, after the others.

    Such an input may be None, for the variable's initial value. Without them, every execution starts from those.
    """
    hidden_state: str = ""  # if the model has state that cannot be carried on, a sentence that says why

    @abstractmethod
    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        """Tie the session to arrays whose values are read at each call, and are meaningless until the first.

        Inputs match their specs, and are aligned, row-major, in this machine's byte order and perhaps read-only;
        None is an optional input left out. Strings are object arrays of str. A worker keeps hundreds of runs, so
        one must hold little memory.
        """

    def run(self, inputs: Sequence[Array | None]) -> Sequence[Array]:
        """Execute once, in arrays that the engine allocates."""
        return self.bind(inputs, [nowhere] * len(self.outputs))()

    def with_threads(self, threads: int) -> "Session | None":
        """The same model on another number of threads, sharing its weights; None if threads cannot help it."""
        return None

    def trim(self) -> None:  # noqa: B027 - not every engine keeps memory
        """Give back the working memory of earlier runs. Other threads may be running meanwhile."""

    def export(self) -> Files | None:
        """New files, for the caller to close, from which `open_compiled` loads faster than from the source."""
        return None

    def optimized(self) -> list[Node]:
        """The graph that really runs."""
        raise Unsupported(f"the {self.engine} engine does not show its optimised graph")

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        """Per-operation times, as events of the Trace Event Format."""
        raise Unsupported(f"the {self.engine} engine does not time single operations")
