"""What an operator sees of requests: the log, the metrics of each model, and traces."""

import http.server
import json
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32
from tests.open_inference.support import refused, tensors

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{SPAN}-01"}


@pytest.fixture
def serve(start_daemon, tmp_path):
    def start(*flags, **options):
        onnx.save(graphs.count(), tmp_path / "count.onnx")
        daemon = start_daemon("--models", tmp_path, *flags, **options)
        eventually(lambda: daemon.get("/readyz")[0] == 200, 60)
        return daemon

    return start


def steps(count):
    return tensors(n=np.array(count), x=f32(0))


def request_lines(daemon):
    return [record for record in map(json.loads, daemon.log.splitlines()) if "caller" in record]


def test_failed_and_slow_requests_are_logged_with_who_what_and_where_the_time_went(serve):
    daemon = serve("--log-format", "json", "--slow-request", 0.02)
    with triton.InferenceServerClient(daemon.tcp_target) as stock:
        with refused("DEADLINE_EXCEEDED"):
            stock.infer("count", steps(FOREVER), request_id="late", timeout=50_000, headers=TRACED)
        stock.infer("count", steps(200_000), request_id="slow")
    with Client(daemon.target) as client, pytest.raises(errors.MissedDeadline):
        client.prepare(graphs.count(2), name="mine").run([FOREVER, f32(0)], timeout=0.5)

    late, slow, burst = eventually(lambda: len(lines := request_lines(daemon)) == 3 and lines)
    assert [late[key] for key in ("model", "caller", "request_id", "trace_id")] == ["count", "anonymous", "late", TRACE]
    assert late["cause"].startswith("missed_deadline: ")
    assert (slow["request_id"], slow["cause"]) == ("slow", "")
    assert 0 < slow["engine_seconds"] <= slow["seconds"] - slow["queue_seconds"]
    assert (burst["model"], burst["caller"][:4], burst["cause"][:15]) == ("mine", "uid:", "missed_deadline")


def test_the_log_is_bounded_and_a_callers_text_stays_text(serve):
    daemon = serve()
    with triton.InferenceServerClient(daemon.tcp_target) as stock:
        for _ in range(400):
            with refused("NOT_FOUND"):
                stock.infer("no\nERROR such", steps(1), request_id="\x1b[2J\nERROR forged" + "x" * 5000)

    eventually(lambda: "too many to log" in daemon.log)
    lines = daemon.log.splitlines()
    assert 50 <= sum("failed request" in line for line in lines) < 200
    assert not any(line.startswith("ERROR") or "\x1b" in line or len(line) > 1000 for line in lines)


def test_each_model_has_its_split_of_time_and_its_memory(serve):
    daemon = serve()
    with Client(daemon.target) as client, triton.InferenceServerClient(daemon.tcp_target) as stock:
        name = 'a "name"\n\\'
        model = client.prepare(graphs.add(1), name=name)
        for _ in range(3):
            model.run([f32(1)])
            stock.infer("count", steps(1000))

        for metric in ("queue_seconds", "engine_seconds", "batch_size"):
            assert daemon.metric(f"nnservice_{metric}_count", model=name, path="burst") == 3
            assert daemon.metric(f"nnservice_{metric}_count", model="count", path="grpc") == 4  # and the warm-up
        assert 1 << 20 < daemon.metric("nnservice_worker_memory_bytes", model=name) < 200 << 20
        assert name in [row.name for row in client.status().models]
        (statistics,) = stock.get_inference_statistics("count").model_stats
        times = statistics.inference_stats
        assert statistics.execution_count == times.queue.count == times.compute_infer.count == 3
        assert 0 < times.compute_infer.ns <= daemon.metric("nnservice_engine_seconds_sum", model="count") * 1e9
        assert times.queue.ns + times.compute_infer.ns < times.success.ns


def test_names_make_a_bounded_number_of_labels(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target) as client:
        first = client.prepare(graphs.add(1), name="first")
        for number in range(300):  # the same model, so that no worker has to start
            client.prepare(graphs.add(1), name=f"name{number}").close()
        late = client.prepare(graphs.add(2), name="late")

        assert {row.id: row.name for row in client.status().models} == {first.id[:12]: "first", late.id[:12]: ""}
        with pytest.raises(errors.InvalidArgument, match="128 characters"):
            client.prepare(graphs.add(2), name="x" * 129)


def test_a_callers_trace_is_continued(serve):
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}"
        daemon = serve(env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1"})
        with triton.InferenceServerClient(daemon.tcp_target) as stock:
            stock.infer("count", steps(10), request_id="traced", headers=TRACED)
        assert daemon.stop() == 0
        collector.shutdown()

    (span,) = [span for span in spans if span.trace_id.hex() == TRACE]
    assert (span.name, span.parent_span_id.hex()) == ("infer count", SPAN)
    assert {pair.key: pair.value.string_value for pair in span.attributes}["nnservice.request_id"] == "traced"


def test_without_the_variables_no_tracing_code_is_loaded():
    script = (
        "import sys, nnservice.edges.serving, nnservice.daemon.request_log as r; r.RequestLog(0); print(*sys.modules)"
    )
    assert "opentelemetry" not in subprocess.check_output([sys.executable, "-c", script], text=True, env={})
