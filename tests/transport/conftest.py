import pytest

from tests.transport.support import EchoServer


@pytest.fixture(scope="package")
def echo():
    with EchoServer() as server:
        yield server


@pytest.fixture
def channel(echo):
    with echo.channel() as channel:
        yield channel
