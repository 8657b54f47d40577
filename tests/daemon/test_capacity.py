"""More models than workers, and memory that a large request leaves behind."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from nnservice import Client
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32


def test_with_far_more_models_than_workers_no_request_fails(start_daemon):
    daemon = start_daemon("--max-workers", 3)
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote, ThreadPoolExecutor(24) as threads:
        models = [(local, remote)[k % 2].prepare(graphs.add(k)) for k in range(24)]

        answers = threads.map(lambda model: [model.run([f32(step)])["y"][0] for step in range(3)], models)

        assert list(answers) == [[k, k + 1, k + 2] for k in range(24)]
        assert local.status().workers <= 3


def test_the_number_of_workers_follows_memory(client):
    limits = client.capabilities().limits
    assert limits["max-workers"] == min(max(limits["max-model-size"] * 2 // (96 << 20), 8), 1024)


def test_the_daemon_gives_back_the_memory_of_a_large_request_while_small_ones_go_on(start_daemon):
    daemon = start_daemon()
    with Client(daemon.tcp_target) as client:
        model, process = client.prepare(graphs.add(1)), psutil.Process(daemon.process.pid)
        model.run([f32(1)])
        before = process.memory_info().rss
        assert model.run([np.zeros(16 << 20, np.float32)])["y"][-1] == 1
        assert daemon.metric("nnservice_memory_bytes") > 128 << 20

        def given_back():
            model.run([f32(1)])
            return daemon.metric("nnservice_memory_bytes") < 1 << 20 and process.memory_info().rss < before + (24 << 20)

        eventually(given_back)


def test_an_output_that_outgrows_its_memory_is_computed_once(start_daemon):
    daemon = start_daemon()
    with Client(daemon.tcp_target) as client:
        model = client.prepare(graphs.ramp())
        for length in (10, 100_000, 1_000_000, 5):
            assert model.run([length])["y"].tolist() == list(range(length))

    assert daemon.metric("nnservice_batch_size_count") == daemon.metric("nnservice_executions_total") == 4
    assert daemon.metric("nnservice_execution_errors_total") == 0
