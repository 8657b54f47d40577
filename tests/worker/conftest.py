import pytest

from tests.wire import Side


@pytest.fixture
def side(daemon):
    with Side(daemon) as side:
        yield side
