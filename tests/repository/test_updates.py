"""Updates that would give wrong answers, or none, if they were taken."""

import os

import pytest

from tests import graphs
from tests.daemons import eventually
from tests.nnhal import models as ir
from tests.repository.support import external


def onnx_files(k):
    return dict(zip(("add.onnx", "k.data"), external(k), strict=True))


def ir_files(k):
    return dict(zip(("add.xml", "add.bin"), ir.add(k), strict=True))


@pytest.mark.parametrize("files", [onnx_files, ir_files])
def test_a_model_of_several_files_is_taken_when_all_have_changed_and_are_closed(folder, files):
    graph, weights = files(1)
    for name, content in files(1).items():
        folder.write(name, content)
    daemon = folder.serve()

    folder.write(graph, files(2)[graph])
    os.chmod(folder.path / weights, 0o444 | 0o200)  # which is no new content
    eventually(lambda: f"{weights}' to change too" in daemon.log)
    with open(folder.path / weights, "r+b", 0) as file:
        file.write(files(2)[weights])
        eventually(lambda: f"{weights}' to be closed" in daemon.log)
        assert (folder.k("add"), folder.ready) == (1, True)
    eventually(lambda: folder.k("add") == 2)

    folder.write(weights, files(3)[weights])
    eventually(lambda: f"{graph}' to change too" in folder.fault("add"))
    assert folder.k("add") == 2
    with folder.stock() as client:
        client.load_model("add")
    assert (folder.k("add"), folder.fault("add")) == (3, "")


def test_a_new_graph_waits_only_for_the_files_that_it_names(folder):
    for name, content in onnx_files(1).items():
        folder.write(name, content)
    folder.serve()
    folder.write("add.onnx", 2)
    eventually(lambda: folder.k("add") == 2)


def failing(signature="(float[N] x) => (float[M] y)"):
    return graphs.model(signature, "y = Gather(x, i)", "int64[1] i = {1000}").SerializeToString()


def test_a_version_that_fails_what_the_serving_one_runs_needs_a_load_request(folder):
    folder.write("add/1/model.onnx", 1)
    folder.serve()

    folder.write("add/2/model.onnx", failing())
    eventually(lambda: "only a load request" in folder.fault("add"))
    assert folder.k("add") == 1
    with folder.stock() as client:
        client.load_model("add")
    assert folder.index() == [("add", "2", "READY", "")]


def test_a_version_with_other_inputs_may_refuse_made_up_ones(folder):
    folder.write("add/1/model.onnx", 1)
    folder.serve()
    folder.write("add/2/model.onnx", failing("(float[N, K] x) => (float[M, K] y)"))
    eventually(lambda: folder.index() == [("add", "2", "READY", "")])
