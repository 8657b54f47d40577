import contextlib

import onnx
import pytest

from tests import graphs
from tests.daemons import Daemon, eventually


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A daemon whose --models has `add`, which adds 10 to a vector."""
    folder = tmp_path_factory.mktemp("models")
    onnx.save(graphs.add(10), folder / "add.onnx")
    with contextlib.closing(Daemon("--models", folder)) as daemon:
        eventually(lambda: daemon.status().ready)
        yield daemon
