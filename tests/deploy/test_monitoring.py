"""The alerts and the dashboard, against a real Prometheus that scrapes a real daemon."""

import contextlib
import http.client
import json
import re
import time
from urllib.parse import urlencode

import pytest
import yaml

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually, free_port
from tests.deploy.support import DEPLOY, listening, program, run, running

ALERTS = DEPLOY / "monitoring/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


@pytest.mark.testbed
def test_each_alert_fires_when_it_should_and_not_before():
    cases = ALERTS.with_suffix(".test.yaml")

    assert "SUCCESS" in run(program("debian/usr/bin/promtool"), "test", "rules", cases)
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == {rule["alert"] for rule in RULES}


@pytest.mark.testbed
def test_every_query_finds_data_in_a_live_scrape(start_daemon, tmp_path):
    daemon, port = start_daemon("--max-tensor-size", "1M"), free_port()
    job = {"job_name": "nnservice", "scrape_interval": "1s", "static_configs": [{"targets": [daemon.metrics_address]}]}
    (tmp_path / "config").write_text(json.dumps({"rule_files": [str(ALERTS)], "scrape_configs": [job]}))
    flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    queries = {target["expr"] for panel in dashboard["panels"] for target in panel["targets"]}
    queries = {query.replace("$instance", ".*").replace("$__rate_interval", "1m") for query in queries}
    # An alert finds nothing while all is well, so it is each of its selectors that must match.
    queries |= {found for rule in RULES for found in re.findall(r"\b(?:nnservice_\w+|up\b)(?:{.*?})?", rule["expr"])}

    def has_data(query):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': query})}")
            if (reply := connection.getresponse()).status == 503:  # it is starting
                return False
            answer = json.load(reply)
        assert answer["status"] == "success", (query, answer)
        return any(series["value"][1] != "NaN" for series in answer["data"]["result"])

    def work_and_look():
        client.status()
        model.run([graphs.f32(1)])
        with pytest.raises(errors.Error):
            gather.run([[7]])
        with pytest.raises(errors.ResourceExhausted):
            model.execute([large.tensor(0, [1 << 19], "float32")], [large.region(1 << 21, 1 << 21)])
        queries.difference_update([query for query in queries if has_data(query)])
        time.sleep(0.2)
        return not queries

    prometheus = program("debian/usr/bin/prometheus")
    with running(prometheus, *flags, f"--web.listen-address=127.0.0.1:{port}"), Client(daemon.target) as client:
        model, large = client.prepare(graphs.add(1)), client.create_pool(1 << 22)
        gather = client.prepare(graphs.model("(int64[N] i) => (float[N] y)", "y = Gather(k, i)", "float[1] k = {1}"))
        eventually(lambda: listening(port))
        try:
            eventually(work_and_look, 60)
        finally:
            print("without data:", *queries, sep="\n")

    run(program("debian/usr/bin/promtool"), "check", "metrics", input=daemon.get("/metrics")[1])


def test_what_clients_send_never_becomes_a_label(daemon, any_client):
    def labels():
        return set(re.findall(r'(?<!method)(?<!code)="([^"]*)"', daemon.get("/metrics")[1]))

    any_client.prepare(graphs.add(1)).run([graphs.f32(1)])
    before = labels()
    for k in range(3):
        any_client.prepare(graphs.add(700 + k)).run([graphs.f32(1)])
        with pytest.raises(errors.NotFound):
            any_client.model(f"invented-{k}")

    assert labels() == before
