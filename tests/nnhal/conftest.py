import pytest

from tests.nnhal.driver import Driver


@pytest.fixture(params=["target", "tcp_target"], ids=["socket", "tcp"])
def way(request):
    """The attribute of a daemon that a driver connects to."""
    return request.param


@pytest.fixture
def driver(daemon, way):
    with Driver(getattr(daemon, way)) as driver:
        yield driver
    for path in daemon.folder.glob("remote_model_*"):
        path.unlink()
