"""Reusable executions, fences and background runs."""

import os
import select

import numpy as np
import pytest

from nnservice import errors
from tests import graphs
from tests.graphs import FOREVER, f32


def test_an_execution_reads_and_writes_the_same_arrays_each_time(any_client):
    with any_client.prepare(graphs.add(shape="2")).bind({"x": [1, 2]}) as execution:
        x, y = execution.inputs["x"], execution.outputs["y"]
        execution.run()
        assert y.tolist() == [2, 3]
        x[...] = 10, 20
        execution.run()
        assert y.tolist() == [11, 21]


def test_assigning_to_an_input_copies_into_it(any_client):
    with any_client.prepare(graphs.add()).bind([f32(0, 0)]) as execution:
        execution.inputs["x"] = [5, 6]
        execution.inputs["x"] += 1
        execution.run()
        assert execution.outputs["y"].tolist() == [7, 8]
        with pytest.raises(errors.InvalidArgument, match=r"was bound as \[2\]"):
            execution.inputs["x"] = [1]


def test_outputs_follow_a_shape_that_the_data_decides(any_client):
    with any_client.prepare(graphs.ramp()).bind([0]) as execution:
        for n in (4, 4, 500_000, 2, 0, 4):
            execution.inputs["n"][...] = n
            execution.run()
            assert np.array_equal(execution.outputs["y"], np.arange(n))


def test_strings_can_be_bound(any_client):
    with any_client.prepare(graphs.identity("string")).bind([["a", "b"]]) as execution:
        execution.inputs["x"][1] = "much longer"
        execution.run()
        assert execution.outputs["y"].tolist() == ["a", "much longer"]


def test_arrays_outlive_their_execution(client):
    with client.prepare(graphs.add()).bind([f32(1)]) as execution:
        execution.run()
        y = execution.outputs["y"]
    assert y[0] == 2
    with pytest.raises(errors.InvalidArgument, match="closed"):
        execution.run()


@pytest.fixture
def chain(any_client):
    """Two executions, (x + 1) + 10, of which the second reads what the first writes."""
    middle = any_client.create_pool(4).tensor(0, [1], np.float32)
    first = any_client.prepare(graphs.add(1)).bind([f32(5)], outputs=[middle])
    second = any_client.prepare(graphs.add(10)).bind([middle])
    with first, second:
        yield first, second


def test_two_models_chain_on_a_fence(chain):
    first, second = chain
    for x in (5, 7):
        go = os.eventfd(0)
        done = second.start(after=[first.start(after=[go])])
        assert not select.select([done], [], [], 0.05)[0]
        first.inputs["x"][...] = x  # nothing is read before the fence
        os.eventfd_write(go, 1)
        assert select.select([done], [], [], 20)[0]
        done.wait()
        assert second.outputs["y"] == x + 11
        os.close(go)


def test_a_failed_fence_fails_all_that_wait_for_it(chain):
    first, second = chain
    awaited, broken = os.pipe()
    done = second.start(after=[first.start(after=[awaited])])
    os.close(broken)
    os.close(awaited)
    with pytest.raises(errors.Error, match="fence 0 failed"):
        done.wait()
    second.run()
    assert second.outputs["y"] == 10  # the first never wrote


def test_waiting_for_a_fence_can_time_out_or_be_cancelled(chain):
    first, _ = chain
    never = os.eventfd(0)
    with pytest.raises(errors.MissedDeadline):
        first.start(after=[never], timeout=0.05).wait()
    fence = first.start(after=[never])
    with pytest.raises(errors.MissedDeadline):
        fence.wait(0.01)
    fence.cancel()
    with pytest.raises(errors.Cancelled):
        fence.wait()
    os.close(never)
    first.start().wait()
    assert first.outputs["y"] == 6


def test_submitted_runs_overlap_and_keep_their_inputs(any_client):
    model, x = any_client.prepare(graphs.add()), f32(0)
    futures = []
    for value in range(20):
        x[0] = value
        futures.append(model.submit([x]))
    assert [future.result()["y"][0] for future in futures] == list(range(1, 21))


def test_submitted_strings_are_copied_too(any_client):
    model, texts = any_client.prepare(graphs.identity("string")), np.array(["before"], object)
    future = model.submit([texts])
    texts[0] = "after"
    assert future.result()["y"].tolist() == ["before"]


def test_a_submitted_run_can_be_cancelled(any_client):
    model = any_client.prepare(graphs.count())
    future = model.submit([FOREVER, f32(0)])
    with pytest.raises(TimeoutError):
        future.result(0.1)
    future.cancel()
    with pytest.raises(errors.Cancelled):
        future.result()
    assert model.run([3, f32(0)])["y"] == 3
