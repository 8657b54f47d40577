"""The table of streams and sequences: who may use each, and when it ends."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from time import monotonic

from nnservice.daemon.caller import Caller
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.table import ModelTable
from nnservice.daemon.quota import Charge
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import InferenceRequest, NumberedStep, SequenceStep
from nnservice.daemon.resources.leases import Lease, Leases
from nnservice.daemon.streams.slot import Slot
from nnservice.daemon.streams.step import Step
from nnservice.daemon.streams.stream import Resources, Stream, StreamedModel
from nnservice.errors import Error, InvalidArgument, LeaseLost, NotFound
from nnservice.memory.sealed import CHUNK
from nnservice.model.arguments import check_input
from nnservice.numerics.elements import Bytes, Shape
from nnservice.state.pairs import ABSENT
from nnservice.v1 import service_pb2 as pb

GRACE_SECONDS = 10.0
"""How long a stream waits for its client to come back after a dropped connection."""


class StreamTable:
    def __init__(
        self, resources: Resources, leases: Leases, models: ModelTable, find_served: Callable[[str, str], Served]
    ) -> None:
        self.resources, self._leases, self._models, self._find_served = resources, leases, models, find_served
        self._slots: dict[Hashable, Slot] = {}
        self._hosts: dict[Served | Prepared, StreamedModel] = {}
        self._leased = defaultdict[Lease, set[Slot]](set)
        self._accounts: dict[str, Lease] = {}  # by user: what its streams that have no lease count against
        self._prefix = f"{secrets.token_hex(6)}-"  # which tells our ids from those of another daemon

    def state_bytes(self) -> int:
        return sum(slot.stream.state.allowance for slot in self._slots.values() if slot.stream)

    # Steps

    def route(self, request: InferenceRequest) -> bool:
        """Take over a request that has `step_of`. False if its model has no use for sequences."""
        step_of, caller = request.step_of, request.caller
        if isinstance(step_of, NumberedStep):
            try:
                slot = self._find(caller, step_of.stream)
            except Error as error:
                request.fail(error)
                return True
        else:
            assert step_of
            known = self._slots.get(key := (caller.user, *step_of[:3]))
            if known and known.expired(monotonic()):
                known.replace(None)
            if not known and not self._has_sequences(step_of):
                return False
            slot = known or self._add(key, caller.user)
        Step(self, slot, request).enter()
        return True

    def start(self, step: Step, sequence: SequenceStep) -> Stream | None:
        """A new stream for a sequence, on the version that is served now. An ensemble needs none."""
        step.target = served = self._find_served(sequence.model, sequence.version)
        if served.model is None:
            return None
        if not sequence.start:
            raise InvalidArgument(
                f"sequence {sequence.id!r} of model {served.name!r} has not started, has ended, or was idle for too "
                "long; its first request must specify the START flag, sequence_start"
            )
        return self._new_stream(served, served.model, self._account(step.caller.user))

    def idle_seconds(self, stream: Stream) -> float:
        return stream.host.sequences.idle_seconds if stream.host.sequences else self.resources.settings.idle_timeout

    # Streams of our own protocol

    def open(self, caller: Caller, model: Prepared) -> pb.StreamInfo:
        if not (model.info.state or model.info.variables or model.info.hidden_state):
            raise InvalidArgument("the model has no state; prepare it with `state`, which pairs its inputs and outputs")
        lease = self._leases.require(caller) if caller.lease else None
        stream = self._new_stream(model, model, lease or self._account(caller.user))
        slot = self._add(id_ := self._prefix + secrets.token_hex(16), caller.user)
        slot.stream = stream
        self._tie(slot, lease)
        return pb.StreamInfo(id=id_, model=model.info)

    async def fork(self, caller: Caller, parent: pb.StreamId) -> pb.StreamInfo:
        async with self._at(caller, parent) as stream:
            info = self.open(caller if self._leases.find(caller) else caller._replace(lease=""), stream.host.model)
            slot = self._slots[info.id]
            try:
                async with slot.turn() as child:
                    child.state.steady = stream.state.steady
                    await child.in_time(child.state.load, stream.state.now.form, stream.state.read())
            except BaseException:
                slot.close()
                raise
        return pb.StreamInfo(id=info.id)

    async def write(self, caller: Caller, chunks: AsyncIterator[pb.StateChunk]) -> None:
        chunk = await anext(chunks, None)
        slot = self._find(caller, chunk.stream if chunk else "")
        pairs, given = slot.require().host.pairs, dict[int, tuple[Shape, bytearray]]()
        with contextlib.ExitStack() as charges:
            data = None
            while chunk is not None:
                if chunk.name:
                    data = bytearray()
                    given[pairs.position(chunk.name)] = (tuple(chunk.shape), data)
                if data is None and chunk.data:
                    raise InvalidArgument("the first chunk of a state tensor needs its name")
                if data is not None:
                    charges.enter_context(Charge(slot.user, (self.resources.limits.memory, len(chunk.data))))
                    data += chunk.data
                chunk = await anext(chunks, None)
            checked: dict[int, tuple[Shape, Bytes]] = {}
            for position, (shape, data) in given.items():
                spec, largest = pairs.specs[position], self.resources.settings.max_tensor_size
                checked[position] = check_input(spec, spec.type, shape, len(data), largest), data
            async with slot.turn() as stream:
                await stream.in_time(stream.state.load, *stream.initial(checked))
                stream.trim()
                slot.applied(0)

    async def read(self, caller: Caller, at: pb.StreamId, send: Callable[[pb.StateChunk], Awaitable[None]]) -> None:
        async with self._at(caller, at) as stream:
            if not stream.started:
                await stream.in_time(stream.state.load, *stream.initial())
            tensors = zip(stream.host.pairs.specs, stream.state.now.form, stream.state.read(), strict=True)
            for spec, form, data in tensors:
                if form != ABSENT:
                    await send(pb.StateChunk(name=spec.name, shape=form[0], data=bytes(data[:CHUNK])))
                    for start in range(CHUNK, len(data), CHUNK):
                        await send(pb.StateChunk(data=bytes(data[start : start + CHUNK])))

    def reserve(self, caller: Caller, request: pb.ReserveStateRequest) -> None:
        slot = self._find(caller, request.stream)
        if slot.busy or slot.require().state.now.form:
            raise InvalidArgument("the daemon holds this stream's state, and counts it by itself")
        slot.require().reserve(request.size)

    def close(self, caller: Caller, id_: str) -> None:
        self._find(caller, id_).close()

    # Endings

    def lease_ended(self, lease: Lease, dropped: bool) -> None:
        """If its connection `dropped`, the client may yet come back for its streams with another."""
        for slot in self._leased.pop(lease, ()):
            slot.lease, slot.idle_seconds, slot.last_used = None, GRACE_SECONDS, monotonic()
            if not dropped:
                slot.close()

    def sweep(self) -> None:
        now = monotonic()
        for slot in [slot for slot in self._slots.values() if slot.expired(now)]:
            slot.close()
        self._release_hosts()

    def _has_sequences(self, sequence: SequenceStep) -> bool:
        try:
            served = self._find_served(sequence.model, sequence.version)
        except Error:  # which the request will meet again on its ordinary way
            return False
        info = served.info
        return bool(not served.model or served.sequences or info.state or info.variables or info.hidden_state)

    def _new_stream(self, target: Served | Prepared, model: Prepared, account: Lease) -> Stream:
        if not (host := self._hosts.get(target)):
            self._hosts[target] = host = StreamedModel(target, model, self.resources)
            self._models.hold(host.lease, model)
        return Stream(host, account)

    def _account(self, user: str) -> Lease:
        if user not in self._accounts:
            self._accounts[user] = Lease(self.resources.settings, user)
        return self._accounts[user]

    def _add(self, key: Hashable, user: str) -> Slot:
        self._slots[key] = slot = Slot(key, user, self._remove)
        return slot

    def _remove(self, slot: Slot) -> None:
        if self._slots.get(slot.key) is slot:
            del self._slots[slot.key]
        if slot.lease and slot.lease in self._leased:
            self._leased[slot.lease].discard(slot)
        if isinstance(slot.key, str):  # a sequence's model waits for the sweep, since the next sequence follows soon
            self._release_hosts()

    def _release_hosts(self) -> None:
        for target in [target for target, host in self._hosts.items() if not host.streams]:
            host = self._hosts.pop(target)
            self.resources.pools.release_all(host.lease)
            self._models.release(host.lease, host.model.id)

    def _find(self, caller: Caller, id_: str) -> Slot:
        if not id_.startswith(self._prefix):
            raise LeaseLost(
                "the stream's state is gone: the daemon that kept it has restarted or stopped, or is another replica"
            )
        slot, lease = self._slots.get(id_), self._leases.find(caller)
        if not slot or slot.user != caller.user or slot.closing:
            raise NotFound(
                "the stream's state is gone: it was closed, its client's lease ended, or it was idle too long"
            )
        if not slot.lease:
            self._tie(slot, lease)
        return slot

    def _tie(self, slot: Slot, lease: Lease | None) -> None:
        slot.lease, slot.idle_seconds = lease, self.resources.settings.idle_timeout
        if lease:
            self._leased[lease].add(slot)

    @contextlib.asynccontextmanager
    async def _at(self, caller: Caller, at: pb.StreamId) -> AsyncIterator[Stream]:
        slot = self._find(caller, at.id)
        async with slot.turn() as stream:
            if at.HasField("after"):
                slot.go_back_to(at.after)
            yield stream
