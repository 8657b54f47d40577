"""OpenTelemetry spans for inference requests. Nothing is imported or sent unless an OTEL_* variable asks for it."""

import logging
import os
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from nnservice.errors import InvalidArgument

log = logging.getLogger(__name__)

_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def from_environment() -> "Tracer | None":
    off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    if off or not any(map(os.environ.get, _SWITCHES)):
        return None
    try:
        return Tracer()
    except ImportError:
        log.warning("the OTEL_* variables ask for traces, but that needs the extra `tracing`: pip install '.[tracing]'")
        return None


class Tracer:
    def __init__(self) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "nnservice"}))
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("nnservice")

    def record(self, header: Callable[[bytes], bytes | None], fields: dict[str, Any]) -> None:
        """Make the span of a request that has just ended, as a child of its caller's."""
        from opentelemetry import propagate, trace

        carrier = {
            name: value.decode("latin-1")
            for name in propagate.get_global_textmap().fields
            if (value := header(name.encode()))
        }
        end = time.time_ns()
        span = self._tracer.start_span(
            f"infer {fields['model']}".strip(),
            propagate.extract(carrier),
            trace.SpanKind.SERVER,
            {f"nnservice.{name}": value for name, value in fields.items() if value != "" and name != "trace_id"},
            start_time=end - int(fields["seconds"] * 1e9),
        )
        if fields["cause"]:
            span.set_status(trace.StatusCode.ERROR, fields["cause"])
        span.end(end)

    def close(self) -> None:
        """Send the last spans. This blocks."""
        self._provider.shutdown()


def _exporter() -> Any:
    """Exporters register under these names as entry points, which is how OpenTelemetry's own launcher finds them."""
    name = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()()
    raise InvalidArgument(f"OTEL_TRACES_EXPORTER asks for the exporter {name!r}, which is not installed")
