"""One inference request, from its message to the relay and back. Most of its work is done once, by a `Plan`."""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from nnservice.api.framing import field_head
from nnservice.api.open_inference.plan import REGION, Plan
from nnservice.api.open_inference.protocol import parse_request, pb, raw_contents
from nnservice.api.open_inference.regions import Region, Regions
from nnservice.api.open_inference.statistics import Statistics
from nnservice.channel import outline
from nnservice.channel.cancellation import Cancellation
from nnservice.channel.old_burst import until
from nnservice.channel.outline import Outline, Outlines
from nnservice.daemon.core import Daemon
from nnservice.daemon.repository.repository import Repository
from nnservice.daemon.repository.served import Served
from nnservice.errors import InvalidArgument, NotFound, ResourceExhausted
from nnservice.numerics.elements import Bytes

_MAX_PLANS = 4096
_LARGEST_KEY = 4096
_MAX_MESSAGE = (2 << 30) - (1 << 20)
_IN_STREAM = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL = pb.ModelInferResponse(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()

Key = tuple[bytes, tuple[int, ...]]


class Inference:
    def __init__(self, daemon: Daemon, repository: Repository) -> None:
        self._daemon, self._repository = daemon, repository
        self._plans: dict[Key, Plan] = {}
        self._outlines = Outlines[Plan]()
        self._statistics: dict[str, Statistics] = {}
        self._running: dict[Cancellation, Plan] = {}
        self.regions = Regions(daemon, self._regions_in_use)

    def statistics(self, served: Served) -> Statistics:
        name = served.model.name
        statistics = self._statistics.get(name)
        if statistics is None or statistics.version != served.version:
            statistics = self._statistics[name] = Statistics(name, served.version)
        return statistics

    def answer(
        self, message: bytes, deadline: float | None, cancellation: Cancellation, streamed: bool = False
    ) -> bytes:
        """To a serialised ModelInferRequest: a serialised ModelInferResponse, or one wrapped for a stream."""
        began = monotonic()
        with self._daemon.admit():
            while True:
                plan, tail = None, b""
                try:
                    if (known := self._outlines.recognise(message)) and self._is_current(known[0]):
                        plan, data = known
                        return self._run(plan, data, began, deadline, cancellation, tail, streamed)
                    plan, tensors, tail = self._read(message)
                    return self._run(plan, tensors, began, deadline, cancellation, tail, streamed)
                except Exception as error:
                    # A model or a region may have been replaced since we looked.
                    if plan is None or not isinstance(error, NotFound) or self._is_current(plan):
                        if versions := self._repository.served.get(parse_request(message)[0].model_name):
                            self.statistics(versions[max(versions)]).failed(monotonic() - began)
                        raise

    def _read(self, message: bytes) -> tuple[Plan, list[Bytes], bytes]:
        """The request's plan, its raw inputs, and the part of the response that repeats its id."""
        (request, data), tail = parse_request(message), b""
        if request.id:
            tail = pb.ModelInferResponse(id=request.id).SerializeToString()  # protobuf merges what is joined
            request.id = ""
        if (plan := self._plans.get(key := _key(request, data))) is None:
            _take_contents(request, data)
            plan = self._plans.get(key := _key(request, data))
        if plan is None or not self._is_current(plan):
            plan = self._plan(request, key)
            if len(message) <= outline.LARGEST:
                self._outlines.remember(Outline(partial(_with_data, key[0]), key[1]), plan)
        return plan, data, tail

    def _is_current(self, plan: Plan) -> bool:
        if plan.served.retired:
            return False
        return not plan.regions or all(self.regions.named.get(region.name) is region for region in plan.regions)

    def _plan(self, request: Any, key: Key) -> Plan:
        served = self._repository.find(request.model_name, request.model_version)
        plan = Plan(request, key[1], served, self.regions, self.statistics(served))
        if len(self._plans) >= _MAX_PLANS:
            self._plans = {}
        if len(key[0]) <= _LARGEST_KEY:
            self._plans[key] = plan
        return plan

    def _run(
        self,
        plan: Plan,
        data: Sequence[Bytes],
        began: float,
        deadline: float | None,
        cancellation: Cancellation,
        tail: bytes,
        streamed: bool,
    ) -> bytes:
        if plan.timeout:
            deadline = min(began + plan.timeout, deadline or float("inf"))
        self._running[cancellation] = plan
        sent = monotonic()
        try:
            with self._daemon.relay.execute(
                plan.served.model,
                plan.inputs,
                plan.outputs,
                [None if source is None else (data[source],) for source in plan.sources],
                lease=self.regions.lease,
                terms=until(deadline),
                nice=plan.nice,
                cancellation=cancellation,
            ) as layout:
                ran = monotonic()
                pieces = plan.answer(layout)
                pieces.append(tail + _FINAL if streamed else tail)
                if (size := sum(map(len, pieces))) > _MAX_MESSAGE:
                    raise ResourceExhausted(f"{size} bytes of outputs do not fit in one message; use shared memory")
                if streamed:
                    pieces.insert(0, field_head(_IN_STREAM, size))
                answer = b"".join(pieces)
        finally:
            del self._running[cancellation]
        plan.statistics.succeeded(plan.rows, monotonic() - began, ran - sent)
        return answer

    def _regions_in_use(self) -> list[Region]:
        return [region for plan in self._running.copy().values() for region in plan.regions]


def _key(request: Any, data: list[Bytes]) -> Key:
    """A request with typed contents finds no plan until they have been taken out."""
    return request.SerializeToString(), tuple(map(len, data))


def _with_data(request: bytes, data: list[bytes]) -> bytes:
    raw: bytes = pb.ModelInferRequest(raw_input_contents=data).SerializeToString()
    return request + raw


def _take_contents(request: Any, data: list[Bytes]) -> None:
    """Move typed contents from the request to its raw data."""
    raw = bool(data)
    for tensor in request.inputs:
        if not raw and REGION not in tensor.parameters:
            data.append(raw_contents(tensor))
            tensor.ClearField("contents")
        elif tensor.contents.ListFields():
            raise InvalidArgument(f"input {tensor.name!r} has typed contents beside raw contents or shared memory")
