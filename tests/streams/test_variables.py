"""State that OpenVINO and LiteRT keep inside a model."""

import os
import signal

import pytest

from nnservice import errors
from tests.engines.test_litert import recurrent, remembering
from tests.engines.test_openvino import accumulator


def test_openvinos_variables_persist_within_a_stream(any_client, daemon, tmp_path):
    model = any_client.prepare(accumulator(tmp_path))
    stream, other = model.stream(), model.stream({"total": [7]})
    assert stream.state() == {}  # the engine knows the first value
    assert [each.run([[5]])["y"].item() for each in (stream, other, stream, model)] == [105, 12, 110, 105]
    assert stream.fork().run([[5]]) == {"y": 115}
    os.kill(daemon.worker_of(model), signal.SIGKILL)
    assert (stream.run([[1]])["y"].item(), stream.state()["total"].item()) == (111, 111)
    stream.reset()
    assert stream.run([[1]]) == {"y": 101}


def test_literts_variable_tensors_persist_and_its_resources_are_refused(any_client):
    with any_client.prepare(recurrent()).stream() as stream:
        assert [stream.run([[[5]]])["y"].item() for _ in range(3)] == [5, 10, 15]
    with pytest.raises(errors.Unsupported, match="resource variables"):
        any_client.prepare(remembering()).stream()
