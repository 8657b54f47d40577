import contextlib
from pathlib import Path

import pytest

from nnservice import Client


@pytest.fixture(scope="session")
def daemon():
    """One for all tests that only use it."""
    from tests.daemons import Daemon

    with contextlib.closing(Daemon()) as daemon:
        yield daemon


@pytest.fixture
def start_daemon():
    """For tests that give a daemon flags, count what it holds, or harm it."""
    from tests.daemons import Daemon

    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(contextlib.closing(Daemon(*flags, **options)))


@pytest.fixture
def client(daemon):
    with Client(daemon.target) as client:
        yield client


@pytest.fixture
def tcp_client(daemon):
    with Client(daemon.tcp_target) as client:
        yield client


@pytest.fixture(params=["client", "tcp_client"], ids=["socket", "tcp"])
def any_client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared():
    """Outside test data, which is not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared folder")
    return folder
