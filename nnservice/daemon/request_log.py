"""A line in the log for each request that failed or was slow, at a bounded rate, and a span for each that is traced."""

import logging
import re
from time import monotonic
from typing import NamedTuple

from nnservice.channel.wire import pack_error
from nnservice.daemon import tracing
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.quota import NOBODY
from nnservice.daemon.request import InferenceRequest
from nnservice.v1 import execution_pb2

log = logging.getLogger(__name__)

_BURST, _PER_SECOND = 50, 5  # lines
_LONGEST_ID = 128
_NUMBER = re.compile(r"\b\d[\d.]*(?:e[-+]?\d+)?")
_TRACE_ID = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class Record(NamedTuple):
    """The JSON log has each of these as a field."""

    model: str
    caller: str
    seconds: float
    queue_seconds: float
    engine_seconds: float
    cause: str = ""
    request_id: str = ""
    trace_id: str = ""


def cause_of(error: execution_pb2.Error) -> str:
    known = error.kind and error.kind in execution_pb2.Error.Kind.values()
    kind = execution_pb2.Error.Kind.Name(error.kind).removeprefix("KIND_").lower() if known else "engine"
    message = error.message[:1500]
    # Engines quote the values that they refuse, and tensors must stay out of the log. The caller gets the whole text.
    if kind in ("invalid_argument", "unsupported"):
        message = message.partition(": ")[0]
    if kind in ("invalid_argument", "unsupported", "engine"):
        message = _NUMBER.sub("#", message)
    return f"{kind}: {message}"


class RequestLog:
    def __init__(self, slow_seconds: float) -> None:
        self._slow = slow_seconds or float("inf")
        self.tracer = tracing.from_environment()
        self.threshold = -1 if self.tracer else self._slow
        """A success that took no longer than this need not be noted."""
        self._credit, self._credited_at, self._left_out = float(_BURST), monotonic(), 0

    def note(self, request: InferenceRequest, seconds: float, error: Exception | None) -> None:
        target, parent = request.target, _TRACE_ID.match(request.header(b"traceparent") or b"")
        record = Record(
            model=target.identity.short if isinstance(target, Prepared) else target.name if target else "",
            caller=request.caller.user,
            seconds=seconds,
            queue_seconds=request.queue_ns / 1e9,
            engine_seconds=request.engine_ns / 1e9,
            cause=cause_of(pack_error(error)) if error else "",
            request_id=request.id[:_LONGEST_ID],
            trace_id=parent[1].decode() if parent else "",
        )
        if self.tracer:
            self.tracer.record(request.header, record._asdict())
        if (error or seconds > self._slow) and request.caller.user != NOBODY:  # the repository logs its own warm-ups
            self.write(record)

    def write(self, record: Record) -> None:
        now = monotonic()
        self._credit, self._credited_at = min(_BURST, self._credit + (now - self._credited_at) * _PER_SECOND), now
        if self._credit < 1:
            self._left_out += 1
            return
        self._credit -= 1
        self.flush()
        names = {"model": record.model, "caller": record.caller, "id": record.request_id, "trace": record.trace_id}
        log.warning(
            "%s request: %s; %.3f ms, of which %.3f in the queue and %.3f in the engine%s",
            "failed" if record.cause else "slow",
            ", ".join(f"{name} {value!r}" for name, value in names.items() if value),
            *(1000 * seconds for seconds in (record.seconds, record.queue_seconds, record.engine_seconds)),
            f"; {record.cause!r}" if record.cause else "",
            extra={"fields": record._asdict()},
        )

    def flush(self) -> None:
        if self._left_out:
            log.warning("%d more requests failed or were slow, too many to log", self._left_out)
            self._left_out = 0
