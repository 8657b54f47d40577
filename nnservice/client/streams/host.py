"""What a client's streams on one version of a model share, and what each of them has wherever its state lies."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from nnservice.channel.layout import Arguments
from nnservice.channel.options import RunOptions
from nnservice.channel.wire import OMITTED
from nnservice.client import background
from nnservice.client.arguments import Describer, Plan, Request, plans
from nnservice.client.casting import cast
from nnservice.client.connection import Connection
from nnservice.client.leases import SideLease
from nnservice.client.reference import ModelRef
from nnservice.client.runner import Answer, Runner
from nnservice.client.stub import reply_to
from nnservice.errors import Error, InvalidArgument, LeaseLost
from nnservice.model.signature import Signature
from nnservice.numerics.elements import Array
from nnservice.state.pairs import StatePairs
from nnservice.v1 import service_pb2 as pb

Wait = Callable[[background.Work[Any]], Any]
Values = dict[int, Array]
"""Some of a state's tensors, by the position of their pairs."""

_MAX_CALLS = 32  # to open, fill, read and close streams; the daemon admits only so many requests at once
_MAX_REPLICAS_TRIED = 128
_CLOSE_TIMEOUT = 10.0


def state_lost() -> Error:
    return LeaseLost("the stream was lost with its daemon or its lease; open a new one")


class PinnedRef(ModelRef):
    """One version of a model, which its streams hold in the daemon. If that has gone, so have they."""

    def __init__(self, ref: ModelRef, info: pb.ModelInfo, signature: Signature) -> None:
        super().__init__(ref.connection, ref.head)
        self.info, self.signature = info, signature

    async def renew(self, known: pb.ModelInfo) -> None:
        raise state_lost()


class StepDescriber(Describer):
    """A step takes the inputs that are not state. It returns state only if that is asked for by name."""

    def __init__(self, connection: Connection, pairs: StatePairs) -> None:
        super().__init__(connection, Signature(pairs.step_inputs, pairs.signature.outputs))
        self._pairs = pairs

    def _plan(self, parts: Sequence[Any], names: Sequence[str], outputs: Arguments | None) -> Plan:
        plan, state = super()._plan(parts, names, outputs), () if names else self._pairs.outputs
        wanted = tuple(each._replace(pool=OMITTED) if at in state else each for at, each in enumerate(plan.outputs))
        returned = {name: index for name, index in plan.returned.items() if index not in state}
        return Plan(self.staging, self.signature, plan.inputs, wanted, returned)


class Host(ABC):
    """It lasts from when its first stream opens until its last closes. Its coroutines run in the background."""

    runner: Runner

    def __init__(self, ref: ModelRef, info: pb.ModelInfo) -> None:
        self.connection, self.info, self.pairs = ref.connection, info, StatePairs(info)
        self.describer = StepDescriber(self.connection, self.pairs)
        self.streams = 0
        self.calls = asyncio.Semaphore(_MAX_CALLS)
        self._gone = False

    @abstractmethod
    def new_stream(self, id_: str) -> "Backend": ...

    def checked(self, initial: Mapping[str, ArrayLike] | None) -> Values:
        """Copies of the caller's values. Those that it leaves out must have defaults."""
        if not isinstance(initial, Mapping | None):
            raise InvalidArgument(f"`initial` maps state inputs to their values, but is a {type(initial).__name__}")
        values: Values = {}
        for name, value in (initial or {}).items():
            spec = self.pairs.specs[position := self.pairs.position(name)]
            values[position] = array = cast(value, spec.type, f"state {name!r}").copy()
            if not spec.admits(array.shape):
                raise InvalidArgument(f"state {name!r} has shape {list(array.shape)}, but the model takes {spec}")
        for position in set(range(len(self.pairs.specs))) - values.keys():
            self.pairs.default(position)
        return values

    async def close_stream(self, id_: str) -> None:
        """It always succeeds: a daemon that cannot be reached keeps nothing of ours for long."""
        connection, request = self.connection, pb.StreamId(id=id_).SerializeToString()
        async with self.calls:
            with contextlib.suppress(Error):
                for _ in range(1 if isinstance(connection.lease, SideLease) else _MAX_REPLICAS_TRIED):
                    if self._gone or connection.closed:
                        return
                    with contextlib.suppress(LeaseLost):  # a balancer chose another replica
                        await reply_to(
                            connection.stub.start("CloseStream", request, connection.metadata(), _CLOSE_TIMEOUT)
                        )
                        return
                self._gone = True

    async def leave(self) -> None:
        self.streams -= 1
        if not self.streams:
            await self.close()

    async def close(self) -> None:
        plans.discard(lambda plan: plan.staging is self.describer.staging)
        await self.runner.close()


class Backend(ABC):
    """One stream. Its handle makes one call at a time, and runs all coroutines but `run_async` in the background."""

    def __init__(self, host: Host, id_: str) -> None:
        self.host, self.id = host, id_
        host.streams += 1

    @abstractmethod
    def run(self, request: Request, options: RunOptions, wait: Wait) -> Answer:
        """`wait` runs a coroutine in the background, and blocks until it ends."""

    @abstractmethod
    async def run_async(self, request: Request, options: RunOptions) -> Answer: ...

    @abstractmethod
    async def load(self, values: Values) -> None: ...

    @abstractmethod
    async def read(self) -> dict[str, Array]: ...

    @abstractmethod
    async def fork(self) -> Self: ...

    async def close(self) -> None:
        await self.host.close_stream(self.id)
        await self.host.leave()
